//! Lists of any length are read a page at a time, so memory does not grow with the cluster.

use std::fmt::Debug;
use std::ops::ControlFlow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::{ApiResource, GetParams, ListParams};
use kube::core::Request;
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::decode::{self, Undecodable};
use crate::cluster::{ApiError, call, optional};

const PAGE: u32 = 100;

pub trait Object: Resource + Clone + DeserializeOwned + Debug {}
impl<K: Resource + Clone + DeserializeOwned + Debug> Object for K {}

/// The objects of one kind, in every namespace.
pub fn all<K: Resource<DynamicType: Default>>(client: &Client) -> Api<K> {
    Api::all(client.clone())
}

/// One object, if it exists. `what` is its kind for an error, as in "pod".
pub async fn read<K: Object>(api: &Api<K>, what: &str, name: &str) -> Result<Option<K>, ApiError> {
    let namespace = api.namespace().map(|it| format!("{it}/")).unwrap_or_default();
    let (request, params) = (Request::new(api.resource_url()), GetParams::default());
    let request = match K::metadata_api() {
        true => request.get_metadata(name, &params),
        false => request.get(name, &params),
    };
    let (doing, client) = (format!("read {what} {namespace}{name}"), api.clone().into_client());
    let object = async { client.request(request.map_err(kube::Error::BuildRequest)?).await };
    let object = optional(call(&doing, object).await)?;
    let decoded = object.map(|object| decode::leniently(what, object)).transpose();
    decoded.map_err(|why| ApiError::undecodable(doing, &why))
}

/// Asks API discovery, which every user may read. `whose` names the resource's product in an error.
pub async fn is_served(client: &Client, of: &ApiResource, whose: &str) -> Result<bool, ApiError> {
    let resources = client.list_api_group_resources(&of.api_version);
    let served = optional(call(format!("look for {whose}"), resources).await)?;
    Ok(served.is_some_and(|served| served.resources.iter().any(|it| it.kind == of.kind)))
}

/// Calls `visit` with each object. `what` is the plural for an error, as in "pods".
pub async fn for_each<K: Object>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    visit: impl FnMut(K),
) -> Result<(), ApiError> {
    visit_until(api, params, what, to_the_end(visit)).await.map(drop)
}

/// A visitor that never breaks.
pub fn to_the_end<T>(mut visit: impl FnMut(T)) -> impl FnMut(T) -> ControlFlow<()> {
    move |object| {
        visit(object);
        ControlFlow::Continue(())
    }
}

/// Like [`for_each`], but reads no further page once `visit` breaks.
pub async fn visit_until<K: Object>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut visit: impl FnMut(K) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, ApiError> {
    let mut failure = None;
    let params = params.clone().limit(params.limit.unwrap_or(PAGE));
    let flow = visit_pages(api, params, what, decode::leniently, |object| match object {
        Ok(object) => visit(object),
        Err(why) => {
            failure = Some(why);
            ControlFlow::Break(())
        }
    });
    let (flow, _) = flow.await?;
    failure.map_or(Ok(flow), |why| Err(ApiError::undecodable(format!("list {what}"), &why)))
}

/// Calls `visit` with each object as a `T`, or with an error if even `decode` fails on it. Also
/// returns the resource version from which to watch.
pub async fn visit_pages<K: Resource, T: DeserializeOwned>(
    api: &Api<K>,
    mut params: ListParams,
    what: &str,
    decode: fn(&str, Value) -> Result<T, Undecodable>,
    mut visit: impl FnMut(Result<T, Undecodable>) -> ControlFlow<()>,
) -> Result<(ControlFlow<()>, String), ApiError>
where
    Api<K>: Clone,
{
    #[derive(Deserialize)]
    struct Page<T> {
        #[serde(default)]
        metadata: ListMeta,
        items: Option<Vec<T>>,
    }

    let (doing, client) = (format!("list {what}"), api.clone().into_client());
    let url = Request::new(api.resource_url());
    let plural = api.resource_url().rsplit('/').next().unwrap_or_default();
    let kind = plural.strip_suffix('s').unwrap_or(plural);
    loop {
        let request =
            if K::metadata_api() { url.list_metadata(&params) } else { url.list(&params) };
        let text = async { client.request_text(request.map_err(kube::Error::BuildRequest)?).await };
        let text = call(&doing, text).await?;
        // Decoding through `Value` takes twice as long, so it is only the fallback for a page.
        let (metadata, flow) = match serde_json::from_str::<Page<T>>(&text) {
            Ok(Page { metadata, items }) => {
                (metadata, items.into_iter().flatten().map(Ok).try_for_each(&mut visit))
            }
            Err(_) => {
                let page = serde_json::from_str(&text).map_err(kube::Error::SerdeError);
                let Page { metadata, items } = page.map_err(|it| ApiError::new(&doing, &it))?;
                let mut items = items.into_iter().flatten().map(|it| decode(kind, it));
                (metadata, items.try_for_each(&mut visit))
            }
        };
        match metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) if flow.is_continue() => params.continue_token = Some(token),
            _ => return Ok((flow, metadata.resource_version.unwrap_or_default())),
        }
    }
}

/// Lists the objects, and collects what `keep` returns for each.
pub async fn collect<K: Object, T>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>, ApiError> {
    let mut kept = Vec::new();
    for_each(api, params, what, |object| kept.extend(keep(object))).await?;
    Ok(kept)
}

/// For lists of the whole cluster, where round trips cost more than one page's memory.
pub fn large_pages() -> ListParams {
    ListParams::default().limit(500)
}

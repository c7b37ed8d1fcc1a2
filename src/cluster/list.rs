//! Lists of any length are read a page at a time, so memory does not grow with the cluster.

use std::fmt::Debug;
use std::ops::ControlFlow;

use kube::api::ListParams;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::{ApiError, call, optional};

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
    optional(call(format!("read {what} {namespace}{name}"), api.get(name)).await)
}

/// Shows `visit` each object. `what` is the plural for an error, as in "pods".
pub async fn for_each<K: Object>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut visit: impl FnMut(K),
) -> Result<(), ApiError> {
    let all = |object| {
        visit(object);
        ControlFlow::Continue(())
    };
    visit_until(api, params, what, all).await.map(drop)
}

/// The same, but it reads no further page once `visit` breaks.
pub async fn visit_until<K: Object>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut visit: impl FnMut(K) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, ApiError> {
    let mut params = params.clone().limit(params.limit.unwrap_or(PAGE));
    loop {
        let page = call(format!("list {what}"), api.list(&params)).await?;
        let flow = page.items.into_iter().try_for_each(&mut visit);
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) if flow.is_continue() => params.continue_token = Some(token),
            _ => return Ok(flow),
        }
    }
}

/// Keeps what `keep` makes of each object.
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

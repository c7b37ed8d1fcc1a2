//! Lists of any length are read a page at a time, so memory does not grow with the cluster.

use std::fmt::Debug;
use std::ops::ControlFlow;

use kube::api::ListParams;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use super::{ApiError, call};

const PAGE: u32 = 100;

/// Shows `visit` each object. `what` is the plural for an error, as in "pods".
pub async fn for_each<K>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut visit: impl FnMut(K),
) -> Result<(), ApiError>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let all = |object| {
        visit(object);
        ControlFlow::Continue(())
    };
    visit_until(api, params, what, all).await.map(drop)
}

/// The same, but it reads no further page once `visit` breaks.
pub async fn visit_until<K>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut visit: impl FnMut(K) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, ApiError>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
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
pub async fn collect<K, T>(
    api: &Api<K>,
    params: &ListParams,
    what: &str,
    mut keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>, ApiError>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let mut kept = Vec::new();
    for_each(api, params, what, |object| kept.extend(keep(object))).await?;
    Ok(kept)
}

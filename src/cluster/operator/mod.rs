//! What the operator's commands read and write, on the operator's credentials.
//!
//! Nothing here force-deletes a pod or edits `volumesInUse`: those need a proof from the host.

pub mod attachment;
mod lean_pod;
mod survey;
mod volumes;

use std::collections::BTreeSet;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, PostParams};
use kube::core::{PartialObjectMeta, Request};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

pub use attachment::Attachment;
pub use survey::{Overrides, Subject, Survey};

use super::{ApiError, call, for_each, node, optional};
use crate::plan::PodPlan;

/// For lists of the whole cluster, where round trips cost more than one page's memory.
fn large_pages() -> ListParams {
    ListParams::default().limit(500)
}

pub async fn node_names(client: &Client) -> Result<BTreeSet<String>, ApiError> {
    let (api, mut names) = (Api::<PartialObjectMeta<Node>>::all(client.clone()), BTreeSet::new());
    for_each(&api, &large_pages(), "nodes", |node| names.extend([node.name_any()])).await?;
    Ok(names)
}

pub async fn node_exists(client: &Client, name: &str) -> Result<bool, ApiError> {
    Ok(optional(node::get(client, name).await)?.is_some())
}

/// The kubelet's heartbeat.
pub async fn lease(client: &Client, node: &str) -> Result<Option<LeaseSpec>, ApiError> {
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    let lease = optional(call(format!("read the Lease of node {node}"), leases.get(node)).await)?;
    Ok(lease.and_then(|lease| lease.spec))
}

/// Evicts this very pod, with its own grace. `Some` is the reason why it may not go yet.
pub async fn evict(client: &Client, pod: &PodPlan) -> Result<Option<String>, ApiError> {
    let PodPlan { namespace, name, uid, .. } = pod;
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace},
        "deleteOptions": {"preconditions": {"uid": uid}},
    });
    call(format!("evict pod {namespace}/{name}"), async {
        let url = <Pod as kube::Resource>::url_path(&(), Some(namespace));
        let body = eviction.to_string().into_bytes();
        let request =
            Request::new(url).create_subresource("eviction", name, &PostParams::default(), body);
        match client.request_text(request.map_err(kube::Error::BuildRequest)?).await {
            // It is gone, or another pod has its name.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
            // 500 is the answer for a pod with two budgets.
            Err(kube::Error::Api(status)) if matches!(status.code, 429 | 500) => {
                let cause = status.details.iter().flat_map(|details| &details.causes).next();
                Ok(Some(cause.map_or(&status.message, |cause| &cause.message).clone()))
            }
            result => result.map(|_| None),
        }
    })
    .await
}

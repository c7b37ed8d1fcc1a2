//! The API writes of a release. Each applies only to the intended object, and is idempotent.
//!
//! The cached Node saves a read, but may be stale. So a write has a precondition, and only a fresh
//! read may show that there is nothing to write.

use std::num::NonZeroU32;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use unmoor_core::engine::Failure;
use unmoor_core::model::{Pod, Trigger};
use unmoor_core::objects::convert;
use unmoor_core::safety::{PodReleased, Released};

use super::Live;
use crate::cluster::{ATTEMPTS, ApiError, ErrorKind, again_on_conflict, call, node, optional};

pub async fn close(live: &Live, trigger: Trigger) -> Result<(), ApiError> {
    let (client, name) = (live.client(), live.node_name());
    if let Some(cached) = live.node().as_deref()
        && let Some(patch) = node::marks_patch(cached, |_, marks| marks.close(trigger))
    {
        match node::patch_version(client, cached, &PatchParams::default(), patch).await {
            Err(error) if error.is_conflict() => {}
            written => return written.map(drop),
        }
    }
    node::close(client, name, trigger).await.map(drop)
}

/// A dry run passes through authorization and admission, as the deletion would.
pub async fn check_deletion(client: &Client, pod: &Pod) -> Result<(), ApiError> {
    let pods = Api::<core::Pod>::namespaced(client.clone(), &pod.namespace);
    let dry_run = DeleteParams::default().dry_run();
    optional(call(format!("delete pod {pod}"), pods.delete(&pod.name, &dry_run)).await).map(drop)
}

pub async fn delete_pod(
    live: &Live,
    pod: &Pod,
    seconds: NonZeroU32,
    why: Trigger,
) -> Result<(), ApiError> {
    let (pods, node) = (Api::namespaced(live.client().clone(), &pod.namespace), live.node_name());
    let delete = async || delete_if_running(&pods, node, pod, seconds.get(), why).await;
    optional(again_on_conflict(delete).await).map(drop)
}

/// The API server ignores the grace period of a pod that has finished or has no node, and removes
/// it at once. So the delete requires the resource version that was seen to be neither.
async fn delete_if_running(
    pods: &Api<core::Pod>,
    node: &str,
    pod: &Pod,
    seconds: u32,
    why: Trigger,
) -> Result<(), ApiError> {
    let object = call(format!("read pod {pod}"), pods.get(&pod.name)).await?;
    let now = convert::pod(&object);
    let is_here = convert::node_of(&object) == Some(node);
    let soon_enough = now.deleting.is_some_and(|grace| grace.as_secs() <= seconds.into());
    if now.uid != pod.uid || !is_here || now.finished || soon_enough {
        return Ok(());
    }
    let mut version = object.resource_version();
    drop(object);
    if now.deleting.is_none() {
        let condition = disruption(&format!("The node gives its volumes back: {why}"));
        match mark(pods, pod, &version, "disrupted", json!({"conditions": [condition]})).await {
            Ok(marked) => version = marked.resource_version(),
            // The condition only informs Jobs. A refusal to set it must not block the release.
            Err(error) if is_refusal(&error) => tracing::warn!("{error}"),
            Err(error) => return Err(error),
        }
    }
    delete(pods, pod, seconds, version).await.map(drop)
}

/// The condition by which a Job knows that its pod did not fail by itself.
pub fn disruption(message: &str) -> Value {
    json!({
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "DeletionByUnmoor",
        "message": message,
        "lastTransitionTime": Time(Timestamp::now()),
    })
}

/// Patches the pod's status, if its resource version is still `version`.
async fn mark(
    pods: &Api<core::Pod>,
    pod: &Pod,
    version: &Option<String>,
    what: &str,
    status: Value,
) -> Result<core::Pod, ApiError> {
    let patch =
        Patch::Strategic(json!({"metadata": {"resourceVersion": version}, "status": status}));
    let doing = format!("mark pod {pod} as {what}");
    call(doing, pods.patch_status(&pod.name, &PatchParams::default(), &patch)).await
}

fn is_refusal(error: &ApiError) -> bool {
    matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::Invalid)
}

pub async fn finish_pod(client: &Client, proof: &PodReleased) -> Result<(), Failure> {
    let pod = proof.pod();
    let pods = Api::namespaced(client.clone(), &pod.namespace);
    let left = force_delete(&pods, pod).await?;
    let is_kept = |left: &core::Pod| !left.finalizers().is_empty() && !convert::is_finished(left);
    let Some(left) = left.filter(is_kept) else { return Ok(()) };
    // A pod with a finalizer holds its volumes until its status says that it has stopped, and a Job
    // may delay its replacement until then. The kubelet that would say so may be gone.
    let failed = json!({"phase": "Failed"});
    Ok(optional(mark(&pods, pod, &left.resource_version(), "failed", failed).await).map(drop)?)
}

/// Deletes with no grace. A pod that is gone or replaced is a success.
pub async fn force_delete(pods: &Api<core::Pod>, pod: &Pod) -> Result<Option<core::Pod>, ApiError> {
    match delete(pods, pod, 0, None).await {
        // The UID is the only precondition, so a conflict means that a new pod has the name.
        Err(error) if error.is_not_found() || error.is_conflict() => Ok(None),
        result => result,
    }
}

/// Returns the pod as the delete request left it, if the API server sends it back.
async fn delete(
    pods: &Api<core::Pod>,
    pod: &Pod,
    seconds: u32,
    resource_version: Option<String>,
) -> Result<Option<core::Pod>, ApiError> {
    let same = Preconditions { uid: Some(pod.uid.0.clone()), resource_version };
    let params = DeleteParams::default().grace_period(seconds).preconditions(same);
    Ok(call(format!("delete pod {pod}"), pods.delete(&pod.name, &params)).await?.left())
}

pub async fn remove_from_volumes_in_use(live: &Live, proofs: &[Released]) -> Result<(), ApiError> {
    let (client, name) = (live.client(), live.node_name());
    let released: Vec<String> = proofs.iter().map(|proof| proof.volume().unique_name()).collect();
    let mut listed = match live.node().as_deref().map(node::names_in_use) {
        Some(listed) if released.iter().all(|one| listed.contains(one)) => listed.to_vec(),
        _ => node::names_in_use(&node::get(client, name).await?).to_vec(),
    };
    let mut attempt = 1;
    loop {
        let rest: Vec<&String> = listed.iter().filter(|one| !released.contains(one)).collect();
        if rest.len() == listed.len() {
            return Ok(());
        }
        let Err(error) = node::replace_in_use(client, name, &listed, &rest, &[]).await else {
            return Ok(());
        };
        if error.kind() != ErrorKind::Invalid || attempt == ATTEMPTS {
            return Err(error);
        }
        // A failed `test` and a policy's refusal have the same code. Retry only on a changed list.
        let current = node::names_in_use(&node::get(client, name).await?).to_vec();
        if current == listed {
            return Err(error);
        }
        (listed, attempt) = (current, attempt + 1);
    }
}

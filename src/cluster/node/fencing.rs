//! API writes for a powered-off machine. Each applies only to the intended object UID or boot.

use k8s_openapi::api::core::v1::{self as core, Node};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use unmoor_core::objects::convert;
use unmoor_core::safety::power::PoweredOff;
use unmoor_core::safety::{PodReleased, Released};

use crate::cluster::live::writes;
use crate::cluster::node::{self, Marks};
use crate::cluster::{ApiError, ErrorKind, call, optional, read};

pub async fn close(client: &Client, name: &str, proof: &PoweredOff<'_>) -> Result<(), ApiError> {
    taint(client, name, proof, |marks| marks.fence(Timestamp::now())).await
}

/// An out-of-service taint that someone else set has the same effect, and is left unchanged.
pub async fn put_out_of_service(
    client: &Client,
    name: &str,
    proof: &PoweredOff<'_>,
) -> Result<(), ApiError> {
    taint(client, name, proof, node::Marks::put_out_of_service).await
}

async fn taint(
    client: &Client,
    name: &str,
    proof: &PoweredOff<'_>,
    change: impl Fn(&mut Marks),
) -> Result<(), ApiError> {
    let seen = proof.node();
    let is_same = |node: &Node| {
        node.uid().as_ref() == Some(&seen.uid) && node::boot_id(node) == seen.boot_id.as_deref()
    };
    let node = node::edit(client, name, |node, marks| {
        if is_same(node) {
            change(marks);
        }
    });
    let booted =
        || ApiError::because(ErrorKind::Conflict, format!("taint node {name}"), "it has booted");
    is_same(&node.await?).then_some(()).ok_or_else(booted)
}

/// Marks the pod Failed before the force delete, so that a kubelet that sees it starts nothing.
pub async fn finish_pod(client: &Client, proof: &PodReleased) -> Result<(), ApiError> {
    let pod = proof.pod();
    let pods = Api::<core::Pod>::namespaced(client.clone(), &pod.namespace);
    let object = read(&pods, "pod", &pod.name).await?;
    let Some(object) = object.filter(|it| it.uid().as_ref() == Some(&pod.uid.0)) else {
        return Ok(());
    };
    if !convert::is_finished(&object) {
        let (reason, message) = ("DeletionByUnmoor", "The node's machine is off");
        let status = json!({
            "phase": "Failed",
            "reason": reason,
            "message": message,
            "conditions": [writes::disruption(message)],
        });
        // A UID is immutable, so having it in the patch acts as a precondition.
        let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": status}));
        let params = PatchParams::default();
        let marked = pods.patch_status(&pod.name, &params, &patch);
        optional(call(format!("mark pod {pod} as failed"), marked).await)?;
    }
    writes::force_delete(&pods, pod).await.map(drop)
}

/// Removes the released volumes from `volumesInUse`, if the boot ID is unchanged. A kubelet reports
/// its new boot ID before it mounts anything, so a write that arrives after that fails.
pub async fn remove_from_volumes_in_use(
    client: &Client,
    name: &str,
    off: &PoweredOff<'_>,
    proofs: &[Released],
) -> Result<(), ApiError> {
    let seen = off.node();
    let is_released = |name: &String| proofs.iter().any(|it| it.volume().unique_name() == *name);
    let rest: Vec<_> = seen.names_in_use.iter().filter(|name| !is_released(name)).collect();
    let boot = seen.boot_id.as_deref().unwrap_or_default();
    let tests = [("/metadata/uid", &*seen.uid), ("/status/nodeInfo/bootID", boot)];
    node::replace_in_use(client, name, &seen.names_in_use, &rest, &tests).await
}

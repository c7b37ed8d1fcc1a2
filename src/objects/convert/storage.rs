//! Recognises the pods on which other pods' volumes depend.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::model::systems;

/// The sidecars of a CSI node plugin, and of the controller that does the detaching.
const SIDECARS: [&str; 2] = ["node-driver-registrar", "csi-attacher"];

/// Where a CSI node plugin tells the kubelet about itself.
const REGISTRY: &str = "/plugins_registry";

pub fn serves_storage(pod: &Pod) -> bool {
    systems::serves_storage(pod.labels()) || is_csi_plugin(pod)
}

pub(super) fn is_csi_plugin(pod: &Pod) -> bool {
    let registers = (super::volumes(pod).iter())
        .filter_map(|volume| volume.host_path.as_ref())
        .any(|host| host.path.trim_end_matches('/').ends_with(REGISTRY));
    let has_sidecar = pod.spec.iter().flat_map(|spec| &spec.containers).any(|container| {
        let image = container.image.as_deref().unwrap_or_default();
        SIDECARS.iter().any(|sidecar| image.contains(sidecar) || container.name.contains(sidecar))
    });
    registers || has_sidecar
}

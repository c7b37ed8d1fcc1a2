//! Recognises the pods on which other pods' volumes depend.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

/// A label's key, and what its value starts with.
const LABELS: [(&str, &str); 19] = [
    ("longhorn.io/component", "instance-manager"),
    ("longhorn.io/component", "share-manager"),
    ("app", "longhorn-csi-plugin"),
    ("app", "longhorn-manager"),
    ("app", "rook-ceph-osd"),
    ("app", "rook-ceph-mon"),
    ("app", "rook-ceph-mgr"),
    ("app", "rook-ceph-mds"),
    ("app", "rook-ceph-nfs"),
    ("app", "io-engine"),
    ("openebs.io/controller", ""),
    ("openebs.io/replica", ""),
    ("openebs.io/target", ""),
    ("openebs.io/nfs-server", ""),
    ("app.kubernetes.io/component", "linstor-satellite"),
    ("app.kubernetes.io/component", "linstor-controller"),
    ("app.kubernetes.io/name", "juicefs-mount"),
    ("app", "nfs-server-provisioner"),
    ("name", "portworx"),
];

/// The sidecars of a CSI node plugin, and of the controller that does the detaching.
const SIDECARS: [&str; 2] = ["node-driver-registrar", "csi-attacher"];

/// Where a CSI node plugin tells the kubelet about itself.
const REGISTRY: &str = "/plugins_registry";

pub fn serves_storage(pod: &Pod) -> bool {
    let labelled = LABELS
        .iter()
        .any(|(key, start)| pod.labels().get(*key).is_some_and(|value| value.starts_with(start)));
    let registers = (super::volumes(pod).iter())
        .filter_map(|volume| volume.host_path.as_ref())
        .any(|host| host.path.trim_end_matches('/').ends_with(REGISTRY));
    let has_sidecar = pod.spec.iter().flat_map(|spec| &spec.containers).any(|container| {
        let image = container.image.as_deref().unwrap_or_default();
        SIDECARS.iter().any(|sidecar| image.contains(sidecar) || container.name.contains(sidecar))
    });
    labelled || registers || has_sidecar
}

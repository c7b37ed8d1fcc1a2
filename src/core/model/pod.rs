//! What a release needs to know about a pod.

use std::collections::BTreeMap;
use std::time::Duration;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::VolumeId;

/// The UID under which the kubelet runs a pod. Names are reused; this is not.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(transparent)]
pub struct PodUid(pub String);

#[derive(Clone, Debug, Default, PartialEq, Display)]
#[display("{namespace}/{name}")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: PodUid,
    pub labels: BTreeMap<String, String>,
    /// The owner that would create a new pod in its place.
    pub controller: Option<Controller>,
    /// Run by the kubelet from a file; the API object is only a mirror.
    pub is_static: bool,
    pub preference: Option<Preference>,
    pub serves_storage: bool,
    pub tolerates_our_taint: bool,
    /// Of system-critical priority, which the kubelet's own shutdown stops after all others.
    pub is_critical: bool,
    /// How long the pod asks to stay on a node that is not Ready, where that is longer than
    /// Kubernetes' default. `Duration::MAX` is for ever.
    pub rides_out: Option<Duration>,
    /// Its `terminationGracePeriodSeconds`.
    pub grace: Duration,
    /// Its native sidecars by name, in the order in which they stop.
    pub sidecars: Vec<String>,
    /// The grace of a deletion that is under way.
    pub deleting: Option<Duration>,
    /// The deletion is a taint-based eviction by Kubernetes: by default, after five minutes of a
    /// Node that is not Ready. With no kubelet, the pod runs on.
    pub is_evicted_by_taint: bool,
    /// Succeeded or Failed, which the kubelet reports only once it will start no container again.
    pub finished: bool,
    pub ready: bool,
    pub volumes: Vec<VolumeId>,
    /// Claims that could not be read, so `volumes` may be incomplete.
    pub unread_claims: Vec<String>,
    pub local: LocalData,
}

/// A pod's data that would not follow it to another node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalData {
    /// Directories and disks of the host that may hold its data, and that tie no pod to the node.
    pub host_paths: Vec<String>,
    /// By PersistentVolume, the directory or disk of the host that is behind one of its claims.
    pub volume_paths: BTreeMap<String, String>,
    /// An `emptyDir` on disk, which outlives a reboot but not the pod.
    pub has_empty_dir: bool,
    /// The claims of its generic ephemeral volumes, which are deleted with it.
    pub ephemeral_claims: Vec<String>,
    /// The pod has a claim, other than an ephemeral one, to a volume that no other node can use.
    pub has_bound_claim: bool,
}

impl Pod {
    /// Finished and force-deleted. A finalizer keeps the object, but it holds no volume.
    pub fn is_only_a_record(&self) -> bool {
        self.finished && self.deleting == Some(Duration::ZERO) && !self.is_static
    }

    /// Its controller would make a new one on another node.
    pub fn is_replaceable(&self) -> bool {
        self.controller.is_some() && !self.is_static && !self.is_owned_by("DaemonSet")
    }

    pub fn is_evictable(&self) -> bool {
        self.is_replaceable() && self.preference != Some(Preference::Never)
    }

    /// Its controller makes the next pod as soon as this one is marked for deletion. A StatefulSet
    /// and a DaemonSet are known to wait until it has gone; of other owners that cannot be assumed.
    pub(crate) fn is_replaced_at_deletion(&self) -> bool {
        self.is_replaceable() && !self.is_owned_by("StatefulSet")
    }

    /// It has neither finished nor been marked for deletion.
    pub const fn is_active(&self) -> bool {
        !self.finished && self.deleting.is_none()
    }

    /// Nobody has asked for it to go, and it has no successor yet.
    pub fn could_stay(&self) -> bool {
        let is_only_marked = self.is_evicted_by_taint && !self.is_replaced_at_deletion();
        !self.finished && (self.deleting.is_none() || is_only_marked)
    }

    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.controller.as_ref().is_some_and(|controller| controller.kind == kind)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Controller {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

/// Whether a pod's object shows that the kubelet has seen its deletion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acknowledgement {
    /// It has no `status.observedGeneration`, as before Kubernetes 1.34.
    #[default]
    Unsupported,
    /// It has a finalizer, whose controller may read how its containers ended.
    LastStatusWanted,
    Awaited,
    /// Its `status.observedGeneration` has caught up with its deletion.
    Given,
    /// The same, but this kubelet may restart one of its sidecars while it terminates.
    SidecarMayRestart,
}

/// The pod's `unmoor.io/release` annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    Never,
    Last,
}

/// Which pods a release may remove.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRules {
    pub scope: Scope,
    pub unmanaged: Unmanaged,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Only pods with a volume that can move
    #[default]
    Volumes,
    /// Every pod that a controller will recreate elsewhere
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Unmanaged {
    /// Keep pods that no controller would recreate
    #[default]
    Keep,
    /// Delete them too
    Delete,
}

//! The only maker of proofs. Whatever lets a volume move early takes one as its argument.
//!
//! A reading that is missing counts against the volume.

use std::fmt;

use serde::Serialize;

use crate::model::{Pod, PodUid, VolumeId};

/// What one scan of the host found out about one volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    /// Its pods whose cgroups are not empty.
    pub running_pods: Vec<PodUid>,
    /// Its mount points in the host's mount namespace.
    pub mounts: Vec<String>,
    /// Open files, mappings, loop devices, and mounts in other namespaces.
    pub holders: Vec<Holder>,
    pub backing: Backing,
    /// Mappings that were flushed but that only the driver can remove (iSCSI, LUKS).
    pub left_behind: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Holder {
    /// None for a holder in the kernel, such as a loop device.
    pub pid: Option<u32>,
    pub command: String,
    pub how: String,
}

/// The state of what is behind the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Each device has no I/O in flight, was opened exclusively and was flushed; or it is gone.
    Idle,
    /// A network filesystem, with no device to test.
    Share,
    /// The volume was never seen mounted, so its device is not known. `set_up` says that the
    /// kubelet still has directories for it and that the driver has not confirmed a teardown.
    NeverSeen { set_up: bool },
    /// Claimed, busy, hung or unreadable, in words that name the device.
    Busy(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Blocked {
    #[error("pod {0} still has processes")]
    Running(PodUid),
    #[error("held by {0}")]
    Held(Holder),
    #[error("still mounted at {0}")]
    Mounted(String),
    #[error("{0}")]
    Busy(String),
    #[error("it was unmounted unseen, and the driver has not confirmed that it is torn down")]
    Unseen,
    #[error("the kubelet could still start pod {0}")]
    Unsettled(PodUid),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "{} (pid {pid}, {})", self.command, self.how),
            None => write!(f, "{} ({})", self.command, self.how),
        }
    }
}

impl Evidence {
    /// The first reason for which this node may still write to the volume.
    pub fn obstacle(&self) -> Option<Blocked> {
        if let Some(pod) = self.running_pods.first() {
            return Some(Blocked::Running(pod.clone()));
        }
        if let Some(holder) = self.holders.first() {
            return Some(Blocked::Held(holder.clone()));
        }
        if let Some(mount) = self.mounts.first() {
            return Some(Blocked::Mounted(mount.clone()));
        }
        match &self.backing {
            Backing::Idle | Backing::Share | Backing::NeverSeen { set_up: false } => None,
            Backing::NeverSeen { set_up: true } => Some(Blocked::Unseen),
            Backing::Busy(why) => Some(Blocked::Busy(why.clone())),
        }
    }
}

/// Proof that this node cannot write to a volume, and will not start to.
#[derive(Clone, Debug)]
pub struct Released(VolumeId);

impl Released {
    pub fn volume(&self) -> &VolumeId {
        &self.0
    }
}

/// Proof that a pod has stopped for good, and that each volume which moves with it is released.
#[derive(Clone, Debug)]
pub struct PodReleased(Pod);

impl PodReleased {
    pub fn pod(&self) -> &Pod {
        &self.0
    }
}

/// `unsettled` are the users that the kubelet could have started when the scan began.
pub(super) fn prove_free(
    volume: &VolumeId,
    evidence: &Evidence,
    unsettled: &[PodUid],
) -> Result<Released, Blocked> {
    match (evidence.obstacle(), unsettled.first()) {
        (Some(obstacle), _) => Err(obstacle),
        (None, Some(pod)) => Err(Blocked::Unsettled(pod.clone())),
        (None, None) => Ok(Released(volume.clone())),
    }
}

/// `proofs` has an entry for each of the pod's volumes that is to move.
pub(super) fn prove_pod<'a>(
    pod: &Pod,
    stopped_for_good: bool,
    mut proofs: impl Iterator<Item = Option<&'a Released>>,
) -> Option<PodReleased> {
    (stopped_for_good && proofs.all(|proof| proof.is_some())).then(|| PodReleased(pod.clone()))
}

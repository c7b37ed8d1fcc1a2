//! What a release has to know of Longhorn beyond its attachments.

use std::collections::BTreeMap;

use super::{Pod, VolumeId, systems};

const DRIVER: &str = "driver.longhorn.io";

/// The volumes that have a usable replica on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Replicas(BTreeMap<VolumeId, Copies>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copies {
    /// No node that stays has a healthy replica.
    OnlyHere,
    AlsoElsewhere,
}

/// How far a volume has got on its way from this node to the next, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Handover {
    WantedHere,
    /// Its engine here, or one of its replicas, has yet to stop.
    Stopping,
    /// It is detached, and no node has asked for it.
    Unclaimed,
    /// It is on its way to another node, and that takes every replica's node.
    Attaching,
    /// A pod there has yet to mount it, and Longhorn's driver may ask this node's manager for that.
    Mounting,
    Done,
}

impl Replicas {
    pub fn volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.0.keys()
    }

    pub fn is_last(&self, volume: &VolumeId) -> bool {
        self.0.get(volume) == Some(&Copies::OnlyHere)
    }

    /// The volumes whose only healthy replica is here.
    pub fn last(&self) -> impl Iterator<Item = &VolumeId> {
        self.volumes().filter(|volume| self.is_last(volume))
    }
}

impl FromIterator<(VolumeId, Copies)> for Replicas {
    fn from_iter<I: IntoIterator<Item = (VolumeId, Copies)>>(volumes: I) -> Self {
        Self(volumes.into_iter().collect())
    }
}

impl Handover {
    /// The same, given that a pod on another node is waiting for the volume.
    pub const fn awaited(self) -> Self {
        match self {
            // Longhorn turns the attacher away during a detach, and that pauses before it asks again.
            Self::Unclaimed => Self::Attaching,
            Self::Done => Self::Mounting,
            other => other,
        }
    }
}

impl VolumeId {
    pub fn longhorn(name: impl Into<String>) -> Self {
        Self::new(DRIVER, name)
    }

    pub fn is_longhorns(&self) -> bool {
        self.driver == DRIVER
    }
}

/// The volume that this pod serves over NFS, if it is a share manager.
pub fn shared_volume(pod: &Pod) -> Option<VolumeId> {
    let name = pod.labels.get("longhorn.io/share-manager")?;
    systems::is_longhorn(&pod.labels, "share-manager").then(|| VolumeId::longhorn(name))
}

pub fn uses_longhorn(pod: &Pod) -> bool {
    pod.volumes.iter().any(VolumeId::is_longhorns) || shared_volume(pod).is_some()
}

pub fn only_replica(volume: &VolumeId) -> String {
    format!("Longhorn volume {} has its only healthy replica here", volume.handle)
}

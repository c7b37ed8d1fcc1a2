//! A pod or a claim, with its volumes, their attachments, and the nodes and pods that hold them.

use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};

use crate::model::VolumeId;
use crate::objects::attachment::Attachment;

pub struct Trace {
    pub namespace: String,
    /// The one that was asked about.
    pub pod: Option<Pod>,
    pub claims: Vec<ClaimTrace>,
}

pub struct ClaimTrace {
    pub name: String,
    pub claim: Option<PersistentVolumeClaim>,
    pub volume: Option<PersistentVolume>,
    pub id: Option<VolumeId>,
    /// The pods that name the claim.
    pub users: Vec<Pod>,
    pub holds: Vec<TracedAttachment>,
}

/// An attachment of the volume.
pub struct TracedAttachment {
    pub attachment: Attachment,
    pub node: Option<Node>,
    /// The machine that had the node's name when it was made, if that was another.
    pub earlier_machine: Option<String>,
}

//! A VolumeAttachment in compact form.

use k8s_openapi::api::storage::v1::{VolumeAttachment, VolumeError};
use k8s_openapi::jiff::Timestamp;

use crate::model::{self, DetachError};

const MACHINE: &str = "csi.alpha.kubernetes.io/node-id";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    pub name: String,
    pub uid: String,
    pub version: String,
    pub node: String,
    pub driver: String,
    pub persistent_volume: Option<String>,
    pub attached: bool,
    pub created_at: Option<Timestamp>,
    pub deleted_at: Option<Timestamp>,
    pub attach_error: Option<String>,
    pub detach_error: Option<String>,
    pub finalizers: Vec<String>,
    /// The CSI node ID of the machine, as the attacher recorded it at the attach.
    pub made_for: Option<String>,
}

impl From<VolumeAttachment> for Attachment {
    fn from(VolumeAttachment { metadata, spec, status }: VolumeAttachment) -> Self {
        let status = status.unwrap_or_default();
        let message = |error: VolumeError| error.message.unwrap_or_default();
        Self {
            made_for: metadata.annotations.and_then(|mut all| all.remove(MACHINE)),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            node: spec.node_name,
            driver: spec.attacher,
            persistent_volume: spec.source.persistent_volume_name,
            attached: status.attached,
            created_at: metadata.creation_timestamp.map(|time| time.0),
            deleted_at: metadata.deletion_timestamp.map(|time| time.0),
            attach_error: status.attach_error.map(message),
            detach_error: status.detach_error.map(message),
            finalizers: metadata.finalizers.unwrap_or_default(),
        }
    }
}

impl Attachment {
    /// Names the machine that this was attached to, if another machine may have the node's name by
    /// now. A pod that runs on the volume disproves that: a driver can change a node's ID, and a
    /// kubelet can register again.
    pub fn earlier_machine(
        &self,
        node_id: Option<&String>,
        node_made: Option<Timestamp>,
    ) -> Option<String> {
        let renamed = self.made_for.clone().filter(|then| node_id.is_some_and(|now| now != then));
        let is_older = self.created_at.zip(node_made).is_some_and(|(own, node)| own < node);
        renamed.or_else(|| is_older.then(|| format!("the previous {}", self.node)))
    }

    /// The PersistentVolume's name, or else the attachment's.
    pub fn volume_name(&self) -> &str {
        self.persistent_volume.as_deref().unwrap_or(&self.name)
    }
}

impl From<Option<VolumeAttachment>> for model::Attachment {
    fn from(object: Option<VolumeAttachment>) -> Self {
        match object {
            None => Self::Gone,
            Some(object) if object.metadata.deletion_timestamp.is_none() => Self::Attached,
            Some(object) => Self::Detaching {
                error: object.status.and_then(|status| status.detach_error).map(|it| DetachError {
                    message: it.message.unwrap_or_default(),
                    at: it.time.map(|time| time.0.as_second()),
                }),
            },
        }
    }
}

//! A VolumeAttachment in compact form.

use k8s_openapi::api::storage::v1::{VolumeAttachment, VolumeError};
use k8s_openapi::jiff::Timestamp;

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
}

impl From<VolumeAttachment> for Attachment {
    fn from(VolumeAttachment { metadata, spec, status }: VolumeAttachment) -> Self {
        let status = status.unwrap_or_default();
        let message = |error: VolumeError| error.message.unwrap_or_default();
        Self {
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
    /// The PersistentVolume's name, or else its own.
    pub fn volume_name(&self) -> &str {
        self.persistent_volume.as_deref().unwrap_or(&self.name)
    }
}

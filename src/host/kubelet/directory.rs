//! Reads which volumes the kubelet has set up. This touches the disk, so it may fail or hang.
//!
//! It never looks inside a mount point, whose server may be dead.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use unmoor_core::model::{PodUid, VolumeId};

use super::layout::{BLOCK_DIRECTORY, CSI, CSI_DIRECTORY, Slot, plugin_named};
use crate::host::cached::stat_cached;
use crate::host::files::{names, present};
use crate::host::mountinfo::Dev;

const LARGEST_RECORD: u64 = 64 * 1024;

/// What a `vol_data.json` says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: VolumeId,
    /// An inline ephemeral volume, which lives and dies with its pod.
    pub inline: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SlotEntry {
    pub identity: Option<Identity>,
    /// The device that an in-tree block volume's link leads to.
    pub node: Option<Dev>,
}

pub type Listing = BTreeMap<Slot, SlotEntry>;

impl Identity {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct VolData {
            driver_name: String,
            volume_handle: String,
            volume_lifecycle_mode: Option<String>,
        }
        let record: VolData = serde_json::from_slice(bytes).ok()?;
        (!record.driver_name.is_empty() && !record.volume_handle.is_empty()).then(|| Self {
            id: VolumeId::new(record.driver_name, record.volume_handle),
            inline: record.volume_lifecycle_mode.as_deref() == Some("Ephemeral"),
        })
    }
}

pub fn read(root: &Path) -> io::Result<Listing> {
    // A directory that has vanished must not read as one with no volumes.
    std::fs::read_dir(root)?;
    let mut listing = Listing::new();
    for pod in names(root.join("pods"))? {
        read_pod(root, &PodUid(pod), &mut listing)?;
    }
    for driver in names(root.join(CSI_DIRECTORY))?.iter().filter(|name| *name != "volumeDevices") {
        let directory = root.join(CSI_DIRECTORY).join(driver);
        for name in names(&directory)? {
            if let Some(entry) = record(&directory.join(&name))? {
                listing.insert(Slot::Stage { driver: driver.clone(), name }, entry);
            }
        }
    }
    read_block(&root.join(BLOCK_DIRECTORY), &mut listing)?;
    Ok(listing)
}

fn read_pod(root: &Path, pod: &PodUid, listing: &mut Listing) -> io::Result<()> {
    let volumes = |area: &str| -> io::Result<Vec<_>> {
        let area = root.join("pods").join(&pod.0).join(area);
        let mut found = Vec::new();
        for directory in names(&area)? {
            let Some(plugin) = plugin_named(&directory) else { continue };
            for name in names(area.join(&directory))? {
                found.push((area.join(&directory).join(&name), plugin.clone(), name));
            }
        }
        Ok(found)
    };
    for (path, plugin, name) in volumes("volumes")? {
        let entry = if plugin == CSI { record(&path)? } else { None };
        listing.insert(Slot::Publish { pod: pod.clone(), plugin, name }, entry.unwrap_or_default());
    }
    for (path, plugin, name) in volumes("volumeDevices")? {
        let target = (plugin != CSI).then(|| stat_cached(&path).ok()).flatten();
        let entry = SlotEntry { identity: None, node: target.and_then(|target| target.node) };
        listing.insert(Slot::BlockLink { pod: pod.clone(), plugin, name }, entry);
    }
    Ok(())
}

fn read_block(directory: &Path, listing: &mut Listing) -> io::Result<()> {
    for name in names(directory)? {
        if let Some(entry) = record(&directory.join(&name).join("data"))? {
            listing.insert(Slot::BlockRecord { name }, entry);
        }
    }
    for name in names(directory.join("staging"))? {
        listing.insert(Slot::BlockStage { name }, SlotEntry::default());
    }
    for name in names(directory.join("publish"))? {
        for pod in names(directory.join("publish").join(&name))? {
            let slot = Slot::BlockPublish { pod: PodUid(pod), name: name.clone() };
            listing.insert(slot, SlotEntry::default());
        }
    }
    Ok(())
}

/// Reads a `vol_data.json`. One that cannot be parsed still marks its slot as set up.
fn record(directory: &Path) -> io::Result<Option<SlotEntry>> {
    let Some(file) = present(File::open(directory.join("vol_data.json")))? else { return Ok(None) };
    let mut bytes = Vec::new();
    match file.take(LARGEST_RECORD).read_to_end(&mut bytes) {
        Err(error) if error.kind() != io::ErrorKind::IsADirectory => Err(error),
        _ => Ok(Some(SlotEntry { identity: Identity::parse(&bytes), node: None })),
    }
}

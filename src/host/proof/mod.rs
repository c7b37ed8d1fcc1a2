//! Gathers the evidence that the fence judges. What cannot be read counts against the volume.

mod claim;
mod scan;

use std::collections::BTreeSet;
use std::io;

pub use claim::{Finding, Hold};

use self::claim::Claim;
use self::scan::{Interest, Scan};
use super::block::Device;
use super::cgroup::Pods;
use super::inventory::{self, Inventory, Local};
use super::source::Source;
use crate::release::ports::Subject;
use crate::release::{Backing, Evidence};

/// Evidence that stands only if each of `devices` then passes its test.
pub struct Draft {
    pub evidence: Evidence,
    pub devices: BTreeSet<Device>,
}

/// What one scan gave for each subject.
pub struct Scanned<T> {
    pub each: Vec<T>,
    /// Why there may be holders that it did not find.
    pub blind_spot: Option<String>,
}

/// Everything that has a hold on each subject, from one scan.
pub fn find(inventory: &Inventory, subjects: &[Subject]) -> io::Result<Scanned<Vec<Finding>>> {
    let claims = subjects.iter().map(|subject| Claim::new(inventory, subject));
    let claims: Vec<Claim> = claims.collect::<io::Result<_>>()?;
    let mut interest = Interest::default();
    claims.iter().for_each(|claim| claim.add_to(&mut interest));
    let scan = Scan::take(interest)?;
    let each = claims.into_iter().map(|claim| claim.findings(&scan)).collect::<io::Result<_>>()?;
    Ok(Scanned { each, blind_spot: scan.blind_spot })
}

pub fn draft(inventory: &Inventory, subjects: &[Subject]) -> io::Result<Scanned<Draft>> {
    // Read before the scan: a pod that is empty now opens nothing while the scan runs.
    let cgroups = Pods::find(&inventory.mounts)?;
    let mut drafts = Vec::new();
    for subject in subjects {
        let local = inventory.volumes.get(&subject.volume.id);
        let mut draft = backing(inventory, local)?;
        let pods = subject.pods.iter().chain(local.into_iter().flat_map(Local::pods));
        for pod in pods.collect::<BTreeSet<_>>() {
            if cgroups.is_running(pod)? {
                draft.evidence.running_pods.push(pod.clone());
            }
        }
        drafts.push(draft);
    }
    let Scanned { each, blind_spot } = find(inventory, subjects)?;
    for (Draft { evidence, .. }, findings) in drafts.iter_mut().zip(each) {
        if let Some(why) = &blind_spot {
            evidence.backing = Backing::Busy(why.clone());
        }
        for finding in findings {
            match finding.hold {
                Hold::Mount { namespace, mount } if namespace.is_own() => {
                    evidence.mounts.push(mount.point.display().to_string());
                }
                _ => evidence.holders.push(finding.holder),
            }
        }
    }
    Ok(Scanned { each: drafts, blind_spot })
}

fn backing(inventory: &Inventory, local: Option<&Local>) -> io::Result<Draft> {
    let set_up = local.map_or(!inventory.listed, |local| local.set_up);
    let sources = local.map(|local| local.sources.as_slice()).unwrap_or_default();
    let mut devices: BTreeSet<Device> =
        sources.iter().filter_map(Source::own_device).cloned().collect();
    let mut left_behind = BTreeSet::new();
    let mut doubt = None;
    for source in sources {
        let Source::Directory(tree, device) = source else { continue };
        let mut vital = inventory::vital(&inventory.root, &inventory.mounts);
        if devices.contains(device) || vital.any(|(mount, _)| mount.dev == tree.dev) {
            continue;
        }
        // Only the driver knows whether the rest of the filesystem leaves with the volume.
        match inventory.mounts.iter().find(|mount| mount.dev == tree.dev && !device.has_left()) {
            None => drop(devices.insert(device.clone())),
            Some(rest) => {
                let rest = format!("{} mounted at {}", device.path, rest.point.display());
                doubt = set_up.then(|| format!("its driver has not let go of {rest}"));
                left_behind.insert(rest);
            }
        }
    }
    for device in devices.iter().filter(|device| !device.has_left()) {
        left_behind.extend(device.mappings()?);
    }
    let backing = match doubt {
        Some(doubt) => Backing::Busy(doubt),
        None if sources.is_empty() => Backing::NeverSeen { set_up },
        None if devices.is_empty() => Backing::Share,
        None => Backing::Idle,
    };
    let evidence = Evidence {
        running_pods: Vec::new(),
        mounts: Vec::new(),
        holders: Vec::new(),
        backing,
        left_behind: left_behind.into_iter().collect(),
    };
    Ok(Draft { evidence, devices })
}

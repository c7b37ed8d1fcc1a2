//! Runs the proof: one scan for all volumes, then each device's test on a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use serde::Serialize;

use super::{KERNEL_LIMIT, Machine};
use crate::host::block::{Device, Flush};
use crate::host::files::about;
use crate::host::inventory::Inventory;
use crate::host::proof::{self, Draft, Finding, Scanned};
use crate::host::takeover::csi;
use crate::host::threads::lock;
use crate::model::{PodUid, Volume, VolumeId};
use crate::release::ports::Subject;
use crate::release::{Backing, Evidence, Holder};

/// A test that takes longer goes on. If it passes, the device gets more time at the next call.
const DEVICE_LIMIT: Duration = Duration::from_secs(2);
const SLOWEST: Duration = Duration::from_secs(5);
/// Bounds the memory that the threads take.
pub(super) const DEVICES_AT_ONCE: usize = 32;

/// What `unmoor volumes` prints.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub volumes: Vec<VolumeReport>,
    /// What could not be read, and so may be missing.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeReport {
    pub driver: String,
    pub handle: String,
    pub persistent_volume: Option<String>,
    /// The block device, or a share's address.
    pub device: Option<String>,
    pub pods: Vec<PodUid>,
    pub mounts: Vec<String>,
    pub holders: Vec<Holder>,
    pub free: bool,
    /// Why it is not free.
    pub reason: Option<String>,
}

impl Machine {
    /// Every volume that the kubelet has set up or that is still held. It changes nothing.
    pub async fn report(kubelet_dir: Option<PathBuf>, state_dir: &Path) -> anyhow::Result<Report> {
        let machine = Self { saves: false, ..Self::discover(kubelet_dir, None, state_dir).await? };
        let inventory = machine.inventory(Vec::new()).await?;
        let mut warnings = Vec::new();
        if !inventory.listed {
            let directory = machine.directory.display();
            let unreadable = format!("cannot read {directory}; run as root, and check its disk");
            anyhow::ensure!(inventory.present().next().is_some(), unreadable);
            warnings.push(unreadable);
        }
        let (mut subjects, mut rows) = (Vec::new(), Vec::new());
        for (id, local) in inventory.volumes.iter().filter(|(_, local)| !local.inline) {
            let footprint = local.footprint(id);
            let device = local.sources.first().map(|source| source.name().to_owned());
            subjects.push(Subject { volume: Volume::bare(id.clone()), pods: footprint.pods });
            rows.push((footprint.persistent_volume, device, local.is_present()));
        }
        let evidence = machine.evidence(inventory, &subjects, Flush::No).await?;
        warnings.extend(evidence.blind_spot);
        let all = subjects.into_iter().zip(rows).zip(evidence.each);
        let reports =
            all.filter_map(|((subject, (persistent_volume, device, present)), evidence)| {
                let reason = evidence.obstacle().map(|obstacle| obstacle.to_string());
                (present || reason.is_some()).then(|| VolumeReport {
                    driver: subject.volume.id.driver,
                    handle: subject.volume.id.handle,
                    persistent_volume,
                    device,
                    pods: subject.pods.into_iter().collect(),
                    mounts: evidence.mounts,
                    holders: evidence.holders,
                    free: reason.is_none(),
                    reason,
                })
            });
        Ok(Report { volumes: reports.collect(), warnings })
    }

    pub(super) async fn evidence(
        &self,
        inventory: Inventory,
        of: &[Subject],
        flush: Flush,
    ) -> io::Result<Scanned<Evidence>> {
        let Scanned { each: drafts, blind_spot } = self.scan(inventory, of, proof::draft).await?;
        let finish = async |(at, Draft { mut evidence, devices })| {
            for device in devices {
                // An exclusive open would fail anyway, and could get in the driver's way.
                let tested = match evidence.obstacle() {
                    None => self.test(device, flush).await,
                    Some(_) if evidence.backing != Backing::Idle => break,
                    Some(_) => Err(io::Error::other(format!("{} is in use", device.path))),
                };
                if let Err(error) = tested {
                    evidence.backing = Backing::Busy(error.to_string());
                }
            }
            (at, evidence)
        };
        let tests = stream::iter(drafts.into_iter().enumerate()).map(finish);
        let mut all: Vec<(usize, Evidence)> =
            tests.buffer_unordered(DEVICES_AT_ONCE).collect().await;
        all.sort_by_key(|(at, _)| *at);
        Ok(Scanned { each: all.into_iter().map(|(_, evidence)| evidence).collect(), blind_spot })
    }

    pub(super) async fn test(&self, device: Device, flush: Flush) -> io::Result<()> {
        let (path, slow) = (device.path.clone(), self.slow_devices.clone());
        let limit = DEVICE_LIMIT + 2 * lock(&slow).get(&path).copied().unwrap_or_default();
        let test = move || {
            let began = Instant::now();
            device.test(flush)?;
            match began.elapsed() {
                took if took > DEVICE_LIMIT / 2 => {
                    lock(&slow).insert(device.path, took.min(SLOWEST))
                }
                _ => lock(&slow).remove(&device.path),
            };
            Ok(())
        };
        self.threads.run(&path, limit, test).await.map_err(about(&path))
    }

    pub(super) async fn scan<T: Send + 'static>(
        &self,
        inventory: Inventory,
        of: &[Subject],
        read: fn(&Inventory, &[Subject]) -> io::Result<Scanned<T>>,
    ) -> io::Result<Scanned<T>> {
        if of.is_empty() {
            return Ok(Scanned { each: Vec::new(), blind_spot: None });
        }
        let subjects = of.to_vec();
        let scan = self.threads.run("scan", KERNEL_LIMIT, move || read(&inventory, &subjects));
        scan.await.map_err(about("cannot scan the processes"))
    }

    /// The holders that neither a volume's pods nor the storage stack account for, each with the
    /// pod that it belongs to. It fails when there may be others.
    pub(crate) async fn holding_pods(
        &self,
        of: &[Subject],
    ) -> io::Result<BTreeMap<VolumeId, Vec<(Holder, Option<PodUid>)>>> {
        let found = self.unexpected(of).await?;
        if let Some(why) = found.blind_spot {
            return Err(io::Error::other(why));
        }
        let with_pods = |all: Vec<Finding>| all.into_iter().map(|it| (it.holder, it.pod)).collect();
        let ids = of.iter().map(|subject| subject.volume.id.clone());
        Ok(ids.zip(found.each.into_iter().map(with_pods)).collect())
    }

    /// The holds on each volume that neither its pods nor the storage stack account for.
    pub(super) async fn unexpected(&self, of: &[Subject]) -> io::Result<Scanned<Vec<Finding>>> {
        let mut found = self.scan(self.inventory_of(of).await?, of, proof::find).await?;
        found.each.iter_mut().for_each(|all| all.retain(|finding| !finding.expected));
        if found.each.iter().flatten().any(|finding| finding.holder.pid.is_some()) {
            let plugins = csi::plugins(&self.threads, &self.directory).await;
            let is_plugins = |finding: &Finding| {
                plugins.iter().any(|(pid, pod)| {
                    finding.holder.pid == Some(*pid) || (pod.is_some() && *pod == finding.pod)
                })
            };
            found.each.iter_mut().for_each(|all| all.retain(|finding| !is_plugins(finding)));
        }
        Ok(found)
    }
}

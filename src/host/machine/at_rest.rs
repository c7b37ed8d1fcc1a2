//! What the agent asks of the machine between releases. Nothing here polls.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{StreamExt, stream};
use unmoor_core::engine::Failure;
use unmoor_core::model::VolumeId;
use unmoor_core::safety::{Footprint, Kubelet};

use super::inspection::DEVICES_AT_ONCE;
use super::{KERNEL_LIMIT, Machine};
use crate::host::files::about;
use crate::host::inventory::LocalVolume;
use crate::host::mountinfo::{self, Mount, MountWatch};
use crate::host::source::Source;

/// The least time between journal updates. Starting one pod changes the mount table a dozen times.
const SETTLE: Duration = Duration::from_millis(500);
/// The same, while another process shares the journal and records the changes sooner.
const SETTLE_AS_SECOND: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(10);
const RESPONSE_LIMIT: Duration = Duration::from_secs(5);

const RUNTIME_DIRECTORIES: [&str; 6] = [
    "/var/lib/rancher/k3s/agent/containerd",
    "/var/lib/rancher/rke2/agent/containerd",
    "/var/lib/k0s/containerd",
    "/var/snap/microk8s/common/var/lib/containerd",
    "/var/lib/containerd",
    "/var/lib/containers/storage",
];

impl Machine {
    /// Records what backs each volume in the journal, so that it can be proved free once unmounted.
    pub async fn remember(&self) -> Result<(), Failure> {
        if let Some(socket) = self.kubelet.install().runtime_socket {
            self.containers.learn_soon(socket);
        }
        self.inventory(Vec::new()).await.map_err(Failure::new)?;
        let saved = self.with_journal(|journal| {
            journal.prune();
            journal.save()
        });
        saved.await.and(self.kubelet.remember().await).map_err(Failure::new)
    }

    /// Calls [`Self::remember`] at once, and after each change to the mount table.
    /// Less often while `is_second` says that another process does the same.
    pub async fn keep_journal(&self, is_second: impl Fn() -> bool) -> Infallible {
        let mut last_failure = None;
        loop {
            let Err(failure) = self.follow_mounts(&is_second).await;
            if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                tracing::warn!("cannot keep the journal of volumes: {failure}");
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow_mounts(&self, is_second: impl Fn() -> bool) -> Result<Infallible, Failure> {
        let watch = MountWatch::new().map_err(Failure::new)?;
        loop {
            self.remember().await?;
            let pause = if is_second() { SETTLE_AS_SECOND } else { SETTLE };
            tokio::join!(watch.changed(), tokio::time::sleep(pause));
        }
    }

    /// Probes the kubelet and the runtime. If the kubelet's process cannot even be looked up, both
    /// are assumed to answer.
    pub async fn kubelet_state(&self) -> Kubelet {
        self.kubelet.ask_now().await.unwrap_or_default()
    }

    /// The kubelet's `nodeStatusUpdateFrequency`, where it can be known.
    pub(crate) async fn status_period(&self) -> Option<Duration> {
        self.kubelet.status_period().await
    }

    /// What the kubelet has set up for each volume, if its directory can be read.
    pub(crate) async fn footprints(&self) -> Option<BTreeMap<VolumeId, Footprint>> {
        let inventory = self.inventory(Vec::new()).await.ok().filter(|it| it.listed)?;
        Some(inventory.footprints())
    }

    /// Reads from each mounted volume. The failure names one that does not answer.
    pub async fn data_volumes_respond(&self) -> Result<(), Failure> {
        let inventory = self.inventory(Vec::new()).await.map_err(Failure::new)?;
        let ask = async |(id, local): (_, &LocalVolume)| {
            let name =
                LocalVolume::footprint(local, id).persistent_volume.unwrap_or(id.handle.clone());
            self.respond(local).await.map_err(about(format!("volume {name}")))
        };
        // Longhorn's engine runs on this node, and dies when it cannot write its log. So its volumes
        // fail with the node, and say nothing about the storage behind them.
        let volumes = inventory.present().filter(|(id, _)| !id.is_longhorns());
        let mut answers = stream::iter(volumes).map(ask).buffer_unordered(DEVICES_AT_ONCE);
        while let Some(answer) = answers.next().await {
            answer.map_err(Failure::new)?;
        }
        Ok(())
    }

    async fn respond(&self, local: &LocalVolume) -> io::Result<()> {
        let Some(mount) = local.mounts.first() else { return Ok(()) };
        // Own devices only: a directory volume may be on the very disk that has failed.
        let device = local.sources.iter().filter_map(Source::own_device).next().cloned();
        let name = device.as_ref().map_or(&mount.source, |device| &device.path).clone();
        let share = mount.is_remote().then(|| mount.point.clone());
        let read = move || match (device, share) {
            (Some(device), _) => device.respond(),
            (None, Some(share)) => Ok(nix::sys::statvfs::statvfs(&share).map(drop)?),
            (None, None) => Ok(()),
        };
        self.threads.run(&format!("read {name}"), RESPONSE_LIMIT, read).await.map_err(about(name))
    }

    /// The directories that must be writable: the kubelet's, and the runtime's if it is on another
    /// filesystem.
    pub async fn write_targets(&self) -> Vec<PathBuf> {
        let kubelet = self.directory.clone();
        let find = move || {
            let mounts = mountinfo::read()?;
            let usual = RUNTIME_DIRECTORIES.iter().filter_map(|it| std::fs::canonicalize(it).ok());
            Ok(runtime_directory(&kubelet, &mounts, usual))
        };
        let runtime = self.threads.run("runtime's directory", KERNEL_LIMIT, find).await;
        [self.directory.clone()].into_iter().chain(runtime.ok().flatten()).collect()
    }
}

fn runtime_directory(
    kubelet: &Path,
    mounts: &[Mount],
    usual: impl Iterator<Item = PathBuf>,
) -> Option<PathBuf> {
    let is_container = |it: &&Mount| it.point.ends_with("rootfs") || it.point.ends_with("merged");
    // Go two levels up, since the layer's own directory is removed with its container.
    let layers = |it: &Mount| Some(it.upper.as_ref()?.parent()?.parent()?.to_owned());
    let in_use = mounts.iter().filter(is_container).filter_map(layers);
    let mount_of = |path: &Path| mountinfo::containing(mounts, path);
    let is_writable = |path: &PathBuf| mount_of(path).is_some_and(|mount| !mount.read_only);
    let directory = in_use.chain(usual).find(is_writable)?;
    let dev = |path| mount_of(path).map(|mount| mount.dev);
    (dev(&directory) != dev(kubelet)).then(|| directory.clone())
}

//! Longhorn volumes with content that the lab made.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{DRIVER, NAMESPACE, path};
use crate::api::{Api, text};
use crate::paths;
use crate::progress::{PATIENCE, wait};
use crate::worker::Worker;

const HEAD: &str = "volume-head-000.img";

/// Makes a volume of the image at [`paths::volume`], with a replica on each worker.
pub fn create(api: &Api, handle: &str) -> Result<()> {
    let replicas = Worker::ALL.len();
    let size = paths::volume(handle).metadata()?.len();
    let volume = json!({
        "apiVersion": "longhorn.io/v1beta2",
        "kind": "Volume",
        "metadata": {"name": handle, "namespace": NAMESPACE},
        "spec": {
            "size": size.to_string(),
            "numberOfReplicas": replicas,
            "frontend": "blockdev",
            "staleReplicaTimeout": 30,
        },
    });
    wait("Longhorn's webhook", PATIENCE, || api.apply(&volume))?;
    let placed = wait("Longhorn to place the replicas", PATIENCE, || {
        let mut placed = replicas_of(api, handle)?;
        placed.retain(|replica| !text(&replica["spec"]["dataDirectoryName"]).is_empty());
        ensure!(placed.len() == replicas, "it has placed {}", placed.len());
        Ok(placed)
    })?;
    let files = replica_files(handle, size)?;
    Worker::each(|worker| {
        for replica in placed.iter().filter(|it| it["spec"]["nodeID"] == worker.name()) {
            let (disk, name) =
                (&replica["spec"]["diskPath"], &replica["spec"]["dataDirectoryName"]);
            let directory = format!("{}/replicas/{}", text(disk), text(name));
            worker.sh_with_input(
                &format!("mkdir -p {directory}; tar -xC {directory}; sync"),
                &files,
            )?;
        }
        Ok(())
    })
}

/// A replica's directory, as an archive. Longhorn opens it as it would one that it had made, and
/// that saves each scenario an attach and a detach.
fn replica_files(handle: &str, size: u64) -> Result<Vec<u8>> {
    let directory = tempfile::tempdir_in(paths::cluster("volumes"))?;
    let file = |name: &str| directory.path().join(name);
    std::fs::rename(paths::volume(handle), file(HEAD))?;
    std::fs::write(file(&format!("{HEAD}.meta")), json!({"Name": HEAD}).to_string())?;
    let volume = json!({"Size": size, "Head": HEAD, "SectorSize": 512});
    std::fs::write(file("volume.meta"), volume.to_string())?;
    let tar = Command::new("tar").args(["--sparse", "-c", "."]).current_dir(&directory).output()?;
    ensure!(tar.status.success(), "tar: {}", String::from_utf8_lossy(&tar.stderr));
    Ok(tar.stdout)
}

/// A PersistentVolume's `csi`.
pub fn source(handle: &str) -> Value {
    json!({"driver": DRIVER, "volumeHandle": handle, "fsType": "ext4"})
}

pub fn replicas_of(api: &Api, handle: &str) -> Result<Vec<Value>> {
    api.list(&path(&format!("replicas?labelSelector=longhornvolume={handle}")))
}

/// The workers with a replica that has been filled and has not failed.
pub fn healthy_replicas(api: &Api, handle: &str) -> Result<Vec<Worker>> {
    let replicas = replicas_of(api, handle)?;
    let specs = replicas.iter().map(|replica| &replica["spec"]);
    let healthy =
        specs.filter(|it| !text(&it["healthyAt"]).is_empty() && text(&it["failedAt"]).is_empty());
    Ok(healthy.filter_map(|spec| Worker::named(text(&spec["nodeID"]))).collect())
}

/// Waits until the volume is attached, with all the replicas that it wants.
pub fn await_healthy(api: &Api, handle: &str) -> Result<()> {
    wait(&format!("{handle} to be healthy"), 2 * PATIENCE, || {
        let volume = api.get(&path(&format!("volumes/{handle}")))?;
        let robustness = &volume["status"]["robustness"];
        ensure!(robustness == "healthy", "it is {robustness}");
        let count = healthy_replicas(api, handle)?.len();
        ensure!(volume["spec"]["numberOfReplicas"] == count, "it has {count} replicas");
        Ok(())
    })
}

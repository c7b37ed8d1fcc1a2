//! Workers with a current systemd and container runtime, until the next scenario.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use unmoor_lab_control::process::run;
use unmoor_lab_control::tools::on_path;

use super::Stage;
use crate::artifacts::Root;
use crate::cluster::Order;
use crate::paths;
use crate::progress::{PATIENCE, step, wait};
use crate::worker::Worker;

const SHIM: &str = "containerd-shim-runc-v2";

impl Stage<'_> {
    /// Boots both workers from new disks.
    pub fn use_newer_roots(&mut self) -> Result<()> {
        let root = root()?;
        // A pod of the last scenario would never end on a disk that has not seen it.
        self.lab.await_ready(self.other)?;
        wait("the last scenario's pods and volumes to go", PATIENCE, || self.is_alone())?;
        Worker::ALL.into_iter().try_for_each(|worker| Order::CutPower(worker).send())?;
        Order::UseNewerRoot(root).send()?;
        Worker::ALL.into_iter().try_for_each(|worker| Order::PowerOn(worker).send())?;
        step("Booting the newer workers", || self.lab.await_ready(self.node))
    }
}

/// Debian 13 has containerd 1.7, so a containerd 2 on `PATH` takes its place.
fn root() -> Result<PathBuf> {
    let packaged = Root::NewerWorker.path()?;
    let is_second = |program: &PathBuf| {
        run(Command::new(program).arg("--version")).is_ok_and(|said| said.contains("containerd/v2"))
    };
    let Some(containerd) = on_path("containerd").filter(is_second) else { return Ok(packaged) };
    let shim = on_path(SHIM).with_context(|| format!("PATH has containerd 2: add its {SHIM}"))?;
    let root = paths::fresh(paths::cluster("newer-root"))?;
    run(Command::new("cp").arg("-alT").arg(packaged).arg(&root))?;
    let mut replace = Command::new("cp");
    run(replace.arg("--remove-destination").args([containerd, shim, root.join("usr/bin")]))?;
    Ok(root)
}

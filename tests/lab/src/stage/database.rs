//! PostgreSQL on a real storage stack, and what a worker needs to run it.

use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use serde_json::{Value, json};

use super::Stage;
use super::workload::{Volume, writer};
use crate::cluster::DISK_DRIVER;
use crate::progress::step;
use crate::stacks::upstream::Upstream;
use crate::stacks::{Storage, ceph, longhorn, postgres};
use crate::worker::Worker;
use crate::{artifacts, paths};

const SIZE: u64 = 96 << 20;

impl Stage<'_> {
    /// The StatefulSet `db`, and a client with a session open.
    pub fn postgres(&mut self, storage: Storage) -> Result<Volume> {
        let (volume, pod) = self.database(storage)?;
        self.deploy("StatefulSet", "db", pod)?;
        self.equip(self.other)?;
        Ok(volume)
    }

    /// A volume with a database on it, and the template of a pod that serves it on [`Self::port`].
    pub fn database(&mut self, storage: Storage) -> Result<(Volume, Value)> {
        let content = open_directory()?;
        postgres::create(content.path())?;
        let volume = self.filesystem(storage, SIZE, content.path())?;
        self.databases
            .insert(volume.handle.clone(), postgres::Client::start(&volume.handle, self.port()));
        self.provide(&volume)?;

        let mut pod = writer(std::slice::from_ref(&volume));
        let container = &mut pod["spec"]["containers"][0];
        container["name"] = json!("postgres");
        container["image"] = json!(format!("localhost/postgres:{}", artifacts::postgres()?.tag));
        container["command"] = Value::Null;
        container["args"] =
            json!(["-D", format!("/{}/data", volume.handle), "-p", self.port().to_string()]);
        Ok((volume, pod))
    }

    /// Its own for each scenario, since the last one's server may still be running.
    pub fn port(&self) -> u16 {
        30000 + (self.number % 2000) as u16
    }

    /// Gives a new volume its PersistentVolume and its claim, and the node the means to mount it.
    pub fn provide(&mut self, volume: &Volume) -> Result<()> {
        let mut csi = json!({"driver": DISK_DRIVER, "volumeHandle": volume.handle});
        if Storage::of(&volume.handle) == Storage::Longhorn {
            csi = self.replicate(&volume.handle)?;
        } else if Storage::of(&volume.handle) == Storage::Rbd {
            match Upstream::find()? {
                Some(upstream) => {
                    eprintln!(
                        "driver  upstream's cephcsi, csi-attacher and csi-node-driver-registrar"
                    );
                    upstream.install(self.api, &ceph::start()?)?;
                    csi = Upstream::source(&volume.handle);
                }
                None => eprintln!("driver  the lab's own, since PATH has no cephcsi"),
            }
        }
        self.offer(&volume.handle, false, csi)?;
        self.claim(&volume.handle, false)?;
        self.equip(self.node)
    }

    /// Makes the Longhorn volume, with a replica on each worker, and returns its `csi`.
    fn replicate(&self, handle: &str) -> Result<Value> {
        // A cordoned node gets neither a replica nor an instance manager.
        self.cordon(self.other, false)?;
        Worker::ALL.into_iter().try_for_each(|worker| self.equip(worker))?;
        longhorn::reset(self.api)?;
        step("Making a Longhorn volume", || longhorn::create(self.api, handle))?;
        self.cordon(self.other, true)?;
        Ok(longhorn::source(handle))
    }

    /// Loads the images and starts the storage clients that the volumes need, until the next boot.
    pub fn equip(&self, worker: Worker) -> Result<()> {
        self.lab.await_ready(worker)?;
        step(&format!("Equipping {worker}"), || {
            if !self.databases.is_empty() {
                super::install::load(&artifacts::postgres()?, worker)?;
            }
            self.volumes.iter().try_for_each(|it| self.prepare(worker, Storage::of(&it.handle)))
        })
    }

    fn prepare(&self, worker: Worker, storage: Storage) -> Result<()> {
        if storage == Storage::Longhorn {
            return longhorn::await_ready(self.api, worker);
        }
        let Some(name) = storage.backend() else { return Ok(()) };
        let script = format!("/usr/local/lib/lab/{name}.sh");
        let source = paths::source(&format!("tests/lab/backends/{name}.sh"));
        worker.put(&script, &std::fs::read(source)?)?;
        // The kubelet may want it after a power cut, to unstage what was left.
        worker.sh(&format!("sync; sh {script} prepare"))?;
        if storage != Storage::Rbd {
            return Ok(());
        }
        match Upstream::find()? {
            Some(upstream) => upstream.start_on(self.api, worker),
            None => worker.put("/usr/local/lib/lab/ceph.key", ceph::start()?.as_bytes()),
        }
    }
}

/// A temporary directory that the database's own user can enter.
pub(super) fn open_directory() -> Result<tempfile::TempDir> {
    Ok(tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o755)).tempdir()?)
}

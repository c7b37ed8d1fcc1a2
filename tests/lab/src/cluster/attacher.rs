//! Does what the external attacher does: keeps a finalizer on each VolumeAttachment until the
//! backend has detached the disk, reports errors in its status, and holds a leader Lease.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::DISK_DRIVER;
use super::backend::{Backend, Calls, Next};
use super::machines::Machines;
use crate::api::{ATTACHMENTS, Api, is_deleting, name, text};
use crate::journal::{DetachFailure, Fact, note};
use crate::stacks::Storage;
use crate::worker::Worker;

pub struct Attacher {
    api: Api,
    machines: Arc<Machines>,
    backend: Mutex<Backend>,
}

pub fn start(api: &Api, machines: Arc<Machines>) -> Arc<Attacher> {
    let attacher =
        Arc::new(Attacher { api: api.clone(), machines, backend: Backend::PROMPT.into() });
    let [leader, watcher] = [Arc::clone(&attacher), Arc::clone(&attacher)];
    std::thread::spawn(move || leader.lead());
    std::thread::spawn(move || {
        let mut tenders = HashMap::new();
        watcher.api.watch(ATTACHMENTS, |attachment, gone| {
            let uid = text(&attachment["metadata"]["uid"]).to_owned();
            if attachment["spec"]["attacher"] != DISK_DRIVER {
                return watcher.witness(attachment, gone);
            }
            if gone {
                tenders.remove(&uid);
                if let Some((volume, node)) = subject(attachment) {
                    note(Fact::AttachmentGone { volume: volume.to_owned(), node });
                }
                return;
            }
            let tender = tenders.entry(uid).or_insert_with(|| {
                let (attacher, (sender, changes)) = (Arc::clone(&watcher), mpsc::channel());
                std::thread::spawn(move || attacher.tend(&changes));
                sender
            });
            let _ = tender.send(attachment.clone());
        })
    });
    attacher
}

impl Attacher {
    pub fn set(&self, backend: Backend) {
        *self.backend.lock().unwrap_or_else(PoisonError::into_inner) = backend;
    }

    fn backend(&self) -> Backend {
        *self.backend.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lead(&self) {
        let name = format!("external-attacher-leader-{}", DISK_DRIVER.replace('.', "-"));
        loop {
            if self.backend() != Backend::Unattended {
                let now = humantime::format_rfc3339_micros(SystemTime::now());
                let _ = self.api.apply(&json!({
                    "apiVersion": "coordination.k8s.io/v1",
                    "kind": "Lease",
                    "metadata": {"name": name, "namespace": "kube-system"},
                    "spec": {"holderIdentity": "lab", "leaseDurationSeconds": 15, "renewTime": now.to_string()},
                }));
            }
            std::thread::sleep(Duration::from_secs(5));
        }
    }

    fn is_being_detached(&self, volume: &str) -> Result<bool> {
        let attachments = self.api.list(ATTACHMENTS)?;
        let mut detaching = attachments.iter().filter(|it| is_deleting(it)).filter_map(subject);
        Ok(detaching.any(|(other, _)| other == volume))
    }

    /// Upstream's attacher looks after it, and the referee still has to know.
    fn witness(&self, attachment: &Value, gone: bool) {
        let Some((volume, node)) = subject(attachment) else { return };
        if gone {
            note(Fact::AttachmentGone { volume: volume.to_owned(), node });
        }
        let noted = match (Storage::of(volume), gone) {
            // Its attachments say little: the referee follows its engines.
            (Storage::Longhorn, _) => return,
            (_, true) => self.machines.detach(volume, node),
            (_, false) => self.machines.attach(volume, node),
        };
        if let Err(error) = noted {
            eprintln!("{}: {error:#}", name(attachment));
        }
    }

    /// Looks after one attachment until it is gone.
    fn tend(&self, changes: &mpsc::Receiver<Value>) {
        let (mut attachment, mut calls) = (Value::Null, None);
        loop {
            match changes.recv_timeout(Duration::from_millis(500)) {
                Ok(changed) => attachment = changes.try_iter().last().unwrap_or(changed),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            if let Err(error) = self.reconcile(&attachment, &mut calls) {
                eprintln!("{}: {error:#}", name(&attachment));
            }
        }
    }

    fn reconcile(&self, attachment: &Value, calls: &mut Option<Calls>) -> Result<()> {
        let (volume, node) = subject(attachment).context("not an attachment to a worker")?;
        let path = format!("{ATTACHMENTS}/{}", name(attachment));
        let uid = &attachment["metadata"]["uid"];
        let hold = |finalizers: Value| {
            self.api.patch(&path, &json!({"metadata": {"uid": uid, "finalizers": finalizers}}))
        };
        let report =
            |status: Value| self.api.patch(&format!("{path}/status"), &json!({"status": status}));
        match (self.backend(), is_deleting(attachment)) {
            (Backend::Unattended, _) => {}
            (_, false) if attachment["status"]["attached"] == true => {}
            // Once a detach has failed, Kubernetes asks for the next attach and leaves it to the
            // driver to refuse.
            (_, false) if self.is_being_detached(volume)? => {}
            (_, false) => {
                hold(json!([format!("external-attacher/{}", DISK_DRIVER.replace('.', "-"))]))?;
                self.machines.attach(volume, node)?;
                report(json!({"attached": true}))?;
            }
            (backend, true) => {
                let now = Instant::now();
                let calls = calls.get_or_insert(Calls::new(now));
                match calls.next(backend, self.machines.is_being_stopped(node), now) {
                    Next::Wait => {}
                    Next::Fail(failure) => {
                        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
                        report(
                            json!({"detachError": {"message": message(failure), "time": time}}),
                        )?;
                        note(Fact::DetachFailed { volume: volume.to_owned(), node, failure });
                    }
                    Next::DetachAfter(delay) => {
                        std::thread::sleep(delay);
                        self.machines.detach(volume, node)?;
                        hold(Value::Null)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The real attacher stores the gRPC error of its call as it is.
const fn message(failure: DetachFailure) -> &'static str {
    match failure {
        DetachFailure::Refused => {
            "rpc error: code = Internal desc = 409 Conflict: Cannot 'detach_volume' instance \
            while it is in task_state powering-off"
        }
        DetachFailure::TimedOut => {
            "rpc error: code = DeadlineExceeded desc = context deadline exceeded"
        }
    }
}

/// In the lab, a PersistentVolume's name is its handle.
fn subject(attachment: &Value) -> Option<(&str, Worker)> {
    let spec = &attachment["spec"];
    Some((
        spec["source"]["persistentVolumeName"].as_str()?,
        Worker::named(text(&spec["nodeName"]))?,
    ))
}

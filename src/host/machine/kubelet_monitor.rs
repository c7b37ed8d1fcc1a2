//! Tracks the kubelet. Whether it runs is checked on every call; whether it answers may be cached.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
use nix::sys::signal::Signal;
use tokio::time::Instant;
use unmoor_core::safety::Kubelet;

use super::{DISK_LIMIT, KERNEL_LIMIT};
use crate::host::kubelet::install::Install;
use crate::host::kubelet::running::KubeletProcess;
use crate::host::kubelet::{health, status_period};
use crate::host::process::Process;
use crate::host::takeover::cri;
use crate::host::threads::Threads;
use crate::host::{files, system};
use crate::lock;

const ASK_EVERY: Duration = Duration::from_secs(1);
/// Probes run only on demand, so a result from an earlier period of use must expire.
const ANSWER_LASTS: Duration = Duration::from_secs(15);
const EXIT_POLL: Duration = Duration::from_millis(20);

pub struct KubeletMonitor {
    threads: Threads,
    file: PathBuf,
    known: Mutex<Known>,
}

struct Known {
    install: Install,
    saved: Option<Install>,
    running: Option<KubeletProcess>,
    answer: Option<(Instant, Kubelet)>,
    asking: bool,
}

impl Known {
    fn saw(&mut self, running: Option<KubeletProcess>) {
        if let Some(running) = &running {
            self.install.unit = running.unit.clone();
            self.install.hosts_api = running.flags.hosts_api;
        }
        self.running = running;
    }
}

impl KubeletMonitor {
    pub fn new(
        threads: Threads,
        install: Install,
        file: PathBuf,
        running: Option<KubeletProcess>,
    ) -> Self {
        let mut known = Known { install, saved: None, running: None, answer: None, asking: false };
        known.saw(running);
        Self { threads, file, known: Mutex::new(known) }
    }

    pub fn install(&self) -> Install {
        lock(&self.known).install.clone()
    }

    async fn running(&self) -> io::Result<Option<KubeletProcess>> {
        let last = lock(&self.known).running.clone();
        let find = move || match last {
            Some(last) if last.process.is_alive()? => Ok(Some(last)),
            _ => KubeletProcess::find(),
        };
        let running = self.threads.run("kubelet", KERNEL_LIMIT, find).await?;
        lock(&self.known).saw(running.clone());
        Ok(running)
    }

    /// Saves the [`Install`], for a process that starts when the kubelet or the disk is dead.
    pub async fn remember(&self) -> io::Result<()> {
        self.running().await?;
        let install = self.install();
        if lock(&self.known).saved.as_ref() != Some(&install) {
            let (file, copy) = (self.file.clone(), install.clone());
            self.threads.run("install", KERNEL_LIMIT, move || files::store(&file, &copy)).await?;
            lock(&self.known).saved = Some(install);
        }
        Ok(())
    }

    /// The kubelet's cached state and its start time. Probes in the background for the next caller.
    pub async fn last_known(self: &Arc<Self>) -> io::Result<(Kubelet, Option<u64>)> {
        let Some(running) = self.running().await? else { return Ok((Kubelet::Absent, None)) };
        let started = running.process.started;
        let mut known = lock(&self.known);
        let answer = known.answer.filter(|(when, _)| when.elapsed() < ANSWER_LASTS);
        if !known.asking && answer.is_none_or(|(when, _)| when.elapsed() >= ASK_EVERY) {
            known.asking = true;
            let this = self.clone();
            tokio::spawn(async move {
                this.ask(&running).await;
                lock(&this.known).asking = false;
            });
        }
        Ok((answer.map(|(_, answer)| answer).unwrap_or_default(), Some(started)))
    }

    pub async fn status_period(&self) -> Option<Duration> {
        let flags = self.running().await.ok()??.flags;
        let read = move || Ok(status_period::read(&flags));
        self.threads.run("status period", DISK_LIMIT, read).await.ok()?
    }

    pub async fn ask_now(&self) -> io::Result<Kubelet> {
        Ok(match self.running().await? {
            Some(running) => self.ask(&running).await,
            None => Kubelet::Absent,
        })
    }

    async fn ask(&self, running: &KubeletProcess) -> Kubelet {
        let runtime = async {
            match self.install().runtime_socket {
                Some(socket) => cri::answers(&self.threads, &socket).await,
                None => true,
            }
        };
        let kubelet = health::answers(running.flags.healthz_port, health::SECURE_PORT);
        let answer = match tokio::join!(kubelet, runtime) {
            (true, true) => Kubelet::Answering,
            _ => Kubelet::Silent,
        };
        lock(&self.known).answer = Some((Instant::now(), answer));
        answer
    }

    pub async fn stop(&self) -> anyhow::Result<()> {
        let before = self.running().await?;
        let unit = self.install().unit;
        if let Some(unit) = &unit
            && system::stop_kubelet_unit(unit).await?
            && let Some(KubeletProcess { process, .. }) = before
        {
            self.threads.run("kill the kubelet", KERNEL_LIMIT, move || kill(&process)).await?;
        }
        let Some(running) = self.running().await? else { return Ok(()) };
        let pid = running.process.pid;
        ensure!(unit.is_some(), "the kubelet (pid {pid}) has no systemd unit of its own to stop");
        anyhow::bail!("the kubelet (pid {pid}) is still running")
    }
}

/// For a hung kubelet that outlives its unit: k0s has `KillMode=process`, and never kills its child.
fn kill(kubelet: &Process) -> io::Result<()> {
    kubelet.signal(Signal::SIGKILL)?;
    let began = std::time::Instant::now();
    while kubelet.is_alive()? && began.elapsed() < KERNEL_LIMIT / 2 {
        std::thread::sleep(EXIT_POLL);
    }
    Ok(())
}

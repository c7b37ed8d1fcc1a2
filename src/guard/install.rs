//! The agent's side of the guard: installs it, keeps it current, and says when it cannot.
//!
//! A running guard is never stopped for an upgrade. It is told to replace its own program.

use std::cell::RefCell;
use std::future::pending;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, ensure};
use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::credential::{self, Renewal};
use super::files;
use super::handover::{self, AUTHORITY, BRIEF, Brief, REPORT, TOKEN, UNIT};
use super::pod::AgentPod;
use crate::agent::context::{Complaint, Context, News};
use crate::agent::readiness::Cover;
use crate::agent::stop_timeout;
use crate::host::system::{self, RunDir, systemd};
use crate::telemetry::webhook;

/// How long to wait for the facts that go into the guard's brief.
const FACTS_WAIT: Duration = Duration::from_secs(15);
/// A guard that is not armed by then counts as missing.
const START_WAIT: Duration = Duration::from_secs(60);
const STOP_WAIT: Duration = Duration::from_secs(20);
const STARTING_POLL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(30);

/// Keeps the guard as the settings want it, and `cover` true, for as long as it is polled.
pub async fn keep(context: &Context, pod: &AgentPod, cover: &RefCell<Cover>) -> ! {
    let publish = |now: Cover| {
        if cover.replace(now.clone()) != now {
            context.notify();
        }
    };
    if !context.settings.guard.enabled {
        publish(Cover::Missing("guard.enabled is false".into()));
        Complaint::default().note(remove(&context.run).await);
        match pending::<std::convert::Infallible>().await {}
    }
    let known = || context.live.is_synced() && context.machine.borrow().is_some();
    let _ = timeout(FACTS_WAIT, context.until(News::NO_LIMIT, known)).await;

    let mut installer = Installer::default();
    let started = Instant::now();
    loop {
        context.until(News::NO_LIMIT, || context.watch.phase().pending().is_none()).await;
        let misled = context.is_misnamed() || matches!(*context.machine.borrow(), Some(Err(_)));
        let converged = if misled {
            // A guard that works is not traded for one with this agent's mistake.
            Ok((!handover::is_armed(&context.run)).then(|| "the agent is not set up".to_owned()))
        } else {
            installer.converge(context, pod).await
        };
        let (problem, pause) = match converged {
            Ok(None) => (None, POLL),
            Ok(Some(_))
                if *cover.borrow() == Cover::Installing && started.elapsed() < START_WAIT =>
            {
                sleep(STARTING_POLL).await;
                continue;
            }
            Ok(problem) => (problem, POLL),
            Err(error) => (Some(format!("{error:#}")), RETRY),
        };
        publish(problem.map_or(Cover::Guarded, Cover::Missing));
        sleep(pause).await;
    }
}

#[derive(Default)]
struct Installer {
    placed: Option<SystemTime>,
    renewal: Renewal,
    token_complaint: Complaint,
    /// When the guard was last started or signalled.
    prodded: Option<Instant>,
    /// Whether systemd lets a unit ask for more time to stop.
    systemd_extends: Option<bool>,
}

impl Installer {
    /// Gives the reason while the guard is not armed on the present brief. At rest it only reads
    /// a few small files.
    async fn converge(
        &mut self,
        context: &Context,
        pod: &AgentPod,
    ) -> anyhow::Result<Option<String>> {
        ensure!(sd_notify::booted().unwrap_or(false), "the host does not run systemd");
        let run = &context.run;
        let placed = match self.placed.filter(|_| run.path(handover::BINARY).exists()) {
            Some(placed) => placed,
            None => {
                let run = run.clone();
                let placing = tokio::task::spawn_blocking(move || files::place_binary(&run));
                *self.placed.insert(placing.await??)
            }
        };
        let generation = self.hand_over(context, pod, placed).await?;
        let report = handover::report(run);
        let current = report.clone().filter(|report| report.generation == generation);
        // An older guard may not ask for time, and would be killed after this unit's short timeout.
        if current.is_some() || !handover::is_running(run) {
            self.place_unit(context).await?;
        }
        if let Some(report) = current {
            return Ok(report.problem.map(|problem| format!("the guard is not armed: {problem}")));
        }
        if self.prodded.is_none_or(|at| at.elapsed() >= POLL) && !system::is_stopping().await? {
            self.prodded = Some(Instant::now());
            if report.is_some() {
                info!("telling the guard to load its new program and settings");
                systemd::signal(UNIT, Signal::SIGHUP).await?;
            } else {
                start().await?;
            }
        }
        Ok(Some(format!("the guard has not started: see `journalctl -u {UNIT}` on the node")))
    }

    async fn place_unit(&mut self, context: &Context) -> anyhow::Result<()> {
        let extends = match self.systemd_extends {
            Some(known) => known,
            None => systemd::version().await?.is_some_and(|it| it >= stop_timeout::FIRST_SYSTEMD),
        };
        self.systemd_extends = Some(extends);
        let timeout = (!extends).then_some(context.settings.shutdown.timeout);
        let kubelet_unit = context.machine().and_then(|machine| machine.kubelet_unit());
        if files::place_unit(timeout, kubelet_unit.as_deref())? {
            systemd::reload().await?;
        }
        Ok(())
    }

    /// Gives the brief's generation.
    async fn hand_over(
        &mut self,
        context: &Context,
        pod: &AgentPod,
        placed: SystemTime,
    ) -> anyhow::Result<u64> {
        let (run, credentials) = (&context.run, pod.credentials()?);
        let authority = std::fs::read_to_string(&credentials.ca_file);
        run.write(AUTHORITY, &authority.context("cannot read the pod's CA certificate")?)?;
        self.token_complaint.note(self.renewal.renew(context, &pod.service_account).await);
        credential::fall_back(context, &credentials.token_file)?;

        let mut brief = Brief {
            node: context.node.clone(),
            namespace: context.namespace.clone(),
            service_account: pod.service_account.clone(),
            owner: pod.owner(context),
            server: credentials.server,
            settings: context.settings.to_yaml(),
            webhook: std::env::var(webhook::VARIABLE).ok().filter(|url| !url.trim().is_empty()),
            generation: 0,
        };
        let mut hasher = DefaultHasher::new();
        (serde_json::to_string(&brief)?, placed).hash(&mut hasher);
        brief.generation = hasher.finish();
        run.write_json(BRIEF, &brief)?;
        Ok(brief.generation)
    }
}

async fn start() -> anyhow::Result<()> {
    info!("starting the guard");
    super::order::place()?;
    // systemd may remember an earlier installation's unit, or be too old to look for a new one.
    if systemd::is_outdated(UNIT).await? || systemd::start(UNIT).await.is_err() {
        systemd::reload().await?;
        systemd::start(UNIT).await?;
    }
    Ok(())
}

/// Stops the guard, and removes its unit, binary and credential.
pub async fn remove(run: &RunDir) -> anyhow::Result<()> {
    if files::has_unit() || handover::is_running(run) {
        info!("removing the guard");
        systemd::stop(UNIT).await?;
        let stopped = systemd::wait_until_dead(UNIT, STOP_WAIT).await?;
        ensure!(stopped, "{UNIT} is still running");
    }
    files::remove_unit()?;
    files::remove_binary(run)?;
    [BRIEF, REPORT, TOKEN, AUTHORITY].into_iter().try_for_each(|name| run.remove(name))
}

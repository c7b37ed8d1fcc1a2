//! The agent's side of the guard: installs it, keeps it current, and says when it cannot.
//!
//! A running guard is never stopped for an upgrade. It is told to replace its own program.

use std::future::pending;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::pod::AgentPod;
use crate::host::guard::{self, UNIT};
use crate::host::system::{self, RunDir, systemd};
use crate::node::changes::until;
use crate::node::credential::{self, Renewal};
use crate::node::daemon::Daemon;
use crate::node::handover::{self, AUTHORITY, GuardSpec, REPORT, SPEC, TOKEN};
use crate::node::readiness::GuardStatus;
use crate::node::state::Context;
use crate::telemetry::{LogOnce, warn_of, webhook};

/// How long to wait for the facts that go into the guard's spec.
const FACTS_WAIT: Duration = Duration::from_secs(15);
/// A guard that is not armed by then counts as missing.
const START_WAIT: Duration = Duration::from_secs(60);
const STOP_WAIT: Duration = Duration::from_secs(20);
const STARTING_POLL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(30);

/// Keeps the guard as the settings want it, and `context.guard_status` current. Never returns.
pub async fn keep(context: &Context, pod: &AgentPod) -> ! {
    let publish = |now| context.guard_status.set(now);
    if !context.settings.guard.enabled {
        publish(GuardStatus::Missing("guard.enabled is false".into()));
        warn_of(remove(&context.run).await);
        match pending::<std::convert::Infallible>().await {}
    }
    let known = || context.live.is_synced() && context.machine.get().is_some();
    let _ = timeout(FACTS_WAIT, until(&[&context.live, &context.machine], known)).await;

    let mut installer = Installer::default();
    let started = Instant::now();
    loop {
        until(&[&*context.watch], || !context.is_going_down()).await;
        let misled = context.is_misnamed() || matches!(context.machine.get(), Some(Err(_)));
        let converged = if misled {
            // This agent is misconfigured, so it must not replace a guard that works.
            Ok((!handover::is_armed(&context.run)).then(|| "the agent is not set up".to_owned()))
        } else {
            installer.converge(context, pod).await
        };
        let is_installing = context.guard_status.get() == GuardStatus::Installing;
        let (problem, pause) = match converged {
            Ok(None) => (None, POLL),
            Ok(Some(_)) if is_installing && started.elapsed() < START_WAIT => {
                sleep(STARTING_POLL).await;
                continue;
            }
            Ok(problem) => (problem, POLL),
            Err(error) => (Some(format!("{error:#}")), RETRY),
        };
        publish(problem.map_or(GuardStatus::Guarded, GuardStatus::Missing));
        sleep(pause).await;
    }
}

#[derive(Default)]
struct Installer {
    placed: Option<SystemTime>,
    renewal: Renewal,
    token_log: LogOnce,
    /// When the guard was last started or signalled.
    prodded: Option<Instant>,
    /// Whether systemd lets a unit ask for more time to stop.
    systemd_extends: Option<bool>,
}

impl Installer {
    /// Installs or updates the guard, and returns why it is not yet armed on the current spec. In
    /// steady state it only reads a few small files.
    async fn converge(&mut self, context: &Context, pod: &AgentPod) -> Result<Option<String>> {
        ensure!(system::runs_systemd(), "the host does not run systemd");
        let run = &context.run;
        let placed = match self.placed.filter(|_| run.has(guard::BINARY)) {
            Some(placed) => placed,
            None => {
                let run = run.clone();
                let placing = tokio::task::spawn_blocking(move || guard::place_binary(&run));
                *self.placed.insert(placing.await??)
            }
        };
        let generation = self.hand_over(context, pod, placed).await?;
        let report = handover::report(run);
        let current = report.clone().filter(|report| report.generation == generation);
        self.place_unit(context).await?;
        if let Some(report) = current {
            return Ok(report.problem.map(|problem| format!("the guard is not armed: {problem}")));
        }
        if self.prodded.is_none_or(|at| at.elapsed() >= POLL) && !system::is_stopping().await? {
            self.prodded = Some(Instant::now());
            if report.is_some() {
                info!("telling the guard to load its new program and settings");
                guard::reload().await?;
            } else {
                guard::start().await?;
            }
        }
        Ok(Some(format!("the guard has not started: see `journalctl -u {UNIT}` on the node")))
    }

    async fn place_unit(&mut self, context: &Context) -> Result<()> {
        let extends = match self.systemd_extends {
            Some(known) => known,
            None => systemd::version().await?.is_some_and(|it| it >= system::FIRST_TO_EXTEND),
        };
        self.systemd_extends = Some(extends);
        let timeout = (!extends).then_some(context.settings.shutdown.timeout);
        let kubelet_unit = context.machine().and_then(|machine| machine.kubelet_unit());
        if guard::place_unit(timeout, kubelet_unit.as_deref())? {
            systemd::reload().await?;
        }
        Ok(())
    }

    /// Writes the guard's credentials and spec, and returns the spec's generation.
    async fn hand_over(
        &mut self,
        context: &Context,
        pod: &AgentPod,
        placed: SystemTime,
    ) -> Result<u64> {
        let (run, credentials) = (&context.run, pod.credentials()?);
        run.copy_in(AUTHORITY, &credentials.ca_file).context("cannot hand over the pod's CA")?;
        self.token_log.note(self.renewal.renew(context, &pod.service_account).await);
        credential::fall_back(context, &credentials.token_file)?;

        let mut spec = GuardSpec {
            node: context.node.clone(),
            namespace: context.namespace.clone(),
            service_account: pod.service_account.clone(),
            owner: pod.owner(context),
            server: credentials.server,
            settings: context.settings.to_yaml(),
            tuning: Default::default(),
            webhook: std::env::var(webhook::VARIABLE).ok().filter(|url| !url.trim().is_empty()),
            generation: 0,
        };
        let mut hasher = DefaultHasher::new();
        (serde_json::to_string(&spec)?, placed).hash(&mut hasher);
        spec.generation = hasher.finish();
        run.write_json(SPEC, &spec)?;
        Ok(spec.generation)
    }
}

/// Stops the guard, and removes its unit, binary and credential.
pub async fn remove(run: &RunDir) -> Result<()> {
    if guard::has_unit() || handover::is_running(run) {
        info!("removing the guard");
        systemd::stop(UNIT).await?;
        let stopped = systemd::wait_until_dead(UNIT, STOP_WAIT).await?;
        ensure!(stopped, "{UNIT} is still running");
    }
    guard::remove(run)?;
    [SPEC, REPORT, TOKEN, AUTHORITY].into_iter().try_for_each(|name| run.remove(name))
}

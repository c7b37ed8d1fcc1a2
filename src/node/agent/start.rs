//! Starts an agent, up to its first watch of the cluster. Failures are retried for ever.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context as _;
use futures::StreamExt;
use kube::Client;
use tokio::runtime::Handle;
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::sleep;
use tracing::{info, warn};
use unmoor_core::model::Role;

use super::pod::AgentPod;
use crate::cluster::Target;
use crate::config::Settings;
use crate::host::system::{self, FileLock, RunDir, SIGHUP, Signals};
use crate::node;
use crate::node::handover::{ALIVE_LOCK, Owner};
use crate::node::readiness::{CHECKS, Check, GuardStatus};
use crate::node::state::Context;
use crate::telemetry::{Health, LogOnce, Metrics, Webhook, http};

const LOCK_RETRY: Duration = Duration::from_millis(200);
const PORT_RETRY: Duration = Duration::from_secs(10);
const CLIENT_RETRY: Duration = Duration::from_secs(5);

pub struct Options {
    pub settings: Settings,
    pub target: Target,
    pub node: String,
    pub namespace: String,
    pub enter_host: bool,
}

/// Where the agent runs.
pub enum RunMode {
    Pod(AgentPod),
    Host,
    /// It cannot reach the host, for this reason.
    Denied(String),
}

impl RunMode {
    pub fn take(enter_host: bool) -> Self {
        let mode = || {
            let mode = if enter_host { Self::Pod(AgentPod::here()) } else { Self::Host };
            if enter_host {
                system::enter_host()?;
            }
            RunDir::host().create().map(|()| mode)
        };
        mode().unwrap_or_else(|error| Self::Denied(format!("{error:#}")))
    }

    pub fn check(&self) -> Check {
        match self {
            Self::Denied(why) => Err(why.clone()),
            Self::Pod(_) | Self::Host => Ok(()),
        }
    }

    pub fn owner(&self, context: &Context) -> Option<Owner> {
        match self {
            Self::Pod(pod) => pod.owner(context),
            Self::Host | Self::Denied(_) => None,
        }
    }

    async fn connect(&self, target: &Target) -> anyhow::Result<Client> {
        match self {
            Self::Pod(pod) if !target.is_explicit() => Ok(pod.credentials()?.connect()?),
            // Use a blocking thread: a kubeconfig is on the disk, and may name a program to run.
            _ => {
                let (target, runtime) = (target.clone(), Handle::current());
                Ok(spawn_blocking(move || runtime.block_on(target.connect())).await??)
            }
        }
    }
}

pub struct Started {
    pub context: Rc<Context>,
    pub health: Health,
    pub _alive: Option<FileLock>,
}

/// `None` if a signal came first.
pub async fn start(
    options: Options,
    mode: &RunMode,
    mut signals: Signals,
) -> anyhow::Result<Option<Started>> {
    let Options { settings, target, node, namespace, .. } = options;
    info!(version = env!("CARGO_PKG_VERSION"), node, dry_run = settings.dry_run, "agent starting");
    let (health, metrics) = (Health::new(&CHECKS), Metrics::default());
    spawn_local(serve_http(settings.listen, health.clone(), metrics.clone()));
    system::notify_started();
    node::lock_memory();
    let webhook = Webhook::from_env(&node).unwrap_or_else(|error| {
        warn!("the webhook is off: {error:#}");
        health.note("webhook", Some(format!("{error:#}")));
        Webhook::default()
    });

    let connect = insist(&health, "api", CLIENT_RETRY, async || mode.connect(&target).await);
    let ready = async { (be_the_agent(mode, &health).await, connect.await) };
    let ended = async { while signals.next().await == Some(SIGHUP) {} };
    let (alive, client) = tokio::select! {
        biased;
        ready = ready => ready,
        () = ended => return Ok(None),
    };
    let context = Context::new(Role::Agent, node, namespace, settings, client, None);
    let context = Context { metrics, webhook, host_access: mode.check(), ..context };
    if let RunMode::Pod(_) = mode {
        context.guard_status.set(GuardStatus::Installing);
    }
    Ok(Some(Started { context: context.start(signals), health, _alive: alive }))
}

/// Retries in the background: a release needs no HTTP, so a port that is taken stops nothing else.
async fn serve_http(listen: SocketAddr, health: Health, metrics: Metrics) {
    let mut problem_log = LogOnce::default();
    let serve = || http::spawn(listen, health.clone(), metrics.clone()).map(drop);
    while problem_log.note(serve().context("going on without health and metrics")) {
        sleep(PORT_RETRY).await;
    }
}

async fn be_the_agent(mode: &RunMode, health: &Health) -> Option<FileLock> {
    mode.check().ok()?;
    let taken = "another agent runs on this node: use the DaemonSet or the host unit";
    let lock = async || RunDir::host().try_lock(ALIVE_LOCK)?.context(taken);
    Some(insist(health, "host", LOCK_RETRY, lock).await)
}

/// Retries until `attempt` succeeds, and meanwhile fails the health check named `check`.
async fn insist<T>(
    health: &Health,
    check: &'static str,
    pause: Duration,
    attempt: impl AsyncFn() -> anyhow::Result<T>,
) -> T {
    let mut problem_log = LogOnce::default();
    loop {
        let why = match attempt().await {
            Ok(it) => return it,
            Err(error) => format!("{error:#}"),
        };
        problem_log.note(Err(&why));
        health.set(check, Err(why));
        sleep(pause).await;
    }
}

//! The guard: a host unit with a delay lock of its own, and a stop job that runs before the
//! kubelet's. It is passive while the agent lives, and stands in for it when it does not.
//!
//! A SIGTERM releases only if the system is going down, never when the unit is merely restarted.

mod removal;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context as _;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};
use unmoor_core::model::Role;

use super::changes::{Changes, Source, Watched};
use super::credential::Renewal;
use super::handover::{ALIVE_LOCK, AUTHORITY, GuardReport, GuardSpec, LOCK, REPORT, SPEC, TOKEN};
use super::monitors::{faults, notices};
use super::publish;
use super::reconciler::Reconciler;
use super::state::Context;
use crate::cluster::Credentials;
use crate::host::guard::replace;
use crate::host::system::{self, FileLock, RunDir};
use crate::node;
use crate::telemetry::{LogOnce, Webhook, logging, warn_of};

pub use crate::host::guard::replace::adopt;

const AGENT_POLL: Duration = Duration::from_secs(2);
/// How long the agent may be absent, as in a rollout, before the guard stands in. A shutdown does
/// not wait for this.
const AGENT_GRACE: Duration = Duration::from_secs(10);
const TOKEN_POLL: Duration = Duration::from_secs(60);
const LOCK_TRIES: u32 = 20;

enum Exit {
    Stop,
    Upgrade,
    Retire(&'static str),
}

/// To be called on a `LocalSet`.
pub async fn run(inherited_lock: Option<OwnedFd>) -> anyhow::Result<()> {
    let signals = system::catch_signals()?;
    replace::admit_signals()?;
    let run = RunDir::host();
    let spec: GuardSpec = run.read_json(SPEC).with_context(|| {
        format!("cannot read {}: only the agent can set up a guard", run.path(SPEC).display())
    })?;
    let settings = spec.settings()?;
    let _log = logging::init(settings.log_format);
    info!(version = env!("CARGO_PKG_VERSION"), node = spec.node, "guard starting");
    let _running = be_the_guard(&run).await?;
    node::lock_memory();

    let (ca_file, token_file) = (run.path(AUTHORITY), run.path(TOKEN));
    let client = Credentials { server: spec.server.clone(), ca_file, token_file }.connect()?;
    // The agent has already logged what is wrong with a bad URL.
    let webhook = spec.webhook.as_ref().and_then(|url| Webhook::new(url, &spec.node).ok());
    let (node, namespace) = (spec.node.clone(), spec.namespace.clone());
    let context = Context::new(Role::Guard, node, namespace, settings, client, inherited_lock);
    let context = Context { webhook: webhook.unwrap_or_default(), ..context }.start(signals);
    let retiring = tokio::select! {
        biased;
        retiring = serve(&context, &spec) => retiring,
        never = node::attend_host(&context) => never,
        never = keep_report(&context, spec.generation) => never,
    };
    match retiring {
        Some(why) => removal::leave(&context, why).await,
        None => info!("guard ending"),
    }
    Ok(())
}

async fn be_the_guard(run: &RunDir) -> anyhow::Result<FileLock> {
    // Once locked, remove any earlier guard's report, so that it is not taken for this one's.
    for _ in 0..LOCK_TRIES {
        if let Some(lock) = run.try_lock(LOCK)? {
            return run.remove(REPORT).map(|()| lock);
        }
        sleep(Duration::from_millis(50)).await;
    }
    anyhow::bail!("another guard is running")
}

/// Returns the reason to retire, if that is why the guard ends.
async fn serve(context: &Context, spec: &GuardSpec) -> Option<&'static str> {
    let (mut reconciler, mut hangups) = (Reconciler::new(context), 0);
    loop {
        let reconcile = async || stand_by(context, spec, hangups, &mut reconciler).await;
        match node::supervise(context, reconcile).await? {
            Exit::Retire(why) => return Some(why),
            Exit::Upgrade if !context.terminating.get() => {
                hangups = context.hangups.get();
                // The agent repeats its request, so the upgrade can be skipped for now.
                if !replace::is_possible().await {
                    warn!("a thread is stuck on a device, so the new program is not loaded yet");
                    continue;
                }
                info!("loading the new program and settings");
                let Err(error) = replace::exec(&context.run, context.watch.copy_lock());
                warn!("{error:#}");
            }
            Exit::Stop | Exit::Upgrade => return None,
        }
    }
}

/// `hangups` is the number of SIGHUPs that have been dealt with.
async fn stand_by(
    context: &Context,
    spec: &GuardSpec,
    hangups: u64,
    reconciler: &mut Reconciler<'_>,
) -> Exit {
    let owner = spec.owner.as_ref();
    let agent_lives = || context.run.is_locked(ALIVE_LOCK);
    let removed = Watched::new(None);
    let sources: &[&dyn Source] =
        &[&context.terminating, &context.hangups, &context.live, &removed];
    let exit = || {
        if context.terminating.get() {
            Some(Exit::Stop)
        } else if context.hangups.get() > hangups {
            Some(Exit::Upgrade)
        } else {
            // While the agent is alive, retiring is left to the agent.
            let why = removed.get().or_else(|| super::uninstall::ordered(context, owner));
            why.filter(|_| !agent_lives()).map(Exit::Retire)
        }
    };
    let must_yield = || exit().is_some() || agent_lives();
    loop {
        Changes::of(sources).until(AGENT_POLL, || exit().is_some() || !agent_lives()).await;
        if timeout(AGENT_GRACE, Changes::of(sources).until(AGENT_POLL, must_yield)).await.is_err() {
            warn!("the agent is not running; the guard stands in");
            let evidence = async {
                removed.set(Some(removal::removed(context, owner).await));
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = reconciler.reconcile(sources, must_yield) => {}
                () = evidence => {}
                never = stand_in(context, spec) => never,
            }
            // Nobody follows it here any more, and the agent may see it withdrawn.
            context.notice.set(None);
        }
        if let Some(exit) = exit() {
            return exit;
        }
        removed.set(None);
    }
}

/// The background work that the guard does in the agent's place.
async fn stand_in(context: &Context, spec: &GuardSpec) -> ! {
    let renewing = async {
        let (mut renewal, mut problem_log) = (Renewal::default(), LogOnce::default());
        loop {
            sleep(TOKEN_POLL).await;
            problem_log.note(renewal.renew(context, &spec.service_account).await);
        }
    };
    tokio::select! {
        never = renewing => never,
        never = faults::watch(context) => never,
        never = notices::watch(context) => never,
        never = publish::keep_node(context) => never,
    }
}

/// Tells the agent whether this guard could release.
async fn keep_report(context: &Context, generation: u64) -> ! {
    let (mut changes, mut said) = (publish::readiness_changes(context, &[]), None);
    loop {
        let facts = publish::readiness(context);
        let problem = facts.api.and(facts.kubelet).and(facts.cgroups).and(facts.lock).err();
        let report = GuardReport { generation, problem };
        if said.as_ref() != Some(&report) {
            match &report.problem {
                Some(problem) => info!("the guard is not armed: {problem}"),
                None => info!("the guard is armed"),
            }
            warn_of(context.run.write_json(REPORT, &report));
            said = Some(report);
        }
        changes.wait(Changes::NO_LIMIT).await;
    }
}

//! The agent: holds the delay lock, watches for triggers, releases, and says whether it is armed.
//!
//! Whatever is wrong with the host or the cluster, it stays up, not ready, and tries again.
//! SIGTERM alone releases nothing, and does not end a release.

mod install;
mod pod;
mod start;

use std::future::pending;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::info;

use self::start::{RunMode, Started};
use super::changes::until;
use super::monitors::scale_down::delay_while_attached;
use super::monitors::{faults, holders, inventory, notices};
use super::reconciler::Reconciler;
use super::state::Context;
use super::{handover, publish, uninstall};
use crate::host::system::{self, logind};
use crate::node;
use crate::node::daemon::Daemon;
use crate::telemetry::{Health, logging, warn_of};

pub use start::Options;

const LAST_WORDS: Duration = Duration::from_secs(3);
/// The wait once the retire annotation is gone: an uninstall removes it just before the pod.
const RETIRED_REST: Duration = Duration::from_secs(60);

/// To be called while the process has one thread, on a `LocalSet`.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let signals = system::catch_signals()?;
    let mode = RunMode::take(options.enter_host);
    let _log = logging::init(options.settings.log_format);
    let Some(Started { context, health, _alive }) = start::start(options, &mode, signals).await?
    else {
        return Ok(());
    };
    let context = &*context;

    let retiring = || uninstall::ordered(context, mode.owner(context).as_ref());
    let mut reconciler = Reconciler::new(context);
    let must_stop = || context.terminating.get() || retiring().is_some();
    let reconcile =
        async || reconciler.reconcile(&[&context.terminating, &context.live], must_stop).await;
    let stays_up = tokio::select! {
        biased;
        result = node::supervise(context, reconcile) => result.is_some(),
        never = serve(context, &mode, &health) => never,
    };
    match retiring() {
        _ if !stays_up => {}
        Some(why) => {
            health.set("lock", Err(format!("retired: {why}")));
            context.metrics.set_armed(false);
            leave(context, why).await;
            let recalled = async {
                until(&[&context.live], || retiring().is_none()).await;
                sleep(RETIRED_REST).await;
            };
            tokio::select! {
                () = context.terminated() => {}
                () = recalled => info!("no longer retired; ending, to be started afresh"),
            }
        }
        None if handover::is_running(&context.run) => info!("ending; the guard stays on watch"),
        None => stand_down(context).await,
    }
    Ok(())
}

/// The agent's background tasks, which run beside the releases.
async fn serve(context: &Context, mode: &RunMode, health: &Health) -> ! {
    let delays_scale_down = context.settings.delay_scale_down && !context.settings.dry_run;
    let guarding = async {
        match mode {
            RunMode::Pod(pod) => install::keep(context, pod).await,
            RunMode::Host | RunMode::Denied(_) => pending().await,
        }
    };
    tokio::select! {
        never = node::attend_host(context) => never,
        never = guarding => never,
        never = faults::watch(context) => never,
        never = notices::watch(context) => never,
        never = holders::watch(context) => never,
        never = inventory::keep(context) => never,
        never = delay_while_attached(&context.live, delays_scale_down) => never,
        never = publish::keep_health(context, health) => never,
        never = publish::keep_node(context) => never,
    }
}

/// With no guard, the node is not armed once the agent exits, and the Node should show that.
async fn stand_down(context: &Context) {
    info!("ending; the node is no longer armed");
    let (cap, said) = tokio::join!(
        timeout(LAST_WORDS, logind::restore_cap()),
        timeout(LAST_WORDS, publish::stopped(context)),
    );
    warn_of(cap.unwrap_or(Ok(())));
    warn_of(said.unwrap_or(Ok(())));
}

/// The tasks that maintain the delay lock and the guard must have ended before this is called.
async fn leave(context: &Context, why: &str) {
    info!("retiring: {why}");
    drop(context.watch.take_lock());
    warn_of(install::remove(&context.run).await);
    warn_of(logind::restore_cap().await);
    warn_of(context.run.remove_all());
    uninstall::clear_node(context).await;
}

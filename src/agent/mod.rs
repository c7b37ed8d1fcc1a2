//! The agent: holds the delay lock, watches for triggers, releases, and says whether it is armed.
//!
//! Whatever is wrong with the host or the cluster, it stays up, not ready, and tries again.
//! SIGTERM alone releases nothing, and does not end a release.

mod cgroups;
pub(crate) mod context;
pub(crate) mod duties;
pub(crate) mod faults;
pub(crate) mod holders;
mod pace;
mod pass;
pub(crate) mod publish;
pub(crate) mod readiness;
mod restore;
mod shutdown;
mod start;
pub(crate) mod stop_timeout;
pub(crate) mod supervise;

use std::cell::RefCell;
use std::future::pending;
use std::time::Duration;

use context::{Context, News};
use duties::Duties;
use readiness::Cover;
pub use start::Options;
use start::{Seat, Started};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::guard::{self, retire};
use crate::host::system::logind;
use crate::telemetry::{Health, logging};

const LAST_WORDS: Duration = Duration::from_secs(3);
/// The uninstall takes its order back just before the pod goes.
const RETIRED_REST: Duration = Duration::from_secs(60);

/// To be called while the process has one thread, on a `LocalSet`.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let signals = context::catch_signals()?;
    let seat = Seat::take(options.enter_host);
    let _log = logging::init(options.settings.log_format);
    let Some(Started { context, health, _alive }) = start::start(options, &seat, signals).await?
    else {
        return Ok(());
    };
    let context = &*context;

    let retiring = || retire::ordered(context, seat.owner(context).as_ref());
    let mut duties = Duties::new(context);
    let tend = async || duties.tend(|| context.terminating.get() || retiring().is_some()).await;
    let stays_up = tokio::select! {
        biased;
        result = supervise::supervise(context, tend) => result.is_some(),
        never = serve(context, &seat, &health) => never,
    };
    match retiring() {
        _ if !stays_up => {}
        Some(why) => {
            health.set("lock", Err(format!("retired: {why}")));
            context.metrics.set_armed(false);
            retire::as_agent(context, why).await;
            let recalled = async {
                context.until(News::NO_LIMIT, || retiring().is_none()).await;
                sleep(RETIRED_REST).await;
            };
            tokio::select! {
                () = context.until(News::NO_LIMIT, || context.terminating.get()) => {}
                () = recalled => info!("no longer retired; ending, to be started afresh"),
            }
        }
        None if guard::is_running(&context.run) => info!("ending; the guard stays on watch"),
        None => stand_down(context).await,
    }
    Ok(())
}

/// All that goes on beside the releases.
async fn serve(context: &Context, seat: &Seat, health: &Health) -> ! {
    let cover = RefCell::new(match seat {
        Seat::Pod(_) => Cover::Installing,
        Seat::Host | Seat::Denied(_) => Cover::NotNeeded,
    });
    let facts = || publish::facts(context, seat.check(), cover.borrow().clone());
    let on_host = async {
        if let Err(why) = seat.check() {
            context.machine.replace(Some(Err(why)));
            context.notify();
            return pending().await;
        }
        supervise::attend_host(context).await
    };
    let guarding = async {
        match seat {
            Seat::Pod(pod) => guard::install::keep(context, pod, &cover).await,
            Seat::Host | Seat::Denied(_) => pending().await,
        }
    };
    tokio::select! {
        never = on_host => never,
        never = guarding => never,
        never = faults::watch(context) => never,
        never = holders::watch(context) => never,
        never = publish::keep_health(context, health, facts) => never,
        never = publish::keep_node(context, facts) => never,
    }
}

/// With no guard, the node is unarmed from here on, and should look it.
async fn stand_down(context: &Context) {
    info!("ending; the node is no longer armed");
    let (cap, said) = tokio::join!(
        timeout(LAST_WORDS, logind::restore_cap()),
        timeout(LAST_WORDS, publish::stopped(context)),
    );
    if let Ok(Err(error)) = cap {
        warn!("{error:#}");
    }
    if let Ok(Err(error)) = said {
        warn!("{error}");
    }
}

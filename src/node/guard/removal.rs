//! How a guard finds out that unmoor was removed, and leaves.
//!
//! A missing agent is no evidence of that: that is when the guard is needed.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};
use tracing::info;

use crate::cluster::{ErrorKind, daemon_set};
use crate::host::guard::{self, UNIT};
use crate::host::system::{logind, systemd};
use crate::node::credential::Claims;
use crate::node::handover::{Owner, TOKEN};
use crate::node::state::Context;
use crate::node::uninstall::clear_node;
use crate::telemetry::warn_of;

const POLL: Duration = Duration::from_secs(20);
/// An API server that is starting may refuse a good token for a moment.
const REFUSED_FOR: Duration = Duration::from_secs(60);

/// Resolves once the cluster shows that unmoor was removed without `unmoor uninstall`.
pub async fn removed(context: &Context, owner: Option<&Owner>) -> &'static str {
    let Some(owner) = owner else { return std::future::pending().await };
    let mut refused_since = None;
    loop {
        let answer = daemon_set::uid(&context.client, &context.namespace, &owner.daemon_set).await;
        match answer.map_err(|error| error.kind()) {
            Err(ErrorKind::NotFound) => return "its DaemonSet is gone",
            Err(ErrorKind::Unauthorized) => {
                let since: &Instant = refused_since.get_or_insert_with(Instant::now);
                let claims = context.run.read(TOKEN).and_then(|token| Claims::of(&token));
                if since.elapsed() >= REFUSED_FOR
                    && claims.is_some_and(|claims| claims.is_valid_at(SystemTime::now()))
                    && let Some(machine) = context.machine()
                    && machine.has_forgotten(&owner.pod).await
                {
                    return "its credential is revoked and the agent's pod is gone";
                }
            }
            _ => refused_since = None,
        }
        sleep(POLL).await;
    }
}

/// The process must end after this.
pub async fn leave(context: &Context, why: &str) {
    info!("retiring: {why}");
    drop(context.watch.take_lock());
    warn_of(logind::restore_cap().await);
    clear_node(context).await;
    // Stop the unit, or systemd would restart the guard.
    warn_of(systemd::stop(UNIT).await);
    warn_of(guard::remove(&context.run));
    warn_of(context.run.remove_all());
}

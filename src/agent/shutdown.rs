//! Sees one shutdown through. Agent and guard both come here; one releases, the other stands by
//! until the marker says finished, and takes over if the release lock falls free before that.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::context::{ALIVE_LOCK, Context, RELEASE_LOCK};
use super::pass::{self, Pass, RECORD_WAIT};
use crate::cluster::node::{self, Condition};
use crate::guard;
use crate::host::system::uptime;
use crate::model::{Role, Trigger, marks};
use crate::trigger::shutdown::{MARGIN, Marker, Pending, time_granted};

const POLL: Duration = Duration::from_millis(100);
/// An agent that lives and has not begun by now is stuck, or has lost the bus.
const AGENT_HEAD_START: Duration = Duration::from_secs(3);
const WEBHOOK_WAIT: Duration = Duration::from_secs(2);

/// Returns with the delay lock dropped, unless the shutdown was called off.
pub async fn see_through(context: &Context, pending: Pending) {
    let marker = Marker::join(&context.run, pending.since);
    let deadline = marker.started + time_granted(context.settings.shutdown.timeout, pending.cap);
    let is_on = || context.watch.phase().pending() == Some(pending);
    let is_finished = || Marker::read(&context.run).is_some_and(|marker| marker.finished);

    while is_on() {
        if is_finished() {
            info!("the release is finished");
            break;
        }
        if uptime() > deadline + MARGIN {
            warn!("the deadline has passed");
            break;
        }
        let unable = context.machine.borrow().clone().and_then(Result::err);
        let unable = unable.or_else(|| context.cgroups.borrow().unmatched());
        if let Some(why) = unable.or_else(|| context.wrong_node()) {
            error!("cannot release: {why}");
            break;
        }
        if context.role == Role::Agent && context.is_misnamed() && guard::is_armed(&context.run) {
            warn!("leaving the release to the guard, which knows its Node");
            break;
        }
        let waited = uptime().saturating_sub(pending.since);
        let agent_lives = context.run.is_locked(ALIVE_LOCK);
        // A lock that cannot be made is no reason to keep the volumes.
        if let Some(machine) = context.machine()
            && has_turn(context.role, agent_lives, pending, waited)
            && let _lock @ (Ok(Some(_)) | Err(_)) = context.run.try_lock(RELEASE_LOCK)
            && !is_finished()
        {
            if context.role == Role::Guard {
                warn!(agent_lives, bypassed_logind = pending.cap.is_none(), "the guard takes over");
            }
            let time = deadline.saturating_sub(uptime());
            let pass = Pass { trigger: Trigger::Shutdown, time, holds: BTreeMap::new() };
            let record = pass.run(context, &machine, context.watch.called_off(pending)).await;
            let disarming = async {
                if is_on() {
                    disarm(context).await;
                }
            };
            tokio::join!(pass::store(context, &record), disarming);
            if is_on() {
                marker.finish(&context.run);
            }
            break;
        }
        sleep(POLL).await;
    }
    if is_on() {
        drop(context.watch.take_lock());
        info!("dropped the delay lock; the shutdown goes on");
        context.webhook.flush(WEBHOOK_WAIT).await;
    }
}

fn has_turn(role: Role, agent_lives: bool, pending: Pending, waited: Duration) -> bool {
    // Nothing tells a pod of a shutdown that bypasses logind.
    role == Role::Agent || !agent_lives || pending.cap.is_none() || waited >= AGENT_HEAD_START
}

/// Or the Node would look armed after the next boot, before any agent runs.
async fn disarm(context: &Context) {
    let condition = Condition {
        kind: marks::ARMED_CONDITION,
        holds: false,
        reason: "ShutDown",
        message: "the node was shut down, and no agent has started since",
    };
    let _ =
        timeout(RECORD_WAIT, node::set_condition(&context.client, &context.node, condition)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_yields_only_to_an_agent_that_can_have_heard() {
        let announced = Pending { since: Duration::ZERO, cap: Some(Duration::from_secs(185)) };
        let bypassed = Pending { cap: None, ..announced };
        assert!(has_turn(Role::Agent, true, announced, Duration::ZERO));
        assert!(!has_turn(Role::Guard, true, announced, Duration::ZERO));
        assert!(has_turn(Role::Guard, false, announced, Duration::ZERO));
        assert!(has_turn(Role::Guard, true, bypassed, Duration::ZERO));
        assert!(has_turn(Role::Guard, true, announced, AGENT_HEAD_START));
    }
}

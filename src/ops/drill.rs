//! The operator's side of a drill: release the node, ask the controller, follow it, and restore.

use std::time::Duration;

use anyhow::Context;
use kube::{Client, ResourceExt};
use serde::Serialize;
use tokio::time::{Instant, sleep};
use unmoor_core::model::marks;
use unmoor_core::model::power::{Drill, DrillRequest, DrillStage};

use super::release::{Order, Outcome, Progress, Remaining, release};
use super::restore::restore;
use crate::cluster::config_map::coverage;
use crate::cluster::config_map::state::StateStore;
use crate::cluster::node;

const NO_AGENT: &str = "no agent there can shut it down; install or upgrade the agent";
const POLL: Duration = Duration::from_millis(500);
/// How long to wait for the leader to start the drill. It normally does within seconds.
const TAKE_UP: Duration = Duration::from_secs(120);
/// Longer than the controller waits for a shutdown and a boot.
const FOLLOW: Duration = Duration::from_mins(35);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DrillReport {
    pub node: String,
    pub passed: bool,
    /// Why the drill did not pass.
    pub reason: Option<String>,
    /// What kept the node from being released.
    pub remaining: Vec<Remaining>,
}

/// `id` tells this drill from an earlier one.
pub(crate) async fn drill(
    client: &Client,
    namespace: &str,
    order: &Order,
    id: String,
    progress: &mut dyn Progress,
) -> anyhow::Result<DrillReport> {
    let name = &order.node;
    let report = |reason: Option<String>, remaining| {
        Ok(DrillReport { node: name.clone(), passed: reason.is_none(), reason, remaining })
    };
    let before = node::get(client, name).await?;
    let uid = before.uid().unwrap_or_default();
    let store = StateStore::new(client.clone(), namespace, name, &uid);
    let running = store.load().await?.state.drill.filter(|drill| !drill.stage.is_over());
    let published = coverage::published(client, namespace).await?.filter(|it| it.has_leader());
    let published = published.with_context(|| {
        format!("no controller leads in namespace {namespace}; set controller.enabled in the chart, or pass --controller-namespace")
    })?;
    let request = match running {
        Some(drill) => {
            progress.say("a drill is under way; following it");
            drill.request
        }
        None => {
            // Nothing is evicted for a drill that could only be refused.
            if let Some(why) = published.why_no_drill(&uid) {
                return report(Some(why), Vec::new());
            }
            match node::view(&before).wake_alarm {
                None => return report(Some(NO_AGENT.into()), Vec::new()),
                Some(false) => progress.say(&format!(
                    "warning: {name} has no wake alarm. If its entry is wrong, it stays off until you power it on"
                )),
                Some(true) => {}
            }
            progress.say(&format!("releasing {name}"));
            let released = release(client, order, None, progress).await?;
            if released.outcome != Outcome::Safe {
                if released.outcome != Outcome::Refused {
                    progress
                        .say(&format!("{name} stays closed; `unmoor restore {name}` reopens it"));
                }
                return report(
                    Some("it could not be released, so nothing was powered off".into()),
                    released.remaining,
                );
            }
            let request =
                DrillRequest { id, boot_id: node::boot_id(&before).unwrap_or_default().into() };
            store.request(&store.load().await?, Some(&request)).await?;
            progress.say("the controller has been asked to have it shut down, and to power it on");
            request
        }
    };
    let failure = follow(&store, &request, progress).await?;
    if !before.annotations().contains_key(marks::REQUEST) {
        restore(client, name).await?;
        progress.say(&format!("{name} is restored"));
    }
    report(failure, Vec::new())
}

/// Prints the drill's progress until it ends. Returns the reason if it did not pass.
async fn follow(
    store: &StateStore,
    request: &DrillRequest,
    progress: &mut dyn Progress,
) -> anyhow::Result<Option<String>> {
    let (started, mut shown) = (Instant::now(), 0);
    loop {
        let stored = store.load().await?;
        match stored.state.drill.as_ref().filter(|drill| drill.request == *request) {
            Some(Drill { stage: DrillStage::Failed, failure, log, .. }) => {
                let steps = log.iter().take(log.len().saturating_sub(1));
                steps.skip(shown).for_each(|line| progress.say(line));
                return Ok(Some(failure.clone().unwrap_or_default()));
            }
            Some(Drill { stage, log, .. }) => {
                log.iter().skip(shown).for_each(|line| progress.say(line));
                shown = log.len();
                if *stage == DrillStage::Passed {
                    return Ok(None);
                }
                anyhow::ensure!(
                    started.elapsed() < FOLLOW,
                    "the drill has not ended, and the machine may be off; `unmoor status` says why"
                );
            }
            None if started.elapsed() < TAKE_UP => {}
            None => {
                store.request(&stored, None).await?;
                return Ok(Some("the controller did not take it up; read its log".into()));
            }
        }
        sleep(POLL).await;
    }
}

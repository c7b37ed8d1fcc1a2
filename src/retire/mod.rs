//! An operator's release of a node, and its undoing.
//!
//! It goes only by the Eviction API and Kubernetes' own detach, so it needs no agent and can never
//! move a volume that is still mounted. It keeps no state of its own: each step first asks whether
//! its work is done, so an interrupted run can simply be repeated.

mod drain;
mod pass;
mod powered_off;
mod replicas;
mod restore;

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, ResourceExt};
use serde::Serialize;
use tokio::time::{Instant, sleep};

pub use pass::Holdups;
pub use restore::{Restored, restore};

use crate::cluster::operator::{Overrides, Survey};
use crate::cluster::{ApiError, ErrorKind, node};
use crate::doctor::{self, Check, Finding, Intent, Severity};
use crate::model::marks::{self, Request};
use crate::model::{PodRules, Trigger};
use crate::plan::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    UntilRestore,
    UntilReboot,
    Permanent,
    PoweredOff,
}

pub struct Order {
    pub node: String,
    pub mode: Mode,
    pub dry_run: bool,
    pub timeout: Duration,
    pub accept_local_data: bool,
    /// Checks whose errors do not stop the release.
    pub ignore: Vec<Check>,
    pub overrides: Overrides,
}

/// Where a running release says what it does.
pub trait Progress {
    fn say(&mut self, line: &str);
    /// All that is being waited for now. What was in the last call and is not in this one is done.
    fn waiting(&mut self, holdups: &Holdups);
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub node: String,
    pub outcome: Outcome,
    pub dry_run: bool,
    pub findings: Vec<Finding>,
    /// What was to be done, as seen before anything changed.
    pub plan: Plan,
    /// Why the machine is not safe to delete.
    pub remaining: Vec<Remaining>,
}

#[derive(Debug, Serialize)]
pub struct Remaining {
    pub object: String,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// No attachment remains, and no data lives only there unless that was accepted.
    Safe,
    /// Nothing was changed.
    Refused,
    /// All that could move has moved.
    NotSafe,
    TimedOut,
    /// Someone ran `restore` meanwhile.
    Withdrawn,
}

/// A release that is under way.
struct Run<'a> {
    client: &'a Client,
    order: &'a Order,
    rules: PodRules,
    started: Instant,
    progress: &'a mut dyn Progress,
    /// Since when the API server has failed to answer.
    failing_since: Option<Instant>,
}

/// Why a step ended before its work was done.
enum Stop {
    TimedOut(Holdups),
    Withdrawn,
    Failed(ApiError),
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Failed(error)
    }
}

pub async fn release(
    client: &Client,
    order: &Order,
    progress: &mut dyn Progress,
) -> anyhow::Result<Report> {
    let started = Instant::now();
    let name = &order.node;
    let survey = Survey::read(client, Some(name), order.overrides).await?;
    let subject = survey.subjects.get(name).ok_or_else(|| ApiError::unknown_node(name))?;
    let permanent = order.mode == Mode::Permanent;
    let intent = Intent { permanent, accept_local_data: order.accept_local_data };
    let findings = doctor::examine(&survey, intent, Timestamp::now());
    let plan = Plan::new(&subject.snapshot, subject.rules);
    let mut run =
        Run { client, order, rules: subject.rules, started, progress, failing_since: None };

    let refusals = run.refusals(&findings).await?;
    let (outcome, remaining) = if !refusals.is_empty() {
        (Outcome::Refused, refusals)
    } else if order.dry_run {
        judged(run.foresee(&survey, &plan))
    } else {
        match run.act(&survey, &plan).await {
            Ok(remaining) => judged(remaining),
            Err(Stop::TimedOut(waiting)) => (Outcome::TimedOut, waiting),
            Err(Stop::Withdrawn) => (Outcome::Withdrawn, Holdups::new()),
            Err(Stop::Failed(error)) => return Err(error.into()),
        }
    };
    let remaining = remaining.into_iter().map(|(object, reason)| Remaining { object, reason });
    let (node, dry_run, remaining) = (name.clone(), order.dry_run, remaining.collect());
    Ok(Report { node, outcome, dry_run, findings, plan, remaining })
}

fn judged(remaining: Holdups) -> (Outcome, Holdups) {
    (if remaining.is_empty() { Outcome::Safe } else { Outcome::NotSafe }, remaining)
}

impl Run<'_> {
    async fn refusals(&mut self, findings: &[Finding]) -> Result<Holdups, ApiError> {
        let Order { node: name, mode, ignore, .. } = self.order;
        let node = node::get(self.client, name).await?;
        let about_node = |reason: String| (format!("node/{name}"), reason);
        let mut refusals = Holdups::new();
        if *mode == Mode::UntilReboot && boot_id(&node).is_none() {
            refusals
                .extend([about_node("it reports no boot id, so leave out --until-reboot".into())]);
        }
        if *mode == Mode::PoweredOff {
            refusals.extend(self.sign_of_life(&node).await?.map(about_node));
        }
        for finding in findings {
            // The pods of a machine that is off are down already, so no finding makes it worse.
            let binds = *mode != Mode::PoweredOff && !ignore.contains(&finding.check);
            if binds && finding.severity == Severity::Error {
                let Finding { message, remedy, check, .. } = finding;
                let reason = format!("{message}; {remedy} (or use --ignore {})", check.name());
                let reasons = refusals.entry(finding.object.clone()).or_default();
                *reasons = if reasons.is_empty() { reason } else { format!("{reasons}; {reason}") };
            } else {
                self.progress.say(&finding.headline());
            }
        }
        Ok(refusals)
    }

    /// What would remain.
    fn foresee(&mut self, survey: &Survey, plan: &Plan) -> Holdups {
        let snapshot = &Default::default();
        let (attachments, powered_off) = (&survey.attachments, self.order.mode == Mode::PoweredOff);
        let mut remaining = pass::Pass { plan, snapshot, attachments, powered_off }.staying();
        let mut volumes = survey.longhorn.volumes.clone();
        let moving = self.replicas_to_move(&volumes);
        for name in &moving {
            self.progress
                .say(&format!("would have the Longhorn replica of {name} rebuilt elsewhere"));
            volumes.remove(name);
        }
        if powered_off {
            self.warn_of_the_word_given(plan);
        }
        remaining.extend(self.local_data(survey, &volumes));
        remaining
    }

    /// What remains.
    async fn act(&mut self, survey: &Survey, plan: &Plan) -> Result<Holdups, Stop> {
        if self.order.mode == Mode::PoweredOff {
            self.warn_of_the_word_given(plan);
            self.put_out_of_service().await?;
        } else {
            self.close().await?;
            self.move_replicas(&survey.longhorn.volumes).await?;
        }
        let mut remaining = self.drain(&survey.attachments).await?;
        let volumes = crate::cluster::longhorn::volumes(self.client).await?;
        remaining.extend(self.local_data(survey, &volumes));
        Ok(remaining)
    }

    /// One write sets the request and the taint, so the agent never sees one without the other.
    async fn close(&mut self) -> Result<(), ApiError> {
        let Order { node: name, mode, .. } = self.order;
        let node = node::edit(self.client, name, |node, edit| {
            let until_boot_ends = boot_id(node).filter(|_| *mode == Mode::UntilReboot);
            let standing: Option<Request> = node::annotation(node, marks::REQUEST);
            if standing.is_none_or(|standing| standing.until_boot_ends != until_boot_ends) {
                let requested_at = format!("{:.0}", Timestamp::now());
                let request = Request { version: marks::FORMAT, requested_at, until_boot_ends };
                let json = serde_json::to_string(&request).unwrap_or_default();
                edit.annotations.insert(marks::REQUEST.into(), json);
            }
            edit.close(Trigger::Request);
        })
        .await?;
        self.progress
            .say(&format!("{name} is closed to new pods; `unmoor restore {name}` reopens it"));
        if *mode == Mode::UntilReboot && !node.annotations().contains_key(marks::STATUS) {
            self.progress
                .say("warning: it has no agent, so nothing will reopen it after the reboot");
        }
        Ok(())
    }

    /// The Node, as long as the release that this run began still stands.
    async fn node(&self) -> Result<Node, Stop> {
        let node = node::get(self.client, &self.order.node).await?;
        let stands = match self.order.mode {
            Mode::PoweredOff => powered_off::is_out_of_service(&node),
            _ => node.annotations().contains_key(marks::REQUEST),
        };
        if stands { Ok(node) } else { Err(Stop::Withdrawn) }
    }

    /// Repeats `look` until nothing is left to wait for. An API server that fails to answer gets a
    /// little time to come back.
    async fn wait_for(
        &mut self,
        interval: Duration,
        mut look: impl AsyncFnMut(&Self) -> Result<Holdups, Stop>,
    ) -> Result<(), Stop> {
        const OUTAGE_LIMIT: Duration = Duration::from_secs(30);
        loop {
            let seen = look(self).await;
            let time_is_up = self.started.elapsed() >= self.order.timeout;
            match seen {
                Ok(waiting) => {
                    self.failing_since = None;
                    self.progress.waiting(&waiting);
                    if waiting.is_empty() {
                        return Ok(());
                    } else if time_is_up {
                        return Err(Stop::TimedOut(waiting));
                    }
                }
                Err(Stop::Failed(error)) if error.kind() == ErrorKind::Unreachable => {
                    let since = self.failing_since.get_or_insert_with(Instant::now);
                    if time_is_up || since.elapsed() >= OUTAGE_LIMIT {
                        return Err(error.into());
                    }
                }
                Err(stop) => return Err(stop),
            }
            sleep(interval.min(self.order.timeout.saturating_sub(self.started.elapsed()))).await;
        }
    }
}

fn boot_id(node: &Node) -> Option<String> {
    Some(node.status.as_ref()?.node_info.as_ref()?.boot_id.clone()).filter(|id| !id.is_empty())
}

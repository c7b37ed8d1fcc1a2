//! Serves the hook of a Machine that waits for it: `release --permanent`, until a deadline.

use std::time::Duration;

use clap::ValueEnum;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use super::Hooks;
use crate::cluster::controller::leftovers::Leftover;
use crate::cluster::controller::workload;
use crate::cluster::{ApiError, capi, node, optional};
use crate::doctor::Check;
use crate::model::marks::FORMAT;
use crate::objects::capi::{ACCEPT, HOOK, HOOK_STATUS, HookStatus, Key, Machine};
use crate::retire::{self, Blockers, Choices, Mode, Order, Outcome, Progress};
use crate::trigger::brakes::rules::some_of;
use crate::trigger::hook::Duty;

/// An attempt begins with the Secret, whose token a provider may replace every few minutes.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(120);
/// What a release gets although its deadline has passed, as after a pause.
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(10);
const PAUSE_FOR_DATA: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: usize = 4096;

enum Attempt {
    /// Nothing more is to be done, for this reason.
    Done(&'static str),
    /// What remains, and what of it is data that nobody has accepted.
    Short { remaining: String, data: Option<String> },
}

impl Hooks {
    pub(super) async fn release(
        &self,
        machine: &Machine,
        duty: &Duty,
        accept: &[String],
    ) -> Result<(), ApiError> {
        let current = self.api.machine(&machine.key).await?.and_then(|it| it.status);
        let mut status =
            current.filter(|it| it.since.parse::<Timestamp>().is_ok()).unwrap_or_else(|| {
                HookStatus {
                    version: FORMAT,
                    since: format!("{:.0}", Timestamp::now()),
                    message: "its node is being released".into(),
                    holds_data: false,
                }
            });
        let since = status.since.parse().unwrap_or_default();
        let left = || {
            let spent = Timestamp::now().duration_since(since).try_into().unwrap_or_default();
            self.config.hooks.timeout.saturating_sub(spent)
        };
        // Each round begins with a write, which also shows that the Machine still waits.
        while self.write(machine, duty, json!({HOOK_STATUS: json!(status).to_string()})).await? {
            let attempt = self
                .attempt(machine, accept, left().clamp(SHORTEST_ATTEMPT, LONGEST_ATTEMPT))
                .await;
            let is_waived =
                self.config.hooks.accept_local_data || accept.iter().any(|it| it == "*");
            let (remaining, data) = match attempt {
                Ok(Attempt::Done(why)) => {
                    return self.let_go(machine, duty, status, "HookRemoved", why).await;
                }
                Ok(Attempt::Short { remaining, data }) => (remaining, data),
                // Data that was once seen does not go because its cluster is away.
                Err(_) if status.holds_data && !is_waived => {
                    sleep(PAUSE).await;
                    continue;
                }
                Err(error) => (format!("what it has attached is not known: {error:#}"), None),
            };
            let said = std::mem::replace(&mut status.message, cut(&remaining));
            status.holds_data = data.is_some();
            if let Some(data) = data {
                let remedy = format!(
                    "move it, or name it in the annotation {ACCEPT} of the Machine or its Cluster"
                );
                status.message = cut(&format!(
                    "the hook stays for data that lives only on the node; {remedy}: {data}"
                ));
                if status.message != said {
                    self.write(machine, duty, json!({HOOK_STATUS: json!(status).to_string()}))
                        .await?;
                    self.report(machine, "HookHeld", true, &status.message).await;
                }
                sleep(if left().is_zero() { PAUSE_FOR_DATA } else { PAUSE }).await;
            } else if left().is_zero() {
                self.remember(machine).await?;
                let message = format!("the hook goes at its deadline; {remaining}");
                return self.let_go(machine, duty, status, "HookTimedOut", &message).await;
            } else {
                sleep(PAUSE.min(left())).await;
            }
        }
        Ok(())
    }

    async fn attempt(
        &self,
        machine: &Machine,
        accept: &[String],
        timeout: Duration,
    ) -> anyhow::Result<Attempt> {
        if self.control_plane_is_deleting(&machine.cluster).await {
            return Ok(Attempt::Done("its control plane is being deleted"));
        }
        let (client, name) = (
            &workload::connect(&self.client, &machine.cluster).await?,
            machine.node.clone().unwrap_or_default(),
        );
        let Some(node) = optional(node::get(client, &name).await)? else {
            self.remember(machine).await?;
            return Ok(Attempt::Done("its Node is gone"));
        };
        let ids = node.spec.and_then(|it| it.provider_id).zip(machine.provider_id.as_ref());
        if ids.is_some_and(|(nodes, machines)| !nodes.is_empty() && nodes != *machines) {
            return Ok(Attempt::Done("its Node's name has passed to another machine"));
        }
        let order = Order {
            node: name,
            mode: Mode::Permanent,
            dry_run: false,
            timeout,
            accept_local_data: self.config.hooks.accept_local_data,
            // The machine goes whether or not its pods can land elsewhere.
            ignore: Check::value_variants().to_vec(),
            overrides: Default::default(),
        };
        let choices = Choices { no_cordon: false, accept: accept.to_vec() };
        let report =
            retire::release_with(client, &order, &choices, &mut Log(&machine.key, Vec::new()))
                .await?;
        if report.outcome == Outcome::Safe {
            return Ok(Attempt::Done("its node is safe to delete"));
        }
        let remaining = report.remaining.iter().map(|it| format!("{}: {}", it.object, it.reason));
        let data = retire::unaccepted_data(client, &order, &choices).await?;
        // The rest of each reason is the command line's remedy.
        let data = data.iter().map(|(object, why)| {
            format!("{object} ({})", why.split(';').next().unwrap_or_default())
        });
        let data = Vec::from_iter(data);
        Ok(Attempt::Short {
            remaining: format!(
                "this remains: {}",
                some_of(Vec::from_iter(remaining).iter().map(String::as_str))
            ),
            data: (!data.is_empty()).then(|| some_of(data.iter().map(String::as_str))),
        })
    }

    /// Cluster API then drains nothing, and the workload cluster is about to go.
    async fn control_plane_is_deleting(&self, cluster: &Key) -> bool {
        let to =
            self.clusters.objects.borrow().get(cluster).and_then(|it| it.control_plane.clone());
        let Some(to) = to else { return false };
        let found = capi::referred(&self.client, &cluster.namespace, &to).await;
        found.is_ok_and(|it| it.is_some_and(|it| it.metadata.deletion_timestamp.is_some()))
    }

    /// Before the hook goes, since the Machine may be gone seconds later.
    async fn remember(&self, machine: &Machine) -> Result<(), ApiError> {
        let Machine { key, uid, cluster, node, infrastructure, .. } = machine.clone();
        let Some((node, infrastructure)) = node.zip(infrastructure) else { return Ok(()) };
        let leftover = Leftover {
            machine: key,
            uid,
            cluster,
            node,
            infrastructure,
            let_go_at: Timestamp::now().as_second(),
        };
        self.store.note(&leftover).await?;
        self.leftovers.borrow_mut().insert(leftover.uid.clone(), leftover);
        Ok(())
    }

    async fn let_go(
        &self,
        machine: &Machine,
        duty: &Duty,
        status: HookStatus,
        reason: &str,
        message: &str,
    ) -> Result<(), ApiError> {
        let status = HookStatus { message: cut(message), holds_data: false, ..status };
        if self
            .write(machine, duty, json!({HOOK: null, HOOK_STATUS: json!(status).to_string()}))
            .await?
        {
            self.report(machine, reason, reason != "HookRemoved", message).await;
        }
        Ok(())
    }
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()
}

/// With what it last waited for.
struct Log<'a>(&'a Key, Vec<String>);

impl Progress for Log<'_> {
    fn say(&mut self, line: &str) {
        info!(machine = %self.0, "{line}");
    }

    fn waiting(&mut self, blockers: &Blockers) {
        let lines =
            Vec::from_iter(blockers.iter().map(|(object, state)| format!("{object}: {state}")));
        let before = std::mem::replace(&mut self.1, lines.clone());
        lines.iter().filter(|line| !before.contains(line)).for_each(|line| self.say(line));
    }
}

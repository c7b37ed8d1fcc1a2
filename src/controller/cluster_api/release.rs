//! Serves the hooks of a Machine that is being deleted: a search for local data before its drain,
//! and `release --permanent` after it, until a deadline.

use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::info;
use unmoor_core::hook::Duty;
use unmoor_core::model::marks::FORMAT;
use unmoor_core::objects::capi::{
    ACCEPT, DRAIN_HOOK, HOOK, HOOK_STATUS, HookStatus, Key, Leftover, Machine, SKIP_DETACH_WAIT,
    is_another_machine,
};
use unmoor_core::trigger::brakes::rules::some_of;

use super::Hooks;
use super::workload::{Workload, until_nobody_answers};
use crate::cluster::{ApiError, node, optional};
use crate::ops::release::{self, Blockers, Hook, Mode, Order, Outcome, Progress, Reason, Reasons};
use crate::telemetry::warn_of;

/// Each attempt rereads the kubeconfig Secret, whose token may be replaced every few minutes.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(120);
/// The time that a release gets even if its deadline has passed, as after a pause.
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(10);
const PAUSE_WHILE_HELD: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: usize = 4096;
/// These two limits keep the Machine's annotation small.
const MAX_REMEMBERED: usize = 100;
const MAX_FACT_BYTES: usize = 200;

enum Attempt {
    /// Nothing more is to be done, for this reason.
    Done(&'static str),
    /// The search for data is over, so the drain can no longer hide any.
    MayDrain,
    /// The hook stays past any deadline, with this message.
    Held(String),
    /// The release is incomplete. `ending` is set if more waiting would not help.
    Short { remaining: String, ending: Option<Ending> },
}

#[derive(Clone, Copy)]
enum Ending {
    NothingCanMove,
    NobodyAnswers,
    Deadline,
}

/// The state of serving one Machine's hook.
struct Wait<'a> {
    hooks: &'a Hooks,
    machine: &'a Machine,
    duty: &'a Duty,
    accept: Vec<String>,
    workload: Rc<Workload>,
    began: Instant,
    status: HookStatus,
    /// The `gist` of the last hold, so that its event is not repeated.
    told: Option<String>,
    /// The inventory entries of the last search that may be only scratch data.
    guesses: Option<String>,
    /// Another machine has taken the Node's name, so that Node's attachments are not this one's.
    has_lost_its_name: bool,
}

impl Hooks {
    pub(super) async fn serve_hook(
        &self,
        machine: &Machine,
        duty: &Duty,
        accept: &[String],
    ) -> Result<(), ApiError> {
        let is_before_drain = matches!(duty, Duty::Look(_));
        let stored = self.api.machine(&machine.key).await?.and_then(|it| it.status);
        let mut status = stored.unwrap_or_default();
        if status.is_before_drain != is_before_drain || status.since.parse::<Timestamp>().is_err() {
            let doing = if is_before_drain { "searched for data" } else { "released" };
            status = HookStatus {
                version: FORMAT,
                machine_uid: machine.uid.clone(),
                since: format!("{:.0}", Timestamp::now()),
                message: format!("the node is being {doing}"),
                is_before_drain,
                ..status
            };
        }
        let wait = Wait {
            hooks: self,
            machine,
            duty,
            accept: accept.to_vec(),
            workload: self.workload(&machine.cluster),
            began: Instant::now(),
            status,
            told: None,
            guesses: None,
            has_lost_its_name: false,
        };
        wait.serve().await
    }
}

impl Wait<'_> {
    async fn serve(mut self) -> Result<(), ApiError> {
        // Each round begins with a write, which also shows that the Machine still waits.
        while self.save().await? {
            let attempt = self.attempt().await.unwrap_or_else(|error| {
                let remaining = format!("the node's attachments are not known: {error:#}");
                Attempt::Short { remaining, ending: None }
            });
            let (remaining, ending) = match attempt {
                Attempt::Done(why) => return self.let_go("HookRemoved", why).await,
                Attempt::MayDrain => return self.let_drain().await,
                Attempt::Held(why) => {
                    self.hold(&why, &why).await?;
                    continue;
                }
                Attempt::Short { remaining, ending } => (remaining, ending),
            };
            let ending = ending.or(self.time_left().is_zero().then_some(Ending::Deadline));
            match (self.why_to_hold(), ending) {
                (None, _) if self.status.is_before_drain => return self.let_drain().await,
                (Some(why), Some(_)) => self.hold(&format!("{why}; {remaining}"), &why).await?,
                (None, Some(ending)) => {
                    let (reason, when) = match ending {
                        Ending::NothingCanMove => ("VolumesRemain", ", as nothing more can move"),
                        Ending::NobodyAnswers => {
                            ("HookTimedOut", ", as neither kubelet nor agent answers")
                        }
                        Ending::Deadline => ("HookTimedOut", " at its deadline"),
                    };
                    return self.let_go(reason, &format!("the hook goes{when}; {remaining}")).await;
                }
                (_, None) => {
                    self.status.message = cut(&remaining);
                    self.save().await?;
                    sleep(PAUSE.min(self.time_left())).await;
                }
            }
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        let since = self.status.since.parse().unwrap_or_default();
        let spent = Timestamp::now().duration_since(since).try_into().unwrap_or_default();
        self.hooks.replica.config.hooks.timeout.saturating_sub(spent)
    }

    /// Why the hook must stay, going by the stored status. A failed search never means "no data".
    fn why_to_hold(&self) -> Option<String> {
        let is_waived = self.hooks.replica.config.hooks.accept_local_data
            || self.accept.iter().any(|it| it == "*");
        let why = match self.status {
            _ if is_waived => return None,
            HookStatus { holds_data: true, .. } => "for data that was found on the node",
            HookStatus { was_seen: false, .. } => "since the node could never be searched for data",
            _ => return None,
        };
        Some(format!("the hook stays {why}; the annotation {ACCEPT}=* lets the Machine go"))
    }

    /// Stores the status on the Machine. Returns whether the Machine still waits for the hook.
    async fn save(&self) -> Result<bool, ApiError> {
        let mut annotations = json!({HOOK_STATUS: json!(self.status).to_string()});
        if !self.status.is_before_drain {
            // Cluster API has passed its wait for detaches. Without this it would wait again, with
            // no deadline, for a volume whose pod the release evicts.
            annotations[SKIP_DETACH_WAIT] = "unmoor".into();
        }
        self.hooks.write(self.machine, self.duty, annotations).await
    }

    /// Keeps the hook, stores `message` and sleeps. Sends one event for each `gist`.
    async fn hold(&mut self, message: &str, gist: &str) -> Result<(), ApiError> {
        let is_news =
            std::mem::replace(&mut self.status.message, cut(message)) != self.status.message;
        let is_untold = self.told.replace(gist.to_owned()).as_deref() != Some(gist);
        if self.save().await? && is_news && is_untold {
            self.hooks.report(self.machine, "HookHeld", true, &self.status.message).await;
        }
        sleep(if self.time_left().is_zero() { PAUSE_WHILE_HELD } else { PAUSE }).await;
        Ok(())
    }

    async fn attempt(&mut self) -> anyhow::Result<Attempt> {
        let machine = self.machine;
        if self.control_plane_is_deleting().await {
            return Ok(Attempt::Done("the control plane is being deleted"));
        } else if self.infrastructure_is_going().await {
            return Ok(Attempt::Done("the infrastructure machine is gone or being deleted"));
        }
        let client = &*self.workload.client(&self.hooks.replica.client).await?;
        let name = machine.node.clone().unwrap_or_default();
        let node = optional(node::get(client, &name).await)?;
        let is_another =
            node.as_ref().is_some_and(|it| is_another_machine(it, machine.provider_id.as_deref()));
        self.has_lost_its_name |= is_another;
        if node.is_none() || is_another {
            let fact = if is_another {
                "the Node's name has passed to another machine"
            } else {
                "the Node is gone"
            };
            return Ok(match self.why_to_hold() {
                _ if self.status.is_before_drain => Attempt::MayDrain,
                Some(why) => Attempt::Held(format!("{why}; {fact}")),
                None => Attempt::Done(fact),
            });
        }
        let order = &Order {
            node: name,
            mode: Mode::Permanent,
            timeout: self.time_left().clamp(SHORTEST_ATTEMPT, LONGEST_ATTEMPT),
            accept_local_data: self.hooks.replica.config.hooks.accept_local_data,
            accept: self.accept.clone(),
            ..Order::default()
        };
        // Search first, so that a release that fails half way cannot time out and lose the data.
        self.look_for_data(client, order).await?;
        if self.status.is_before_drain {
            Ok(Attempt::MayDrain)
        } else {
            self.release(client, order).await
        }
    }

    async fn release(&mut self, client: &Client, order: &Order) -> anyhow::Result<Attempt> {
        let (mut log, hook) = (Log(&self.machine.key, Vec::new()), self.hook());
        let report = tokio::select! {
            report = release::release(client, order, Some(&hook), &mut log) => Some(report?),
            () = until_nobody_answers(client, &order.node) => None,
        };
        let (remaining, ending) = match report {
            Some(report) if report.outcome == Outcome::Safe => {
                return Ok(Attempt::Done("the node is safe to delete"));
            }
            Some(report) => {
                let lines =
                    report.remaining.iter().map(|it| format!("{}: {}", it.object, it.reason));
                (
                    lines.collect(),
                    (report.outcome == Outcome::NotSafe).then_some(Ending::NothingCanMove),
                )
            }
            None => (log.1, Some(Ending::NobodyAnswers)),
        };
        if let Some(data) = self.look_for_data(client, order).await? {
            return Ok(Attempt::Held(format!(
                "the hook stays for data that lives only on the node; move it, or name it in the \
                annotation {ACCEPT} of the Machine or its Cluster: {data}"
            )));
        }
        let remaining = format!("this remains: {}", some_of(remaining.iter().map(String::as_str)));
        Ok(Attempt::Short { remaining, ending })
    }

    /// The hook's inputs to a release. It accepts no cached list from before this wait began.
    fn hook(&self) -> Hook<'_> {
        let max_age = PAUSE.min(self.began.elapsed());
        Hook { lists: &self.workload.lists, max_age, remembered: &self.status.data }
    }

    /// Searches the node for local data, records it on the Machine, and names what is unaccepted.
    async fn look_for_data(
        &mut self,
        client: &Client,
        order: &Order,
    ) -> Result<Option<String>, ApiError> {
        let found = release::look_for_data(client, order, &self.hook()).await?;
        let mut data = Blockers::from_iter(
            found.shown_by_pods.iter().map(|(it, why)| (it.clone(), fact(why))),
        );
        if data.len() > MAX_REMEMBERED {
            data = [("*".into(), "more data was found than can be listed".into())].into();
        }
        let holds_data = !found.unaccepted.is_empty();
        let status = HookStatus { holds_data, was_seen: true, data, ..self.status.clone() };
        if std::mem::replace(&mut self.status, status) != self.status {
            self.save().await?;
        }
        self.guesses = named(&found.guesses);
        Ok(named(&found.unaccepted))
    }

    async fn let_drain(&self) -> Result<(), ApiError> {
        let status =
            HookStatus { message: "the node may be drained".into(), ..self.status.clone() };
        let annotations = json!({DRAIN_HOOK: null, HOOK_STATUS: json!(status).to_string()});
        self.hooks.write(self.machine, self.duty, annotations).await.map(drop)
    }

    /// If the control plane is being deleted, Cluster API drains nothing: the cluster is going.
    async fn control_plane_is_deleting(&self) -> bool {
        let cluster = &self.machine.cluster;
        let to = self.hooks.clusters.get(cluster).and_then(|it| it.control_plane.clone());
        let Some(to) = to else { return false };
        let found = self.hooks.referents.get(&cluster.namespace, &to).await;
        found.is_ok_and(|it| it.is_some_and(|it| it.metadata.deletion_timestamp.is_some()))
    }

    /// Once the infrastructure machine is gone or being deleted, a hook has nothing to protect.
    async fn infrastructure_is_going(&self) -> bool {
        let Some(to) = &self.machine.infrastructure else { return false };
        let found = self.hooks.referents.get(&self.machine.key.namespace, to).await;
        found.is_ok_and(|it| it.is_none_or(|it| it.metadata.deletion_timestamp.is_some()))
    }

    /// Records the Machine for later cleanup of its attachments. Runs before the hook is removed,
    /// since the Machine may be gone seconds later. A failure does not block the Machine.
    async fn remember(&self) {
        let Machine { key, uid, cluster, node, provider_id, infrastructure, .. } =
            self.machine.clone();
        let infrastructure =
            infrastructure.filter(|it| !it.leaves_host_running() && !self.has_lost_its_name);
        let Some((node, infrastructure)) = node.zip(infrastructure) else { return };
        let let_go_at = Timestamp::now().as_second();
        let leftover =
            Leftover { machine: key, uid, cluster, node, provider_id, infrastructure, let_go_at };
        warn_of(self.hooks.store.note(&leftover).await);
        self.hooks.leftovers.borrow_mut().insert(leftover.uid.clone(), leftover);
    }

    async fn let_go(&self, reason: &str, message: &str) -> Result<(), ApiError> {
        self.remember().await;
        let status = HookStatus { message: cut(message), holds_data: false, ..self.status.clone() };
        let annotations =
            json!({HOOK: null, DRAIN_HOOK: null, HOOK_STATUS: json!(status).to_string()});
        if self.hooks.write(self.machine, self.duty, annotations).await? {
            self.hooks.report(self.machine, reason, reason != "HookRemoved", message).await;
            if let Some(guesses) = &self.guesses {
                let message =
                    cut(&format!("this may be data, and goes with the machine: {guesses}"));
                self.hooks.report(self.machine, "PossibleData", true, &message).await;
            }
        }
        Ok(())
    }
}

fn fact(Reason { cause, .. }: &Reason) -> String {
    cause[..cause.floor_char_boundary(MAX_FACT_BYTES)].to_owned()
}

fn named(data: &Reasons) -> Option<String> {
    let lines =
        Vec::from_iter(data.iter().map(|(object, why)| format!("{object} ({})", fact(why))));
    (!lines.is_empty()).then(|| some_of(lines.iter().map(String::as_str)))
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()
}

/// Logs a Machine's release, and keeps the last list of what the release waited for.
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

//! Serves the hook of a Machine that waits for it: `release --permanent`, until a deadline.

use std::time::Duration;

use clap::ValueEnum;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use super::Hooks;
use crate::cluster::controller::leftovers::Leftover;
use crate::cluster::controller::workload;
use crate::cluster::{ApiError, capi, node, optional};
use crate::daemon::context::LogOnce;
use crate::daemon::warn_of;
use crate::doctor::Check;
use crate::model::marks::FORMAT;
use crate::objects::capi::{
    ACCEPT, HOOK, HOOK_STATUS, HookStatus, Key, Machine, is_another_machine,
};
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
    /// Data that nobody has accepted.
    Data(String),
    /// What remains, and whether all that can move has moved.
    Short { remaining: String, is_final: bool },
}

/// One Machine's wait.
#[derive(derive_more::Deref)]
struct Wait<'a> {
    #[deref]
    hooks: &'a Hooks,
    machine: &'a Machine,
    duty: &'a Duty,
    accept: &'a [String],
    status: HookStatus,
    /// Then what is attached under that name is not its own.
    has_lost_its_name: bool,
}

impl Hooks {
    pub(super) async fn release(
        &self,
        machine: &Machine,
        duty: &Duty,
        accept: &[String],
    ) -> Result<(), ApiError> {
        let current = self.api.machine(&machine.key).await?.and_then(|it| it.status);
        let status =
            current.filter(|it| it.since.parse::<Timestamp>().is_ok()).unwrap_or_else(|| {
                HookStatus {
                    version: FORMAT,
                    machine_uid: machine.uid.clone(),
                    since: format!("{:.0}", Timestamp::now()),
                    message: "its node is being released".into(),
                    holds_data: false,
                }
            });
        Wait { hooks: self, machine, duty, accept, status, has_lost_its_name: false }.serve().await
    }
}

impl Wait<'_> {
    async fn serve(mut self) -> Result<(), ApiError> {
        let mut problem_log = LogOnce::default();
        // Each round begins with a write, which also shows that the Machine still waits.
        while self.save().await? {
            let attempt = self.attempt().await.unwrap_or_else(|error| {
                let remaining = format!("what it has attached is not known: {error:#}");
                Attempt::Short { remaining, is_final: false }
            });
            match attempt {
                Attempt::Done(why) => return self.let_go("HookRemoved", why).await,
                Attempt::Data(data) => self.hold(&data).await?,
                // Data that was once seen does not go because its cluster is away.
                Attempt::Short { remaining, .. } if self.must_hold() => {
                    self.status.message = cut(&format!(
                        "the hook stays for data that was found on the node; {remaining}"
                    ));
                    problem_log.note(Err(format!(
                        "Machine {}: {}",
                        self.machine.key, self.status.message
                    )));
                    sleep(PAUSE).await;
                }
                Attempt::Short { remaining, is_final: true } => {
                    let message = format!("the hook goes, as nothing more can move; {remaining}");
                    return self.let_go("VolumesRemain", &message).await;
                }
                Attempt::Short { remaining, .. } if self.time_left().is_zero() => {
                    let message = format!("the hook goes at its deadline; {remaining}");
                    return self.let_go("HookTimedOut", &message).await;
                }
                Attempt::Short { remaining, .. } => {
                    self.status.message = cut(&remaining);
                    sleep(PAUSE.min(self.time_left())).await;
                }
            }
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        let since = self.status.since.parse().unwrap_or_default();
        let spent = Timestamp::now().duration_since(since).try_into().unwrap_or_default();
        self.config.hooks.timeout.saturating_sub(spent)
    }

    fn must_hold(&self) -> bool {
        let is_waived =
            self.config.hooks.accept_local_data || self.accept.iter().any(|it| it == "*");
        self.status.holds_data && !is_waived
    }

    /// Says whether the Machine still waits.
    async fn save(&self) -> Result<bool, ApiError> {
        self.write(self.machine, self.duty, json!({HOOK_STATUS: json!(self.status).to_string()}))
            .await
    }

    async fn hold(&mut self, data: &str) -> Result<(), ApiError> {
        let message = cut(&format!(
            "the hook stays for data that lives only on the node; move it, or name it in the annotation {ACCEPT} of the Machine or its Cluster: {data}"
        ));
        if std::mem::replace(&mut self.status.message, message) != self.status.message
            && self.save().await?
        {
            self.report(self.machine, "HookHeld", true, &self.status.message).await;
        }
        sleep(if self.time_left().is_zero() { PAUSE_FOR_DATA } else { PAUSE }).await;
        Ok(())
    }

    async fn attempt(&mut self) -> anyhow::Result<Attempt> {
        let machine = self.machine;
        if self.control_plane_is_deleting().await {
            return Ok(Attempt::Done("its control plane is being deleted"));
        } else if self.infrastructure_is_going().await {
            return Ok(Attempt::Done("its infrastructure machine is gone or being deleted"));
        }
        let client = &workload::connect(&self.client, &machine.cluster).await?;
        let name = machine.node.clone().unwrap_or_default();
        let node = optional(node::get(client, &name).await)?;
        let is_another =
            node.as_ref().is_some_and(|it| is_another_machine(it, machine.provider_id.as_deref()));
        self.has_lost_its_name |= is_another;
        if node.is_none() || is_another {
            return Ok(match self.must_hold() {
                true => Attempt::Data(
                    "what was found before its Node went, which only * accepts".into(),
                ),
                false if is_another => {
                    Attempt::Done("its Node's name has passed to another machine")
                }
                false => Attempt::Done("its Node is gone"),
            });
        }
        let order = &Order {
            node: name,
            mode: Mode::Permanent,
            dry_run: false,
            timeout: self.time_left().clamp(SHORTEST_ATTEMPT, LONGEST_ATTEMPT),
            accept_local_data: self.config.hooks.accept_local_data,
            // The machine goes whether or not its pods can land elsewhere.
            ignore: Check::value_variants().to_vec(),
            overrides: Default::default(),
        };
        let choices = &Choices { no_cordon: false, accept: self.accept.to_vec() };
        // First, so that a release that fails half way does not end in a timeout.
        self.look_for_data(client, order, choices).await?;
        let mut log = Log(&machine.key, Vec::new());
        let report = retire::release_with(client, order, choices, &mut log).await?;
        if report.outcome == Outcome::Safe {
            return Ok(Attempt::Done("its node is safe to delete"));
        } else if let Some(data) = self.look_for_data(client, order, choices).await? {
            return Ok(Attempt::Data(data));
        }
        let remaining = report.remaining.iter().map(|it| format!("{}: {}", it.object, it.reason));
        let remaining = some_of(Vec::from_iter(remaining).iter().map(String::as_str));
        let is_final = report.outcome == Outcome::NotSafe;
        Ok(Attempt::Short { remaining: format!("this remains: {remaining}"), is_final })
    }

    /// Names what nobody has accepted, and notes on the Machine whether there is any.
    async fn look_for_data(
        &mut self,
        client: &Client,
        order: &Order,
        choices: &Choices,
    ) -> Result<Option<String>, ApiError> {
        let data = retire::unaccepted_data(client, order, choices).await?;
        // The rest of each reason is the command line's remedy.
        let data = data.iter().map(|(object, why)| {
            format!("{object} ({})", why.split(';').next().unwrap_or_default())
        });
        let data = Vec::from_iter(data);
        let is_found = !data.is_empty();
        if std::mem::replace(&mut self.status.holds_data, is_found) != is_found {
            self.save().await?;
        }
        Ok(is_found.then(|| some_of(data.iter().map(String::as_str))))
    }

    /// Cluster API then drains nothing, and the workload cluster is about to go.
    async fn control_plane_is_deleting(&self) -> bool {
        let cluster = &self.machine.cluster;
        let to =
            self.clusters.objects.borrow().get(cluster).and_then(|it| it.control_plane.clone());
        let Some(to) = to else { return false };
        let found = capi::referred(&self.client, &cluster.namespace, &to).await;
        found.is_ok_and(|it| it.is_some_and(|it| it.metadata.deletion_timestamp.is_some()))
    }

    /// Then a hook has nothing left to protect.
    async fn infrastructure_is_going(&self) -> bool {
        let Some(to) = &self.machine.infrastructure else { return false };
        let found = capi::referred(&self.client, &self.machine.key.namespace, to).await;
        found.is_ok_and(|it| it.is_none_or(|it| it.metadata.deletion_timestamp.is_some()))
    }

    /// Before the hook goes, since the Machine may be gone seconds later. A failure traps no Machine.
    async fn remember(&self) {
        let Machine { key, uid, cluster, node, provider_id, infrastructure, .. } =
            self.machine.clone();
        let infrastructure =
            infrastructure.filter(|it| !it.leaves_host_running() && !self.has_lost_its_name);
        let Some((node, infrastructure)) = node.zip(infrastructure) else { return };
        let let_go_at = Timestamp::now().as_second();
        let leftover =
            Leftover { machine: key, uid, cluster, node, provider_id, infrastructure, let_go_at };
        warn_of(self.store.note(&leftover).await);
        self.leftovers.borrow_mut().insert(leftover.uid.clone(), leftover);
    }

    async fn let_go(&self, reason: &str, message: &str) -> Result<(), ApiError> {
        self.remember().await;
        let status = HookStatus { message: cut(message), holds_data: false, ..self.status.clone() };
        let annotations = json!({HOOK: null, HOOK_STATUS: json!(status).to_string()});
        if self.write(self.machine, self.duty, annotations).await? {
            self.report(self.machine, reason, reason != "HookRemoved", message).await;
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

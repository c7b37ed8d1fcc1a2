//! One round of a release: look at what is known, and ask for whatever is missing.
//!
//! No step relies on having run before. That is why a release can be killed and run again.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Completion, Key, Reply};
use super::context::{Context, PREPARATION_WAIT};
use super::holders::Holders;
use super::kubelet::KubeletUnit;
use super::pod::PodMachine;
use super::pods::{self, Pods};
use super::poll::Poll;
use super::ports::{Cluster, Event, Reporter};
use super::volumes::Volumes;
use crate::model::record::Step;
use crate::model::{Attachment, PodRules, PodUid, Role, Trigger};
use crate::plan::{KubeletRole, Stage, StagedPlan, StagedVolume};
use crate::safety::{KnownPod, KnownVolume, Ledger};

/// The most that a node with nothing to release waits for the API server.
const EMPTY_NODE_WAIT: Duration = Duration::from_secs(1);

/// What to release, and in how much time.
#[derive(Clone, Debug)]
pub struct Order {
    pub trigger: Trigger,
    pub by: Role,
    /// A shutdown returns within this time. Other triggers add their pods' longest grace.
    pub time: Duration,
    pub rules: PodRules,
    /// Pods that the brakes keep, each with the reason.
    pub holds: BTreeMap<PodUid, String>,
    pub dry_run: bool,
    /// RFC 3339, for the record.
    pub started_at: String,
}

pub struct Engine<'a> {
    pub order: Order,
    pub cx: Context<'a>,
    pub ledger: Ledger,
    pub plan: StagedPlan,
    pub pods: Pods,
    pub volumes: Volumes,
    pub kubelet: KubeletUnit,
    pub poll: Poll,
    holders: Holders,
}

impl<'a> Engine<'a> {
    pub fn new(order: Order, reporter: &'a dyn Reporter, now: Instant) -> Self {
        let cx = Context::new(order.trigger, order.time, reporter, now);
        let (plan, pods, volumes, kubelet, poll, holders) = Default::default();
        Self {
            order,
            ledger: Ledger::new(cx.policy),
            cx,
            plan,
            pods,
            volumes,
            kubelet,
            poll,
            holders,
        }
    }

    /// Takes in the cluster's view, and plans anew.
    pub fn observe(&mut self, cluster: &impl Cluster, now: Instant) {
        let Self { order, cx, ledger, plan, pods, volumes, holders, .. } = self;
        let snapshot = cluster.snapshot();
        pods.see_arrivals(ledger, &snapshot, cluster);
        ledger.see_cluster(snapshot);
        (cx.round, cx.now) = (ledger.round(), now);

        let observed = pods.observe(cx, ledger, holders);
        let held = order.holds.clone().into_iter().chain(pods.holds(cx, ledger)).collect();
        *plan = StagedPlan::new(&ledger.snapshot(), order.rules, cx.policy, held, &observed);
        for (known, pod) in pods::staged(ledger, plan) {
            cx.schedule.expect(pod.stage, known.pod.grace);
        }
        for volume in &plan.volumes {
            let Some(known) = ledger.volumes().get(&volume.plan.id) else { continue };
            let mut users = known.users.iter().filter_map(|uid| ledger.pods().get(uid));
            let attachment = if !volume.moves() || volume.plan.attachment.is_none() || order.dry_run
            {
                Attachment::Gone
            } else if users.all(KnownPod::is_ending) {
                cluster.attachment(&volume.plan.id)
            } else {
                // A watch costs two requests, which must not get ahead of the deletions.
                Attachment::Unknown
            };
            volumes.machine(&volume.plan.id).see(known, attachment);
        }
        self.poll.measure_progress(cx, ledger, plan);
    }

    /// The steps of a release, in their order. Each does what is due, and none waits.
    pub fn act(&mut self) {
        self.poll.read_host(&mut self.cx, &self.ledger, &self.plan);
        self.refresh();
        if self.order.dry_run {
            return;
        }
        if self.cx.tainted.is_none() {
            self.cx.ask(Action::Taint(self.order.trigger));
        }
        if self.cx.policy.reports_risks && !self.cx.tasks.has_ended(&Key::CheckData) {
            self.cx.ask(Action::CheckData);
        }
        self.advance_stage();

        let Self { cx, ledger, plan, pods, volumes, kubelet, holders, .. } = self;
        pods.delete(cx, ledger, plan, holders);
        let kubelet_is_in_the_way = pods.stop(cx, ledger, plan, holders);
        if kubelet_is_in_the_way {
            kubelet.stop(cx, ledger, plan, pods, volumes);
        }
        pods::report_stopped(cx, ledger, plan);
        volumes.free(cx, ledger, plan, pods, holders);
        pods::force_delete(cx, ledger, plan);
        volumes.request_detaches(cx, ledger, plan);
    }

    pub fn apply(&mut self, completion: Completion, now: Instant) {
        let Self { cx, ledger, pods, volumes, kubelet, holders, .. } = self;
        cx.see_completion(&completion, now);
        let Completion { key, asked_in, result } = completion;
        self.poll.see_end_of(&key, now);
        let reply = match (result, key) {
            (Ok(reply), _) => reply,
            (Err(why), Key::Scan) => {
                return volumes.see_scan(cx, ledger, holders, Err(why.failure()));
            }
            (Err(why), Key::TearDown(id)) => return volumes.see_teardown(&id, Some(why), now),
            // Any other is asked for again while it is needed.
            (Err(_), _) => return,
        };
        match reply {
            Reply::Done => {}
            Reply::Tainted => {
                cx.tainted = Some(cx.round + 1);
                cx.log.step(Step::Close, now);
                cx.log.report(Event::NodeClosed, "no new pod is scheduled here".to_owned());
            }
            Reply::Refreshed => ledger.see_refresh(asked_in),
            Reply::BudgetsBreached(lines) => cx.log.warn(Event::BudgetBreached, lines),
            Reply::DataAtRisk(lines) => cx.log.warn(Event::DataAtRisk, lines),
            Reply::Attacher { driver, why_missing } => volumes.see_attacher(driver, why_missing),
            Reply::RemovedFromVolumesInUse(released) => volumes.see_removal(&released, now),
            Reply::Host { snapshot, asked_for } => {
                cx.see_kubelet(snapshot.kubelet);
                kubelet.hosts_api = snapshot.kubelet_hosts_api;
                ledger.see_host(snapshot, &asked_for, asked_in);
            }
            Reply::Holders(all) => {
                for (id, found) in all {
                    ledger.see_holders(&id, found, now);
                    holders.see_search(cx, ledger, &id);
                }
            }
            Reply::Scanned(evidence) => volumes.see_scan(cx, ledger, holders, Ok(&evidence)),
            Reply::KubeletShutsDown(is_under_way) => kubelet.shuts_down = Some(is_under_way),
            Reply::KubeletStopped => ledger.see_kubelet_stopped(),
            Reply::PodStopped { uid, how, lacks } => {
                if let Some(known) = ledger.pods().get(&uid) {
                    pods.see_stop(cx, known, how, lacks);
                }
            }
            Reply::TornDown(id) => volumes.see_teardown(&id, None, now),
        }
    }

    pub fn is_finished(&self) -> bool {
        let Self { cx, ledger, plan, .. } = self;
        let (waited, has_looked) = (cx.now - cx.schedule.start, ledger.has_read_host());
        if self.order.dry_run {
            return (has_looked && ledger.cluster_read().is_some()) || waited >= EMPTY_NODE_WAIT;
        }
        let is_explained = !ledger.has_unexplained_pod() || cx.is_api_lost();
        let saw_late_pods = cx.tainted.is_some() && ledger.cluster_read() >= cx.tainted;
        if plan.is_empty() {
            let has_asked = saw_late_pods && !cx.tasks.is_running(&Key::CheckData);
            let has_waited = has_asked || waited >= EMPTY_NODE_WAIT;
            return if has_looked {
                is_explained && has_waited
            } else {
                waited >= cx.stall_timeout()
            };
        }
        self.leaves_it_to_next_pass()
            || (has_looked
                && is_explained
                && (saw_late_pods || waited >= PREPARATION_WAIT)
                && pods::are_finished(cx, ledger, plan)
                && plan.volumes.iter().all(|volume| self.volumes.is_finished(cx, volume)))
    }

    /// The next pass starts afresh, and meanwhile the pods that stay get their kubelet back.
    fn leaves_it_to_next_pass(&self) -> bool {
        let Self { cx, ledger, pods, .. } = self;
        let is_being_stopped = |(uid, known): (&PodUid, &KnownPod)| {
            known.may_write() && pods.get(uid).is_some_and(PodMachine::is_taken_over)
        };
        let needs_kubelet = ledger.has_stopped_kubelet()
            && cx.policy.kubelet != KubeletRole::Down
            && cx.now >= cx.progressed + cx.stall_timeout() * 2
            && self.count_blocked() > 0
            && !ledger.pods().iter().any(is_being_stopped);
        !cx.policy.is_final && !cx.tasks.is_changing_host() && (cx.is_api_lost() || needs_kubelet)
    }

    /// For a release that was cancelled then. A driver may take minutes, and needs no one to wait.
    pub fn has_wound_down(&self, since: Instant) -> bool {
        let has_waited = self.cx.now >= since + self.cx.stall_timeout();
        let is_let_be = |key: &Key| has_waited && matches!(key, Key::TearDown(_));
        self.cx.tasks.running().all(|key| !key.changes_host() || is_let_be(key))
    }

    pub fn count_blocked(&self) -> usize {
        let is_blocked = |StagedVolume { plan, .. }: &&StagedVolume| {
            self.volumes.get(&plan.id).is_some_and(|machine| machine.refusal.is_some())
                || self.ledger.volumes().get(&plan.id).and_then(KnownVolume::first_holder).is_some()
        };
        self.plan.volumes.iter().filter(is_blocked).count()
    }

    fn refresh(&mut self) {
        let Self { order, cx, ledger, .. } = self;
        let is_first = ledger.cluster_read().is_none()
            && (order.dry_run || cx.now >= cx.schedule.start + EMPTY_NODE_WAIT);
        let is_old = ledger.cluster_read() < cx.tainted || ledger.has_unexplained_pod();
        // One call that keeps failing must not pass for a server that is gone.
        if is_first || is_old || cx.has_awaited_api_for(cx.stall_timeout() / 2) {
            cx.ask(Action::Refresh);
        }
    }

    /// A later stage stops the kubelet or a storage pod, which an earlier one may still need.
    fn advance_stage(&mut self) {
        let Self { cx, ledger, plan, .. } = self;
        let is_unsure = ledger.cluster_read().is_none() || ledger.has_unexplained_pod();
        if !ledger.has_read_host() || (is_unsure && !cx.is_api_lost()) {
            return;
        }
        let is_awaited = |StagedVolume { plan, stage }: &&StagedVolume| {
            // Waiting for such a teardown would cost a later stage's pods their grace.
            let is_slow = cx.tasks.is_running(&Key::TearDown(plan.id.clone()))
                && cx.schedule.is_due(*stage, cx.now);
            !is_slow && !ledger.volumes().get(&plan.id).is_some_and(KnownVolume::is_free)
        };
        let pods = plan.pods.iter().filter(|(uid, _)| !ledger.is_stopped(uid)).map(|it| it.1.stage);
        let volumes = plan.volumes.iter().filter(is_awaited).map(|volume| volume.stage);
        let unfinished = pods.chain(volumes).filter(|stage| !cx.schedule.is_over(*stage, cx.now));
        cx.stage = cx.stage.max(unfinished.min().unwrap_or(Stage::LAST));
    }
}

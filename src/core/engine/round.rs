//! One round of a release: reconciles what is known with the plan, and requests what is missing.
//!
//! No step relies on having run before. That is why a release can be killed and run again.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Completion, Key, Reply};
use super::context::{Context, PREPARATION_WAIT};
use super::facts::Facts;
use super::fast_path;
use super::handover::Handovers;
use super::holders::Holders;
use super::kubelet::{
    KubeletUnit, may_give_up_held_volume, may_remount_in_vain, may_start_new_pod,
};
use super::outlook::{Outlook, awaits_replicas};
use super::pods::{self, Pods};
use super::poll::Poll;
use super::ports::{Cluster, Reporter};
use super::volume::VolumeMachine;
use super::volumes::Volumes;
use crate::model::longhorn::only_replica;
use crate::model::record::Step;
use crate::model::{Attachment, Event, Fate, PodRules, PodUid, Role, Snapshot, Trigger};
use crate::plan::{KubeletRole, Observed, Stage, StagedPlan, StagedVolume, Wave};
use crate::safety::{KnownPod, Ledger, Listing};

/// The most that a node with nothing to release waits for the API server.
const EMPTY_NODE_WAIT: Duration = Duration::from_secs(1);

/// What to release, and in how much time.
#[derive(Clone, Debug)]
pub struct Order {
    pub trigger: Trigger,
    /// For a shutdown or a notice. It is a power-off unless it is known to be something else.
    pub fate: Fate,
    pub by: Role,
    /// A shutdown or a notice returns within this time. Other triggers add their pods' longest grace.
    pub time: Duration,
    /// The most that a shutdown waits for a detach that it has asked for.
    pub detach_wait: Option<Duration>,
    pub rules: PodRules,
    /// Pods that the limits on fault releases keep on the node, each with the reason.
    pub holds: BTreeMap<PodUid, String>,
    /// Whether it may unmount ahead of a live kubelet.
    pub fast_path: bool,
    pub dry_run: bool,
    /// RFC 3339, for the record.
    pub started_at: String,
}

pub struct Engine<'a> {
    pub order: Order,
    pub cx: Context<'a>,
    pub facts: Facts,
    pub pods: Pods,
    pub volumes: Volumes,
    pub kubelet: KubeletUnit,
    pub poll: Poll,
    pub handovers: Handovers,
    pub outlook: Outlook,
    holders: Holders,
    /// The inputs of the current plan. Most rounds change none of them, and reuse the plan.
    planned_for: Option<(Snapshot, BTreeMap<PodUid, String>, Observed)>,
}

impl<'a> Engine<'a> {
    pub fn new(order: Order, reporter: &'a dyn Reporter, now: Instant) -> Self {
        let mut cx = Context::new(order.trigger, order.time, reporter, now);
        (cx.policy, cx.detach_wait) = (cx.policy.with_fate(order.fate), order.detach_wait);
        cx.policy.allows_fast_path &= order.fast_path;
        let facts = Facts { ledger: Ledger::new(cx.policy), plan: StagedPlan::default() };
        let (pods, volumes, kubelet, poll, handovers, outlook, holders) = Default::default();
        Self {
            order,
            cx,
            facts,
            pods,
            volumes,
            kubelet,
            poll,
            handovers,
            outlook,
            holders,
            planned_for: None,
        }
    }

    /// Reads the cached view of the cluster, and plans again if anything has changed.
    pub fn observe(&mut self, cluster: &impl Cluster, now: Instant) {
        let Self { order, cx, facts, pods, volumes, holders, outlook, .. } = self;
        let ledger = &mut facts.ledger;
        let snapshot = cluster.snapshot();
        pods.see_arrivals(ledger, &snapshot);
        ledger.see_cluster(snapshot, |pod| cluster.acknowledgement(pod));
        (cx.round, cx.now) = (ledger.round(), now);

        let observed = Observed {
            longhorn_drops_attachments: outlook.longhorn_drops_attachments == Some(true),
            ..pods.observe(cx, ledger, holders)
        };
        let observed = Observed { need_takeover: outlook.need_takeover(cx, ledger), ..observed };
        let mut held = order.holds.clone();
        held.extend(outlook.holds(cx, ledger).into_iter().chain(pods.holds(cx, ledger)));
        let input = (ledger.snapshot(), held, observed);
        if self.planned_for.as_ref() != Some(&input) {
            let (snapshot, held, observed) = self.planned_for.insert(input);
            facts.plan = StagedPlan::new(snapshot, order.rules, cx.policy, held.clone(), observed);
        }
        for (known, pod) in facts.staged_pods() {
            cx.schedule.expect(pod.stage, known.pod.grace);
        }
        for (id, known, volume) in facts.staged_volumes() {
            let machine = volumes.machine(id);
            let attachment = if !volume.moves() || !id.is_csi() || order.dry_run {
                Attachment::Gone
            } else if machine.detach().is_some_and(|detach| detach.requested.is_some()) {
                cluster.attachment(id)
            } else {
                // A watch costs two API calls, so it starts only once the detach is requested.
                Attachment::Unknown
            };
            machine.see(known, attachment);
        }
        self.poll.measure_progress(cx, facts);
    }

    /// The steps of a release, in their order. Each does what is due, and none waits.
    pub fn act(&mut self) {
        self.refresh();
        self.outlook.ask(&mut self.cx, &self.facts);
        if self.order.dry_run {
            return;
        }
        if self.cx.tainted.is_none() {
            self.cx.ask(Action::Taint(self.order.trigger));
        }
        if awaits_replicas(&self.cx) {
            self.cx.ask(Action::CheckReplicas);
        }
        self.advance_stage();

        let Self { cx, facts, pods, volumes, kubelet, holders, outlook, .. } = self;
        kubelet.see(cx, &facts.ledger);
        outlook.budgets.ask(cx, facts);
        pods.delete(cx, facts, holders, outlook);
        fast_path::check_mounts(cx, facts);
        let kubelet_is_in_the_way = pods.stop(cx, facts, holders, volumes, outlook);
        if kubelet_is_in_the_way
            || may_remount_in_vain(cx, facts)
            || may_start_new_pod(cx, facts, volumes)
            || may_give_up_held_volume(cx, facts, volumes)
        {
            kubelet.stop(cx, facts, pods, volumes);
        }
        cx.log.milestone(Step::Stop, facts.count_if_all(cx, |known| !known.may_write()), cx.now);
        volumes.free(cx, facts, holders, |uid| pods.is_taken_over(uid));
        pods::force_delete(cx, facts);
        volumes.request_detaches(cx, facts);
        self.handovers.follow(cx, facts, volumes, outlook.replicas.as_ref());
    }

    pub fn apply(&mut self, completion: Completion, now: Instant) {
        let Self { cx, facts: Facts { ledger, .. }, pods, volumes, kubelet, holders, .. } = self;
        cx.see_completion(&completion, now);
        let Completion { key, asked_in, result } = completion;
        self.poll.see_end_of(&key);
        let reply = match (result, key) {
            (Ok(reply), _) => reply,
            (Err(why), Key::Scan) => Reply::Scanned(Err(why.failure().clone())),
            (Err(why), Key::CheckMounts(uid)) => {
                Reply::PendingMount(uid, Some(why.failure().0.clone()))
            }
            (Err(why), Key::CheckPlacement) => Reply::Stranded(Err(why.failure().clone())),
            (Err(_), Key::CheckLonghorn) => Reply::DropsAttachments(true),
            (Err(why), Key::TearDown(id)) => Reply::TornDown(id, Some(why)),
            // Any other failed action is retried for as long as it is needed.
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
            Reply::Budgets(budgets, pods) => self.outlook.budgets.see(cx, &budgets, pods),
            Reply::Replicated(replicas) => {
                cx.log.warn(Event::DataAtRisk, replicas.last().map(only_replica).collect());
                self.outlook.replicas = Some(replicas);
            }
            Reply::Handovers(all) => self.handovers.see(cx, &all, asked_in),
            Reply::Stranded(pods) => self.outlook.stranded = Some(pods),
            Reply::DropsAttachments(drops) => self.outlook.longhorn_drops_attachments = Some(drops),
            Reply::Attacher(driver, missing) => {
                _ = volumes.missing_attachers.insert(driver, missing)
            }
            Reply::RemovedFromVolumesInUse(released) => volumes.see_removal(&released, now),
            Reply::PendingMount(uid, pending) => {
                self.outlook.pending_mounts.insert(uid.clone(), pending.clone());
                ledger.see_pending_mount(&uid, pending, asked_in);
            }
            Reply::Host { reading, asked_for } => {
                cx.see_kubelet(reading.kubelet);
                kubelet.hosts_api = reading.kubelet_hosts_api;
                ledger.see_host(reading, &asked_for, asked_in);
            }
            Reply::Holders(all) => {
                for (found, id) in all {
                    ledger.see_holders(&id, found, now);
                    holders.see_search(cx, ledger, &id);
                }
            }
            Reply::Scanned(evidence) => volumes.see_scan(cx, ledger, holders, &evidence),
            Reply::KubeletShutsDown(is_under_way) => kubelet.shuts_down = Some(is_under_way),
            Reply::KubeletStopped => ledger.see_kubelet_stopped(),
            Reply::PodStopped { uid, how, lacks } => {
                let Some(KnownPod { pod, .. }) = ledger.pod(&uid) else { return };
                pods.machine(&uid).see_stop(how, cx.tasks.began(&Key::Signal(uid.clone())), now);
                lacks.into_iter().for_each(|lack| cx.log.note(format!("pod {pod}: {lack}")));
            }
            Reply::TornDown(id, shortfall) => volumes.machine(&id).see_teardown(cx, shortfall),
        }
    }

    pub fn is_finished(&self) -> bool {
        let Self { cx, facts: facts @ Facts { ledger, plan }, .. } = self;
        let (waited, has_looked) = (cx.now - cx.schedule.start, ledger.host_read().is_some());
        if self.order.dry_run {
            let has_read = has_looked && ledger.cluster_read().is_some();
            let checks = [Key::CheckPlacement, Key::CheckLonghorn, Key::CheckReplicas];
            let is_asking = checks.iter().any(|check| cx.tasks.is_running(check));
            return (has_read || waited >= EMPTY_NODE_WAIT) && !is_asking;
        }
        let is_explained = !ledger.has_unexplained_pod() || cx.is_api_lost();
        let saw_late_pods = cx.is_closed(ledger);
        let is_handed_over = self.handovers.are_settled(cx);
        if plan.is_empty() {
            let has_asked = saw_late_pods && !cx.tasks.is_running(&Key::CheckReplicas);
            let is_empty = is_explained && (has_asked || waited >= EMPTY_NODE_WAIT);
            let is_done = if has_looked { is_empty } else { waited >= cx.stall_timeout() };
            return is_done && is_handed_over;
        }
        self.leaves_it_to_next_pass()
            || (has_looked
                && is_explained
                && (saw_late_pods || waited >= PREPARATION_WAIT)
                && is_handed_over
                && pods::are_finished(cx, facts)
                && plan.volumes.iter().all(|volume| self.volumes.is_finished(cx, volume)))
    }

    /// Whether a stuck release on a node that stays up should end early. The next pass starts
    /// afresh, and meanwhile the pods that stay get their kubelet back.
    fn leaves_it_to_next_pass(&self) -> bool {
        let Self { cx, facts: Facts { ledger, .. }, pods, .. } = self;
        let is_being_stopped =
            |(uid, known): (&PodUid, &KnownPod)| known.may_write() && pods.is_taken_over(uid);
        let awaits_budget = |uid| self.outlook.budgets.objection(cx, uid).is_some();
        let needs_kubelet = ledger.has_stopped_kubelet()
            && cx.policy.kubelet != KubeletRole::Down
            && cx.now >= cx.progressed + cx.stall_timeout() * 2
            && (self.count_blocked() > 0 || self.facts.plan.pods.keys().any(awaits_budget))
            && !ledger.pods().iter().any(is_being_stopped);
        let is_changing_host = cx.tasks.running().any(Key::changes_host);
        !cx.policy.is_final && !is_changing_host && (cx.is_api_lost() || needs_kubelet)
    }

    /// Whether a release cancelled at `since` may return. A teardown is awaited only briefly: the
    /// driver may take minutes, and finishes by itself. After the fast path, the kubelet gets the
    /// same time to catch up before the node takes new pods.
    pub fn has_wound_down(&self, since: Instant) -> bool {
        let has_waited = self.cx.now >= since + self.cx.stall_timeout();
        let is_let_be = |key: &Key| has_waited && matches!(key, Key::TearDown(_));
        let is_behind = |(id, known, _)| {
            self.volumes.get(id).is_some_and(VolumeMachine::went_ahead)
                && !self.facts.ledger.is_unstaged(known)
        };
        self.cx.tasks.running().all(|key| !key.changes_host() || is_let_be(key))
            && (has_waited || !self.facts.staged_volumes().any(is_behind))
    }

    pub fn count_blocked(&self) -> usize {
        let is_refused = |id| self.volumes.get(id).is_some_and(|machine| machine.refusal.is_some());
        let volumes = self.facts.staged_volumes();
        volumes.filter(|(id, known, _)| is_refused(id) || known.first_holder().is_some()).count()
    }

    fn refresh(&mut self) {
        let Self { order, cx, facts: Facts { ledger, .. }, .. } = self;
        let is_first = ledger.cluster_read().is_none()
            && (order.dry_run || cx.now >= cx.schedule.start + EMPTY_NODE_WAIT);
        let is_old = ledger.cluster_read() < cx.tainted || ledger.has_unexplained_pod();
        // Probe with a refresh, so that one failing call is not mistaken for a lost API server.
        if is_first || is_old || cx.has_awaited_api_for(cx.stall_timeout() / 2) {
            cx.ask(Action::Refresh);
        }
    }

    /// Stages run in order: a later one stops the kubelet or a storage pod that earlier ones need.
    fn advance_stage(&mut self) {
        let Self { cx, facts: Facts { ledger, plan }, .. } = self;
        let is_unsure = ledger.cluster_read().is_none() || ledger.has_unexplained_pod();
        if ledger.host_read().is_none() || (is_unsure && !cx.is_api_lost()) {
            return;
        }
        let is_awaited = |StagedVolume { plan, stage }: &&StagedVolume| {
            // Waiting for an overdue teardown would cost a later stage's pods their grace.
            let is_slow = cx.tasks.is_running(&Key::TearDown(plan.id.clone()))
                && cx.schedule.is_due(*stage, cx.now);
            !is_slow && !ledger.is_free(&plan.id)
        };
        let pods = plan.pods.iter().filter(|(uid, _)| !ledger.is_stopped(uid)).map(|it| it.1.stage);
        let volumes = plan.volumes.iter().filter(is_awaited).map(|volume| volume.stage);
        let unfinished = pods.chain(volumes).filter(|stage| !cx.schedule.is_over(*stage, cx.now));
        let mut next = unfinished.min().unwrap_or(Stage::LAST);
        // With no kubelet to run their hooks, the deleted pods gain nothing from going first.
        let stops_first =
            |wave| plan.pods.values().any(|it| it.stops_first && it.stage.wave == wave);
        next.stays |= cx.is_kubelet_out() && stops_first(next.wave);
        if next.wave < Wave::Critical || !self.awaits_ordinary_pods() {
            self.cx.stage = self.cx.stage.max(next);
        }
    }

    /// Whether critical pods must wait. The kubelet's graceful shutdown stops them after all other
    /// pods, including those with no volume.
    fn awaits_ordinary_pods(&mut self) -> bool {
        let Self { cx, facts, kubelet, .. } = self;
        let is_ordinary = |KnownPod { pod, listing, .. }: &KnownPod| {
            *listing == Listing::Listed && !pod.finished && !pod.is_critical && !pod.is_static
        };
        let awaits = cx.stage.wave < Wave::Critical
            && facts.staged_pods().any(|(known, it)| it.leaves && known.pod.is_critical)
            && facts.ledger.pods().values().any(is_ordinary)
            && !cx.schedule.is_due(cx.stage, cx.now)
            && kubelet.awaits_own_shutdown(cx);
        if awaits {
            cx.ask(Action::CheckKubeletsShutdown);
        }
        awaits
    }
}

//! One round of a release: look at what is known, and ask for whatever is missing.
//!
//! No step relies on having run before. That is why a release can be killed and run again.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::Order;
use super::account::Account;
use super::action::{Action, Key, Reply, Round, Task};
use super::ledger::{KnownPod, Ledger};
use super::pacer::Pacer;
use super::ports::{Cluster, Event, Failure, Kubelet, Reporter, Stop};
use super::schedule::{Schedule, Stage};
use super::teardown::Shortfall;
use super::work::{VolumeWork, Work};
use crate::model::record::Step;
use crate::model::{Attachment, Trigger};
use crate::plan::{Holds, Plan};

/// The most that a node with nothing to release waits for the API server.
const EMPTY_NODE_WAIT: Duration = Duration::from_secs(1);
/// The most that deletions wait for the taint and for the reading of the budgets.
const PREPARATION_WAIT: Duration = Duration::from_secs(3);
/// Not every host announces a cgroup that empties or a directory that goes, so the engine looks.
const BUSY_TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_millis(500);
/// While no step waits for a glance, it only has to show a stall.
const LAZY_GLANCE: Duration = Duration::from_secs(1);
const BUSY_FOR: Duration = Duration::from_secs(3);

pub struct Engine<'a> {
    pub order: Order,
    pub ledger: Ledger,
    pub pacer: Pacer,
    pub schedule: Schedule,
    pub account: Account<'a>,
    pub round: Round,
    pub now: Instant,
    /// This stage and all before it may act.
    pub stage: Stage,
    /// Why nothing will detach a driver's volumes.
    pub missing_attachers: BTreeMap<String, String>,
    /// The first rounds after the node was closed and after the kubelet's unit was stopped.
    closed: Option<Round>,
    pub kubelet_stopped: Option<Round>,
    /// Whether its own graceful shutdown is under way, as last heard.
    pub kubelet_shuts_down: Option<bool>,
    /// Since when the API server owes an answer.
    api_awaited: Option<Instant>,
    api_failure: Option<Failure>,
    /// How much is left to do, and when that last went down.
    remaining: usize,
    progressed: Instant,
    /// When the last glance began, and how long it took.
    last_glance: Option<(Instant, Duration)>,
    /// Something has changed since then.
    is_stirred: bool,
    /// When the glance that had to wait is due.
    next_glance: Option<Instant>,
}

impl<'a> Engine<'a> {
    pub fn new(order: Order, reporter: &'a dyn Reporter, now: Instant) -> Self {
        Self {
            schedule: Schedule::new(now, order.time, order.trigger == Trigger::Shutdown),
            order,
            ledger: Ledger::default(),
            pacer: Pacer::default(),
            account: Account::new(reporter, now),
            round: 0,
            now,
            stage: Stage::default(),
            missing_attachers: BTreeMap::new(),
            closed: None,
            kubelet_stopped: None,
            kubelet_shuts_down: None,
            api_awaited: None,
            api_failure: None,
            remaining: usize::MAX,
            progressed: now,
            last_glance: None,
            is_stirred: false,
            next_glance: None,
        }
    }

    /// Takes in the cluster's view, and plans.
    pub fn observe(&mut self, cluster: &impl Cluster, now: Instant) -> Work {
        (self.round, self.now) = (self.round + 1, now);
        self.ledger.see_cluster(cluster.snapshot(), |pod| cluster.sidecars(pod), self.round, now);
        self.ledger.see_holders(self.round);
        let work = Work::new(self.plan(), &self.ledger, self.is_shutdown());
        for (uid, pod) in &work.pods {
            if let Some(known) = self.ledger.pods.get(uid) {
                self.schedule.expect(pod.stage, known.pod.grace);
            }
        }
        for volume in &work.volumes {
            self.see_volume(volume, self.attachment(volume, cluster));
        }
        self.measure_progress(&work);
        work
    }

    /// A watch costs two requests, which must not get ahead of the deletions.
    fn attachment(&self, volume: &VolumeWork, cluster: &impl Cluster) -> Attachment {
        let mut users = volume.plan.users.iter().filter_map(|uid| self.ledger.pods.get(uid));
        if !volume.moves() || volume.plan.attachment.is_none() || self.order.dry_run {
            Attachment::Gone
        } else if users.all(KnownPod::is_ending) {
            cluster.attachment(&volume.plan.id)
        } else {
            Attachment::Unknown
        }
    }

    pub fn plan(&self) -> Plan {
        let mut holds = Holds { reasons: self.order.holds.clone(), spread: !self.is_shutdown() };
        if self.order.trigger == Trigger::Request {
            // Evictions honour budgets, and are the operator's to make.
            let not_evicted = |uid: &_| (Clone::clone(uid), "not evicted yet".to_owned());
            holds.reasons.extend(self.ledger.pods.keys().map(not_evicted));
        }
        self.ledger.plan(self.order.rules, holds)
    }

    pub fn act(&mut self, work: &Work) {
        self.keep_looking(work);
        if self.order.dry_run {
            return;
        }
        if self.closed.is_none() {
            self.ask(Action::Close(self.order.trigger));
        }
        if self.is_shutdown() && !self.pacer.has_ended(&Key::CheckData) {
            self.ask(Action::CheckData);
        }
        self.advance_stage(work);
        self.delete_pods(work);
        self.stop_pods(work);
        self.free_volumes(work);
        self.finish_pods(work);
        self.request_detaches(work);
    }

    pub fn is_finished(&self, work: &Work) -> bool {
        let waited = self.now - self.schedule.start;
        let looked = self.ledger.glanced.is_some();
        if self.order.dry_run {
            return (looked && self.ledger.refreshed.is_some()) || waited >= EMPTY_NODE_WAIT;
        }
        let is_explained = !self.ledger.has_unexplained_pod() || self.is_api_lost();
        let saw_late_pods = self.closed.is_some() && self.ledger.refreshed >= self.closed;
        if work.is_empty() {
            let asked = saw_late_pods && !self.pacer.is_running(&Key::CheckData);
            let has_waited = asked || waited >= EMPTY_NODE_WAIT;
            return if looked { is_explained && has_waited } else { waited >= self.patience() };
        }
        if !self.is_shutdown() && !self.pacer.is_changing_host() {
            // The next pass starts afresh, and the pods that stay need their kubelet back.
            let needs_kubelet = self.kubelet_stopped.is_some()
                && self.order.trigger != Trigger::KubeletDown
                && self.now >= self.progressed + self.patience() * 2
                && self.count_blocked(work) > 0
                && !self.ledger.pods.values().any(|k| k.takeover.is_some() && k.may_write());
            if self.is_api_lost() || needs_kubelet {
                return true;
            }
        }
        looked
            && is_explained
            && (saw_late_pods || waited >= PREPARATION_WAIT)
            && work.pods.iter().all(|(uid, pod)| self.is_pod_finished(uid, pod))
            && work.volumes.iter().all(|volume| self.is_volume_finished(volume))
    }

    /// For a release that was cancelled then. A driver may take minutes, and needs no one to wait.
    pub fn has_wound_down(&self, since: Instant) -> bool {
        let is_let_be =
            |key: &Key| matches!(key, Key::TearDown(_)) && self.now >= since + self.patience();
        self.pacer.running().all(|key| !key.changes_host() || is_let_be(key))
    }

    /// When to run a round although nothing has happened.
    pub fn wake_at(&self) -> Instant {
        let tick = (self.now + self.tick()).min(self.schedule.deadline());
        self.next_glance.filter(|due| *due > self.now).map_or(tick, |due| due.min(tick))
    }

    /// Something changed, so the host is worth a look at once.
    pub fn stir(&mut self) {
        self.is_stirred = true;
    }

    pub fn apply(&mut self, task: Task, result: Result<Reply, Failure>, now: Instant) {
        self.now = now;
        let (key, next_round) = (task.action.key(), self.round + 1);
        if let Err(failure) = &result {
            self.account.failed(&key, failure, self.pacer.failure(&key));
        }
        if key.needs_api() {
            self.api_failure = result.as_ref().err().cloned();
            self.api_awaited = self.api_awaited.filter(|_| result.is_err());
        }
        if key.changes_host() {
            self.stir();
        }
        if let (Key::Glance, Some((began, took))) = (&key, &mut self.last_glance) {
            *took = now - *began;
        }
        self.pacer.ended(key, result.as_ref().err(), now);

        match (task.action, result) {
            (Action::Close(_), Ok(_)) => {
                self.closed = Some(next_round);
                self.account.step(Step::Close, now);
                self.account.report(Event::NodeClosed, "no new pod is scheduled here".to_owned());
            }
            (Action::Refresh, Ok(_)) => self.ledger.refreshed = Some(task.round),
            (Action::CheckBudgets(_), Ok(Reply::Lines(lines))) => {
                lines.into_iter().for_each(|line| self.account.warn(Event::BudgetBreached, line));
            }
            (Action::CheckData, Ok(Reply::Lines(lines))) => {
                lines.into_iter().for_each(|line| self.account.warn(Event::DataAtRisk, line));
            }
            (Action::CheckAttacher(driver), Ok(Reply::Lines(mut why))) => {
                match why.pop() {
                    Some(why) => self.missing_attachers.insert(driver, why),
                    None => self.missing_attachers.remove(&driver),
                };
            }
            (Action::Offer(proofs), Ok(_)) => self.see_offer(&proofs),
            (Action::Glance(asked, _), Ok(Reply::Glance(glance))) => {
                self.ledger.see_host(glance, &asked, task.round, next_round, now);
                if self.kubelet_stopped.is_some_and(|since| since <= task.round)
                    && self.ledger.kubelet != Kubelet::Absent
                {
                    self.kubelet_stopped = None;
                }
            }
            (Action::FindOutsiders(subjects), Ok(Reply::Outsiders(found))) => {
                self.see_outsiders(&subjects, found);
            }
            (Action::CheckKubeletsShutdown, Ok(Reply::Answer(is_under_way))) => {
                self.kubelet_shuts_down = Some(is_under_way);
            }
            (Action::Inspect(subjects), Ok(Reply::Evidence(found))) => {
                self.see_evidence(&subjects, Ok(&found), task.round);
            }
            (Action::Inspect(subjects), Err(failure)) => {
                self.see_evidence(&subjects, Err(&failure), task.round);
            }
            (Action::StopKubelet, Ok(_)) => self.kubelet_stopped = Some(next_round),
            (Action::StopPod(uid, how, _), Ok(Reply::Lines(lacks))) => {
                self.see_stop(&uid, how == Stop::Terminate, lacks);
            }
            (Action::TearDown(subject, how, _), result) => {
                let kind = if task.ran_out { Shortfall::Unfinished } else { Shortfall::Failed };
                self.see_teardown(&subject, how, result.err().map(kind));
            }
            _ => {}
        }
    }

    pub fn ask(&mut self, action: Action) -> bool {
        let needs_api = action.key().needs_api();
        let starts = self.pacer.ask(action, self.round, self.now, self.patience());
        if starts && needs_api {
            self.api_awaited.get_or_insert(self.now);
        }
        starts
    }

    /// A write that succeeded and is wanted again shows that the watch has fallen behind.
    pub fn ask_to_write(&mut self, action: Action, is_repeat: bool) {
        if self.ask(action) && is_repeat {
            self.ask(Action::Refresh);
        }
    }

    pub fn is_shutdown(&self) -> bool {
        self.order.trigger == Trigger::Shutdown
    }

    pub fn patience(&self) -> Duration {
        self.schedule.patience()
    }

    pub fn is_api_lost(&self) -> bool {
        self.api_awaited.is_some_and(|since| self.now >= since + self.patience())
    }

    pub fn api_trouble(&self) -> String {
        match &self.api_failure {
            Some(failure) => format!("the API server does not answer: {failure}"),
            None => "the API server does not answer".to_owned(),
        }
    }

    /// A pod deleted on an open node may come straight back, and a budget is read before it is spent.
    pub fn is_prepared(&self) -> bool {
        (self.closed.is_some() && !self.pacer.is_running(&Key::CheckBudgets))
            || self.now >= self.schedule.start + PREPARATION_WAIT.min(self.patience())
    }

    /// Its unit is stopped, and it was seen gone afterwards.
    pub fn is_kubelet_held(&self) -> bool {
        self.kubelet_stopped.is_some() && self.ledger.glanced >= self.kubelet_stopped
    }

    /// The kubelet is not going to do its part.
    pub fn is_kubelet_out(&self) -> bool {
        let silent_for_long = |since: Instant| {
            self.order.trigger == Trigger::KubeletDown || self.now >= since + self.patience()
        };
        self.ledger.kubelet == Kubelet::Absent
            || self.ledger.silent_since.is_some_and(silent_for_long)
    }

    /// Nothing on the whole node has moved for a while. A kubelet that works through a queue of
    /// volumes is slow, not stalled.
    pub fn is_stalled(&self) -> bool {
        self.now >= self.progressed + self.patience()
    }

    fn tick(&self) -> Duration {
        if self.now < self.progressed + BUSY_FOR { BUSY_TICK } else { IDLE_TICK }
    }

    /// Looking takes the processor from the kubelet, which on a small node is the slow part.
    fn glance_due_at(&self, work: &Work) -> Instant {
        let Some((began, took)) = self.last_glance else { return self.now };
        let is_awaited = |known: &KnownPod| match known.processes {
            None => true,
            Some(_) if known.settled.is_some() => !known.is_empty_since(0),
            Some(_) => {
                let is_out =
                    self.ledger.kubelet == Kubelet::Absent || self.kubelet_stopped.is_some();
                known.is_gone() || (is_out && (known.deleted.is_some() || self.stage.stays))
            }
        };
        let awaits_unmount = |volume: &VolumeWork| {
            self.holds_up_later_stages(volume)
                && volume.plan.users.iter().all(|uid| self.may_touch(uid))
        };
        let is_urgent =
            work.pods.keys().filter_map(|uid| self.ledger.pods.get(uid)).any(is_awaited)
                || work.volumes.iter().any(awaits_unmount);
        let gap = match (is_urgent, self.is_stirred) {
            (true, true) => Duration::ZERO,
            (true, false) => self.tick(),
            (false, _) => LAZY_GLANCE,
        };
        began + gap.max((took * 3).min(LAZY_GLANCE))
    }

    fn keep_looking(&mut self, work: &Work) {
        self.next_glance = (!self.pacer.is_running(&Key::Glance)).then(|| self.glance_due_at(work));
        if self.next_glance.is_some_and(|due| due <= self.now) {
            let pods = work.pods.keys().cloned().collect();
            let volumes = self.ledger.volumes.values().map(|known| known.volume.clone()).collect();
            if self.ask(Action::Glance(pods, volumes)) {
                (self.last_glance, self.is_stirred) = (Some((self.now, Duration::ZERO)), false);
            }
        }
        let is_first = self.ledger.refreshed.is_none()
            && (self.order.dry_run || self.now >= self.schedule.start + EMPTY_NODE_WAIT);
        let is_old = self.ledger.refreshed < self.closed || self.ledger.has_unexplained_pod();
        // One call that keeps failing must not pass for a server that is gone.
        let is_doubted =
            self.api_awaited.is_some_and(|since| self.now >= since + self.patience() / 2);
        if is_first || is_old || is_doubted {
            self.ask(Action::Refresh);
        }
    }

    fn advance_stage(&mut self, work: &Work) {
        let is_unsure = self.ledger.refreshed.is_none() || self.ledger.has_unexplained_pod();
        if self.ledger.glanced.is_none() || (is_unsure && !self.is_api_lost()) {
            return;
        }
        let pods = work.pods.iter().filter(|(uid, _)| !self.is_stopped(uid)).map(|(_, p)| p.stage);
        let volumes = work
            .volumes
            .iter()
            .filter(|v| self.holds_up_later_stages(v) && !self.is_slow_teardown(v))
            .map(|v| v.stage);
        let unfinished =
            pods.chain(volumes).filter(|stage| !self.schedule.is_over(*stage, self.now));
        self.stage = self.stage.max(unfinished.min().unwrap_or(Stage::LAST));
    }

    fn measure_progress(&mut self, work: &Work) {
        let pods = work.pods.keys().filter_map(|uid| self.ledger.pods.get(uid)).map(|known| {
            let left = [
                known.deleted.is_none(),
                known.may_write(),
                !known.is_empty_since(0),
                known.settled.is_none(),
                !known.is_gone(),
            ];
            left.into_iter().filter(|undone| *undone).count()
        });
        let volumes =
            work.volumes.iter().filter_map(|v| self.ledger.volumes.get(&v.plan.id)).map(|known| {
                let footprint = &known.footprint;
                footprint.mounts + footprint.pods.len() + usize::from(footprint.staged)
            });
        let remaining = pods.chain(volumes).sum();
        if remaining < self.remaining {
            self.progressed = self.now;
        }
        self.remaining = remaining;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{PodRules, Role};
    use crate::release::ports::Glance;

    struct Deaf;

    impl Reporter for Deaf {
        fn report(&self, _: Event, _: String) {}
        fn blocked(&self, _: usize) {}
    }

    #[test]
    fn a_glance_that_had_to_wait_does_not_wait_for_the_tick_as_well() {
        let order = Order {
            trigger: Trigger::Shutdown,
            by: Role::Agent,
            time: Duration::from_secs(60),
            rules: PodRules::default(),
            holds: BTreeMap::new(),
            dry_run: false,
            started_at: String::new(),
        };
        let (start, work) = (Instant::now(), Work::default());
        let mut engine = Engine::new(order, &Deaf, start);
        engine.keep_looking(&work);
        let glance = engine.pacer.take_due().remove(0);
        engine.apply(glance, Ok(Reply::Glance(Glance::default())), start);

        engine.now = start + LAZY_GLANCE - BUSY_TICK / 2;
        engine.keep_looking(&work);
        assert_eq!(engine.wake_at(), start + LAZY_GLANCE);

        // A cancelled release asks for no glance, and must not spin on the one that is due.
        engine.now = start + LAZY_GLANCE;
        assert_eq!(engine.wake_at(), engine.now + BUSY_TICK);
    }
}

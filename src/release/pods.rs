//! A pod's way through a release: deleted, stopped by the kubelet or else by unmoor, finished.
//!
//! No pod is stopped behind the back of a kubelet that could start it again.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key};
use super::engine::Engine;
use super::fence;
use super::ledger::{KnownPod, Presence};
use super::ports::{Event, Kubelet, Stop, StopOrder};
use super::schedule::Stage;
use super::work::{PodWork, Work};
use crate::model::record::Step;
use crate::model::{PodUid, Trigger};

/// How long after a pod's grace the kubelet or the runtime may take to kill it.
pub const KILL_SLACK: Duration = Duration::from_secs(3);
/// How long the runtime may take to remove a sandbox whose containers have exited.
const SANDBOX_WAIT: Duration = Duration::from_secs(2);
/// A runtime that hangs may never have sent the stop signal, so a pod gets it this long before the end.
const LAST_CALL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Takeover {
    began: Instant,
    /// When the stop signal was delivered for certain. The grace counts from then.
    signalled: Option<Instant>,
    writers_gone: Option<Instant>,
}

impl Engine<'_> {
    /// Step 2.
    pub(super) fn delete_pods(&mut self, work: &Work) {
        let wanted: Vec<(&PodUid, &PodWork)> = work
            .pods
            .iter()
            .filter(|(uid, pod)| pod.leaves && self.is_deletable(uid))
            .filter(|(_, pod)| pod.stage.wave <= self.stage.wave)
            .collect();
        let undeleted = |uid: &PodUid| self.ledger.pods.get(uid).filter(|k| k.deleted.is_none());
        let volumes = wanted.iter().filter(|(uid, _)| undeleted(uid).is_some());
        let volumes: Vec<_> = volumes.flat_map(|(_, pod)| pod.moving.iter().cloned()).collect();
        let leaving = work.pods.iter().filter(|(_, pod)| pod.leaves);
        let pods: Vec<_> =
            leaving.filter_map(|(uid, _)| Some(undeleted(uid)?.pod.clone())).collect();

        if self.is_shutdown() && !pods.is_empty() && !self.pacer.has_ended(&Key::CheckBudgets) {
            self.ask(Action::CheckBudgets(pods));
        }
        self.look_for_outsiders(work, &volumes);
        for (uid, pod) in wanted {
            self.delete_pod(uid, pod);
        }

        let is_deleted = |known: &KnownPod| known.deleted.is_some() || known.pod.finished;
        if let Some(count) = self.count_if_all(work, is_deleted) {
            let message = format!("{count} pod(s) deleted");
            self.account.milestone(Step::Delete, Event::PodsDeleted, count, message, self.now);
        }
    }

    fn is_deletable(&self, uid: &PodUid) -> bool {
        self.ledger.pods.get(uid).is_some_and(|k| k.presence == Presence::Listed && !k.pod.finished)
    }

    fn delete_pod(&mut self, uid: &PodUid, work: &PodWork) {
        let Some(known) = self.ledger.pods.get(uid) else { return };
        let own = known.pod.deleting.unwrap_or(known.pod.grace);
        let since = known.deleted.map_or(self.now, |(_, at)| at);
        let grace = self.schedule.grace(work.stage, own, since);
        let seconds = u32::try_from(grace.as_secs()).ok().and_then(NonZeroU32::new);
        let is_wanted = match known.pod.deleting {
            None => self.is_prepared() && work.moving.iter().all(|id| self.has_no_outsider(id)),
            // Someone else's deletion is shortened where it would outlast the node.
            Some(granted) => known.may_write() && granted > grace + KILL_SLACK,
        };
        if is_wanted {
            let pod = Box::new(known.pod.clone());
            let seconds = seconds.unwrap_or(NonZeroU32::MIN);
            self.write(Action::Delete(pod, seconds, self.order.trigger));
        }
    }

    fn write(&mut self, action: Action) {
        let is_repeat = self.pacer.has_succeeded(&action.key());
        self.ask_to_write(action, is_repeat);
    }

    /// Steps 3 and 7.
    pub(super) fn stop_pods(&mut self, work: &Work) {
        // With no word from the cluster, any volume may have a pod that the view lacks.
        let is_blind = self.is_shutdown() && self.ledger.refreshed.is_none() && self.is_api_lost();
        let mut kubelet_is_in_the_way = is_blind && !work.volumes.is_empty();
        let stopped = self.count_if_all(work, |known| !known.may_write());
        // It has run every hook, and for the rest it would need its disk.
        let kubelet_is_done = self.order.trigger == Trigger::ReadOnly && stopped.is_some();
        for (uid, pod) in &work.pods {
            self.give_up_on_deleting(uid, pod, work);
            let Some(known) = self.ledger.pods.get(uid) else { continue };
            if pod.stage > self.stage || !self.needs_takeover(known, pod, kubelet_is_done) {
                continue;
            }
            if self.may_touch(uid) {
                self.climb(uid, pod);
            } else {
                // A deleted pod is settled by the next glance that finds no kubelet.
                kubelet_is_in_the_way |= pod.stage.stays || self.ledger.kubelet != Kubelet::Absent;
            }
        }
        if kubelet_is_in_the_way {
            self.stop_kubelet(work);
        }

        if let Some(count) = stopped {
            let message = format!("{count} pod(s) stopped");
            self.account.milestone(Step::Stop, Event::PodsStopped, count, message, self.now);
        }
    }

    /// In a shutdown, a pod that cannot be deleted is still stopped and unmounted.
    fn give_up_on_deleting(&mut self, uid: &PodUid, pod: &PodWork, work: &Work) {
        let Some(known) = self.ledger.pods.get(uid) else { return };
        let to_leave = Stage { stays: false, ..pod.stage };
        let is_hopeless = self.is_api_lost() || self.schedule.is_over(to_leave, self.now);
        let is_undeleted = self.is_shutdown() && pod.leaves && !known.is_ending();
        let is_held_up = is_undeleted && self.cannot_await_holders(known, pod, work);
        if let Some(known) = self.ledger.pods.get_mut(uid) {
            known.was_held_up |= is_held_up;
            known.stays = known.was_held_up
                || (is_undeleted && is_hopeless)
                || (known.stays && known.takeover.is_some());
        }
    }

    fn needs_takeover(&self, known: &KnownPod, work: &PodWork, kubelet_is_done: bool) -> bool {
        if known.processes.is_none() {
            return false;
        }
        if (work.stage.stays && !known.is_kubelets_to_stop) || known.takeover.is_some() {
            return true;
        }
        let is_overdue = match known.due {
            Some(due) if known.may_write() => self.now >= due + KILL_SLACK,
            _ => self.is_stalled() || (kubelet_is_done && known.settled.is_none()),
        };
        known.is_ending() && (is_overdue || self.is_kubelet_out())
    }

    /// Nothing will start it again if unmoor stops it.
    pub(super) fn may_touch(&self, uid: &PodUid) -> bool {
        self.ledger.pods.get(uid).is_some_and(|known| known.settled.is_some())
            || (self.is_shutdown() && self.is_kubelet_held())
    }

    pub(super) fn is_stopped(&self, uid: &PodUid) -> bool {
        self.may_touch(uid)
            && self.ledger.pods.get(uid).is_some_and(|known| known.is_empty_since(0))
    }

    /// The runtime first, then signals, then the cgroup.
    fn climb(&mut self, uid: &PodUid, work: &PodWork) {
        let now = self.now;
        let Some(known) = self.ledger.pods.get_mut(uid) else { return };
        if known.is_empty_since(0) {
            return;
        }
        if known.takeover.is_none() {
            self.account.report(Event::TookOver, format!("stopping pod {}", known.pod));
        }
        let (own_grace, may_write) = (known.pod.grace, known.may_write());
        let order =
            StopOrder { sidecars: known.sidecars.clone(), runs_hooks: !known.is_kubelets_to_stop };
        let fresh = Takeover { began: now, signalled: None, writers_gone: None };
        let takeover = known.takeover.get_or_insert(fresh);
        takeover.writers_gone = (!may_write).then(|| takeover.writers_gone.unwrap_or(now));
        let Takeover { began, signalled, writers_gone } = *takeover;
        let grace_from = |since: Instant| self.schedule.grace(work.stage, own_grace, since);
        let grace = grace_from(began);

        let runtime_has_ended = self.pacer.has_ended(&Key::StopThroughRuntime(uid.clone()));
        let only_sandbox_is_left =
            writers_gone.is_some_and(|since| runtime_has_ended || now >= since + SANDBOX_WAIT);
        let overtime =
            if order.sidecars.is_empty() { Duration::ZERO } else { StopOrder::LEAST_GRACE };
        let grace_ends = signalled.map(|at| at + grace_from(at));
        let is_grace_over = grace_ends.is_some_and(|end| now >= end + overtime);
        let is_last_call = now + (grace / 4).min(LAST_CALL) >= began + grace;
        if !runtime_has_ended {
            self.ask(Action::StopPod(uid.clone(), Stop::Runtime(grace), order.clone()));
        }
        let is_too_late = self.schedule.is_over(work.stage, now) && now >= began + grace;
        if only_sandbox_is_left || is_grace_over || is_too_late {
            self.ask(Action::StopPod(uid.clone(), Stop::Kill, order));
        } else if signalled.is_none() && (runtime_has_ended || is_last_call) {
            let runtime_failed =
                self.pacer.failure(&Key::StopThroughRuntime(uid.clone())).is_some();
            let order = StopOrder { runs_hooks: order.runs_hooks && runtime_failed, ..order };
            self.ask(Action::StopPod(uid.clone(), Stop::Terminate, order));
        } else if let Some(end) = grace_ends.filter(|_| runtime_has_ended)
            && !order.sidecars.is_empty()
            && !self.pacer.has_succeeded(&Key::SignalSidecars(uid.clone()))
        {
            self.ask(Action::SignalSidecars(
                uid.clone(),
                end.saturating_duration_since(now),
                order,
            ));
        }
    }

    /// `lacks` is what the pod's containers had to go without.
    pub(super) fn see_stop(&mut self, uid: &PodUid, signalled: bool, lacks: Vec<String>) {
        let Some(known) = self.ledger.pods.get_mut(uid) else { return };
        if let Some(takeover) = known.takeover.as_mut().filter(|_| signalled) {
            takeover.signalled = Some(self.now);
        }
        lacks.into_iter().for_each(|lack| self.account.note(format!("pod {}: {lack}", known.pod)));
    }

    /// The first half of step 5.
    pub(super) fn finish_pods(&mut self, work: &Work) {
        if self.ledger.refreshed.is_none() {
            return;
        }
        for (uid, pod) in work.pods.iter().filter(|(_, pod)| pod.leaves) {
            let Some(known) = self.ledger.pods.get(uid) else { continue };
            let stopped = known.settled.is_some_and(|round| known.is_empty_since(round));
            let proofs = pod.moving.iter().map(|id| self.proof(id));
            if known.presence == Presence::Listed
                && let Some(proof) = fence::prove_pod(&known.pod, stopped, proofs)
            {
                self.write(Action::Finish(Box::new(proof)));
            }
        }
    }

    pub(super) fn is_pod_finished(&self, uid: &PodUid, work: &PodWork) -> bool {
        let is_gone = self.ledger.pods.get(uid).is_some_and(KnownPod::is_gone);
        self.is_stopped(uid) && (is_gone || !work.leaves || self.is_api_lost())
    }

    /// How many pods have had their turn, if all of those pass the test.
    fn count_if_all(&self, work: &Work, test: impl Fn(&KnownPod) -> bool) -> Option<usize> {
        let due =
            work.pods.iter().filter(|(_, pod)| pod.leaves && pod.stage.wave <= self.stage.wave);
        let due: Vec<&KnownPod> = due.filter_map(|(uid, _)| self.ledger.pods.get(uid)).collect();
        due.iter().all(|known| test(known)).then_some(due.len())
    }
}

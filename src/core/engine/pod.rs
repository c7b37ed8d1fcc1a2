//! One pod's state machine: deleted, and stopped by the kubelet or else by unmoor.

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key};
use super::context::Context;
use super::facts::Facts;
use super::ports::{Stop, StopOrder};
use super::schedule::LONGEST_TIME;
use crate::model::Event;
use crate::plan::Stage;
use crate::safety::{KnownPod, Stoppable};

/// How long after a pod's grace the kubelet or the runtime may take to kill it.
const KILL_SLACK: Duration = Duration::from_secs(3);
/// How long the runtime may take to remove a sandbox whose containers have exited.
const SANDBOX_WAIT: Duration = Duration::from_secs(2);
/// A hung runtime may not have sent the stop signal, so unmoor sends it up to this long before the
/// grace ends.
const LAST_CALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct PodMachine {
    state: PodState,
    fate: Fate,
    /// The pod is part of the release because it holds a volume that it does not name.
    pub holds_volume: bool,
}

#[derive(Clone, Copy, Default)]
enum PodState {
    #[default]
    Running,
    /// Deleted, and left for the kubelet to stop.
    Terminating(Deletion),
    /// unmoor is stopping the pod. There is no deletion if the pod is kept, or stops first.
    TakenOver(Takeover, Option<Deletion>),
}

#[derive(Clone, Copy)]
struct Deletion {
    seen: Instant,
    /// When the kubelet should have killed the pod.
    due: Instant,
}

#[derive(Clone, Copy)]
struct Takeover {
    began: Instant,
    /// When the stop signal was delivered for certain. The grace counts from then.
    signalled: Option<Instant>,
    writers_gone: Option<Instant>,
    /// How many containers of the pod had been seen when it began.
    containers: usize,
}

/// Whether a pod that was to be deleted is only to be stopped.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Fate {
    #[default]
    AsPlanned,
    /// The API server is lost, or the time for deletions is over. Reversible until a takeover.
    Undeletable,
    /// The pod cannot wait for another that holds its volume, so it stops in the later stage.
    HeldUp,
}

impl PodMachine {
    pub fn see(&mut self, known: &KnownPod, now: Instant) {
        let deletion = match (known.deleted, known.pod.deleting, self.deletion()) {
            (None, ..) => None,
            (Some(_), None, before) => before,
            (Some(_), Some(grace), before) => {
                let due = now + grace.min(LONGEST_TIME);
                let first = before.unwrap_or(Deletion { seen: now, due });
                Some(Deletion { due: due.min(first.due), ..first })
            }
        };
        self.state = match self.state {
            PodState::TakenOver(takeover, _) => PodState::TakenOver(takeover, deletion),
            _ => deletion.map_or(PodState::Running, PodState::Terminating),
        };
        // A pod that has let go of the volume leaves the release, unless its stop has begun.
        self.holds_volume &= known.is_ending() || self.is_taken_over();
    }

    const fn deletion(&self) -> Option<Deletion> {
        match self.state {
            PodState::Running => None,
            PodState::Terminating(deletion) => Some(deletion),
            PodState::TakenOver(_, deletion) => deletion,
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.deletion().map(|deletion| deletion.due)
    }

    pub fn is_in_grace(&self, known: &KnownPod, now: Instant) -> bool {
        known.may_write() && self.due().is_some_and(|due| now < due + KILL_SLACK)
    }

    pub const fn is_taken_over(&self) -> bool {
        matches!(self.state, PodState::TakenOver(..))
    }

    /// Ends a takeover. A kubelet that is back may restart the containers, which then need a new
    /// stop signal and a full grace period.
    pub fn hand_back(&mut self) {
        self.state = self.deletion().map_or(PodState::Running, PodState::Terminating);
    }

    pub fn is_undeletable(&self) -> bool {
        self.fate != Fate::AsPlanned
    }

    pub fn reconsider(&mut self, is_held_up: bool, is_too_late: bool) {
        self.fate = match self.fate {
            _ if is_held_up => Fate::HeldUp,
            Fate::HeldUp => Fate::HeldUp,
            Fate::Undeletable if self.is_taken_over() => Fate::Undeletable,
            _ if is_too_late => Fate::Undeletable,
            _ => Fate::AsPlanned,
        };
    }

    pub fn delete(&self, cx: &mut Context, facts: &Facts, known: &KnownPod, stage: Stage) {
        let own = known.pod.deleting.unwrap_or(known.pod.grace);
        let grace = cx.schedule.grace(stage, own, self.deletion().map_or(cx.now, |it| it.seen));
        let is_wanted = match known.pod.deleting {
            None => cx.is_prepared(),
            // Shorten a deletion that is under way if its grace would outlast the node.
            Some(granted) => known.may_write() && granted > grace + KILL_SLACK,
        };
        if is_wanted
            && let Some(pod) = facts.ledger.deletable(&known.pod.uid, &facts.plan.plan, cx.now)
        {
            let seconds = u32::try_from(grace.as_secs()).ok().and_then(NonZeroU32::new);
            let is_repeat = cx.tasks.has_succeeded(&Key::Delete(known.pod.uid.clone()));
            let delete = Action::Delete(pod, seconds.unwrap_or(NonZeroU32::MIN), cx.trigger);
            cx.ask_to_write(delete, is_repeat);
        }
    }

    pub fn needs_takeover(&self, cx: &Context, known: &KnownPod, stage: Stage) -> bool {
        let is_overdue = match self.state {
            _ if known.processes.is_none() => return false,
            _ if stage.stays && !known.kubelet_runs_prestop => return true,
            PodState::TakenOver(..) => return true,
            PodState::Terminating(_) if known.may_write() => !self.is_in_grace(known, cx.now),
            _ => cx.is_stalled(),
        };
        known.is_ending() && (is_overdue || cx.is_kubelet_out())
    }

    /// Stops the pod, escalating from the runtime to signals to killing the cgroup.
    pub fn take_over(&mut self, cx: &mut Context, known: &KnownPod, pod: Stoppable, stage: Stage) {
        let (now, uid, containers) = (cx.now, &known.pod.uid, known.containers.len());
        let mut takeover = match self.state {
            _ if known.is_empty() => return,
            PodState::TakenOver(takeover, _) if takeover.containers == containers => takeover,
            // A kubelet that came and went between two readings may have restarted a container,
            // which needs a stop signal and a grace period of its own.
            _ => {
                cx.log.report(Event::TookOver, format!("stopping pod {}", known.pod));
                Takeover { began: now, signalled: None, writers_gone: None, containers }
            }
        };
        takeover.writers_gone = (!known.may_write()).then(|| takeover.writers_gone.unwrap_or(now));
        self.state = PodState::TakenOver(takeover, self.deletion());

        let Takeover { began, signalled, writers_gone, .. } = takeover;
        // A kubelet that answers but cannot reach the API server has not seen the deletion.
        let runs_hooks = !known.kubelet_runs_prestop || known.termination.is_unacknowledged();
        let order = StopOrder { sidecars: known.pod.sidecars.clone(), runs_hooks };
        let grace_from = |since: Instant| cx.schedule.grace(stage, known.pod.grace, since);
        let (grace, grace_ends) = (grace_from(began), signalled.map(|at| at + grace_from(at)));
        let runtime = Key::StopThroughRuntime(uid.clone());
        let runtime_has_ended =
            cx.tasks.began(&runtime) >= Some(began) && !cx.tasks.is_running(&runtime);
        let only_sandbox_is_left =
            writers_gone.is_some_and(|since| runtime_has_ended || now >= since + SANDBOX_WAIT);
        let overtime =
            if order.sidecars.is_empty() { Duration::ZERO } else { StopOrder::LEAST_GRACE };
        let is_grace_over = grace_ends.is_some_and(|end| now >= end + overtime);
        let is_last_call = now + (grace / 4).min(LAST_CALL) >= began + grace;
        let is_too_late = cx.schedule.is_over(stage, now) && now >= began + grace;

        if !runtime_has_ended {
            cx.ask(Action::StopPod(pod.clone(), Stop::Runtime(grace), order.clone()));
        }
        if only_sandbox_is_left || is_grace_over || is_too_late {
            cx.ask(Action::StopPod(pod, Stop::Kill, order));
        } else if signalled.is_none() && (runtime_has_ended || is_last_call) {
            let runs_hooks = order.runs_hooks && cx.tasks.failure(&runtime).is_some();
            cx.ask(Action::StopPod(pod, Stop::Terminate, StopOrder { runs_hooks, ..order }));
        } else if let Some(end) = grace_ends.filter(|_| runtime_has_ended)
            && !order.sidecars.is_empty()
            && !cx.tasks.has_succeeded(&Key::SignalSidecars(uid.clone()))
        {
            cx.ask(Action::SignalSidecars(pod, end.saturating_duration_since(now), order));
        }
    }

    /// `sent` is when the last signal was requested. One from before this takeover does not count.
    pub fn see_stop(&mut self, how: Stop, sent: Option<Instant>, now: Instant) {
        if let (PodState::TakenOver(takeover, _), Stop::Terminate) = (&mut self.state, how)
            && sent >= Some(takeover.began)
        {
            takeover.signalled = Some(now);
        }
    }
}

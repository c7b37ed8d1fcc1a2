//! When the kubelet's unit may be stopped: never while it runs preStop hooks or its graceful
//! shutdown, nor if it could not start again and a pod needs it.

use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key};
use super::context::{Context, KubeletHealth, PREPARATION_WAIT};
use super::facts::Facts;
use super::pods::Pods;
use super::volume::{Refusal, VolumePhase};
use super::volumes::Volumes;
use crate::model::Event;
use crate::plan::{KubeletRole, StagedPlan};
use crate::safety::{KnownPod, Ledger};

/// After this many failed queries, assume that logind delays no shutdown for the kubelet either.
const MOST_UNANSWERED: u32 = 3;
const TIME_TO_START: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct KubeletUnit {
    /// Stopping the kubelet would stop the API server too.
    pub hosts_api: bool,
    /// Whether the kubelet's graceful shutdown is under way, as of the last check.
    pub shuts_down: Option<bool>,
    /// Since when the kubelet has been running again, although this release had stopped it.
    returned: Option<Instant>,
}

impl KubeletUnit {
    pub fn see(&mut self, cx: &Context, ledger: &Ledger) {
        let is_back = cx.tasks.has_succeeded(&Key::StopKubelet) && !ledger.has_stopped_kubelet();
        self.returned = is_back.then(|| self.returned.unwrap_or(cx.now));
    }

    /// Whether someone has just restarted the kubelet, probably to fix the fault. Once it answers,
    /// the release is cancelled.
    fn may_end_the_fault(&self, cx: &Context) -> bool {
        cx.policy.kubelet == KubeletRole::Down
            && self.returned.is_some_and(|at| cx.now < at + TIME_TO_START)
    }

    pub fn stop(&self, cx: &mut Context, facts: &Facts, pods: &Pods, volumes: &Volumes) {
        let in_grace = |known: &KnownPod| {
            pods.get(&known.pod.uid).is_some_and(|machine| machine.is_in_grace(known, cx.now))
        };
        let runs_hooks = cx.kubelet == KubeletHealth::Answering
            && !cx.stage.stays
            && facts.staged_pods().any(|(known, _)| in_grace(known));
        let serves_api = self.hosts_api
            && cx.kubelet != KubeletHealth::Absent
            && needs_api(cx, &facts.plan, volumes);
        if facts.ledger.has_stopped_kubelet()
            || runs_hooks
            || serves_api
            || facts.plan.spares_kubelet
            || self.may_end_the_fault(cx)
        {
            return;
        }
        if self.awaits_own_shutdown(cx) {
            cx.ask(Action::CheckKubeletsShutdown);
        } else if cx.ask(Action::StopKubelet) {
            let message = "stopping the kubelet, so that it starts no container again";
            cx.log.report_once(Event::TookOver, message.to_owned());
        }
    }

    /// Whether to wait for the kubelet's graceful shutdown, which runs all pods' hooks in order.
    pub fn awaits_own_shutdown(&self, cx: &Context) -> bool {
        let most = if cx.is_kubelet_out() { 1 } else { MOST_UNANSWERED };
        let may_yet_answer = cx.tasks.failures(&Key::CheckKubeletsShutdown) < most;
        cx.policy.kubelet == KubeletRole::ShuttingDown
            && !has_hung(cx)
            && self.shuts_down.unwrap_or(may_yet_answer)
    }
}

/// Whether a kubelet that started during the release blocks a volume that no container uses any
/// more. On a node that stays up, that kubelet first gets time to unstage the volume.
pub fn may_remount_in_vain(cx: &Context, facts: &Facts) -> bool {
    let has_exited =
        |uid| facts.ledger.pod(uid).is_some_and(|it| it.is_ending() && !it.may_write());
    (cx.policy.is_final || cx.is_stalled())
        && facts.staged_volumes().any(|(_, known, volume)| {
            known.may_be_remounted && volume.stage <= cx.stage && known.users.iter().all(has_exited)
        })
}

/// Whether a volume waits only because the kubelet could start a new pod on it. The taint gets time
/// to land. On a node that stays up, the kubelet gets time to give the volume up by itself.
pub fn may_start_new_pod(cx: &Context, facts: &Facts, volumes: &Volumes) -> bool {
    let has_waited = if cx.policy.is_final {
        cx.now >= cx.schedule.start + PREPARATION_WAIT.min(cx.stall_timeout())
    } else {
        cx.tainted.is_some() && cx.now >= cx.progressed + cx.stall_timeout() * 2
    };
    has_waited
        && facts.staged_volumes().any(|(id, known, volume)| {
            let waits = volumes.get(id).is_some_and(|machine| match machine.state {
                VolumePhase::TeardownDue(..) => true,
                VolumePhase::Free(_) => volume.moves() && facts.ledger.is_in_volumes_in_use(id),
                _ => false,
            });
            waits && cx.may_get_new_pod(&facts.ledger, known)
        })
}

/// Whether the kubelet could let a held volume detach: it checks only that its own mount is gone.
/// This matters for a holder found after the unmount, when the pods are already deleted.
pub fn may_give_up_held_volume(cx: &Context, facts: &Facts, volumes: &Volumes) -> bool {
    cx.policy.is_final
        && facts.staged_volumes().any(|(id, known, volume)| {
            let refusal = volumes.get(id).and_then(|machine| machine.refusal.as_ref());
            volume.moves()
                && facts.ledger.is_in_volumes_in_use(id)
                && known.footprint.mounts == 0
                && refusal.is_some_and(Refusal::stands)
        })
}

/// The limit is long: a kubelet that stops all pods of a busy node may not answer for a while.
fn has_hung(cx: &Context) -> bool {
    match cx.kubelet {
        KubeletHealth::Answering => false,
        KubeletHealth::Absent => true,
        KubeletHealth::Silent { since } => {
            cx.now >= since + cx.schedule.longest_silence()
                || (cx.is_kubelet_out() && cx.schedule.is_due(cx.stage, cx.now))
        }
    }
}

/// Whether the node stays up, or the release still has work for the API server and time for it.
fn needs_api(cx: &Context, plan: &StagedPlan, volumes: &Volumes) -> bool {
    let awaits_detach = (plan.volumes.iter()).any(|volume| {
        volume.stage < cx.stage && volume.moves() && !volumes.is_finished(cx, volume)
    });
    let is_in_vain = cx.schedule.is_over(cx.stage, cx.now) || cx.is_api_lost();
    !cx.policy.is_final || (!is_in_vain && (!cx.stage.stays || awaits_detach))
}

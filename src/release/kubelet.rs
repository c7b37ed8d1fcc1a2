//! When the kubelet's unit may be stopped: never while it is running hooks or its own shutdown.

use super::action::{Action, Key};
use super::engine::Engine;
use super::ledger::KnownPod;
use super::pods::KILL_SLACK;
use super::ports::{Event, Kubelet};
use super::work::Work;
use crate::model::Trigger;

/// A logind that fails the first few questions holds no shutdown back for the kubelet either.
const MOST_UNANSWERED: u32 = 3;

impl Engine<'_> {
    pub(super) fn stop_kubelet(&mut self, work: &Work) {
        if !self.may_stop_kubelet(work) {
            return;
        }
        if self.awaits_kubelets_shutdown() {
            self.ask(Action::CheckKubeletsShutdown);
        } else if self.ask(Action::StopKubelet) {
            let message = "stopping the kubelet, so that it starts no container again";
            self.account.report_once(Event::TookOver, message.to_owned());
        }
    }

    /// Its graceful shutdown gives every pod on the node its hook and its turn.
    pub(super) fn awaits_kubelets_shutdown(&self) -> bool {
        let most = if self.is_kubelet_out() { 1 } else { MOST_UNANSWERED };
        let may_yet_answer = self.pacer.failures(&Key::CheckKubeletsShutdown) < most;
        self.is_shutdown()
            && !self.has_kubelet_hung()
            && self.kubelet_shuts_down.unwrap_or(may_yet_answer)
    }

    /// One that stops every pod of a busy node at once may answer nothing for a good while.
    fn has_kubelet_hung(&self) -> bool {
        let is_too_long = |since| self.now >= since + self.schedule.longest_silence();
        self.ledger.kubelet == Kubelet::Absent
            || self.ledger.silent_since.is_some_and(is_too_long)
            || (self.is_kubelet_out() && self.schedule.is_due(self.stage, self.now))
    }

    fn may_stop_kubelet(&self, work: &Work) -> bool {
        let in_grace = |known: &KnownPod| {
            known.may_write() && known.due.is_some_and(|due| self.now < due + KILL_SLACK)
        };
        let runs_hooks = self.ledger.kubelet == Kubelet::Answering
            && work.pods.keys().filter_map(|uid| self.ledger.pods.get(uid)).any(in_grace);
        if self.kubelet_stopped.is_some() || (runs_hooks && !self.stage.stays) {
            return false;
        }
        if !self.ledger.kubelet_hosts_api {
            return true;
        }
        let awaits_api = work.volumes.iter().any(|volume| {
            volume.stage < self.stage && volume.moves() && !self.is_volume_finished(volume)
        });
        let is_out_of_time = self.schedule.is_over(self.stage, self.now);
        self.order.trigger == Trigger::Shutdown
            && (is_out_of_time || self.is_api_lost() || (self.stage.stays && !awaits_api))
    }
}

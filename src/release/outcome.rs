//! Writes the record: for each volume that fell short, at which step, and held by what.

use super::account::milliseconds;
use super::action::Key;
use super::engine::Engine;
use super::ledger::KnownVolume;
use super::work::{VolumeWork, Work};
use crate::model::record::{Outcome, Step, VolumeRecord, VolumeState};
use crate::model::{Attachment, PodUid, Record, marks};
use crate::plan::VolumePlan;

impl Engine<'_> {
    pub(super) fn count_blocked(&self, work: &Work) -> usize {
        let known = work.volumes.iter().filter_map(|v| self.ledger.volumes.get(&v.plan.id));
        known
            .filter(|k| k.progress.refusal.is_some() || k.progress.outsiders.first().is_some())
            .count()
    }

    pub(super) fn into_record(mut self, work: &Work, cancelled: bool) -> Record {
        let mut volumes: Vec<VolumeRecord> = work.volumes.iter().map(|v| self.judge(v)).collect();
        volumes.extend(work.untouched.iter().map(kept));
        let mut fell_short = volumes.iter().any(|volume| volume.step.is_some());
        for (uid, _) in work.pods.iter().filter(|(_, pod)| pod.leaves && pod.moving.is_empty()) {
            let Some(known) = self.ledger.pods.get(uid).filter(|k| !k.is_gone()) else { continue };
            if !self.order.dry_run {
                self.account.note(format!("pod {} is not gone", known.pod));
                fell_short = true;
            }
        }
        let known = work.volumes.iter().filter_map(|v| self.ledger.volumes.get(&v.plan.id));
        let failed: Vec<String> = known.filter_map(|known| self.failed_teardown(known)).collect();
        failed.into_iter().for_each(|note| self.account.note(note));
        if let Some(failure) = self.pacer.failure(&Key::Glance) {
            fell_short |= self.ledger.glanced.is_none();
            self.account.note(format!("the host could not be read: {failure}"));
        }
        if let Some(failure) = self.pacer.failure(&Key::Close) {
            self.account.note(format!("the node could not be closed: {failure}"));
        }
        let outcome = match (self.order.dry_run, cancelled, fell_short) {
            (true, ..) => Outcome::DryRun,
            (_, true, _) => Outcome::Cancelled,
            (.., true) => Outcome::Incomplete,
            _ => Outcome::Released,
        };
        Record {
            version: marks::FORMAT,
            trigger: self.order.trigger,
            by: self.order.by,
            outcome,
            started_at: self.order.started_at,
            duration_ms: milliseconds(self.now - self.schedule.start),
            deadline_ms: milliseconds(self.schedule.deadline() - self.schedule.start),
            steps: self.account.steps,
            volumes,
            omitted_volumes: 0,
            notes: self.account.notes,
        }
    }

    fn judge(&self, work: &VolumeWork) -> VolumeRecord {
        let Some(known) = self.ledger.volumes.get(&work.plan.id) else { return kept(&work.plan) };
        let (state, shortfall) = match (work.moves(), known.progress.is_free()) {
            (true, _) if self.order.dry_run => (VolumeState::WouldRelease, None),
            (false, _) if self.order.dry_run => return kept(&work.plan),
            (false, true) => (VolumeState::Kept, None),
            (_, false) => (VolumeState::Blocked, Some(self.why_not_free(work, known))),
            _ if known.progress.detach.is_done() => (VolumeState::Detached, None),
            _ => (VolumeState::Unmounted, Some(self.why_not_detached(work, known))),
        };
        let unfinished = self.unfinished_teardown(known).filter(|_| known.progress.is_free());
        let (step, reason) = unfinished.map(|why| (Step::Unmount, why)).or(shortfall).unzip();
        if state == VolumeState::Kept && step.is_none() {
            return kept(&work.plan);
        }
        VolumeRecord { state, step, reason, ..kept(&work.plan) }
    }

    fn why_not_free(&self, work: &VolumeWork, known: &KnownVolume) -> (Step, String) {
        let of_a_pod = known.progress.outsiders.first().filter(|(_, pod)| pod.is_some());
        if let Some(refusal) = &known.progress.refusal {
            return of_a_pod.map_or(refusal.clone(), |holder| (Step::Prove, self.held_by(holder)));
        }
        let running = work.plan.users.iter().find(|uid| !self.is_stopped(uid));
        let Some((uid, pod)) = running.and_then(|uid| Some((uid, self.ledger.pods.get(uid)?)))
        else {
            let keys = [Key::TearDown(work.plan.id.clone()), Key::Glance, Key::Refresh];
            let reason = match of_a_pod {
                Some(holder) => self.held_by(holder),
                None if self.pacer.is_running(&keys[0]) => {
                    "its teardown did not finish in time".to_owned()
                }
                None => self.explain("not unmounted in time".to_owned(), &keys),
            };
            return (Step::Unmount, reason);
        };
        let name = &pod.pod;
        let is_undeleted = work.moves() && !pod.is_ending();
        if is_undeleted && !pod.stays {
            let keys = [Key::FindOutsiders, Key::Delete(uid.clone())];
            let reason = match known.progress.outsiders.first() {
                Some(holder) => self.held_by(holder),
                None => self.explain(format!("pod {name} was not deleted"), &keys),
            };
            (Step::Delete, reason)
        } else if self.kubelet_shuts_down == Some(true) && self.awaits_kubelets_shutdown() {
            (Step::Stop, format!("the kubelet's own shutdown has not stopped pod {name} yet"))
        } else if self.may_touch(uid)
            || (pod.may_write() && !self.pacer.has_ended(&Key::StopKubelet))
        {
            let keys = [Key::Signal(uid.clone()), Key::Glance];
            (Step::Stop, self.explain(format!("pod {name} still has processes"), &keys))
        } else {
            let reason = format!("the kubelet could still start pod {name}");
            (Step::Stop, self.explain(reason, &[Key::StopKubelet]))
        }
    }

    fn why_not_detached(&self, work: &VolumeWork, known: &KnownVolume) -> (Step, String) {
        let detach = &known.progress.detach;
        let in_vain = self.why_not_to_wait(known);
        if !detach.is_requested() {
            let of_pod = |uid: &PodUid| [Key::Delete(uid.clone()), Key::Finish(uid.clone())];
            let keys: Vec<Key> =
                work.plan.users.iter().flat_map(of_pod).chain([Key::Offer]).collect();
            let waiting = || self.explain("a pod that uses it is not gone yet".to_owned(), &keys);
            return (Step::RequestDetach, in_vain.unwrap_or_else(waiting));
        }
        let reason = match &detach.attachment {
            Attachment::Detaching { error: Some(error) } => format!("the detach fails: {error}"),
            _ => in_vain.unwrap_or_else(|| "the detach did not finish in time".to_owned()),
        };
        (Step::Detach, reason)
    }

    /// Adds the first of these actions' failures.
    fn explain(&self, what: String, keys: &[Key]) -> String {
        match keys.iter().find_map(|key| self.pacer.failure(key)) {
            Some(failure) => format!("{what}: {failure}"),
            None => what,
        }
    }
}

fn kept(plan: &VolumePlan) -> VolumeRecord {
    VolumeRecord {
        name: plan.name().to_owned(),
        driver: plan.id.driver.clone(),
        attachment: plan.attachment.clone(),
        state: VolumeState::Kept,
        step: None,
        reason: Some(plan.reason.clone()),
    }
}

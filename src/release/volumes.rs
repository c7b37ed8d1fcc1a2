//! A volume's way to its proof: unmounted by the kubelet or else by unmoor, inspected.
//!
//! Each volume has its own state, so one that is stuck holds up no other.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::action::{Action, Round};
use super::detach::Detach;
use super::engine::Engine;
use super::ledger::{KnownPod, KnownVolume};
use super::outsiders::Outsiders;
use super::pacer::backoff;
use super::ports::{Event, Failure, Subject, Teardown};
use super::teardown::Teardowns;
use super::work::{VolumeWork, Work};
use super::{Blocked, Evidence, Released, fence};
use crate::model::record::Step;
use crate::model::{Attachment, PodUid, VolumeId};

/// udev and its kind open a device for a moment after each unmount.
const QUIET_REFUSALS: u32 = 2;

#[derive(Default)]
pub struct Progress {
    users: BTreeSet<PodUid>,
    pub outsiders: Outsiders,
    /// An inspection has met a holder since the last search for outsiders.
    pub was_held: bool,
    pub state: State,
    pub teardowns: Teardowns,
    refusals: u32,
    /// Why the last inspection gave no proof.
    pub refusal: Option<(Step, String)>,
    pub detach: Detach,
}

#[derive(Default)]
pub enum State {
    /// Its pods still run, or it is the kubelet's turn.
    #[default]
    Waiting,
    TearDown(Teardown, Instant),
    Inspect,
    /// A teardown or an inspection has been under way since then.
    Busy(Instant),
    /// Found free before this round. There is a proof only if all its pods are settled.
    Free(Round, Option<Released>),
}

impl Progress {
    pub const fn is_free(&self) -> bool {
        matches!(self.state, State::Free(..))
    }
}

impl KnownVolume {
    pub fn subject(&self) -> Subject {
        Subject { volume: self.volume.clone(), pods: self.progress.users.clone() }
    }
}

impl Engine<'_> {
    pub(super) fn proof(&self, id: &VolumeId) -> Option<&Released> {
        match &self.ledger.volumes.get(id)?.progress.state {
            State::Free(_, proof) => proof.as_ref(),
            _ => None,
        }
    }

    /// Withdraws a proof as soon as anything speaks against it.
    pub(super) fn see_volume(&mut self, work: &VolumeWork, attachment: Attachment) {
        let Some(known) = self.ledger.volumes.get(&work.plan.id) else { return };
        let users = || work.plan.users.iter().filter_map(|uid| self.ledger.pods.get(uid));
        let is_doubtful = match &known.progress.state {
            State::Free(since, proof) => {
                let runs =
                    |k: &KnownPod| k.processes.is_some_and(|(at, p)| at >= *since && p.all > 0);
                let is_mounted = self.ledger.glanced >= Some(*since) && known.footprint.mounts > 0;
                let all_settled = users().all(|known| known.settled.is_some());
                is_mounted
                    || users().any(runs)
                    || all_settled != proof.is_some()
                    || !work.plan.users.iter().all(|uid| self.may_touch(uid))
                    || known.progress.users != work.plan.users
            }
            _ => false,
        };
        let Some(known) = self.ledger.volumes.get_mut(&work.plan.id) else { return };
        if is_doubtful {
            known.progress.state = State::Waiting;
            known.progress.detach = Detach::default();
        }
        known.progress.users.clone_from(&work.plan.users);
        known.progress.detach.attachment = attachment;
    }

    /// Steps 3, 4 and 7.
    pub(super) fn free_volumes(&mut self, work: &Work) {
        let mut to_inspect = Vec::new();
        let stage = self.stage;
        for volume in work.volumes.iter().filter(|volume| volume.stage <= stage) {
            let id = &volume.plan.id;
            // Until the cluster has answered, a pod that uses it may be missing from the view.
            let knows_users = self.ledger.refreshed.is_some() || self.is_kubelet_held();
            let is_idle = volume.plan.users.iter().all(|uid| self.is_stopped(uid));
            if !knows_users || !is_idle || self.ledger.glanced.is_none() {
                continue;
            }
            let awaits_holders = self.awaits_holding_pods(volume);
            if let Some(next) = self.after_waiting(id) {
                self.set_state(id, next);
            }
            let Some(known) = self.ledger.volumes.get(id) else { continue };
            match known.progress.state {
                State::Inspect => to_inspect.push(known.subject()),
                State::TearDown(how, at) if self.now >= at && !awaits_holders => {
                    let message = format!("unmounting {}", known.volume);
                    if self.ask(Action::TearDown(known.subject(), how, self.teardown_limit(how))) {
                        self.account.report_once(Event::TookOver, message);
                        self.set_state(id, State::Busy(self.now));
                    }
                }
                _ => {}
            }
        }
        if !to_inspect.is_empty() && self.ask(Action::Inspect(to_inspect.clone())) {
            for subject in &to_inspect {
                self.set_state(&subject.volume.id, State::Busy(self.now));
            }
        }
    }

    fn after_waiting(&self, id: &VolumeId) -> Option<State> {
        let known = self.ledger.volumes.get(id)?;
        if !matches!(known.progress.state, State::Waiting) {
            return None;
        }
        let users = || known.progress.users.iter().filter_map(|uid| self.ledger.pods.get(uid));
        let was_taken_over = users().any(|pod| pod.takeover.is_some());
        let was_torn_down = known.progress.teardowns.last.is_some() && known.footprint.mounts == 0;
        if self.is_unstaged(known) || was_torn_down {
            Some(State::Inspect)
        } else if was_taken_over || self.is_kubelet_out() || self.is_stalled() {
            Some(State::TearDown(Teardown::Driver, self.now))
        } else {
            None
        }
    }

    /// The driver has work after the unmount, such as closing a mapping. The kubelet removes its
    /// directories only when that is done.
    pub(super) fn is_unstaged(&self, known: &KnownVolume) -> bool {
        let is_leftover = |uid: &PodUid| self.ledger.pods.get(uid).is_none_or(KnownPod::is_gone);
        let footprint = &known.footprint;
        footprint.mounts == 0 && !footprint.staged && footprint.pods.iter().all(is_leftover)
    }

    fn set_state(&mut self, id: &VolumeId, state: State) {
        if let Some(known) = self.ledger.volumes.get_mut(id) {
            known.progress.state = state;
        }
    }

    /// `began` is the round in which the scan was asked for.
    pub(super) fn see_evidence(
        &mut self,
        subjects: &[Subject],
        found: Result<&BTreeMap<VolumeId, Evidence>, &Failure>,
        began: Round,
    ) {
        for subject in subjects {
            let id = &subject.volume.id;
            if self.ledger.volumes.get(id).is_none_or(|k| k.progress.users != subject.pods) {
                self.set_state(id, State::Waiting);
                continue;
            }
            let Some(evidence) = found.ok().and_then(|found| found.get(id)) else {
                let why = found.err().map_or("no reading".to_owned(), Failure::to_string);
                self.refuse(id, Blocked::Busy(format!("it could not be inspected: {why}")));
                continue;
            };
            let was_settled = |uid: &&PodUid| {
                self.ledger.pods.get(uid).and_then(|k| k.settled).is_some_and(|at| at <= began)
            };
            let unsettled: Vec<PodUid> =
                subject.pods.iter().filter(|uid| !was_settled(uid)).cloned().collect();
            match fence::prove_free(id, evidence, &unsettled) {
                Ok(proof) => self.accept(id, evidence, Some(proof)),
                Err(Blocked::Unsettled(_)) => self.accept(id, evidence, None),
                Err(blocked) => self.refuse(id, blocked),
            }
        }
    }

    fn accept(&mut self, id: &VolumeId, evidence: &Evidence, proof: Option<Released>) {
        let Some(known) = self.ledger.volumes.get_mut(id) else { return };
        if let State::Busy(inspection_began) = known.progress.state {
            self.account.step(Step::Unmount, inspection_began);
        }
        if proof.is_some() {
            self.account.step(Step::Prove, self.now);
        }
        let message = format!("{} is unmounted and free", known.volume);
        self.account.report_once(Event::VolumeUnmounted, message);
        for mapping in &evidence.left_behind {
            self.account.note(format!("{}: flushed, but left in place: {mapping}", known.volume));
        }
        let progress = &mut known.progress;
        progress.state = State::Free(self.round + 1, proof);
        (progress.refusal, progress.refusals) = (None, 0);
        progress.outsiders.forget();
    }

    fn refuse(&mut self, id: &VolumeId, blocked: Blocked) {
        let is_held = matches!(blocked, Blocked::Held(_));
        if is_held {
            self.end_outsiders(id);
        }
        let is_unstaged = self.ledger.volumes.get(id).is_some_and(|known| self.is_unstaged(known));
        let Some(known) = self.ledger.volumes.get_mut(id) else { return };
        let progress = &mut known.progress;
        progress.refusals += 1;
        progress.was_held = is_held;
        if progress.refusals > QUIET_REFUSALS {
            self.account.report_once(Event::VolumeBlocked, format!("{}: {blocked}", known.volume));
        }
        let step = if matches!(blocked, Blocked::Mounted(_)) { Step::Unmount } else { Step::Prove };
        progress.refusal = Some((step, blocked.to_string()));
        let how = match progress.teardowns.last {
            Some(Teardown::Unmount) if !is_unstaged => Teardown::Driver,
            _ => Teardown::Unmount,
        };
        progress.state = State::TearDown(how, self.now + backoff(progress.refusals));
    }
}

//! Steps 5 and 6: offer each proven volume, and wait for as long as something may still detach it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Released;
use super::action::Action;
use super::engine::Engine;
use super::ledger::KnownVolume;
use super::ports::Event;
use super::work::{VolumeWork, Work};
use crate::model::Attachment;
use crate::model::record::Step;

/// A live kubelet puts a name back while it still counts the volume.
const OFFER_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// A detach that is quick needs no one to ask after the attacher.
const ASK_AFTER_ATTACHER: Duration = Duration::from_secs(2);
/// On top of the usual patience: the attach/detach controller answers within a second.
const CONTROLLER_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Detach {
    pub attachment: Attachment,
    offered: Option<Instant>,
    /// Since when nothing on unmoor's side holds the volume back.
    requested: Option<Instant>,
}

impl Detach {
    pub const fn is_requested(&self) -> bool {
        self.requested.is_some()
    }

    pub fn is_done(&self) -> bool {
        self.is_requested() && self.attachment == Attachment::Gone
    }

    const fn has_begun(&self) -> bool {
        matches!(self.attachment, Attachment::Detaching { .. } | Attachment::Gone)
    }
}

impl Engine<'_> {
    pub(super) fn request_detaches(&mut self, work: &Work) {
        let (mut offers, mut is_repeat) = (Vec::new(), false);
        let mut slow_drivers = BTreeSet::new();
        for volume in work.volumes.iter().filter(|volume| volume.moves()) {
            let id = &volume.plan.id;
            let proof = self.proof(id).filter(|_| self.ledger.refreshed.is_some()).cloned();
            let (Some(proof), Some(known)) = (proof, self.ledger.volumes.get(id)) else { continue };
            let detach = &known.progress.detach;
            let is_listed = self.ledger.in_use.contains(id);
            let is_due = |at: Instant| !detach.has_begun() && self.now >= at + OFFER_AGAIN_AFTER;
            if is_listed && detach.offered.is_none_or(is_due) {
                offers.push(proof);
                is_repeat |= detach.offered.is_some();
            }
            if !detach.is_done()
                && detach.requested.is_some_and(|at| self.now >= at + ASK_AFTER_ATTACHER)
            {
                slow_drivers.insert(id.driver.clone());
            }
            let has_let_go = |uid| {
                let leaves = work.pods.get(uid).is_some_and(|pod| pod.leaves);
                !leaves || self.ledger.pods.get(uid).is_some_and(|pod| pod.is_gone())
            };
            if (!is_listed || detach.offered.is_some()) && volume.plan.users.iter().all(has_let_go)
            {
                self.note_request(volume);
            }
        }
        if !offers.is_empty() {
            self.ask_to_write(Action::Offer(offers), is_repeat);
        }
        for driver in slow_drivers {
            self.ask(Action::CheckAttacher(driver));
        }
    }

    fn note_request(&mut self, volume: &VolumeWork) {
        let Some(known) = self.ledger.volumes.get_mut(&volume.plan.id) else { return };
        let (detach, name) = (&mut known.progress.detach, volume.plan.name());
        detach.requested.get_or_insert(self.now);
        if self.account.report_once(Event::DetachRequested, format!("{name} may be detached")) {
            self.account.step(Step::RequestDetach, self.now);
        }
        if detach.is_done()
            && self.account.report_once(Event::VolumeDetached, format!("{name} is detached"))
        {
            self.account.step(Step::Detach, self.now);
        }
    }

    pub(super) fn see_offer(&mut self, proofs: &[Released]) {
        for proof in proofs {
            if let Some(known) = self.ledger.volumes.get_mut(proof.volume()) {
                known.progress.detach.offered = Some(self.now);
            }
        }
    }

    /// Why waiting any longer for the detach would be in vain.
    pub(super) fn why_not_to_wait(&self, known: &KnownVolume) -> Option<String> {
        if self.is_api_lost() {
            return Some(self.api_trouble());
        }
        let detach = &known.progress.detach;
        let requested = detach.requested?;
        if detach.has_begun() {
            let missing = self.missing_attachers.get(&known.volume.id.driver)?;
            (self.now >= requested + self.patience()).then(|| missing.clone())
        } else {
            (self.now >= requested + self.patience() + CONTROLLER_WAIT)
                .then(|| "the controller manager has not begun the detach".to_owned())
        }
    }

    pub(super) fn is_volume_finished(&self, volume: &VolumeWork) -> bool {
        self.ledger.volumes.get(&volume.plan.id).is_some_and(|known| {
            known.progress.is_free()
                && (!volume.moves()
                    || known.progress.detach.is_done()
                    || self.why_not_to_wait(known).is_some())
        })
    }

    /// A later stage stops the kubelet or a storage pod, which an unmount may still need.
    pub(super) fn holds_up_later_stages(&self, volume: &VolumeWork) -> bool {
        self.ledger.volumes.get(&volume.plan.id).is_none_or(|known| !known.progress.is_free())
    }
}

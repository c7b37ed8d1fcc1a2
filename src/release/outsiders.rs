//! What holds a volume besides the pods that name it.
//!
//! A shutdown ends a process of the host's. One that belongs to a pod is never signalled for that:
//! its pod joins the release, and stops like any other, with its hooks and its grace.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::Holder;
use super::action::{Action, Key};
use super::engine::Engine;
use super::ledger::KnownPod;
use super::ports::{Event, Force, Subject};
use super::work::{PodWork, VolumeWork, Work};
use crate::model::{PodUid, VolumeId};

/// How long a search for outsiders stands.
const FRESH: Duration = Duration::from_secs(2);
/// A pod that only looks into a volume, as a monitor does, is gone from it sooner.
const LASTING: Duration = Duration::from_secs(2);
/// A search takes the processor from a pod that is stopping, and its end shows in a glance.
const WHILE_HELD: Duration = Duration::from_secs(5);

pub type Found = Vec<(Holder, Option<PodUid>)>;

#[derive(Default)]
pub struct Outsiders {
    /// The last search, and when it ended.
    search: Option<(Instant, Found)>,
    first_asked_to_end: Option<Instant>,
    /// The pods in the last search, and since when each has been in every one.
    pods: BTreeMap<PodUid, Instant>,
    /// Those of them that will not let go before they stop. Only a shutdown has any.
    pub lasting: BTreeSet<PodUid>,
}

impl Outsiders {
    pub fn first(&self) -> Option<&(Holder, Option<PodUid>)> {
        self.search.as_ref()?.1.first()
    }

    /// The volume was found free.
    pub fn forget(&mut self) {
        *self = Self { first_asked_to_end: self.first_asked_to_end, ..Self::default() };
    }

    fn has_hosts_own(&self) -> bool {
        self.search.iter().flat_map(|(_, found)| found).any(|(_, pod)| pod.is_none())
    }
}

impl Engine<'_> {
    /// A live kubelet offers a volume once its own mount is gone, whoever else has it open. So
    /// pods are deleted only after this search has found no one. `awaited` are those pods' volumes.
    pub(super) fn look_for_outsiders(&mut self, work: &Work, awaited: &[VolumeId]) {
        let others = work.volumes.iter().filter(|volume| self.needs_search(volume));
        let ids: BTreeSet<&VolumeId> = others.map(|v| &v.plan.id).chain(awaited).collect();
        let mut stale = Vec::new();
        for id in ids {
            let Some(known) = self.ledger.volumes.get(id) else { continue };
            let outsiders = &known.progress.outsiders;
            let runs = |uid: &PodUid| self.ledger.pods.get(uid).is_some_and(KnownPod::may_write);
            let gap = if outsiders.lasting.iter().any(runs) { WHILE_HELD } else { FRESH / 2 };
            if outsiders.search.as_ref().is_none_or(|(at, _)| self.now >= *at + gap) {
                stale.push(known.subject());
            }
            if outsiders.first().is_some() {
                self.end_outsiders(id);
            }
        }
        if !stale.is_empty() {
            self.ask(Action::FindOutsiders(stale));
        }
    }

    /// A shutdown has to know whose pods to stop before it unmounts.
    fn needs_search(&self, volume: &VolumeWork) -> bool {
        let Some(known) = self.ledger.volumes.get(&volume.plan.id) else { return false };
        let (progress, outsiders) = (&known.progress, &known.progress.outsiders);
        let is_first = volume.stage.stays && outsiders.search.is_none();
        self.is_shutdown()
            && volume.stage <= self.stage
            && !progress.is_free()
            && (is_first || progress.was_held || outsiders.first().is_some())
    }

    pub(super) fn see_outsiders(
        &mut self,
        subjects: &[Subject],
        mut found: BTreeMap<VolumeId, Found>,
    ) {
        let (now, is_shutdown) = (self.now, self.is_shutdown());
        for Subject { volume, .. } in subjects {
            let found = found.remove(&volume.id).unwrap_or_default();
            if let Some(first) = found.first() {
                let message = format!("{volume}: {}; its pods stay", self.held_by(first));
                self.account.report_once(Event::VolumeBlocked, message);
            }
            let Some(known) = self.ledger.volumes.get_mut(&volume.id) else { continue };
            known.progress.was_held = false;
            let outsiders = &mut known.progress.outsiders;
            let since = |uid: PodUid| (uid.clone(), *outsiders.pods.get(&uid).unwrap_or(&now));
            outsiders.pods = found.iter().filter_map(|(_, pod)| pod.clone()).map(since).collect();
            let lasting =
                outsiders.pods.iter().filter(|(_, at)| is_shutdown && now >= **at + LASTING);
            outsiders.lasting = lasting.map(|(uid, _)| uid.clone()).collect();
            outsiders.search = Some((now, found));
        }
    }

    pub(super) fn held_by(&self, (holder, pod): &(Holder, Option<PodUid>)) -> String {
        match pod.as_ref().map(|uid| (uid, self.ledger.pods.get(uid))) {
            None => format!("held by {holder}"),
            Some((uid, None)) => format!("held by pod {uid}: {holder}"),
            Some((_, Some(known))) => format!("held by pod {}: {holder}", known.pod),
        }
    }

    fn outsiders(&self, id: &VolumeId) -> Option<&Outsiders> {
        Some(&self.ledger.volumes.get(id)?.progress.outsiders)
    }

    pub(super) fn has_no_outsider(&self, id: &VolumeId) -> bool {
        let searched = self.outsiders(id).and_then(|outsiders| outsiders.search.as_ref());
        searched.is_some_and(|(at, found)| found.is_empty() && self.now < *at + FRESH)
    }

    /// The shutdown would end them in a moment anyway.
    pub(super) fn end_outsiders(&mut self, id: &VolumeId) {
        let (now, wait) = (self.now, self.patience());
        let Some(known) = self.ledger.volumes.get(id).filter(|_| self.is_shutdown()) else {
            return;
        };
        let outsiders = &known.progress.outsiders;
        if outsiders.first().is_some() && !outsiders.has_hosts_own() {
            return;
        }
        let force = match outsiders.first_asked_to_end {
            None => Force::Terminate,
            Some(since) if now >= since + wait => Force::Kill,
            Some(_) => return,
        };
        let message = format!("ending what holds {}", known.volume);
        if self.ask(Action::EndOutsiders(known.subject(), force))
            && let Some(known) = self.ledger.volumes.get_mut(id)
        {
            known.progress.outsiders.first_asked_to_end.get_or_insert(now);
            self.account.report_once(Event::TookOver, message);
        }
    }

    /// A pod that holds one of its volumes will not be gone in time for it to be deleted afterwards.
    pub(super) fn cannot_await_holders(&self, own: &KnownPod, pod: &PodWork, work: &Work) -> bool {
        let is_in_time = |uid: &PodUid| {
            let (Some(known), Some(holder)) = (self.ledger.pods.get(uid), work.pods.get(uid))
            else {
                return false;
            };
            let is_held_itself = !known.is_ending() && self.holding_pods(holder).next().is_some();
            let ends = known.due.unwrap_or(self.now + known.pod.grace);
            let left = self.schedule.grace(pod.stage, own.pod.grace, ends);
            holder.leaves
                && holder.stage <= pod.stage
                && !is_held_itself
                && left >= own.pod.grace.min(known.pod.grace)
        };
        !self.holding_pods(pod).all(is_in_time)
    }

    fn holding_pods(&self, pod: &PodWork) -> impl Iterator<Item = &PodUid> {
        pod.moving.iter().filter_map(|id| self.outsiders(id)).flat_map(|it| &it.lasting)
    }

    /// A driver may take the device away from under a pod that still runs. A pod that serves
    /// storage is not waited for: the teardown is what makes it let go.
    pub(super) fn awaits_holding_pods(&self, volume: &VolumeWork) -> bool {
        let Some(outsiders) = self.outsiders(&volume.plan.id) else { return false };
        let runs = |uid: &PodUid| {
            self.ledger.pods.get(uid).is_none_or(|k| !k.pod.serves_storage && !k.is_empty_since(0))
        };
        let is_unknown = outsiders.search.is_none()
            && self.needs_search(volume)
            && self.pacer.failure(&Key::FindOutsiders).is_none();
        self.is_shutdown()
            && !self.schedule.is_over(volume.stage, self.now)
            && (is_unknown || outsiders.pods.keys().any(runs))
    }
}

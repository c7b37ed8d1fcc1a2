//! Finds and stops holders: whatever has a volume open besides the pods that name it.
//!
//! A shutdown kills a holder that is a host process. A holder in a pod is never signalled directly:
//! its pod joins the release, and stops like any other, with its hooks and its grace.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key};
use super::context::Context;
use super::facts::Facts;
use super::ports::Force;
use crate::model::{Event, PodUid, VolumeId};
use crate::plan::StagedVolume;
use crate::safety::{Holder, KnownPod, KnownVolume, Ledger, SEARCH_IS_FRESH};

/// A pod must hold a volume this long to be stopped. A monitor that only reads it lets go sooner.
const LASTING: Duration = Duration::from_secs(2);
/// The search interval while a holder's pod still runs. A search takes CPU from that pod as it
/// stops, and a host snapshot shows its exit anyway.
const WHILE_HELD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Holders(BTreeMap<VolumeId, OfVolume>);

#[derive(Default)]
struct OfVolume {
    /// The pods that the last search found, and since when every search has found each.
    pods: BTreeMap<PodUid, Instant>,
    /// Those of `pods` that will not let go before they stop, and that the release may stop.
    lasting: BTreeSet<PodUid>,
    /// A scan has found a holder since the last search.
    was_met_by_scan: bool,
    first_asked_to_end: Option<Instant>,
}

pub fn held_by(ledger: &Ledger, holder: &Holder) -> String {
    let Some(uid) = &holder.pod else { return format!("held by {holder}") };
    let name = ledger.pod(uid).map_or(uid.to_string(), |known| known.pod.to_string());
    format!("held by pod {name}: {holder}")
}

impl Holders {
    pub fn lasting(&self, id: &VolumeId) -> impl Iterator<Item = &PodUid> + use<'_> {
        self.0.get(id).into_iter().flat_map(|it| &it.lasting)
    }

    pub fn all_lasting(&self) -> BTreeMap<VolumeId, BTreeSet<PodUid>> {
        self.0.iter().map(|(id, it)| (id.clone(), it.lasting.clone())).collect()
    }

    /// `awaited` are the volumes of the pods that are next to be deleted.
    pub fn search(&mut self, cx: &mut Context, facts: &Facts, awaited: &[&VolumeId]) {
        let Facts { ledger, plan } = facts;
        let others = plan.volumes.iter().filter(|volume| self.needs_search(cx, ledger, volume));
        let ids: BTreeSet<&VolumeId> =
            others.map(|volume| &volume.plan.id).chain(awaited.iter().copied()).collect();
        let mut stale = Vec::new();
        for known in ids.into_iter().filter_map(|id| ledger.volume(id)) {
            let runs = |uid: &PodUid| ledger.pod(uid).is_some_and(KnownPod::may_write);
            let is_held = self.lasting(&known.volume.id).any(runs);
            let gap = if is_held { WHILE_HELD } else { SEARCH_IS_FRESH / 2 };
            if known.search.as_ref().is_none_or(|(at, _)| cx.now >= *at + gap) {
                stale.push(known.with_users());
            }
            if known.first_holder().is_some() {
                self.end(cx, known);
            }
        }
        if !stale.is_empty() {
            cx.ask(Action::FindHolders(stale));
        }
    }

    /// A release that stops holders has to find them before it unmounts.
    fn needs_search(&self, cx: &Context, ledger: &Ledger, volume: &StagedVolume) -> bool {
        let Some(known) = ledger.volume(&volume.plan.id) else { return false };
        let is_first = volume.stage.stays && known.search.is_none();
        let was_met = self.0.get(&volume.plan.id).is_some_and(|it| it.was_met_by_scan);
        cx.policy.ends_holders
            && volume.stage <= cx.stage
            && !known.is_free()
            && (is_first || was_met || known.first_holder().is_some())
    }

    pub fn see_search(&mut self, cx: &mut Context, ledger: &Ledger, id: &VolumeId) {
        let Some(known) = ledger.volume(id) else { return };
        if let Some(first) = known.first_holder() {
            let message = format!("{}: {}; its pods stay", known.volume, held_by(ledger, first));
            cx.log.report_once(Event::VolumeBlocked, message);
        }
        let own = self.0.entry(id.clone()).or_default();
        let found = known.search.iter().flat_map(|(_, found)| found);
        let since = |uid: PodUid| (uid.clone(), *own.pods.get(&uid).unwrap_or(&cx.now));
        own.pods = found.filter_map(|holder| holder.pod.clone()).map(since).collect();
        let lasts = |since: Instant| cx.policy.ends_holders && cx.now >= since + LASTING;
        own.lasting = own.pods.iter().filter(|it| lasts(*it.1)).map(|it| it.0.clone()).collect();
        own.was_met_by_scan = false;
    }

    pub fn see_blocked_scan(&mut self, cx: &mut Context, known: &KnownVolume, is_held: bool) {
        if is_held {
            self.end(cx, known);
        }
        self.0.entry(known.volume.id.clone()).or_default().was_met_by_scan = is_held;
    }

    pub fn see_free(&mut self, id: &VolumeId) {
        self.0.entry(id.clone()).and_modify(|own| (own.pods, own.lasting) = Default::default());
    }

    /// Sends SIGTERM, then SIGKILL, to holders outside pods. The shutdown would soon do so anyway.
    fn end(&mut self, cx: &mut Context, known: &KnownVolume) {
        let mut found = known.search.iter().flat_map(|(_, found)| found);
        let are_all_pods =
            known.first_holder().is_some() && found.all(|holder| holder.pod.is_some());
        if !cx.policy.ends_holders || are_all_pods {
            return;
        }
        let first_asked =
            &mut self.0.entry(known.volume.id.clone()).or_default().first_asked_to_end;
        let force = match *first_asked {
            None => Force::Terminate,
            Some(since) if cx.now >= since + cx.stall_timeout() => Force::Kill,
            Some(_) => return,
        };
        if cx.ask(Action::EndHolders(known.with_users(), force)) {
            first_asked.get_or_insert(cx.now);
            cx.log.report_once(Event::TookOver, format!("ending what holds {}", known.volume));
        }
    }

    /// Whether the teardown must wait for a holder's pod, since the driver may remove the device
    /// under it. A pod that serves storage is not waited for: the teardown makes it let go.
    pub fn delay_teardown(&self, cx: &Context, ledger: &Ledger, volume: &StagedVolume) -> bool {
        let id = &volume.plan.id;
        let runs = |uid: &PodUid| {
            ledger.pod(uid).is_none_or(|it| !it.pod.serves_storage && !it.is_empty())
        };
        let is_unknown = ledger.volume(id).is_some_and(|known| known.search.is_none())
            && self.needs_search(cx, ledger, volume)
            && cx.tasks.failure(&Key::FindHolders).is_none();
        cx.policy.ends_holders
            && !cx.schedule.is_over(volume.stage, cx.now)
            && (is_unknown || self.0.get(id).is_some_and(|it| it.pods.keys().any(runs)))
    }
}

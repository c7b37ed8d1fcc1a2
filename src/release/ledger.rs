//! What a release knows: the cluster's view and the host's, joined, and planned anew each round.
//!
//! A pod is *settled* once the kubelet can never start it again. Only then may it be stopped
//! behind the kubelet's back, and only then does a clean reading of its volumes stay true.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::action::Round;
use super::pods::Takeover;
use super::ports::{Footprint, Glance, Kubelet, Processes};
use super::volumes::Progress;
use crate::model::{Pod, PodRules, PodUid, Snapshot, Volume, VolumeId};
use crate::plan::{Holds, Plan};

/// Kubernetes' default, for a pod whose own is not known.
const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// A controller that gets this many pods past the taint would do so for ever.
const LATE_PODS_PER_CONTROLLER: usize = 2;

#[derive(Default)]
pub struct Ledger {
    pub node: String,
    pub pods: BTreeMap<PodUid, KnownPod>,
    pub volumes: BTreeMap<VolumeId, KnownVolume>,
    pub in_use: BTreeSet<VolumeId>,
    pub kubelet: Kubelet,
    pub kubelet_hosts_api: bool,
    pub silent_since: Option<Instant>,
    /// The rounds in which the last successful glance and refresh began.
    pub glanced: Option<Round>,
    pub refreshed: Option<Round>,
    /// Pods that a controller created after its first one was deleted, by the controller's UID.
    replacements: BTreeMap<String, Vec<PodUid>>,
}

pub struct KnownPod {
    pub pod: Pod,
    pub presence: Presence,
    /// When its deletion was first seen.
    pub deleted: Option<(Round, Instant)>,
    /// When the kubelet should have killed it.
    pub due: Option<Instant>,
    pub settled: Option<Round>,
    /// With the round in which that glance began.
    pub processes: Option<(Round, Processes)>,
    /// To be stopped and unmounted without the API server.
    pub stays: bool,
    /// It could not wait for a pod that holds its volume, and keeps the later stage's time.
    pub was_held_up: bool,
    /// It is part of the release because it holds a volume that it does not name.
    pub holds_volume: bool,
    /// A kubelet has answered since its deletion, and so runs its hooks.
    pub is_kubelets_to_stop: bool,
    pub sidecars: Vec<String>,
    pub takeover: Option<Takeover>,
    on_host: BTreeSet<VolumeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Listed,
    /// Seen on the host alone since this round. It may be new to the watch, or static.
    Unlisted(Round),
    /// Absent from the API server since this round.
    Gone(Round),
}

#[derive(Default)]
pub struct KnownVolume {
    pub volume: Volume,
    pub footprint: Footprint,
    /// The release has seen it in use, and so follows it to the end.
    pub followed: bool,
    pub progress: Progress,
}

impl KnownPod {
    fn new(pod: Pod, presence: Presence) -> Self {
        Self {
            pod,
            presence,
            deleted: None,
            due: None,
            settled: None,
            processes: None,
            stays: false,
            was_held_up: false,
            holds_volume: false,
            is_kubelets_to_stop: false,
            sidecars: Vec::new(),
            takeover: None,
            on_host: BTreeSet::new(),
        }
    }

    fn unlisted(uid: &PodUid, round: Round) -> Self {
        let (namespace, name) = ("(unlisted)".to_owned(), uid.to_string());
        let pod = Pod { namespace, name, uid: uid.clone(), grace: DEFAULT_GRACE, ..Pod::default() };
        Self::new(pod, Presence::Unlisted(round))
    }

    pub const fn is_gone(&self) -> bool {
        matches!(self.presence, Presence::Gone(_))
    }

    pub const fn is_ending(&self) -> bool {
        self.deleted.is_some() || self.settled.is_some()
    }

    pub fn is_empty_since(&self, round: Round) -> bool {
        self.processes.is_some_and(|(seen, processes)| seen >= round && processes.all == 0)
    }

    pub fn may_write(&self) -> bool {
        self.processes.is_none_or(|(_, processes)| processes.writers > 0)
    }

    fn note_deletion(&mut self, grace: Duration, round: Round, now: Instant) {
        self.deleted.get_or_insert((round, now));
        let due = now + grace.min(super::schedule::LONGEST_TIME);
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    fn mark_gone(&mut self, round: Round, now: Instant) {
        self.presence = Presence::Gone(round);
        let grace = *self.pod.deleting.get_or_insert(self.pod.grace);
        self.note_deletion(grace, round, now);
    }
}

impl Ledger {
    pub fn see_cluster(
        &mut self,
        snapshot: Snapshot,
        sidecars_of: impl Fn(&Pod) -> Vec<String>,
        round: Round,
        now: Instant,
    ) {
        let listed: BTreeSet<PodUid> = snapshot.pods.iter().map(|pod| pod.uid.clone()).collect();
        for pod in snapshot.pods {
            self.see_pod(pod, &sidecars_of, round, now);
        }
        for (uid, known) in &mut self.pods {
            let vanished = match known.presence {
                Presence::Listed => !listed.contains(uid),
                // A static pod can have an inline network volume, but no PersistentVolume.
                Presence::Unlisted(since) => {
                    self.refreshed >= Some(since) && known.on_host.iter().any(VolumeId::is_csi)
                }
                Presence::Gone(_) => false,
            };
            if vanished && !known.pod.is_static {
                known.mark_gone(round, now);
            }
        }
        for (id, volume) in snapshot.volumes {
            let known = self.volumes.entry(id).or_default();
            if volume.persistent_volume.is_some() || known.volume.persistent_volume.is_none() {
                known.volume = volume;
            }
        }
        for id in &snapshot.in_use {
            self.volume_entry(id).followed = true;
        }
        self.node = snapshot.node;
        self.in_use = snapshot.in_use;
    }

    fn see_pod(
        &mut self,
        pod: Pod,
        sidecars_of: impl Fn(&Pod) -> Vec<String>,
        round: Round,
        now: Instant,
    ) {
        let is_new = self.pods.get(&pod.uid).is_none_or(|k| k.presence != Presence::Listed);
        if let Some(controller) = pod.controller.as_ref().filter(|_| is_new) {
            let replaces = |k: &KnownPod| k.deleted.is_some() && k.pod.controller == pod.controller;
            if self.pods.values().any(replaces) {
                self.replacements.entry(controller.uid.clone()).or_default().push(pod.uid.clone());
            }
        }
        for id in &pod.volumes {
            self.volume_entry(id);
        }
        let known = self
            .pods
            .entry(pod.uid.clone())
            .or_insert_with(|| KnownPod::new(Pod::default(), Presence::Listed));
        if known.is_gone() && pod.deleting.is_none() && !pod.finished {
            // The view was wrong about it, so nothing that followed from that stands.
            (known.deleted, known.due, known.settled) = (None, None, None);
            known.is_kubelets_to_stop = false;
        }
        if is_new {
            known.sidecars = sidecars_of(&pod);
        }
        known.presence = Presence::Listed;
        if let Some(grace) = pod.deleting.filter(|_| !pod.is_static) {
            known.note_deletion(grace, round, now);
        }
        if pod.finished {
            known.settled.get_or_insert(round);
        }
        known.pod = pod;
    }

    /// `began` is the round in which the glance was asked for, and `round` the next one.
    pub fn see_host(
        &mut self,
        glance: Glance,
        asked: &[PodUid],
        began: Round,
        round: Round,
        now: Instant,
    ) {
        self.glanced = Some(began);
        self.kubelet = glance.kubelet;
        self.kubelet_hosts_api = glance.kubelet_hosts_api;
        self.silent_since =
            (glance.kubelet == Kubelet::Silent).then(|| self.silent_since.unwrap_or(now));

        let mut covered: BTreeSet<PodUid> = asked.iter().cloned().collect();
        self.volumes.values_mut().for_each(|known| known.footprint = Footprint::default());
        for (id, footprint) in glance.volumes {
            covered.extend(footprint.pods.iter().cloned());
            self.see_footprint(id, footprint, round);
        }
        for uid in &covered {
            let Some(known) = self.pods.get_mut(uid) else { continue };
            let processes = glance.pods.get(uid).copied().unwrap_or_default();
            known.processes = Some((began, processes));

            let was_deleted = known.deleted.is_some_and(|(since, _)| since <= began);
            known.is_kubelets_to_stop |= was_deleted && glance.kubelet == Kubelet::Answering;
            // A kubelet that starts later learns of the deletion before it starts anything.
            let forgotten = was_deleted && glance.kubelet == Kubelet::Absent;
            let mounted = |volume: &KnownVolume| {
                volume.footprint.mounts > 0 && volume.footprint.pods.contains(uid)
            };
            let cleared = matches!(known.presence, Presence::Gone(since) if since <= began)
                && processes.all == 0
                && !self.volumes.values().any(mounted);
            if forgotten || cleared {
                known.settled.get_or_insert(began);
            }
        }
    }

    fn see_footprint(&mut self, id: VolumeId, footprint: Footprint, round: Round) {
        let known = self.volume_entry(&id);
        known.followed |= footprint.mounts > 0;
        if known.volume.persistent_volume.is_none() {
            known.volume.persistent_volume.clone_from(&footprint.persistent_volume);
        }
        // Kubelets leave directories behind for years; those alone start no work.
        let is_leftover = !known.followed;
        known.footprint = footprint.clone();
        for uid in footprint.pods.iter().filter(|_| !is_leftover) {
            let unlisted = || KnownPod::unlisted(uid, round);
            self.pods.entry(uid.clone()).or_insert_with(unlisted).on_host.insert(id.clone());
        }
    }

    /// A pod that has let go is no concern any more, unless its stop has begun.
    pub fn see_holders(&mut self, round: Round) {
        for known in self.pods.values_mut() {
            known.holds_volume &= known.is_ending() || known.takeover.is_some();
        }
        for uid in self.volumes.values().flat_map(|known| &known.progress.outsiders.lasting) {
            let known =
                self.pods.entry(uid.clone()).or_insert_with(|| KnownPod::unlisted(uid, round));
            known.holds_volume = !known.pod.serves_storage;
        }
    }

    fn volume_entry(&mut self, id: &VolumeId) -> &mut KnownVolume {
        let bare = || KnownVolume { volume: Volume::bare(id.clone()), ..KnownVolume::default() };
        self.volumes.entry(id.clone()).or_insert_with(bare)
    }

    /// Some pod on the host is not explained by the last refresh.
    pub fn has_unexplained_pod(&self) -> bool {
        self.pods.values().any(
            |known| matches!(known.presence, Presence::Unlisted(since) if self.refreshed < Some(since)),
        )
    }

    pub fn plan(&self, rules: PodRules, mut holds: Holds) -> Plan {
        let mut snapshot = Snapshot { node: self.node.clone(), ..Snapshot::default() };
        for (uid, known) in &self.pods {
            let mut pod = known.pod.clone();
            let extra = known.on_host.iter().filter(|id| !known.pod.volumes.contains(id));
            pod.volumes.extend(extra.cloned());
            snapshot.pods.push(pod);
            if matches!(known.presence, Presence::Unlisted(_)) {
                holds.reasons.insert(uid.clone(), "the API server does not list it".to_owned());
            }
        }
        for uid in
            self.replacements.values().flat_map(|pods| pods.iter().skip(LATE_PODS_PER_CONTROLLER))
        {
            holds.reasons.insert(uid.clone(), "its controller keeps putting it back".to_owned());
        }
        for (id, known) in &self.volumes {
            snapshot.volumes.insert(id.clone(), known.volume.clone());
            if known.followed {
                snapshot.in_use.insert(id.clone());
            }
        }
        let holders = self.pods.iter().filter(|(_, known)| known.holds_volume);
        Plan::with_holders(&snapshot, rules, &holds, &holders.map(|(uid, _)| uid).collect())
    }
}

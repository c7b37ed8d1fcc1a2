//! What the rest of the cluster does about a pod that ends: its controller makes a successor, the
//! scheduler places that, and a second node, which is healthy, starts it.

use unmoor_core::model::longhorn::Handover;
use unmoor_core::model::{Access, Attachment, Pod, PodUid};

use crate::world::{Ending, SimPod, World};

/// A pod that a controller has made in another's place, and that is not on the first node.
#[derive(Debug)]
pub struct Successor {
    /// The pod that it replaces.
    pub of: usize,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Pending,
    /// To the second node, where it waits for its volumes.
    Bound,
    Running,
}

impl SimPod {
    /// A ReplicaSet, and a Job with the default `podReplacementPolicy`, count only active pods
    /// (`IsPodActive`). The others wait until the object is gone.
    pub fn is_replaced_at_once(&self) -> bool {
        self.object.is_owned_by("ReplicaSet") || self.object.is_owned_by("Job")
    }

    fn needs_successor(&self) -> bool {
        let is_inactive = self.object.deleting.is_some() || self.object.finished;
        self.object.controller.is_some()
            && !self.was_replaced
            && is_inactive
            && (!self.in_api || self.is_replaced_at_once())
    }
}

impl World {
    pub fn replace_pods(&mut self) {
        for index in 0..self.pods.len() {
            let pod = &mut self.pods[index];
            // A StatefulSet and a DaemonSet delete a pod that has failed, which removes it at once.
            let has_failed = pod.object.finished && pod.object.deleting.is_none();
            if has_failed && pod.object.controller.is_some() && !pod.is_replaced_at_once() {
                pod.in_api = false;
            }
            if pod.needs_successor() {
                pod.was_replaced = true;
                self.successors.push(Successor { of: index, phase: Phase::Pending });
            }
        }
        for mut successor in std::mem::take(&mut self.successors) {
            if successor.phase == Phase::Pending && self.lands_here(successor.of) {
                self.put_back(successor.of);
                continue;
            }
            self.run_on_second_node(&mut successor);
            self.successors.push(successor);
        }
    }

    /// The scheduler lets no second pod have a ReadWriteOncePod claim.
    fn is_schedulable(&self, of: usize) -> bool {
        let is_taken = |volume: &usize| {
            self.volumes[*volume].access == Access::OnePod
                && self.users(*volume).any(|(_, pod)| pod.in_api && !pod.object.finished)
        };
        !self.pods[of].volumes.iter().any(is_taken)
    }

    /// Workloads that share a volume are taken to have an affinity that keeps them together.
    fn lands_here(&self, of: usize) -> bool {
        let object = &self.pods[of].object;
        (self.tainted.is_none() || object.tolerates_our_taint)
            && self.is_ready()
            && self.is_schedulable(of)
            && (object.is_owned_by("DaemonSet") || self.scheduler_prefers_it)
            && !self.shares_a_volume(of)
    }

    pub fn shares_a_volume(&self, pod: usize) -> bool {
        let own = &self.pods[pod];
        let mut sharers = own.volumes.iter().flat_map(|volume| self.users(*volume));
        sharers.any(|(_, other)| other.object.name != own.object.name)
    }

    fn put_back(&mut self, of: usize) {
        let (old, uid) = (&self.pods[of], PodUid(format!("p{}", self.pods.len())));
        let object = Pod { uid, deleting: None, finished: false, ..old.object.clone() };
        let pod = SimPod {
            in_api: true,
            came_back: true,
            exits_after: old.exits_after,
            sandbox_stops_after: old.sandbox_stops_after,
            ..SimPod::new(old.kind, object, old.volumes.clone())
        };
        self.say(format!("{} takes the place of p{of} on this node", pod.object.uid));
        self.pods.push(pod);
    }

    fn run_on_second_node(&mut self, Successor { of, phase }: &mut Successor) {
        let is_daemon = self.pods[*of].object.is_owned_by("DaemonSet");
        if *phase == Phase::Pending && !is_daemon && self.is_schedulable(*of) {
            *phase = Phase::Bound;
        }
        if *phase != Phase::Bound {
            return;
        }
        let mut has_all = true;
        for index in &self.pods[*of].volumes {
            let volume = &mut self.volumes[*index];
            let is_let_go = volume.may_be_attached_twice() || volume.attachment == Attachment::Gone;
            volume.is_attached_elsewhere |= volume.attaches && is_let_go && !self.broken.controller;
            has_all &= !volume.attaches || volume.is_attached_elsewhere;
            has_all &= volume.may_be_attached_twice()
                || volume.longhorn.is_none_or(|it| it.handover == Handover::Done);
        }
        if has_all {
            *phase = Phase::Running;
            self.say(format!("the second node starts the successor of p{of}"));
        }
    }

    pub fn runs_elsewhere(&self, pod: usize) -> bool {
        self.successors.iter().any(|it| it.of == pod && it.phase == Phase::Running)
    }

    pub fn require_one_writer(&mut self) {
        let running = self.successors.iter().filter(|it| it.phase == Phase::Running);
        let ours = running
            .map(|it| it.of)
            .filter(|of| self.pods[*of].ended_by_unmoor.is_some_and(|it| it != Ending::Outrun));
        let mut pairs = ours.flat_map(|of| self.pods[of].volumes.iter().map(move |it| (of, *it)));
        if let Some((of, volume)) = pairs.find(|(of, volume)| self.has_two_writers(*of, *volume)) {
            self.require(false, 1, || {
                format!(
                    "two nodes write to v{volume}: the successor of p{of} runs, and it is live here"
                )
            });
        }
    }

    fn has_two_writers(&self, of: usize, index: usize) -> bool {
        let volume = &self.volumes[index];
        let is_unguarded = match volume.access {
            Access::Shared => return false,
            Access::Unenforced => true,
            Access::OneNode => !volume.attaches,
            Access::OnePod => false,
        };
        if is_unguarded && self.pods[of].is_replaced_at_once() {
            // Nothing but the time of the deletion keeps this successor off.
            self.is_live(index)
        } else {
            // As in a drain, the kubelet says when the pod has stopped. A holder is not its concern.
            self.users(index).any(|(_, pod)| pod.writes)
        }
    }
}

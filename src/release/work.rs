//! The part of a Plan that a release acts on, sorted into stages.

use std::collections::BTreeMap;

use super::ledger::Ledger;
use super::schedule::Stage;
use crate::model::{PodUid, VolumeId};
use crate::plan::{Plan, PodAction, PodPlan, VolumeAction, VolumePlan};

#[derive(Default)]
pub struct Work {
    pub pods: BTreeMap<PodUid, PodWork>,
    pub volumes: Vec<VolumeWork>,
    /// Kept volumes that need nothing done.
    pub untouched: Vec<VolumePlan>,
}

pub struct PodWork {
    /// It is to leave the cluster, and not only to stop.
    pub leaves: bool,
    pub stage: Stage,
    /// Its volumes that are to move.
    pub moving: Vec<VolumeId>,
}

pub struct VolumeWork {
    pub plan: VolumePlan,
    pub stage: Stage,
}

impl VolumeWork {
    pub fn moves(&self) -> bool {
        self.plan.action == VolumeAction::Release
    }
}

impl Work {
    /// With `unmount_all`, as in a shutdown, kept volumes and their pods are work too.
    pub fn new(plan: Plan, ledger: &Ledger, unmount_all: bool) -> Self {
        let stays = |uid: &PodUid| ledger.pods.get(uid).is_some_and(|known| known.stays);
        let is_here = |id: &VolumeId| ledger.volumes.get(id).is_some_and(|known| known.followed);
        let holds = |uid: &PodUid| ledger.pods.get(uid).is_some_and(|known| known.holds_volume);
        let stage_of = |pod: &PodPlan| Stage {
            wave: pod.wave,
            stays: pod.action == PodAction::Keep || stays(&pod.uid),
        };
        let holders: BTreeMap<&PodUid, Stage> = plan
            .pods
            .iter()
            .filter(|pod| holds(&pod.uid))
            .map(|pod| (&pod.uid, stage_of(pod)))
            .collect();
        let mut work = Self::default();
        for volume in plan.volumes {
            let moves = volume.action == VolumeAction::Release;
            if moves || (unmount_all && !volume.node_bound && is_here(&volume.id)) {
                let stays = !moves || volume.users.iter().any(stays);
                // It cannot be unmounted before the pods that hold it have had their turn.
                let held_by = ledger
                    .volumes
                    .get(&volume.id)
                    .into_iter()
                    .flat_map(|known| &known.progress.outsiders.lasting);
                let stage = held_by
                    .filter_map(|uid| holders.get(uid).copied())
                    .fold(Stage { wave: volume.wave, stays }, Stage::max);
                work.volumes.push(VolumeWork { stage, plan: volume });
            } else {
                work.untouched.push(volume);
            }
        }
        for pod in plan.pods {
            let used = || work.volumes.iter().filter(|volume| volume.plan.users.contains(&pod.uid));
            let leaves = pod.action == PodAction::Release;
            if leaves || holds(&pod.uid) || used().next().is_some() {
                let moving = used().filter(|v| v.moves()).map(|v| v.plan.id.clone()).collect();
                let stage = stage_of(&pod);
                work.pods.insert(pod.uid, PodWork { leaves, stage, moving });
            }
        }
        work
    }

    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.volumes.is_empty()
    }
}

//! A plan in the order in which it runs. The engine executes this value and `unmoor plan` prints it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Holds, Plan, PodAction, PodPlan, Policy, Selection, VolumeAction, VolumePlan, Wave};
use crate::model::{PodRules, PodUid, Snapshot, VolumeId};

/// Stages run in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stage {
    pub wave: Wave,
    /// Stopped and unmounted, but left in the cluster. It needs the kubelet stopped, so it follows
    /// the pods whose preStop hooks the kubelet has to run.
    pub stays: bool,
}

impl Stage {
    pub const LAST: Self = Self { wave: Wave::Last, stays: true };
}

/// What a release finds out as it runs, and no API object says.
#[derive(Default, PartialEq)]
pub struct Observed {
    /// Pods that were to be deleted, and can no longer be in time.
    pub undeletable: BTreeSet<PodUid>,
    /// Pods that are to stop because they have another pod's volume open.
    pub holders: BTreeSet<PodUid>,
    /// The pods that have each volume open now.
    pub held_by: BTreeMap<VolumeId, BTreeSet<PodUid>>,
}

/// The pods and volumes of a plan that need something done, each with its stage.
#[derive(Default)]
pub struct StagedPlan {
    pub plan: Plan,
    pub pods: BTreeMap<PodUid, StagedPod>,
    pub volumes: Vec<StagedVolume>,
}

pub struct StagedPod {
    /// It is to leave the cluster, and not only to stop.
    pub leaves: bool,
    pub stage: Stage,
    /// Its volumes that are to move.
    pub moving: Vec<VolumeId>,
}

pub struct StagedVolume {
    pub plan: VolumePlan,
    pub stage: Stage,
}

impl StagedVolume {
    pub fn moves(&self) -> bool {
        self.plan.action == VolumeAction::Release
    }
}

impl StagedPlan {
    /// `held` are pods to keep although the rules would release them, each with the reason.
    pub fn new(
        snapshot: &Snapshot,
        rules: PodRules,
        policy: Policy,
        held: BTreeMap<PodUid, String>,
        observed: &Observed,
    ) -> Self {
        let holds = Holds { reasons: held, spread: !policy.is_final };
        let selection =
            Selection { rules, holds, holders: observed.holders.clone(), evicted_servers: None };
        Plan::of(snapshot, &selection).staged(snapshot, policy, observed)
    }

    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.volumes.is_empty()
    }

    /// Kept volumes that need nothing done.
    pub fn untouched(&self) -> impl Iterator<Item = &VolumePlan> {
        self.plan.volumes.iter().filter(|plan| !self.volumes.iter().any(|it| it.plan.id == plan.id))
    }
}

impl Plan {
    /// A kept volume is unmounted only if the snapshot has it in use.
    pub(crate) fn staged(self, node: &Snapshot, policy: Policy, observed: &Observed) -> StagedPlan {
        let is_undeletable = |uid: &PodUid| observed.undeletable.contains(uid);
        let stage_of = |pod: &PodPlan| Stage {
            wave: pod.wave,
            stays: pod.action == PodAction::Keep || is_undeletable(&pod.uid),
        };
        let holders = || self.pods.iter().filter(|pod| observed.holders.contains(&pod.uid));

        let mut volumes = Vec::new();
        for volume in &self.volumes {
            let moves = volume.action == VolumeAction::Release;
            let is_mounted = !volume.node_bound && node.in_use.contains(&volume.id);
            if moves || (policy.stops_kept_pods && is_mounted) {
                let stays = !moves || volume.users.iter().any(is_undeletable);
                // It cannot be unmounted before the pods that hold it have had their turn.
                let held_by = observed.held_by.get(&volume.id);
                let stage = holders()
                    .filter(|pod| held_by.is_some_and(|uids| uids.contains(&pod.uid)))
                    .map(stage_of)
                    .fold(Stage { wave: volume.wave, stays }, Stage::max);
                volumes.push(StagedVolume { stage, plan: volume.clone() });
            }
        }
        let mut pods = BTreeMap::new();
        for pod in &self.pods {
            let used = || volumes.iter().filter(|volume| volume.plan.users.contains(&pod.uid));
            let leaves = pod.action == PodAction::Release;
            if leaves || observed.holders.contains(&pod.uid) || used().next().is_some() {
                let moving = used().filter(|it| it.moves()).map(|it| it.plan.id.clone()).collect();
                pods.insert(pod.uid.clone(), StagedPod { leaves, stage: stage_of(pod), moving });
            }
        }
        StagedPlan { plan: self, pods, volumes }
    }
}

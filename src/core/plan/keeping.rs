//! The pods that stay although their volumes could move, since deleting them would cost more than
//! it gains. Without unmoor, neither a shutdown nor a fault would have deleted them.

use std::collections::BTreeMap;

use super::{Occasion, Plan, PodAction, PodPlan, Policy, is_going};
use crate::model::longhorn::{Replicas, only_replica, shared_volume};
use crate::model::{Access, Pod, PodUid, Snapshot, VolumeId};

/// Why the pod must stay, if it must. `movable` are its volumes that are not bound to the node.
pub fn why_kept(
    pod: &Pod,
    movable: &[VolumeId],
    snapshot: &Snapshot,
    occasion: Occasion,
) -> Option<String> {
    use Occasion::{Fault, Reboot, Request, Termination};
    let is_ephemeral = |id| snapshot.volumes.get(id).is_some_and(|volume| volume.is_ephemeral);
    let has_only_ephemeral =
        !pod.local.ephemeral_claims.is_empty() && movable.iter().all(is_ephemeral);
    let reason = match occasion {
        // Its controller replaces a pod that has finished, whatever unmoor does.
        _ if pod.finished => return None,
        Request | Termination => return None,
        _ if !pod.local.host_paths.is_empty() => {
            return Some(format!(
                "may keep data in the host's {}",
                pod.local.host_paths.join(", ")
            ));
        }
        Reboot | Fault if has_only_ephemeral => "its ephemeral volume would be deleted with it",
        Fault => why_bound_to_stay(pod)?,
        _ => return None,
    };
    Some(reason.to_owned())
}

/// Why deleting the pod would not move it off a node that is still up.
fn why_bound_to_stay(pod: &Pod) -> Option<&'static str> {
    if pod.is_owned_by("DaemonSet") {
        Some("nothing starts a DaemonSet's pod elsewhere")
    } else {
        pod.tolerates_our_taint.then_some("it tolerates the taint, and could land here again")
    }
}

/// The pods that serve on after a notice, until the shutdown.
pub fn until_shutdown(pods: &[Pod], policy: Policy) -> BTreeMap<PodUid, String> {
    let hold = |pod: &Pod| Some((pod.uid.clone(), why_bound_to_stay(pod)?.to_owned()));
    pods.iter().filter(|pod| policy.is_early() && pod.is_active()).filter_map(hold).collect()
}

/// Whether the pod is kept if no other node can take it. Deleted in a reboot, it would come back
/// here without its `emptyDir` data. Deleted at the notice of one, it would be down for longer.
pub fn depends_on_placement(pod: &Pod, policy: Policy) -> bool {
    let has_stake = pod.local.has_empty_dir || policy.is_early();
    policy.occasion == Occasion::Reboot && has_stake && pod.is_active()
}

/// The pods that a reboot keeps since they would come back here. `stranded` are the pods that no
/// other node could take, or why that is not known.
pub fn for_placement<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
    policy: Policy,
    stranded: Result<&BTreeMap<PodUid, String>, &str>,
) -> BTreeMap<PodUid, String> {
    let hold = |pod: &Pod| {
        let why = match stranded {
            Ok(stranded) => stranded.get(&pod.uid)?.clone(),
            Err(why) => format!("it may have nowhere to go: {why}"),
        };
        let stake = if policy.is_early() {
            "it can serve until the reboot"
        } else {
            "its emptyDir outlives a reboot"
        };
        Some((pod.uid.clone(), format!("{stake}; {why}")))
    };
    pods.into_iter().filter(|pod| depends_on_placement(pod, policy)).filter_map(hold).collect()
}

/// The pods that a shutdown keeps, since their successors could only wait for this node, or start
/// on a replica that is about to go.
pub fn for_last_replicas<'a>(
    pods: impl IntoIterator<Item = &'a Pod>,
    replicas: &Replicas,
) -> BTreeMap<PodUid, String> {
    let hold = |pod: &Pod| {
        let served = shared_volume(pod);
        let mut volumes = pod.volumes.iter().chain(&served);
        let last = volumes.find(|id| replicas.is_last(id))?;
        Some((pod.uid.clone(), only_replica(last)))
    };
    pods.into_iter().filter(|pod| pod.is_active()).filter_map(hold).collect()
}

/// Keeps each pod that shares a Longhorn volume with a kept pod. If Longhorn drops a terminating
/// pod's attachments, the kept pod would lose the volume too.
pub fn for_longhorn(
    plan: &Plan,
    snapshot: &Snapshot,
    drops_attachments: bool,
) -> BTreeMap<PodUid, String> {
    let is_at_stake = |id: &VolumeId| {
        snapshot.volumes.get(id).is_some_and(|it| it.is_longhorns() && it.has_attachment)
    };
    let hold = |pod: &PodPlan| {
        let is_shared = |id: &VolumeId| pod.volumes.contains(id) && is_at_stake(id);
        let kept = plan.kept_pods().find(|kept| kept.volumes.iter().any(is_shared))?;
        let policy = "Longhorn's node-down-pod-deletion-policy";
        Some((
            pod.uid.clone(),
            format!("{policy} could detach the volume that it shares with {kept}"),
        ))
    };
    plan.released_pods().filter(|_| drops_attachments).filter_map(hold).collect()
}

/// Keeps each pod that shares a volume with a kept pod, if its successor could not use that volume
/// from another node. `plans` are in the order of the snapshot's pods.
pub fn keep_sharers(plans: &mut [PodPlan], snapshot: &Snapshot, occasion: Occasion) {
    let ties = |id: &VolumeId| {
        let volume = snapshot.volumes.get(id);
        match occasion {
            Occasion::Request => false,
            // The kept pod may never run again. If it does, it must not find a second writer.
            Occasion::PowerOff | Occasion::Termination => {
                volume.is_some_and(|volume| volume.is_unguarded())
            }
            Occasion::Reboot | Occasion::ProvenOff | Occasion::Fault => {
                volume.is_none_or(|volume| volume.access != Access::Shared)
            }
        }
    };
    let mut kept: Vec<usize> =
        (0..plans.len()).filter(|index| plans[*index].action == PodAction::Keep).collect();
    while let Some(index) = kept.pop() {
        let keeper = plans[index].clone();
        for (other, (plan, pod)) in plans.iter_mut().zip(&snapshot.pods).enumerate() {
            let could_go = plan.action == PodAction::Release && !is_going(pod, occasion);
            if could_go && plan.volumes.iter().any(|id| keeper.volumes.contains(id) && ties(id)) {
                plan.action = PodAction::Keep;
                plan.reason = format!("shares a volume with {keeper}");
                kept.push(other);
            }
        }
    }
}

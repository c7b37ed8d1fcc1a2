//! Checks of the storage stack: drivers, their pods and Longhorn.

use std::collections::BTreeSet;

use super::survey::Survey;
use super::{Check, Finding, Intent, Leaving, Severity};
use crate::model::marks::TAINT;
use crate::model::systems;
use crate::objects::longhorn::Volume;

pub fn lifecycle_modes(survey: &Survey, leaving: &Leaving) -> Vec<Finding> {
    let persistent = leaving.plan.released_volumes().filter(|v| v.persistent_volume.is_some());
    let drivers: BTreeSet<&String> = persistent.map(|volume| &volume.id.driver).collect();
    let finding = |driver: &String| {
        Check::LifecycleModes.finds(
            Severity::Error,
            format!("csidriver/{driver}"),
            "its volumeLifecycleModes lack Persistent, so no kubelet will mount its volumes again",
            "create the CSIDriver again with Persistent among its volumeLifecycleModes",
        )
    };
    let refused = |driver: &&String| survey.ephemeral_only_drivers.contains(*driver);
    drivers.into_iter().filter(refused).map(finding).collect()
}

pub fn tolerations(leaving: &Leaving) -> Vec<Finding> {
    let pods = leaving.subject.snapshot.pods.iter();
    let kept_out = pods.filter(|pod| pod.serves_storage && !pod.tolerates_our_taint);
    kept_out
        .filter(|pod| !systems::is_managed(&pod.labels))
        .filter_map(|pod| {
            let owner = pod.controller.as_ref().filter(|_| pod.is_owned_by("DaemonSet"))?;
            Some(Check::StorageToleration.finds(
                Severity::Warning,
                format!("daemonset/{}/{}", pod.namespace, owner.name),
                "it serves storage, and unmoor's taint would keep a new pod of it off a released node",
                format!("give it a toleration with the key {TAINT} and the operator Exists"),
            ))
        })
        .collect()
}

pub fn attachers(survey: &Survey) -> Vec<Finding> {
    let attached: BTreeSet<&String> = survey.attachments.iter().map(|found| &found.node).collect();
    let finding = |(attacher, nodes): (&String, &BTreeSet<String>)| {
        let node = nodes.first().filter(|node| nodes.len() == 1 && attached.contains(node))?;
        survey.subjects.contains_key(node).then(|| {
            Check::Attacher.finds(
                Severity::Warning,
                attacher.clone(),
                format!("this attacher runs only on {node}, so nothing detaches once that is down"),
                "run a second replica on another node, or move it to a node without volumes",
            )
        })
    };
    survey.attachers.iter().filter_map(finding).collect()
}

pub fn longhorn(survey: &Survey, intent: Intent) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, volume) in &survey.longhorn.volumes {
        let holders = volume.replicas.iter().map(|replica| &replica.node);
        let mut nodes = holders
            .filter(|node| survey.subjects.contains_key(*node) && volume.has_replica_on(node));
        // A strict-local volume is local by design, like any other local volume.
        if !volume.is_strictly_local() {
            findings.extend(nodes.find_map(|node| replicas(survey, intent, name, volume, node)));
        }
    }
    findings
}

fn replicas(
    survey: &Survey,
    intent: Intent,
    name: &str,
    volume: &Volume,
    node: &str,
) -> Option<Finding> {
    let object = format!("volumes.longhorn.io/{name}");
    let (wanted, room) =
        (volume.spec.number_of_replicas, survey.longhorn.room_without(volume, node));
    let is_last = volume.lives_only_on(node);
    let never_ends = intent.permanent || (is_last && room == 0 && !intent.accept_local_data);
    // Three replicas on three nodes are healthy until someone asks about one of those nodes.
    if room < wanted && (never_ends || survey.only.is_some()) {
        let last = if is_last { "; its only healthy replica is there" } else { "" };
        return Some(Check::LonghornNoRoom.finds(
            Severity::error_if(never_ends),
            object,
            format!(
                "it wants {wanted} replicas, and without {node} there is room for {room}{last}"
            ),
            "add a Longhorn node or disk space, or lower the volume's numberOfReplicas",
        ));
    }
    is_last.then(|| {
        Check::LonghornLastReplica.finds(
            Severity::Warning,
            object,
            format!(
                "its only healthy replica is on {node}, so it is unavailable while that is down"
            ),
            format!(
                "raise its numberOfReplicas, or let `unmoor release {node}` rebuild it elsewhere"
            ),
        )
    })
}

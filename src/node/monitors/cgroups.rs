//! Keeps `context.cgroups` current: whether a release would find the pods' processes.
//!
//! Each pod is checked once, when it becomes ready. While no pod changes, nothing is read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use unmoor_core::engine::Cluster;
use unmoor_core::model::{Pod, PodUid};

use crate::host::Machine;
use crate::node::changes::{Changes, until};
use crate::node::readiness::{Cgroups, Check};
use crate::node::state::Context;

/// The retry interval for pods whose cgroup was not found, or is in an unexpected place.
const RETRY: Duration = Duration::from_secs(30);
/// The pause between checks, since pods start in bursts.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn follow(context: &Context, machine: &Machine) -> ! {
    until(&[&context.live], || context.live.is_synced()).await;
    let (mut changes, mut matched) =
        (Changes::of(&[&context.live, &*context.watch]), BTreeSet::new());
    let mut last: Option<(BTreeSet<PodUid>, Instant)> = None;
    loop {
        let mut pods = context.live.snapshot().pods;
        matched.retain(|uid| pods.iter().any(|pod| pod.uid == *uid));
        pods.retain(|pod| pod.ready && pod.deleting.is_none() && !matched.contains(&pod.uid));
        let wanted: BTreeSet<PodUid> = pods.iter().map(|pod| pod.uid.clone()).collect();
        let is_settled = wanted.is_empty() && context.cgroups.get() == Cgroups::Matched;
        let is_due = last.as_ref().is_none_or(|(was, at)| *was != wanted || at.elapsed() >= RETRY);
        if is_due && !is_settled && !context.is_going_down() {
            let matching = match machine.match_pods(wanted.clone()).await {
                Ok(found) => {
                    matched.extend(found.iter().filter(|it| it.1.is_ok()).map(|it| it.0.clone()));
                    verdict(&pods, &found)
                }
                Err(failure) => Cgroups::Unreadable(failure.0),
            };
            last = Some((wanted, Instant::now()));
            context.cgroups.set(matching);
            sleep(PAUSE).await;
        }
        changes.wait(if is_settled { Changes::NO_LIMIT } else { RETRY }).await;
    }
}

fn verdict(pods: &[Pod], found: &BTreeMap<PodUid, Check>) -> Cgroups {
    let stray = pods.iter().find_map(|pod| Some((pod, found.get(&pod.uid)?.as_ref().err()?)));
    stray.map_or(Cgroups::Matched, |(pod, place)| {
        Cgroups::Unmatched(format!(
            "pod {pod} cannot be matched to a cgroup: {place}; give the kubelet and the \
                 runtime the same cgroup driver, and a cgroup root of at most three levels"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_that_runs_elsewhere_is_unmatched() {
        let pod = |name: &str| Pod {
            namespace: "shop".into(),
            name: name.into(),
            uid: PodUid(name.into()),
            ..Pod::default()
        };
        let pods = [pod("dead"), pod("found"), pod("stray")];
        let mut found = BTreeMap::from([(pods[1].uid.clone(), Ok(()))]);
        assert_eq!(verdict(&pods, &found), Cgroups::Matched);
        found.insert(pods[2].uid.clone(), Err("it is in /odd".into()));
        let why = verdict(&pods, &found).check().unwrap_err();
        assert!(why.starts_with("pod shop/stray cannot be matched to a cgroup: it is in /odd"));
    }
}

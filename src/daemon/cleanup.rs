//! Follows the kubelet's cleanup after the volumes that have left. A closed node waits for it.
//!
//! A kubelet that starts with the files of a detached volume takes it for one that needs no
//! attachment, until it has removed them. Should the volume come back before that, the kubelet
//! later drops it from `volumesInUse` ahead of the unmount, and it is detached while mounted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::{info, warn};

use super::context::Context;
use super::ports::Daemon;
use crate::host::system::uptime;
use crate::model::marks::Cleanup;
use crate::model::{Pod, PodUid, VolumeId};
use crate::objects::node;
use crate::release::Cluster;
use crate::safety::Footprint;

/// The kubelet forgets a volume a moment after it has removed the last of its files.
const SETTLE: Duration = Duration::from_secs(2);

type Footprints = BTreeMap<VolumeId, Footprint>;

/// Since when it has waited, as uptimes.
#[derive(Default)]
pub struct CleanupWait {
    volumes: BTreeMap<VolumeId, Duration>,
    without_reading: Option<Duration>,
    /// When it last saw any, or began to look.
    last_seen: Option<Duration>,
    was_overdue: bool,
}

/// Says whether the wait is over, and has that published. It reads the host only on a closed node.
pub async fn look(context: &Context) -> bool {
    let Some(own) = context.own_node() else { return false };
    let is_closed = node::has_our_taint(&own);
    // A kubelet cleans nothing up during a fault, and its disk may hang.
    let is_faulty = context.faults.borrow().first().is_some();
    let is_done = if is_closed && !is_faulty {
        let footprints = match context.machine().filter(|_| context.live.is_synced()) {
            Some(machine) => machine.footprints().await,
            None => None,
        };
        let pods = context.live.snapshot().pods;
        context.cleanup_wait.borrow_mut().is_over(footprints.as_ref(), &pods, uptime())
    } else {
        let last_seen = (!is_closed).then_some(Duration::ZERO);
        context.cleanup_wait.replace(CleanupWait { last_seen, ..CleanupWait::default() });
        !is_closed
    };
    context.set(&context.is_cleaned_up, is_done);
    is_done
}

impl CleanupWait {
    fn is_over(&mut self, footprints: Option<&Footprints>, pods: &[Pod], now: Duration) -> bool {
        match footprints {
            Some(footprints) => self.see(footprints, pods, now),
            None => _ = self.without_reading.get_or_insert(now),
        }
        let latest = self.volumes.values().chain(&self.without_reading).max();
        let is_overdue = latest.is_some_and(|since| now >= *since + Cleanup::LIMIT);
        if is_overdue && !self.was_overdue {
            let what = match self.without_reading {
                Some(_) => "the kubelet's directory cannot be read".to_owned(),
                None => format!("the kubelet still has files for {}", self.handles()),
            };
            warn!(
                "waiting no longer, although {what}: see that the CSI driver runs here. \
                 A volume that returns before those files are gone may be detached while mounted"
            );
        }
        self.was_overdue = is_overdue;
        let last_seen = self.last_seen.filter(|_| latest.is_none()).unwrap_or(now);
        self.last_seen = Some(last_seen);
        is_overdue || now >= last_seen + SETTLE
    }

    fn see(&mut self, footprints: &Footprints, pods: &[Pod], now: Duration) {
        let live: BTreeSet<&PodUid> =
            pods.iter().filter(|pod| !pod.finished).map(|pod| &pod.uid).collect();
        let has_left = |(id, it): &(&VolumeId, &Footprint)| {
            // A kubelet starts from the pods' directories. A staging record alone it never removes.
            let is_remembered = !it.pods.is_empty() || it.staged && self.volumes.contains_key(id);
            let is_wanted = it.pods.iter().any(|uid| live.contains(uid));
            id.is_csi() && it.mounts == 0 && is_remembered && !is_wanted
        };
        let since = |id: &VolumeId| (id.clone(), self.volumes.get(id).copied().unwrap_or(now));
        let volumes = footprints.iter().filter(has_left).map(|(id, _)| since(id)).collect();
        let before = std::mem::replace(&mut self.volumes, volumes);
        if before.is_empty() && !self.volumes.is_empty() {
            info!("the node stays closed until the kubelet has cleaned up {}", self.handles());
        }
        self.without_reading = None;
    }

    fn handles(&self) -> String {
        Vec::from_iter(self.volumes.keys().map(|id| &*id.handle)).join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn files(pod: Option<&str>, staged: bool, mounts: usize) -> Footprints {
        let pods = pod.map(|uid| PodUid(uid.into())).into_iter().collect();
        [(VolumeId::new("d", "a"), Footprint { pods, staged, mounts, ..Footprint::default() })]
            .into()
    }

    #[test]
    fn it_waits_for_the_pods_directory_and_then_for_the_staging_record() {
        let mut wait = CleanupWait::default();
        let (both, record) = (files(Some("old"), true, 0), files(None, true, 0));
        let none = Footprints::new();
        let readings = [(0, &both), (10, &both), (20, &record), (21, &none), (22, &none)];
        let answers = readings.map(|(at, files)| wait.is_over(Some(files), &[], SECOND * at));
        assert_eq!(answers, [false, false, false, false, true]);
    }

    #[test]
    fn only_a_volume_that_has_left_is_waited_for() {
        let is_over = |files, pods: &[Pod]| {
            let mut wait = CleanupWait::default();
            assert!(!wait.is_over(Some(&files), pods, SECOND), "they may have gone just now");
            wait.is_over(Some(&files), pods, SECOND + SETTLE)
        };
        let pod = |finished| [Pod { uid: PodUid("p".into()), finished, ..Pod::default() }];
        assert!(is_over(files(None, true, 0), &[]), "a record from long ago");
        assert!(is_over(files(Some("p"), true, 2), &[]), "still mounted");
        assert!(is_over(files(Some("p"), true, 0), &pod(false)), "a kept pod, after the boot");
        assert!(!is_over(files(Some("p"), true, 0), &pod(true)));
        assert!(!is_over(files(Some("other"), false, 0), &pod(false)));
    }

    #[test]
    fn neither_files_that_stay_nor_a_missing_reading_close_a_node_for_ever() {
        for reading in [Some(files(Some("old"), true, 0)), None] {
            let mut wait = CleanupWait::default();
            let times = [SECOND, Cleanup::LIMIT, Cleanup::LIMIT + SECOND];
            assert_eq!(
                times.map(|now| wait.is_over(reading.as_ref(), &[], now)),
                [false, false, true]
            );
        }
    }
}

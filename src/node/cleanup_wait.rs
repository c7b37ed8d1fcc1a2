//! How long a tainted node waits for the kubelet's cleanup. It takes no readings of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::{info, warn};
use unmoor_core::model::reopening::Awaited;
use unmoor_core::model::{Pod, PodUid, VolumeId};
use unmoor_core::safety::Footprint;

/// The kubelet forgets a volume a moment after it has removed the last of its files.
const SETTLE: Duration = Duration::from_secs(2);

type Footprints = BTreeMap<VolumeId, Footprint>;

/// When the wait for each pending thing began, as uptimes.
#[derive(Default)]
pub struct CleanupWait {
    volumes: BTreeMap<VolumeId, Duration>,
    without_reading: Option<Duration>,
    /// Since when the API server still lists pods or volumes from before the machine's power-off.
    with_leftovers: Option<Duration>,
    /// When anything was last pending, or else the time of the first check.
    last_seen: Option<Duration>,
    was_overdue: bool,
}

pub struct CleanupReading<'a> {
    pub footprints: Option<&'a Footprints>,
    pub pods: &'a [Pod],
    pub has_leftovers: bool,
    pub can_correct: bool,
}

impl CleanupReading<'_> {
    fn awaited(&self) -> Awaited {
        let has_driver = self.pods.iter().any(|pod| pod.serves_storage && !pod.finished);
        match self.footprints {
            _ if !self.can_correct => Awaited::CleanupWithoutAgent,
            Some(_) if !has_driver => Awaited::AbsentDriver,
            _ => Awaited::Cleanup,
        }
    }
}

impl CleanupWait {
    /// For a node that has been open, so that nothing was pending until it closed.
    pub fn after_open() -> Self {
        Self { last_seen: Some(Duration::ZERO), ..Self::default() }
    }

    pub fn is_over(&mut self, reading: &CleanupReading, now: Duration) -> bool {
        match reading.footprints {
            Some(footprints) => self.see(footprints, reading.pods, now),
            None => _ = self.without_reading.get_or_insert(now),
        }
        self.with_leftovers = reading.has_leftovers.then(|| self.with_leftovers.unwrap_or(now));
        let waits = self.volumes.values().chain(&self.without_reading).chain(&self.with_leftovers);
        let latest = waits.max();
        let is_overdue =
            latest.is_some_and(|since| !reading.awaited().keeps_closed(now.saturating_sub(*since)));
        if is_overdue && !self.was_overdue {
            let what = match self.without_reading {
                Some(_) => "the kubelet's directory cannot be read".to_owned(),
                None if self.volumes.is_empty() => "pods or volumes have yet to go".to_owned(),
                None => format!("the kubelet still has files for {}", self.handles()),
            };
            if reading.can_correct {
                info!("waiting no longer, although {what}: the taint may keep the driver out");
            } else {
                warn!(
                    "waiting no longer, although {what}: see that the CSI driver runs here. \
                     If a volume returns before those files are gone, restart the kubelet"
                );
            }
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
            // A kubelet starts from the pods' directories. It never removes a lone staging record.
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

    /// A node whose kubelet cannot be restarted, so that the longest wait applies.
    fn reading<'a>(footprints: Option<&'a Footprints>, pods: &'a [Pod]) -> CleanupReading<'a> {
        CleanupReading { footprints, pods, has_leftovers: false, can_correct: false }
    }

    /// After how many seconds the taint is removed, if `reading` never changes.
    fn wait_with(reading: &CleanupReading) -> Option<u64> {
        let mut wait = CleanupWait::default();
        (0..1000).find(|seconds| wait.is_over(reading, Duration::from_secs(*seconds)))
    }

    #[test]
    fn it_waits_for_the_pods_directory_and_then_for_the_staging_record() {
        let mut wait = CleanupWait::default();
        let (both, record) = (files(Some("old"), true, 0), files(None, true, 0));
        let none = Footprints::new();
        let readings = [(0, &both), (10, &both), (20, &record), (21, &none), (22, &none)];
        let answers =
            readings.map(|(at, files)| wait.is_over(&reading(Some(files), &[]), SECOND * at));
        assert_eq!(answers, [false, false, false, false, true]);
    }

    #[test]
    fn only_a_volume_that_has_left_is_waited_for() {
        let is_over = |files, pods: &[Pod]| {
            let mut wait = CleanupWait::default();
            assert!(
                !wait.is_over(&reading(Some(&files), pods), SECOND),
                "they may have gone just now"
            );
            wait.is_over(&reading(Some(&files), pods), SECOND + SETTLE)
        };
        let pod = |finished| [Pod { uid: PodUid("p".into()), finished, ..Pod::default() }];
        assert!(is_over(files(None, true, 0), &[]), "a record from long ago");
        assert!(is_over(files(Some("p"), true, 2), &[]), "still mounted");
        assert!(is_over(files(Some("p"), true, 0), &pod(false)), "a kept pod, after the boot");
        assert!(!is_over(files(Some("p"), true, 0), &pod(true)));
        assert!(!is_over(files(Some("other"), false, 0), &pod(false)));
    }

    #[test]
    fn a_driver_is_not_waited_for_behind_a_taint_that_may_keep_it_out() {
        let left = files(Some("old"), true, 0);
        let driver = |finished| [Pod { serves_storage: true, finished, ..Pod::default() }];
        let wait = |footprints, pods: &[Pod]| {
            wait_with(&CleanupReading { can_correct: true, ..reading(footprints, pods) })
        };
        assert_eq!(wait(Some(&left), &[]), Some(0));
        assert_eq!(wait(Some(&left), &driver(true)), Some(0), "a graceful shutdown ended it");
        assert_eq!(wait(Some(&left), &driver(false)), Some(30), "it may lack the network's pod");
        assert_eq!(wait(None, &[]), Some(30), "its pods are not known either");
    }

    #[test]
    fn the_pods_of_a_machine_that_died_may_need_that_driver_too() {
        let (none, driver) = (Footprints::new(), [Pod { serves_storage: true, ..Pod::default() }]);
        let waits = [false, true].map(|has_leftovers| {
            wait_with(&CleanupReading {
                has_leftovers,
                can_correct: true,
                ..reading(Some(&none), &driver)
            })
        });
        assert_eq!(waits, [Some(2), Some(30)]);
    }

    #[test]
    fn a_kubelet_that_cannot_be_restarted_gets_longer_but_not_for_ever() {
        for found in [Some(files(Some("old"), true, 0)), None] {
            assert_eq!(wait_with(&reading(found.as_ref(), &[])), Some(300));
        }
    }
}

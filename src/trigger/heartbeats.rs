//! The kubelets' Leases on the controller's own clock: who is silent, and whether that means
//! anything. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::brakes::storm::{LATELY, NodeCount};

/// A kubelet renews its Lease four times in its duration, which is 40 s unless it is set.
const USUAL_INTERVAL: Duration = Duration::from_secs(10);
/// By how much a renewal may be late and still have been on schedule.
const JITTER: Duration = Duration::from_secs(1);
/// At a cold start every worker reads off, and takes this long at most to come up.
const COLD_START: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Heartbeats {
    beats: BTreeMap<String, Heartbeat>,
    /// The last moment of an outage or a storm. None while the watch is broken.
    doubted: Option<Instant>,
}

#[derive(Debug)]
struct Heartbeat {
    lease: SeenLease,
    /// When this version was first seen.
    since: Instant,
    /// It was seen to replace another.
    is_renewal: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SeenLease {
    pub version: String,
    pub duration: Duration,
    /// By its own date, which is of the node's clock and decides nothing about that node.
    pub is_old: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Silence {
    pub lease: String,
    pub length: Duration,
}

impl Heartbeat {
    fn interval(&self) -> Duration {
        USUAL_INTERVAL.max(self.lease.duration / 4)
    }

    fn is_silent(&self, now: Instant) -> bool {
        now - self.since >= self.interval() * 3 / 2
    }

    fn is_long_gone(&self, now: Instant) -> bool {
        (self.lease.is_old && !self.is_renewal) || now - self.since >= LATELY
    }
}

impl Heartbeats {
    /// Nothing is known until the Leases have been listed again.
    pub fn watch_broke(&mut self) {
        *self = Self::default();
    }

    /// Every Lease has been seen, and changes follow.
    pub fn listed(&mut self, now: Instant) {
        self.doubted = Some(now);
    }

    pub fn is_watching(&self) -> bool {
        self.doubted.is_some()
    }

    pub fn see(&mut self, node: &str, lease: SeenLease, now: Instant) {
        let before = self.beats.get(node);
        if before.is_none_or(|before| before.lease.version != lease.version) {
            let is_renewal = before.is_some();
            self.beats.insert(node.to_owned(), Heartbeat { lease, since: now, is_renewal });
        }
    }

    pub fn forget(&mut self, node: &str) {
        self.beats.remove(node);
    }

    /// To be called about once a second. Nodes come back from a storm one by one, as from an outage.
    pub fn note_storm(&mut self, limit: u32, now: Instant) -> Result<(), String> {
        let calm = self.count(now, |beat| beat.is_silent(now)).is_calm(limit);
        self.doubted = self.doubted.map(|before| if calm.is_ok() { before } else { now });
        calm
    }

    pub fn has_lease(&self, node: &str) -> bool {
        self.beats.contains_key(node)
    }

    /// Its kubelet was seen to renew, and the next renewal is not overdue.
    pub fn is_renewing(&self, node: &str, now: Instant) -> bool {
        self.beats.get(node).is_some_and(|beat| beat.is_renewal && !beat.is_silent(now))
    }

    pub fn silence(&self, node: &str, now: Instant) -> Option<Silence> {
        let beat = self.beats.get(node).filter(|beat| self.is_watching() && beat.is_silent(now))?;
        Some(Silence { lease: beat.lease.version.clone(), length: now - beat.since })
    }

    /// Another node that was heard after `since`, and is silent now.
    pub fn other_silenced(&self, node: &str, since: Instant, now: Instant) -> Option<&str> {
        let has_stopped = |beat: &Heartbeat| {
            beat.is_renewal && beat.since + beat.interval() >= since && beat.is_silent(now)
        };
        let found = self.beats.iter().find(|(name, beat)| *name != node && has_stopped(beat));
        found.map(|(name, _)| name.as_str())
    }

    /// Whether this node's silence is its own. Another node counts as well only once it has renewed
    /// after this one should have, so a shared cause shows before the first node is touched.
    pub fn may_act(&self, node: &str, storm_limit: u32, now: Instant) -> Result<(), String> {
        let (Some(doubted), Some(own)) = (self.doubted, self.beats.get(node)) else {
            return Err("the controller cannot watch the Leases".into());
        };
        if !(own.is_renewal && own.since > doubted) && now - doubted < COLD_START {
            return Err("it has not been heard since an outage, a storm or the controller's \
                start, so it gets 10 minutes to come up"
                .into());
        }
        self.count(now, |beat| beat.is_silent(now)).is_calm(storm_limit)?;
        let missed = own.since + own.interval() + JITTER;
        let unheard = self.count(now, |beat| beat.since < missed || beat.is_silent(now));
        unheard
            .is_calm(storm_limit)
            .map_err(|_| "other nodes have yet to show that they are up".into())
    }

    fn count(&self, now: Instant, is_troubled: impl Fn(&Heartbeat) -> bool) -> NodeCount {
        let troubled = self.beats.iter().filter(|(_, beat)| is_troubled(beat));
        let troubled = troubled.map(|(name, beat)| (name.clone(), !beat.is_long_gone(now)));
        NodeCount::of_silent(self.beats.len(), troubled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Cluster {
        beats: Heartbeats,
        start: Instant,
        second: u64,
        size: u64,
    }

    impl Cluster {
        fn of(size: u64) -> Self {
            let mut cluster =
                Self { beats: Heartbeats::default(), start: Instant::now(), second: 0, size };
            cluster.list();
            cluster
        }

        fn now(&self) -> Instant {
            self.start + Duration::from_secs(self.second)
        }

        fn renew(&mut self, node: u64) {
            let lease = SeenLease { version: self.second.to_string(), ..SeenLease::default() };
            self.beats.see(&node.to_string(), lease, self.now());
        }

        fn list(&mut self) {
            (0..self.size).for_each(|node| self.renew(node));
            self.beats.listed(self.now());
        }

        /// Node N renews in each second that ends in N. Gives the first second in which node 0
        /// could be acted on.
        fn run(&mut self, seconds: u64, is_up: impl Fn(u64) -> bool) -> Option<u64> {
            let mut first = None;
            for _ in 0..seconds {
                self.second += 1;
                let due = self.second % 10;
                (0..self.size)
                    .filter(|it| it % 10 == due && is_up(*it))
                    .for_each(|it| self.renew(it));
                let now = self.now();
                let _ = self.beats.note_storm(3, now);
                let acts = self.beats.silence("0", now).is_some()
                    && self.beats.may_act("0", 3, now).is_ok();
                first = first.or(acts.then_some(self.second));
            }
            first
        }
    }

    #[test]
    fn one_silent_node_is_acted_on_once_the_others_have_been_heard() {
        for (size, second) in [(2, 45), (10, 47), (100, 50)] {
            let mut cluster = Cluster::of(size);
            assert_eq!(cluster.run(30, |_| true), None);
            assert_eq!(cluster.run(60, |node| node != 0), Some(second), "{size}");
        }
    }

    #[test]
    fn the_first_node_of_a_power_failure_is_not_taken_for_the_only_one() {
        for size in [2, 3, 10, 100] {
            let mut cluster = Cluster::of(size);
            cluster.run(39, |_| true);
            assert_eq!(cluster.run(300, |_| false), None, "{size}");
        }
    }

    #[test]
    fn the_last_node_back_from_a_storm_or_an_outage_gets_ten_minutes() {
        let mut cluster = Cluster::of(10);
        cluster.run(30, |_| true);
        cluster.run(70, |_| false);
        assert_eq!(cluster.run(1000, |node| node != 0), Some(706));

        let mut cluster = Cluster::of(10);
        cluster.run(30, |_| true);
        cluster.beats.watch_broke();
        assert_eq!(cluster.beats.silence("0", cluster.now() + COLD_START), None);
        cluster.list();
        assert_eq!(cluster.run(1000, |node| node != 0), Some(630));
    }

    #[test]
    fn nodes_that_died_long_ago_make_no_storm() {
        let mut cluster = Cluster::of(20);
        for node in 20..25 {
            let lease = SeenLease { is_old: true, ..SeenLease::default() };
            cluster.beats.see(&node.to_string(), lease, cluster.now());
        }
        cluster.run(30, |_| true);
        assert!(cluster.run(30, |node| node != 0).is_some());
    }

    #[test]
    fn a_kubelet_that_renews_less_often_is_given_longer() {
        let mut cluster = Cluster::of(1);
        let (duration, now) = (Duration::from_secs(120), cluster.now());
        cluster.beats.see("slow", SeenLease { duration, ..SeenLease::default() }, now);
        assert_eq!(cluster.beats.silence("slow", now + Duration::from_secs(44)), None);
        assert!(cluster.beats.silence("slow", now + Duration::from_secs(45)).is_some());
    }
}

//! Divides the time until the deadline among the stages of a release.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::plan::Stage;

const LONGEST_RESERVE: Duration = Duration::from_secs(30);
const LONGEST_STALL: Duration = Duration::from_secs(8);
/// What a later stage needs on top of its pods' grace.
const STAGE_OVERHEAD: Duration = Duration::from_secs(5);
/// Caps every duration that comes from outside, so that no sum overflows.
pub const LONGEST_TIME: Duration = Duration::from_secs(24 * 3600);

pub struct Schedule {
    pub start: Instant,
    time: Duration,
    /// The node may go down at the deadline, so a pod's grace has to fit.
    cuts_grace: bool,
    longest_grace: BTreeMap<Stage, Duration>,
}

impl Schedule {
    pub fn new(start: Instant, time: Duration, cuts_grace: bool) -> Self {
        Self { start, time: time.min(LONGEST_TIME), cuts_grace, longest_grace: BTreeMap::new() }
    }

    pub fn expect(&mut self, stage: Stage, grace: Duration) {
        let longest = self.longest_grace.entry(stage).or_default();
        *longest = grace.clamp(*longest, LONGEST_TIME);
    }

    pub fn deadline(&self) -> Instant {
        let graces: Duration = self.longest_grace.values().sum();
        self.start + self.time + if self.cuts_grace { Duration::ZERO } else { graces }
    }

    /// How long another party may show no progress before the release goes on without it.
    pub fn stall_timeout(&self) -> Duration {
        (self.time / 5).clamp(Duration::from_secs(1), LONGEST_STALL)
    }

    /// How long a kubelet in its graceful shutdown may fail to answer.
    pub fn longest_silence(&self) -> Duration {
        self.time / 3
    }

    /// A pod's own grace, cut to what its stage has left. Never zero, which would skip SIGTERM.
    pub fn grace(&self, stage: Stage, own: Duration, now: Instant) -> Duration {
        let left = self.stop_by(stage).map_or(LONGEST_TIME, |by| by.saturating_duration_since(now));
        own.min(left).max(Duration::from_secs(1))
    }

    /// Whether a pod that begins to stop any later would have its grace cut.
    pub fn is_last_call(&self, stage: Stage, grace: Duration, now: Instant) -> bool {
        self.is_due(stage, now + grace.min(LONGEST_TIME))
    }

    /// Whether the stage has used up its time, and must not hold up the next.
    pub fn is_over(&self, stage: Stage, now: Instant) -> bool {
        self.stop_by(stage).is_some_and(|by| now >= by + self.reserve() / 3)
    }

    /// Whether the stage's pods should have stopped, so that any more waiting delays later stages.
    pub fn is_due(&self, stage: Stage, now: Instant) -> bool {
        self.stop_by(stage).is_some_and(|by| now >= by)
    }

    /// How long a driver may still take, so that there is time to unmount and detach without it.
    pub fn left_for_driver(&self, now: Instant) -> Duration {
        self.deadline().saturating_duration_since(now + self.reserve() / 2)
    }

    /// The time before the deadline that is kept for unmounting and detaching.
    fn reserve(&self) -> Duration {
        (self.time / 2).min(LONGEST_RESERVE)
    }

    fn stop_by(&self, stage: Stage) -> Option<Instant> {
        let for_stopping = self.time - self.reserve();
        let later = || self.longest_grace.iter().filter(|(other, _)| **other > stage);
        let fair_share = for_stopping / (later().count() as u32 + 1);
        let set_aside: Duration =
            later().map(|(_, grace)| (*grace + STAGE_OVERHEAD).min(fair_share)).sum();
        self.cuts_grace.then(|| self.start + for_stopping.saturating_sub(set_aside))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Wave;

    const FIRST: Stage = Stage { wave: Wave::First, stays: false };

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn grace_is_cut_only_to_leave_time_and_never_to_zero() {
        let start = Instant::now();
        let schedule = Schedule::new(start, seconds(180), true);
        assert_eq!(schedule.grace(FIRST, seconds(30), start), seconds(30));
        assert_eq!(schedule.grace(FIRST, seconds(600), start), seconds(150));
        assert_eq!(schedule.grace(FIRST, seconds(600), start + seconds(179)), seconds(1));
        assert_eq!(schedule.grace(FIRST, Duration::ZERO, start), seconds(1));
    }

    #[test]
    fn a_later_stage_gets_what_it_needs_up_to_a_fair_share() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start, seconds(180), true);
        schedule.expect(Stage::LAST, seconds(10));
        assert_eq!(schedule.grace(FIRST, seconds(600), start), seconds(135));
        schedule.expect(Stage::LAST, Duration::MAX);
        assert_eq!(schedule.grace(FIRST, seconds(600), start), seconds(75));
        assert_eq!(schedule.deadline(), start + seconds(180));
    }

    #[test]
    fn a_node_that_stays_up_gives_every_pod_its_whole_grace() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start, seconds(180), false);
        schedule.expect(FIRST, seconds(600));
        assert_eq!(schedule.grace(FIRST, seconds(600), start), seconds(600));
        assert_eq!(schedule.deadline(), start + seconds(780));
        assert!(!schedule.is_over(FIRST, start + seconds(779)));
    }
}

//! Whether the scans followed each other closely enough to count as continuous. Pure.

use std::time::Duration;

use tokio::time::Instant;

/// A scan may always be this late.
const SLACK: Duration = Duration::from_secs(2);

pub struct Watch {
    interval: Duration,
    /// When the last scan ended, and how long the quickest took.
    last: Option<(Instant, Duration)>,
}

impl Watch {
    pub fn every(interval: Duration) -> Self {
        Self { interval, last: None }
    }

    /// Notes a scan, and returns whether it ended too late, as after an outage, stall or SIGSTOP.
    pub fn was_broken(&mut self, began: Instant, ended: Instant) -> bool {
        let took = ended - began;
        let (previous, quickest) = self.last.unwrap_or((ended, took));
        self.last = Some((ended, quickest.min(took)));
        let unseen = (ended - previous).saturating_sub(self.interval);
        unseen > SLACK.max(self.interval / 2) + 3 * quickest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gap_beyond_the_interval_and_a_usual_look_breaks_it() {
        let (start, mut watch) = (Instant::now(), Watch::every(Duration::from_secs(10)));
        let at = |seconds| start + Duration::from_secs(seconds);
        let looks = [(0, 1), (11, 13), (23, 50), (60, 61), (200, 201), (211, 212)];
        let broken = looks.map(|(began, ended)| watch.was_broken(at(began), at(ended)));
        assert_eq!(broken, [false, false, true, false, true, false]);
    }
}

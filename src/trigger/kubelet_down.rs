//! The kubelet is down once the Node is not Ready and the kubelet does not answer, both without a
//! break, for the configured time. Pure; times are uptimes.

use std::time::Duration;

use super::FaultState;
use crate::safety::Kubelet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// The API server is out of reach, so the Node's state is old.
    Stale,
    Ready,
    NotReady(Kubelet),
}

#[derive(Debug)]
pub struct Timer {
    after: Duration,
    since: Option<Duration>,
    fired: Option<String>,
}

impl Timer {
    pub fn new(after: Duration) -> Self {
        Self { after, since: None, fired: None }
    }

    pub fn observe(&mut self, reading: Reading, now: Duration) -> FaultState {
        match reading {
            Reading::Ready | Reading::NotReady(Kubelet::Answering) => {
                *self = Self::new(self.after);
                return FaultState::Clear;
            }
            Reading::Stale => self.since = None,
            Reading::NotReady(kubelet) => {
                let since = *self.since.get_or_insert(now);
                if now.saturating_sub(since) >= self.after {
                    self.fired.get_or_insert_with(|| describe(kubelet, self.after));
                }
            }
        }
        self.fired.clone().map_or(FaultState::Unsure, FaultState::Fault)
    }
}

fn describe(kubelet: Kubelet, after: Duration) -> String {
    let what = match kubelet {
        Kubelet::Absent => "the kubelet is not running",
        _ => "the kubelet or the container runtime does not answer",
    };
    format!("{what}, and the node has not been Ready for {}", humantime::format_duration(after))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOWN: Reading = Reading::NotReady(Kubelet::Absent);

    fn last_state(readings: &[(u64, Reading)]) -> FaultState {
        let mut timer = Timer::new(Duration::from_secs(60));
        let states =
            readings.iter().map(|(at, read)| timer.observe(*read, Duration::from_secs(*at)));
        states.collect::<Vec<_>>().pop().unwrap()
    }

    #[test]
    fn it_fires_after_the_wait_and_outlasts_an_api_outage() {
        assert_eq!(last_state(&[(0, DOWN), (59, DOWN)]), FaultState::Unsure);
        assert_eq!(
            last_state(&[(0, DOWN), (60, DOWN), (61, Reading::Stale)]),
            FaultState::Fault(
                "the kubelet is not running, and the node has not been Ready for 1m".into()
            )
        );
    }

    #[test]
    fn kubelet_blip() {
        assert_eq!(last_state(&[(0, DOWN), (20, Reading::Ready)]), FaultState::Clear);
    }

    #[test]
    fn short_outages_never_add_up() {
        for pause in [Reading::Ready, Reading::NotReady(Kubelet::Answering), Reading::Stale] {
            let readings = [(0, DOWN), (50, DOWN), (51, pause), (52, DOWN), (110, DOWN)];
            assert_eq!(last_state(&readings), FaultState::Unsure, "{pause:?}");
        }
    }

    #[test]
    fn a_kubelet_that_answers_clears_it_before_the_node_is_ready() {
        let back = Reading::NotReady(Kubelet::Answering);
        assert_eq!(last_state(&[(0, DOWN), (60, DOWN), (70, back)]), FaultState::Clear);
    }
}

//! The note of a shutdown under way, by which agent and guard share one deadline and one outcome.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::warn_of;
use crate::host::system::RunDir;

const FILE: &str = "shutdown.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    /// As an uptime.
    pub started: Duration,
    /// A release has run to its end, whatever it achieved.
    pub finished: bool,
}

impl Marker {
    pub fn read(run: &RunDir) -> Option<Self> {
        run.read_json(FILE)
    }

    /// The marker that another process left, or else a new one.
    pub fn join(run: &RunDir, started: Duration) -> Self {
        Self::read(run).unwrap_or_else(|| Self { started, finished: false }.write(run))
    }

    pub fn finish(self, run: &RunDir) {
        Self { finished: true, ..self }.write(run);
    }

    /// Removes the marker of a shutdown that was known to be off at `moment`. A later one stays.
    pub fn clear_before(run: &RunDir, moment: Duration) {
        if Self::read(run).is_some_and(|marker| marker.started < moment) {
            warn_of(run.remove(FILE));
        }
    }

    fn write(self, run: &RunDir) -> Self {
        // A full /run must not stop the release. At worst the other process runs it again.
        warn_of(run.write_json(FILE, &self));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latecomer_inherits_the_start_and_a_stale_answer_clears_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let run = RunDir::at(dir.path());
        let at = Duration::from_secs;
        Marker::join(&run, at(10)).finish(&run);
        assert_eq!(Marker::join(&run, at(50)), Marker { started: at(10), finished: true });

        Marker::clear_before(&run, at(9));
        assert!(Marker::read(&run).is_some());
        Marker::clear_before(&run, at(11));
        assert_eq!(Marker::join(&run, at(50)), Marker { started: at(50), finished: false });
    }
}

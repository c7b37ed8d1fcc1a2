//! The shutdown that logind has scheduled, and whether it is a reboot that was called off.

use std::time::{Duration, SystemTime};

use super::RunDir;

/// This file exists while logind still shows a reboot that was cancelled.
pub const LEFTOVER: &str = "leftover-reboot";
/// As logind names its actions, and systemd its targets.
pub const REBOOTS: [&str; 3] = ["reboot", "kexec", "soft-reboot"];

/// logind's `ScheduledShutdown`.
#[derive(Debug, PartialEq, Eq)]
pub struct Schedule {
    pub action: String,
    /// Time since the Unix epoch.
    pub due: Duration,
}

impl Schedule {
    /// For how long a reboot has been due. `None` for another action, or one that is yet to come.
    pub fn reboot_overdue(&self, now: SystemTime) -> Option<Duration> {
        let overdue = now.duration_since(SystemTime::UNIX_EPOCH).ok()?.checked_sub(self.due);
        overdue.filter(|_| REBOOTS.contains(&self.action.as_str()))
    }

    /// Records whether this is a stale reboot. Call it only if no shutdown was under way at some
    /// moment after the schedule was read.
    ///
    /// logind keeps the entry of a reboot that failed or was cancelled, and the power button does
    /// not replace it. So such an entry says nothing about the next shutdown.
    pub fn note_as_past(&self, run: &RunDir) -> anyhow::Result<()> {
        match self.reboot_overdue(SystemTime::now()) {
            Some(_) => run.write(LEFTOVER, ""),
            None => run.remove(LEFTOVER),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(action: &str, micros: u64) -> Schedule {
        Schedule { action: action.into(), due: Duration::from_micros(micros) }
    }

    #[test]
    fn a_reboot_that_is_only_scheduled_is_not_the_present_shutdown() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_micros(1000);
        let overdue = |action, due| schedule(action, due).reboot_overdue(now);
        assert_eq!(overdue("reboot", 0), Some(Duration::from_micros(1000)));
        assert_eq!(overdue("kexec", 900), Some(Duration::from_micros(100)));
        for (action, due) in [("reboot", 1001), ("poweroff", 0), ("dry-reboot", 0), ("", u64::MAX)]
        {
            assert_eq!(overdue(action, due), None, "{action} at {due}");
        }
    }

    #[test]
    fn a_reboot_that_was_called_off_is_noted_until_logind_forgets_it() {
        let dir = tempfile::tempdir().unwrap();
        let run = RunDir::at(dir.path());
        schedule("reboot", 0).note_as_past(&run).unwrap();
        assert!(run.path(LEFTOVER).exists());
        schedule("", u64::MAX).note_as_past(&run).unwrap();
        assert!(!run.path(LEFTOVER).exists());
    }
}

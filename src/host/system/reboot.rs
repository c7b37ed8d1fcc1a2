//! Whether the shutdown that is under way is a reboot.
//!
//! PID 1 has no job while logind waits for delay locks, so until then only logind knows. From
//! systemd 257, logind reports the action. From 251, it shows even an immediate shutdown as
//! `ScheduledShutdown`, with the time 0. Before that it shows only one that really was scheduled.
//! Its journal entry comes after the delay, and its file under `/run` is only for scheduled ones.

use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};

use super::logind::Logind;
use super::schedule::{LEFTOVER, REBOOTS};
use super::{RunDir, systemd};

/// Long enough to ask PID 1 directly after the bus has failed to answer.
const LIMIT: Duration = Duration::from_secs(6);
const AT_ONCE_LIMIT: Duration = Duration::from_secs(1);
/// logind's timer may be 250 ms late. It then drops its schedule if another shutdown has begun.
const TIMER_SLACK: Duration = Duration::from_millis(300);

const OTHER_ENDS: [&str; 3] = ["poweroff", "halt", "exit"];

/// True only if logind or systemd says so. An unknown kind of shutdown counts as a power-off.
///
/// Pod deletion waits for the answer, so the open connection, `holds_lock`, is tried first.
pub async fn is_reboot(holds_lock: Option<Logind>) -> bool {
    let at_once = async |logind: Logind| {
        let (jobs, delayed) =
            tokio::try_join!(systemd::jobs_on(logind.bus()), delays_reboot(&logind))?;
        anyhow::Ok(queued_end_is_reboot(&jobs).unwrap_or(delayed))
    };
    let reading = async {
        if let Some(logind) = holds_lock
            && let Ok(Ok(is_reboot)) = timeout(AT_ONCE_LIMIT, at_once(logind)).await
        {
            return Ok(is_reboot);
        }
        // What PID 1 has queued happens first, whatever logind is waiting to do.
        let jobs = systemd::jobs().await.unwrap_or_default();
        match queued_end_is_reboot(&jobs) {
            Some(is_reboot) => Ok(is_reboot),
            None => delays_reboot(&Logind::connect().await?).await,
        }
    };
    let reading = timeout(LIMIT, reading).await.unwrap_or_else(|late| Err(late.into()));
    reading.unwrap_or_else(|error| {
        tracing::warn!("cannot tell a reboot from a power-off, so it is a power-off: {error:#}");
        false
    })
}

/// `None` if no shutdown target is queued. Two can be, and either may win, so all must be reboots.
fn queued_end_is_reboot(jobs: &[systemd::Job]) -> Option<bool> {
    let starts = jobs.iter().filter(|job| job.kind == "start");
    let targets = starts.filter_map(|job| job.unit.strip_suffix(".target"));
    let ends = targets.filter(|it| REBOOTS.contains(it) || OTHER_ENDS.contains(it));
    ends.map(|end| REBOOTS.contains(&end)).reduce(|one, other| one && other)
}

async fn delays_reboot(logind: &Logind) -> anyhow::Result<bool> {
    let (action, schedule) = tokio::join!(logind.delayed_action(), logind.schedule());
    if let Ok(action) = action {
        return Ok(action.is_some_and(|action| REBOOTS.contains(&action.as_str())));
    }
    let schedule = schedule?;
    let Some(overdue) = schedule.reboot_overdue(SystemTime::now()) else { return Ok(false) };
    sleep(TIMER_SLACK.saturating_sub(overdue)).await;
    Ok(logind.schedule().await? == schedule
        && logind.is_preparing().await?
        && !RunDir::host().path(LEFTOVER).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queued(jobs: &[(&str, &str)]) -> Option<bool> {
        let job =
            |&(unit, kind): &(&str, &str)| systemd::Job { unit: unit.into(), kind: kind.into() };
        queued_end_is_reboot(&jobs.iter().map(job).collect::<Vec<_>>())
    }

    #[test]
    fn a_queued_reboot_counts_only_if_no_other_end_is_queued() {
        for target in ["reboot.target", "kexec.target", "soft-reboot.target"] {
            assert_eq!(queued(&[("shutdown.target", "start"), (target, "start")]), Some(true));
            assert_eq!(queued(&[(target, "start"), ("poweroff.target", "start")]), Some(false));
            assert_eq!(queued(&[(target, "stop"), ("basic.target", "stop")]), None);
        }
        assert_eq!(queued(&[("halt.target", "start")]), Some(false));
        assert_eq!(queued(&[("reboot.service", "start")]), None);
    }
}

//! Stops the kubelet's unit, and starts again only what unmoor itself stopped.

use std::time::Duration;

use anyhow::ensure;
use nix::sys::signal::Signal;

use super::logind::Logind;
use super::{RunDir, systemd};

/// The file of units that unmoor stopped, one per line. A reboot clears it, and starts them anyway.
const NOTE: &str = "stopped-units";
const POLITE_WAIT: Duration = Duration::from_secs(2);
const KILLED_WAIT: Duration = Duration::from_secs(10);

/// Whether the kubelet is in its graceful node shutdown. It holds a delay lock only if that feature
/// is on, starts when logind announces a shutdown, and drops the lock when it is done.
pub async fn kubelet_shuts_down() -> anyhow::Result<bool> {
    let logind = Logind::connect().await?;
    Ok(logind.is_preparing().await? && logind.is_delayed_by("kubelet").await?)
}

/// Returns once the unit is down and systemd will not restart it, and says whether unmoor will.
pub async fn stop_kubelet_unit(unit: &str) -> anyhow::Result<bool> {
    let run = RunDir::host();
    let noted = run.read(NOTE).unwrap_or_default();
    let is_noted = noted.lines().any(|line| line == unit);
    if !systemd::is_alive(unit).await? {
        return Ok(is_noted);
    }
    // Record the unit first, so that the kubelet is started again even if unmoor is killed here.
    if !is_noted {
        run.write(NOTE, &format!("{noted}{unit}\n"))?;
    }
    tracing::warn!(unit, "stopping the kubelet");
    systemd::stop(unit).await?;
    if !systemd::wait_until_dead(unit, POLITE_WAIT).await? {
        // This fails when the process has just ended, which the wait then sees.
        let killed = systemd::signal(unit, Signal::SIGKILL).await;
        if !systemd::wait_until_dead(unit, KILLED_WAIT).await? {
            killed?;
            ensure!(!systemd::is_alive(unit).await?, "{unit} is still running after SIGKILL");
        }
    }
    Ok(true)
}

pub fn has_stopped_units(run: &RunDir) -> bool {
    run.path(NOTE).exists()
}

/// Undoes [`stop_kubelet_unit`], whichever process called it.
pub async fn start_stopped_units(run: &RunDir) -> anyhow::Result<()> {
    let Some(noted) = run.read(NOTE) else { return Ok(()) };
    for unit in noted.lines() {
        systemd::start(unit).await?;
        tracing::info!(unit, "started the kubelet again");
    }
    run.remove(NOTE)
}

//! Shutdowns that go around logind, kill the agent, or find the cluster already gone.

use anyhow::{Result, bail, ensure};

use super::broken::{IMPATIENT, STOP_KUBELET};
use super::shutdown::{DEADLINE, POWEROFF, await_prompt_power_off, await_release};
use super::{Scenario, scenario};
use crate::cluster::{Backend, Order};
use crate::journal::{Fact, PodState};
use crate::paths;
use crate::stage::Stage;
use crate::stage::workload::{stubborn, writer};
use crate::worker::Worker;

pub const ALL: &[Scenario] = &[
    scenario("bypass-logind", bypass_logind, "systemctl start poweroff.target"),
    scenario("half-revoked", half_revoked, "the same, and then a restart of the kubelet"),
    scenario("kubelet-graceful", kubelet_graceful, "the kubelet's graceful shutdown is on"),
    scenario("agent-killed", agent_killed, "the agent gets SIGKILL during a release"),
    scenario("logind-restart", logind_restart, "logind and the bus restart; later, a shutdown"),
    scenario("cancelled", cancelled, "the shutdown is called off"),
    scenario(
        "shutdown-in-fault",
        shutdown_in_fault,
        "two shutdown requests during a fault release",
    ),
    scenario("cluster-off", cluster_off, "the API server goes first"),
    scenario("workers-first", workers_first, "both workers and the attacher go at once"),
    scenario("last-worker", last_worker, "the only worker goes, and the attacher with it"),
    scenario("upgrade", upgrade, "the chart is upgraded at rest, and during a release"),
    scenario(
        "upgrade-in-place",
        upgrade_in_place,
        "from the last release; then the guard releases",
    ),
    scenario("host-unit", host_unit, "poweroff, with the host unit in place of the DaemonSet"),
];

pub const BYPASS_LOGIND: &str = "systemctl start poweroff.target";
/// Behind the guard's stop, the restart would end only once the network has gone.
pub const RESTART_KUBELET: &str = "systemctl restart --no-block kubelet";
pub const KILL_AGENT: &str = "kill -KILL $(pgrep -f '^/unmoor agent')";

fn bypass_logind(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    stage.ready(&[])?;
    go_down_through_the_guard(stage)
}

fn go_down_through_the_guard(stage: &mut Stage) -> Result<()> {
    stage.go_down(BYPASS_LOGIND)?;
    await_release(stage)?;
    stage.await_record(&[("by", "guard")]).map(drop)
}

/// systemd drops the power-off, and goes on to stop the runtime and the network.
fn half_revoked(stage: &mut Stage) -> Result<()> {
    slow_pod(stage, 15)?;
    stage.ready(&[])?;
    stage.discard_node();
    stage.go_down(BYPASS_LOGIND)?;
    await_deletion(stage)?;
    stage.act(RESTART_KUBELET)?;
    let jobs = stage.node.sh("systemctl list-jobs")?;
    ensure!(jobs.contains("basic.target") && !jobs.contains("poweroff.target"), "{jobs}");
    stage.await_event("ReleaseFinished")?;
    stage.await_record(&[("by", "guard"), ("outcome", "released")])?;
    stage.await_move()
}

fn kubelet_graceful(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    stage.ready(&[])?;
    enable_graceful_shutdown(stage)?;
    stage.go_down(POWEROFF)?;
    await_release(stage)
}

/// Until the next boot.
pub fn enable_graceful_shutdown(stage: &mut Stage) -> Result<()> {
    enable_graceful_shutdown_of(stage, 30, 10)
}

/// Of its `seconds`, the last `critical` are for the critical pods.
pub fn enable_graceful_shutdown_of(stage: &mut Stage, seconds: u32, critical: u32) -> Result<()> {
    let node = stage.node;
    node.sh(
        "mkdir -p /etc/systemd/logind.conf.d; mount -t tmpfs tmpfs /etc/systemd/logind.conf.d",
    )?;
    let periods =
        format!("shutdownGracePeriod: {seconds}s\nshutdownGracePeriodCriticalPods: {critical}s");
    stage.configure_kubelet(node, &periods)?;
    stage.wait("the kubelet's lock", |stage| {
        ensure!(stage.locks(node)?.contains("\"kubelet\""), "it holds none");
        Ok(())
    })?;
    // Until it has found its pods, its volumes and the CSI plugin again.
    stage.hold(15.0, |_| Ok(()))
}

/// A pod that takes this long to stop keeps a release open for the scenario to act in.
fn slow_pod(stage: &mut Stage, seconds: u32) -> Result<()> {
    let volume = stage.volume(false)?;
    stage.deploy("StatefulSet", "slow", stubborn(writer(&[volume]), seconds))
}

fn await_deletion(stage: &mut Stage) -> Result<()> {
    let name = format!("{}/slow-0", stage.namespace);
    let deleting = Fact::Pod { name, node: stage.node, state: PodState::Deleting };
    stage.wait("the release to begin", |stage| stage.when(|fact| *fact == deleting)).map(drop)
}

fn agent_killed(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    slow_pod(stage, 25)?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    await_deletion(stage)?;
    stage.act(KILL_AGENT)?;
    stage.wait("the first detach", |stage| {
        stage.when(|fact| matches!(fact, Fact::Detached { .. }))
    })?;
    // The next agent, if it has started.
    stage.act(&format!("{KILL_AGENT} || true"))?;
    await_release(stage)
}

fn logind_restart(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.act("systemctl mask --runtime --now systemd-logind")?;
    stage.wait("the agent to be not ready", |_| match node.ask_agent("/readyz")? {
        (true, _) => bail!("it looks armed with no logind"),
        (false, _) => Ok(()),
    })?;
    stage.act("systemctl unmask --runtime systemd-logind; systemctl start systemd-logind")?;
    stage.await_armed(node)?;
    stage.act("systemctl restart dbus; systemctl restart systemd-logind")?;
    stage.await_armed(node)?;
    stage.is_undisturbed()?;
    stage.go_down(POWEROFF)?;
    stage.await_handover()?;
    stage.await_record(&[("outcome", "released"), ("by", "agent")]).map(drop)
}

fn cancelled(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    slow_pod(stage, 20)?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    await_deletion(stage)?;
    ensure!(stage.is_closed(node)?, "the node is open");
    // This systemd cannot cancel a delayed shutdown, but it gives one up when its target fails.
    stage.act("systemctl mask --runtime poweroff.target")?;
    stage.await_event("NodeReopened")?;
    stage.act("systemctl unmask --runtime poweroff.target")?;
    stage.await_armed(node)?;
    stage.await_writes_anywhere()
}

fn shutdown_in_fault(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    slow_pod(stage, 20)?;
    stage.ready(IMPATIENT)?;
    stage.act(STOP_KUBELET)?;
    stage.await_event_about("TookOver", "slow-0")?;
    stage.go_down(POWEROFF)?;
    // logind may refuse the second request.
    stage.act(&format!("{POWEROFF} || true"))?;
    await_prompt_power_off(stage)?;
    stage.await_record(&[("trigger", "shutdown"), ("outcome", "released")])?;
    stage.await_handover()?;

    stage.boot(node)?;
    stage.await_armed(node)?;
    stage.wait("the release's figures after the boot", |_| {
        let metrics = node.ask_agent("/metrics")?.1;
        let figure =
            r#"unmoor_last_release_duration_seconds{trigger="shutdown",outcome="released"}"#;
        ensure!(metrics.contains(figure), "{metrics}");
        Ok(())
    })
}

fn cluster_off(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    stage.ready(&[])?;
    stage.mark("the API server goes")?;
    Order::RunApiServer(false).send()?;
    stage.go_down(POWEROFF)?;
    await_prompt_power_off(stage)?;
    stage.volumes().iter().try_for_each(|volume| stage.is_unmounted(volume))?;
    stage.mark("the API server returns")?;
    Order::PowerOn(stage.node).send()?;
    Order::RunApiServer(true).send()?;
    stage.await_writes_anywhere()?;
    stage.await_armed(stage.node)
}

fn workers_first(stage: &mut Stage) -> Result<()> {
    on_battery(stage, false)
}

fn last_worker(stage: &mut Stage) -> Result<()> {
    on_battery(stage, true)
}

fn on_battery(stage: &mut Stage, alone: bool) -> Result<()> {
    let other = stage.other;
    let await_other_off = |stage: &mut Stage| {
        stage.wait("the other power-off", |stage| {
            stage.when(|fact| *fact == Fact::PoweredOff(other))
        })
    };
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.mark(&format!("{other} powers off, and the attacher with it"))?;
    Order::SetBackend(Backend::Unattended).send()?;
    other.sh(&format!("{POWEROFF} </dev/null >/dev/null 2>&1 &"))?;
    if alone {
        await_other_off(stage)?;
    }
    stage.go_down(POWEROFF)?;
    await_prompt_power_off(stage)?;
    ensure!(await_other_off(stage)? < DEADLINE, "{other} waited until its deadline");
    stage.volumes().iter().try_for_each(|volume| stage.is_unmounted(volume))?;
    stage.mark("the power returns")?;
    Order::SetBackend(Backend::PROMPT).send()?;
    Worker::ALL.into_iter().try_for_each(|worker| Order::PowerOn(worker).send())?;
    stage.await_writes_anywhere()?;
    Worker::ALL.into_iter().try_for_each(|worker| stage.await_armed(worker))
}

/// Installs this build over what runs. No pod notices, and the node holds a lock all the while.
fn upgrade_at_rest(stage: &mut Stage, values: &[&str]) -> Result<()> {
    const WATCH_LOCKS: &str =
        "while grep -rqs -D skip unmoor /run/systemd/inhibit; do sleep 0.2; done";
    let node = stage.node;
    node.sh(&format!("systemd-run --unit=watch-locks sh -c '{WATCH_LOCKS}'"))?;
    stage.mark("the chart is upgraded at rest")?;
    stage.install(values)?;
    stage.await_armed(node)?;
    stage.hold(5.0, Stage::is_undisturbed)?;
    let watcher =
        node.sh("systemctl is-active watch-locks || true; systemctl stop watch-locks || true")?;
    ensure!(watcher == "active", "there was a moment with no lock");
    Ok(())
}

fn upgrade_in_place(stage: &mut Stage) -> Result<()> {
    const LAST_RELEASE: &str = "0853813";
    const GUARDS_SIZE: &str = "stat -Lc %s /proc/$(systemctl show -P MainPID unmoor-guard)/exe";
    let (node, new) = (stage.node, stage.lab.unmoor.binary.metadata()?.len().to_string());
    stage.four_volumes()?;
    stage.lab.await_ready(stage.other)?;
    stage.uninstall()?;
    stage.install_earlier(LAST_RELEASE)?;
    Worker::ALL.into_iter().try_for_each(|worker| stage.await_armed(worker))?;
    stage.settle()?;
    ensure!(node.sh(GUARDS_SIZE)? != new, "the guard is of this build already");

    upgrade_at_rest(stage, &[])?;
    ensure!(node.sh(GUARDS_SIZE)? == new, "the guard still runs the last release");
    go_down_through_the_guard(stage)
}

fn upgrade(stage: &mut Stage) -> Result<()> {
    slow_pod(stage, 30)?;
    stage.ready(&[])?;
    upgrade_at_rest(stage, &["config.shutdown.timeout=170s"])?;

    stage.go_down(POWEROFF)?;
    await_deletion(stage)?;
    stage.mark("the chart is upgraded again")?;
    stage.upgrade(&[])?;
    stage.await_handover()?;
    stage.await_record(&[("outcome", "released")]).map(drop)
}

fn host_unit(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    stage.four_volumes()?;
    stage.lab.await_ready(stage.other)?;
    stage.uninstall()?;
    stage.install(&["daemonSet.enabled=false", "hostUnits.enabled=true"])?;
    for (from, to) in [
        (stage.lab.unmoor.binary.clone(), "/usr/local/bin/unmoor"),
        (node.file("unmoor.kubeconfig"), "/etc/unmoor/kubeconfig"),
        (paths::source("systemd-inhibit/unmoor.service"), "/run/systemd/system/unmoor.service"),
    ] {
        node.put(to, &std::fs::read(from)?)?;
    }
    node.sh("systemctl daemon-reload; systemctl start unmoor")?;
    stage.await_armed(node)?;
    stage.settle()?;
    stage.go_down(POWEROFF)?;
    await_release(stage)
}

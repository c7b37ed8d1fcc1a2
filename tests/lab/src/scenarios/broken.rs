//! Nodes that stay on, but can no longer give their volumes back.

use anyhow::{Result, ensure};
use serde_json::json;

use super::shutdown::{POWEROFF, await_release};
use super::{Scenario, scenario};
use crate::api::{condition, is, items, text};
use crate::cluster::Order;
use crate::journal::Fact;
use crate::stage::Stage;
use crate::stage::workload::{stubborn, writer};

pub const ALL: &[Scenario] = &[
    scenario("readonly-root", readonly_root, "an ext4 error on the root disk"),
    scenario("kubelet-stopped", kubelet_stopped, "the kubelet stops, with 4 pods and 4 volumes"),
    scenario("runtime-hung", runtime_hung, "a shutdown with containerd frozen and no CSI plugin"),
    scenario("datastore-stall", datastore_stall, "every disk stalls for a minute"),
    scenario("kubelet-blip", kubelet_blip, "the kubelet restarts"),
    scenario(
        "kubelet-failed",
        kubelet_failed,
        "the kubelet's unit fails: by a stop, then by itself",
    ),
    scenario("kubelet-crash-loop", kubelet_crash_loop, "the kubelet exits at every start"),
    scenario("kubelet-returns", kubelet_returns, "the kubelet returns during a takeover"),
    scenario(
        "supervised-kubelet",
        supervised_kubelet,
        "a hung kubelet outlives its unit, as in k0s",
    ),
];

/// As in k0s: the kubelet is the child of a supervisor that waits for it, and only that is killed.
const SUPERVISE: &str = r#"
ln -s /bin/sh /run/k0s
cat > /run/supervise <<END
trap : TERM
while :; do $(tr '\0' ' ' </proc/$(pidof kubelet)/cmdline); sleep 5; done
END
"#;

pub const BREAK_ROOT: &str = "echo lab > /sys/fs/ext4/nvme0n1/trigger_fs_error";
pub const STOP_KUBELET: &str = "systemctl stop kubelet";
pub const CRASH_KUBELET: &str = "systemctl kill --signal=KILL kubelet";
pub const KILL_DRIVER: &str = "kill -KILL $(pgrep -f '^/pause csi')";
pub const IMPATIENT: &[&str] = &["config.faults.kubeletDownAfter=10s"];
const FAULT: &str = "UnmoorFilesystemFault";

fn readonly_root(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    stage.four_volumes()?;
    stage.ready(&[])?;
    stage.act(BREAK_ROOT)?;
    stage.await_move()?;
    stage.await_record(&[("trigger", "read-only"), ("outcome", "released")])?;
    let fault = condition(&stage.api.get(&node.path())?, FAULT).clone();
    ensure!(fault["status"] == "True" && text(&fault["message"]).contains("nvme0n1"), "{fault}");

    stage.mark("the machine is stopped, its disk repaired, and started again")?;
    Order::CutPower(node).send()?;
    stage.boot(node)?;
    stage.await_armed(node)?;
    stage.wait("the condition to clear", |stage| {
        ensure!(!is(&stage.api.get(&node.path())?, FAULT), "it is still true");
        Ok(())
    })?;
    stage.await_no_leftovers()
}

fn kubelet_stopped(stage: &mut Stage) -> Result<()> {
    for name in ["db", "queue", "cache", "search"] {
        let volume = stage.volume(false)?;
        stage.deploy("StatefulSet", name, writer(&[volume]))?;
    }
    stage.ready(&[])?;
    stage.act(STOP_KUBELET)?;
    stage.await_move()?;
    stage.await_record(&[("trigger", "kubelet-down"), ("outcome", "released"), ("by", "agent")])?;
    stage.act("systemctl start kubelet")?;
    stage.await_no_leftovers()?;
    stage.await_armed(stage.node)
}

fn supervised_kubelet(stage: &mut Stage) -> Result<()> {
    stage.node.sh(SUPERVISE)?;
    stage.node.sh(STOP_KUBELET)?;
    stage.configure_kubelet_unit(
        "KillMode=process\nExecStart=\nExecStart=/run/k0s /run/supervise",
    )?;
    stage.node.sh("systemctl start kubelet")?;
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.act("kill -STOP $(pgrep -xP $(pgrep -x k0s) kubelet)")?;
    stage.go_down(POWEROFF)?;
    await_release(stage)?;
    stage.await_event_about("TookOver", "stopping the kubelet")
}

fn runtime_hung(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    stage.ready(&[])?;
    stage.act(&format!("kill -STOP $(pidof containerd); {KILL_DRIVER}"))?;
    stage.go_down(POWEROFF)?;
    await_release(stage)
}

fn datastore_stall(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    let throttle = |bytes_per_second: u32| -> Result<()> {
        for disk in items(&node.qmp("query-block", json!({}))?) {
            let limits = json!({
                "device": disk["device"], "bps": bytes_per_second,
                "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": 0,
            });
            node.qmp("block_set_io_throttle", limits)?;
        }
        Ok(())
    };
    stage.one_volume()?;
    stage.ready(&[])?;
    node.sh("echo 3600000 > /sys/block/nvme0n1/queue/io_timeout")?;
    stage.mark("every disk stalls")?;
    throttle(1)?;
    stage.hold(60.0, Stage::is_undisturbed)?;
    let is_write = |fact: &Fact| matches!(fact, Fact::Acknowledged { .. });
    let writes = stage.seen()?.iter().filter(|entry| is_write(&entry.fact)).count();
    ensure!(writes < 10, "the disks did not stall: {writes} writes went through");
    stage.mark("the disks recover")?;
    throttle(0)?;
    stage.await_writes(node, &stage.volumes())?;
    stage.await_armed(node)?;
    stage.hold(20.0, Stage::is_undisturbed)
}

fn kubelet_blip(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    stage.ready(IMPATIENT)?;
    stage.act("systemctl restart kubelet")?;
    // Longer than a dead kubelet would have been given.
    stage.hold(70.0, Stage::is_undisturbed)?;
    stage.await_writes(stage.node, &stage.volumes())
}

fn kubelet_failed(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.configure_kubelet_unit("Restart=no\nKillSignal=SIGCONT\nTimeoutStopSec=2")?;
    // An upgrade whose stop times out, and that takes a minute.
    stage.act(&format!("{STOP_KUBELET}; systemctl is-failed kubelet"))?;
    stage.await_not_ready(node)?;
    stage.hold(15.0, Stage::is_undisturbed)?;
    ensure!(stage.event("FaultDetected")?.is_none(), "a stop was taken for a failure");
    stage.act("systemctl start kubelet")?;
    stage.lab.await_ready(node)?;

    stage.begin_again()?;
    stage.act(CRASH_KUBELET)?;
    await_fault(stage, "the kubelet's unit has failed")
}

fn kubelet_crash_loop(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.configure_kubelet_unit("ExecStart=\nExecStart=/usr/local/bin/kubelet --no-such-flag")?;
    stage.act("systemctl restart kubelet")?;
    await_fault(stage, "the kubelet keeps crashing")
}

fn await_fault(stage: &mut Stage, cause: &str) -> Result<()> {
    let fault = stage.await_event("FaultDetected")?;
    ensure!(fault.contains(cause), "{fault}");
    stage.await_move()?;
    stage.await_record(&[("trigger", "kubelet-down"), ("outcome", "released")]).map(drop)
}

/// A pod that was being stopped has not been deleted yet, so it runs on where it is.
fn kubelet_returns(stage: &mut Stage) -> Result<()> {
    const GRACE: u32 = 40;
    let (quick, slow) = (stage.one_volume()?, stage.volume(false)?);
    stage.deploy("StatefulSet", "slow", stubborn(writer(std::slice::from_ref(&slow)), GRACE))?;
    stage.ready(IMPATIENT)?;
    let pod = stage.pod_of("slow")?;
    stage.act(STOP_KUBELET)?;
    let detached = Fact::Detached { volume: quick.handle, node: stage.node, clean: Some(true) };
    stage.wait("the first detach", |stage| stage.when(|fact| *fact == detached))?;
    stage.await_event_about("TookOver", "slow-0")?;
    stage.is_kept(&pod)?;
    stage.act("systemctl start kubelet")?;
    // The stop that has begun may still end its container.
    stage.hold(GRACE.into(), |stage| stage.is_kept(&pod))?;
    stage.await_writes(stage.node, &[slow.handle])?;
    stage.await_writes_anywhere()?;
    stage.await_armed(stage.node)
}

//! PostgreSQL on real storage servers, and drivers that have work left after the unmount.

use anyhow::{Result, ensure};
use serde_json::Value;
use unmoor_lab_control::process::run;

use super::broken::{BREAK_ROOT, IMPATIENT, KILL_DRIVER, STOP_KUBELET};
use super::shutdown::{POWEROFF, await_release};
use super::{Scenario, scenario};
use crate::cluster::Order;
use crate::journal::Fact;
use crate::stacks::{Storage, postgres};
use crate::stage::Stage;

pub const ALL: &[Scenario] = &[
    scenario("postgres", postgres, "PostgreSQL with a session open, with a kubelet and without"),
    scenario("rbd-poweroff", rbd_poweroff, "systemctl poweroff, with PostgreSQL on Ceph RBD"),
    scenario("rbd-readonly-root", rbd_readonly_root, "the RBD driver cannot write its own state"),
    scenario("rbd-kubelet-stopped", rbd_kubelet_stopped, "the kubelet stops; the RBD driver lives"),
    scenario("rbd-bypassed", rbd_bypassed, "the referee objects to a crash, a loss and a watcher"),
    scenario("iscsi-stack", iscsi_stack, "LUKS on multipath on iSCSI; then no driver and one path"),
    scenario("slow-unstage", slow_unstage, "a live driver takes 20 s for NodeUnstage"),
];

/// The machine that went down is back and at rest, and the other one is the next to go.
pub fn turn_around(stage: &mut Stage) -> Result<()> {
    let back = stage.node;
    Order::PowerOn(back).send()?;
    stage.equip(back)?;
    stage.await_armed(back)?;
    stage.turn_around()
}

fn postgres(stage: &mut Stage) -> Result<()> {
    stage.postgres(Storage::Disk)?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    await_release(stage)?;

    turn_around(stage)?;
    stage.act(STOP_KUBELET)?;
    stage.go_down(POWEROFF)?;
    await_release(stage)
}

fn rbd_poweroff(stage: &mut Stage) -> Result<()> {
    stage.postgres(Storage::Rbd)?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    await_release(stage)
}

fn rbd_readonly_root(stage: &mut Stage) -> Result<()> {
    stage.postgres(Storage::Rbd)?;
    stage.ready(&[])?;
    stage.discard_node();
    stage.act(BREAK_ROOT)?;
    let record = await_unmapped(stage, "read-only")?;
    ensure!(mentions_driver(&record), "the record hides the driver's failure: {record}");
    stage.await_move()
}

fn rbd_kubelet_stopped(stage: &mut Stage) -> Result<()> {
    let volume = stage.postgres(Storage::Rbd)?;
    stage.ready(IMPATIENT)?;
    stage.act(STOP_KUBELET)?;
    let record = await_unmapped(stage, "kubelet-down")?;
    ensure!(!mentions_driver(&record), "the driver did not do it: {record}");
    let details =
        format!("grep -rl --include=image-meta.json {} /var/lib/kubelet/plugins", volume.handle);
    stage.node.sh(&format!("! {details}"))?;
    stage.act("systemctl start kubelet")?;
    stage.await_move()?;
    stage.await_no_leftovers()
}

fn await_unmapped(stage: &mut Stage, trigger: &str) -> Result<Value> {
    let record = stage.await_record(&[("trigger", trigger)])?;
    ensure!(record["outcome"] == "released", "{record}");
    let mapped = stage.node.sh("ls /sys/bus/rbd/devices")?;
    ensure!(mapped.is_empty(), "it says released with rbd{mapped} mapped: {record}");
    Ok(record)
}

fn mentions_driver(record: &Value) -> bool {
    record["notes"].to_string().contains("driver")
}

fn rbd_bypassed(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    stage.postgres(Storage::Rbd)?;
    stage.settle()?;
    stage.discard_node();
    stage.act("pkill -KILL -x postgres")?;
    stage.wait("the restart", |stage| stage.when(|fact| matches!(fact, Fact::Recovered { .. })))?;
    stage.mark("the first row is deleted")?;
    run(postgres::psql(node, stage.port())?.arg("--command=DELETE FROM records WHERE slot = 1"))?;
    super::volumes::detach_with_no_proof(stage)?;
    stage.expect_objections(&["crash recovery", "lost 1 acknowledged", "a watcher"])
}

fn iscsi_stack(stage: &mut Stage) -> Result<()> {
    stage.postgres(Storage::Iscsi)?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    await_release(stage)?;

    turn_around(stage)?;
    stage.act("ip route add blackhole 10.77.0.2")?;
    stage.node.sh("until dmsetup status --target multipath | grep -q ' F '; do sleep 2; done")?;
    stage.await_writes(stage.node, &stage.volumes())?;
    // A kubelet would start the driver again.
    stage.act(&format!("{STOP_KUBELET}; {KILL_DRIVER}"))?;
    stage.go_down(POWEROFF)?;
    await_release(stage)?;
    let record = stage.record()?;
    ensure!(mentions_driver(&record), "the record hides the driver's absence: {record}");
    let left = record["notes"].to_string();
    ensure!(!left.contains("/dev/mapper"), "a map that queues for ever was left: {record}");
    Ok(())
}

fn slow_unstage(stage: &mut Stage) -> Result<()> {
    let volume = stage.one_slow_volume()?;
    stage.ready(&[])?;
    let power_off = |stage: &mut Stage| -> Result<()> {
        stage.go_down(POWEROFF)?;
        let detached = stage
            .wait("the detach", |stage| stage.when(|fact| matches!(fact, Fact::Detached { .. })))?;
        let unstaged = Fact::Unstaged { volume: volume.handle.clone(), node: stage.node };
        let waited = stage.when(|fact| *fact == unstaged).is_ok_and(|at| at <= detached);
        ensure!(waited, "it was detached before its driver had finished");
        await_release(stage)?;
        let record = stage.record()?;
        ensure!(!mentions_driver(&record), "the driver was not waited for: {record}");
        Ok(())
    };
    power_off(stage)?;
    turn_around(stage)?;
    stage.act(STOP_KUBELET)?;
    power_off(stage)
}

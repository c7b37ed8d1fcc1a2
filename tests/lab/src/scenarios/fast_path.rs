//! Unmounting ahead of a live kubelet, and when not to.

use anyhow::{Result, ensure};
use serde_json::json;

use super::shutdown::{POWEROFF, await_release};
use super::{Scenario, scenario};
use crate::cluster::{times_mounted, was_unmounted};
use crate::journal::{Fact, PodState};
use crate::stage::Stage;
use crate::stage::workload::writer;

pub const ALL: &[Scenario] = &[
    scenario("ahead-of-kubelet", ahead_of_kubelet, "a healthy kubelet cannot stop the sandboxes"),
    scenario("ahead-kubelet-restarts", kubelet_restarts, "the kubelet restarts after the proof"),
    scenario("ahead-old-kubelet", old_kubelet, "the kubelet reports no observedGeneration"),
];

/// The runtime ends a sandbox with SIGKILL, and these pods' containers before it comes to that.
const GATED_RUNC: &str = r#"#!/bin/sh
case "$*" in
*" kill --all "*) ;;
*" kill "*" 9") while [ -e /run/gate/closed ]; do sleep 1; done ;;
esac
exec /usr/sbin/runc "$@"
"#;
const SANDBOXES: &str = "pgrep -cxf /pause";
const AGENTS_CLASSES: &str = "ps -Lo cls= -p $(pgrep -of '^/unmoor agent') | sort -u | xargs";

fn hold_sandboxes(stage: &Stage) -> Result<()> {
    stage.node.put("/run/gate/runc", GATED_RUNC.as_bytes())?;
    stage.node.sh("touch /run/gate/closed; mount --bind -o exec /run/gate /usr/local/sbin")?;
    stage.node.sh("mount -o remount,bind,exec /usr/local/sbin").map(drop)
}

/// All the volumes took one path, and the record's note of it begins like this.
fn took_path(stage: &mut Stage, start: &str) -> Result<()> {
    let record = stage.await_record(&[("trigger", "shutdown"), ("outcome", "released")])?;
    let notes = crate::api::items(&record["notes"]).iter().map(crate::api::text);
    let mut paths = notes.filter(|note| note.starts_with(start));
    let names_all = |note: &str| stage.volumes().iter().all(|volume| note.contains(volume));
    ensure!(paths.any(names_all), "no note says {start:?} of them all: {record}");
    Ok(())
}

fn ahead_of_kubelet(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    let volumes = [stage.volume(false)?, stage.volume(true)?, stage.volume(false)?];
    let mut pod = writer(&volumes[..2]);
    let sub_path = json!({"name": volumes[0].handle, "mountPath": "/part", "subPath": "data"});
    pod["spec"]["containers"][0]["volumeMounts"]
        .as_array_mut()
        .into_iter()
        .for_each(|it| it.push(sub_path.clone()));
    stage.deploy("StatefulSet", "db", pod)?;
    stage.deploy("Deployment", "web", writer(&volumes[2..]))?;
    stage.ready(&[])?;
    hold_sandboxes(stage)?;
    stage.delay_shutdown()?;
    let (kubelet, sandboxes) = (node.sh("pidof kubelet")?, node.sh(SANDBOXES)?);

    stage.go_down(POWEROFF)?;
    took_path(stage, "fast path")?;
    ensure!(stage.figures()?.detached.is_some(), "an attachment remains");
    ensure!(node.sh(SANDBOXES)? == sandboxes, "the kubelet was not slow");
    let acknowledged = |it: &Fact| matches!(it, Fact::Pod { state: PodState::Acknowledged, .. });
    stage.when(acknowledged)?;
    // Past a status update, at which the kubelet puts the names back.
    stage.hold(12.0, |_| Ok(()))?;

    stage.act("rm /run/gate/closed")?;
    stage.await_clean_kubelet()?;
    stage.wait("the pods' directories to go", |stage| {
        let pods = stage.api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"))?;
        let directories = node.sh("ls /var/lib/kubelet/pods | wc -l; sleep 2")?;
        ensure!(directories == pods.len().to_string(), "{directories} for {} pods", pods.len());
        Ok(())
    })?;
    ensure!(node.sh("pidof kubelet")? == kubelet, "the kubelet was stopped");
    ensure!(stage.event("TookOver")?.is_none(), "unmoor took over");
    ensure!(node.sh(AGENTS_CLASSES)? == "TS", "the agent has kept its real-time priority");
    stage.let_go_down()?;
    await_release(stage)
}

fn kubelet_restarts(stage: &mut Stage) -> Result<()> {
    let volume = stage.one_slow_volume()?;
    stage.ready(&[])?;
    hold_sandboxes(stage)?;
    // Or the next mount would be the other worker's.
    stage.cordon(stage.other, true)?;
    let mounts = times_mounted(&volume.handle)?;

    stage.go_down(POWEROFF)?;
    stage.wait("the agent's priority to rise", |stage| {
        ensure!(stage.node.sh(AGENTS_CLASSES)? == "RR", "it has not");
        Ok(())
    })?;
    stage.wait("the unmount", |_| {
        ensure!(was_unmounted(&volume.handle)? == Some(true), "it is mounted");
        Ok(())
    })?;
    stage.act("systemctl restart kubelet")?;
    ensure!(stage.figures()?.detached.is_none(), "the restart came after the detach");
    took_path(stage, "ordinary path (the kubelet has not run since")?;
    stage.await_power_off()?;
    ensure!(times_mounted(&volume.handle)? == mounts, "it was mounted again");
    stage.cordon(stage.other, false)?;
    await_release(stage)
}

fn old_kubelet(stage: &mut Stage) -> Result<()> {
    if stage.lab.kubernetes.minor() >= 34 {
        stage.configure_kubelet(
            stage.node,
            "featureGates: {PodObservedGenerationTracking: false}",
        )?;
    }
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    took_path(stage, "ordinary path (the kubelet reports no observedGeneration)")?;
    await_release(stage)
}

//! What the benchmark compares: each event, met by unmoor and by what people do without it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use self::Play::{Fault, Off, Once, Repeated};
use super::meter::Meter;
use crate::api::{ATTACHMENTS, name, text};
use crate::cluster::{Backend, Order, was_unmounted};
use crate::journal::{self, Fact, note};
use crate::progress::PATIENCE;
use crate::scenarios::{
    BREAK_ROOT, CRASH_KUBELET, NO_DRILL, POWEROFF, STOP_KUBELET, cut_power,
    enable_graceful_shutdown,
};
use crate::stacks::{Storage, longhorn};
use crate::stage::Stage;
use crate::stage::cloud::SPOT_NOTICE;
use crate::stage::workload::writer;

/// After this a row is reported as stuck.
pub const CAP: Duration = Duration::from_secs(15 * 60);
const SLOW_DETACH: Duration = Duration::from_secs(5);
const FREQUENT_STATUS: &str = "nodeStatusUpdateFrequency: 2s\nnodeStatusReportFrequency: 5m";
const MANY_FILES: u32 = 10_000;

pub struct Row {
    pub name: &'static str,
    pub with_unmoor: bool,
    pub play: Play,
}

#[derive(Clone, Copy)]
pub enum Play {
    /// Takes seconds, so it is run several times.
    Repeated(Script),
    /// Takes minutes, so one run is enough.
    Once(Script),
    /// Powers the node off, and then waits for minutes.
    Off(Script),
    /// Breaks the node with this command, and then waits for minutes.
    Fault { command: &'static str, forced: bool },
}

impl Row {
    pub fn fits_lab(&self) -> Result<()> {
        longhorn::fits(self.name, self.name.starts_with("longhorn/"))
    }

    /// The others end with the detach.
    pub fn awaits_writes(&self) -> bool {
        !self.name.ends_with("/floor") && !self.name.starts_with("growth/")
    }
}

type Script = fn(&mut Stage) -> Result<()>;

const fn ours(name: &'static str, play: Play) -> Row {
    Row { name, with_unmoor: true, play }
}

const fn peer(name: &'static str, play: Play) -> Row {
    Row { name, with_unmoor: false, play }
}

pub const ALL: &[Row] = &[
    ours("poweroff/unmoor", Repeated(four_volumes)),
    ours("poweroff/ordinary", Repeated(ordinary)),
    peer("poweroff/floor", Repeated(floor)),
    peer("poweroff/drain", Repeated(four_volumes)),
    peer("poweroff/out-of-service", Once(out_of_service)),
    peer("poweroff/graceful", Off(graceful)),
    peer("poweroff/stock", Off(go_off)),
    ours("powercut/unmoor", Repeated(power_cut)),
    peer("powercut/out-of-service", Repeated(power_cut_and_taint)),
    ours("readonly/unmoor", Repeated(read_only)),
    peer("readonly/force", Fault { command: BREAK_ROOT, forced: true }),
    peer("readonly/stock", Fault { command: BREAK_ROOT, forced: false }),
    ours("kubelet/unmoor", Once(kubelet_down)),
    ours("kubelet/failed", Repeated(kubelet_failed)),
    peer("kubelet/force", Fault { command: STOP_KUBELET, forced: true }),
    peer("kubelet/stock", Fault { command: STOP_KUBELET, forced: false }),
    ours("growth/1", Repeated(|stage| growth(stage, 1))),
    ours("growth/8", Repeated(|stage| growth(stage, 8))),
    ours("rbd/unmoor", Repeated(on_rbd)),
    peer("rbd/drain", Repeated(on_rbd)),
    ours("longhorn/unmoor", Repeated(on_longhorn)),
    peer("longhorn/drain", Repeated(on_longhorn)),
    peer("longhorn/alone", Repeated(longhorn_alone)),
    ours("notice/unmoor", Repeated(on_notice)),
    peer("notice/drain", Repeated(on_notice)),
    ours("notice/unheard", Repeated(unheard_notice)),
    ours("status-2s/unmoor", Repeated(with_frequent_status)),
    peer("status-2s/drain", Repeated(with_frequent_status)),
    ours("fsgroup-always/unmoor", Repeated(|stage| with_fs_group(stage, "Always"))),
    peer("fsgroup-always/drain", Repeated(|stage| with_fs_group(stage, "Always"))),
    ours("fsgroup-root/unmoor", Repeated(|stage| with_fs_group(stage, "OnRootMismatch"))),
    peer("fsgroup-root/drain", Repeated(|stage| with_fs_group(stage, "OnRootMismatch"))),
];

fn prepare(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    come_to_rest(stage, &[])
}

fn come_to_rest(stage: &mut Stage, values: &[&str]) -> Result<()> {
    // While the other worker boots.
    if stage.with_unmoor { stage.upgrade(values) } else { stage.uninstall() }?;
    stage.ready(values)?;
    offset();
    Ok(())
}

fn four_volumes(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    leave(stage, &[])
}

fn ordinary(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    leave(stage, &["config.fastPath=false"])
}

fn on_rbd(stage: &mut Stage) -> Result<()> {
    stage.postgres(Storage::Rbd)?;
    leave(stage, &[])
}

/// The node stays off until the database writes elsewhere, since its replica would count again.
/// A drained one stays on until then, since a power-off would hold up the attach.
fn on_longhorn(stage: &mut Stage) -> Result<()> {
    stage.postgres(Storage::Longhorn)?;
    come_to_rest(stage, &[])?;
    if stage.with_unmoor { stage.go_down(POWEROFF) } else { evict(stage) }?;
    finish(stage)
}

/// Longhorn deletes a dead node's pods once Kubernetes has evicted them, which here takes no time.
fn longhorn_alone(stage: &mut Stage) -> Result<()> {
    let (_, mut pod) = stage.database(Storage::Longhorn)?;
    let at_once = |why: &str| {
        let key = format!("node.kubernetes.io/{why}");
        json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0})
    };
    pod["spec"]["tolerations"] = json!(["unreachable", "not-ready"].map(at_once));
    stage.deploy("StatefulSet", "db", pod)?;
    let both = "delete-both-statefulset-and-deployment-pod";
    longhorn::set(stage.api, longhorn::DELETION_POLICY, both)?;
    come_to_rest(stage, &[])?;
    stage.go_down(POWEROFF)?;
    finish(stage)
}

/// The stop comes after the first write, so it is left out. The drain begins with the notice itself.
fn on_notice(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    let server = stage.metadata_server()?;
    stage.ready_on("ec2", &server, &[])?;
    Order::SetBackend(Backend::Deferring).send()?;
    offset();
    stage.give_spot_notice(&server)?;
    if !stage.with_unmoor {
        evict(stage)?;
    }
    finish(stage)
}

fn unheard_notice(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    // What unmoor does by itself on EC2.
    come_to_rest(stage, &["config.detachWait=20s"])?;
    Order::SetBackend(Backend::Deferring).send()?;
    stage.mark("EC2 gives notice of two minutes")?;
    stage.hold(SPOT_NOTICE.as_secs_f64(), |_| Ok(()))?;
    stage.stop_machine()?;
    finish(stage)
}

fn with_frequent_status(stage: &mut Stage) -> Result<()> {
    for worker in [stage.node, stage.other] {
        stage.configure_kubelet(worker, FREQUENT_STATUS)?;
    }
    four_volumes(stage)
}

fn with_fs_group(stage: &mut Stage, policy: &str) -> Result<()> {
    let mut pod = writer(&[stage.volume_with_files(MANY_FILES)?]);
    pod["spec"]["securityContext"] = json!({"fsGroup": 2000, "fsGroupChangePolicy": policy});
    stage.deploy("StatefulSet", "db", pod)?;
    leave(stage, &[])
}

/// By a power-off with unmoor, or else by a drain and then a power-off.
fn leave(stage: &mut Stage, values: &[&str]) -> Result<()> {
    come_to_rest(stage, values)?;
    let volumes = stage.volumes();
    std::thread::scope(|scope| {
        // Asking a storage server this often would slow it down.
        if volumes.iter().all(|volume| Storage::of(volume).is_hot_plugged()) {
            scope.spawn(|| note_unmount(&volumes));
        }
        if stage.with_unmoor { poweroff(stage) } else { drain(stage) }
    })?;
    stage.boot_for_the_next()?;
    finish(stage)
}

/// The kubelet reports its status every 10 s. No row may be in step with that.
pub fn offset() {
    std::thread::sleep(Duration::from_secs_f64(1.0 + 10.0 * fastrand::f64()));
}

/// Running into the cap is a result, not an error.
pub fn finish(stage: &mut Stage) -> Result<()> {
    let spent = stage.seen()?.first().map_or(0.0, |first| journal::now() - first.at);
    let left = CAP.saturating_sub(Duration::from_secs_f64(spent));
    let _ = stage.wait_up_to("the move", left, |stage| {
        ensure!(stage.figures()?.written_elsewhere.is_some());
        Ok(())
    });
    Ok(())
}

fn go_off(stage: &mut Stage) -> Result<()> {
    prepare(stage)?;
    stage.go_down(POWEROFF)
}

fn poweroff(stage: &mut Stage) -> Result<()> {
    stage.delay_shutdown()?;
    let meter = Meter::start(stage.node)?;
    stage.go_down(POWEROFF)?;
    stage.await_detach()?;
    note(Fact::ProcessorTime(meter.seconds()?));
    stage.let_go_down()
}

fn graceful(stage: &mut Stage) -> Result<()> {
    prepare(stage)?;
    enable_graceful_shutdown(stage)?;
    offset();
    stage.go_down(POWEROFF)
}

/// The usual waits look too seldom for a profile.
fn note_unmount(volumes: &[String]) {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if volumes.iter().all(|volume| matches!(was_unmounted(volume), Ok(Some(true)))) {
            return note(Fact::AllUnmounted);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn evict(stage: &mut Stage) -> Result<()> {
    stage.mark("kubectl drain")?;
    stage.lab.kubectl(&["drain", stage.node.name(), "--ignore-daemonsets"]).map(drop)
}

fn drain(stage: &mut Stage) -> Result<()> {
    evict(stage)?;
    stage.await_detach()?;
    stage.go_down(POWEROFF)
}

fn power_cut(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    let _power = stage.ready_with_power(&[NO_DRILL], std::convert::identity)?;
    offset();
    cut_power(stage)?;
    finish(stage)
}

fn power_cut_and_taint(stage: &mut Stage) -> Result<()> {
    prepare(stage)?;
    cut_power(stage)?;
    taint_when_not_ready(stage)
}

fn out_of_service(stage: &mut Stage) -> Result<()> {
    go_off(stage)?;
    taint_when_not_ready(stage)
}

fn taint_when_not_ready(stage: &mut Stage) -> Result<()> {
    const TAINT: &str = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";
    let node = stage.node;
    stage.await_not_ready(node)?;
    stage.lab.kubectl(&["taint", "node", node.name(), TAINT])?;
    finish(stage)?;
    stage.lab.kubectl(&["taint", "node", node.name(), &format!("{TAINT}-")]).map(drop)
}

fn read_only(stage: &mut Stage) -> Result<()> {
    break_node(stage, BREAK_ROOT)
}

/// The node is reset once its volumes are gone.
fn break_node(stage: &mut Stage, command: &str) -> Result<()> {
    prepare(stage)?;
    stage.act(command)?;
    stage.await_detach()?;
    Order::CutPower(stage.node).send()?;
    stage.boot_for_the_next()?;
    finish(stage)
}

fn kubelet_down(stage: &mut Stage) -> Result<()> {
    prepare(stage)?;
    stage.act(STOP_KUBELET)?;
    finish(stage)
}

fn kubelet_failed(stage: &mut Stage) -> Result<()> {
    stage.configure_kubelet_unit("Restart=no")?;
    break_node(stage, CRASH_KUBELET)
}

/// What an operator does in the end.
pub fn force(stage: &Stage) -> Result<()> {
    for pod in stage.pods_on(stage.node)? {
        stage.api.delete(&format!("{}?gracePeriodSeconds=0", stage.pod_path(name(&pod))))?;
    }
    delete_attachments(stage)
}

fn delete_attachments(stage: &Stage) -> Result<()> {
    for attachment in stage.api.list(ATTACHMENTS)? {
        let spec = &attachment["spec"];
        let volume = text(&spec["source"]["persistentVolumeName"]).to_owned();
        if spec["nodeName"] == stage.node.name() && stage.volumes().contains(&volume) {
            stage.api.delete(&format!("{ATTACHMENTS}/{}", name(&attachment)))?;
        }
    }
    Ok(())
}

/// The writers' own exit, the unmounts and the backend's detach, with nothing in between. unmoor
/// would take no notice for minutes.
fn floor(stage: &mut Stage) -> Result<()> {
    stage.four_volumes()?;
    stage.ready_alone()?;
    let node = stage.node;
    node.sh(STOP_KUBELET)?;
    let writers = node.sh("echo $(pgrep -f '^/pause write')")?;
    let mounts = node.sh("echo $(grep ^/dev/sd /proc/mounts | cut -d' ' -f2 | tac)")?;
    stage.act(&format!(
        "kill {writers}; for pid in {writers}; do while [ -e /proc/$pid/root ]; do sleep 0.02; done; done; \
         umount --no-canonicalize {mounts}"
    ))?;
    delete_attachments(stage)?;
    stage.await_detach()
}

fn growth(stage: &mut Stage, count: usize) -> Result<()> {
    let volumes = (0..count).map(|_| stage.volume(false)).collect::<Result<Vec<_>>>()?;
    stage.deploy("StatefulSet", "db", writer(&volumes))?;
    stage.ready_alone()?;
    Order::SetBackend(Backend::Working(SLOW_DETACH)).send()?;
    offset();
    stage.go_down(POWEROFF)?;
    stage.await_detach()?;
    stage.await_power_off().map(drop)
}

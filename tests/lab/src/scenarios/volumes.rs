//! Volumes of every kind, and volumes that something holds on to.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::broken::{BREAK_ROOT, IMPATIENT, STOP_KUBELET};
use super::shutdown::{POWEROFF, await_prompt_power_off};
use super::{Scenario, scenario};
use crate::cluster::{DISK_DRIVER, NFS_DRIVER};
use crate::journal::{Fact, PodState};
use crate::referee;
use crate::stage::workload::{Volume, claim_spec, writer};
use crate::stage::{Stage, uphold};
use crate::worker::Worker;

pub const ALL: &[Scenario] = &[
    scenario(
        "volume-kinds",
        volume_kinds,
        "raw, subPath, ephemeral, staged, shared and NFS, with no kubelet",
    ),
    scenario("storage-last", storage_last, "an NFS volume is served by a pod on the same node"),
    scenario("proof-bypassed", proof_bypassed, "the referee objects to a detach with no proof"),
    scenario("busy-mount", busy_mount, "other processes hold the volumes; the kubelet lives"),
    scenario(
        "busy-mount-long",
        busy_mount_long,
        "the same with a dead kubelet, past the six minutes",
    ),
];

const NFS_SERVER: &str = r#"
mkdir -p /run/ganesha /var/lib/nfs/ganesha
cat > /run/ganesha/config <<END
NFS_CORE_PARAM { Protocols = 4; Bind_addr = 0.0.0.0; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }
NFSV4 { Graceless = true; }
NFS_KRB5 { Active_krb5 = false; }
EXPORT {
    Export_Id = 1; Pseudo = /export; Access_Type = RW; Squash = None; SecType = sys; Protocols = 4;
    Path = "/var/lib/kubelet/pods/$POD_UID/volumes/kubernetes.io~csi/$VOLUME/mount";
    FSAL { Name = VFS; }
}
END
exec ganesha.nfsd -F -f /run/ganesha/config -p /run/ganesha/pid -L /dev/hvc0
"#;

/// A pod on `server` exports a disk, and the StatefulSet `client` writes to it over NFS.
fn nfs(stage: &mut Stage, server: Worker) -> Result<Volume> {
    let disk = stage.volume(false)?;
    let mut pod = writer(std::slice::from_ref(&disk));
    pod["metadata"] = json!({"annotations": {"unmoor.io/release": "last"}});
    pod["spec"]["hostPID"] = json!(true);
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": server.name()});
    pod["spec"]["tolerations"] =
        json!([{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]);
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["/pause", "on-host"]);
    container["args"] = json!([NFS_SERVER]);
    container["securityContext"] = json!({"privileged": true});
    container["env"] = json!([
        {"name": "VOLUME", "value": disk.handle},
        {"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
    ]);
    stage.deploy("StatefulSet", "server", pod)?;
    stage
        .wait("the NFS server", |_| Ok(std::net::TcpStream::connect((server.address(), 2049))?))?;

    let share = Volume { handle: format!("{}-nfs", disk.handle), raw: false };
    let attributes = json!({"server": server.address().to_string()});
    let csi =
        json!({"driver": NFS_DRIVER, "volumeHandle": share.handle, "volumeAttributes": attributes});
    stage.offer(&share.handle, false, csi)?;
    stage.claim(&share.handle, false)?;
    let mut client = writer(&[share]);
    if server == stage.node {
        // With no Services, it could not follow its server.
        client["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": server.name()});
    }
    stage.deploy("StatefulSet", "client", client)?;
    Ok(disk)
}

fn volume_kinds(stage: &mut Stage) -> Result<()> {
    let (node, other) = (stage.node, stage.other);
    let raw = stage.volume(true)?;
    let sub = stage.volume(false)?;
    let mut pod = writer(&[sub.clone(), raw.clone()]);
    let mount = json!({"name": sub.handle, "mountPath": format!("/{}/data", sub.handle), "subPath": "data"});
    pod["spec"]["containers"][0]["volumeMounts"] = json!([mount]);
    stage.deploy("StatefulSet", "raw-and-sub", pod)?;

    let shared = stage.volume(false)?;
    for name in ["sharer-1", "sharer-2"] {
        stage.deploy("Deployment", name, writer(std::slice::from_ref(&shared)))?;
    }

    let ephemeral = stage.disk(false)?;
    let class = &ephemeral.handle;
    stage.offer(class, false, json!({"driver": DISK_DRIVER, "volumeHandle": class}))?;
    let mut pod = writer(std::slice::from_ref(&ephemeral));
    let template = json!({"volumeClaimTemplate": {"spec": claim_spec(class, false)}});
    pod["spec"]["volumes"] = json!([{"name": class, "ephemeral": template}]);
    stage.deploy("Deployment", "ephemeral", pod)?;

    let staged = stage.volume(false)?;
    stage.deploy("Pod", "leaver", writer(std::slice::from_ref(&staged)))?;
    stage.lab.await_ready(other)?;
    let exported = nfs(stage, other)?;
    stage.ready(&[])?;

    // The kubelet dies between unpublishing a volume and unstaging it.
    stage.act(STOP_KUBELET)?;
    let writers = format!("pgrep -f '^/pause write.*{}'", staged.handle);
    node.sh(&format!("kill $({writers}); while {writers}; do sleep 1; done"))?;
    node.sh(&format!("umount /var/lib/kubelet/pods/*/volumes/*csi/{}/mount", staged.handle))?;
    stage.api.delete(&format!("{}?gracePeriodSeconds=0", stage.pod_path("leaver")))?;

    stage.go_down(POWEROFF)?;
    await_prompt_power_off(stage)?;
    let attached = [&raw, &sub, &shared, &ephemeral, &staged].map(|volume| volume.handle.clone());
    uphold(referee::detached_in_time(stage.seen()?, node, &attached))?;
    stage.await_record(&[("outcome", "released")])?;
    stage.await_writes(other, &[raw, sub, shared, exported].map(|volume| volume.handle))?;

    // A client whose server went first would never unmount.
    stage
        .api
        .delete(&format!("/apis/apps/v1/namespaces/{}/statefulsets/client", stage.namespace))?;
    stage
        .wait("the NFS client to unmount", |_| {
            other.sh("while grep nfs4 /proc/mounts; do sleep 1; done")
        })
        .map(drop)
}

fn storage_last(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    nfs(stage, node)?;
    stage.ready(&[])?;
    stage.go_down(POWEROFF)?;
    await_prompt_power_off(stage)?;
    let volumes = stage.volumes();
    uphold(referee::detached_in_time(stage.seen()?, node, &volumes))?;
    stage.await_record(&[("outcome", "released")])?;
    let mut when = |pod: &str, state: PodState| {
        let name = format!("{}/{pod}", stage.namespace);
        stage
            .when(|fact| *fact == Fact::Pod { name: name.clone(), node, state })
            .context(name.clone())
    };
    let (client_gone, server_told) =
        (when("client-0", PodState::Gone)?, when("server-0", PodState::Deleting)?);
    ensure!(client_gone <= server_told, "the server was stopped under its client");
    Ok(())
}

fn proof_bypassed(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    stage.settle()?;
    detach_with_no_proof(stage)?;
    stage.expect_objections(&["while mounted"])
}

pub fn detach_with_no_proof(stage: &mut Stage) -> Result<()> {
    // The node is still Ready, and a new pod on it would keep the volume attached.
    stage.cordon(stage.node, true)?;
    stage.cordon(stage.other, true)?;
    stage.act(STOP_KUBELET)?;
    stage.mark("the pod is force-deleted and volumesInUse is cleared, with no proof")?;
    stage.api.delete(&format!("{}?gracePeriodSeconds=0", stage.pod_path("db-0")))?;
    let status = format!("{}/status", stage.node.path());
    stage.api.patch(&status, &json!({"status": {"volumesInUse": null}}))?;
    stage.wait("the detach", |stage| stage.when(|fact| matches!(fact, Fact::Detached { .. })))?;
    Ok(())
}

fn busy_mount(stage: &mut Stage) -> Result<()> {
    hold_volumes(stage, &[], BREAK_ROOT, 30.0)
}

fn busy_mount_long(stage: &mut Stage) -> Result<()> {
    hold_volumes(stage, IMPATIENT, STOP_KUBELET, 390.0)
}

/// One volume has a file open on the host. The other is mounted in a private namespace, where the
/// kubelet's own unmount would succeed and prove nothing.
fn hold_volumes(stage: &mut Stage, values: &[&str], fault: &str, seconds: f64) -> Result<()> {
    let node = stage.node;
    let volumes = [stage.one_volume()?, stage.volume(false)?];
    stage.deploy("StatefulSet", "queue", writer(&volumes[1..]))?;
    stage.ready(values)?;
    let [open, hidden] = volumes
        .map(|volume| format!("/var/lib/kubelet/pods/*/volumes/*csi/{}/mount", volume.handle));
    let forget_open = format!("umount -A $(findmnt -no SOURCE {open})");
    let holders = [
        ("holder-open", format!("cd {open}; exec sleep infinity 3>>data/held"), ""),
        (
            "holder-hidden",
            format!("{forget_open}; cd {hidden}; exec sleep infinity"),
            "unshare --mount",
        ),
    ];
    let mut pids = Vec::new();
    for (unit, script, wrapper) in holders {
        node.put(&format!("/run/{unit}"), script.as_bytes())?;
        node.sh(&format!("systemd-run --unit={unit} {wrapper} sh -e /run/{unit}"))?;
        let pid = node.sh(&format!("systemctl show --value -p MainPID {unit}"))?;
        stage.wait(unit, |_| node.sh(&format!("grep -x sleep /proc/{pid}/comm")))?;
        pids.push(pid);
    }

    stage.discard_node();
    stage.act(fault)?;
    stage.wait("each holder to be named", |stage| {
        let said = stage.seen()?.iter().map(|entry| entry.fact.to_string());
        let blocked: String = said.filter(|line| line.contains("VolumeBlocked")).collect();
        ensure!(pids.iter().all(|pid| blocked.contains(pid)), "not {pids:?}: {blocked}");
        Ok(())
    })?;
    stage.hold(seconds, |stage| {
        ensure!(
            stage.when(|fact| matches!(fact, Fact::Detached { .. })).is_err(),
            "a held volume moved"
        );
        Ok(())
    })?;
    stage.act("systemctl stop holder-open holder-hidden")?;
    stage.await_move()
}

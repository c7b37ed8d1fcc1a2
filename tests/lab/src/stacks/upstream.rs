//! Upstream's ceph-csi and its sidecars, in place of the lab's driver where they are on `PATH`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use unmoor_lab_control::tools::on_path;

use super::{Server, ceph, program};
use crate::api::Api;
use crate::cluster::{IMAGE, Order};
use crate::paths;
use crate::worker::Worker;

const DRIVER: &str = "rbd.csi.ceph.com";
const PROGRAMS: [&str; 3] = ["cephcsi", "csi-attacher", "csi-node-driver-registrar"];

pub struct Upstream([PathBuf; 3]);

impl Upstream {
    pub fn find() -> Result<Option<Self>> {
        match PROGRAMS.map(on_path) {
            [Some(plugin), Some(attacher), Some(registrar)] => {
                Ok(Some(Self([plugin, attacher, registrar])))
            }
            [None, None, None] => Ok(None),
            _ => bail!("PATH has only some of {}: add the rest, or none", PROGRAMS.join(", ")),
        }
    }

    pub fn install(&self, api: &Api, key: &str) -> Result<()> {
        let bin = paths::cluster("bin");
        if !bin.exists() {
            std::fs::create_dir(&bin)?;
            for (name, path) in PROGRAMS.iter().zip(&self.0) {
                std::fs::copy(path, bin.join(name))?;
            }
        }
        Order::Start(Server::UpstreamController).send()?;
        Order::Start(Server::UpstreamAttacher).send()?;
        api.apply(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIDriver",
            "metadata": {"name": DRIVER},
            "spec": {"attachRequired": true},
        }))?;
        api.apply(&json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "ceph", "namespace": "kube-system"},
            "stringData": {"userID": "admin", "userKey": key},
        }))?;
        api.apply(&node_plugin())
    }

    /// Its pod runs the worker's copy of each program, once the label is there.
    pub fn start_on(&self, api: &Api, worker: Worker) -> Result<()> {
        let [plugin, _, registrar] = &self.0;
        for (name, path) in [(PROGRAMS[0], plugin), (PROGRAMS[2], registrar)] {
            let file = format!("/usr/local/bin/{name}");
            if worker.sh(&format!("test -x {file}")).is_err() {
                worker.put(&format!("{file}.part"), &std::fs::read(path)?)?;
                worker.sh(&format!("mv {file}.part {file}; sync"))?;
            }
        }
        let config = json!([{"clusterID": "lab", "monitors": [ceph::MONITOR]}]);
        worker.put("/etc/ceph-csi-config/config.json", config.to_string().as_bytes())?;
        worker.sh("sync")?;
        api.patch(&worker.path(), &json!({"metadata": {"labels": {DRIVER: "installed"}}}))?;
        worker.sh(&format!("until grep -q {DRIVER}-reg /proc/net/unix; do sleep 2; done")).map(drop)
    }

    /// A PersistentVolume's `csi` for an image that exists.
    pub fn source(image: &str) -> Value {
        json!({
            "driver": DRIVER,
            "volumeHandle": image,
            "fsType": "ext4",
            "nodeStageSecretRef": {"name": "ceph", "namespace": "kube-system"},
            "volumeAttributes": {
                "clusterID": "lab",
                "pool": "rbd",
                "staticVolume": "true",
                "imageFeatures": "layering,exclusive-lock",
            },
        })
    }
}

pub(super) fn controller() -> Result<Command> {
    program(&[
        "cephcsi",
        "--type=rbd",
        &format!("--drivername={DRIVER}"),
        "--controllerserver",
        "--nodeid=lab",
        "--endpoint=unix:///lab/cephcsi.sock",
        "--csi-addons-endpoint=unix:///lab/csi-addons.sock",
    ])
}

pub(super) fn attacher() -> Command {
    let mut attacher = Command::new(paths::cluster("bin/csi-attacher"));
    attacher.arg("--kubeconfig").arg(paths::cluster("admin.kubeconfig"));
    attacher.arg("--csi-address").arg(paths::cluster("cephcsi.sock"));
    attacher.args(["--leader-election", "--leader-election-namespace=kube-system"]);
    attacher
}

fn node_plugin() -> Value {
    let sockets = format!("/var/lib/kubelet/plugins/{DRIVER}");
    // Its manifests keep the keys in memory. Outside a cluster it does not ask for Node labels.
    let plugin = format!(
        "mkdir -p {sockets} /tmp/csi/keys
        mountpoint -q /tmp/csi/keys || mount -t tmpfs keys /tmp/csi/keys
        unset KUBERNETES_SERVICE_HOST
        exec cephcsi --type=rbd --drivername={DRIVER} --nodeserver --nodeid=$NODE_NAME \
            --endpoint=unix://{sockets}/csi.sock --csi-addons-endpoint=unix://{sockets}/csi-addons.sock"
    );
    let registrar = format!(
        "exec csi-node-driver-registrar --csi-address={sockets}/csi.sock --timeout=30s \
            --kubelet-registration-path={sockets}/csi.sock \
            --plugin-registration-path=/var/lib/kubelet/plugins_registry"
    );
    let container = |(name, script): (&str, String)| {
        json!({
            "name": name,
            "image": IMAGE,
            "command": ["/pause", "on-host", script],
            "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "securityContext": {"privileged": true},
        })
    };
    let containers = [("csi-rbdplugin", plugin), ("driver-registrar", registrar)].map(container);
    let labels = json!({"app": "csi-rbdplugin"});
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "csi-rbdplugin", "namespace": "kube-system"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {
                    "hostNetwork": true,
                    "hostPID": true,
                    "automountServiceAccountToken": false,
                    "priorityClassName": "system-node-critical",
                    "nodeSelector": {DRIVER: "installed"},
                    "tolerations": [{"operator": "Exists"}],
                    "containers": containers,
                },
            },
        },
    })
}

//! A pod network for the scenarios that ask for one: a bridge on each worker, and kube-proxy.

use anyhow::Result;
use serde_json::{Value, json};

use super::Stage;
use crate::api::Api;
use crate::cluster::{GATEWAY, IMAGE};
use crate::lab::Lab;
use crate::worker::Worker;

impl Stage<'_> {
    /// Puts a pod on the bridge, behind a Service that has [`Self::port`] on its worker.
    pub fn behind_service(&self, app: &str, mut pod: Value) -> Result<Value> {
        self.api.apply(&json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": app, "namespace": self.namespace},
            "spec": {
                "type": "NodePort",
                "externalTrafficPolicy": "Local",
                "selector": {"app": app},
                "ports": [{"port": self.port(), "nodePort": self.port()}],
            },
        }))?;
        allow_kube_proxy(self.api)?;
        for worker in Worker::ALL {
            self.lab.await_ready(worker)?;
            connect(self.lab, worker)?;
        }
        self.deploy("DaemonSet", "kube-proxy", kube_proxy())?;
        pod["spec"]["hostNetwork"] = json!(false);
        Ok(pod)
    }
}

pub fn allow_kube_proxy(api: &Api) -> Result<()> {
    // kube-proxy would reject the API server's Service, for which nothing keeps endpoints here.
    api.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": "kubernetes",
            "namespace": "default",
            "labels": {"kubernetes.io/service-name": "kubernetes"},
        },
        "addressType": "IPv4",
        "endpoints": [{"addresses": [GATEWAY]}],
        "ports": [{"name": "https", "port": 443}],
    }))?;
    // It runs on its node's credential.
    api.apply(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "lab-kube-proxy"},
        "roleRef": {"kind": "ClusterRole", "name": "system:node-proxier"},
        "subjects": [{"kind": "Group", "name": "system:nodes"}],
    }))
}

/// The template of its pod.
pub fn kube_proxy() -> Value {
    let proxy = "exec kube-proxy --kubeconfig=/etc/kubernetes/$(uname -n).kubeconfig \
            --conntrack-max-per-core=0";
    json!({"spec": {
        "hostNetwork": true,
        "hostPID": true,
        "automountServiceAccountToken": false,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "containers": [{
            "name": "kube-proxy",
            "image": IMAGE,
            "command": ["/pause", "on-host", proxy],
            "securityContext": {"privileged": true},
        }],
    }})
}

pub fn connect(lab: &Lab, worker: Worker) -> Result<()> {
    let network = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{
            "type": "bridge",
            "bridge": "pods",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {
                "type": "host-local",
                "subnet": worker.pod_subnet(),
                "dataDir": "/run/cni",
            },
        }],
    });
    worker.sh("mkdir -p /opt/cni; ln -sfn /usr/lib/cni /opt/cni/bin")?;
    worker.put("/etc/cni/net.d/10-pods.conflist", network.to_string().as_bytes())?;
    let proxy = std::fs::read(lab.kubernetes.program("kube-proxy"))?;
    worker.sh("modprobe -a bridge veth nf_conntrack; sysctl -qw net.ipv4.ip_forward=1")?;
    if worker.sh("test -x /usr/local/bin/kube-proxy").is_err() {
        worker.put("/usr/local/bin/kube-proxy.part", &proxy)?;
        worker.sh("mv /usr/local/bin/kube-proxy.part /usr/local/bin/kube-proxy; sync")?;
    }
    Ok(())
}

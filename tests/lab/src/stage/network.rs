//! A pod network for the scenarios that ask for one: a bridge on each worker, and kube-proxy.

use anyhow::Result;
use serde_json::{Value, json};

use super::Stage;
use crate::cluster::{GATEWAY, IMAGE};
use crate::worker::Worker;

impl Stage<'_> {
    /// Puts a pod on the bridge, behind a Service that has [`Self::port`] on its worker.
    pub fn behind_service(&self, app: &str, mut pod: Value) -> Result<Value> {
        // kube-proxy would reject the API server's Service, for which nothing keeps endpoints here.
        self.api.apply(&json!({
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
        // It runs on its node's credential.
        self.api.apply(&json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "lab-kube-proxy"},
            "roleRef": {"kind": "ClusterRole", "name": "system:node-proxier"},
            "subjects": [{"kind": "Group", "name": "system:nodes"}],
        }))?;
        for worker in Worker::ALL {
            self.lab.await_ready(worker)?;
            self.connect(worker)?;
        }
        let proxy = "exec kube-proxy --kubeconfig=/etc/kubernetes/$(uname -n).kubeconfig \
            --conntrack-max-per-core=0";
        let template = json!({"spec": {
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
        }});
        self.deploy("DaemonSet", "kube-proxy", template)?;
        pod["spec"]["hostNetwork"] = json!(false);
        Ok(pod)
    }

    fn connect(&self, worker: Worker) -> Result<()> {
        let network = json!({
            "cniVersion": "1.0.0",
            "name": "pods",
            "plugins": [{
                "type": "bridge",
                "bridge": "pods",
                "isDefaultGateway": true,
                "ipam": {
                    "type": "host-local",
                    "subnet": format!("10.78.{}.0/24", worker as u8),
                    "dataDir": "/run/cni",
                },
            }],
        });
        worker.sh("mkdir -p /opt/cni; ln -sfn /usr/lib/cni /opt/cni/bin")?;
        worker.put("/etc/cni/net.d/10-pods.conflist", network.to_string().as_bytes())?;
        let proxy = std::fs::read(self.lab.kubernetes.program("kube-proxy"))?;
        worker.sh("modprobe -a bridge veth nf_conntrack; sysctl -qw net.ipv4.ip_forward=1")?;
        if worker.sh("test -x /usr/local/bin/kube-proxy").is_err() {
            worker.put("/usr/local/bin/kube-proxy.part", &proxy)?;
            worker.sh("mv /usr/local/bin/kube-proxy.part /usr/local/bin/kube-proxy; sync")?;
        }
        Ok(())
    }
}

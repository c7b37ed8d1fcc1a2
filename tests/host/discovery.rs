//! Each distribution's kubelet is found, alive or dead.

use std::path::Path;
use std::process::{Command, Stdio};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use unmoor::host::Machine;
use unmoor_core::engine::Host;
use unmoor_core::safety::Kubelet;

use crate::grpc::serve;
use crate::node::*;

const MICROK8S: &str = "/var/snap/microk8s/common/var/lib/kubelet";

/// A process with this name and these arguments.
fn pretend(name: &str, arguments: &str) -> Sleeper {
    sh(&format!("ln -sf /bin/sh /run/{name}"));
    let mut command = Command::new(format!("/run/{name}"));
    command.arg("-s").arg("--").args(arguments.split(' ')).stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"echo\n").unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    Sleeper(child)
}

async fn discover(configured: Option<&str>) -> anyhow::Result<Machine> {
    Machine::discover(configured.map(Into::into), Some(RUNTIME.into()), STATE.as_ref()).await
}

#[test]
fn kubelet_dirs() {
    isolated(async |_| {
        let cases = [
            ("kubelet", "--config=/var/lib/kubelet/config.yaml", "/var/lib/kubelet", false),
            ("kubelet", "--v 2 --root-dir /var/data/kubelet", "/var/data/kubelet", false),
            ("kubelet", "--root-dir=/var/lib/k0s/kubelet", "/var/lib/k0s/kubelet", false),
            ("k3s-agent", "agent", "/var/lib/kubelet", false),
            ("k3s-server", "server --kubelet-arg root-dir=/var/k3s", "/var/k3s", true),
            ("kubelite", "--start-control-plane=true", MICROK8S, true),
            ("kubelite", "--start-control-plane=false", MICROK8S, false),
        ];
        for (name, arguments, directory, hosts_api) in cases {
            sh(&format!("mount -t tmpfs tmpfs /var; mkdir -p {directory}/pods; rm -rf {STATE}"));
            let _client = pretend("k3s", "kubectl get pods");
            let kubelet = pretend(name, arguments);
            discover(None).await.unwrap().remember().await.unwrap();
            let alive = discover(None).await.unwrap();
            drop(kubelet);
            let dead = discover(None).await.unwrap();
            for machine in [alive, dead] {
                let snapshot = machine.read(&[], &[]).await.unwrap();
                let found = (machine.kubelet_dir(), snapshot.kubelet_hosts_api, snapshot.kubelet);
                assert_eq!(
                    found,
                    (Path::new(directory), hosts_api, Kubelet::Absent),
                    "{arguments}"
                );
            }
        }
    });
}

#[test]
fn kubelet_dirs_behind_a_link_or_known_only_by_its_mounts() {
    isolated(async |node| {
        sh(&format!("mount -t tmpfs tmpfs /var; mkdir -p {MICROK8S}/pods /var/lib"));
        sh(&format!("ln -s {MICROK8S} /var/lib/kubelet"));
        for configured in [None, Some("/var/lib/kubelet/")] {
            assert_eq!(discover(configured).await.unwrap().kubelet_dir(), MICROK8S);
        }
        node.volume("a", "ext4");
        sh("touch /var/lib/kubelet/pods");
        assert_eq!(discover(None).await.unwrap().kubelet_dir(), KUBELET);
    });
}

#[test]
fn kubelet_dirs_that_are_wrong_are_errors() {
    isolated(async |_| {
        sh("mount -t tmpfs tmpfs /var; mkdir -p /var/empty /var/stale/pods");
        let refusal = async |configured, cause: &str| {
            let error = discover(configured).await.err().unwrap().to_string();
            assert!(error.contains(cause) && error.contains("set kubeletDir"), "{error}");
        };
        refusal(None, "found no kubelet directory").await;
        refusal(Some("/var/missing"), "does not exist").await;
        refusal(Some("/var/empty"), "is not a kubelet's directory").await;
        let _kubelet = pretend("kubelet", &format!("--root-dir={KUBELET}"));
        refusal(Some("/var/stale"), &format!("the kubelet uses {KUBELET}")).await;
    });
}

#[test]
fn outside_runtime() {
    const OWN: &str = "/run/k3s/containerd/containerd.sock";
    const DOCKER: &str = "/run/k3s/cri-dockerd/cri-dockerd.sock";
    const HOSTS: &str = "/run/containerd/containerd.sock";
    const ODD: &str = "/run/odd/cri.sock";
    isolated(async |_| {
        let _k3s = pretend("k3s-agent", "agent");
        // With a `--data-dir` of its own, its file for crictl is not found.
        for (noted, present, expected) in [
            (Some(ODD), [ODD, HOSTS], ODD),
            (Some(DOCKER), [DOCKER, HOSTS], DOCKER),
            (Some(OWN), [HOSTS, HOSTS], OWN),
            (None, [OWN, HOSTS], OWN),
            (None, [DOCKER, HOSTS], DOCKER),
            (None, [HOSTS, HOSTS], HOSTS),
        ] {
            let etc = "/var/lib/rancher/k3s/agent/etc";
            sh(&format!(
                "mount -t tmpfs tmpfs /var; mkdir -p /var/lib/kubelet/pods {etc}; rm -rf {STATE} /run/k3s"
            ));
            noted.inspect(|it| {
                _ = sh(&format!("echo runtime-endpoint: unix://{it} > {etc}/crictl.yaml"))
            });
            present.iter().for_each(|it| _ = sh(&format!("install -D /dev/null {it}")));
            Machine::discover(None, None, STATE.as_ref()).await.unwrap().remember().await.unwrap();
            sh(&format!("grep -rF {expected} {STATE}"));
        }
    });
}

#[test]
fn a_kubelet_answers_only_if_its_runtime_does_too() {
    async fn listen(port: u16, status: &'static str) -> tokio::task::JoinHandle<()> {
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let _ = stream.read(&mut [0; 1024]).await;
                let _ = stream.write_all(format!("HTTP/1.0 {status}\r\n\r\n").as_bytes()).await;
            }
        })
    }
    isolated(async |node| {
        sh("ip link set lo up");
        let machine = node.machine().await;
        assert_eq!(machine.kubelet_state().await, Kubelet::Absent);
        let kubelet = pretend("kubelet", &format!("--root-dir={KUBELET}"));
        let healthz = listen(10248, "200 OK").await;
        assert_eq!(machine.kubelet_state().await, Kubelet::Silent);
        serve(RUNTIME, |_, _| Ok(Vec::new()));
        assert_eq!(machine.kubelet_state().await, Kubelet::Answering);

        healthz.abort();
        let _ = healthz.await;
        while machine.read(&[], &[]).await.unwrap().kubelet != Kubelet::Silent {}
        listen(10250, "400 Bad Request").await;
        assert_eq!(machine.kubelet_state().await, Kubelet::Answering);
        listen(10248, "500 Internal Server Error").await;
        assert_eq!(machine.kubelet_state().await, Kubelet::Silent);
        drop(kubelet);
        assert_eq!(machine.read(&[], &[]).await.unwrap().kubelet, Kubelet::Absent);
    });
}

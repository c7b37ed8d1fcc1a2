//! `unmoor uninstall` against a real API server. The test plays the agents.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use unmoor_lab_control::{ControlPlane, Options};

use crate::support::{create, eventually, install_chart, run, start};

fn marked_node(name: &str, ready: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "annotations": {"unmoor.io/status": "{}", "unmoor.io/last-release": "{}", "other": "x"},
        },
        "spec": {"taints": [
            {"key": "unmoor.io/releasing", "value": "shutdown", "effect": "NoSchedule"},
            {"key": "example.com/other", "effect": "NoSchedule"},
        ]},
        "status": {"conditions": [
            {"type": "Ready", "status": ready},
            {"type": "UnmoorArmed", "status": "True"},
        ]},
    })
}

fn lease(name: &str) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "namespace": "unmoor"},
    })
}

fn get(plane: &ControlPlane, what: &str, path: &str) -> String {
    let output = format!("--output=jsonpath={{{path}}}");
    run(plane.kubectl().args(["get", "--namespace=unmoor", what, &output]))
}

#[tokio::test]
async fn uninstall_waits_for_live_nodes_and_leaves_only_what_is_not_ours() {
    let plane = start(Options::default()).await;
    install_chart(&plane, &[]);
    let (up, down) = (marked_node("up", "True"), marked_node("down", "False"));
    create(&plane, &[up, down, lease("unmoor-slot-0"), lease("other")]);
    let uid = get(&plane, "daemonset/unmoor", ".metadata.uid");

    let mut uninstall = Command::new(env!("CARGO_BIN_EXE_unmoor"));
    uninstall.args(["uninstall", "--timeout=10m", "--kubeconfig"]).arg(plane.kubeconfig());
    let running = uninstall.stderr(Stdio::piped()).spawn().unwrap();
    eventually(async || {
        let order = get(&plane, "node/up", r".metadata.annotations.unmoor\.io/retire");
        (order == uid).then_some(()).ok_or(format!("the order is {order:?}"))
    })
    .await;
    assert_eq!(get(&plane, "daemonsets", ".items[*].metadata.name"), "unmoor");
    run(plane.kubectl().args(["annotate", "node/up", "unmoor.io/status-"]));

    let output = running.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    assert!(said.contains("down did not confirm") && !said.contains("up did not"), "{said}");
    assert_eq!(get(&plane, "daemonsets", ".items[*].metadata.name"), "");
    assert_eq!(get(&plane, "leases", ".items[*].metadata.name"), "other");
    for node in ["node/up", "node/down"] {
        let all = [".metadata.annotations", ".spec", ".status"].map(|path| get(&plane, node, path));
        assert!(!all.concat().to_lowercase().contains("unmoor"), "{all:?}");
        assert!(all[0].contains("other") && all[1].contains("example.com/other"), "{all:?}");
    }
    run(&mut uninstall);
}

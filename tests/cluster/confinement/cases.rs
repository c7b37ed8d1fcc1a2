//! The requests that a credential of the node `own` makes, beside a node `other`.

use http::Method;
use serde_json::{Value, json};
use unmoor_lab_control::ControlPlane;

use super::Answer::{self, Allowed, Denied, Forbidden};
use super::Case;
use crate::support::{create, run};

const NODE: &str = "/api/v1/nodes/own";
const NODE_STATUS: &str = "/api/v1/nodes/own/status";
const PODS: &str = "/api/v1/namespaces/unmoor/pods";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/unmoor/leases";
const TOKEN: &str = "/api/v1/namespaces/unmoor/serviceaccounts/unmoor/token";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

pub fn create_objects(plane: &ControlPlane) {
    // As many names as a node can hold, to show that the policy fits the API server's cost limit.
    let in_use: Vec<_> = (0..256).map(|n| format!("kubernetes.io/csi/disk^{n:064}")).collect();
    let node = |name: &str| {
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {
                "name": name,
                "labels": {"zone": "a"},
                "annotations": {"theirs": "x", "unmoor.io/release-request": "x"},
            },
            "spec": {"taints": [
                {"key": "unmoor.io/releasing", "value": "request", "effect": "NoSchedule"},
                {"key": OUT_OF_SERVICE, "value": "unmoor", "effect": "NoExecute"},
                {"key": OUT_OF_SERVICE, "value": "nodeshutdown", "effect": "NoSchedule"},
            ]},
            "status": {
                "capacity": {"cpu": "1", "memory": "1Gi"},
                "conditions": [{"type": "Ready", "status": "True"}],
                "volumesInUse": in_use,
                "volumesAttached": [{"name": in_use[0], "devicePath": ""}],
            },
        })
    };
    let pod = |name: &str, node: Option<&str>| {
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "namespace": "unmoor"},
            "spec": {
                "nodeName": node,
                "serviceAccountName": "unmoor",
                "containers": [{"name": "main", "image": "none"}],
            },
        })
    };
    let kept = |name: &str, node: &str| {
        let mut pod = pod(name, Some(node));
        pod["metadata"]["finalizers"] = json!(["example.com/keep"]);
        pod
    };
    let objects = [
        node("own"),
        node("other"),
        pod("agent-own", Some("own")),
        pod("agent-other", Some("other")),
        pod("unscheduled", None),
        kept("deleted-own", "own"),
        kept("deleted-other", "other"),
        kept("in-grace", "own"),
        lease("unmoor-fault-own", "own"),
        lease("unmoor-fault-other", "other"),
        lease("unmoor-slot-0", "own"),
        lease("unmoor-slot-1", "other"),
        lease("leader", "own"),
    ];
    create(plane, &objects);
    let status = condition("Ready", "True").to_string();
    let patch = ["patch", "pod", "agent-own", "--namespace=unmoor", "--subresource=status", "-p"];
    run(plane.kubectl().args(patch).arg(status));
    let delete = ["delete", "pod", "--namespace=unmoor", "--wait=false"];
    run(plane.kubectl().args(delete).args(["deleted-own", "deleted-other", "--force"]));
    run(plane.kubectl().args(delete).arg("in-grace"));
}

pub fn all(minor: u32) -> Vec<Case> {
    [reads(), nodes(), pods(), leases(), events(), tokens(minor), other_writes()]
        .into_iter()
        .flatten()
        .collect()
}

/// The writes that only the policies refuse, as they go for someone whom no policy holds.
pub fn unconfined() -> Vec<Case> {
    let writes = [nodes(), pods(), leases(), events()].into_iter().flatten();
    let denied = writes.filter(|case| matches!(case.answer, Denied(_)));
    denied.map(|case| Case { answer: Allowed, ..case }).collect()
}

fn reads() -> Vec<Case> {
    let allowed = [
        NODE,
        "/api/v1/nodes",
        "/api/v1/nodes?watch=true&timeoutSeconds=1&fieldSelector=metadata.name=none",
        "/api/v1/pods",
        "/api/v1/pods?watch=true&timeoutSeconds=1&fieldSelector=spec.nodeName=none",
        "/apis/storage.k8s.io/v1/volumeattachments",
        "/apis/storage.k8s.io/v1/volumeattachments?watch=true&timeoutSeconds=1",
        "/apis/storage.k8s.io/v1/csinodes",
        "/apis/policy/v1/poddisruptionbudgets",
        "/apis/coordination.k8s.io/v1/leases",
        "/apis/longhorn.io/v1beta2/replicas",
        "/apis/longhorn.io/v1beta2/volumes",
        "/apis/apps/v1/namespaces/unmoor/daemonsets/unmoor",
    ];
    let forbidden = [
        "/api/v1/secrets",
        "/api/v1/namespaces/unmoor/secrets",
        "/api/v1/namespaces/unmoor/secrets/webhook",
        "/api/v1/configmaps",
        "/api/v1/persistentvolumes",
        "/api/v1/nodes/other/proxy/pods",
        "/api/v1/namespaces/unmoor/pods/agent-other/log",
        "/api/v1/namespaces/unmoor/pods/agent-other/exec",
    ];
    let get = |answer| move |path| case(Method::GET, path, Value::Null, answer);
    allowed.into_iter().map(get(Allowed)).chain(forbidden.map(get(Forbidden))).collect()
}

fn nodes() -> Vec<Case> {
    let annotate = |key: &str, value: Value| json!({"metadata": {"annotations": {key: value}}});
    let taint = |index: &str, key: &str, effect: &str| {
        let op = if index == "-" { "add" } else { "replace" };
        let value = json!({"key": key, "value": "shutdown", "effect": effect});
        json!([{"op": op, "path": format!("/spec/taints/{index}"), "value": value}])
    };
    let remove = |path: &str| json!([{"op": "remove", "path": path}]);
    let label = json!({"metadata": {"labels": {"zone": "b"}}});
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "0"});
    let in_use = json!([{"op": "add", "path": "/status/volumesInUse/-", "value": "more"}]);
    let not_ours = Denied("only its own Node");
    vec![
        patch(NODE, taint("0", "unmoor.io/releasing", "NoSchedule"), Allowed),
        patch(NODE, remove("/spec/taints/0"), Allowed),
        patch(NODE, remove("/spec/taints/1"), Allowed),
        patch(NODE, annotate("unmoor.io/status", json!("x")), Allowed),
        patch(NODE, annotate("unmoor.io/last-release", json!("x")), Allowed),
        patch(NODE, annotate("unmoor.io/inventory", json!("x")), Allowed),
        patch(NODE, annotate("unmoor.io/answer", json!("x")), Allowed),
        patch(
            NODE,
            annotate("delay-deletion.cluster-autoscaler.kubernetes.io/unmoor", json!("x")),
            Allowed,
        ),
        patch(
            NODE,
            annotate("delay-deletion.cluster-autoscaler.kubernetes.io/other", json!("x")),
            Denied("own annotations"),
        ),
        patch(NODE, annotate("unmoor.io/question", json!("x")), Denied("own annotations")),
        patch(NODE, annotate("unmoor.io/release-request", Value::Null), Allowed),
        patch(NODE_STATUS, condition("UnmoorArmed", "True"), Allowed),
        patch(NODE_STATUS, condition("UnmoorFilesystemFault", "False"), Allowed),
        patch(NODE_STATUS, remove("/status/volumesInUse/7"), Allowed),
        patch(NODE_STATUS, remove("/status/volumesInUse"), Allowed),
        patch("/api/v1/nodes/other", annotate("unmoor.io/status", json!("x")), not_ours),
        patch("/api/v1/nodes/other/status", remove("/status/volumesInUse/0"), not_ours),
        patch(NODE, taint("-", "unmoor.io/releasing", "NoExecute"), Denied("add only the taint")),
        patch(NODE, taint("-", "theirs", "NoSchedule"), Denied("add only the taint")),
        patch(NODE, taint("1", OUT_OF_SERVICE, "NoExecute"), Denied("add only the taint")),
        patch(NODE, remove("/spec/taints/2"), Denied("remove only its own taints")),
        patch(NODE, remove("/spec/taints"), Denied("remove only its own taints")),
        patch(NODE, json!({"spec": {"unschedulable": true}}), Denied("but taints")),
        patch(NODE, label.clone(), Denied("no metadata")),
        patch(NODE_STATUS, label, Denied("no metadata")),
        patch(NODE, remove("/metadata/labels"), Denied("no metadata")),
        patch(NODE, json!({"metadata": {"finalizers": ["a.b/c"]}}), Denied("no metadata")),
        patch(NODE, json!({"metadata": {"ownerReferences": [owner]}}), Denied("no metadata")),
        patch(NODE, annotate("theirs", json!("y")), Denied("own annotations")),
        patch(NODE, annotate("theirs", Value::Null), Denied("own annotations")),
        patch(NODE, annotate("unmoor.io/retire", json!("x")), Denied("own annotations")),
        patch(NODE, annotate("unmoor.io/release-request", json!("y")), Denied("not make")),
        patch(NODE_STATUS, condition("Ready", "False"), Denied("own conditions")),
        patch(NODE_STATUS, remove("/status/conditions"), Denied("own conditions")),
        patch(NODE_STATUS, in_use, Denied("only remove names")),
        patch(NODE_STATUS, remove("/status/volumesAttached"), Denied("but conditions")),
        patch(NODE_STATUS, json!({"status": {"capacity": {"cpu": "9"}}}), Denied("but conditions")),
        delete(NODE, Forbidden),
    ]
}

fn pods() -> Vec<Case> {
    let (own, other) = (format!("{PODS}/agent-own"), format!("{PODS}/agent-other"));
    let status = format!("{own}/status");
    let disrupted = condition("DisruptionTarget", "True");
    let label = json!({"metadata": {"labels": {"app": "database"}}});
    let only_that = Denied("only set a pod's DisruptionTarget");
    let phase = |pod: &str, phase: &str, answer| {
        patch(&format!("{PODS}/{pod}/status"), json!({"status": {"phase": phase}}), answer)
    };
    let only_failed = Denied("phase only to Failed");
    vec![
        delete(&own, Allowed),
        patch(&status, disrupted.clone(), Allowed),
        delete(&other, Denied("pods of its own node")),
        delete(&format!("{PODS}/unscheduled"), Denied("pods of its own node")),
        patch(&format!("{other}/status"), disrupted, Denied("pods of its own node")),
        patch(&status, condition("Ready", "False"), only_that),
        patch(&status, json!([{"op": "remove", "path": "/status/conditions"}]), only_that),
        patch(&status, json!({"status": {"message": "x"}}), only_that),
        phase("deleted-own", "Failed", Allowed),
        phase("deleted-own", "Succeeded", only_failed),
        phase("deleted-other", "Failed", Denied("pods of its own node")),
        phase("in-grace", "Failed", only_failed),
        phase("agent-own", "Failed", only_failed),
        patch(&status, label.clone(), Denied("a pod's metadata")),
        patch(&own, label, Forbidden),
        delete(PODS, Forbidden),
        post(PODS, json!({}), Forbidden),
        post(&format!("{other}/eviction"), json!({}), Forbidden),
    ]
}

fn leases() -> Vec<Case> {
    let at = |name: &str| format!("{LEASES}/{name}");
    let put = |name, holder, answer| case(Method::PUT, &at(name), lease(name, holder), answer);
    let (by_name, by_holder) = (Denied("only its node's fault Lease"), Denied("own node's name"));
    let kubelets = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/other";
    vec![
        post(LEASES, lease("unmoor-hour-2", "own"), Allowed),
        put("unmoor-fault-own", "own", Allowed),
        put("unmoor-slot-1", "own", Allowed),
        delete(&at("unmoor-fault-own"), Allowed),
        delete(&at("unmoor-slot-0"), Allowed),
        post(LEASES, lease("unmoor-fault-third", "own"), by_name),
        post(LEASES, lease("unmoor-slot-x", "own"), by_name),
        put("unmoor-fault-other", "own", by_name),
        delete(&at("unmoor-fault-other"), by_name),
        delete(&at("leader"), by_name),
        post(LEASES, lease("unmoor-slot-2", "other"), by_holder),
        put("unmoor-slot-0", "other", by_holder),
        delete(&at("unmoor-slot-1"), by_holder),
        delete(kubelets, Forbidden),
        // The order to shut a node down for a drill.
        post(
            &LEASES.replace("/unmoor/", "/unmoor-controller/"),
            json!({"metadata": {"name": "unmoor-drill-1"}}),
            Forbidden,
        ),
    ]
}

fn events() -> Vec<Case> {
    let event = |namespace: &str, kind: &str, name: &str, answer| {
        let about = json!({"kind": kind, "name": name});
        let body = json!({"metadata": {"name": "event"}, "involvedObject": about});
        post(&format!("/api/v1/namespaces/{namespace}/events"), body, answer)
    };
    vec![
        event("default", "Node", "own", Allowed),
        event("default", "Node", "other", Denied("about its own Node")),
        event("default", "PersistentVolume", "own", Denied("about its own Node")),
        event("kube-system", "Node", "own", Forbidden),
    ]
}

fn tokens(minor: u32) -> Vec<Case> {
    let another = "/api/v1/namespaces/unmoor/serviceaccounts/default/token";
    let mut cases = vec![post(another, json!({"spec": {}}), Forbidden)];
    let refused = if minor >= 30 { Denied("bound to its own Node") } else { Forbidden };
    cases.push(post(TOKEN, json!({"spec": {}}), refused));
    cases.push(post(TOKEN, bound_to("Pod", "agent-other"), refused));
    cases.push(post(TOKEN, bound_to("Node", "other"), refused));
    if minor >= 31 {
        cases.push(post(TOKEN, bound_to("Node", "own"), Allowed));
    }
    cases
}

pub fn foreign_audience() -> Case {
    let mut request = bound_to("Node", "own");
    request["spec"]["audiences"] = json!(["vault"]);
    post(TOKEN, request, Denied("this audience"))
}

fn other_writes() -> Vec<Case> {
    let objects = [
        "/api/v1/persistentvolumes/a",
        "/api/v1/namespaces/default/persistentvolumeclaims/a",
        "/api/v1/namespaces/unmoor/configmaps/unmoor",
        "/apis/storage.k8s.io/v1/volumeattachments/a",
        "/apis/apps/v1/namespaces/unmoor/daemonsets/unmoor",
        "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/unmoor-nodes",
        // No agent can cost a Longhorn volume a copy, even on its own node.
        "/apis/longhorn.io/v1beta2/namespaces/longhorn-system/replicas/own",
        "/apis/longhorn.io/v1beta2/namespaces/longhorn-system/engines/own",
        "/apis/longhorn.io/v1beta2/namespaces/longhorn-system/volumes/own",
        "/apis/longhorn.io/v1beta2/namespaces/longhorn-system/nodes/own",
    ];
    let refusals = |path| [delete(path, Forbidden), patch(path, json!({}), Forbidden)];
    objects.into_iter().flat_map(refusals).collect()
}

fn bound_to(kind: &str, name: &str) -> Value {
    json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": kind, "name": name}}})
}

fn condition(kind: &str, status: &str) -> Value {
    json!({"status": {"conditions": [{"type": kind, "status": status}]}})
}

fn lease(name: &str, holder: &str) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": name, "namespace": "unmoor"},
        "spec": {"holderIdentity": holder},
    })
}

fn case(method: Method, path: &str, body: Value, answer: Answer) -> Case {
    Case { method, path: path.into(), body, answer }
}

fn patch(path: &str, body: Value, answer: Answer) -> Case {
    case(Method::PATCH, path, body, answer)
}

fn post(path: &str, body: Value, answer: Answer) -> Case {
    case(Method::POST, path, body, answer)
}

fn delete(path: &str, answer: Answer) -> Case {
    case(Method::DELETE, path, Value::Null, answer)
}

//! A stand-in for Longhorn: its `v1beta2` resources, and the parts of its manager that evict and
//! that move a volume.
//!
//! It follows longhorn-manager's node webhook, `shouldEvictReplica`, `EvictReplicas` and
//! `cleanupEvictionRequestedReplicas`: an eviction needs scheduling off and a Ready node; a volume
//! gets one new replica at a time, on a node that has none; and an evicted replica is deleted only
//! once the volume has enough healthy ones without it. As the real one does, it keeps a spent
//! budget on each instance manager, and lets an attachment go before the engine has stopped.

use http::Method;
use serde_json::{Value, json};

use crate::api::{Api, NODES, name, path, text};
use crate::objects::{self, With};
use crate::support::eventually;

pub const KINDS: [&str; 7] =
    ["Node", "Volume", "Replica", "Engine", "Setting", "Shard", "BackingImage"];
const TIME: &str = "2026-01-01T00:00:00Z";

pub fn all(kind: &str) -> String {
    format!("/apis/longhorn.io/v1beta2/namespaces/default/{}s", kind.to_lowercase())
}

pub async fn install(api: &Api) {
    for kind in KINDS {
        let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let flag = json!({"type": "boolean", "default": false});
        let webhook = json!({"properties": {"spec": open.clone().with(json!({
            "properties": {"allowScheduling": flag, "evictionRequested": flag},
            "x-kubernetes-validations": [{"rule": "!(self.allowScheduling && self.evictionRequested)"}],
        }))}});
        let schema = if kind == "Node" { open.with(webhook) } else { open };
        let plural = format!("{}s", kind.to_lowercase());
        let definition = json!({
            "metadata": {"name": format!("{plural}.longhorn.io")},
            "spec": {
                "group": "longhorn.io", "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1beta2", "served": true, "storage": true,
                    "schema": {"openAPIV3Schema": schema}}],
            },
        });
        let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        match api.send(Method::POST, definitions, &definition).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            answer => drop(answer.unwrap()),
        }
        eventually(async || {
            api.send(Method::GET, &all(kind), &Value::Null).await.map_err(|error| error.to_string())
        })
        .await;
    }
}

pub fn object(kind: &str, name: &str, fields: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "default"});
    json!({"apiVersion": "longhorn.io/v1beta2", "kind": kind, "metadata": metadata}).with(fields)
}

pub fn node(name: &str) -> Value {
    let fine =
        json!([{"type": "Ready", "status": "True"}, {"type": "Schedulable", "status": "True"}]);
    let disk = json!({"conditions": fine, "diskUUID": name, "storageMaximum": 100_u64 << 30,
        "storageAvailable": 90_u64 << 30, "storageScheduled": 0});
    object(
        "Node",
        name,
        json!({
            "spec": {"name": name, "allowScheduling": true, "evictionRequested": false,
                "disks": {"disk": {"allowScheduling": true, "storageReserved": 0}}},
            "status": {"conditions": fine, "diskStatus": {"disk": disk}},
        }),
    )
}

/// A node's instance manager, and its budget, which never allows a disruption.
pub fn instance_manager(node: &str) -> [Value; 2] {
    let name = format!("instance-manager-{node}");
    let host = json!([{"name": "host", "hostPath": {"path": "/"}}]);
    let pod = objects::pod(&name, node).with(objects::owned_by("InstanceManager", &name));
    let pod = objects::labelled(pod, json!({"longhorn.io/component": "instance-manager"}));
    [pod.with(json!({"spec": {"volumes": host, "restartPolicy": "Never"}})), objects::budget(&name)]
}

pub fn replica(volume: &str, node: &str) -> Value {
    let spec = json!({"volumeName": volume, "nodeID": node, "diskID": node, "active": true, "healthyAt": TIME,
        "failedAt": ""});
    object("Replica", &format!("{volume}-r-{node}"), json!({"spec": spec}))
}

/// A volume of 1 GiB with its engine, and a healthy replica on each of these nodes.
pub fn volume(name: &str, nodes: &[&str]) -> Vec<Value> {
    let spec = json!({"numberOfReplicas": nodes.len(), "size": "1073741824",
        "dataLocality": "disabled", "replicaSoftAntiAffinity": "ignored"});
    let engine = object("Engine", &format!("{name}-e"), json!({"spec": {"volumeName": name}}));
    let replicas = nodes.iter().map(|node| replica(name, node));
    [object("Volume", name, json!({"spec": spec})), engine].into_iter().chain(replicas).collect()
}

/// Takes each volume one step: start a rebuild, finish it, or delete the evicted replica.
pub async fn reconcile(api: &Api) {
    let nodes = api.list(&all("Node")).await;
    let mut evicting = Vec::new();
    for node in nodes.iter().filter(|node| node["spec"]["evictionRequested"] == true) {
        let conditions = &api.get(&format!("{NODES}/{}", name(node))).await["status"]["conditions"];
        evicting.extend((conditions[0]["status"] == "True").then(|| name(node)));
    }
    for volume in api.list(&all("Volume")).await {
        let mut replicas = api.list(&all("Replica")).await;
        replicas.retain(|one| one["spec"]["volumeName"] == name(&volume));
        let on = |replica: &Value| text(&replica["spec"]["nodeID"]).to_owned();
        let (leaving, staying): (Vec<_>, Vec<_>) =
            replicas.iter().partition(|one| evicting.contains(&&*on(one)));
        let engine = format!("{}/{}-e", all("Engine"), name(&volume));
        let rebuild = |state| json!({"status": {"rebuildStatus": {"tcp://10.0.0.1:10000": state}}});
        let is_free = |node: &&Value| {
            node["spec"]["allowScheduling"] == true && replicas.iter().all(|r| on(r) != name(node))
        };
        if let Some(new) = staying.iter().find(|one| one["spec"]["healthyAt"] == "") {
            api.patch(&path(new), json!({"spec": {"healthyAt": TIME}})).await;
            api.patch(&engine, rebuild(Value::Null)).await;
        } else if let Some(old) = leaving.first() {
            if volume["spec"]["numberOfReplicas"].as_u64() <= Some(staying.len() as u64) {
                api.delete(&path(old)).await;
            } else if let Some(node) = nodes.iter().find(is_free) {
                let empty = json!({"spec": {"healthyAt": ""}});
                api.create(&replica(name(&volume), name(node)).with(empty)).await;
                api.patch(&engine, rebuild(json!({"isRebuilding": true, "progress": 40}))).await;
            }
        }
    }
}

/// Takes a volume one step towards the node that has a ticket for it, or to none. The steps are
/// those of `reconcileAttachDetachStateMachine`.
pub async fn step_towards(api: &Api, volume: &str, ticket: &str) {
    let path = format!("{}/{volume}", all("Volume"));
    let volume = api.get(&path).await;
    let wanted = text(&volume["spec"]["nodeID"]);
    let want = |node| json!({"spec": {"nodeID": node}});
    let enter = |state, node| json!({"status": {"state": state, "currentNodeID": node}});
    let step = match text(&volume["status"]["state"]) {
        "attached" if wanted == ticket => return,
        "attached" if wanted.is_empty() => json!({"status": {"state": "detaching"}}),
        "attached" => want(""),
        "detaching" => enter("detached", ""),
        "attaching" => enter("attached", wanted),
        _ if wanted.is_empty() => want(ticket),
        _ => enter("attaching", ""),
    };
    api.patch(&path, step).await;
}

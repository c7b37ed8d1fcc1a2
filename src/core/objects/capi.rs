//! What unmoor reads out of Cluster API's Machines and Clusters, in v1beta1 and v1beta2.

use std::collections::BTreeMap;

use derive_more::Display;
use k8s_openapi::api::core::v1::Node;
use kube_core::{DynamicObject, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_name;

pub const GROUP: &str = "cluster.x-k8s.io";
/// A Machine annotation. While it is set, the machine is not destroyed.
pub const HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/unmoor";
/// A Machine annotation. While it is set, the node is not drained.
pub const DRAIN_HOOK: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/unmoor";
/// A Machine annotation of Cluster API's own.
pub const SKIP_DETACH_WAIT: &str = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";
/// A Cluster label; `true` opts in.
pub const OPT_IN: &str = "unmoor.io/pre-terminate";
/// A Machine annotation that holds a [`HookStatus`].
pub const HOOK_STATUS: &str = "unmoor.io/pre-terminate-status";
/// On a Machine or Cluster: comma-separated objects whose data may be lost, as in
/// `release --accept`.
pub const ACCEPT: &str = "unmoor.io/accept";

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
#[display("{namespace}/{name}")]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

/// A reference to an object of any kind in the same namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    pub group: String,
    pub kind: String,
    pub name: String,
}

/// A Machine whose hook was removed while volumes may still be attached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Leftover {
    pub machine: Key,
    pub uid: String,
    pub cluster: Key,
    pub node: String,
    pub provider_id: Option<String>,
    pub infrastructure: Reference,
    /// When the hook was removed, in Unix seconds. A later attachment under the node's name may
    /// belong to another machine.
    pub let_go_at: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    pub key: Key,
    pub uid: String,
    pub cluster: Key,
    pub node: Option<String>,
    pub provider_id: Option<String>,
    pub infrastructure: Option<Reference>,
    pub is_control_plane: bool,
    pub is_paused: bool,
    pub is_deleting: bool,
    /// The drain is over, and only pre-terminate hooks block the deletion.
    pub awaits_hooks: bool,
    pub has_hook: bool,
    /// Only pre-drain hooks keep the drain from starting.
    pub awaits_drain_hooks: bool,
    pub has_drain_hook: bool,
    pub accept: Vec<String>,
    pub status: Option<HookStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    pub uid: String,
    pub opts_in: bool,
    pub is_paused: bool,
    pub is_deleting: bool,
    pub control_plane: Option<Reference>,
    pub accept: Vec<String>,
}

/// The status that the controller writes on a Machine while it handles the Machine's hook.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HookStatus {
    pub version: u32,
    /// Identifies a status that was copied from another Machine, as by a restore from a backup.
    pub machine_uid: String,
    /// RFC 3339. The deadline counts from it.
    pub since: String,
    pub message: String,
    /// Data was found that lives only on the node, so no deadline ends the hook.
    pub holds_data: bool,
    /// The node has been searched for local data. Until then it may have some.
    pub was_seen: bool,
    /// The Machine has not been drained yet. The deadline restarts after the drain.
    pub is_before_drain: bool,
    /// Data found only through the node's pods, by object. Kept for when the pods are gone.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub data: BTreeMap<String, String>,
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|it| !it.is_empty()).map(str::to_owned)
}

fn reference(value: &Value) -> Option<Reference> {
    let versioned = value["apiVersion"].as_str().and_then(|it| it.split_once('/'));
    let group = text(&value["apiGroup"]).or(versioned.map(|(group, _)| group.to_owned()))?;
    let found = Reference { group, kind: text(&value["kind"])?, name: text(&value["name"])? };
    (is_name(&found.group) && is_name(&found.name)).then_some(found)
}

fn accepted(annotations: &BTreeMap<String, String>) -> Vec<String> {
    let names = annotations.get(ACCEPT).into_iter().flat_map(|it| it.split([',', ' ', '\n']));
    names.map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
}

/// Whether the Node's `spec.providerID` is set, and differs from a known `provider_id`.
pub fn is_another_machine(node: &Node, provider_id: Option<&str>) -> bool {
    let own =
        node.spec.as_ref().and_then(|it| it.provider_id.as_deref()).filter(|it| !it.is_empty());
    own.zip(provider_id).is_some_and(|(own, other)| own != other)
}

impl Reference {
    /// Whether this kind represents an existing host, which runs on after the object is deleted.
    pub fn leaves_host_running(&self) -> bool {
        ["CustomMachine", "ByoMachine", "RemoteMachine"].contains(&&*self.kind)
    }
}

impl Machine {
    /// Whether the hook is being kept because of data that exists only on the node.
    pub fn holds_data(&self) -> bool {
        self.has_hook && self.status.as_ref().is_some_and(|it| it.holds_data)
    }

    pub fn has_any_hook(&self) -> bool {
        self.has_hook || self.has_drain_hook
    }

    /// Whether the deletion has reached the pre-terminate hooks, now or before. Cluster API keeps
    /// checking the earlier stages, so a Machine can fall back to one.
    pub fn has_reached_hooks(&self) -> bool {
        let has_begun = self.status.as_ref().is_some_and(|it| !it.is_before_drain);
        self.awaits_hooks || (self.is_deleting && has_begun)
    }
}

impl Key {
    pub fn of(object: &DynamicObject) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }

    /// The key of the Machine that a Node's annotations name.
    pub fn of_nodes_machine(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let name =
            |key| annotations.get(&format!("{GROUP}/{key}")).filter(|it| is_name(it)).cloned();
        Some(Self { namespace: name("cluster-namespace")?, name: name("machine")? })
    }
}

impl From<&DynamicObject> for Machine {
    fn from(object: &DynamicObject) -> Self {
        let (key, annotations) = (Key::of(object), object.annotations());
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let has = |kind: &str, holds: &str, reason: &str| {
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            conditions
                .any(|it| it["type"] == kind && it["status"] == holds && it["reason"] == reason)
        };
        let is_deleting = object.metadata.deletion_timestamp.is_some();
        Self {
            cluster: Key { name: text(&spec["clusterName"]).unwrap_or_default(), ..key.clone() },
            key,
            uid: object.uid().unwrap_or_default(),
            node: text(&status["nodeRef"]["name"]),
            provider_id: text(&spec["providerID"]),
            infrastructure: reference(&spec["infrastructureRef"]),
            is_control_plane: object.labels().contains_key(&format!("{GROUP}/control-plane")),
            is_paused: annotations.contains_key(&format!("{GROUP}/paused")),
            is_deleting,
            awaits_hooks: is_deleting
                && (has("Deleting", "True", "WaitingForPreTerminateHook")
                    || has("PreTerminateDeleteHookSucceeded", "False", "WaitingExternalHook")),
            has_hook: annotations.contains_key(HOOK),
            awaits_drain_hooks: is_deleting
                && (has("Deleting", "True", "WaitingForPreDrainHook")
                    || has("PreDrainDeleteHookSucceeded", "False", "WaitingExternalHook")),
            has_drain_hook: annotations.contains_key(DRAIN_HOOK),
            accept: accepted(annotations),
            status: (annotations.get(HOOK_STATUS).and_then(|it| serde_json::from_str(it).ok()))
                .filter(|it: &HookStatus| Some(&it.machine_uid) == object.metadata.uid.as_ref()),
        }
    }
}

impl From<&DynamicObject> for Cluster {
    fn from(object: &DynamicObject) -> Self {
        Self {
            uid: object.uid().unwrap_or_default(),
            opts_in: object.labels().get(OPT_IN).is_some_and(|it| it.eq_ignore_ascii_case("true")),
            // The `paused` annotation on a Cluster does not stop the deletion of its Machines.
            is_paused: object.data["spec"]["paused"] == true,
            is_deleting: object.metadata.deletion_timestamp.is_some(),
            control_plane: reference(&object.data["spec"]["controlPlaneRef"]),
            accept: accepted(object.annotations()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_its_spec_pauses_a_cluster() {
        let paused = |object| Cluster::from(&from_value(object).unwrap()).is_paused;
        assert!(paused(json!({"metadata": {}, "spec": {"paused": true}})));
        assert!(!paused(json!({"metadata": {"annotations": {"cluster.x-k8s.io/paused": ""}}})));
    }

    #[test]
    fn a_copied_status_is_not_the_machines_own() {
        let status = |uid| {
            let metadata =
                json!({"uid": uid, "annotations": {HOOK_STATUS: r#"{"machineUid": "a"}"#}});
            Machine::from(&from_value(json!({"metadata": metadata})).unwrap()).status
        };
        assert!(status("a").is_some() && status("b").is_none());
    }
}

//! Reads and marks a Node. No write here can undo someone else's, or touch `spec.unschedulable`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{ApiError, call, optional};
use crate::model::{Record, Trigger, VolumeId, marks};

/// How often a guarded write is tried against a Node that keeps changing.
pub(super) const ATTEMPTS: usize = 8;

/// All that [`edit`] can change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub taints: Vec<Taint>,
    pub annotations: BTreeMap<String, String>,
}

impl Marks {
    pub fn of(node: &Node) -> Self {
        Self { taints: taints(node).to_vec(), annotations: node.annotations().clone() }
    }

    /// Sets unmoor's taint, with the trigger as its value.
    pub fn close(&mut self, trigger: Trigger) {
        self.set_taint(marks::TAINT, trigger.as_str(), "NoSchedule");
    }

    /// Removes unmoor's taint.
    pub fn reopen(&mut self) {
        self.taints.retain(|taint| taint.key != marks::TAINT);
    }

    /// Removes the out-of-service taint, if unmoor set it.
    pub fn return_to_service(&mut self) {
        self.taints.retain(|taint| !is_our_out_of_service(taint));
    }

    pub fn set_taint(&mut self, key: &str, value: &str, effect: &str) {
        let value = Some(value.to_owned());
        match self.taints.iter_mut().find(|taint| taint.key == key && taint.effect == effect) {
            Some(taint) => taint.value = value,
            None => self.taints.push(Taint {
                key: key.to_owned(),
                value,
                effect: effect.to_owned(),
                time_added: None,
            }),
        }
    }
}

pub async fn get(client: &Client, name: &str) -> Result<Node, ApiError> {
    check_name(name)?;
    known(name, call(format!("read node {name}"), api(client).get(name)).await)
}

/// Applies `change` to the current Node, and again if someone else wrote in between. It writes
/// nothing if nothing changed, and returns the Node as it then is.
pub async fn edit(
    client: &Client,
    name: &str,
    mut change: impl FnMut(&Node, &mut Marks),
) -> Result<Node, ApiError> {
    let mut attempt = 1;
    loop {
        let node = get(client, name).await?;
        match write_marks(client, name, &node, &mut change).await {
            Err(error) if error.is_conflict() && attempt < ATTEMPTS => attempt += 1,
            written => return Ok(written?.unwrap_or(node)),
        }
    }
}

/// Holds only for this version of the Node. `None` if there was nothing to write.
pub(super) async fn write_marks(
    client: &Client,
    name: &str,
    node: &Node,
    change: impl FnOnce(&Node, &mut Marks),
) -> Result<Option<Node>, ApiError> {
    let before = Marks::of(node);
    let mut after = before.clone();
    change(node, &mut after);
    if after == before {
        return Ok(None);
    }
    let mut patch = difference(&before, &after);
    patch["metadata"]["resourceVersion"] = json!(node.resource_version());
    merge(client, name, patch).await.map(Some)
}

/// Sets one annotation, or with `None` removes it. One request.
pub async fn annotate(
    client: &Client,
    name: &str,
    key: &str,
    value: Option<&str>,
) -> Result<Node, ApiError> {
    check_name(name)?;
    merge(client, name, json!({"metadata": {"annotations": {key: value}}})).await
}

/// Sets unmoor's taint.
pub async fn close(client: &Client, name: &str, trigger: Trigger) -> Result<Node, ApiError> {
    edit(client, name, |_, marks| marks.close(trigger)).await
}

/// Removes unmoor's taint.
pub async fn reopen(client: &Client, name: &str) -> Result<Node, ApiError> {
    edit(client, name, |_, marks| marks.reopen()).await
}

#[derive(Clone, Copy, Debug)]
pub struct Condition<'a> {
    pub kind: &'a str,
    pub holds: bool,
    pub reason: &'a str,
    pub message: &'a str,
}

impl Condition<'_> {
    /// Whether the Node already says just this.
    pub fn is_on(&self, node: &Node) -> bool {
        condition(node, self.kind).is_some_and(|now| {
            now.status == self.status()
                && now.reason.as_deref().unwrap_or_default() == self.reason
                && now.message.as_deref().unwrap_or_default() == self.message
        })
    }

    fn status(&self) -> &'static str {
        if self.holds { "True" } else { "False" }
    }
}

/// Writes nothing if the Node already says so. The server merges it in by type.
pub async fn set_condition(
    client: &Client,
    name: &str,
    wanted: Condition<'_>,
) -> Result<Node, ApiError> {
    let node = get(client, name).await?;
    if wanted.is_on(&node) {
        return Ok(node);
    }
    let now = Time(Timestamp::now());
    let since = condition(&node, wanted.kind)
        .filter(|old| old.status == wanted.status())
        .and_then(|old| old.last_transition_time.clone());
    let entry = json!({
        "type": wanted.kind,
        "status": wanted.status(),
        "reason": wanted.reason,
        "message": wanted.message,
        "lastHeartbeatTime": now,
        "lastTransitionTime": since.as_ref().unwrap_or(&now),
    });
    merge_condition(client, name, entry).await
}

pub async fn remove_condition(client: &Client, name: &str, kind: &str) -> Result<Node, ApiError> {
    let node = get(client, name).await?;
    if condition(&node, kind).is_none() {
        return Ok(node);
    }
    merge_condition(client, name, json!({"type": kind, "$patch": "delete"})).await
}

pub fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

/// The value of unmoor's taint, if the Node has it.
pub fn closed_for(node: &Node) -> Option<&str> {
    let taint = taints(node).iter().find(|taint| taint.key == marks::TAINT)?;
    Some(taint.value.as_deref().unwrap_or_default())
}

/// Whether `release --powered-off` has put it out of service.
pub fn is_powered_off(node: &Node) -> bool {
    taints(node).iter().any(is_our_out_of_service)
}

pub fn is_excluded(node: &Node) -> bool {
    node.labels().get(marks::EXCLUDE).is_some_and(|value| value == "true")
}

pub fn is_our_out_of_service(taint: &Taint) -> bool {
    taint.key == marks::OUT_OF_SERVICE_TAINT
        && taint.value.as_deref() == Some(marks::OUT_OF_SERVICE_VALUE)
}

pub fn condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn is_ready(node: &Node) -> bool {
    condition(node, "Ready").is_some_and(|ready| ready.status == "True")
}

/// A JSON annotation. None if it is absent or cannot be read.
pub fn annotation<T: DeserializeOwned>(node: &Node, key: &str) -> Option<T> {
    serde_json::from_str(node.annotations().get(key)?).ok()
}

/// A line for each of unmoor's annotations that this version cannot read, or may misread.
pub(crate) fn unreadable_marks(node: &Node) -> Vec<String> {
    let versions = [
        (marks::STATUS, annotation(node, marks::STATUS).map(|it: marks::Status| it.version)),
        (marks::REQUEST, annotation(node, marks::REQUEST).map(|it: marks::Request| it.version)),
        (marks::LAST_RELEASE, annotation(node, marks::LAST_RELEASE).map(|it: Record| it.version)),
    ];
    let line = |(key, version): (&str, Option<u32>)| {
        let trouble = match version {
            None if node.annotations().contains_key(key) => "cannot be read",
            Some(version) if version > marks::FORMAT => "has a newer format",
            _ => return None,
        };
        let name = node.name_any();
        Some(format!("{key} of node {name} {trouble}; use the unmoor that its agent runs"))
    };
    versions.into_iter().filter_map(line).collect()
}

/// `status.volumesInUse`, as written.
pub fn names_in_use(node: &Node) -> &[String] {
    node.status.as_ref().and_then(|status| status.volumes_in_use.as_deref()).unwrap_or_default()
}

/// The CSI volumes in `status.volumesInUse`.
pub fn in_use(node: &Node) -> BTreeSet<VolumeId> {
    names_in_use(node).iter().filter_map(|name| VolumeId::from_unique_name(name)).collect()
}

/// `status.volumesAttached`, as written.
pub(crate) fn names_attached(node: &Node) -> impl Iterator<Item = &String> {
    let attached = node.status.iter().flat_map(|status| status.volumes_attached.iter().flatten());
    attached.map(|volume| &volume.name)
}

pub(super) fn api(client: &Client) -> Api<Node> {
    Api::all(client.clone())
}

/// The name goes into a URL and a field selector, where other characters have a meaning.
fn check_name(name: &str) -> Result<(), ApiError> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed) {
        Ok(())
    } else {
        Err(ApiError::unknown_node(name))
    }
}

fn known(name: &str, result: Result<Node, ApiError>) -> Result<Node, ApiError> {
    optional(result)?.ok_or_else(|| ApiError::unknown_node(name))
}

async fn merge(client: &Client, name: &str, patch: Value) -> Result<Node, ApiError> {
    let (nodes, params, patch) = (api(client), PatchParams::default(), Patch::Merge(patch));
    known(name, call(format!("change node {name}"), nodes.patch(name, &params, &patch)).await)
}

async fn merge_condition(client: &Client, name: &str, entry: Value) -> Result<Node, ApiError> {
    let (nodes, params) = (api(client), PatchParams::default());
    let patch = Patch::Strategic(json!({"status": {"conditions": [entry]}}));
    let doing = format!("change a condition of node {name}");
    known(name, call(doing, nodes.patch_status(name, &params, &patch)).await)
}

fn difference(before: &Marks, after: &Marks) -> Value {
    let changed: Map<String, Value> = (before.annotations.keys().chain(after.annotations.keys()))
        .filter(|key| before.annotations.get(*key) != after.annotations.get(*key))
        .map(|key| (key.clone(), json!(after.annotations.get(key))))
        .collect();
    let mut patch = json!({"metadata": {}});
    if !changed.is_empty() {
        patch["metadata"]["annotations"] = changed.into();
    }
    if before.taints != after.taints {
        patch["spec"] = json!({"taints": after.taints});
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_holds_only_what_changed() {
        let annotations = [("theirs".into(), "1".into()), ("old".into(), "2".into())].into();
        let before = Marks { taints: Vec::new(), annotations };
        let mut after = before.clone();
        after.annotations.remove("old");
        assert_eq!(
            difference(&before, &after),
            json!({"metadata": {"annotations": {"old": null}}})
        );
    }

    #[test]
    fn only_our_own_taints_are_removed() {
        let mut marks = Marks::default();
        marks.set_taint(marks::OUT_OF_SERVICE_TAINT, "nodeshutdown", "NoExecute");
        let theirs = marks.clone();
        marks.close(Trigger::ReadOnly);
        marks.close(Trigger::Shutdown);
        assert_eq!(marks.taints.len(), 2);
        assert_eq!(marks.taints[1].value.as_deref(), Some("shutdown"));
        marks.reopen();
        marks.return_to_service();
        assert_eq!(marks, theirs);
    }

    #[test]
    fn a_name_that_would_change_the_url_is_no_node() {
        for name in ["", "..", "a/status", "a?watch=1", "a,b=c", "a b"] {
            assert!(check_name(name).is_err(), "{name}");
        }
        assert!(check_name("ip-10-0-0-1.ec2.internal").is_ok());
    }
}

mod departure;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::model::VolumeId;

fn from<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// A Ready node in zone `a` with two slots of the driver `d`, changed by `patch`.
fn candidate(name: &str, patch: Value) -> (String, CandidateNode) {
    let mut node = json!({
        "metadata": {"name": name, "labels": {"zone": "a", "cores": "8"}},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    });
    for (part, fields) in patch.as_object().unwrap() {
        for (field, value) in fields.as_object().unwrap() {
            node[part][field] = value.clone();
        }
    }
    let mut candidate = CandidateNode::of(&from(node));
    let driver = json!({"name": "d", "nodeID": name, "allocatable": {"count": 2}});
    candidate.register(from(json!({"metadata": {}, "spec": {"drivers": [driver]}})));
    (name.to_owned(), candidate)
}

fn selector(key: &str, operator: &str, values: &[&str]) -> Value {
    let requirement = json!({"key": key, "operator": operator, "values": values});
    json!({"nodeSelectorTerms": [{"matchExpressions": [requirement]}]})
}

fn volume_needs(driver: &str, handle: &str) -> VolumeConstraints {
    let affinity = Some(from(selector("zone", "In", &["a"])));
    let csi = Some(VolumeId::new(driver, handle));
    VolumeConstraints { name: handle.into(), csi, affinity, places: Vec::new() }
}

fn carrying(driver: &str, handle: &str) -> PodConstraints {
    PodConstraints { volume_needs: vec![volume_needs(driver, handle)], ..PodConstraints::default() }
}

fn obstacle(other: Value, mut pod: Value, driver: &str) -> Option<String> {
    let candidates = BTreeMap::from([candidate("here", json!({})), candidate("other", other)]);
    pod["containers"] = json!([]);
    let constraints = PodConstraints {
        volume_needs: vec![volume_needs(driver, "pv")],
        ..PodConstraints::of(&from(json!({"spec": pod})))
    };
    let placed = FirstFit::new("here", &candidates).place(&constraints);
    placed.err().map(|stranded| stranded.nearest().unwrap().to_string())
}

#[test]
fn each_obstacle_is_told_apart() {
    let taint = |key, effect| json!({"spec": {"taints": [{"key": key, "effect": effect}]}});
    let conditions = |list| json!({"status": {"conditions": list}});
    let no_cni = json!([{"type": "Ready", "status": "False", "message": "NetworkPluginNotReady"}]);
    let no_routes = json!([
        {"type": "Ready", "status": "True"}, {"type": "NetworkUnavailable", "status": "True"},
    ]);
    let full = json!({"status": {
        "volumesInUse": ["kubernetes.io/csi/d^1"],
        "volumesAttached": [{"name": "kubernetes.io/csi/d^2", "devicePath": ""}],
    }});
    let cases = [
        (json!({}), None),
        (taint("gpu", "PreferNoSchedule"), None),
        (taint("gpu", "NoSchedule"), Some(Obstacle::Taint { key: "gpu" })),
        (json!({"metadata": {"labels": {}}}), Some(Obstacle::Topology { volume: "pv" })),
        (json!({"spec": {"unschedulable": true}}), Some(Obstacle::Cordoned)),
        (conditions(json!([])), Some(Obstacle::NotReady)),
        (conditions(no_cni), Some(Obstacle::Network)),
        (conditions(no_routes), Some(Obstacle::Network)),
        (full, Some(Obstacle::AttachLimit { driver: "d" })),
    ];
    for (other, expected) in cases {
        assert_eq!(obstacle(other, json!({}), "d"), expected.map(|it| it.to_string()));
    }
    assert_eq!(obstacle(json!({}), json!({}), "e").unwrap(), "without the driver e");
    let picky = json!({"nodeSelector": {"disk": "ssd"}});
    assert_eq!(obstacle(json!({}), picky, "d"), Some(Obstacle::Affinity.to_string()));
}

#[test]
fn a_toleration_must_match_key_value_and_effect() {
    let tainted = json!({"spec": {"taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]}});
    for (toleration, lands) in [
        (json!({"operator": "Exists"}), true),
        (json!({"key": "k", "operator": "Exists"}), true),
        (json!({"key": "k", "value": "v"}), true),
        (json!({"key": "k", "value": "w"}), false),
        (json!({"key": "j", "operator": "Exists"}), false),
        (json!({"operator": "Exists", "effect": "NoExecute"}), false),
    ] {
        let found = obstacle(tainted.clone(), json!({"tolerations": [toleration]}), "d");
        assert_eq!(found.is_none(), lands, "{toleration}");
    }
}

#[test]
fn every_selector_operator_is_understood() {
    let (_, candidate) = candidate("n", json!({}));
    for (key, operator, value, matches) in [
        ("zone", "In", "b", false),
        ("zone", "NotIn", "b", true),
        ("rack", "NotIn", "b", true),
        ("rack", "Exists", "", false),
        ("rack", "DoesNotExist", "", true),
        ("cores", "Gt", "7", true),
        ("cores", "Lt", "8", false),
        ("zone", "Gt", "1", false),
    ] {
        let selector = selector(key, operator, &[value]);
        assert_eq!(candidate.matches(&from(selector.clone())), matches, "{selector}");
    }
    let by_name = json!({"key": "metadata.name", "operator": "In", "values": ["n"]});
    assert!(
        candidate.matches(&from(json!({"nodeSelectorTerms": [{}, {"matchFields": [by_name]}]})))
    );
    assert!(!candidate.matches(&from(json!({"nodeSelectorTerms": [{}]}))));
}

#[test]
fn pods_that_leave_together_share_the_free_slots() {
    let candidates = BTreeMap::from([candidate("here", json!({})), candidate("other", json!({}))]);
    let pods = ["1", "2", "3"].map(|handle| carrying("d", handle));
    let mut departure = FirstFit::new("here", &candidates);
    let mut lands = |index: usize| departure.place(&pods[index]).is_ok();
    // A volume that two pods share takes one slot.
    assert_eq!([lands(0), lands(1), lands(0), lands(2)], [true, true, true, false]);
}

#[test]
fn the_reason_counts_the_nodes_nearest_miss_first() {
    let cordoned = json!({"spec": {"unschedulable": true}});
    let mut candidates = BTreeMap::from([candidate("here", json!({}))]);
    let pod = carrying("e", "pv");
    let reason = |candidates: &BTreeMap<String, CandidateNode>| {
        FirstFit::new("here", candidates).place(&pod).unwrap_err().to_string()
    };
    assert_eq!(reason(&candidates), "there is no other node");
    candidates.extend([
        candidate("a", cordoned.clone()),
        candidate("b", cordoned),
        candidate("c", json!({})),
    ]);
    assert_eq!(reason(&candidates), "no other node fits: 1 without the driver e, 2 cordoned");
}

//! What the released versions stored still opens whole. Never edit a fixture: add a directory.
//!
//! Each directory is named for a commit, and holds what that build wrote on a lab worker whose root
//! had turned read-only. `controller/` holds samples that the commit's own types wrote out.
//! `run/` is read by unit tests beside its private types, and `output/` by the cluster tier.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use unmoor::config::Settings;
use unmoor_core::model::marks::{self, Request, Status};
use unmoor_core::model::power::{Coverage, DrillRequest, NodeState};
use unmoor_core::model::{Record, Trigger};
use unmoor_core::objects::capi::{HookStatus, Leftover};
use unmoor_core::objects::node;
use unmoor_core::trigger::brakes::slots::{LeaseState, LeaseTable, Slot};

const COMMITS: [&str; 2] = ["e3bf2f3", "0853813"];

fn fixture(commit: &str, name: &str) -> String {
    std::fs::read_to_string(format!(
        "{}/tests/released/{commit}/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// Read as a `T` and written again, it has lost no field and changed no value.
#[track_caller]
fn assert_opens_whole<T: Serialize + DeserializeOwned>(stored: &str) {
    let old: Value = serde_json::from_str(stored).unwrap();
    let new = serde_json::to_value(serde_json::from_str::<T>(stored).unwrap()).unwrap();
    assert!(contains(&new, &old), "{old}\nhas become\n{new}");
}

fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().all(|(key, old)| contains(&new[key], old))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn a_nodes_annotations_and_taint() {
    for commit in COMMITS {
        let stored: Node = serde_json::from_str(&fixture(commit, "node.json")).unwrap();
        let annotations = stored.metadata.annotations.as_ref().unwrap();
        assert_opens_whole::<Status>(&annotations[marks::STATUS]);
        assert_opens_whole::<Record>(&annotations[marks::LAST_RELEASE]);
        assert_opens_whole::<Request>(&annotations[marks::REQUEST]);
        assert!(node::closed_for(&stored).and_then(Trigger::parse).is_some(), "{commit}");
    }
}

#[test]
fn the_leases_of_a_fault_still_hold_other_nodes_back() {
    for commit in COMMITS {
        let leases: Vec<Lease> = serde_json::from_str(&fixture(commit, "leases.json")).unwrap();
        let then = leases[0].spec.as_ref().unwrap().renew_time.as_ref().unwrap().0;
        let entry =
            |lease: Lease| (lease.metadata.name.clone().unwrap(), LeaseState::of(lease, then));
        let table =
            LeaseTable { node: "other".into(), entries: leases.into_iter().map(entry).collect() };
        assert!(table.reporters().iter().any(|name| name.starts_with("worker-")), "{commit}");
        for slot in [Slot::Concurrent, Slot::Hourly] {
            assert!(table.free(slot, 1).is_err() && table.free(slot, 2).is_ok(), "{commit}");
        }
    }
}

#[test]
fn the_charts_configuration_still_means_the_defaults() {
    for commit in COMMITS {
        assert_eq!(
            Settings::from_yaml(&fixture(commit, "config.yaml")).unwrap(),
            Settings::default()
        );
    }
}

#[test]
fn the_controllers_state() {
    let stored = |name| fixture("0853813", &format!("controller/{name}.json"));
    assert_opens_whole::<NodeState>(&stored("state"));
    assert_opens_whole::<DrillRequest>(&stored("drill-request"));
    assert_opens_whole::<Coverage>(&stored("coverage"));
    assert_opens_whole::<HookStatus>(&stored("hook-status"));
    assert_opens_whole::<Leftover>(&stored("leftover"));
}

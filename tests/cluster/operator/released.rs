//! The commands' JSON has every field that a released version printed.

use serde_json::{Value, json};

use super::world::World;
use crate::objects::*;
use crate::support::{eventually, source};

/// Each field of `old` that `new` lacks, or has with another type. A null may be of any type.
fn lost(path: &str, old: &Value, new: Option<&Value>) -> Vec<String> {
    match (old, new) {
        (Value::Null, Some(_)) => Vec::new(),
        (Value::Object(old), Some(Value::Object(new))) => old
            .iter()
            .flat_map(|(key, old)| lost(&format!("{path}.{key}"), old, new.get(key)))
            .collect(),
        (Value::Array(old), Some(Value::Array(new))) => old
            .iter()
            .take(1)
            .flat_map(|old| lost(&format!("{path}[0]"), old, new.first()))
            .collect(),
        (_, Some(new)) if std::mem::discriminant(old) == std::mem::discriminant(new) => Vec::new(),
        _ => vec![path.to_owned()],
    }
}

fn fixture(commit: &str, name: &str) -> Value {
    let text = std::fs::read_to_string(source(&format!("tests/released/{commit}/{name}.json")));
    serde_json::from_str(&text.unwrap()).unwrap()
}

#[tokio::test]
async fn no_field_of_the_json_is_lost() {
    for commit in ["e3bf2f3", "0853813"] {
        let mut marks = fixture(commit, "node");
        marks["status"]["conditions"]
            .as_array_mut()
            .unwrap()
            .push(json!({"type": "Ready", "status": "True"}));
        marks["spec"]["taints"][0]["value"] = "read-only".into();
        let world =
            World::of(&healthy_but([node("b").with(marks), node("c"), csi_node("c", 8)])).await;
        for (name, command) in [
            ("status", "status b"),
            ("plan", "plan a"),
            ("doctor", "doctor"),
            ("sweep", "sweep"),
            ("release", "release c --dry-run"),
            ("restore", "restore b"),
        ] {
            let printed = world.unmoor(&format!("{command} -o json")).await.json();
            let missing = lost(name, &fixture(commit, &format!("output/{name}")), Some(&printed));
            assert_eq!(missing, [""; 0], "{commit}: {printed:#}");
        }
    }
}

#[tokio::test]
async fn no_field_of_whys_json_is_lost() {
    let world = World::of(&healthy_but([super::why::next()])).await;
    let old = fixture("0853813", "output/why");
    // It reads from the API server's cache.
    eventually(async || {
        let missing = lost("why", &old, Some(&world.unmoor("why next -o json").await.json()));
        missing.is_empty().then_some(()).ok_or(format!("{missing:?}"))
    })
    .await;
}

#[test]
fn a_lost_or_changed_field_is_noticed() {
    let (old, new) =
        (json!({"a": [{"b": 1, "c": 2}], "d": null}), json!({"a": [{"b": "1"}], "e": 3}));
    assert_eq!(lost("", &old, Some(&new)), [".a[0].b", ".a[0].c", ".d"]);
}

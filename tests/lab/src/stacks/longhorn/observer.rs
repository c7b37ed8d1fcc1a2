//! Puts what Longhorn does on the timeline, and tells the referee where each engine runs.

use std::collections::HashMap;

use serde_json::Value;

use crate::api::{Api, is, name, text};
use crate::cluster::follow;
use crate::journal::{Fact, note};
use crate::worker::Worker;

pub fn observe(api: &Api) {
    type Describe = fn(&Value) -> String;
    let states: [(&str, Describe); 5] = [
        ("volumes", volume),
        ("engines", |it| format!("engine of {} is {}", volume_of(it), state(it))),
        ("replicas", replica),
        ("instancemanagers", |it| format!("instance manager on {} is {}", node(it), state(it))),
        ("nodes", |it| format!("{} is {}", name(it), if is(it, "Ready") { "up" } else { "down" })),
    ];
    for (kind, describe) in states {
        follow(api, super::path(kind), move |object, gone| {
            let deleted = if gone { ", and deleted" } else { "" };
            Some(Fact::Longhorn(describe(object) + deleted))
        });
    }
    let api = api.clone();
    std::thread::spawn(move || {
        let mut running = HashMap::new();
        api.watch(&super::path("engines"), |engine, gone| {
            let volume = volume_of(engine).to_owned();
            if gone || state(engine) == "stopped" {
                if let Some(node) = running.remove(&volume) {
                    note(Fact::Detached { volume, node, clean: None });
                }
            } else if let ("running", Some(node)) = (state(engine), Worker::named(node(engine)))
                && running.insert(volume.clone(), node) != Some(node)
            {
                note(Fact::Attached { volume, node });
            }
        })
    });
}

fn volume(volume: &Value) -> String {
    let (state, robustness) = (&volume["status"]["state"], &volume["status"]["robustness"]);
    let wanted = Some(node(volume)).filter(|node| !node.is_empty()).unwrap_or("nobody");
    format!("{} is {} and {}, wanted by {wanted}", name(volume), text(state), text(robustness))
}

fn replica(replica: &Value) -> String {
    let failed = if text(&replica["spec"]["failedAt"]).is_empty() { "" } else { ", FAILED" };
    format!("replica of {} on {} is {}{failed}", volume_of(replica), node(replica), state(replica))
}

fn volume_of(object: &Value) -> &str {
    text(&object["spec"]["volumeName"])
}

fn node(object: &Value) -> &str {
    text(&object["spec"]["nodeID"])
}

fn state(object: &Value) -> &str {
    text(&object["status"]["currentState"])
}

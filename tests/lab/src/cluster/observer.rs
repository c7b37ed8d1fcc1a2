//! Fills the journal from outside the guests, since polling inside them would slow them down.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;

use anyhow::Result;
use serde_json::Value;

use crate::api::{Api, NODES, PODS, is, is_deleting, items, name, text};
use crate::journal::{Fact, PodState, note};
use crate::worker::Worker;

pub fn start(api: &Api) -> Result<()> {
    let reports = TcpListener::bind((super::GATEWAY, 7000))?;
    std::thread::spawn(move || {
        // A writer connects once, and exits when it loses that connection.
        for (writer, connection) in reports.incoming().flatten().enumerate() {
            let lines = BufReader::new(connection).lines().map_while(Result::ok);
            std::thread::spawn(move || {
                lines.filter_map(|line| reported(writer, &line)).for_each(note);
            });
        }
    });
    follow(api, PODS.into(), pod);
    follow(api, NODES.into(), |node, _| {
        Some(Fact::Ready(Worker::named(name(node))?, is(node, "Ready")))
    });
    let api = api.clone();
    std::thread::spawn(move || {
        let mut seen = HashSet::new();
        api.watch("/api/v1/namespaces/default/events", |event, gone| {
            let version = text(&event["metadata"]["resourceVersion"]).to_owned();
            if let Some(fact) = said(event).filter(|_| !gone && seen.insert(version)) {
                note(fact);
            }
        })
    });
    Ok(())
}

/// Notes each object's fact whenever it changes.
pub fn follow(
    api: &Api,
    path: String,
    fact_of: impl Fn(&Value, bool) -> Option<Fact> + Send + 'static,
) {
    let api = api.clone();
    std::thread::spawn(move || {
        let mut last = HashMap::new();
        api.watch(&path, |object, gone| {
            let uid = text(&object["metadata"]["uid"]).to_owned();
            if let Some(fact) = fact_of(object, gone)
                && last.insert(uid, fact.clone()).as_ref() != Some(&fact)
            {
                note(fact);
            }
        })
    });
}

/// A line from a writer, or from the slow driver.
fn reported(writer: usize, line: &str) -> Option<Fact> {
    let [volume, slot, record] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
    if let ("unstaged", Some(node)) = (volume, Worker::named(record)) {
        return Some(Fact::Unstaged { volume: slot.into(), node });
    }
    let node = Worker::named(record.split(' ').next()?)?;
    Some(Fact::Acknowledged {
        volume: volume.into(),
        slot: slot.parse().ok()?,
        node,
        writer,
        record: record.into(),
    })
}

fn pod(pod: &Value, gone: bool) -> Option<Fact> {
    let state =
        &items(&pod["status"]["containerStatuses"]).first().unwrap_or(&Value::Null)["state"];
    let observed = &pod["status"]["observedGeneration"];
    let is_observed = observed.is_number() && *observed == pod["metadata"]["generation"];
    let state = match () {
        () if gone => PodState::Gone,
        () if state["terminated"].is_object() => PodState::Stopped,
        () if is_deleting(pod) && is_observed => PodState::Acknowledged,
        () if is_deleting(pod) => PodState::Deleting,
        () if state["running"].is_object() => PodState::Running,
        () => return None,
    };
    let name = format!("{}/{}", text(&pod["metadata"]["namespace"]), name(pod));
    Some(Fact::Pod { name, node: Worker::named(text(&pod["spec"]["nodeName"]))?, state })
}

fn said(event: &Value) -> Option<Fact> {
    let sources = [&event["reportingComponent"], &event["source"]["component"]];
    sources.into_iter().find(|source| text(source).contains("unmoor"))?;
    Some(Fact::Said {
        node: Worker::named(text(&event["involvedObject"]["name"]))?,
        reason: text(&event["reason"]).into(),
        message: text(&event["message"]).into(),
    })
}

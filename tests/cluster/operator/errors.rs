//! What goes wrong around a command: each gets one clear line and its exit code.

use std::sync::{Arc, Mutex};

use serde_json::json;

use super::proxy::Proxy;
use super::world::World;
use crate::api::path;
use crate::binary::{Ran, spawn};
use crate::objects::*;

const COMMANDS: [&str; 5] = ["status", "doctor", "release a", "restore a", "sweep"];

#[track_caller]
fn could_not_run(ran: Ran, cause: &str) {
    let ran = ran.exits(2).says(cause);
    assert!(ran.stdout.is_empty() && ran.stderr.starts_with("error: "), "{ran:?}");
    assert!(ran.stderr.lines().count() == 1 && !ran.stderr.contains('\x1b'), "{ran:?}");
}

#[tokio::test]
async fn an_unknown_node_is_named() {
    let world = World::of(&healthy()).await;
    for command in ["status", "doctor", "release", "release --powered-off", "restore"] {
        for name in ["nope", "a/status", "\x1b[2J"] {
            could_not_run(world.unmoor(&format!("{command} {name}")).await, "there is no node");
        }
    }
}

#[tokio::test]
async fn no_access_is_said() {
    let world = World::of(&healthy()).await;
    let nobody = world.plane.kubeconfig_for_user("nobody", &[]).unwrap();
    let expired = world.plane.kubeconfig_for_token("expired").unwrap();
    for words in COMMANDS.into_iter().chain(["sweep --watch"]) {
        could_not_run(Ran::from(spawn(&nobody, words)).await, "is forbidden");
        could_not_run(Ran::from(spawn(&expired, words)).await, "log in again");
    }
}

#[tokio::test]
async fn no_cluster_is_said() {
    let world = World::of(&[]).await;
    let mut gone = Proxy::start(&world, |_| None).await;
    gone.task.abort();
    (&mut gone.task).await.unwrap_err();
    // Each waits a while for a server that may be starting.
    let each = COMMANDS.map(async |words| {
        let missing = world.plane.dir().join("missing");
        could_not_run(Ran::from(spawn(&missing, words)).await, "set KUBECONFIG");
        could_not_run(gone.unmoor(words).await, "check that the API server is up");
    });
    futures::future::join_all(each).await;
}

#[tokio::test]
async fn lists_are_paged_and_an_error_on_a_later_page_gives_no_partial_answer() {
    let orphans =
        (0..520).map(|n| attachment(&n.to_string(), "gone").with(json!({"status": null})));
    let world = World::of(&healthy_but(orphans)).await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let watching = Proxy::start(&world, move |uri| {
        log.lock().unwrap().push(uri.to_owned());
        None
    });
    let watching = watching.await;
    watching.unmoor("status").await.exits(0);
    for (words, key) in [("doctor -o json", "findings"), ("sweep -o json", "attachments")] {
        assert_eq!(watching.unmoor(words).await.json()[key].as_array().unwrap().len(), 520);
    }
    let mut unpaged = seen.lock().unwrap().clone();
    unpaged.retain(|uri| !uri.contains("limit=") && !uri.ends_with("/configmaps/unmoor-coverage"));
    assert_eq!(unpaged, ["/version"]);

    let failing = Proxy::start(&world, |uri| uri.contains("continue=").then_some(400)).await;
    for words in ["status", "doctor", "release a", "sweep --apply --grace 0s"] {
        could_not_run(failing.unmoor(words).await, "cannot list volume attachments");
    }
}

#[tokio::test]
async fn a_release_rides_out_a_short_outage_and_reports_a_refusal() {
    let world = World::of(&healthy()).await;
    let forbidden = Proxy::start(&world, |uri| uri.contains("/eviction").then_some(403)).await;
    let ran = forbidden.unmoor("release a").await.exits(2);
    let last = ran.stderr.lines().last().unwrap();
    assert!(last.starts_with("error: cannot evict pod default/db"), "{ran:?}");
    let down = Proxy::start(&world, |uri| uri.contains("/eviction").then_some(503)).await;
    down.unmoor("release a --timeout 1s").await.exits(2).says("check that the API server is up");

    world.replace(&[node("a")]).await;
    let mut lists = 0;
    let flaky = Proxy::start(&world, move |uri| {
        lists += usize::from(uri.contains("/pods?"));
        (uri.contains("/pods?") && lists == 2).then_some(503)
    });
    flaky.await.unmoor("release a").await.exits(0);
}

#[tokio::test]
async fn text_from_the_cluster_cannot_steer_the_terminal() {
    const HOSTILE: &str = "\x1b]0;title\x07\u{9b}2J\r\u{202e}\nforged line";
    let record = json!({"version": 1, "trigger": "shutdown", "by": "agent", "outcome": "released",
        "startedAt": HOSTILE, "durationMs": 1, "deadlineMs": 1, "notes": [HOSTILE]});
    let failing = ["a", "gone"].map(|node| attachment("old", node).with(detach_fails(HOSTILE)));
    let world = World::of(&[node("a").with(annotated("unmoor.io/last-release", record))]).await;
    for attachment in &failing {
        world.api.create(attachment).await;
        world.api.delete(&path(attachment)).await;
    }
    for words in ["status a", "doctor", "sweep", "release a --timeout 0s"] {
        for format in ["text", "json", "yaml"] {
            let ran = world.unmoor(&format!("{words} -o {format}")).await.prints("forged line");
            let all = format!("{}{}", ran.stdout, ran.stderr);
            let steers = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
            assert!(!all.contains(steers) && !all.contains("\nforged"), "{words}: {all:?}");
        }
    }
}

//! `sweep`: attachments whose Node is gone.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::node_stand_in::is_deleting;
use super::world::World;
use crate::api::{ATTACHMENTS, name, path, text};
use crate::binary::{Ran, spawn};
use crate::objects::*;
use crate::support::{eventually, install_chart, run};

const STRIP: &str = "sweep --apply --grace 1s --strip-finalizers disk.example.com";

/// Being deleted, with the attacher's finalizer and a detach error.
async fn create_stale(world: &World, name: &str, node: &str, patch: Value) -> String {
    let stale = attachment(name, node).with(detach_fails("instance not found")).with(patch);
    world.api.create(&stale).await;
    world.api.delete(&path(&stale)).await;
    path(&stale)
}

#[tokio::test]
async fn stale_attachment() {
    let world = World::of(&healthy()).await;
    world.unmoor_reading_only("sweep").await.exits(0).prints("Every attachment has its Node.");
    let stale = create_stale(&world, "stale", "gone", json!({})).await;
    let on_a_live_node = create_stale(&world, "live", "a", json!({})).await;

    let report = world.unmoor_reading_only("sweep -o json").await.exits(1).json();
    let [entry] = &report["attachments"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(entry["name"], attachment_name("stale", "gone"));
    assert_eq!([&entry["node"], &entry["action"]], ["gone", "report"]);
    assert!(text(&entry["reason"]).contains("instance not found"));
    for words in [
        "sweep --apply --grace 0s",
        "sweep --apply --grace 0s --strip-finalizers other.example.com",
        "sweep --grace 0s --strip-finalizers disk.example.com",
    ] {
        world.unmoor_reading_only(words).await.exits(1);
    }

    world.unmoor(STRIP).await.exits(0).says("the backend may still hold the disk").prints("gone");
    assert!(world.api.get(&stale).await.is_null());
    assert_eq!(world.api.get(&on_a_live_node).await["metadata"]["finalizers"], json!([FINALIZER]));
}

#[tokio::test]
async fn only_the_attachers_finalizer_of_a_failing_detach_is_stripped() {
    let world = World::of(&[]).await;
    let no_error = json!({"status": {"detachError": null}});
    let slow = create_stale(&world, "slow", "gone", no_error).await;
    let two = json!({"metadata": {"finalizers": [FINALIZER, "backup.example.com/hold"]}});
    let held = create_stale(&world, "held", "gone", two).await;
    world.unmoor(STRIP).await.exits(1);
    assert_eq!(world.api.get(&slow).await["metadata"]["finalizers"], json!([FINALIZER]));
    let left = json!(["backup.example.com/hold"]);
    assert_eq!(world.api.get(&held).await["metadata"]["finalizers"], left);
}

#[tokio::test]
async fn leaked_attachment() {
    let (leaked, spared) = (attachment("leaked", "gone"), attachment("spared", "back"));
    let world = World::of(&healthy_but([leaked.clone(), spared.clone()])).await;
    let report = world.unmoor_reading_only("sweep --grace 0s -o json").await.exits(1).json();
    assert_eq!([0, 1].map(|n| text(&report["attachments"][n]["action"])), ["delete"; 2]);

    // The grace is timed by the command's own clock, which runs on while it is stopped.
    let mut sweep = world.spawn("sweep --apply --grace 10s -o json");
    let mut progress = BufReader::new(sweep.stderr.take().unwrap()).lines();
    let warning = progress.next_line().await.unwrap().unwrap();
    let pid = Pid::from_raw(sweep.id().unwrap().try_into().unwrap());
    kill(pid, Signal::SIGSTOP).unwrap();
    assert!(warning.contains("taken to be powered off"), "{warning}");
    assert!(!world.api.get(&path(&leaked)).await.is_null(), "it did not wait for the grace");
    world.api.create(&node("back")).await;
    kill(pid, Signal::SIGCONT).unwrap();

    let report = Ran::from(sweep).await.exits(0).json();
    let mut states =
        [0, 1].map(|n| ["node", "state"].map(|key| text(&report["attachments"][n][key])));
    states.sort();
    assert_eq!(states, [["back", "node-is-back"], ["gone", "gone"]]);
    let left = world.api.list(ATTACHMENTS).await;
    assert_eq!(left.len(), 2);
    assert!(left.iter().all(|one| name(one) != name(&leaked) && !is_deleting(one)));
}

#[tokio::test]
async fn the_charts_deployment_sweeps_with_its_own_arguments_and_access() {
    let world = World::of(&healthy()).await;
    let strip = format!("sweep.stripFinalizers={{{DRIVER}}}");
    install_chart(
        world.plane,
        &["sweep.enabled=true", "sweep.apply=true", "sweep.grace=1s", &strip],
    );
    let deployment =
        world.api.get("/apis/apps/v1/namespaces/unmoor/deployments/unmoor-sweep").await;
    let args = deployment["spec"]["template"]["spec"]["containers"][0]["args"].as_array().unwrap();
    let words = args.iter().map(text).collect::<Vec<_>>().join(" ") + " --interval=1s";
    let token =
        run(world.plane.kubectl().args(["create", "token", "unmoor-sweep", "-n", "unmoor"]));
    let sweep = spawn(&world.plane.kubeconfig_for_token(token.trim()).unwrap(), &words);

    // It is deleted first, and stripped when its detach then fails.
    let orphan = attachment("orphan", "gone").with(detach_fails("instance not found"));
    world.api.create(&orphan).await;
    eventually(async || {
        let left = world.api.get(&path(&orphan)).await;
        left.is_null().then_some(()).ok_or(left.to_string())
    })
    .await;
    assert_eq!(world.api.list(ATTACHMENTS).await.len(), 1);
    kill(Pid::from_raw(sweep.id().unwrap().try_into().unwrap()), Signal::SIGTERM).unwrap();
    Ran::from(sweep).await.exits(0).says(&format!("deleted {}", name(&orphan)));
}

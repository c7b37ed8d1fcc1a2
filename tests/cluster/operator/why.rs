//! `why`, and the stale attachments that `doctor` finds by the same reasoning.

use serde_json::{Value, json};

use super::doctor::findings;
use super::world::World;
use crate::api::{path, text};
use crate::objects::*;
use crate::support::eventually;

fn pending(pod: Value) -> Value {
    pod.with(json!({"status": {"phase": "Pending", "conditions": null, "containerStatuses": null}}))
}

/// The successor of `db`, which waits on `b`.
fn next() -> Value {
    pending(pod("db", "b")).with(json!({"metadata": {"name": "next"}}))
}

fn listing(node: Value) -> Value {
    node.with(json!({"status": {"volumesInUse": [format!("kubernetes.io/csi/{DRIVER}^db")]}}))
}

fn without(mut objects: Vec<Value>, gone: &[Value]) -> Vec<Value> {
    objects.retain(|object| !gone.iter().any(|it| path(it) == path(object)));
    objects
}

fn of_earlier_machine() -> Value {
    attachment("db", "a").with(annotated("csi.alpha.kubernetes.io/node-id", "vm-1041"))
}

#[tokio::test]
async fn doctor_finds_an_attachment_that_is_stale_on_a_node_that_exists() {
    let world = World::of(&[]).await;
    let (db, finished) = (pod("db", "a"), json!({"status": {"phase": "Succeeded"}}));
    for (objects, cause) in [
        (without(healthy(), std::slice::from_ref(&db)), "Kubernetes is not detaching it"),
        (healthy_but([bare(db.clone()).with(finished)]), "Kubernetes is not detaching it"),
        (
            without(healthy_but([listing(node("a"))]), std::slice::from_ref(&db)),
            "volumesInUse keeps it",
        ),
        (without(healthy(), &[volume("db")]), "its PersistentVolume is gone"),
        (healthy_but([of_earlier_machine()]), "vm-1041, an earlier machine"),
    ] {
        world.replace(&objects).await;
        assert_eq!(findings(&world, "doctor").await.len(), 1, "{cause}");
        world.unmoor("doctor a").await.prints("pv-db on a").prints(cause);
    }
    let current = attachment("db", "a").with(annotated("csi.alpha.kubernetes.io/node-id", "a"));
    world.replace(&healthy_but([current])).await;
    assert_eq!(findings(&world, "doctor").await, [""; 0]);
}

#[tokio::test]
async fn why_names_the_wait_its_end_and_the_remedy() {
    let world = World::of(&[]).await;
    let (db, down) = (pod("db", "a"), || node("a").with(ready("Unknown")));
    let with = |changed: Vec<Value>| healthy_but(changed.into_iter().chain([next()]));
    let podless = |changed| without(with(changed), std::slice::from_ref(&db));
    let unattached = json!({"status": {"attached": false, "attachError": {"message": "quota"}}});
    let moved = |there| without(podless(vec![there]), &[attachment("db", "a")]);
    for (objects, [cause, by_itself, remedy]) in [
        (with(vec![]), ["default/db runs on a", "never", "Recreate"]),
        (with(vec![down()]), ["a, which is not Ready", "never", "unmoor release a"]),
        (podless(vec![listing(down())]), ["still lists it", "6 minutes", "--powered-off"]),
        (podless(vec![listing(node("a"))]), ["volumesInUse", "never forced", "unmoor volumes"]),
        (podless(vec![]), ["not detaching", "never", "kubectl delete volumeattachment"]),
        (podless(vec![of_earlier_machine()]), ["earlier machine", "never", "vm-1041 is off"]),
        (without(podless(vec![]), &[node("a")]), ["Node is gone", "6 minutes", "unmoor sweep"]),
        (moved(attachment("db", "b").with(unattached)), ["fails: quota", "retry", "attacher"]),
        (moved(attachment("db", "b")), ["no attachment holds it up", "unknown", "describe"]),
        (without(with(vec![]), &[volume("db")]), ["pv-db is gone", "never", "again"]),
    ] {
        world.replace(&objects).await;
        for asked in ["next", "pvc/db -n default"] {
            // It reads from the API server's cache.
            eventually(async || {
                let ran = world.unmoor(&format!("why {asked} -o json")).await;
                let waits = ran.json()["waits"].take();
                let has = |(key, part): (&str, &str)| text(&waits[0][key]).contains(part);
                let parts = [("cause", cause), ("byItself", by_itself), ("remedy", remedy)];
                let holds = ran.code == Some(1) && waits[1].is_null() && parts.into_iter().all(has);
                holds.then_some(()).ok_or(format!("{asked}, {cause}: {waits}"))
            })
            .await;
        }
    }
}

#[tokio::test]
async fn why_quotes_the_last_release_and_is_quiet_when_nothing_waits() {
    let blocked =
        json!({"name": "pv-db", "driver": DRIVER, "state": "blocked", "reason": "held by tar"});
    let record = json!({"version": 1, "trigger": "shutdown", "by": "agent", "outcome": "incomplete",
        "startedAt": "2026-01-01T00:00:00Z", "durationMs": 1, "deadlineMs": 1, "volumes": [blocked]});
    let world =
        World::of(&healthy_but([node("a").with(annotated("unmoor.io/last-release", record))]))
            .await;
    for asked in ["db", "pod/db", "pvc/db"] {
        eventually(async || {
            let ran = world.unmoor_reading_only(&format!("why {asked}")).await;
            (ran.code == Some(0) && ran.stdout.contains("is not waiting"))
                .then_some(())
                .ok_or(ran.stdout)
        })
        .await;
    }
    world.api.create(&next()).await;
    world.unmoor("why next").await.exits(1).prints("this one was blocked: held by tar");
    world.unmoor("why next -n other").await.exits(2).says("none in the namespace other");
    world.unmoor("why shop/db").await.exits(2).says("give a namespace with -n");
}

//! `why`, and the stale attachments that `doctor` finds by the same reasoning.

use serde_json::{Value, json};

use super::doctor::findings;
use super::longhorn_stand_in;
use super::world::World;
use crate::api::{path, text};
use crate::objects::*;
use crate::support::eventually;

fn pending(pod: Value) -> Value {
    pod.with(json!({"status": {"phase": "Pending", "conditions": null, "containerStatuses": null}}))
}

/// The successor of `db`, which waits on `b`.
pub(super) fn next() -> Value {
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
        (healthy_but([of_earlier_machine(), pending(db.clone())]), "vm-1041, an earlier machine"),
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
        (
            without(
                podless(vec![attachment("db", "a").with(detach_fails("no such VM"))]),
                &[node("a")],
            ),
            [
                "detach fails: no such VM",
                "never",
                "sweep --apply --strip-finalizers disk.example.com",
            ],
        ),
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

fn event(pod: &str, reason: &str, message: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Event", "type": "Warning", "reason": reason, "message": message,
        "metadata": {"name": format!("{pod}.{}", fastrand::u32(..)), "namespace": "default"},
        "involvedObject": {"kind": "Pod", "namespace": "default", "name": pod},
    })
}

async fn why_says(world: &World, words: &str, parts: &[&str]) {
    eventually(async || {
        let ran = world.unmoor(&format!("why {words}")).await;
        let holds = ran.code == Some(1) && parts.iter().all(|it| ran.stdout.contains(it));
        holds.then_some(()).ok_or(format!("why {words} lacks one of {parts:?}: {ran:?}"))
    })
    .await
}

#[tokio::test]
async fn why_finds_the_causes_that_no_attachment_shows() {
    let world = World::of(&[]).await;
    longhorn_stand_in::install(&world.api).await;
    let (db, on_a) = (pod("db", "a"), attachment("db", "a"));
    let with = |changed: Vec<Value>| healthy_but([next()].into_iter().chain(changed));
    let alone = |changed| without(with(changed), &[db.clone(), on_a.clone()]);
    let attachless = csi_driver().with(json!({"spec": {"attachRequired": false}}));
    let twin = volume("twin").with(json!({"spec": {"csi": {"volumeHandle": "db"}}}));
    let claims = |names: &[&str]| {
        let sources =
            names.iter().map(|it| json!({"name": it, "persistentVolumeClaim": {"claimName": it}}));
        next().with(json!({"spec": {"volumes": Vec::from_iter(sources)}}))
    };
    let shared = volume("db").with(json!({"spec": {"accessModes": ["ReadWriteMany"]}}));
    let unplaced = || next().with(json!({"spec": {"nodeName": null}}));
    let unprovisioned = claim("db").with(annotated("volume.kubernetes.io/selected-node", "lost"));
    let unprovisioned = unprovisioned.with(json!({"spec": {"volumeName": null}, "status": null}));
    let mut faulted = longhorn_stand_in::volume("db", &["gone"]);
    faulted[0]["status"] = json!({"robustness": "faulted"});
    faulted.push(volume("db").with(json!({"spec": {"csi": {"driver": "driver.longhorn.io"}}})));
    for (objects, parts) in [
        (
            without(with(vec![attachless.clone()]), std::slice::from_ref(&on_a)),
            ["default/db runs on a", "Recreate"],
        ),
        (
            with(vec![shared, node("a").with(ready("Unknown"))]),
            ["a, which is not Ready", "bring the node back"],
        ),
        (
            alone(vec![twin.clone(), claim("twin"), claims(&["db", "twin"])]),
            ["same handle", "volumeHandle"],
        ),
        (
            with(vec![twin.clone(), claim("twin"), claims(&["twin"])]),
            ["pv-db has the same handle", "db runs on a"],
        ),
        (
            without(
                with(vec![attachless, twin, claim("twin"), claims(&["twin"])]),
                std::slice::from_ref(&on_a),
            ),
            ["pv-twin", "db runs on a"],
        ),
        (
            alone(vec![csi_node("b", 1).with(json!({"spec": {"drivers": []}}))]),
            ["not registered on b", "node plugin"],
        ),
        (alone(vec![local_volume("db", "lost"), unplaced()]), ["tied to lost", "no such node"]),
        (
            alone(vec![local_volume("db", "a"), node("a").with(ready("False")), unplaced()]),
            ["tied to a", "bring it back"],
        ),
        (alone(vec![unprovisioned, unplaced()]), ["provisioned on lost", "selected-node"]),
        (alone(faulted), ["faulted", "replica on gone"]),
        (alone(vec![]), ["has yet to ask", "kube-controller-manager"]),
    ] {
        world.replace(&objects).await;
        for words in ["next", "-A", "-n default"] {
            why_says(&world, words, &parts).await;
        }
    }
}

#[tokio::test]
async fn why_reads_events_and_lists_only_the_pods_that_wait_for_a_volume() {
    let named = |name: &str| pending(pod(name, "b")).with(json!({"spec": {"volumes": null}}));
    let pulling = json!({"containerStatuses": [{"name": "app", "image": "app", "imageID": "", "ready": false,
        "restartCount": 0, "state": {"waiting": {"reason": "ImagePullBackOff"}}}]});
    let objects = [
        next(),
        named("no-secret"),
        event("no-secret", "FailedMount", "secret \"tls\" not found"),
        event("no-secret", "FailedMount", "Unable to attach or mount volumes: timed out"),
        named("no-image").with(json!({"status": pulling})),
    ];
    let world = World::of(&healthy_but(objects)).await;
    why_says(&world, "no-secret", &["last event: FailedMount: secret \"tls\" not found"]).await;
    why_says(&world, "no-image", &["has not started for another reason"]).await;
    why_says(&world, "pv/pv-db", &["pod default/next, claim default/db", "db runs on a"]).await;
    let waits = world.unmoor_reading_only("why -A -o json").await.exits(1).json()["waits"].take();
    let waiters = Vec::from_iter(waits.as_array().unwrap().iter().map(|it| text(&it["waiter"])));
    assert_eq!(waiters, ["default/next", "default/no-secret"]);
    world.unmoor("why -n kube-system").await.exits(0).prints("No pod in the namespace kube-system");
}

#[tokio::test]
async fn no_remedy_detaches_from_a_running_pod_or_needs_a_node_that_is_down() {
    let world = World::of(&healthy_but([of_earlier_machine()])).await;
    assert_eq!(findings(&world, "doctor").await, [""; 0]);
    world.unmoor("why db").await.exits(0);

    // The kubelet has registered again.
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    world.api.delete(&path(&node("a"))).await;
    world.api.create(&node("a")).await;
    world
        .api
        .patch(&path(&attachment("db", "a")), annotated("csi.alpha.kubernetes.io/node-id", "a"))
        .await;
    assert_eq!(findings(&world, "doctor").await, [""; 0]);
    let status =
        json!({"status": {"phase": "Pending", "conditions": null, "containerStatuses": null}});
    world.api.patch(&format!("{}/status", path(&pod("db", "a"))), status).await;
    why_says(&world, "db", &["earlier machine", "delete volumeattachment"]).await;

    world.replace(&without(healthy_but([listing(node("a"))]), &[volume("db")])).await;
    assert!(
        !world
            .unmoor("doctor")
            .await
            .prints("PersistentVolume is gone")
            .stdout
            .contains("delete volumeattachment")
    );
    for down in [node("a"), listing(node("a"))].map(|it| it.with(ready("Unknown"))) {
        world.replace(&without(healthy_but([down, next()]), &[pod("db", "a")])).await;
        for words in ["doctor", "why next"] {
            assert!(
                !world.unmoor(words).await.exits(1).stdout.contains("unmoor volumes"),
                "{words}"
            );
        }
    }
}

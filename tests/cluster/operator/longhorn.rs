//! Longhorn's replicas, against its resources on a real API server and a stand-in for its manager.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use unmoor::cluster::longhorn::{handovers, replicas};
use unmoor::cluster::survey::landing::nowhere_to_go;
use unmoor_core::model::VolumeId;
use unmoor_core::model::longhorn::Handover;

use super::doctor::findings;
use super::longhorn_stand_in::{self as longhorn, all, reconcile, step_towards};
use super::node_stand_in::is_deleting;
use super::world::World;
use crate::api::{PODS, name, path};
use crate::binary::Ran;
use crate::objects::*;
use crate::support::eventually;

/// A healthy cluster of these nodes, with the volume `data` replicated on `holders`.
async fn cluster(nodes: &[&str], holders: &[&str]) -> World {
    let world = World::of(&healthy_but(nodes.iter().map(|name| node(name)))).await;
    longhorn::install(&world.api).await;
    let managers = nodes.iter().flat_map(|name| longhorn::instance_manager(name)).collect();
    let nodes: Vec<_> = nodes.iter().map(|name| longhorn::node(name)).collect();
    world.api.create_all(&[nodes, managers, longhorn::volume("data", holders)].concat()).await;
    world
}

/// `allowScheduling` and `evictionRequested` of the node `a`.
async fn settings(world: &World) -> [bool; 2] {
    let node = world.api.get(&path(&longhorn::node("a"))).await;
    ["allowScheduling", "evictionRequested"].map(|key| node["spec"][key] == true)
}

async fn last_replicas(world: &World) -> Vec<String> {
    replicas(&world.api.0, "a").await.unwrap().last().map(|id| id.handle.clone()).collect()
}

async fn eviction_is_requested(world: &World) {
    eventually(async || (settings(world).await[1]).then_some(()).ok_or("no eviction".into())).await;
}

async fn db(world: &World) -> Value {
    world.api.get(&format!("{PODS}/db")).await
}

/// Does what the kubelet and the detach would, once the pod `db` is evicted.
async fn finish_db(world: &World) {
    eventually(async || is_deleting(&db(world).await).then_some(()).ok_or("not evicted".into()))
        .await;
    world.api.delete(&format!("{PODS}/db")).await;
    world.api.delete(&path(&attachment("db", "a"))).await;
}

#[tokio::test]
async fn longhorn_no_room() {
    let world = cluster(&["a", "b", "c"], &["a", "b", "c"]).await;
    let refused = world.unmoor_reading_only("release a --permanent").await.exits(1);
    refused
        .prints("volumes.longhorn.io/data: it wants 3 replicas, and without a there is room for 2");

    let no_room = |severity| [format!("{severity} longhorn-no-room volumes.longhorn.io/data")];
    assert_eq!(findings(&world, "doctor a --permanent").await, no_room("error"));
    assert_eq!(findings(&world, "doctor a").await, no_room("warning"));
    assert_eq!(findings(&world, "doctor").await, [""; 0]);
    world.unmoor("release a --until-reboot --dry-run").await.exits(0);

    let soft = longhorn::object("Setting", "replica-soft-anti-affinity", json!({"value": "true"}));
    world.api.create(&soft).await;
    assert_eq!(findings(&world, "doctor a --permanent").await, [""; 0]);
}

#[tokio::test]
async fn longhorn_last_replica() {
    let world = cluster(&["a", "b"], &["a"]).await;
    let risk = ["warning longhorn-last-replica volumes.longhorn.io/data"];
    assert_eq!(findings(&world, "doctor").await, risk);
    assert_eq!(last_replicas(&world).await, ["data"]);
    let dry = world.unmoor_reading_only("release a --dry-run").await.exits(0);
    dry.says("would have the Longhorn replica of data rebuilt elsewhere");

    world.unmoor("release a --timeout 0s").await.exits(1).prints("waiting for Longhorn");
    reconcile(&world.api).await;
    let midway = world.unmoor("release a --timeout 0s").await.exits(1);
    midway.says("replica/data: rebuilding elsewhere, 40%; 0 of 1 healthy elsewhere");
    assert!(!is_deleting(&db(&world).await), "the pod went before the data was safe");

    let release = world.spawn("release a");
    reconcile(&world.api).await;
    finish_db(&world).await;
    Ran::from(release).await.exits(0);
    assert_eq!(settings(&world).await, [true, false]);
    assert_eq!(last_replicas(&world).await, [""; 0]);
}

#[tokio::test]
async fn a_pod_has_nowhere_to_go_without_a_replica_on_a_node_that_is_heard() {
    let world = cluster(&["a", "b", "c"], &["a", "b"]).await;
    let driver = "driver.longhorn.io";
    let csi = json!({"spec": {"csi": {"driver": driver}}});
    let plugin = json!({"spec": {"drivers": [{"name": driver, "nodeID": "c"}]}});
    let objects = [volume("data").with(csi), claim("data"), pod("data", "a")];
    world.api.create_all(&[&objects[..], &[csi_node("c", 8).with(plugin)]].concat()).await;
    let reasons =
        async || Vec::from_iter(nowhere_to_go(&world.api.0, "a").await.unwrap().into_values());
    assert_eq!(reasons().await, [""; 0]);

    let now = Timestamp::now();
    world.api.create_all(&[lease("a", now), lease("b", now - SignedDuration::from_secs(30))]).await;
    let reasons = reasons().await;
    let last = "nowhere to go: Longhorn volume data has its only healthy replica here";
    assert!(reasons.iter().any(|reason| reason == last), "{reasons:?}");
}

#[tokio::test]
async fn a_permanent_release_moves_every_replica_and_restore_puts_the_settings_back() {
    let world = cluster(&["a", "b", "c", "d"], &["a", "b", "c"]).await;
    let release = world.spawn("release a --permanent");
    eviction_is_requested(&world).await;
    for _ in ["start the rebuild", "finish it", "delete the old replica"] {
        assert!(!is_deleting(&db(&world).await));
        reconcile(&world.api).await;
    }
    finish_db(&world).await;
    Ran::from(release).await.exits(0);
    let replicas = world.api.list(&all("Replica")).await;
    assert_eq!(replicas.iter().map(name).collect::<Vec<_>>(), ["data-r-b", "data-r-c", "data-r-d"]);
    assert_eq!(settings(&world).await, [false, true]);

    world.unmoor_reading_only("release a --permanent").await.exits(0);
    world.unmoor("restore a").await.exits(0).prints("put back Longhorn's settings");
    assert_eq!(settings(&world).await, [true, false]);
}

#[tokio::test]
async fn an_administrators_own_settings_survive_release_and_restore() {
    let world = cluster(&["a", "b"], &["b"]).await;
    for evicting in [false, true] {
        let own = json!({"spec": {"allowScheduling": false, "evictionRequested": evicting}});
        world.api.patch(&path(&longhorn::node("a")), own).await;
        world.unmoor("release a --permanent --timeout 0s").await.exits(1);
        assert_eq!(settings(&world).await, [false, true]);
        world.unmoor("restore a").await.exits(0);
        assert_eq!(settings(&world).await, [false, evicting]);
    }
}

#[tokio::test]
async fn a_last_replica_that_cannot_move_is_local_data() {
    let world = cluster(&["a", "b"], &["a"]).await;
    let strict = json!({"spec": {"dataLocality": "strict-local"}});
    world.api.patch(&format!("{}/data", all("Volume")), strict).await;
    let release = world.spawn("release a --permanent");
    finish_db(&world).await;
    Ran::from(release).await.exits(1).prints("Longhorn has no healthy replica of it outside a");
    world.unmoor("release a --permanent --accept-local-data").await.exits(0);
}

#[tokio::test]
async fn a_replica_that_cannot_be_understood_is_not_passed_over() {
    let world = cluster(&["a", "b"], &["a"]).await;
    world
        .api
        .patch(&path(&longhorn::replica("data", "a")), json!({"spec": {"active": "yes"}}))
        .await;
    let ran = world.unmoor_reading_only("release a").await.exits(2);
    ran.says("cannot understand replicas.longhorn.io/data-r-a");
}

/// The cluster with no pod, so that only Longhorn's data can hold a release up.
async fn idle_cluster(nodes: &[&str], holders: &[&str]) -> World {
    let world = cluster(nodes, holders).await;
    world.api.delete(&format!("{PODS}/db")).await;
    world.api.delete(&path(&attachment("db", "a"))).await;
    world
}

#[tokio::test]
async fn a_replica_is_a_copy_only_on_a_node_that_exists_is_up_and_stays() {
    let not_ready = json!([{"type": "Ready", "status": "False"}]);
    let lost_disk = json!({"status": {"diskStatus": {"disk": {"conditions": not_ready}}}});
    for trouble in ["none", "deleted", "down", "down to Longhorn", "disk", "released"] {
        let world = idle_cluster(&["a", "b", "c"], &["a", "b"]).await;
        let (b, longhorns) = (path(&node("b")), path(&longhorn::node("b")));
        match trouble {
            "deleted" => world.api.delete(&b).await,
            "down" => world.api.patch(&format!("{b}/status"), ready("Unknown")).await,
            "down to Longhorn" => world.api.patch(&longhorns, ready("False")).await,
            "disk" => world.api.patch(&longhorns, lost_disk.clone()).await,
            "released" => drop(world.unmoor("release b").await.exits(0)),
            _ => {}
        }
        let is_last = trouble != "none";
        let found = findings(&world, "doctor").await;
        assert_eq!(found.iter().any(|it| it.contains("last-replica")), is_last, "{trouble}");
        assert_eq!(
            world.remaining("release a --timeout 0s").await.len(),
            usize::from(is_last),
            "{trouble}"
        );
    }
}

#[tokio::test]
async fn a_reboot_protects_a_last_replica_only_while_it_is_in_use() {
    let world = idle_cluster(&["a", "b"], &["a"]).await;
    let volume = format!("{}/data", all("Volume"));
    let words = "release a --until-reboot --timeout 0s";
    world.api.patch(&volume, json!({"status": {"state": "detached"}})).await;
    assert_eq!(world.remaining(words).await, [""; 0]);
    assert_eq!(settings(&world).await, [true, false]);
    world.api.patch(&volume, json!({"status": {"state": "attached", "currentNodeID": "b"}})).await;
    assert_eq!(world.remaining(words).await, ["replica/data"]);
    assert_eq!(world.remaining(&format!("{words} --accept volume/data")).await, [""; 0]);
}

#[tokio::test]
async fn shards_and_backing_images_count() {
    let world = idle_cluster(&["a", "b", "c", "d"], &[]).await;
    let layout = json!({"spec": {"dataLayout": {"dataChunks": 2, "parityChunks": 1}}});
    world.api.patch(&format!("{}/data", all("Volume")), layout).await;
    let shard = |node| {
        let spec = json!({"shardGroupName": "data", "nodeID": node});
        longhorn::object("Shard", node, json!({"spec": spec, "status": {"state": "normal"}}))
    };
    let copy = |disk: &str| json!({"status": {"diskFileStatusMap": {disk: {"state": "ready"}}}});
    let image = longhorn::object("BackingImage", "golden", copy("a"));
    world.api.create_all(&[shard("a"), shard("b"), shard("c"), image.clone()]).await;

    let words = "release a --timeout 0s";
    assert_eq!(world.remaining(words).await, ["backingimage/golden"]);
    world.api.patch(&path(&image), copy("d")).await;
    assert_eq!(world.remaining(words).await, [""; 0]);
    assert_eq!(world.remaining(&format!("{words} --permanent")).await, ["shard/data"]);
    world.api.patch(&path(&shard("c")), json!({"status": {"state": "failed"}})).await;
    assert_eq!(world.remaining(words).await, ["shard/data"]);
}

#[tokio::test]
async fn the_server_of_a_shared_volume_is_evicted_and_its_detach_awaited() {
    let world = idle_cluster(&["a", "b"], &["b"]).await;
    let volume = format!("{}/data", all("Volume"));
    world.api.patch(&volume, json!({"status": {"state": "attached", "currentNodeID": "a"}})).await;
    let server = labelled(pod("db", "a"), json!({"longhorn.io/component": "share-manager"}));
    let server =
        server.with(owned_by("ShareManager", "data")).with(json!({"spec": {"volumes": null}}));
    world.api.create(&server).await;

    let words = "release a --permanent --timeout 0s";
    assert_eq!(world.remaining(words).await, ["pod/default/db"]);
    finish_db(&world).await;
    world.unmoor(words).await.exits(1).prints("Longhorn still has it attached to this node");
    world.api.patch(&volume, json!({"status": {"currentNodeID": "b"}})).await;
    world.unmoor(words).await.exits(0);
}

#[tokio::test]
async fn a_replica_on_a_silent_node_is_no_copy_although_that_looks_ready() {
    let (world, now) = (idle_cluster(&["a", "b", "c"], &["a", "b"]).await, Timestamp::now());
    world.api.create_all(&[lease("a", now), lease("b", now - SignedDuration::from_secs(30))]).await;
    assert_eq!(world.remaining("release a --timeout 0s").await.len(), 1);
}

#[tokio::test]
async fn a_volume_is_followed_until_a_pod_has_mounted_it_elsewhere() {
    use Handover::{Attaching, Done, Mounting, Stopping, Unclaimed, WantedHere};
    let (world, id) = (idle_cluster(&["a", "b"], &["a", "b"]).await, VolumeId::longhorn("data"));
    let claim = json!({"namespace": "default", "pvcName": "next"});
    let status = json!({"state": "attached", "currentNodeID": "a", "kubernetesStatus": claim});
    let volume = format!("{}/data", all("Volume"));
    world.api.patch(&volume, json!({"spec": {"nodeID": "a"}, "status": status})).await;
    let becomes = async |expected| {
        eventually(async || {
            let now = handovers(&world.api.0, "a", std::slice::from_ref(&id)).await.unwrap()[&id];
            (now == expected).then_some(()).ok_or(format!("{now:?}, not {expected:?}"))
        })
        .await;
    };
    let waiting = |name: &str, node: &str| {
        let status = json!({"phase": "Pending", "conditions": null, "containerStatuses": null});
        pod("next", node).with(json!({"metadata": {"name": name}, "status": status}))
    };
    world.api.create_all(&[waiting("here", "a"), waiting("unscheduled", "")]).await;
    for expected in [WantedHere, Stopping, Stopping, Unclaimed, Attaching, Attaching] {
        becomes(expected).await;
        if expected == Unclaimed {
            world.api.create(&waiting("next", "b")).await;
            becomes(Attaching).await;
        }
        step_towards(&world.api, "data", "b").await;
    }
    becomes(Mounting).await;
    world.api.patch(&volume, json!({"status": {"robustness": "faulted"}})).await;
    becomes(Done).await;
    world.api.patch(&volume, json!({"status": {"robustness": "healthy"}})).await;
    becomes(Mounting).await;
    // An init container may keep it Pending for long.
    let mounted = json!({"conditions": [{"type": "PodReadyToStartContainers", "status": "True"}]});
    world.api.patch(&format!("{PODS}/next/status"), json!({"status": mounted})).await;
    becomes(Done).await;
}

#[tokio::test]
async fn longhorn_share() {
    let world = idle_cluster(&["a", "b"], &["a", "b"]).await;
    let labels =
        json!({"longhorn.io/component": "share-manager", "longhorn.io/share-manager": "data"});
    let server = labelled(pod("server", "a"), labels).with(owned_by("ShareManager", "data"));
    let server = server.with(json!({"spec": {"volumes": null, "restartPolicy": "Never"}}));
    world.api.create(&server).await;
    let plans = async |words: &str, expected: &str| {
        eventually(async || {
            let plan = world.unmoor(&format!("plan a {words} -o json")).await.exits(0).json();
            let pod = plan["pods"].as_array().unwrap().iter().find(|pod| pod["name"] == "server");
            pod.filter(|pod| pod["action"] == expected).map(drop).ok_or(plan.to_string())
        })
        .await;
    };
    plans("--trigger shutdown", "release").await;
    plans("--power-off", "release").await;
    plans("--trigger read-only", "ignore").await;
    world.api.delete(&path(&longhorn::replica("data", "b"))).await;
    plans("--power-off", "ignore").await;
}

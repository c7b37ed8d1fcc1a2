//! Each answer to an eviction, the cordon that operators wait for, and releases that meet.

use std::sync::{Arc, Barrier};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::node_stand_in::is_deleting;
use super::proxy::Proxy;
use super::release::CLOSED;
use super::world::World;
use crate::api::{NODES, PODS, path};
use crate::binary::{Ran, spawn};
use crate::objects::*;
use crate::support::{eventually, run};

fn workload(name: &str, node: &str) -> [Value; 4] {
    [volume(name), claim(name), pod(name, node), attachment(name, node)]
}

async fn is_cordoned(world: &World) -> bool {
    world.node("a").await["spec"]["unschedulable"] == true
}

async fn await_cordon(world: &World) {
    eventually(async || is_cordoned(world).await.then_some(()).ok_or("no cordon".into())).await;
}

async fn is_evicted(world: &World, name: &str) -> bool {
    is_deleting(&world.api.get(&format!("{PODS}/{name}")).await)
}

#[tokio::test]
async fn the_node_is_cordoned_while_an_eviction_is_refused() {
    let world = World::of(&healthy_but([budget("db")])).await;
    let ran = world.unmoor("release a --no-cordon --timeout 0s").await.exits(1);
    ran.prints("may be waiting for a cordon");
    assert!(!is_cordoned(&world).await);

    let release = world.spawn("release a");
    await_cordon(&world).await;
    // As an operator does once it has switched over.
    world
        .api
        .patch(&path(&pod("db", "a")), json!({"metadata": {"labels": {"app": "replica"}}}))
        .await;
    eventually(async || is_evicted(&world, "db").await.then_some(()).ok_or("not evicted".into()))
        .await;
    world.api.delete(&path(&pod("db", "a"))).await;
    world.api.delete(&path(&attachment("db", "a"))).await;
    Ran::from(release).await.exits(0);
    assert!(!is_cordoned(&world).await);
    assert_eq!(world.taints("a", "unmoor").await, [CLOSED]);
}

#[tokio::test]
async fn only_unmoors_own_cordon_is_lifted() {
    let world = World::of(&healthy_but([budget("db")])).await;
    let kubectl = |verb| run(world.plane.kubectl().args([verb, "a"]));
    world.unmoor("release a --timeout 0s").await.exits(1);
    assert!(is_cordoned(&world).await);
    world.unmoor("restore a").await.exits(0).prints("lifted unmoor's cordon");
    assert!(!is_cordoned(&world).await);

    for is_theirs_from_the_start in [true, false] {
        kubectl(if is_theirs_from_the_start { "cordon" } else { "uncordon" });
        world.unmoor("release a --timeout 0s").await.exits(1);
        if !is_theirs_from_the_start {
            kubectl("uncordon");
            kubectl("cordon");
        }
        world.unmoor("restore a").await.exits(0);
        assert!(is_cordoned(&world).await);
    }
}

/// No agent lifts a cordon, of this version or of the last.
#[tokio::test]
async fn no_cordon_is_left_for_a_reboot() {
    let world = World::of(&healthy_but([budget("db")])).await;
    world.unmoor("release a --until-reboot --timeout 0s").await.exits(1).says("cordoned the node");
    assert!(!is_cordoned(&world).await);

    let release = world.spawn("release a --until-reboot");
    await_cordon(&world).await;
    kill(Pid::from_raw(release.id().unwrap().try_into().unwrap()), Signal::SIGINT).unwrap();
    assert_eq!(Ran::from(release).await.code, None);
    assert!(!is_cordoned(&world).await);
}

#[tokio::test]
async fn one_pods_refusal_does_not_end_the_others_turn() {
    let world = World::of(&[]).await;
    let admission = |kind: &str, spec: Value| {
        let version = "admissionregistration.k8s.io/v1";
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": "hold"}, "spec": spec})
    };
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"],
        "resources": ["pods/eviction"]});
    let denial = |name: &str, reason: &str| json!({"expression": format!("request.name != '{name}'"), "reason": reason, "message": "backup runs"});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]},
        "validations": [denial("a-403", "Forbidden"), denial("a-422", "Invalid")]});
    let policy = admission("ValidatingAdmissionPolicy", policy);
    let policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    world.api.send(http::Method::POST, policies, &policy).await.unwrap();
    let binding = json!({"policyName": "hold", "validationActions": ["Deny"]});
    world.api.create(&admission("ValidatingAdmissionPolicyBinding", binding)).await;
    eventually(async || {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "a-403"}});
        let answer =
            world.api.send(http::Method::POST, &format!("{PODS}/a-403/eviction"), &eviction).await;
        let answer = format!("{answer:?}");
        answer.contains("backup runs").then_some(()).ok_or(answer)
    })
    .await;

    world.replace(&healthy_but([workload("a-403", "a"), workload("a-422", "a")].concat())).await;
    let ran = world.unmoor("release a --timeout 0s").await.exits(1);
    assert_eq!(ran.stdout.matches("backup runs").count(), 2, "{ran:?}");
    assert!(is_evicted(&world, "db").await);

    world.replace(&healthy_but(workload("a-first", "a"))).await;
    let no_right =
        Proxy::start(&world, |uri| uri.contains("a-first/eviction").then_some(403)).await;
    no_right.unmoor("release a").await.exits(2).says("cannot evict pod default/a-first");
    assert!(is_evicted(&world, "db").await);
}

#[tokio::test]
async fn a_pod_in_a_namespace_that_is_being_deleted_is_waited_for() {
    let world = World::of(&healthy()).await;
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "aa"}});
    let old =
        pod("old", "a").with(json!({"metadata": {"namespace": "aa"}, "spec": {"volumes": null}}));
    world.api.create(&namespace).await;
    world.api.create(&old).await;
    world.api.delete(&path(&namespace)).await;
    let ran = eventually(async || {
        let ran = world.unmoor("release a --scope all --timeout 0s").await.exits(1);
        if ran.stdout.contains("aa/old") { Ok(ran) } else { Err(ran.stdout) }
    });
    let ran = ran.await;
    world.api.delete(&path(&old)).await;
    assert!(is_evicted(&world, "db").await && !is_cordoned(&world).await, "{ran:?}");
}

#[tokio::test]
async fn a_finalizer_holds_nothing_up_once_the_volumes_are_detached() {
    let db = pod("db", "a").with(json!({"metadata": {"finalizers": ["example.com/held"]}}));
    let world = World::of(&[]).await;
    for (mode, state) in [("", "True"), (" --powered-off", "Unknown")] {
        world.replace(&healthy_but([db.clone(), node("a").with(ready(state))])).await;
        world.api.delete(&path(&db)).await;
        let words = format!("release a --timeout 0s{mode}");
        world.unmoor(&words).await.exits(1).prints("the finalizer example.com/held");
        world.api.delete(&path(&attachment("db", "a"))).await;
        let ran = world.unmoor(&words).await;
        world.api.patch(&path(&db), json!({"metadata": {"finalizers": null}})).await;
        ran.exits(0);
    }
}

#[tokio::test]
async fn a_pod_that_outlasts_the_out_of_service_taint_is_named() {
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    let shipper = pod("db", "a").with(owned_by("DaemonSet", "shipper")).with(tolerant);
    let world = World::of(&healthy_but([shipper, node("a").with(ready("Unknown"))])).await;
    for words in ["release a --powered-off --dry-run", "release a --powered-off"] {
        world.unmoor(words).await.exits(1).prints("default/db is kept").prints("out-of-service");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_stops_a_release_before_its_next_eviction() {
    let world =
        World::of(&healthy_but([workload("db-1", "a"), workload("db-2", "a")].concat())).await;
    let kubeconfig = world.plane.kubeconfig();
    let proxy = Proxy::start(&world, move |uri| {
        if uri.contains("/eviction") {
            let mut restore = std::process::Command::new(env!("CARGO_BIN_EXE_unmoor"));
            run(restore.args(["restore", "a", "--kubeconfig"]).arg(&kubeconfig));
        }
        None
    });
    proxy.await.unmoor("release a").await.exits(1).prints("restored meanwhile");
    assert_eq!(world.api.list(PODS).await.iter().filter(|pod| is_deleting(pod)).count(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn two_releases_at_once_do_not_count_on_each_other() {
    let world = World::of(&healthy_but(workload("other", "b"))).await;
    let both = Arc::new(Barrier::new(2));
    let release = async |node: &str| {
        let (both, mut has_met) = (both.clone(), false);
        // Each has made its checks when it first writes to its Node.
        let proxy = Proxy::start(&world, move |uri| {
            if uri.contains("/nodes/")
                && uri.contains('?')
                && !std::mem::replace(&mut has_met, true)
            {
                tokio::task::block_in_place(|| both.wait());
            }
            None
        });
        proxy.await.unmoor(&format!("release {node} --timeout 0s -o json")).await.exits(1).json()
    };
    let (_, later) = tokio::join!(release("a"), release("b"));
    assert!(!(is_evicted(&world, "db").await && is_evicted(&world, "other").await));
    for (node, pod) in [("a", "db"), ("b", "other")] {
        let is_closed = !world.taints(node, "unmoor").await.is_empty();
        assert_eq!(is_closed, is_evicted(&world, pod).await, "{node}: {later}");
    }
}

#[tokio::test]
async fn marks_of_others_are_neither_lost_nor_misread() {
    let fault = json!({"key": "unmoor.io/releasing", "value": "read-only", "effect": "NoSchedule"});
    let newer = json!({"version": 2, "armedBy": ["agent", "hook"], "dryRun": true});
    let marked = node("a").with(armed()).with(annotated("unmoor.io/status", newer));
    let world = World::of(&[marked.with(json!({"spec": {"taints": [fault]}}))]).await;
    world.unmoor("status a").await.exits(0).prints("dry-run").says("has a newer format");
    world.unmoor("release a --permanent").await.exits(0);
    world
        .unmoor("release a --until-reboot")
        .await
        .exits(0)
        .says("warning: an earlier release stands, and will outlast the reboot");
    world.unmoor("restore a").await.exits(1).prints("the agent set it (read-only)");

    world.replace(&healthy_but([budget("db")])).await;
    let _release = world.spawn("release a");
    await_cordon(&world).await;
    world.api.patch(&format!("{NODES}/a"), json!({"spec": {"taints": null}})).await;
    eventually(async || {
        (world.taints("a", "unmoor").await == [CLOSED]).then_some(()).ok_or("it is open".into())
    })
    .await;
}

#[tokio::test]
async fn a_dry_run_checks_the_access_of_the_real_run() {
    let world = World::of(&healthy()).await;
    let rbac = |kind: &str, fields: Value| {
        let version = "rbac.authorization.k8s.io/v1";
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": "reader"}}).with(fields)
    };
    let rule = |resource: &str, verbs: &[&str]| json!({"apiGroups": ["*"], "resources": [resource], "verbs": verbs});
    let binding = json!({"roleRef": {"kind": "ClusterRole", "name": "reader"},
        "subjects": [{"kind": "User", "name": "reader"}]});
    let role = rbac("ClusterRole", json!({}));
    world.api.create_all(&[role.clone(), rbac("ClusterRoleBinding", binding)]).await;
    let kubeconfig = world.plane.kubeconfig_for_user("reader", &[]).unwrap();
    let mut rules = Vec::new();
    for (granted, said) in [
        (rule("*", &["get", "list"]), "cannot patch nodes/a"),
        (rule("nodes", &["patch"]), "cannot create pods/eviction for default/db"),
        (rule("pods/eviction", &["create"]), "would be safe"),
    ] {
        rules.push(granted);
        world.api.patch(&path(&role), json!({"rules": rules})).await;
        eventually(async || {
            let ran = Ran::from(spawn(&kubeconfig, "release a --dry-run")).await;
            let code = if said.starts_with("cannot") { 2 } else { 0 };
            let ran = (ran.code == Some(code), format!("{ran:?}"));
            (ran.0 && ran.1.contains(said)).then_some(()).ok_or(ran.1)
        })
        .await;
    }
}

//! `doctor`: one cause, one finding.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use unmoor::cluster::longhorn::replicas;
use unmoor::cluster::survey::holds;
use unmoor::cluster::survey::landing::nowhere_to_go;
use unmoor_core::model::{PodRules, Trigger};
use unmoor_core::trigger::brakes::Question;
use unmoor_lab_control::client_from;

use super::world::World;
use crate::api::text;
use crate::binary::{Ran, spawn};
use crate::objects::*;
use crate::support::{install_chart, run, snapshot_of};

/// Each finding as `severity check object`.
pub async fn findings(world: &World, words: &str) -> Vec<String> {
    let ran = world.unmoor(&format!("{words} -o json")).await;
    let findings = ran.json()["findings"].as_array().unwrap().clone();
    ran.exits(i32::from(!findings.is_empty()));
    let summary = |finding: &Value| {
        assert!(!text(&finding["message"]).is_empty() && !text(&finding["remedy"]).is_empty());
        ["severity", "check", "object"].map(|key| text(&finding[key])).join(" ")
    };
    findings.iter().map(summary).collect()
}

async fn each_gives_one_finding(cases: Vec<(Vec<Value>, &str)>) {
    let world = World::of(&[]).await;
    for (changed, expected) in cases {
        world.replace(&healthy_but(changed)).await;
        assert_eq!(findings(&world, "doctor a").await, [expected]);
    }
}

fn sidecar(name: &str, node: &str, kind: &str, image: &str) -> Value {
    let containers = json!([{"name": "sidecar", "image": format!("sig-storage/{image}:v4")}]);
    let spec = json!({"spec": {"volumes": null, "containers": containers}, "status": null});
    pod(name, node).with(spec).with(owned_by(kind, image))
}

#[tokio::test]
async fn what_would_only_be_quicker_is_suggested_and_is_no_finding() {
    let reports_every = |seconds: u32| {
        let status = json!({"version": 1, "kubeletStatusSeconds": seconds}).to_string();
        json!({"metadata": {"annotations": {"unmoor.io/status": status}}})
    };
    let with = |context: Value| pod("db", "a").with(json!({"spec": {"securityContext": context}}));
    let slow = [node("a"), node("b")].map(|node| node.with(reports_every(10)));
    let world =
        World::of(&healthy_but(slow.into_iter().chain([with(json!({"fsGroup": 7}))]))).await;
    let ran = world.unmoor("doctor a -o json").await;
    let summary = |it: &Value| json!([it["setting"], it["objects"]]);
    assert_eq!(
        Vec::from_iter(ran.json()["suggestions"].as_array().unwrap().iter().map(summary)),
        [
            json!(["nodeStatusUpdateFrequency", ["node/b"]]),
            json!(["fsGroupChangePolicy", ["pod/default/db"]])
        ]
    );
    let ran = world.unmoor_reading_only("doctor").await;
    ran.exits(0).prints("No findings.").prints("suggestion: node/a and 1 more: its kubelet");

    let tuned = with(json!({"fsGroup": 7, "fsGroupChangePolicy": "OnRootMismatch"}));
    world.replace(&healthy_but([node("b").with(reports_every(2)), tuned])).await;
    assert_eq!(world.unmoor("doctor a -o json").await.json(), json!({"findings": []}));
}

#[tokio::test]
async fn a_healthy_cluster_has_no_findings() {
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    let world = World::of(&healthy_but([
        node("a").with(armed()),
        node("control").with(json!({"spec": {"taints": [{"key": "c", "effect": "NoSchedule"}]}})),
        budget("db").with(json!({"status": {"disruptionsAllowed": 1}})),
        sidecar("plugin", "a", "DaemonSet", "csi-node-driver-registrar").with(tolerant),
        sidecar("attacher-1", "a", "ReplicaSet", "csi-attacher"),
        sidecar("attacher-2", "b", "ReplicaSet", "csi-attacher"),
        bare(pod("shell", "a")).with(json!({"spec": {"volumes": null}})),
        local_volume("cache", "a"),
        claim("cache"),
        pod("cache", "a"),
    ]))
    .await;
    for words in ["doctor", "doctor a", "doctor b --permanent"] {
        world.unmoor_reading_only(words).await.exits(0).prints("No findings.");
    }
}

#[tokio::test]
async fn cannot_land() {
    let b = |patch| vec![node("b").with(patch)];
    let no_network = json!({"status": {"conditions": [
        {"type": "Ready", "status": "True"}, {"type": "NetworkUnavailable", "status": "True"},
    ]}});
    let ephemeral = json!({"spec": {"volumeLifecycleModes": ["Ephemeral"]}});
    let tainted = json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}});
    let pinned = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}});
    each_gives_one_finding(vec![
        (
            vec![csi_node("b", 8).with(json!({"spec": {"drivers": []}}))],
            "error driver-registration pod/default/db",
        ),
        (b(json!({"metadata": {"labels": {"zone": "z"}}})), "error topology pod/default/db"),
        (vec![csi_node("b", 1), attachment("other", "b")], "error attach-limit pod/default/db"),
        (b(no_network), "error network pod/default/db"),
        (vec![csi_driver().with(ephemeral)], "error lifecycle-modes csidriver/disk.example.com"),
        (
            b(json!({"status": {"nodeInfo": {"kubeletVersion": "v1.99.0"}}})),
            "error version-skew node/b",
        ),
        (b(tainted), "error taints pod/default/db"),
        (b(ready("False")), "error node-readiness pod/default/db"),
        (b(json!({"spec": {"unschedulable": true}})), "error node-readiness pod/default/db"),
        (vec![pod("db", "a").with(pinned)], "error node-affinity pod/default/db"),
    ])
    .await;
}

/// Why `plan` keeps the pod `db` in a fault, as the user of this kubeconfig.
async fn kept_in_a_fault(kubeconfig: &std::path::Path) -> String {
    let ran = Ran::from(spawn(kubeconfig, "plan a --trigger read-only -o json")).await;
    let pod = ran.exits(0).json()["pods"][0].take();
    assert_eq!(pod["action"], "keep", "{pod}");
    text(&pod["reason"]).to_owned()
}

#[tokio::test]
async fn what_only_the_scheduler_would_refuse_keeps_a_pod_in_a_fault_and_refuses_no_release() {
    let db = |spec: Value| pod("db", "a").with(json!({"spec": spec}));
    let twin = |spec: Value| {
        let spec = json!({"spec": spec.with(json!({"volumes": []}))});
        labelled(pod("twin", "b"), json!({"app": "db"})).with(spec)
    };
    let runs =
        |more: Value| json!({"containers": [json!({"name": "app", "image": "app"}).with(more)]});
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}});
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let spread = term.clone().with(json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    let port = || runs(json!({"ports": [{"containerPort": 80, "hostPort": 80}]}));
    let small = node("b").with(json!({"status": {"allocatable": {"cpu": "1", "pods": "9"}}}));
    let (now, minute) = (Timestamp::now(), SignedDuration::from_mins(1));
    let world = World::of(&[]).await;
    for (changed, check, reason) in [
        (
            vec![small, db(runs(json!({"resources": {"limits": {"cpu": "2"}}})))],
            "resources",
            "short of cpu",
        ),
        (vec![db(port()), twin(port())], "host-ports", "host port 80"),
        (vec![twin(apart)], "pod-affinity", "anti-affinity"),
        (
            vec![db(json!({"topologySpreadConstraints": [spread]})), twin(json!({}))],
            "topology-spread",
            "spread",
        ),
        (vec![db(json!({"schedulerName": "stork"}))], "placement-unknown", "stork"),
        (vec![lease("a", now), lease("b", now - minute)], "node-readiness", "1 silent"),
    ] {
        world.replace(&healthy_but(changed)).await;
        assert_eq!(findings(&world, "doctor a").await, [format!("warning {check} pod/default/db")]);
        world.unmoor("release a --dry-run").await.exits(0);
        let kept = kept_in_a_fault(&world.plane.kubeconfig()).await;
        assert!(kept.contains(reason), "{kept}");
    }
}

#[tokio::test]
async fn plan_shows_that_a_fault_keeps_a_pod_for_its_budget_or_for_a_list_that_is_refused() {
    let world = World::of(&healthy_but([budget("db")])).await;
    let kept = kept_in_a_fault(&world.plane.kubeconfig()).await;
    assert_eq!(kept, "disruption budget default/db-budget allows no more disruptions");

    world.replace(&healthy()).await;
    let kinds = "--resource=nodes,pods,pvc,pv,pdb,volumeattachments,csidrivers";
    run(world.plane.kubectl().args(["create", "clusterrole", "few", "--verb=get,list", kinds]));
    let binding = ["create", "clusterrolebinding", "few", "--clusterrole=few", "--user=few"];
    run(world.plane.kubectl().args(binding));
    let kept = kept_in_a_fault(&world.plane.kubeconfig_for_user("few", &[]).unwrap()).await;
    assert!(kept.starts_with("it may have nowhere to go: cannot list CSI nodes"), "{kept}");
}

#[tokio::test]
async fn what_would_hold_a_release_up_is_found() {
    let slow = json!({"spec": {"terminationGracePeriodSeconds": 91}});
    let open = || budget("db").with(json!({"status": {"disruptionsAllowed": 1}}));
    let stuck = format!("warning stuck-attachment volumeattachment/{}", attachment_name("db", "a"));
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "db"}},
        {"name": "wal", "hostPath": {"path": "/srv/wal"}}]);
    let mounts = json!([{"name": "wal", "mountPath": "/wal"}]);
    let containers = json!([{"name": "app", "image": "app", "volumeMounts": mounts}]);
    let with_host_data =
        pod("db", "a").with(json!({"spec": {"volumes": volumes, "containers": containers}}));
    let unattached = json!({"status": {"attached": false, "attachError": {"message": "quota"}}});
    each_gives_one_finding(vec![
        (vec![node("a").with(ready("Unknown"))], "warning node-readiness node/a"),
        (
            vec![sidecar("attacher", "a", "StatefulSet", "csi-attacher")],
            "warning attacher statefulset/default/csi-attacher",
        ),
        (
            vec![sidecar("plugin", "a", "DaemonSet", "node-driver-registrar")],
            "warning storage-toleration daemonset/default/node-driver-registrar",
        ),
        (vec![budget("db")], "warning disruption-budget poddisruptionbudget/default/db-budget"),
        (
            vec![open(), open().with(json!({"metadata": {"name": "second"}}))],
            "error disruption-budget pod/default/db",
        ),
        (
            vec![pod("db", "a").with(json!({"spec": {"tolerations": [{"operator": "Exists"}]}}))],
            "warning pod-toleration pod/default/db",
        ),
        (vec![bare(pod("db", "a"))], "warning kept-pod pod/default/db"),
        (vec![with_host_data], "warning kept-pod pod/default/db"),
        (
            vec![node("a").with(armed()), pod("db", "a").with(slow)],
            "warning grace-period pod/default/db",
        ),
        (vec![attachment("db", "a").with(detach_fails("busy"))], &stuck),
        (vec![attachment("db", "a").with(unattached)], &stuck),
    ])
    .await;
}

#[tokio::test]
async fn without_a_node_every_node_is_examined() {
    let world = World::of(&healthy_but([
        node("b").with(json!({"metadata": {"labels": {"zone": "z"}}})),
        volume("web").with(json!({"spec": {"nodeAffinity": only_in("zone", "z")}})),
        claim("web"),
        pod("web", "b"),
        attachment("old", "gone"),
    ]))
    .await;
    let orphan = attachment_name("old", "gone");
    let all = [
        "error topology pod/default/db".to_owned(),
        "error topology pod/default/web".to_owned(),
        format!("warning stuck-attachment volumeattachment/{orphan}"),
    ];
    assert_eq!(findings(&world, "doctor").await, all);
    assert_eq!(findings(&world, "doctor b").await, all[1..2]);
    let ran = world.unmoor("doctor a").await.exits(1);
    ran.prints("1 outside the topology of volume pv-db [topology]\n  remedy: add a node");
}

#[tokio::test]
async fn a_local_volume_pins_the_pods_other_volumes() {
    let claims = ["db", "cache"]
        .map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    let both = pod("db", "a").with(json!({"spec": {"volumes": claims}}));
    let world = World::of(&healthy_but([local_volume("cache", "a"), claim("cache"), both])).await;
    world.unmoor("doctor a").await.exits(1).prints("topology of volume pv-cache");
}

#[tokio::test]
async fn the_agent_gets_the_same_answer_with_its_own_access() {
    let world = World::of(&healthy_but([volume("web"), claim("web"), pod("web", "a")])).await;
    install_chart(world.plane, &[]);
    let token =
        run(world.plane.kubectl().args(["create", "token", "unmoor", "--namespace=unmoor"]));
    let agent =
        client_from(&world.plane.kubeconfig_for_token(token.trim()).unwrap()).await.unwrap();
    assert_eq!(nowhere_to_go(&agent, "a").await.unwrap().len(), 0);
    assert_eq!(replicas(&agent, "a").await.unwrap().volumes().count(), 0);

    world.api.delete("/apis/storage.k8s.io/v1/csinodes/b").await;
    world.api.create(&csi_node("b", 1)).await;
    let stranded: Vec<_> = nowhere_to_go(&agent, "a").await.unwrap().into_iter().collect();
    // Either may be the one that comes second.
    let lacks_a_slot = |why: &str| why.contains("1 with no free attach slot for disk.example.com");
    assert!(stranded.len() == 2 && stranded.iter().all(|it| lacks_a_slot(&it.1)), "{stranded:?}");
    let snapshot = &snapshot_of(&agent, "a").await.unwrap();
    let (trigger, rules) = (Trigger::ReadOnly, PodRules::default());
    let question = Question { trigger, snapshot, rules, unresponsive: None };
    let held = Vec::from_iter(holds::in_a_fault(&agent, &question).await.unwrap());
    let [(uid, reason)] = &held[..] else { panic!("{held:?}") };
    let web = world.api.get("/api/v1/namespaces/default/pods/web").await;
    assert_eq!(uid.0, text(&web["metadata"]["uid"]));
    assert!(lacks_a_slot(reason), "{reason}");
    assert_eq!(findings(&world, "doctor a").await, ["error attach-limit pod/default/web"]);
}

//! "It can run elsewhere", held against the real scheduler on clusters made at random.
//!
//! `UNMOOR_PLACEMENT_CASES` is how many, and `UNMOOR_PLACEMENT_SEED` the first one's seed. With
//! `--nocapture` it prints how often a pod was kept that the scheduler then did place.

mod case;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::{Value, json};
use unmoor::cluster::node;
use unmoor::cluster::survey::holds;
use unmoor_core::model::{PodRules, Trigger};
use unmoor_core::trigger::brakes::Question;
use unmoor_lab_control::{Component, Options};

use self::case::{Case, NAMESPACES, SANDBOX};
use crate::api::{Api, NODES, name, path, text};
use crate::objects::{self, With};
use crate::support::{snapshot_of, start};

const CASES: u64 = 40;
/// How many share the scheduler at a time. unmoor reads all of them for each.
const BATCH: usize = 5;
/// Only a pod that the scheduler cannot place waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct Tally {
    released: usize,
    kept: usize,
    /// Of those, by the kind of unmoor's reason, how many the scheduler did place.
    kept_but_placed: BTreeMap<String, usize>,
}

#[tokio::test]
async fn no_pod_that_a_fault_releases_stays_pending() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().expect(name));
    let (first, count) =
        (number("UNMOOR_PLACEMENT_SEED", 0), number("UNMOOR_PLACEMENT_CASES", CASES));
    let admission = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,\
        StorageObjectInUseProtection";
    let extra_flags = vec![
        (Component::ApiServer, admission.into()),
        (Component::Scheduler, "--kube-api-qps=1000".into()),
    ];
    let plane = start(Options { scheduler: true, extra_flags, ..Options::default() }).await;
    let api = Api(plane.client().await.unwrap());
    for (name, team) in NAMESPACES {
        let metadata = json!({"name": name, "labels": {"team": team}});
        api.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    }
    let class = json!({"metadata": {"name": SANDBOX}, "handler": SANDBOX, "overhead": {"podFixed": {"cpu": "600m"}}});
    api.send(http::Method::POST, "/apis/node.k8s.io/v1/runtimeclasses", &class).await.unwrap();

    let mut tally = Tally::default();
    for seeds in Vec::from_iter(first..first + count).chunks(BATCH) {
        play(&api, &Vec::from_iter(seeds.iter().copied().map(Case::new)), &mut tally).await;
        clear(&api).await;
    }
    println!("{count} cases: {tally:?}");
    // To keep every pod would pass too.
    let needless: usize = tally.kept_but_placed.values().sum();
    assert!(count < CASES || (tally.kept > 0 && needless * 4 < tally.released), "{tally:?}");
}

async fn play(api: &Api, cases: &[Case], tally: &mut Tally) {
    join_all(cases.iter().map(|case| api.create_all(&case.objects))).await;
    let (mut released, mut kept) = (Vec::new(), Vec::new());
    let mut reasons = BTreeMap::new();
    for case in cases {
        reasons.extend(held(api, case).await);
        for pod in &case.movers {
            if reasons.contains_key(name(pod)) { &mut kept } else { &mut released }.push(pod);
        }
    }
    join_all(cases.iter().map(|case| node::close(&api.0, &case.faulty, Trigger::ReadOnly)))
        .await
        .into_iter()
        .for_each(|closed| drop(closed.unwrap()));
    let_the_scheduler_see_the_nodes(api, cases[0].seed).await;

    replace(api, &released).await;
    await_pods(api, &released, is_placed).await;
    // What would have become of the others. A refusal is final enough for a statistic.
    replace(api, &kept).await;
    let is_tried = |pod: &Value| is_placed(pod) || !pod["status"]["conditions"].is_null();
    for pod in await_pods(api, &kept, is_tried).await.iter().filter(|pod| is_placed(pod)) {
        let kind = reasons[name(pod)].split(':').next().unwrap();
        *tally.kept_but_placed.entry(kind.into()).or_default() += 1;
    }
    tally.released += released.len();
    tally.kept += kept.len();
}

/// By the pod's name, why a fault keeps it.
async fn held(api: &Api, case: &Case) -> BTreeMap<String, String> {
    let snapshot = &snapshot_of(&api.0, &case.faulty).await.unwrap();
    let (trigger, rules) = (Trigger::ReadOnly, PodRules::default());
    let question = Question { trigger, snapshot, rules, unresponsive: None };
    let holds = holds::in_a_fault(&api.0, &question).await.unwrap();
    let pods = snapshot.pods.iter();
    pods.filter_map(|pod| Some((pod.name.clone(), holds.get(&pod.uid)?.clone()))).collect()
}

/// It learns of nodes in order, so it knows them all once it has put a pod on a newer one.
async fn let_the_scheduler_see_the_nodes(api: &Api, seed: u64) {
    let name = format!("marker-{seed}");
    let marker = objects::node(&name).with(json!({"status": {"allocatable": {"pods": "1"}}}));
    let pod = objects::pinned(objects::pod(&name, &name)).with(json!({
        "metadata": {"namespace": NAMESPACES[0].0, "labels": null},
        "spec": {"nodeName": null, "volumes": null}, "status": null,
    }));
    api.create(&marker).await;
    api.create(&pod).await;
    await_pods(api, &[&pod], is_placed).await;
}

async fn replace(api: &Api, pods: &[&Value]) {
    join_all(pods.iter().map(async |pod| api.delete(&path(pod)).await)).await;
    for pod in pods {
        api.create(pod).await;
    }
}

fn is_placed(pod: &Value) -> bool {
    !text(&pod["spec"]["nodeName"]).is_empty()
}

async fn await_pods(api: &Api, pods: &[&Value], is_done: impl Fn(&Value) -> bool) -> Vec<Value> {
    let (started, mut done) = (Instant::now(), Vec::new());
    for path in pods.iter().map(|pod| path(pod)) {
        done.push(loop {
            let pod = api.get(&path).await;
            if is_done(&pod) {
                break pod;
            }
            let why = &pod["status"]["conditions"][0]["message"];
            assert!(
                started.elapsed() < PATIENCE,
                "{path}, whose name has its seed, is Pending: {why}"
            );
            tokio::time::sleep(Duration::from_millis(50)).await;
        });
    }
    done
}

async fn clear(api: &Api) {
    let within = |kind| NAMESPACES.map(|(name, _)| format!("/api/v1/namespaces/{name}/{kind}"));
    let rest = [NODES, "/api/v1/persistentvolumes", "/apis/storage.k8s.io/v1/csinodes"];
    let all = [within("pods"), within("persistentvolumeclaims"), rest.map(String::from)].concat();
    join_all(all.iter().map(|collection| api.delete(collection))).await;
}

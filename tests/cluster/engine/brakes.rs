//! The brakes of several nodes, each with its own credential.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::Method;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::json;
use unmoor::brakes::Brakes;
use unmoor_core::model::{PodRules, Trigger};
use unmoor_core::trigger::brakes::{Answer, Limits, Question};

use super::stage::{LEASES, Stage, ensure, run, skip};
use super::wire::{preempted, with_outage};
use crate::api::{NODES, PODS, name, text};
use crate::objects::{self, With};
use crate::support::{eventually, snapshot_of};

const LIMITS: Limits = Limits { max_concurrent: 1, max_per_hour: 2, storm_limit: 3 };

struct Faulty {
    name: String,
    client: Client,
    brakes: Brakes,
}

impl Faulty {
    /// A node with one pod that could move.
    async fn add(stage: &Stage, name: &str) -> Self {
        let client = stage.add_agent(name).await;
        stage.add_pod(name, name, json!({})).await;
        Self::restarted(name, client)
    }

    fn restarted(name: &str, client: Client) -> Self {
        Self {
            name: name.into(),
            brakes: Brakes::new(client.clone(), "unmoor", name, LIMITS),
            client,
        }
    }

    /// The kept pods by name, or the reason to wait.
    async fn ask(
        &mut self,
        unresponsive: Option<&str>,
    ) -> Result<BTreeMap<String, String>, String> {
        let snapshot = &snapshot_of(&self.client, &self.name).await.unwrap();
        let (rules, unresponsive) = (PodRules::default(), unresponsive.map(Into::into));
        let question = Question { trigger: Trigger::ReadOnly, snapshot, rules, unresponsive };
        match self.brakes.ask(&question).await {
            Answer::Wait(reason) => Err(reason),
            Answer::Permit { holds } => Ok((snapshot.pods.iter())
                .filter_map(|pod| Some((pod.name.clone(), holds.get(&pod.uid)?.clone())))
                .collect()),
        }
    }

    async fn report(&mut self) {
        assert_waits(self.ask(None).await, "given time to report");
    }

    /// The answer once every short pause is over.
    async fn ask_later(&mut self) -> Result<BTreeMap<String, String>, String> {
        skip(Duration::from_secs(6)).await;
        self.ask(None).await
    }
}

#[track_caller]
fn assert_waits(answer: Result<BTreeMap<String, String>, String>, part: &str) {
    assert!(
        answer.as_ref().is_err_and(|reason| reason.contains(part)),
        "no {part:?} in {answer:?}"
    );
}

async fn add_healthy(stage: &Stage, prefix: &str, count: usize) {
    for name in (0..count).map(|index| format!("{prefix}-healthy-{index}")) {
        stage.api.create_all(&[objects::node(&name), objects::csi_node(&name, 16)]).await;
    }
}

/// As `name=holder`.
async fn leases(stage: &Stage) -> Vec<String> {
    let leases = stage.api.list(LEASES).await;
    leases
        .iter()
        .map(|it| format!("{}={}", name(it), text(&it["spec"]["holderIdentity"])))
        .collect()
}

#[test]
fn fault_storm() {
    run(async {
        let stage = Stage::alone().await;
        add_healthy(&stage, "storm", 2).await;
        let mut nodes = Vec::new();
        for name in ["storm-a", "storm-b", "storm-c"] {
            nodes.push(Faulty::add(&stage, name).await);
        }
        for node in &mut nodes {
            node.report().await;
        }
        for node in &mut nodes {
            assert_waits(node.ask_later().await, "3 of 5 nodes");
        }

        // In a larger cluster three are no majority, but a node that is not Ready is a fourth.
        add_healthy(&stage, "storm-more", 6).await;
        let fourth = format!("{NODES}/storm-healthy-0/status");
        stage.api.patch(&fourth, objects::ready("Unknown")).await;
        assert_waits(nodes[0].ask_later().await, "more than faults.stormLimit (3)");
        assert!(leases(&stage).await.iter().all(|lease| lease.starts_with("unmoor-fault-")));

        // One that has been dead for long says nothing about this fault.
        let mut long_dead = objects::ready("Unknown");
        long_dead["status"]["conditions"][0]["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
        stage.api.patch(&fourth, long_dead).await;
        assert_eq!(nodes[0].ask_later().await, Ok(BTreeMap::new()));
    });
}

#[test]
fn slots_limit_releases_at_once_and_in_an_hour() {
    run(async {
        let stage = Stage::alone().await;
        add_healthy(&stage, "slot", 4).await;
        let mut a = Faulty::add(&stage, "slot-a").await;
        let mut b = Faulty::add(&stage, "slot-b").await;
        a.report().await;
        b.report().await;
        a.ask_later().await.unwrap();
        assert_waits(
            b.ask_later().await,
            "faults.maxConcurrent (1) is reached; releasing now: slot-a",
        );

        // Neither a further pass nor a restart of the agent takes another hourly slot.
        a.brakes.give_back().await;
        a.ask_later().await.unwrap();
        let mut a = Faulty::restarted("slot-a", a.client);
        a.report().await;
        a.ask_later().await.unwrap();
        let held = ["unmoor-hour-0=slot-a", "unmoor-slot-0=slot-a"];
        assert_eq!(leases(&stage).await[2..], held);

        // The holder renews its slot; once it has died, the slot is free for the next.
        let slot = format!("{LEASES}/unmoor-slot-0");
        let lapsed = json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}});
        stage.api.patch(&slot, lapsed.clone()).await;
        let renewed = eventually(async || {
            let spec = stage.api.get(&slot).await["spec"].take();
            skip(Duration::from_secs(5)).await;
            ensure(spec["renewTime"] != lapsed["spec"]["renewTime"], spec)
        });
        tokio::select! {
            why = a.brakes.slot_lost() => panic!("{why}"),
            () = renewed => {}
        }
        stage.api.patch(&slot, lapsed).await;
        b.ask_later().await.unwrap();
        a.brakes.withdraw().await;
        assert!(leases(&stage).await.contains(&"unmoor-slot-0=slot-b".to_owned()));
        b.brakes.withdraw().await;
        assert_eq!(leases(&stage).await, ["unmoor-hour-0=slot-a", "unmoor-hour-1=slot-b"]);

        a.report().await;
        assert_waits(a.ask_later().await, "faults.maxPerHour (2) is reached");
    });
}

#[test]
fn of_two_nodes_that_reach_for_one_slot_only_one_gets_it() {
    run(async {
        let stage = Stage::alone().await;
        add_healthy(&stage, "race", 1).await;
        let mut node = Faulty::add(&stage, "race-a").await;
        node.report().await;
        let theirs = objects::lease("unmoor-slot-0", Timestamp::now()).with(
            json!({"metadata": {"namespace": "unmoor"}, "spec": {"holderIdentity": "race-b"}}),
        );
        let api = stage.api.clone();
        let rival = async move { api.create(&theirs).await };

        let mut node =
            Faulty::restarted("race-a", preempted(node.client, Method::POST, "/leases", rival));
        node.report().await;
        assert_waits(node.ask_later().await, "another node was first");
        assert_eq!(leases(&stage).await, ["unmoor-fault-race-a=race-a", "unmoor-slot-0=race-b"]);
    });
}

#[test]
fn pods_are_kept_or_waited_for_while_moving_them_would_hurt() {
    run(async {
        let stage = Stage::alone().await;
        let mut node = Faulty::add(&stage, "hurt").await;
        node.report().await;
        assert_waits(node.ask_later().await, "default/hurt is kept: nowhere to go");

        add_healthy(&stage, "hurt", 1).await;
        skip(Duration::from_secs(6)).await;
        assert_waits(node.ask(Some("vdb hangs")).await, "vdb hangs");
        node.report().await;

        stage.add_budget("hurt").await;
        assert_waits(node.ask_later().await, "default/hurt-budget allows no more");
        assert_eq!(leases(&stage).await, ["unmoor-fault-hurt=hurt"], "waiting takes no slot");

        let pinned = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "hurt"}}});
        stage.add_pod("hurt-pinned", "hurt", pinned).await;
        for (pod, backoff_limit) in [("hurt-once", 0), ("hurt-retried", 1)] {
            let template = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}});
            let job = json!({"metadata": {"name": pod}, "spec": {"backoffLimit": backoff_limit, "template": template}});
            let job =
                stage.api.send(Method::POST, "/apis/batch/v1/namespaces/default/jobs", &job).await;
            let mut owned = objects::owned_by("Job", pod);
            owned["metadata"]["ownerReferences"][0]["uid"] = job.unwrap()["metadata"]["uid"].take();
            stage.add_pod(pod, "hurt", owned).await;
        }

        // No wait wears a budget down.
        skip(Duration::from_secs(3600)).await;
        node.report().await;
        let report = stage.api.get(&format!("{LEASES}/unmoor-fault-hurt")).await;
        let owner = &report["metadata"]["ownerReferences"][0];
        assert_eq!(owner["uid"], stage.node("hurt").await["metadata"]["uid"]);
        let holds = node.ask_later().await.unwrap();
        assert_eq!(Vec::from_iter(holds.keys()), ["hurt", "hurt-once", "hurt-pinned"], "{holds:?}");

        stage.api.patch(&format!("{PODS}/hurt/status"), objects::ready("False")).await;
        let holds = node.ask_later().await.unwrap();
        assert_eq!(Vec::from_iter(holds.keys()), ["hurt-once", "hurt-pinned"], "{holds:?}");
    });
}

#[test]
fn without_the_api_server_there_is_no_permit_and_a_dry_run_takes_no_slot() {
    run(async {
        let stage = Stage::alone().await;
        add_healthy(&stage, "doubt", 1).await;
        let mut node = Faulty::add(&stage, "doubt").await;
        let (client, outage) = with_outage(node.client.clone());
        node.brakes = Brakes::new(client, "unmoor", "doubt", LIMITS).dry_run(true);
        node.report().await;

        outage.store(true, Ordering::Relaxed);
        assert_waits(node.ask_later().await, "check that the API server is up");
        outage.store(false, Ordering::Relaxed);
        assert_waits(node.ask_later().await, "given time to report");
        node.ask_later().await.unwrap();
        assert_eq!(leases(&stage).await, ["unmoor-fault-doubt=doubt"]);
    });
}

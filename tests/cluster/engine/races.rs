//! Someone else writes between the agent's reading and its writing.

use std::num::NonZeroU32;

use http::Method;
use serde_json::{Value, json};
use unmoor::cluster::live::Live;
use unmoor::cluster::node;
use unmoor_core::engine::Cluster;
use unmoor_core::model::{Pod, Trigger};

use super::machine::{Machine, finished, id};
use super::release::assert_released;
use super::stage::{Stage, run};
use super::wire::preempted;
use crate::api::{NODES, PODS};
use crate::objects;
use crate::support::snapshot_of;

const GRACE: NonZeroU32 = NonZeroU32::new(30).unwrap();

async fn seen(stage: &Stage, node: &str, name: &str) -> Pod {
    let snapshot = snapshot_of(&stage.api.0, node).await.unwrap();
    snapshot.pods.into_iter().find(|pod| pod.name == name).unwrap()
}

#[track_caller]
fn assert_untouched(pod: &Value) {
    assert!(pod["metadata"]["uid"].is_string(), "it is gone");
    assert_eq!(pod["metadata"]["deletionTimestamp"], Value::Null);
}

#[test]
fn late_pod() {
    run(async {
        let stage = Stage::shared().await;
        let agent = stage.add_agent("late").await;
        stage.add_pod("late-0", "late", json!({})).await;
        stage.add_claim("late-1").await;
        let machine = Machine::boot(&stage, "late", 1).await;
        let api = stage.api.clone();
        let bind = async move { api.create(&objects::pod("late-1", "late")).await };

        let agent = preempted(agent, Method::PATCH, "/nodes/late", bind);
        assert_released(&machine.release(agent, Trigger::Shutdown).await, 2);
        assert_eq!(stage.pod("late-1").await, Value::Null);
        assert!(!machine.is_mounted("late-1"));
    });
}

/// Both deletions find the name taken. The second replacement is on the same node, where the
/// chart's policies would not save it.
#[test]
fn same_name() {
    run(async {
        let stage = Stage::shared().await;
        let agent = stage.add_agent("same").await;
        stage.add_pod("same-0", "same", json!({})).await;
        let machine = Machine::boot(&stage, "same", 1).await;
        machine.kubelet_runs.set(false);
        let replace = |node: &'static str| {
            let api = stage.api.clone();
            async move {
                api.delete(&format!("{PODS}/same-0")).await;
                api.create(&objects::pod("same-0", node)).await;
            }
        };

        // Once the pod is being deleted, the engine's only deletion is the one with no grace.
        let path = format!("{PODS}/same-0");
        stage.api.send(Method::DELETE, &path, &json!({})).await.unwrap();
        let racing = preempted(agent.clone(), Method::DELETE, "/same-0", replace("same-other"));
        assert_released(&machine.release(racing, Trigger::KubeletDown).await, 1);
        let replacement = stage.pod("same-0").await;
        assert_eq!(replacement["spec"]["nodeName"], "same-other");
        assert_untouched(&replacement);

        for (method, end) in [(Method::PATCH, "/same-0/status"), (Method::DELETE, "/same-0")] {
            replace("same").await;
            let old = seen(&stage, "same", "same-0").await;
            let live = Live::start(preempted(agent.clone(), method, end, replace("same")), "same");
            live.delete_pod(&old, GRACE, Trigger::Shutdown).await.unwrap();
            let replacement = stage.pod("same-0").await;
            assert_untouched(&replacement);
            assert!(!replacement.to_string().contains("DisruptionTarget"));
        }
    });
}

#[test]
fn a_pod_that_finishes_just_before_its_deletion_is_not_removed_without_proof() {
    run(async {
        let stage = Stage::shared().await;
        let agent = stage.add_agent("ends").await;
        stage.add_pod("ends-0", "ends", json!({})).await;
        let api = stage.api.clone();
        let finish = async move { api.patch(&format!("{PODS}/ends-0/status"), finished()).await };

        let live = Live::start(preempted(agent, Method::DELETE, "/ends-0", finish), "ends");
        let pod = seen(&stage, "ends", "ends-0").await;
        live.delete_pod(&pod, GRACE, Trigger::Shutdown).await.unwrap();
        assert_untouched(&stage.pod("ends-0").await);
    });
}

#[test]
fn a_concurrent_write_to_volumes_in_use_survives() {
    run(async {
        let stage = Stage::shared().await;
        let agent = stage.add_agent("in-use").await;
        stage.add_pod("in-use-0", "in-use", json!({})).await;
        let machine = Machine::boot(&stage, "in-use", 1).await;
        // Its name is not a CSI volume's, so the engine does not release it in turn.
        let api = stage.api.clone();
        let names = json!([id("in-use-0").unique_name(), "kubernetes.io/iscsi/theirs"]);
        let write = json!({"status": {"volumesInUse": names}});
        let rival = async move { api.patch(&format!("{NODES}/in-use/status"), write).await };

        let agent = preempted(agent, Method::PATCH, "/nodes/in-use/status", rival);
        assert_released(&machine.release(agent, Trigger::Shutdown).await, 1);
        let status = stage.node("in-use").await["status"].take();
        assert_eq!(status["volumesInUse"], json!(["kubernetes.io/iscsi/theirs"]));
    });
}

#[test]
fn a_concurrent_taint_survives() {
    run(async {
        let stage = Stage::shared().await;
        let agent = stage.add_agent("taint").await;
        let api = stage.api.clone();
        let theirs = json!({"spec": {"taints": [{"key": "theirs", "effect": "NoExecute"}]}});
        let rival = async move { api.patch(&format!("{NODES}/taint"), theirs).await };

        let agent = preempted(agent, Method::PATCH, "/nodes/taint", rival);
        let live = Live::start(agent, "taint");
        live.refresh().await.unwrap();
        live.close_node(Trigger::ReadOnly).await.unwrap();
        let closed = node::get(&stage.api.0, "taint").await.unwrap();
        let keys: Vec<&str> = node::taints(&closed).iter().map(|taint| &*taint.key).collect();
        assert_eq!(keys, ["theirs", "unmoor.io/releasing"]);
    });
}

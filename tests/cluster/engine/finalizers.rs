//! Pods that a finalizer keeps in the API server after their deletion.

use serde_json::{Value, json};
use unmoor::cluster::snapshot;
use unmoor_core::model::{PodRules, Trigger};
use unmoor_core::plan::{Holds, Occasion, Plan};

use super::machine::Machine;
use super::release::assert_released;
use super::stage::{Stage, run};
use crate::api::PODS;

const FINALIZER: &str = "example.com/keep";

/// Releases a node with one such pod, and gives the pod as it is afterwards.
async fn release(node: &str, kubelet_runs: bool) -> Value {
    let stage = Stage::shared().await;
    let (agent, name) = (stage.add_agent(node).await, format!("{node}-0"));
    stage.add_pod(&name, node, json!({"metadata": {"finalizers": [FINALIZER]}})).await;
    let container = json!({"name": "app", "image": "app", "imageID": "", "ready": true,
        "restartCount": 0, "state": {"running": {}}});
    let running = json!({"status": {"phase": "Running", "containerStatuses": [container]}});
    stage.api.patch(&format!("{PODS}/{name}/status"), running).await;
    let machine = Machine::boot(&stage, node, 1).await;
    machine.kubelet_runs.set(kubelet_runs);

    assert_released(&machine.release(agent.clone(), Trigger::Shutdown).await, 1);
    assert_eq!(machine.attachments().await, [Value::Null; 0]);
    let object = serde_json::from_value(stage.node(node).await).unwrap();
    let left = snapshot::read(&agent, &object).await.unwrap();
    assert_eq!(
        Plan::new(&left, Occasion::PowerOff, PodRules::default(), Holds::new())
            .released_pods()
            .count(),
        0
    );
    let pod = stage.pod(&name).await;
    assert_eq!(pod["metadata"]["finalizers"], json!([FINALIZER]));
    pod
}

#[test]
fn pod_finalizer() {
    run(async { assert_eq!(release("finalizer", false).await["status"]["phase"], "Failed") });
}

#[test]
fn the_phase_that_a_kubelet_gave_such_a_pod_stands() {
    run(async { assert_eq!(release("finalized", true).await["status"]["phase"], "Succeeded") });
}

//! Stops a pod through the container runtime. It stops nothing that lacks the pod's label.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use tonic::Code;

use super::grpc::{Client, Nothing, PROMPT};
use crate::host::Threads;
use crate::model::PodUid;

const POD_LABEL: &str = "io.kubernetes.pod.uid";
const CONTAINER_EXITED: i32 = 2;

type Labels = BTreeMap<String, String>;

pub async fn answers(threads: &Threads, socket: &Path) -> bool {
    let Ok(runtime) = Client::connect(threads, socket).await else { return false };
    // A containerd that serves only Docker is a wrong guess of ours, not a fault of the node's.
    let version = "/runtime.v1.RuntimeService/Version";
    let reply =
        tokio::time::timeout(PROMPT, runtime.order(version, Nothing {}, Code::Unimplemented));
    matches!(reply.await, Ok(Ok(())))
}

pub async fn stop_pod(
    threads: &Threads,
    socket: &Path,
    pod: &PodUid,
    grace: Duration,
) -> anyhow::Result<()> {
    let runtime = Client::connect(threads, socket).await?;
    let label_selector = Labels::from([(POD_LABEL.to_owned(), pod.0.clone())]);
    let is_pods = |labels: &Labels| labels.get(POD_LABEL) == Some(&pod.0);

    let filter = Some(ContainerFilter { label_selector: label_selector.clone() });
    let listed: Containers =
        runtime.ask("/runtime.v1.RuntimeService/ListContainers", ListContainers { filter }).await?;
    // Zero would mean no grace at all.
    let timeout = i64::try_from(grace.as_millis().div_ceil(1000)).unwrap_or(i64::MAX);
    let running = listed.containers.into_iter();
    let running = running.filter(|it| is_pods(&it.labels) && it.state != CONTAINER_EXITED);
    let stops = running.map(|container| {
        let request = StopContainer { id: container.id, timeout };
        runtime.order("/runtime.v1.RuntimeService/StopContainer", request, Code::NotFound)
    });
    // Stopping the sandbox gives no grace, so it waits for every container.
    join_all(stops).await.into_iter().collect::<anyhow::Result<()>>()?;

    let filter = Some(SandboxFilter { label_selector });
    let listed: Sandboxes =
        runtime.ask("/runtime.v1.RuntimeService/ListPodSandbox", ListSandboxes { filter }).await?;
    for sandbox in listed.items.into_iter().filter(|sandbox| is_pods(&sandbox.labels)) {
        let request = StopSandbox { id: sandbox.id };
        runtime.order("/runtime.v1.RuntimeService/StopPodSandbox", request, Code::NotFound).await?;
    }
    Ok(())
}

#[derive(Clone, PartialEq, prost::Message)]
struct ListContainers {
    #[prost(message, optional, tag = "1")]
    filter: Option<ContainerFilter>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct ContainerFilter {
    #[prost(btree_map = "string, string", tag = "4")]
    label_selector: Labels,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Containers {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Container>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Container {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: Labels,
}

#[derive(Clone, PartialEq, prost::Message)]
struct StopContainer {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(int64, tag = "2")]
    timeout: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct ListSandboxes {
    #[prost(message, optional, tag = "1")]
    filter: Option<SandboxFilter>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct SandboxFilter {
    #[prost(btree_map = "string, string", tag = "3")]
    label_selector: Labels,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Sandbox>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(btree_map = "string, string", tag = "5")]
    labels: Labels,
}

#[derive(Clone, PartialEq, prost::Message)]
struct StopSandbox {
    #[prost(string, tag = "1")]
    id: String,
}

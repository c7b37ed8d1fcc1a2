//! A container's preStop hook, as the kubelet leaves it with the runtime.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use tonic::Code;

use super::grpc::Client;

/// Holds a `LifecycleHandler` as JSON.
pub const ANNOTATION: &str = "io.kubernetes.container.preStopHandler";

#[derive(Deserialize)]
struct Handler {
    exec: Option<Exec>,
    sleep: Option<Sleep>,
}

#[derive(Deserialize)]
struct Exec {
    command: Vec<String>,
}

#[derive(Deserialize)]
struct Sleep {
    seconds: u64,
}

/// Returns within `limit`.
pub async fn run(
    runtime: &Client,
    container: &str,
    handler: &str,
    limit: Duration,
) -> anyhow::Result<()> {
    let hook = async {
        match serde_json::from_str(handler).context("it cannot be read")? {
            Handler { exec: Some(Exec { command }), .. } => exec(runtime, container, command).await,
            Handler { sleep: Some(Sleep { seconds }), .. } => {
                tokio::time::sleep(Duration::from_secs(seconds)).await;
                Ok(())
            }
            _ => bail!("unmoor runs only exec and sleep hooks"),
        }
    };
    tokio::time::timeout(limit, hook).await.ok().context("it outlasted the grace")?
}

async fn exec(runtime: &Client, container: &str, command: Vec<String>) -> anyhow::Result<()> {
    let request = ExecSync { container: container.to_owned(), command };
    // Neither its command nor its output may reach the record, which others can read.
    match runtime.call::<Executed>("/runtime.v1.RuntimeService/ExecSync", request).await {
        Ok(Executed { exit_code }) => ensure!(exit_code == 0, "it exited with {exit_code}"),
        Err(status) if status.code() == Code::NotFound => {}
        Err(status) => bail!("ExecSync failed ({:?})", status.code()),
    }
    Ok(())
}

#[derive(Clone, PartialEq, prost::Message)]
struct ExecSync {
    #[prost(string, tag = "1")]
    container: String,
    #[prost(string, repeated, tag = "2")]
    command: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Executed {
    #[prost(int32, tag = "3")]
    exit_code: i32,
}

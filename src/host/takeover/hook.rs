//! A container's preStop hook, as the kubelet leaves it with the runtime.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::LifecycleHandler;
use tonic::Code;

use super::grpc::{Client, messages};

/// Holds a `LifecycleHandler` as JSON.
pub const ANNOTATION: &str = "io.kubernetes.container.preStopHandler";

/// Returns within `limit`.
pub async fn run(
    runtime: &Client,
    container: &str,
    handler: &str,
    limit: Duration,
) -> anyhow::Result<()> {
    let hook = async {
        match serde_json::from_str(handler).context("it cannot be read")? {
            LifecycleHandler { exec: Some(it), .. } => {
                exec(runtime, container, it.command.context("it cannot be read")?).await
            }
            LifecycleHandler { sleep: Some(it), .. } => {
                tokio::time::sleep(Duration::from_secs(it.seconds.try_into()?)).await;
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

messages! {
    ExecSync { container: String = 1 (string), command: Vec<String> = 2 (string, repeated) }
    Executed { exit_code: i32 = 3 (int32) }
}

//! What the cluster tier's tests share. A helper panics with the cause when it cannot do its job.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use unmoor::cluster::{ApiError, node, snapshot};
use unmoor_core::model::Snapshot;
use unmoor_lab_control::{ControlPlane, Options, process};

/// A control plane of the test's own, which ends with it.
pub async fn start(options: Options) -> ControlPlane {
    ControlPlane::start(options).await.unwrap_or_else(|error| panic!("{error:#}"))
}

/// A file or directory of this repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    process::run(command).unwrap_or_else(|error| panic!("{error:#}"))
}

/// Creates objects as the administrator. A Node keeps the status that it is given.
#[track_caller]
pub fn create(plane: &ControlPlane, objects: &[Value]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": objects});
    write!(file, "{list}").unwrap();
    run(plane.kubectl().args(["create", "--validate=false", "--filename"]).arg(file.path()));
}

/// Installs or upgrades the chart as `unmoor` in the namespace `unmoor`, and returns its notes.
#[track_caller]
pub fn install_chart(plane: &ControlPlane, values: &[&str]) -> String {
    let mut helm = plane.helm().unwrap();
    helm.args(["upgrade", "--install", "unmoor", "--namespace=unmoor", "--create-namespace"]);
    if plane.kubernetes().minor() < 30 {
        helm.arg("--set=confinement.enabled=false");
    }
    run(helm.arg(source("daemonset/chart")).args(values.iter().map(|set| format!("--set={set}"))))
}

/// Polls until `check` succeeds, under a limit that only a real failure reaches.
pub async fn eventually<T>(mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(reason) if started.elapsed() > Duration::from_secs(120) => panic!("{reason}"),
            Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
        }
    }
}

pub async fn snapshot_of(client: &kube::Client, name: &str) -> Result<Snapshot, ApiError> {
    snapshot::read(client, &node::get(client, name).await?).await
}

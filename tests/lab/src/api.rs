//! The API server as plain JSON, for code that reads from top to bottom.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{AsyncBufReadExt, TryStreamExt};
use serde_json::Value;
use tokio::runtime::Runtime;

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/pods";
pub const VOLUMES: &str = "/api/v1/persistentvolumes";
pub const NAMESPACES: &str = "/api/v1/namespaces";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    runtime: Arc<Runtime>,
}

impl Api {
    pub fn connect(kubeconfig: &Path) -> Result<Self> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = Arc::new(runtime.worker_threads(1).enable_all().build()?);
        let client = runtime.block_on(unmoor_lab_control::client_from(kubeconfig))?;
        Ok(Self { client, runtime })
    }

    pub fn block_on<T>(&self, work: impl AsyncFnOnce(&kube::Client) -> T) -> T {
        self.runtime.block_on(work(&self.client))
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.find(path)?.with_context(|| format!("{path} does not exist"))
    }

    pub fn find(&self, path: &str) -> Result<Option<Value>> {
        self.send("GET", path, &Value::Null)
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(items(&self.get(path)?["items"]).to_vec())
    }

    /// Creates or updates an object, at the path that its kind and name imply.
    pub fn apply(&self, object: &Value) -> Result<()> {
        let version = text(&object["apiVersion"]);
        let root = if version == "v1" { "api" } else { "apis" };
        let scope = object["metadata"]["namespace"].as_str().map(|ns| format!("/namespaces/{ns}"));
        let kind = text(&object["kind"]).to_lowercase();
        let path =
            format!("/{root}/{version}{}/{kind}s/{}", scope.unwrap_or_default(), name(object));
        let request = http::Request::patch(format!("{path}?fieldManager=lab&force=true"))
            .header("content-type", "application/apply-patch+yaml");
        self.request(request, object)?.with_context(|| format!("{path}: not found")).map(drop)
    }

    /// A JSON merge patch.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<()> {
        self.send("PATCH", path, patch)?.with_context(|| format!("{path} is gone")).map(drop)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.send("DELETE", path, &Value::Null).map(drop)
    }

    /// Calls `seen` with each object of a list and each later change, for ever. Its second argument
    /// says that the object is gone. After a lost connection every object is seen again.
    pub fn watch(&self, path: &str, mut seen: impl FnMut(&Value, bool)) -> ! {
        loop {
            let _: Result<()> = self.runtime.block_on(async {
                // With no version it would wait for the server's cache to reach etcd's revision.
                // Under Debian's etcd, that of a quiet resource may never get there.
                let watch = format!("{path}?watch=1&resourceVersion=0");
                let request = http::Request::get(watch).body(Vec::new())?;
                let mut lines = std::pin::pin!(self.client.request_stream(request).await?.lines());
                while let Some(line) = lines.try_next().await? {
                    let change: Value = serde_json::from_str(&line)?;
                    if change["type"] != "ERROR" {
                        seen(&change["object"], change["type"] == "DELETED");
                    }
                }
                Ok(())
            });
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    fn send(&self, method: &str, path: &str, body: &Value) -> Result<Option<Value>> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = http::Request::builder().method(method).uri(path);
        self.request(request.header("content-type", format!("application/{kind}")), body)
    }

    fn request(&self, request: http::request::Builder, body: &Value) -> Result<Option<Value>> {
        let request =
            request.body(if body.is_null() { Vec::new() } else { body.to_string().into() })?;
        let what = format!("{} {}", request.method(), request.uri());
        let reply = self.runtime.block_on(async {
            tokio::time::timeout(Duration::from_secs(60), self.client.request_text(request)).await
        });
        match reply.with_context(|| what.clone())? {
            Ok(body) => Ok(Some(serde_json::from_str(&body)?)),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(error) => Err(error).context(what),
        }
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// `Null` when the object has no such condition.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let conditions = items(&object["status"]["conditions"]);
    conditions.iter().find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is(object: &Value, kind: &str) -> bool {
    condition(object, kind)["status"] == "True"
}

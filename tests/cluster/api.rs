//! The API server, spoken to in plain JSON.

use http::Method;
use serde_json::{Value, json};

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

#[derive(Clone)]
pub struct Api(pub kube::Client);

impl Api {
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> kube::Result<Value> {
        let kind = if method == Method::PATCH { "merge-patch+json" } else { "json" };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", format!("application/{kind}"))
            .body(if body.is_null() { Vec::new() } else { body.to_string().into_bytes() });
        self.0.request(request.unwrap()).await
    }

    /// `Null` if there is no such object.
    pub async fn get(&self, path: &str) -> Value {
        match self.send(Method::GET, path, &Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            answer => answer.unwrap(),
        }
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).await["items"].as_array().cloned().unwrap_or_default()
    }

    /// Does nothing to an object that is gone.
    pub async fn patch(&self, path: &str, patch: Value) {
        ignore_missing(self.send(Method::PATCH, path, &patch).await);
    }

    pub async fn delete(&self, path: &str) {
        ignore_missing(self.send(Method::DELETE, path, &json!({"gracePeriodSeconds": 0})).await);
    }

    /// Creates an object with its status, whether or not that is a subresource.
    pub async fn create(&self, object: &Value) {
        let made = self.send(Method::POST, &collection(object), object).await;
        let made = made.unwrap_or_else(|error| panic!("{object}: {error}"));
        if !object["status"].is_null() && object["kind"] != "Node" {
            let status = json!({"status": object["status"]});
            self.patch(&format!("{}/status", path(&made)), status).await;
        }
    }

    pub async fn create_all(&self, objects: &[Value]) {
        futures::future::join_all(objects.iter().map(|object| self.create(object))).await;
    }
}

fn ignore_missing(answer: kube::Result<Value>) {
    if !matches!(&answer, Err(kube::Error::Api(status)) if status.code == 404) {
        answer.unwrap();
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn collection(object: &Value) -> String {
    let version = text(&object["apiVersion"]);
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str();
    let namespace = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    format!("/{root}/{version}{namespace}/{}s", text(&object["kind"]).to_lowercase())
}

pub fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), name(object))
}

//! The controller's state for each Node that has any, in a ConfigMap that the Node owns.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use unmoor_core::model::marks::FORMAT;
use unmoor_core::model::power::{DrillRequest, Stored};

use crate::cluster::{ApiError, call, read};

/// The value is the Node's UID.
pub const LABEL: &str = "unmoor.io/node-uid";

pub struct StateStore {
    api: Api<ConfigMap>,
    node: String,
    uid: String,
}

impl StateStore {
    pub fn new(client: Client, namespace: &str, node: &str, uid: &str) -> Self {
        Self { api: Api::namespaced(client, namespace), node: node.into(), uid: uid.into() }
    }

    pub async fn load(&self) -> Result<Stored, ApiError> {
        read(&self.api, "ConfigMap", &self.name())
            .await?
            .as_ref()
            .map_or(Ok(Stored::default()), parse)
    }

    /// Fails with a conflict if the ConfigMap has changed since `stored` was read.
    pub async fn store(&self, stored: &Stored) -> Result<String, ApiError> {
        let data = json!({"version": FORMAT.to_string(), "state": json!(stored.state).to_string()});
        self.write(stored, data).await
    }

    /// Writes only the drill request's key, so that the CLI drops no state of a newer controller.
    pub async fn request(
        &self,
        stored: &Stored,
        request: Option<&DrillRequest>,
    ) -> Result<(), ApiError> {
        self.write(stored, json!({"drillRequest": request.map(|it| json!(it).to_string())}))
            .await
            .map(drop)
    }

    async fn write(&self, stored: &Stored, data: Value) -> Result<String, ApiError> {
        let (name, uid) = (self.name(), &self.uid);
        let doing = format!("write ConfigMap {}/{name}", self.api.namespace().unwrap_or_default());
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": uid});
        let object = json!({
            "metadata": {
                "name": name,
                "resourceVersion": stored.version,
                "labels": {LABEL: uid},
                "ownerReferences": [owner],
            },
            "data": data,
        });
        let written = call(doing, async {
            if stored.version.is_some() {
                return self.api.patch(&name, &PatchParams::default(), &Patch::Merge(object)).await;
            }
            let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
            self.api.create(&PostParams::default(), &object).await
        });
        Ok(written.await?.resource_version().unwrap_or_default())
    }

    fn name(&self) -> String {
        format!("node-{}", self.uid)
    }
}

/// Unreadable state is an error, never empty: it may record that a machine must be powered on.
pub fn parse(object: &ConfigMap) -> Result<Stored, ApiError> {
    let text = |key: &str| object.data.as_ref()?.get(key);
    let unreadable = |cause: &dyn std::fmt::Display| {
        let cause = format!("{cause}; run the version that wrote it, or delete it and drill again");
        ApiError::other(format!("understand ConfigMap {}", object.name_any()), cause)
    };
    if text("version").is_some_and(|version| *version != FORMAT.to_string()) {
        return Err(unreadable(&"it has another format"));
    }
    let state = text("state").map(|it| serde_json::from_str(it)).transpose();
    Ok(Stored {
        version: object.resource_version(),
        state: state.map_err(|error| unreadable(&error))?.unwrap_or_default(),
        request: text("drillRequest").and_then(|it| serde_json::from_str(it).ok()),
    })
}

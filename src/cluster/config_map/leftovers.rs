//! A ConfigMap for each Machine whose hook was removed while volumes may still be attached. It
//! outlives the Machine.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client};
use serde_json::json;
use unmoor_core::model::marks::FORMAT;
use unmoor_core::objects::capi::Leftover;

use crate::cluster::{ApiError, collect, delete};

const LABEL: &str = "unmoor.io/machine-uid";

pub struct Leftovers(Api<ConfigMap>);

impl Leftovers {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self(Api::namespaced(client, namespace))
    }

    /// Skips ConfigMaps in another format, which are left to the unmoor version that wrote them.
    pub async fn list(&self) -> Result<Vec<Leftover>, ApiError> {
        let parse = |object: ConfigMap| {
            let data = object.data.filter(|it| it.get("version") == Some(&FORMAT.to_string()))?;
            serde_json::from_str(data.get("leftover")?).ok()
        };
        collect(&self.0, &ListParams::default().labels(LABEL), "ConfigMaps", parse).await
    }

    pub async fn note(&self, leftover: &Leftover) -> Result<(), ApiError> {
        let object = json!({
            "metadata": {"labels": {LABEL: leftover.uid}},
            "data": {"version": FORMAT.to_string(), "leftover": json!(leftover).to_string()},
        });
        super::put(&self.0, &name(leftover), object).await
    }

    pub async fn forget(&self, leftover: &Leftover) -> Result<(), ApiError> {
        delete(&self.0, "ConfigMap", &name(leftover), DeleteParams::default()).await
    }
}

fn name(leftover: &Leftover) -> String {
    format!("machine-{}", leftover.uid)
}

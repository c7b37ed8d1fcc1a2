//! Asks Longhorn to move a node's replicas away, and withdraws only unmoor's own request.
//!
//! The node's earlier settings are saved on it by the same write that changes them, so no
//! interruption can lose them.

use backon::{ConstantBuilder, Retryable};
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{each, part, resource};
use crate::cluster::{ApiError, call};

/// An annotation on the Longhorn node that holds its [`NodeSettings`] from before the eviction.
const SAVED: &str = "unmoor.io/settings-before-release";
/// The retries are a second apart.
const RETRIES: usize = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct NodeSettings {
    allow_scheduling: bool,
    eviction_requested: bool,
}

/// Longhorn's webhook refuses an eviction while scheduling is allowed.
const EVICTING: NodeSettings = NodeSettings { allow_scheduling: false, eviction_requested: true };

/// Returns whether it changed anything.
pub async fn request_eviction(client: &Client, node: &str) -> Result<bool, ApiError> {
    edit(client, node, |now, saved| {
        Ok((now != EVICTING)
            .then(|| (EVICTING, saved.cloned().unwrap_or(json!(now).to_string()).into())))
    })
    .await
}

/// Returns whether unmoor had a request. Settings that someone has changed since are left alone.
pub async fn withdraw_eviction(client: &Client, node: &str) -> Result<bool, ApiError> {
    edit(client, node, |now, saved| {
        let Some(saved) = saved else { return Ok(None) };
        let wanted = if now == EVICTING { serde_json::from_str(saved)? } else { now };
        Ok(Some((wanted, Value::Null)))
    })
    .await
}

/// `change` gets the settings and the `SAVED` annotation, and returns new values for both.
async fn edit(
    client: &Client,
    name: &str,
    change: impl Fn(NodeSettings, Option<&String>) -> serde_json::Result<Option<(NodeSettings, Value)>>,
) -> Result<bool, ApiError> {
    let doing = format!("change nodes.longhorn.io/{name}");
    let attempt = || async {
        let named = |it: &DynamicObject| {
            (it.name_any() == name).then(|| Ok((part(it, "spec")?, it.clone()))).transpose()
        };
        let found = each(client, "Node", named).await?.into_iter().flatten().last();
        let Some((now, node)) = found else { return Ok(false) };
        let changed = change(now, node.annotations().get(SAVED)).map_err(|error| {
            let cause =
                format!("{SAVED} is damaged ({error}); remove it, and set the node by hand");
            ApiError::other(&doing, cause)
        })?;
        let Some((settings, saved)) = changed else { return Ok(false) };
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": node.resource_version(), "annotations": {SAVED: saved}},
            "spec": settings,
        }));
        let namespace = node.namespace().unwrap_or_default();
        let api: Api<DynamicObject> =
            Api::namespaced_with(client.clone(), &namespace, &resource("Node"));
        call(&doing, api.patch(name, &PatchParams::default(), &patch)).await.map(|_| true)
    };
    attempt.retry(ConstantBuilder::new().with_max_times(RETRIES)).when(passes).await
}

/// Whether to retry. Longhorn's webhook forbids any change while a node's disks are being synced.
fn passes(error: &ApiError) -> bool {
    error.is_conflict() || (error.is_forbidden() && error.to_string().contains("retry later"))
}

//! The ConfigMap in which the leading controller publishes which nodes it covers.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde_json::json;
use unmoor_core::model::power::{Coverage, NodeCoverage};

use crate::cluster::lease::election;
use crate::cluster::{ApiError, permitted, read};

const NAME: &str = "unmoor-coverage";
const KEY: &str = "coverage";

pub struct Published {
    coverage: Coverage,
    leader: Option<String>,
}

impl Published {
    pub fn of(&self, uid: &str) -> NodeCoverage {
        self.coverage.of(uid, self.leader.as_deref())
    }

    pub fn why_no_drill(&self, uid: &str) -> Option<String> {
        self.of(uid).reason.filter(|why| self.coverage.bars_to_drill.contains(why))
    }

    pub fn has_leader(&self) -> bool {
        self.leader.as_ref() == Some(&self.coverage.leader)
    }
}

/// None if no controller with power control has published it, or the caller may not read it.
pub async fn published(client: &Client, namespace: &str) -> Result<Option<Published>, ApiError> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let object = permitted(read(&api, "ConfigMap", NAME).await)?.flatten();
    let Some(text) = object.and_then(|it| it.data?.remove(KEY)) else { return Ok(None) };
    let coverage = serde_json::from_str(&text).map_err(|error| {
        let cause = format!("{error}; use the unmoor that the controller runs");
        ApiError::other(format!("understand ConfigMap {namespace}/{NAME}"), cause)
    })?;
    Ok(Some(Published { coverage, leader: election::leader(client, namespace).await? }))
}

pub async fn publish(client: &Client, namespace: &str, json: &str) -> Result<(), ApiError> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    // The chart's ConfigMap is the owner, so that an uninstall leaves no stale coverage behind.
    let owner = read(&api, "ConfigMap", "unmoor-controller").await?;
    let owners = Vec::from_iter(owner.and_then(|it| kube::Resource::owner_ref(&it, &())));
    super::put(&api, NAME, json!({"metadata": {"ownerReferences": owners}, "data": {KEY: json}}))
        .await
}

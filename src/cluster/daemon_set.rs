//! unmoor's own DaemonSet.

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::DeleteParams;
use kube::{Api, Client, ResourceExt};

use super::{ApiError, call};

pub async fn uid(client: &Client, namespace: &str, name: &str) -> Result<String, ApiError> {
    let sets = Api::<DaemonSet>::namespaced(client.clone(), namespace);
    let set = call(format!("read DaemonSet {namespace}/{name}"), sets.get_metadata(name)).await?;
    Ok(set.uid().unwrap_or_default())
}

pub async fn delete(client: &Client, namespace: &str, name: &str) -> Result<(), ApiError> {
    let sets = Api::<DaemonSet>::namespaced(client.clone(), namespace);
    super::delete(&sets, "DaemonSet", name, DeleteParams::background()).await
}

//! Cluster API, in whichever version is served. Where it is not installed, every answer is empty.

use k8s_openapi::api::core::v1::Node;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, ResourceExt};

use super::{ApiError, call, optional, permitted, read};
use crate::objects::is_name;

const GROUP: &str = "cluster.x-k8s.io";
const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];

/// The newest that unmoor knows.
pub async fn served_version(client: &Client) -> Result<Option<&'static str>, ApiError> {
    for version in VERSIONS {
        let group = format!("{GROUP}/{version}");
        let served =
            optional(call("look for Cluster API", client.list_api_group_resources(&group)).await)?;
        if served.is_some_and(|it| it.resources.iter().any(|it| it.kind == "Machine")) {
            return Ok(Some(version));
        }
    }
    Ok(None)
}

fn resource(version: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, kind))
}

/// The Node's Machine, if this cluster manages itself and the caller may look.
pub async fn machine_of(client: &Client, node: &Node) -> Result<Option<DynamicObject>, ApiError> {
    let name =
        |key: &str| node.annotations().get(&format!("{GROUP}/{key}")).filter(|it| is_name(it));
    let Some((namespace, name)) = name("cluster-namespace").zip(name("machine")) else {
        return Ok(None);
    };
    let Some(version) = served_version(client).await? else { return Ok(None) };
    let machines = Api::namespaced_with(client.clone(), namespace, &resource(version, "Machine"));
    Ok(permitted(read(&machines, "Machine", name).await)?.flatten())
}

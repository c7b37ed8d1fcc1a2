//! Longhorn, through its `v1beta2` resources. Where it is not installed, every answer is empty.

mod eviction;
mod holdings;

use std::collections::BTreeMap;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;

use super::{ApiError, ErrorKind, call, for_each, optional};
use crate::objects::longhorn::resources::{EngineSpec, EngineStatus, VolumeSpec, VolumeStatus};
use crate::objects::longhorn::{Node, Replica};

#[doc(hidden)]
pub use crate::compat::cluster_longhorn::*;

pub use eviction::{request_eviction, withdraw_eviction};
pub(crate) use holdings::{Holding, Holdings, Kind, holdings};

/// The volumes whose only healthy replica is on `node`. The agent may read all that this needs.
pub async fn last_replicas(client: &Client, node: &str) -> Result<Vec<String>, ApiError> {
    let mut volumes = with_replicas(client, BTreeMap::new()).await?;
    volumes.retain(|_, volume| volume.has_replica_on(node));
    let peers = volumes.values().flat_map(|volume| &volume.replicas).map(|it| it.node.clone());
    let staying = holdings::staying(client, peers.filter(|peer| peer != node).collect()).await?;
    let mut layout = Layout { volumes, ..Layout::default() };
    layout.discount(Some(node), |peer| staying.contains(peer));
    let volumes = layout.volumes.into_iter();
    Ok(volumes.filter(|(_, volume)| volume.lives_only_on(node)).map(|(name, _)| name).collect())
}

pub async fn layout(client: &Client) -> Result<Layout, ApiError> {
    let mut layout = Layout { volumes: volumes(client).await?, ..Layout::default() };
    if layout.volumes.is_empty() {
        return Ok(layout);
    }
    layout.nodes = nodes(client).await?;
    each(client, "Setting", |setting| {
        layout.settings.insert(setting.name_any(), part(setting, "value")?);
        Ok(())
    })
    .await?;
    Ok(layout)
}

async fn nodes(client: &Client) -> Result<BTreeMap<String, Node>, ApiError> {
    let mut nodes = BTreeMap::new();
    each(client, "Node", |node| {
        let (spec, status) = (part(node, "spec")?, part(node, "status")?);
        let namespace = node.namespace().unwrap_or_default();
        nodes.insert(node.name_any(), Node { namespace, spec, status });
        Ok(())
    })
    .await?;
    Ok(nodes)
}

/// Each volume with its replicas.
pub async fn volumes(client: &Client) -> Result<BTreeMap<String, Volume>, ApiError> {
    let mut volumes = BTreeMap::new();
    each(client, "Volume", |volume| {
        let (spec, status): (_, VolumeStatus) = (part(volume, "spec")?, part(volume, "status")?);
        let (attached_to, is_detached) = (status.current_node, status.state == "detached");
        let (spec, replicas) = (VolumeSpec { attached_to, is_detached, ..spec }, Vec::new());
        volumes.insert(volume.name_any(), Volume { spec, used: status.actual_size, replicas });
        Ok(())
    })
    .await?;
    with_replicas(client, volumes).await
}

/// For each volume that is being rebuilt, the percentage of its slowest new replica.
pub async fn rebuilds(client: &Client) -> Result<BTreeMap<String, i64>, ApiError> {
    let mut progress = BTreeMap::new();
    each(client, "Engine", |engine| {
        let spec: EngineSpec = part(engine, "spec")?;
        let status: EngineStatus = part(engine, "status")?;
        let running = status.rebuild_status.values().flatten().filter(|one| one.is_rebuilding);
        progress.extend(running.map(|one| one.progress).min().map(|at| (spec.volume_name, at)));
        Ok(())
    })
    .await?;
    Ok(progress)
}

async fn with_replicas(
    client: &Client,
    mut volumes: BTreeMap<String, Volume>,
) -> Result<BTreeMap<String, Volume>, ApiError> {
    each(client, "Replica", |replica| {
        let spec = part(replica, "spec")?;
        let compact = Replica::of(&spec, replica.metadata.deletion_timestamp.is_some());
        volumes.entry(spec.volume_name).or_default().replicas.push(compact);
        Ok(())
    })
    .await?;
    Ok(volumes)
}

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("longhorn.io", "v1beta2", kind))
}

/// Looks in every namespace. An object that cannot be understood is an error, since to pass over
/// it could hide the last copy of a volume.
async fn each(
    client: &Client,
    kind: &str,
    mut visit: impl FnMut(&DynamicObject) -> serde_json::Result<()>,
) -> Result<(), ApiError> {
    let resource = resource(kind);
    let what = format!("{}.longhorn.io", resource.plural);
    let mut outcome = Ok(());
    let (api, all) = (Api::all_with(client.clone(), &resource), ListParams::default());
    let listed = for_each(&api, &all, &what, |object: DynamicObject| {
        if let Err(error) = visit(&object) {
            let doing = format!("understand {what}/{}", object.name_any());
            outcome = Err(ApiError::because(ErrorKind::Other, doing, error));
        }
    });
    match optional(listed.await) {
        // Access is checked first, so a cluster without Longhorn refuses too.
        Err(error) if error.is_forbidden() && !is_served(client, kind).await? => Ok(()),
        listed => listed.and(outcome),
    }
}

/// Every user may ask this.
async fn is_served(client: &Client, kind: &str) -> Result<bool, ApiError> {
    let resources = client.list_api_group_resources("longhorn.io/v1beta2");
    let served = optional(call("look for Longhorn", resources).await)?;
    Ok(served.is_some_and(|served| served.resources.iter().any(|it| it.kind == kind)))
}

fn part<T: DeserializeOwned + Default>(object: &DynamicObject, key: &str) -> serde_json::Result<T> {
    object.data.get(key).filter(|part| !part.is_null()).map_or(Ok(T::default()), T::deserialize)
}

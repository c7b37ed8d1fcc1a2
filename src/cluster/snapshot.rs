//! Reads one node's pods and volumes. The number of requests depends on that node alone.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{self as core, Node, PersistentVolume, PersistentVolumeClaim};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use unmoor_core::model::{Pod, Snapshot, Volume, VolumeId};
use unmoor_core::objects::convert::{self, Draft};

use super::client::{decode, list};
use super::{ApiError, Undecodable, all, attachment, node};

/// How many claims are resolved at once.
pub(in crate::cluster) const PARALLEL_READS: usize = 4;
/// More pods than a kubelet runs by default: only page one is sure to come from the watch cache.
const POD_PAGE: u32 = 250;

/// What a claim resolves to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::cluster) enum Claim {
    Volume(Volume),
    Local(LocalVolume),
    /// Missing or not bound, so far.
    Unbound,
}

/// A directory or disk of the node itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::cluster) struct LocalVolume {
    name: String,
    path: Option<String>,
    /// Nothing ties the claim's next pod to this node.
    is_unpinned: bool,
}

/// Reads the node's snapshot. If any part cannot be read it fails, and never returns a partial one.
pub async fn read(client: &Client, node: &Node) -> Result<Snapshot, ApiError> {
    read_with(client, node, current_pods(&node.name_any())).await
}

/// Like [`read`], but from the API server's cache, which may lag: for display, never to act on.
/// With an older etcd, only the cache can find a node's pods without scanning all pods.
pub async fn read_cached(client: &Client, node: &Node) -> Result<Snapshot, ApiError> {
    let pods = ListParams::default().fields(&on_node(&node.name_any())).match_any();
    read_with(client, node, pods).await
}

async fn read_with(client: &Client, node: &Node, pods: ListParams) -> Result<Snapshot, ApiError> {
    let name = &node.name_any();
    let (drafts, _) = pods_of_node::<Draft>(client, name, pods).await?;
    let wanted: BTreeSet<(&str, &str)> = (drafts.iter())
        .flat_map(|draft| draft.claims.iter().map(|claim| (&*draft.pod.namespace, &**claim)))
        .collect();
    let follow = async |key @ (namespace, claim)| {
        Ok((key, follow_claim(client, namespace, claim, name).await?))
    };
    let reads = stream::iter(wanted).map(follow).buffer_unordered(PARALLEL_READS);
    let claims: BTreeMap<(&str, &str), Claim> = reads.try_collect().await?;

    let mut snapshot = Snapshot {
        node: name.clone(),
        is_not_ready: is_not_ready(node),
        in_use: node::in_use(node),
        ..Snapshot::default()
    };
    for draft in &drafts {
        add_pod(&mut snapshot, draft, |claim| claims.get(&(&*draft.pod.namespace, claim)).cloned());
    }
    for id in &snapshot.in_use {
        if !snapshot.volumes.contains_key(id) {
            snapshot.volumes.insert(id.clone(), describe_unused(client, id, name).await?);
        }
    }
    Ok(snapshot)
}

/// As [`Snapshot::is_not_ready`].
pub(in crate::cluster) fn is_not_ready(node: &Node) -> bool {
    unmoor_core::objects::node::condition(node, "Ready").is_some_and(|ready| ready.status != "True")
}

/// Adds the pod and its volumes. A claim for which `behind` has no answer is noted as unread.
pub(in crate::cluster) fn add_pod(
    snapshot: &mut Snapshot,
    draft: &Draft,
    behind: impl Fn(&str) -> Option<Claim>,
) {
    if draft.pod.is_only_a_record() {
        return;
    }
    let mut pod: Pod = draft.pod.clone();
    for id in &pod.volumes {
        let (access, has_attachment) = (convert::inline_access(id), snapshot.in_use.contains(id));
        let known = snapshot.volumes.entry(id.clone()).or_insert_with(|| Volume::bare(id.clone()));
        if known.persistent_volume.is_none() {
            (known.access, known.has_attachment) = (access, has_attachment);
        }
    }
    for claim in &draft.claims {
        let is_ephemeral = pod.local.ephemeral_claims.contains(claim);
        match behind(claim) {
            Some(Claim::Volume(volume)) => {
                if !pod.volumes.contains(&volume.id) {
                    pod.volumes.push(volume.id.clone());
                }
                pod.local.has_bound_claim |= volume.node_bound && !is_ephemeral;
                let has_attachment = snapshot.in_use.contains(&volume.id);
                let volume = Volume { has_attachment, is_ephemeral, ..volume };
                snapshot.volumes.insert(volume.id.clone(), volume);
            }
            Some(Claim::Local(_)) if is_ephemeral => {}
            Some(Claim::Local(LocalVolume { name, path, is_unpinned })) => {
                pod.local.has_bound_claim |= !is_unpinned;
                pod.local.host_paths.extend(path.clone().filter(|_| is_unpinned));
                pod.local.volume_paths.extend(path.map(|path| (name, path)));
            }
            Some(Claim::Unbound) => {}
            None => pod.unread_claims.push(claim.clone()),
        }
    }
    snapshot.pods.push(pod);
}

/// List parameters for a consistent read of the node's pods.
pub(in crate::cluster) fn current_pods(node: &str) -> ListParams {
    ListParams::default().fields(&on_node(node)).limit(POD_PAGE)
}

/// The node's pods, and the resource version from which to watch them.
pub(in crate::cluster) async fn pods_of_node<T: serde::de::DeserializeOwned>(
    client: &Client,
    node: &str,
    params: ListParams,
) -> Result<(Vec<T>, String), ApiError> {
    let (what, mut pods) = (format!("the pods of node {node}"), Vec::new());
    let version = list_pods(client, None, params, &what, |pod| pods.push(pod)).await?;
    let pods: Result<_, _> = pods.into_iter().collect();
    Ok((pods.map_err(|why| ApiError::undecodable(format!("list {what}"), &why))?, version))
}

/// Calls `visit` with each pod as a `T`, which decodes only a part of it. Returns the resource
/// version from which to watch. `what` names the pods in an error.
pub(in crate::cluster) async fn list_pods<T: serde::de::DeserializeOwned>(
    client: &Client,
    namespace: Option<&str>,
    params: ListParams,
    what: &str,
    visit: impl FnMut(Result<T, Undecodable>),
) -> Result<String, ApiError> {
    let api: Api<core::Pod> =
        namespace.map_or_else(|| all(client), |it| Api::namespaced(client.clone(), it));
    let visit = list::to_the_end(visit);
    Ok(list::visit_pages(&api, params, what, decode::leniently, visit).await?.1)
}

/// The field selector for a node's pods.
pub fn on_node(node: &str) -> String {
    format!("spec.nodeName={node}")
}

pub(in crate::cluster) async fn follow_claim(
    client: &Client,
    namespace: &str,
    name: &str,
    node: &str,
) -> Result<Claim, ApiError> {
    let (claim, Some(object)) = claim_and_volume(client, namespace, name).await? else {
        return Ok(Claim::Unbound);
    };
    let Some(volume) = convert::volume(&object, node) else {
        let (name, path) = (object.name_any(), convert::local_path(&object).cloned());
        let is_unpinned = convert::unpinned_host_path(&object).is_some();
        return Ok(Claim::Local(LocalVolume { name, path, is_unpinned }));
    };
    let wanted = claim.and_then(|claim| claim.spec?.access_modes).unwrap_or_default();
    Ok(Claim::Volume(Volume { access: convert::access(&wanted, &object), ..volume }))
}

/// A claim and its PersistentVolume. Either may be missing, and they may not be bound yet.
pub(in crate::cluster) async fn claim_and_volume(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<(Option<PersistentVolumeClaim>, Option<PersistentVolume>), ApiError> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let claim = list::read(&claims, "claim", name).await?;
    let bound = claim.as_ref().and_then(|claim| claim.spec.as_ref()?.volume_name.as_ref());
    let volume = match bound.filter(|name| !name.is_empty()) {
        Some(name) => list::read(&all(client), "volume", name).await?,
        None => None,
    };
    Ok((claim, volume))
}

/// Describes a volume that no pod uses. There is no claim to start from, so it uses the attachment.
async fn describe_unused(client: &Client, id: &VolumeId, node: &str) -> Result<Volume, ApiError> {
    let mut volume = Volume::bare(id.clone());
    let Some(name) = id.attachment_name(node) else { return Ok(volume) };
    let found = attachment::get(client, &name).await?;
    volume.persistent_volume = found.and_then(|found| found.persistent_volume);
    if let Some(name) = &volume.persistent_volume
        && let Some(object) = list::read(&all(client), "volume", name).await?
        && let Some(known) = convert::volume(&object, node)
    {
        volume.node_bound = known.node_bound;
    }
    Ok(volume)
}

/// The node's unfinished pods with volumes, for which Kubernetes keeps those attached.
pub(crate) async fn pods_with_volumes(client: &Client, node: &str) -> Result<Vec<Pod>, ApiError> {
    let (drafts, _) = pods_of_node::<Draft>(client, node, current_pods(node)).await?;
    let has_volume = |it: &Draft| !it.claims.is_empty() || !it.pod.volumes.is_empty();
    Ok(drafts.into_iter().filter(has_volume).map(|it| it.pod).filter(|pod| !pod.finished).collect())
}

//! Whether a node's pods have somewhere to go. `doctor` and the fault brakes share this answer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::{ApiError, collect, for_each, snapshot};
use crate::doctor::placement::{self, CandidateNode, PodConstraints, VolumeConstraints};
use crate::model::PodUid;
use crate::objects::convert::{self, Draft};

#[doc(hidden)]
pub use crate::compat::cluster_landing::*;

/// The node's pods that no other node could take, each with the reason. The agent may read all
/// that this needs.
pub async fn nowhere_to_go(
    client: &Client,
    node: &str,
) -> Result<BTreeMap<PodUid, String>, ApiError> {
    let on_node = ListParams::default().fields(&snapshot::on_node(node));
    let compact = |pod: Pod| {
        Some((
            PodConstraints::of(pod.spec.as_ref()?),
            convert::ephemeral_claims(&pod),
            Draft::from(pod),
        ))
    };
    let mut pods = collect(&Api::all(client.clone()), &on_node, "pods", compact).await?;
    for (demands, ephemeral, draft) in &mut pods {
        for claim in &draft.claims {
            if let (_, Some(object)) =
                snapshot::claim_and_volume(client, &draft.pod.namespace, claim).await?
            {
                let cargo = VolumeConstraints::of(&object, convert::volume(&object, node).as_ref());
                demands.cargo.push(cargo.if_ephemeral(ephemeral.contains(claim)));
            }
        }
    }
    let sites = read_sites(client, |_| ()).await?;
    let pods = pods.iter().map(|(demands, _, draft)| (&draft.pod, demands));
    let reasons = placement::stranded(node, pods, &sites).into_iter();
    Ok(reasons.map(|(pod, why)| (pod.uid.clone(), format!("nowhere to go: {why}"))).collect())
}

/// Every node with its drivers. `visit` sees each whole Node before it is dropped.
pub async fn read_sites(
    client: &Client,
    visit: impl FnMut(&Node),
) -> Result<BTreeMap<String, CandidateNode>, ApiError> {
    read_sites_and_drivers(client, visit, |_| ()).await
}

pub(crate) async fn read_sites_and_drivers(
    client: &Client,
    mut visit: impl FnMut(&Node),
    mut visit_drivers: impl FnMut(&CSINode),
) -> Result<BTreeMap<String, CandidateNode>, ApiError> {
    let (all, mut sites) = (ListParams::default(), BTreeMap::new());
    for_each(&Api::<Node>::all(client.clone()), &all, "nodes", |node| {
        visit(&node);
        sites.insert(node.name_any(), CandidateNode::of(&node));
    })
    .await?;
    for_each(&Api::<CSINode>::all(client.clone()), &all, "CSI nodes", |drivers| {
        visit_drivers(&drivers);
        if let Some(site) = sites.get_mut(&drivers.name_any()) {
            site.register(drivers);
        }
    })
    .await?;
    Ok(sites)
}

//! Whether a node's pods have somewhere to go. `doctor` and the fault brakes share this answer.

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use super::{ApiError, all, collect, for_each, snapshot};
use crate::doctor::placement::{
    self, CandidateNode, Candidates, PodConstraints, VolumeConstraints,
};
use crate::objects::convert::{self, Draft};
use crate::trigger::brakes::rules::Held;

#[doc(hidden)]
pub use crate::compat::cluster_landing::*;

/// The node's pods that no other node could take, each with the reason. The agent may read all
/// that this needs.
pub async fn nowhere_to_go(client: &Client, node: &str) -> Result<Held, ApiError> {
    let on_node = ListParams::default().fields(&snapshot::on_node(node));
    let compact = |pod: Pod| {
        let demands = PodConstraints::of(pod.spec.as_ref()?);
        Some((demands, convert::ephemeral_claims(&pod), Draft::from(pod)))
    };
    let mut pods = collect(&all(client), &on_node, "pods", compact).await?;
    for (demands, ephemeral, draft) in &mut pods {
        for claim in &draft.claims {
            let (_, volume) =
                snapshot::claim_and_volume(client, &draft.pod.namespace, claim).await?;
            if let Some(object) = volume {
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
pub async fn read_sites(client: &Client, visit: impl FnMut(&Node)) -> Result<Candidates, ApiError> {
    read_sites_and_drivers(client, visit, |_| ()).await
}

pub(crate) async fn read_sites_and_drivers(
    client: &Client,
    mut visit: impl FnMut(&Node),
    mut visit_drivers: impl FnMut(&CSINode),
) -> Result<Candidates, ApiError> {
    let (params, mut sites) = (ListParams::default(), Candidates::new());
    for_each(&all::<Node>(client), &params, "nodes", |node| {
        visit(&node);
        sites.insert(node.name_any(), CandidateNode::of(&node));
    })
    .await?;
    for_each(&all::<CSINode>(client), &params, "CSI nodes", |drivers| {
        visit_drivers(&drivers);
        if let Some(site) = sites.get_mut(&drivers.name_any()) {
            site.register(drivers);
        }
    })
    .await?;
    Ok(sites)
}

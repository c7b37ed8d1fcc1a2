//! Reads how far each Longhorn volume has got on its way to a pod on another node.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::ListParams;
use kube::{Client, ResourceExt};
use unmoor_core::model::VolumeId;
use unmoor_core::model::longhorn::Handover;
use unmoor_core::objects::capi::Key;
use unmoor_core::objects::longhorn::handover;
use unmoor_core::objects::pod_state::PodState;

use super::{each, parts};
use crate::cluster::{ApiError, Undecodable, snapshot};

/// For the volumes that are `moving`, a pod that waits on another node than `node` counts too.
pub async fn handovers(
    client: &Client,
    node: &str,
    moving: &[VolumeId],
) -> Result<BTreeMap<VolumeId, Handover>, ApiError> {
    let mut claims = Vec::new();
    let listed = each(client, "Volume", |volume| {
        let (spec, status) = parts(volume)?;
        let (id, now) = (VolumeId::longhorn(volume.name_any()), handover(&spec, &status, node));
        let is_usable = status.robustness != "faulted";
        let claim = status.kubernetes_status;
        if now.awaited() != now && is_usable && !claim.pvc_name.is_empty() && moving.contains(&id) {
            claims.push((id.clone(), Key { namespace: claim.namespace, name: claim.pvc_name }));
        }
        Ok((id, now))
    });
    let mut all = BTreeMap::from_iter(listed.await?);
    let namespaces = BTreeSet::from_iter(claims.iter().map(|(_, claim)| &claim.namespace));
    let mut awaited = BTreeSet::new();
    for namespace in namespaces {
        awaited.extend(awaited_claims(client, namespace, node).await?);
    }
    for (id, _) in claims.into_iter().filter(|(_, claim)| awaited.contains(claim)) {
        all.entry(id).and_modify(|now| *now = now.awaited());
    }
    Ok(all)
}

/// The claims of the pods that are scheduled elsewhere and have not mounted their volumes.
async fn awaited_claims(
    client: &Client,
    namespace: &str,
    node: &str,
) -> Result<Vec<Key>, ApiError> {
    let elsewhere = format!("status.phase=Pending,spec.nodeName!=,spec.nodeName!={node}");
    let (params, mut claims) = (ListParams::default().fields(&elsewhere).match_any(), Vec::new());
    // To miss a pod that cannot be read only ends the wait for it sooner.
    let note = |pod: Result<PodState, Undecodable>| {
        claims.extend(pod.iter().filter(|pod| pod.wants_volumes()).flat_map(PodState::claim_keys));
    };
    snapshot::list_pods(client, Some(namespace), params, "pending pods", note).await?;
    Ok(claims)
}

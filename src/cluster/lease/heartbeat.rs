//! The Lease that a node's kubelet renews as its heartbeat.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, ListParams, NotUsed, Object};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};
use unmoor_core::doctor::placement::{self, Renewal};

use crate::cluster::{ApiError, collect, read};

pub const NAMESPACE: &str = "kube-node-lease";

pub async fn spec(client: &Client, node: &str) -> Result<Option<LeaseSpec>, ApiError> {
    let api = Api::<Lease>::namespaced(client.clone(), NAMESPACE);
    Ok(read(&api, "Lease", node).await?.and_then(|lease| lease.spec))
}

/// The resource version of the kubelet's Lease. Unlike `renewTime`, it ignores the node's clock.
pub(crate) async fn version(client: &Client, node: &str) -> Result<Option<String>, ApiError> {
    let api = Api::<PartialObjectMeta<Lease>>::namespaced(client.clone(), NAMESPACE);
    Ok(read(&api, "Lease", node).await?.and_then(|lease| lease.metadata.resource_version))
}

/// The kubelet's default Lease duration. It renews the Lease four times in that time.
pub const LEASE_SECONDS: u64 = 40;

/// The seconds since the Lease was renewed, if fewer than `within`: its holder may be alive.
pub fn lately_renewed(lease: &LeaseSpec, within: u64) -> Option<u64> {
    let age = Timestamp::now().as_second() - lease.renew_time.as_ref()?.0.as_second();
    Some(u64::try_from(age).unwrap_or(0)).filter(|age| *age < within)
}

/// See [`placement::silent`].
pub(crate) async fn silent(
    client: &Client,
    heard: Option<Timestamp>,
) -> Result<BTreeSet<String>, ApiError> {
    let kind = ApiResource::erase::<Lease>(&());
    let api = Api::namespaced_with(client.clone(), NAMESPACE, &kind);
    let renewal = |lease: Object<Renewal, NotUsed>| Some((lease.name_any(), lease.spec));
    let leases = collect(&api, &ListParams::default(), "the nodes' Leases", renewal).await?;
    Ok(placement::silent(&BTreeMap::from_iter(leases), Timestamp::now(), heard))
}

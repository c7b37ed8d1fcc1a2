//! Reads what decides whether a node's pods can be scheduled elsewhere. The agent may read it all.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{self as core, Namespace, Node};
use k8s_openapi::api::storage::v1::CSINode;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Client, ResourceExt};
use unmoor_core::doctor::placement::{
    CandidateNode, Candidates, Departure, Hindrance, Mover, PodConstraints, Residents,
    VolumeConstraints,
};
use unmoor_core::model::Pod;
use unmoor_core::model::longhorn::only_replica;
use unmoor_core::objects::convert;
use unmoor_core::trigger::brakes::rules::Held;

use crate::cluster::lease::heartbeat;
use crate::cluster::pod::lean::LeanPod;
use crate::cluster::{
    ApiError, Undecodable, all, attachment, collect, for_each, longhorn, node, permitted, snapshot,
};

/// The agent's memory is locked in RAM, so it uses smaller pages than the CLI does.
const POD_PAGE: u32 = 200;

/// The node's pods that may not be schedulable elsewhere if all pods with volumes leave together,
/// each with the reason. A pod whose placement is in doubt is included.
pub async fn nowhere_to_go(client: &Client, node: &str) -> Result<Held, ApiError> {
    let landing = Landing::read(client, node, |_| true).await?;
    let (departure, mut going) = (landing.departure(), landing.movers(|_| true));
    // Pods without volumes leave only under `pods.scope: all`, so they do not count as competing
    // with the pods that have volumes.
    let mut at_risk = departure.at_risk(&going);
    at_risk.retain(|(pod, _)| pod.volumes.is_empty());
    going.retain(|(pod, _)| !pod.volumes.is_empty());
    at_risk.extend(departure.at_risk(&going));
    Ok(reasons(at_risk).into_iter().chain(landing.last_replicas.clone()).collect())
}

/// The cluster state that decides where one node's pods can be scheduled.
pub(crate) struct Landing {
    node: String,
    candidates: Candidates,
    residents: Residents,
    /// The node's pods that their controllers would replace, each with only its movable volumes.
    pods: Vec<(Pod, PodConstraints)>,
    /// The pods with a Longhorn volume whose only healthy replica is on this node.
    last_replicas: Held,
}

impl Landing {
    /// `may_go` selects the pods whose placement the caller will check.
    pub async fn read(
        client: &Client,
        node: &str,
        may_go: impl Fn(&Pod) -> bool,
    ) -> Result<Self, ApiError> {
        let (mut residents, mut own) = (Residents::default(), Vec::new());
        let mut odd_pods = Vec::new();
        let visit = |pod: Result<_, Undecodable>| match pod {
            Ok(LeanPod(pod)) => {
                residents.note(&pod);
                own.extend((convert::node_of(&pod) == Some(node)).then_some(pod));
            }
            Err(odd) => odd_pods.push(odd),
        };
        let pages = ListParams::default().limit(POD_PAGE);
        snapshot::list_pods(client, None, pages, "pods", visit).await?;
        let unknown = nodes_with(&odd_pods, Some(node))?;
        read_namespaces(client, &mut residents).await?;
        let mut pods = Vec::new();
        for object in own {
            let pod = convert::pod(&object);
            if pod.is_replaceable() && may_go(&pod) {
                pods.push(with_volumes(client, node, pod, &object).await?);
            }
        }
        let mut candidates = read_candidates(client, |_| ()).await?;
        count_attachments(client, &mut candidates).await?;
        // This node's Lease is no time reference while its kubelet is down, so use the clock.
        let is_down = candidates.get(node).is_some_and(|candidate| !candidate.ready);
        residents.silent = heartbeat::silent(client, is_down.then(Timestamp::now)).await?;
        let last_replicas = last_replicas(client, node, &pods, &residents.silent).await?;
        residents.silent.extend(unknown);
        Ok(Self { node: node.to_owned(), candidates, residents, pods, last_replicas })
    }

    /// See [`Departure::hopeless`].
    pub fn hopeless(&self, going: &[Pod]) -> Held {
        let mut held = reasons(self.departure().hopeless(&self.movers(among(going))));
        held.extend(self.last_replicas.clone());
        held
    }

    /// See [`Departure::hindered`].
    pub fn hindered(&self, going: &[Pod]) -> Held {
        reasons(self.departure().hindered(&self.movers(among(going))))
    }

    fn departure(&self) -> Departure<'_> {
        Departure { from: &self.node, candidates: &self.candidates, residents: &self.residents }
    }

    fn movers(&self, goes: impl Fn(&Pod) -> bool) -> Vec<Mover<'_>> {
        let pods = self.pods.iter().filter(|(pod, _)| goes(pod));
        pods.map(|(pod, constraints)| (pod, constraints)).collect()
    }
}

/// The nodes of the undecodable `pods`. Their free capacity is unknown, so none can be a
/// destination. It is an error if `own` is among them.
pub(in crate::cluster) fn nodes_with(
    pods: &[Undecodable],
    own: Option<&str>,
) -> Result<Vec<String>, ApiError> {
    match pods.iter().find(|pod| own.is_some() && pod.node.as_deref() == own) {
        Some(pod) => Err(ApiError::undecodable("list pods", pod)),
        None => Ok(pods.iter().filter_map(|pod| pod.node.clone()).collect()),
    }
}

pub(in crate::cluster) fn among(pods: &[Pod]) -> impl Fn(&Pod) -> bool {
    |pod| pods.iter().any(|it| it.uid == pod.uid)
}

fn reasons(hindered: Vec<(&Pod, Hindrance)>) -> Held {
    hindered.into_iter().map(|(pod, why)| (pod.uid.clone(), why.to_string())).collect()
}

async fn with_volumes(
    client: &Client,
    node: &str,
    mut pod: Pod,
    object: &core::Pod,
) -> Result<(Pod, PodConstraints), ApiError> {
    let (mut constraints, ephemeral) =
        (PodConstraints::of(object), convert::ephemeral_claims(object));
    for name in convert::claims(object) {
        let (claim, stored) = snapshot::claim_and_volume(client, &pod.namespace, &name).await?;
        let is_ephemeral = ephemeral.contains(&name);
        // A deleted claim lasts only as long as its pod. The next pod gets an empty one, or none.
        if !is_ephemeral && claim.is_none_or(|it| it.metadata.deletion_timestamp.is_some()) {
            constraints.doubt = Some(format!("its claim {name} has been deleted"));
        }
        if let Some(stored) = stored {
            let volume = convert::volume(&stored, node);
            let volume_needs = VolumeConstraints::of(&stored, volume.as_ref());
            constraints.volume_needs.push(volume_needs.if_ephemeral(is_ephemeral));
            pod.volumes.extend(volume.filter(|it| !it.node_bound).map(|it| it.id));
        }
    }
    Ok((pod, constraints))
}

/// Counts VolumeAttachments by node and driver. If listing is forbidden, the Nodes' status is used.
async fn count_attachments(client: &Client, candidates: &mut Candidates) -> Result<(), ApiError> {
    if !candidates.values().any(|candidate| candidate.drivers.values().any(Option::is_some)) {
        return Ok(());
    }
    let mut counts: BTreeMap<(String, String), usize> = BTreeMap::new();
    let listed = attachment::list(client, |found| {
        *counts.entry((found.node.clone(), found.driver.clone())).or_default() += 1;
        false
    });
    permitted(listed.await)?;
    for ((node, driver), count) in counts {
        candidates.entry(node).and_modify(|candidate| candidate.count_attachments(driver, count));
    }
    Ok(())
}

async fn last_replicas(
    client: &Client,
    node: &str,
    pods: &[(Pod, PodConstraints)],
    silent: &BTreeSet<String>,
) -> Result<Held, ApiError> {
    let running = pods.iter().map(|(pod, _)| pod).filter(|pod| pod.could_stay());
    let volumes = running.flat_map(|pod| pod.volumes.iter().map(move |id| (pod, id)));
    let mut volumes = Vec::from_iter(volumes.filter(|(_, id)| id.is_longhorns()));
    if !volumes.is_empty() {
        let replicas = longhorn::replicas_among(client, node, async { Ok(silent.clone()) }).await?;
        volumes.retain(|(_, id)| replicas.is_last(id));
    }
    let reason = |id| format!("nowhere to go: {}", only_replica(id));
    Ok(volumes.into_iter().map(|(pod, id)| (pod.uid.clone(), reason(id))).collect())
}

/// Reads the namespaces' labels, only if some pod's scheduling rule depends on them.
pub(crate) async fn read_namespaces(
    client: &Client,
    residents: &mut Residents,
) -> Result<(), ApiError> {
    if residents.needs_namespaces {
        let labels = |it: Namespace| Some((it.name_any(), it.metadata.labels?));
        let found = collect(&all(client), &ListParams::default(), "namespaces", labels).await?;
        residents.namespaces.extend(found);
    }
    Ok(())
}

/// Every node with its drivers. `visit` sees each whole Node before it is dropped.
pub async fn read_candidates(
    client: &Client,
    mut visit: impl FnMut(&Node),
) -> Result<Candidates, ApiError> {
    read_candidates_and_drivers(client, |node| node.iter().for_each(&mut visit), |_| ()).await
}

pub(crate) async fn read_candidates_and_drivers(
    client: &Client,
    mut visit: impl FnMut(&Result<Node, Undecodable>),
    mut visit_drivers: impl FnMut(&CSINode),
) -> Result<Candidates, ApiError> {
    let (params, mut candidates) = (ListParams::default(), Candidates::new());
    node::visit(client, |node| {
        visit(&node);
        let candidate = match node {
            Ok(node) => CandidateNode::of(&node),
            Err(odd) => CandidateNode::unknown(odd.name),
        };
        candidates.insert(candidate.name.clone(), candidate);
    })
    .await?;
    for_each(&all::<CSINode>(client), &params, "CSI nodes", |drivers| {
        visit_drivers(&drivers);
        if let Some(candidate) = candidates.get_mut(&drivers.name_any()) {
            candidate.register(drivers);
        }
    })
    .await?;
    Ok(candidates)
}

//! What a pod and its volumes ask of a node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    self as core, NodeSelector, PersistentVolume, PodSpec, Taint, Toleration,
};
use kube_core::ResourceExt;

use super::node::PLACE_KEYS;
use super::resources::{HostPort, Resources};
use super::terms::{Spread, Term};
use super::{CandidateNode, Obstacle};
use crate::model::{Pod, Volume, VolumeId, marks};
use crate::objects::{convert, selector};

/// The controllers that make pods from a template, so that a replacement has the same constraints.
const TEMPLATED: [&str; 4] = ["ReplicaSet", "StatefulSet", "ReplicationController", "Job"];

/// What a pod asks of a node.
#[derive(Clone, Debug, Default)]
pub struct PodConstraints {
    pub labels: BTreeMap<String, String>,
    pub affinity: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
    pub volume_needs: Vec<VolumeConstraints>,
    pub(super) requests: Resources,
    pub(super) ports: Vec<HostPort>,
    pub(super) affinity_to_pods: Vec<Term>,
    pub(super) anti_affinity: Vec<Term>,
    pub(super) spread: Vec<Spread>,
    /// Why these constraints may not be all that decides where the pod's replacement goes.
    pub doubt: Option<String>,
    /// The pod is Pending: at most its init containers have run.
    pub is_pending: bool,
}

impl PodConstraints {
    /// The pod's own constraints. The caller adds those of its volumes.
    pub fn of(pod: &core::Pod) -> Self {
        let Some(spec) = &pod.spec else { return Self::default() };
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        Self {
            labels: spec.node_selector.clone().unwrap_or_default(),
            affinity: affinity
                .and_then(|node| node.required_during_scheduling_ignored_during_execution.clone()),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            volume_needs: Vec::new(),
            requests: Resources::requested(spec),
            ports: HostPort::all_of(spec),
            affinity_to_pods: Term::affinity(pod),
            anti_affinity: Term::anti_affinity(pod),
            spread: Spread::all_of(pod),
            doubt: doubt(spec),
            is_pending: convert::phase(pod) == Some("Pending"),
        }
    }

    pub(super) fn minds_other_pods(&self) -> bool {
        !(self.affinity_to_pods.is_empty()
            && self.anti_affinity.is_empty()
            && self.spread.is_empty())
    }

    /// Whether an operator has pinned the pod here, and so picks the replacement's node itself.
    pub(crate) fn is_placed_by_owner(&self, pod: &Pod, candidate: Option<&CandidateNode>) -> bool {
        let is_templated = TEMPLATED.iter().any(|kind| pod.is_owned_by(kind));
        (pod.serves_storage || !is_templated)
            && candidate.is_some_and(|candidate| self.pins_to(candidate))
    }

    /// Why the pod's selectors, volumes or tolerations rule this node out, whatever its health.
    pub(super) fn mismatch<'a>(&'a self, candidate: &'a CandidateNode) -> Option<Obstacle<'a>> {
        let outside = |selector: &Option<NodeSelector>| {
            selector.as_ref().is_some_and(|selector| !candidate.matches(selector))
        };
        if !self.admits(candidate) {
            return Some(Obstacle::Affinity);
        }
        if let Some(volume_needs) =
            self.volume_needs.iter().find(|volume_needs| outside(&volume_needs.affinity))
        {
            return Some(Obstacle::Topology { volume: &volume_needs.name });
        }
        // A node that is being released is ruled out, even for a pod that tolerates the taint.
        let keeps_out = |taint: &&Taint| {
            !mirrors_a_condition(taint)
                && (taint.key == marks::TAINT || !self.tolerates_taint(taint))
        };
        candidate.taints.iter().find(keeps_out).map(|taint| Obstacle::Taint { key: &taint.key })
    }

    /// Why the pod could not run on this node, even if no other pod did.
    pub(super) fn obstacle<'a>(&'a self, candidate: &'a CandidateNode) -> Option<Obstacle<'a>> {
        if let Some(mismatch) = self.mismatch(candidate) {
            return Some(mismatch);
        }
        if !candidate.has_network {
            return Some(Obstacle::Network);
        }
        if !candidate.ready {
            return Some(Obstacle::NotReady);
        }
        if candidate.cordoned
            && !self.tolerates("node.kubernetes.io/unschedulable", "", "NoSchedule")
        {
            return Some(Obstacle::Cordoned);
        }
        let mut drivers = self.csi_volumes().map(|volume| volume.driver.as_str());
        drivers
            .find(|it| !candidate.drivers.contains_key(*it))
            .map(|driver| Obstacle::Driver { driver })
    }

    pub fn tolerates_taint(&self, taint: &Taint) -> bool {
        self.tolerates(&taint.key, taint.value.as_deref().unwrap_or_default(), &taint.effect)
    }

    /// Whether the pod's own selector or affinity names this node, and admits it.
    pub fn pins_to(&self, candidate: &CandidateNode) -> bool {
        let by_name = self.labels.contains_key("kubernetes.io/hostname")
            || self.affinity.as_ref().is_some_and(convert::names_a_node);
        by_name && self.admits(candidate)
    }

    pub fn admits(&self, candidate: &CandidateNode) -> bool {
        self.labels.iter().all(|(key, is)| candidate.labels.get(key) == Some(is))
            && self.affinity.as_ref().is_none_or(|selector| candidate.matches(selector))
    }

    /// Whether a new node like `candidate`, as an autoscaler would add one, could take the pod.
    pub(crate) fn fit_a_twin_of(&self, candidate: &CandidateNode) -> bool {
        let selectors = self.volume_needs.iter().flat_map(|volume_needs| &volume_needs.affinity);
        let mut selectors = selectors.map(|it| candidate.matches(it) && !convert::names_a_node(it));
        self.admits(candidate) && !self.pins_to(candidate) && selectors.all(|fits| fits)
    }

    pub fn tolerates(&self, key: &str, value: &str, effect: &str) -> bool {
        self.tolerations.iter().any(|one| selector::tolerates(one, key, value, effect))
    }

    pub(crate) fn csi_volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.volume_needs.iter().filter_map(|volume_needs| volume_needs.csi.as_ref())
    }
}

/// What a volume asks of a node.
#[derive(Clone, Debug, Default)]
pub struct VolumeConstraints {
    pub name: String,
    /// Set for a volume that needs a CSI driver.
    pub csi: Option<VolumeId>,
    pub affinity: Option<NodeSelector>,
    /// The volume's zone and region labels, which restrict it as its node affinity does.
    pub places: Vec<(String, String)>,
}

impl VolumeConstraints {
    /// `volume` is what the object converts to, unless it is a disk or directory of a node.
    pub fn of(object: &PersistentVolume, volume: Option<&Volume>) -> Self {
        Self {
            name: object.metadata.name.clone().unwrap_or_default(),
            csi: volume.map(|volume| volume.id.clone()).filter(VolumeId::is_csi),
            affinity: convert::node_affinity(object),
            places: (PLACE_KEYS.iter().flatten())
                .filter_map(|key| Some(((*key).to_owned(), object.labels().get(*key)?.clone())))
                .collect(),
        }
    }

    /// Drops an ephemeral volume's topology, since the replacement pod gets a new volume.
    pub fn if_ephemeral(self, is_ephemeral: bool) -> Self {
        if is_ephemeral { Self { affinity: None, places: Vec::new(), ..self } } else { self }
    }
}

fn doubt(spec: &PodSpec) -> Option<String> {
    let scheduler = spec.scheduler_name.as_deref().filter(|name| *name != "default-scheduler");
    if let Some(name) = scheduler {
        Some(format!("it is placed by {name}, whose rules unmoor does not know"))
    } else if let Some(claim) = spec.resource_claims.iter().flatten().next() {
        Some(format!("it claims the device {}, and unmoor cannot tell who has another", claim.name))
    } else {
        let gate = spec.scheduling_gates.iter().flatten().next();
        gate.map(|gate| format!("it waits at the scheduling gate {}", gate.name))
    }
}

/// Whether the taint only mirrors a node condition. The condition is checked instead: it explains
/// more, and the taint lags behind it.
fn mirrors_a_condition(taint: &Taint) -> bool {
    let name = taint.key.strip_prefix("node.kubernetes.io/");
    matches!(name, Some("not-ready" | "unreachable" | "unschedulable" | "network-unavailable"))
}

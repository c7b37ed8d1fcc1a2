//! Finds another node for a pod and its volumes, or says what stands in the way. Pure.
//!
//! It asks what the scheduler and the kubelet ask about storage and placement. It leaves out CPU,
//! memory, ports and the rules between pods, so "nowhere" is certain and "somewhere" is not.

mod node;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::api::core::v1::{NodeSelector, PersistentVolume, PodSpec, Taint, Toleration};

use crate::model::{Pod, Volume, VolumeId, marks};
use crate::objects::{convert, selector};

pub use self::node::CandidateNode;

/// By name.
pub type Candidates = BTreeMap<String, CandidateNode>;

/// The controllers whose next pod asks for just what this one does.
const TEMPLATED: [&str; 4] = ["ReplicaSet", "StatefulSet", "ReplicationController", "Job"];

/// What a pod asks of a node.
#[derive(Clone, Debug, Default)]
pub struct PodConstraints {
    pub labels: BTreeMap<String, String>,
    pub affinity: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
    pub cargo: Vec<VolumeConstraints>,
}

impl PodConstraints {
    /// With no cargo yet.
    pub fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        Self {
            labels: spec.node_selector.clone().unwrap_or_default(),
            affinity: affinity
                .and_then(|node| node.required_during_scheduling_ignored_during_execution.clone()),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            cargo: Vec::new(),
        }
    }

    /// Whether the pod's own selector or affinity names this node, and admits it.
    pub(crate) fn pins_to(&self, site: &CandidateNode) -> bool {
        let by_name = self.labels.contains_key("kubernetes.io/hostname")
            || self.affinity.as_ref().is_some_and(convert::names_a_node);
        by_name && self.admits(site)
    }

    fn admits(&self, site: &CandidateNode) -> bool {
        self.labels.iter().all(|(key, is)| site.labels.get(key) == Some(is))
            && self.affinity.as_ref().is_none_or(|selector| site.matches(selector))
    }

    /// Whether a new node like `site`, as an autoscaler would add one, could take the pod.
    pub(crate) fn fit_a_twin_of(&self, site: &CandidateNode) -> bool {
        let selectors = self.cargo.iter().flat_map(|cargo| &cargo.affinity);
        let mut selectors = selectors.map(|it| site.matches(it) && !convert::names_a_node(it));
        self.admits(site) && !self.pins_to(site) && selectors.all(|fits| fits)
    }

    pub(crate) fn tolerates(&self, key: &str, value: &str, effect: &str) -> bool {
        self.tolerations.iter().any(|one| selector::tolerates(one, key, value, effect))
    }

    fn csi_volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.cargo.iter().filter_map(|cargo| cargo.csi.as_ref())
    }
}

/// What a volume asks of a node.
#[derive(Clone, Debug, Default)]
pub struct VolumeConstraints {
    pub name: String,
    /// Set for a volume that needs a CSI driver.
    pub csi: Option<VolumeId>,
    pub affinity: Option<NodeSelector>,
}

impl VolumeConstraints {
    /// `volume` is what the object converts to, unless it is a disk or directory of a node.
    pub fn of(object: &PersistentVolume, volume: Option<&Volume>) -> Self {
        Self {
            name: object.metadata.name.clone().unwrap_or_default(),
            csi: volume.map(|volume| volume.id.clone()).filter(VolumeId::is_csi),
            affinity: convert::node_affinity(object),
        }
    }

    /// What its successor asks, if it is made anew for each pod.
    pub(crate) fn if_ephemeral(self, is_ephemeral: bool) -> Self {
        Self { affinity: self.affinity.filter(|_| !is_ephemeral), ..self }
    }
}

/// Why one node will not do. In the order of asking, so a greater one was a nearer miss.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Obstacle<Name = String> {
    #[display("outside the pod's node selector or affinity")]
    Affinity,
    #[display("outside the topology of volume {volume}")]
    Topology { volume: Name },
    #[display("with the untolerated taint {key}")]
    Taint { key: Name },
    #[display("not Ready")]
    NotReady,
    #[display("cordoned")]
    Cordoned,
    #[display("without a pod network")]
    Network,
    #[display("without the driver {driver}")]
    Driver { driver: Name },
    #[display("with no free attach slot for {driver}")]
    AttachLimit { driver: Name },
}

impl Obstacle<&str> {
    fn into_owned(self) -> Obstacle {
        match self {
            Self::Affinity => Obstacle::Affinity,
            Self::Topology { volume } => Obstacle::Topology { volume: volume.into() },
            Self::Taint { key } => Obstacle::Taint { key: key.into() },
            Self::NotReady => Obstacle::NotReady,
            Self::Cordoned => Obstacle::Cordoned,
            Self::Network => Obstacle::Network,
            Self::Driver { driver } => Obstacle::Driver { driver: driver.into() },
            Self::AttachLimit { driver } => Obstacle::AttachLimit { driver: driver.into() },
        }
    }
}

/// How many of the other nodes each obstacle rules out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stranded(BTreeMap<Obstacle, usize>);

impl Stranded {
    /// What rules out the node that came nearest. `None` when there is no other node.
    pub fn nearest(&self) -> Option<&Obstacle> {
        self.0.keys().next_back()
    }
}

impl fmt::Display for Stranded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        if self.0.is_empty() {
            return f.write_str("there is no other node");
        }
        f.write_str("no other node fits")?;
        for (index, (obstacle, count)) in self.0.iter().rev().take(SHOWN).enumerate() {
            write!(f, "{} {count} {obstacle}", if index == 0 { ":" } else { "," })?;
        }
        match self.0.values().rev().skip(SHOWN).sum::<usize>() {
            0 => Ok(()),
            rest => write!(f, ", {rest} for other reasons"),
        }
    }
}

/// The pods that could not start elsewhere if all of these left `from`. A pod that nothing would
/// start elsewhere in any case is passed over.
pub fn stranded<'a>(
    from: &'a str,
    pods: impl IntoIterator<Item = (&'a Pod, &'a PodConstraints)>,
    sites: &'a Candidates,
) -> Vec<(&'a Pod, Stranded)> {
    let mut departure = Departure::new(from, sites);
    let moves = |pod: &Pod| pod.is_replaceable() && !pod.finished;
    // An operator that pins its pod chooses the next one's node itself.
    let is_placed_by_owner = |pod: &Pod, demands: &PodConstraints| {
        let is_templated = TEMPLATED.iter().any(|kind| pod.is_owned_by(kind));
        (pod.serves_storage || !is_templated)
            && sites.get(from).is_some_and(|it| demands.pins_to(it))
    };
    let moving =
        pods.into_iter().filter(|(pod, demands)| moves(pod) && !is_placed_by_owner(pod, demands));
    moving.filter_map(|(pod, demands)| Some((pod, departure.place(demands).err()?))).collect()
}

/// The pods that leave one node. Each takes the attach slots that it needs from the next.
struct Departure<'a> {
    from: &'a str,
    sites: &'a Candidates,
    placed: BTreeMap<&'a str, BTreeSet<&'a VolumeId>>,
}

impl<'a> Departure<'a> {
    fn new(from: &'a str, sites: &'a Candidates) -> Self {
        Self { from, sites, placed: BTreeMap::new() }
    }

    /// Puts the pod on the first node that fits.
    pub fn place(&mut self, demands: &'a PodConstraints) -> Result<(), Stranded> {
        let mut obstacles: BTreeMap<_, usize> = BTreeMap::new();
        for site in self.sites.values().filter(|site| site.name != self.from) {
            let Some(obstacle) = self.obstacle(site, demands) else {
                self.placed.entry(&site.name).or_default().extend(demands.csi_volumes());
                return Ok(());
            };
            *obstacles.entry(obstacle).or_default() += 1;
        }
        let owned = obstacles.into_iter().map(|(obstacle, count)| (obstacle.into_owned(), count));
        Err(Stranded(owned.collect()))
    }

    fn obstacle(
        &self,
        site: &'a CandidateNode,
        demands: &'a PodConstraints,
    ) -> Option<Obstacle<&'a str>> {
        let outside = |selector: &Option<NodeSelector>| {
            selector.as_ref().is_some_and(|selector| !site.matches(selector))
        };
        if !demands.admits(site) {
            return Some(Obstacle::Affinity);
        }
        if let Some(cargo) = demands.cargo.iter().find(|cargo| outside(&cargo.affinity)) {
            return Some(Obstacle::Topology { volume: &cargo.name });
        }
        let keeps_out = |taint: &&Taint| {
            let value = taint.value.as_deref().unwrap_or_default();
            // A node that is being released is no place to go, even for a pod that may.
            let is_tolerated =
                taint.key != marks::TAINT && demands.tolerates(&taint.key, value, &taint.effect);
            !mirrors_a_condition(taint) && !is_tolerated
        };
        if let Some(taint) = site.taints.iter().find(keeps_out) {
            return Some(Obstacle::Taint { key: &taint.key });
        }
        if !site.has_network {
            return Some(Obstacle::Network);
        }
        if !site.ready {
            return Some(Obstacle::NotReady);
        }
        if site.cordoned && !demands.tolerates("node.kubernetes.io/unschedulable", "", "NoSchedule")
        {
            return Some(Obstacle::Cordoned);
        }
        let drivers = || demands.csi_volumes().map(|volume| volume.driver.as_str());
        if let Some(driver) = drivers().find(|driver| !site.drivers.contains_key(*driver)) {
            return Some(Obstacle::Driver { driver });
        }
        let full = drivers().find(|driver| self.exceeds_limit(site, driver, demands));
        full.map(|driver| Obstacle::AttachLimit { driver })
    }

    fn exceeds_limit(&self, site: &CandidateNode, driver: &str, pod: &PodConstraints) -> bool {
        let Some(Some(limit)) = site.drivers.get(driver) else { return false };
        let placed = self.placed.get(site.name.as_str()).into_iter().flatten().copied();
        let arriving: BTreeSet<_> =
            placed.chain(pod.csi_volumes()).filter(|volume| volume.driver == driver).collect();
        site.occupied.get(driver).unwrap_or(&0) + arriving.len() > *limit
    }
}

/// The condition itself is judged: it is the better explanation, and its taint lags behind it.
fn mirrors_a_condition(taint: &Taint) -> bool {
    let name = taint.key.strip_prefix("node.kubernetes.io/");
    matches!(name, Some("not-ready" | "unreachable" | "unschedulable" | "network-unavailable"))
}

//! The pods that leave one node together: which of them the scheduler is not sure to place.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use super::contest::{Contest, Opening, Shortage};
use super::neighbours::Neighbours;
use super::resources::HostPort;
use super::{CandidateNode, Departure, Mover, Obstacle, PodConstraints, Stranded};
use crate::model::Pod;

/// Why a pod may not run elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Hindrance<'a> {
    #[display("nowhere to go: {_0}")]
    Nowhere(Stranded<'a>),
    #[display("it may have nowhere to go if the other pods move first: {_0}")]
    Contested(Stranded<'a>),
    #[display("it may have nowhere to go: {_0}")]
    Doubt(String),
}

impl<'a> Departure<'a> {
    /// The pods that would find no node even if each were scheduled first.
    pub fn hopeless(self, going: &[Mover<'a>]) -> Vec<(&'a Pod, Hindrance<'a>)> {
        sift(&mut going.to_vec(), |mover, going| self.hindrance_alone(mover, going))
    }

    /// The pods that have to stay, so that each of the others finds a node whatever the scheduler
    /// does. Those that stay still count where they are.
    pub fn hindered(self, going: &[Mover<'a>]) -> Vec<(&'a Pod, Hindrance<'a>)> {
        if going.iter().all(|mover| self.hindrance_in_company(*mover, going).is_none()) {
            return Vec::new();
        }
        // A pod that cannot go in any case must not be the reason that another stays.
        let mut going = going.to_vec();
        let mut staying = sift(&mut going, |mover, going| self.hindrance_alone(mover, going));
        staying.extend(sift(&mut going, |mover, going| {
            self.hindrance_in_company(mover, going).or_else(|| self.must_give_way(going))
        }));
        staying
    }

    /// The pods that may find no node if all of `going` leave, as they do when the node goes down.
    pub fn at_risk(self, going: &[Mover<'a>]) -> Vec<(&'a Pod, Hindrance<'a>)> {
        let judge = |mover: &Mover<'a>| {
            let in_company = self.hindrance_in_company(*mover, going)?;
            Some((mover.0, self.hindrance_alone(*mover, going).unwrap_or(in_company)))
        };
        going.iter().filter(|(pod, _)| pod.could_stay()).filter_map(judge).collect()
    }

    fn hindrance_in_company(self, mover: Mover<'a>, going: &[Mover<'a>]) -> Option<Hindrance<'a>> {
        let placed = || self.place(mover, going, &self.rivals(mover.0, going));
        self.doubt(mover).or_else(|| placed().err().map(Hindrance::Contested))
    }

    /// Holds a pod back if it could take the room of a pod that is already being deleted.
    fn must_give_way(self, going: &[Mover<'a>]) -> Option<Hindrance<'a>> {
        let gone = Vec::from_iter(going.iter().copied().filter(|(pod, _)| !pod.could_stay()));
        let (first, _) = gone.iter().filter(|it| !is_replaced(it.0)).find(|mover| {
            self.hindrance_in_company(**mover, going).is_some()
                && self.hindrance_in_company(**mover, &gone).is_none()
        })?;
        Some(Hindrance::Doubt(format!("{first} has left already, and needs the room first")))
    }

    fn hindrance_alone(self, mover: Mover<'a>, going: &[Mover<'a>]) -> Option<Hindrance<'a>> {
        self.doubt(mover).or_else(|| self.place(mover, going, &[]).err().map(Hindrance::Nowhere))
    }

    /// Why the pod's placement cannot be predicted. Ignored for a Pending pod, which serves nobody.
    fn doubt(self, (pod, constraints): Mover) -> Option<Hindrance<'a>> {
        let is_pinned = constraints.is_placed_by_owner(pod, self.candidates.get(self.from));
        let pinned = is_pinned.then(|| "its owner pins it to this node".to_owned());
        let doubt = pinned.or_else(|| constraints.doubt.clone().or(self.residents.unread.clone()));
        doubt.filter(|_| !constraints.is_pending).map(Hindrance::Doubt)
    }

    fn rivals(self, pod: &Pod, going: &[Mover<'a>]) -> Vec<Mover<'a>> {
        let waiting = self.residents.waiting.iter();
        let waiting = waiting.filter(|it| !it.was_refused || it.pod.namespace == pod.namespace);
        let others = going.iter().filter(|(it, _)| it.uid != pod.uid && !is_replaced(it));
        others.copied().chain(waiting.map(|it| (&it.pod, &it.constraints))).collect()
    }

    fn place(
        self,
        mover: Mover<'a>,
        going: &[Mover],
        rivals: &[Mover<'a>],
    ) -> Result<(), Stranded<'a>> {
        let (constraints, neighbours) = (mover.1, Neighbours::of(self, mover, going, rivals));
        let supplies = Supply::wanted_by(constraints);
        let (mut contest, mut obstacles) = (Contest::against(rivals.len()), BTreeMap::new());
        // Start at the next name: that node is likely in the same pool, so the search ends soonest.
        let later = self.candidates.range::<str, _>((Excluded(self.from), Unbounded));
        for (_, candidate) in
            later.chain(self.candidates.range::<str, _>((Unbounded, Excluded(self.from))))
        {
            let is_short = |it: &&Supply| {
                self.spare(**it, candidate, constraints).is_some_and(i64::is_negative)
            };
            let obstacle =
                (constraints.obstacle(candidate).or_else(|| self.trouble(candidate, constraints)))
                    .or_else(|| supplies.iter().find(is_short).map(|it| it.obstacle()))
                    .or_else(|| neighbours.obstacle(candidate));
            let opening = || Opening {
                shortages: self.shortages(candidate, constraints, &supplies, rivals),
                pressures: neighbours.pressures(candidate),
            };
            let mut count = |it| *obstacles.entry(it).or_default() += 1;
            if let Some(obstacle) = obstacle {
                count(obstacle);
                if matches!(obstacle, Obstacle::Spread { .. }) && neighbours.may_even_out(candidate)
                {
                    contest.may_open(opening());
                }
            } else {
                let opening = opening();
                opening.threat().into_iter().for_each(count);
                if contest.outnumbers_with(opening) {
                    return Ok(());
                }
            }
        }
        let is_safe = contest.outweighs() || neighbours.evens_out(|it| contest.open_but_for(it));
        if is_safe { Ok(()) } else { Err(Stranded(obstacles)) }
    }

    fn trouble(self, candidate: &CandidateNode, pod: &'a PodConstraints) -> Option<Obstacle<'a>> {
        if let Some(volume_needs) =
            pod.volume_needs.iter().find(|volume_needs| !candidate.is_in(&volume_needs.places))
        {
            Some(Obstacle::Topology { volume: &volume_needs.name })
        } else if self.residents.silent.contains(&candidate.name) {
            Some(Obstacle::Silent)
        } else {
            candidate.is_read_only.then_some(Obstacle::ReadOnly)
        }
    }

    /// What the node would have left with the pod on it. `None` if it sets no limit.
    fn spare(self, supply: Supply, candidate: &CandidateNode, pod: &PodConstraints) -> Option<i64> {
        let load = self.residents.load(&candidate.name);
        let free = match supply {
            Supply::Resource(name) => {
                candidate.allocatable.as_ref()?.get(name)
                    - load.map_or(0, |it| it.requested.get(name))
            }
            Supply::Port(port) => (!load.is_some_and(|it| port.is_among(&it.ports))).into(),
            Supply::Slots(driver) => {
                let taken = candidate.occupied.get(driver).unwrap_or(&0);
                let taken = taken + load.map_or(0, |it| it.new_claims);
                (*candidate.drivers.get(driver)?)? as i64 - taken as i64
            }
        };
        Some(free.saturating_sub(supply.taken_by(pod, None)))
    }

    fn shortages(
        self,
        candidate: &CandidateNode,
        pod: &PodConstraints,
        supplies: &[Supply<'a>],
        rivals: &[Mover],
    ) -> Vec<Shortage<'a>> {
        let may_shrink = self.residents.load(&candidate.name).is_some_and(|it| it.may_shrink);
        let may_land = |rival: &PodConstraints| {
            let mut spares =
                rival.requests.names().map(|it| self.spare(Supply::Resource(it), candidate, rival));
            rival.mismatch(candidate).is_none()
                && (may_shrink || spares.all(|it| it.unwrap_or(0) >= 0))
        };
        let shortage = |supply: &Supply<'a>| {
            let spare = self.spare(*supply, candidate, pod)?;
            let is_short =
                |wanted: &[i64]| wanted.iter().copied().fold(0, i64::saturating_add) > spare;
            let mut wanted =
                Vec::from_iter(rivals.iter().map(|it| supply.taken_by(it.1, Some(pod))));
            if is_short(&wanted) {
                let kept_out = wanted.iter_mut().zip(rivals).filter(|(_, it)| !may_land(it.1));
                kept_out.for_each(|(wanted, _)| *wanted = 0);
            }
            is_short(&wanted).then(|| Shortage { obstacle: supply.obstacle(), spare, wanted })
        };
        supplies.iter().filter_map(shortage).collect()
    }
}

/// Whether the pod's replacement is already in the cluster, since a ReplicaSet makes it at once.
fn is_replaced(pod: &Pod) -> bool {
    !pod.is_active() && pod.is_owned_by("ReplicaSet")
}

/// Takes hindered pods out of `going`, the last first, until none is left. It repeats because a pod
/// that stays may block another that had passed.
fn sift<'a>(
    going: &mut Vec<Mover<'a>>,
    hindrance: impl Fn(Mover<'a>, &[Mover<'a>]) -> Option<Hindrance<'a>>,
) -> Vec<(&'a Pod, Hindrance<'a>)> {
    let mut staying = Vec::new();
    loop {
        let before = staying.len();
        for index in (0..going.len()).rev() {
            if going[index].0.could_stay()
                && let Some(why) = hindrance(going[index], going)
            {
                staying.push((going.remove(index).0, why));
            }
        }
        if staying.len() == before {
            return staying;
        }
    }
}

/// Something of which a node has only so much.
#[derive(Clone, Copy)]
enum Supply<'a> {
    Resource(&'a str),
    Port(&'a HostPort),
    /// The attach slots of a CSI driver.
    Slots(&'a str),
}

impl<'a> Supply<'a> {
    fn wanted_by(pod: &'a PodConstraints) -> Vec<Self> {
        let drivers = BTreeSet::from_iter(pod.csi_volumes().map(|it| it.driver.as_str()));
        let slots = drivers.into_iter().map(Self::Slots);
        let ports = pod.ports.iter().map(Self::Port);
        slots.chain(ports).chain(pod.requests.names().map(Self::Resource)).collect()
    }

    /// How much of this supply the pod takes. A volume that it shares with `beside` takes no slot.
    fn taken_by(self, pod: &PodConstraints, beside: Option<&PodConstraints>) -> i64 {
        match self {
            Self::Resource(name) => pod.requests.get(name),
            Self::Port(port) => port.is_among(&pod.ports).into(),
            Self::Slots(driver) => {
                let is_there = |id| beside.is_some_and(|it| it.csi_volumes().any(|it| it == id));
                pod.csi_volumes().filter(|id| id.driver == driver && !is_there(*id)).count() as i64
            }
        }
    }

    fn obstacle(self) -> Obstacle<'a> {
        match self {
            Self::Resource(name) => Obstacle::Resource { name },
            Self::Port(port) => Obstacle::HostPort { port: port.number },
            Self::Slots(driver) => Obstacle::AttachLimit { driver },
        }
    }
}

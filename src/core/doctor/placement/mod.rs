//! Finds another node for a pod and its volumes, or says what stands in the way. Pure.
//!
//! There are two checks. [`stranded`] looks only at the nodes: its "nowhere" is certain, so
//! `release` refuses on it. [`Departure`] checks all that the scheduler does, other pods included:
//! its "somewhere" is certain, so a fault release may stop a pod on it.

mod constraints;
mod contest;
mod departure;
mod neighbours;
mod node;
mod obstacle;
mod residents;
mod resources;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Pod, VolumeId};

pub use self::constraints::{PodConstraints, VolumeConstraints};
pub use self::departure::Hindrance;
pub use self::node::{CandidateNode, Renewal, silent};
pub use self::obstacle::{Obstacle, Stranded};
pub use self::residents::Residents;

/// The cluster's nodes, by name.
pub type Candidates = BTreeMap<String, CandidateNode>;

pub type Mover<'a> = (&'a Pod, &'a PodConstraints);

/// The node that pods leave, and the cluster in which they must find room.
#[derive(Clone, Copy)]
pub struct Departure<'a> {
    pub from: &'a str,
    pub candidates: &'a Candidates,
    pub residents: &'a Residents,
}

/// The pods that could not start elsewhere if all of these left `from`, however much room there was.
pub fn stranded<'a>(
    from: &'a str,
    going: &[Mover<'a>],
    candidates: &'a Candidates,
) -> Vec<(&'a Pod, Stranded<'a>)> {
    let mut fit = FirstFit::new(from, candidates);
    going
        .iter()
        .filter_map(|(pod, constraints)| Some((*pod, fit.place(constraints).err()?)))
        .collect()
}

/// Places the pods that leave one node in turn. Each uses up attach slots for those that follow.
struct FirstFit<'a> {
    from: &'a str,
    candidates: &'a Candidates,
    placed: BTreeMap<&'a str, BTreeSet<&'a VolumeId>>,
}

impl<'a> FirstFit<'a> {
    fn new(from: &'a str, candidates: &'a Candidates) -> Self {
        Self { from, candidates, placed: BTreeMap::new() }
    }

    /// Puts the pod on the first node that fits.
    fn place(&mut self, constraints: &'a PodConstraints) -> Result<(), Stranded<'a>> {
        let mut obstacles = BTreeMap::new();
        for candidate in self.candidates.values().filter(|candidate| candidate.name != self.from) {
            let mut drivers = constraints.csi_volumes().map(|volume| volume.driver.as_str());
            let Some(obstacle) = constraints.obstacle(candidate).or_else(|| {
                let full =
                    drivers.find(|driver| self.exceeds_limit(candidate, driver, constraints));
                full.map(|driver| Obstacle::AttachLimit { driver })
            }) else {
                self.placed.entry(&candidate.name).or_default().extend(constraints.csi_volumes());
                return Ok(());
            };
            *obstacles.entry(obstacle).or_default() += 1;
        }
        Err(Stranded(obstacles))
    }

    fn exceeds_limit(&self, candidate: &CandidateNode, driver: &str, pod: &PodConstraints) -> bool {
        let Some(Some(limit)) = candidate.drivers.get(driver) else { return false };
        let placed = self.placed.get(candidate.name.as_str()).into_iter().flatten().copied();
        let arriving: BTreeSet<_> =
            placed.chain(pod.csi_volumes()).filter(|volume| volume.driver == driver).collect();
        candidate.occupied.get(driver).unwrap_or(&0) + arriving.len() > *limit
    }
}

//! Whether a pod's rivals, the other pods to be scheduled, could fill every node that it fits.
//!
//! The scheduler takes the pods in any order and picks any node that fits. To try each outcome
//! would take too long, so these are bounds: each may miss that a pod is safe, and none says so
//! wrongly. All rest on one fact, that a rival lands on one node only.

use std::collections::{BTreeMap, BTreeSet};

use super::Obstacle;

/// Larger than the rounding error of any sum of shares.
const MARGIN: f64 = 1e-9;

/// A node's resource, port or attach limit that is too small for the pod and all its rivals.
pub(super) struct Shortage<'a> {
    pub obstacle: Obstacle<'a>,
    pub spare: i64,
    /// How much each rival wants, by the rival's index.
    pub wanted: Vec<i64>,
}

impl Shortage<'_> {
    /// The fewest rivals that together want more than is spare.
    fn fewest_rivals(&self) -> usize {
        let (mut wanted, mut left) = (self.wanted.clone(), self.spare);
        wanted.sort_unstable();
        let fits = |amount: &&i64| {
            left -= **amount;
            left >= 0
        };
        wanted.iter().rev().take_while(fits).count() + 1
    }
}

/// Rivals that would rule a node out by landing anywhere in its domain.
pub(super) struct Pressure<'a> {
    /// The rule at stake. Each pressure on a node has a different one.
    pub obstacle: Obstacle<'a>,
    pub domain: &'a str,
    pub rivals: i64,
    /// How many rivals the domain can take and still admit the pod.
    pub spare: i64,
}

/// A node on which the pod fits if it comes first.
pub(super) struct Opening<'a> {
    pub shortages: Vec<Shortage<'a>>,
    pub pressures: Vec<Pressure<'a>>,
}

impl<'a> Opening<'a> {
    pub fn threat(&self) -> Option<Obstacle<'a>> {
        let shortages = self.shortages.iter().map(|it| it.obstacle);
        shortages.chain(self.pressures.iter().map(|it| it.obstacle)).next()
    }

    /// The share of the node's spare room that a rival takes. A total of 1 may shut the pod out.
    fn share_of(&self, rival: usize) -> f64 {
        self.shortages.iter().map(|it| share(it.wanted[rival], it.spare)).fold(0.0, f64::max)
    }
}

fn share(wanted: i64, spare: i64) -> f64 {
    (wanted as f64 / (spare as f64 + 1.0)).min(1.0)
}

pub(super) struct Contest<'a> {
    rivals: usize,
    /// The fewest rivals that it takes to fill all the openings so far.
    needed: usize,
    openings: Vec<Opening<'a>>,
    /// Nodes that topology spread rules out until rivals have filled other domains.
    later: Vec<Opening<'a>>,
}

impl<'a> Contest<'a> {
    pub fn against(rivals: usize) -> Self {
        Self { rivals, needed: 0, openings: Vec::new(), later: Vec::new() }
    }

    pub fn may_open(&mut self, opening: Opening<'a>) {
        self.later.push(opening);
    }

    /// Adds an opening, and returns whether there are now too many for the rivals to fill.
    pub fn outnumbers_with(&mut self, opening: Opening<'a>) -> bool {
        if opening.pressures.is_empty() {
            let fewest = opening.shortages.iter().map(Shortage::fewest_rivals).min();
            self.needed += fewest.unwrap_or(self.rivals + 1);
        }
        self.openings.push(opening);
        self.needed > self.rivals
    }

    /// Whether some set of openings is larger than the sum of the rivals' shares, with each rival
    /// put where its share is greatest. It tries the sets of the least contested openings.
    pub fn outweighs(&self) -> bool {
        let danger = |opening: &Opening| {
            let pressures = opening.pressures.iter().map(|it| share(it.rivals, it.spare));
            (0..self.rivals).map(|rival| opening.share_of(rival)).chain(pressures).sum::<f64>()
        };
        let mut openings = Vec::from_iter(self.openings.iter().map(|it| (danger(it), it)));
        openings.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut by_rival = vec![0.0; self.rivals];
        let (mut by_domain, mut by_rule) = (BTreeMap::new(), BTreeMap::new());
        openings.into_iter().zip(1..).any(|((_, opening), count)| {
            for (rival, most) in by_rival.iter_mut().enumerate() {
                *most = opening.share_of(rival).max(*most);
            }
            for it in &opening.pressures {
                let in_domain: &mut f64 = by_domain.entry((it.obstacle, it.domain)).or_default();
                *in_domain += it.rivals as f64 * share(1, it.spare);
                let most = by_rule.entry(it.obstacle).or_default();
                *most = in_domain.max(*most);
            }
            by_rival.iter().chain(by_rule.values()).sum::<f64>() + MARGIN < f64::from(count)
        })
    }

    /// The domains with an opening that nothing but `rule` could rule out.
    pub fn open_but_for(&self, rule: &Obstacle<'a>) -> BTreeSet<&'a str> {
        let domain = |opening: &Opening<'a>| match (&opening.shortages[..], &opening.pressures[..])
        {
            ([], [only]) if only.obstacle == *rule => Some(only.domain),
            _ => None,
        };
        self.openings.iter().chain(&self.later).filter_map(domain).collect()
    }
}

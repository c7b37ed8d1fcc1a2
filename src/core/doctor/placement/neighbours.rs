//! Where affinity and topology spread let a replacement pod go, and how rivals could change that.

use std::collections::{BTreeMap, BTreeSet};

use super::contest::Pressure;
use super::residents::{Resident, Stay};
use super::terms::{Spread, Term};
use super::{CandidateNode, Departure, Mover, Obstacle};
use crate::model::marks;

/// Topology domains: a set of label values for each topology key.
type Domains<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

pub(super) struct Neighbours<'a> {
    affinity: &'a [Term],
    /// Where the pod's affinity is met. `None` for the first of a group with affinity to itself.
    wanted: Option<Domains<'a>>,
    barred: Domains<'a>,
    skews: Vec<Skew<'a>>,
    /// By topology key, how many rivals cannot share a domain with the pod.
    foes: BTreeMap<&'a str, i64>,
}

impl<'a> Neighbours<'a> {
    /// Assumes that the pods of `going` have left, and that none of `rivals` has landed yet.
    pub fn of(at: Departure<'a>, mover: Mover<'a>, going: &[Mover], rivals: &[Mover<'a>]) -> Self {
        let ((pod, constraints), Departure { from, candidates, residents }) = (mover, at);
        let stays =
            |it: &&Resident| *it.node != *from || !going.iter().any(|go| go.0.uid == it.uid);
        let domain = |key: &str, it: &Resident| candidates.get(&*it.node)?.domain(key);
        let domains = |pods: &mut dyn Iterator<Item = (&'a str, &Resident)>| {
            let mut domains = Domains::new();
            for (key, value) in pods.filter_map(|(key, it)| Some((key, domain(key, it)?))) {
                domains.entry(key).or_default().insert(value);
            }
            domains
        };

        let avoided = constraints.anti_affinity.iter().flat_map(|term| {
            let pods = residents.selected_by(std::slice::from_ref(term));
            pods.into_iter().map(|it| (term.key.as_str(), it))
        });
        let barred =
            domains(&mut avoided.chain(residents.repelling(pod)).filter(|it| stays(&it.1)));

        // As in the scheduler, a pod counts for affinity only if all of the terms select it.
        let affinity = &constraints.affinity_to_pods[..];
        let sought = residents.selected_by(affinity).into_iter().filter(stays);
        let sought = sought.flat_map(|it| affinity.iter().map(move |term| (term.key.as_str(), it)));
        let sought = Vec::from_iter(sought.filter(|(key, it)| domain(key, it).is_some()));
        let is_sought = |pod| affinity.iter().all(|it| it.selects(pod, &residents.namespaces));
        // A rival that lands first would choose the domain, perhaps one with no room for this pod.
        let is_first =
            sought.is_empty() && is_sought(pod) && !rivals.iter().any(|it| is_sought(it.0));
        let mut settled = sought.into_iter().filter(|(_, it)| it.stay == Stay::Settled);
        let wanted = (!is_first).then(|| domains(&mut settled));

        let mut foes = BTreeMap::new();
        for (rival, theirs) in rivals {
            let own = constraints.anti_affinity.iter().map(|term| (term, *rival));
            let terms = own.chain(theirs.anti_affinity.iter().map(|term| (term, pod)));
            let terms = terms.filter(|(term, other)| term.selects(other, &residents.namespaces));
            for key in BTreeSet::from_iter(terms.map(|(term, _)| term.key.as_str())) {
                *foes.entry(key).or_default() += 1;
            }
        }
        let skews = constraints.spread.iter().map(|rule| Skew::of(at, mover, rule, stays, rivals));
        Self { affinity, wanted, barred, skews: skews.collect(), foes }
    }

    pub fn obstacle(&self, candidate: &CandidateNode) -> Option<Obstacle<'a>> {
        let is_in = |domains: &Domains, key: &str| {
            domains.get(key).zip(candidate.domain(key)).is_some_and(|(all, own)| all.contains(own))
        };
        let is_met = |term: &Term| match &self.wanted {
            Some(wanted) => is_in(wanted, &term.key),
            None => candidate.domain(&term.key).is_some(),
        };
        if !self.affinity.iter().all(is_met) {
            return Some(Obstacle::PodAffinity);
        }
        if let Some(key) = self.barred.keys().find(|key| is_in(&self.barred, key)) {
            return Some(Obstacle::AntiAffinity { key });
        }
        let is_over = |skew: &&Skew| {
            candidate.domain(&skew.rule.key).is_none_or(|domain| skew.spare(domain, skew.least) < 0)
        };
        self.skews.iter().find(is_over).map(Skew::obstacle)
    }

    pub fn pressures(&self, candidate: &'a CandidateNode) -> Vec<Pressure<'a>> {
        let of_foes = self.foes.iter().filter_map(|(&key, &rivals)| {
            let obstacle = Obstacle::AntiAffinity { key };
            Some(Pressure { obstacle, domain: candidate.domain(key)?, rivals, spare: 0 })
        });
        let of_skews = self.skews.iter().filter_map(|skew| {
            let (domain, rivals) = (candidate.domain(&skew.rule.key)?, skew.rivals);
            let spare = skew.spare(domain, skew.least);
            Some(Pressure { obstacle: skew.obstacle(), domain, rivals, spare })
        });
        of_foes.chain(of_skews).filter(|it| it.rivals > it.spare).collect()
    }

    /// Whether rivals that land elsewhere could make topology spread admit this node.
    pub fn may_even_out(&self, candidate: &CandidateNode) -> bool {
        self.skews.iter().any(|skew| skew.rivals > 0)
            && self.skews.iter().all(|skew| candidate.domain(&skew.rule.key).is_some())
    }

    /// Whether a spread constraint always leaves a domain open. `open_but_for` gives the domains
    /// with a node that nothing else could rule out.
    ///
    /// The emptiest domain always takes a pod. So to rule out all of those domains, the rivals must
    /// fill each to more than the allowed skew above the emptiest of the others.
    pub fn evens_out(&self, open_but_for: impl Fn(&Obstacle<'a>) -> BTreeSet<&'a str>) -> bool {
        self.skews.iter().any(|skew| {
            let open = open_but_for(&skew.obstacle());
            let closing =
                |least| open.iter().map(|it| (skew.spare(it, least) + 1).max(0)).sum::<i64>();
            !open.is_empty() && skew.least_outside(&open).is_none_or(|it| closing(it) > skew.rivals)
        })
    }
}

/// One spread constraint, with the pods that it counts.
struct Skew<'a> {
    at: Departure<'a>,
    mover: Mover<'a>,
    rule: &'a Spread,
    /// The matching pods in each domain. A domain with none is left out.
    counts: BTreeMap<&'a str, i64>,
    least: i64,
    counts_itself: bool,
    rivals: i64,
}

impl<'a> Skew<'a> {
    fn of(
        at: Departure<'a>,
        mover: Mover<'a>,
        rule: &'a Spread,
        stays: impl Fn(&&Resident) -> bool,
        rivals: &[Mover],
    ) -> Self {
        let is_counted = |(pod, _): &Mover| {
            pod.namespace == mover.0.namespace
                && rule.pods.as_ref().is_some_and(|filter| filter.selects(&pod.labels))
        };
        let (counts, counts_itself) = (BTreeMap::new(), is_counted(&mover));
        let rivals = rivals.iter().map(|it| i64::from(is_counted(it))).sum();
        let mut skew = Self { at, mover, rule, counts, least: 0, counts_itself, rivals };
        let pods = rule.pods.iter().flat_map(|it| at.residents.passing(&mover.0.namespace, &[it]));
        for pod in pods.filter(stays) {
            let candidate =
                at.candidates.get(&*pod.node).filter(|candidate| skew.includes(candidate));
            match (pod.stay, candidate.and_then(|candidate| candidate.domain(&rule.key))) {
                (Stay::Settled, Some(domain)) => *skew.counts.entry(domain).or_default() += 1,
                (Stay::Nominated, _) => skew.rivals += 1,
                _ => {}
            }
        }
        skew.least = skew.least_outside(&BTreeSet::new()).unwrap_or(0);
        skew
    }

    /// Whether the node counts for the skew. By default even a tainted one does, like the one
    /// released.
    fn includes(&self, candidate: &CandidateNode) -> bool {
        let constraints = self.mover.1;
        let is_tolerated = || {
            candidate.taints.iter().all(|taint| constraints.tolerates_taint(taint))
                && (candidate.name != self.at.from
                    || constraints.tolerates(marks::TAINT, "", "NoSchedule"))
        };
        constraints.spread.iter().all(|rule| candidate.domain(&rule.key).is_some())
            && (!self.rule.honours_affinity || constraints.admits(candidate))
            && (!self.rule.honours_taints || is_tolerated())
    }

    /// The pod count of the emptiest domain outside `domains`, if there is one.
    fn least_outside(&self, domains: &BTreeSet<&str>) -> Option<i64> {
        let mut empty = BTreeSet::new();
        for candidate in self.at.candidates.values() {
            if let Some(domain) = candidate.domain(&self.rule.key)
                && !self.counts.contains_key(domain)
                && self.includes(candidate)
            {
                if !domains.contains(domain) {
                    return Some(0);
                }
                empty.insert(domain);
            }
        }
        if self.counts.len() + empty.len() < self.rule.min_domains {
            return Some(0);
        }
        self.counts.iter().filter(|(domain, _)| !domains.contains(*domain)).map(|it| *it.1).min()
    }

    /// How many more pods the domain could take beside this one.
    fn spare(&self, domain: &str, least: i64) -> i64 {
        let count = self.counts.get(domain).unwrap_or(&0) + i64::from(self.counts_itself);
        least + self.rule.max_skew - count
    }

    fn obstacle(&self) -> Obstacle<'a> {
        Obstacle::Spread { key: &self.rule.key }
    }
}

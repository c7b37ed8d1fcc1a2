//! Checks of the pods that a release would move, or keep.

use std::collections::BTreeSet;

use super::{Check, Finding, Leaving, Severity};
use crate::cluster::landing::{Obstacle, Stranded, stranded};
use crate::cluster::operator::Survey;
use crate::model::{Pod, Preference};
use crate::plan::PodAction;

impl Leaving<'_> {
    fn pods(&self, action: PodAction) -> impl Iterator<Item = &Pod> {
        let planned = self.plan.pods.iter().filter(|pod| pod.action == action);
        let uids: BTreeSet<_> = planned.map(|pod| &pod.uid).collect();
        self.subject.snapshot.pods.iter().filter(move |pod| uids.contains(&pod.uid))
    }

    /// The running pods that a release would end.
    fn evicted(&self) -> impl Iterator<Item = &Pod> {
        self.pods(PodAction::Release).filter(|pod| !pod.finished && pod.deleting.is_none())
    }
}

pub fn landings(survey: &Survey, leaving: &Leaving) -> Vec<Finding> {
    let pods =
        leaving.evicted().filter_map(|pod| Some((pod, leaving.subject.demands.get(&pod.uid)?)));
    let finding = |(pod, stranded): (&Pod, Stranded)| {
        let (check, remedy) = remedy(stranded.nearest());
        let message = format!("it cannot leave {}, as {stranded}", leaving.name);
        check.finds(Severity::Error, format!("pod/{pod}"), message, remedy)
    };
    stranded(leaving.name, pods, &survey.sites).into_iter().map(finding).collect()
}

fn remedy(obstacle: Option<&Obstacle>) -> (Check, String) {
    let Some(obstacle) = obstacle else { return (Check::NoOtherNode, "add a node".into()) };
    match obstacle {
        Obstacle::Affinity => (
            Check::NodeAffinity,
            "label another node to match, or widen the pod's nodeSelector or node affinity".into(),
        ),
        Obstacle::Topology { volume } => (
            Check::Topology,
            format!(
                "add a node that matches the nodeAffinity of {volume}, such as one in its zone"
            ),
        ),
        Obstacle::Taint { key } => (
            Check::Taints,
            format!("remove the taint {key} from a node, or tolerate it in the pod"),
        ),
        Obstacle::NotReady => {
            (Check::NodeReadiness, "bring another node back to Ready, or add one".into())
        }
        Obstacle::Cordoned => (Check::NodeReadiness, "uncordon another node, or add one".into()),
        Obstacle::Network => {
            (Check::Network, "repair the CNI plugin or the routes of another node".into())
        }
        Obstacle::Driver { driver } => (
            Check::DriverRegistration,
            format!("run the node plugin of {driver} on another node; its CSINode then lists it"),
        ),
        Obstacle::AttachLimit { driver } => {
            (Check::AttachLimit, format!("add a node, or raise the attach limit of {driver}"))
        }
    }
}

pub fn budgets(survey: &Survey, leaving: &Leaving) -> Vec<Finding> {
    let finding = |pod: &Pod| {
        let in_namespace = survey.budgets.get(&pod.namespace)?;
        let covering: Vec<_> = in_namespace.iter().filter(|budget| budget.covers(pod)).collect();
        match covering[..] {
            [] => None,
            [budget] => (budget.allowed == 0 && pod.ready).then(|| {
                Check::DisruptionBudget.finds(
                    Severity::Warning,
                    format!("poddisruptionbudget/{}/{}", pod.namespace, budget.name),
                    "it allows no disruption, so `release` would wait and a shutdown would breach it",
                    "bring all of its pods to Ready, add a replica, or loosen the budget",
                )
            }),
            [first, second, ..] => Some(Check::DisruptionBudget.finds(
                Severity::Error,
                format!("pod/{pod}"),
                format!(
                    "both {} and {} cover it, and Kubernetes evicts no pod that has two budgets",
                    first.name, second.name
                ),
                "narrow the selector of one",
            )),
        }
    };
    leaving.evicted().filter_map(finding).collect()
}

pub fn tolerations(leaving: &Leaving) -> Vec<Finding> {
    let finding = |pod: &Pod| {
        let message = format!(
            "it tolerates unmoor's taint, so its replacement may land on {} again",
            leaving.name
        );
        let remedy = "narrow its tolerations, or cordon the node first";
        Check::PodToleration.finds(Severity::Warning, format!("pod/{pod}"), message, remedy)
    };
    let may_return = |pod: &&Pod| pod.tolerates_our_taint && pod.controller.is_some();
    leaving.evicted().filter(may_return).map(finding).collect()
}

/// A pod annotated `never` is kept on purpose, which is no finding.
pub fn kept(leaving: &Leaving) -> Vec<Finding> {
    let finding = |pod: &Pod| {
        let (why, remedy) = if pod.is_static {
            ("it is a static pod", "remove its manifest from the node first")
        } else if pod.controller.is_none() {
            ("nothing would recreate it", "give it a controller, or use `--unmanaged delete`")
        } else {
            ("its DaemonSet tolerates unmoor's taint", "narrow the DaemonSet's tolerations")
        };
        let message = format!("{why}, so it is kept and its volumes stay on {}", leaving.name);
        Check::KeptPod.finds(Severity::Warning, format!("pod/{pod}"), message, remedy)
    };
    let by_accident = |pod: &&Pod| pod.preference != Some(Preference::Never);
    leaving.pods(PodAction::Keep).filter(by_accident).map(finding).collect()
}

pub fn graces(leaving: &Leaving) -> Vec<Finding> {
    let delay = leaving.subject.agent.as_ref().map_or(0, |agent| agent.delay_seconds);
    let finding = |pod: &Pod| {
        let message = format!(
            "it asks for {} s to stop, and a shutdown of {} has {delay} s in all, so it would be killed",
            pod.grace.as_secs(),
            leaving.name
        );
        let remedy = "raise shutdown.timeout, or lower the pod's terminationGracePeriodSeconds";
        Check::GracePeriod.finds(Severity::Warning, format!("pod/{pod}"), message, remedy)
    };
    leaving.evicted().filter(|pod| delay > 0 && pod.grace.as_secs() > delay).map(finding).collect()
}

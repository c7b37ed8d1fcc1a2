//! A node, reduced to what decides whether a pod and its volumes can land on it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, Taint};
use k8s_openapi::api::storage::v1::CSINode;

use crate::model::{VolumeId, marks};
use crate::objects::node::{condition, has_condition, is_ready, names_attached, names_in_use};

/// The taints of a node that is being emptied.
const LEAVING: [&str; 5] = [
    marks::TAINT,
    marks::FENCED_TAINT,
    marks::OUT_OF_SERVICE_TAINT,
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
];

#[derive(Clone, Debug, Default)]
pub struct CandidateNode {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Those that keep a new pod out.
    pub taints: Vec<Taint>,
    pub ready: bool,
    pub cordoned: bool,
    pub has_network: bool,
    /// Each registered CSI driver, with its attach limit if it has one.
    pub drivers: BTreeMap<String, Option<usize>>,
    /// How many volumes of each driver are attached or mounted.
    pub occupied: BTreeMap<String, usize>,
}

impl CandidateNode {
    pub fn of(node: &Node) -> Self {
        let spec = node.spec.as_ref();
        let taints = spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        // A kubelet with no CNI configuration says so only in this message.
        let plugin_missing = condition(node, "Ready")
            .and_then(|ready| ready.message.as_deref())
            .is_some_and(|message| message.contains("NetworkPluginNotReady"));
        Self {
            name: node.metadata.name.clone().unwrap_or_default(),
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints: taints.filter(|taint| taint.effect != "PreferNoSchedule").cloned().collect(),
            ready: is_ready(node),
            cordoned: spec.and_then(|spec| spec.unschedulable).unwrap_or(false),
            has_network: !plugin_missing && !has_condition(node, "NetworkUnavailable"),
            drivers: BTreeMap::new(),
            occupied: occupied(node),
        }
    }

    /// Whether another node's release may count on it.
    pub(crate) fn is_staying(&self) -> bool {
        self.ready && !self.taints.iter().any(|taint| LEAVING.contains(&taint.key.as_str()))
    }

    pub fn register(&mut self, registration: CSINode) {
        for driver in registration.spec.drivers {
            let count = driver.allocatable.and_then(|allocatable| allocatable.count);
            self.drivers.insert(driver.name, count.map(|count| count.try_into().unwrap_or(0)));
        }
    }

    /// Terms are alternatives, and one with no requirement matches nothing.
    pub fn matches(&self, selector: &NodeSelector) -> bool {
        selector.node_selector_terms.iter().any(|term| {
            let labels = term.match_expressions.as_deref().unwrap_or_default();
            let fields = term.match_fields.as_deref().unwrap_or_default();
            !(labels.is_empty() && fields.is_empty())
                && labels.iter().all(|wanted| holds(wanted, self.labels.get(&wanted.key)))
                && fields.iter().all(|wanted| holds(wanted, Some(&self.name)))
        })
    }
}

fn occupied(node: &Node) -> BTreeMap<String, usize> {
    let names: BTreeSet<_> = names_attached(node).chain(names_in_use(node)).collect();
    let mut counts = BTreeMap::new();
    for volume in names.into_iter().filter_map(|name| VolumeId::from_unique_name(name)) {
        *counts.entry(volume.driver).or_default() += 1;
    }
    counts
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let compared = || {
        let number = |text: &String| text.parse::<i64>().ok();
        Some(number(value?)?.cmp(&number(values.first()?)?))
    };
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => !value.is_some_and(|value| values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => compared().is_some_and(std::cmp::Ordering::is_gt),
        "Lt" => compared().is_some_and(std::cmp::Ordering::is_lt),
        _ => false,
    }
}

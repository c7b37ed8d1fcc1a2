//! What the checks need beside a [`Survey`](super::Survey).

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};

use super::volumes::Servers;
use crate::cluster::{ApiError, call};
use crate::model::{self, PodUid, systems};

#[derive(Debug, Default)]
pub(crate) struct Details {
    pub pods: Pods,
    /// The attachments whose PersistentVolume is gone.
    pub lost_volumes: BTreeSet<String>,
    /// By attachment, the machine that had its node's name when it was made.
    pub earlier_machines: BTreeMap<String, String>,
    /// The budgets that refuse even a pod that is not Ready, by namespace and name.
    pub unmet_budgets: BTreeSet<(String, String)>,
    pub has_cluster_autoscaler: bool,
    pub servers: Servers,
    pub unreadable_marks: Vec<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Pods {
    pub pending: BTreeSet<PodUid>,
    /// By namespace and name, the node of each instance and whether it is Ready.
    databases: BTreeMap<(String, String), BTreeSet<(String, bool)>>,
}

impl Pods {
    /// Whether it is an instance of a database.
    pub(super) fn note(&mut self, pod: &Pod) -> bool {
        let status = pod.status.as_ref();
        if status.and_then(|status| status.phase.as_deref()) == Some("Pending") {
            self.pending.extend(pod.uid().map(PodUid));
        }
        let Some(instance) = systems::database_instance(pod.labels()) else { return false };
        let mut conditions = status.iter().flat_map(|status| status.conditions.iter().flatten());
        let is_ready = conditions.any(|one| one.type_ == "Ready" && one.status == "True");
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
        let key = (pod.namespace().unwrap_or_default(), instance.cluster.to_owned());
        self.databases.entry(key).or_default().insert((node, is_ready));
        true
    }

    /// Whether it belongs to a database whose instances are all Ready, and not all on its node.
    pub fn has_standby(&self, pod: &model::Pod, node: &str) -> bool {
        let cluster = systems::database_instance(&pod.labels).map(|it| it.cluster.to_owned());
        let instances = cluster.and_then(|name| self.databases.get(&(pod.namespace.clone(), name)));
        instances.is_some_and(|instances| {
            instances.iter().all(|(_, is_ready)| *is_ready)
                && instances.iter().any(|(other, _)| other != node)
        })
    }
}

/// As the API server judges the eviction of a pod that runs and is not Ready.
pub(super) fn holds_unready_pods(budget: &PodDisruptionBudget) -> bool {
    let policy = budget.spec.as_ref().and_then(|it| it.unhealthy_pod_eviction_policy.as_deref());
    let is_met = budget.status.as_ref().is_some_and(|status| {
        status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy
    });
    !is_met && policy != Some("AlwaysAllow")
}

/// By the status that it writes, even where it runs outside the cluster. False with no access.
pub(super) async fn has_cluster_autoscaler(client: &Client) -> Result<bool, ApiError> {
    let api = Api::<PartialObjectMeta<ConfigMap>>::namespaced(client.clone(), "kube-system");
    let status = ListParams::default().fields("metadata.name=cluster-autoscaler-status").limit(1);
    match call("look for cluster-autoscaler", api.list(&status)).await {
        Err(error) if error.is_forbidden() => Ok(false),
        found => Ok(!found?.items.is_empty()),
    }
}

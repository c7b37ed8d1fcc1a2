//! Reads the disruption budgets that cover some pods.

use std::collections::BTreeSet;

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::{Api, Client};
use unmoor_core::model::Pod;
use unmoor_core::objects::budget::{Budget, costs_budget};

use super::{ApiError, collect};

/// The budgets that cover any of these pods: one list for each of their namespaces.
pub async fn read(client: &Client, pods: &[Pod]) -> Result<Vec<Budget>, ApiError> {
    let namespaces: BTreeSet<&str> = pods.iter().map(|pod| &*pod.namespace).collect();
    let mut budgets = Vec::new();
    for namespace in namespaces {
        let api = Api::<PodDisruptionBudget>::namespaced(client.clone(), namespace);
        let relevant = |object| {
            Some(Budget::from(object)).filter(|budget| pods.iter().any(|pod| budget.covers(pod)))
        };
        budgets.extend(collect(&api, &Default::default(), "disruption budgets", relevant).await?);
    }
    Ok(budgets)
}

/// As [`read`], for those of the pods whose loss would spend a budget.
pub async fn at_stake(client: &Client, pods: &[Pod]) -> Result<Vec<Budget>, ApiError> {
    read(client, &Vec::from_iter(pods.iter().filter(|pod| costs_budget(pod)).cloned())).await
}

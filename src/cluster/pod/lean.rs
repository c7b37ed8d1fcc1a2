//! Reads only the fields of a pod that the checks look at.
//!
//! Most of a pod's JSON is managed fields, container settings and container status. Building those
//! for every pod of a large cluster would take most of `doctor`'s time.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Fields")]
pub struct LeanPod(pub core::Pod);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

impl From<Fields> for LeanPod {
    fn from(Fields { metadata, spec, status }: Fields) -> Self {
        let (spec, status) = (Some(spec.into()), Some(status.into()));
        Self(core::Pod { metadata: metadata.into(), spec, status })
    }
}

/// Structs with some fields of an API type, each of which converts into that type. A field whose
/// own type differs names the function that converts it.
macro_rules! parts {
    ($($part:ident of $whole:ty {
        $($(#[$rule:meta])* $field:ident: $type:ty $(=> $convert:ident)?,)+
    })+) => {$(
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct $part { $($(#[$rule])* $field: $type),+ }

        impl From<$part> for $whole {
            fn from(part: $part) -> Self {
                Self { $($field: $($convert)?(part.$field),)+ ..Self::default() }
            }
        }
    )+};
}

parts! {
    Meta of ObjectMeta {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
    }
    Spec of core::PodSpec {
        node_name: Option<String>,
        node_selector: Option<BTreeMap<String, String>>,
        affinity: Option<core::Affinity>,
        tolerations: Option<Vec<core::Toleration>>,
        termination_grace_period_seconds: Option<i64>,
        priority: Option<i32>,
        restart_policy: Option<String>,
        security_context: Option<core::PodSecurityContext>,
        volumes: Option<Vec<core::Volume>>,
        containers: Option<Vec<Container>> => each_or_none,
        init_containers: Option<Vec<Container>> => each,
        resources: Option<Resources> => one,
        overhead: Option<BTreeMap<String, Quantity>>,
        topology_spread_constraints: Option<Vec<core::TopologySpreadConstraint>>,
        scheduler_name: Option<String>,
        scheduling_gates: Option<Vec<core::PodSchedulingGate>>,
        resource_claims: Option<Vec<core::PodResourceClaim>>,
    }
    Container of core::Container {
        name: String,
        image: Option<String>,
        restart_policy: Option<String>,
        resources: Option<Resources> => one,
        ports: Option<Vec<core::ContainerPort>>,
        volume_mounts: Option<Vec<core::VolumeMount>>,
    }
    Resources of core::ResourceRequirements {
        requests: Option<BTreeMap<String, Quantity>>,
    }
    Status of core::PodStatus {
        nominated_node_name: Option<String>,
        phase: Option<String>,
        conditions: Option<Vec<Condition>> => each,
    }
    Condition of core::PodCondition {
        #[serde(rename = "type")]
        type_: String,
        status: String,
        reason: Option<String>,
    }
}

fn one<Part: Into<Whole>, Whole>(part: Option<Part>) -> Option<Whole> {
    part.map(Into::into)
}

fn each<Part: Into<Whole>, Whole>(parts: Option<Vec<Part>>) -> Option<Vec<Whole>> {
    parts.map(|parts| parts.into_iter().map(Into::into).collect())
}

fn each_or_none(parts: Option<Vec<Container>>) -> Vec<core::Container> {
    each(parts).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use unmoor_core::objects::convert::Draft;

    #[test]
    fn it_converts_as_the_whole_pod_does() {
        let json = json!({
            "metadata": {"name": "db", "namespace": "shop", "uid": "1", "labels": {"app": "db"},
                "annotations": {"unmoor.io/release": "last"}, "managedFields": [{"fieldsV1": {}}],
                "deletionTimestamp": "2026-01-01T00:00:00Z", "deletionGracePeriodSeconds": 7,
                "ownerReferences": [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db",
                    "uid": "2", "controller": true}]},
            "spec": {"terminationGracePeriodSeconds": 9, "priority": 2_000_000_000,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{"name": "sidecar", "image": "csi-attacher", "args": ["-v"]}],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]},
            "status": {"phase": "Failed", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        let LeanPod(lean) = from_value(json.clone()).unwrap();
        assert_eq!(Draft::from(lean), from_value(json).unwrap());
    }
}

//! The order to shut a node down for a drill.
//!
//! The order is a Lease in the controller's namespace, which every agent may read and none may
//! write. The Node's question annotation only points to it: an unconfined agent can write any Node.

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use unmoor_core::model::power::DrillRequest;

use crate::cluster::{ApiError, call, collect, delete};

pub struct ShutdownOrder<'a> {
    api: Api<Lease>,
    node: &'a Node,
}

impl<'a> ShutdownOrder<'a> {
    pub fn of(node: &'a Node, client: &Client, namespace: &str) -> Self {
        Self { api: Api::namespaced(client.clone(), namespace), node }
    }

    pub async fn give(&self, request: &DrillRequest) -> Result<(), ApiError> {
        self.withdraw().await?;
        let owner_references = self.node.owner_ref(&()).map(|owner| vec![owner]);
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(self.name()),
                owner_references,
                ..Default::default()
            },
            spec: Some(LeaseSpec { holder_identity: Some(text(request)), ..Default::default() }),
        };
        let doing = format!("write lease {}", self.name());
        call(doing, self.api.create(&PostParams::default(), &lease)).await.map(drop)
    }

    pub async fn withdraw(&self) -> Result<(), ApiError> {
        delete(&self.api, "lease", &self.name(), DeleteParams::default()).await
    }

    /// Whether the order exists for exactly this Node UID, drill and boot.
    pub async fn stands(&self, request: &DrillRequest) -> Result<bool, ApiError> {
        // An agent may list Leases outside its own namespace, but not get one.
        let params = ListParams::default().fields(&format!("metadata.name={}", self.name()));
        let given = collect(&self.api, &params, "leases", |it| it.spec?.holder_identity).await?;
        Ok(given.contains(&text(request)))
    }

    fn name(&self) -> String {
        format!("unmoor-drill-{}", self.node.uid().unwrap_or_default())
    }
}

fn text(request: &DrillRequest) -> String {
    format!("drill {} in boot {}", request.id, request.boot_id)
}

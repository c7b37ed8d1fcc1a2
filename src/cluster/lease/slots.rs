//! Reads and writes the Leases that limit fault releases: fault reports and slots.
//!
//! Every update checks the resource version that was read, so two nodes can never take one slot.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use unmoor_core::trigger::brakes::slots::{LeaseState, LeaseTable, REPORT, SHORT_LIFE, Slot};

use crate::cluster::{ApiError, call, collect, delete, for_each_name, node, read};

pub struct Leases {
    api: Api<Lease>,
    node: String,
}

impl Leases {
    pub fn new(client: Client, namespace: &str, node: String) -> Self {
        Self { api: Api::namespaced(client, namespace), node }
    }

    pub async fn read(&self) -> Result<LeaseTable, ApiError> {
        let now = Timestamp::now();
        let entry = |lease: Lease| Some((lease.name_any(), LeaseState::of(lease, now)));
        let entries = collect(&self.api, &ListParams::default(), "leases", entry).await?;
        Ok(LeaseTable { node: self.node.clone(), entries: entries.into_iter().collect() })
    }

    /// Creates or renews this node's fault report. The Node owns the Lease, so that a replaced
    /// machine leaves none behind.
    pub async fn report(&self) -> Result<(), ApiError> {
        let name = format!("{REPORT}{}", self.node);
        let mut old = read(&self.api, "lease", &name).await?;
        let owner = match old.as_mut().and_then(|old| old.owner_references_mut().pop()) {
            Some(owner) => Some(owner),
            None => node::get(&self.api.clone().into_client(), &self.node).await?.owner_ref(&()),
        };
        let old = old.map(|old| LeaseState::of(old, Timestamp::now()));
        self.write(&name, old.as_ref(), SHORT_LIFE, owner).await
    }

    pub async fn withdraw_report(&self) -> Result<(), ApiError> {
        self.delete(&format!("{REPORT}{}", self.node), None).await
    }

    /// Fails with a conflict if the Lease has changed since `table` was read.
    pub async fn take(&self, table: &LeaseTable, slot: Slot, name: &str) -> Result<(), ApiError> {
        self.write(name, table.entries.get(name), slot.life(), None).await
    }

    /// Renews this node's concurrency slot, and returns whether it still has one.
    pub async fn renew_slot(&self) -> Result<bool, ApiError> {
        let held = self.held_slots().await?;
        for (name, entry) in &held {
            self.write(name, Some(entry), SHORT_LIFE, None).await?;
        }
        Ok(!held.is_empty())
    }

    pub async fn give_back(&self) -> Result<(), ApiError> {
        for (name, entry) in self.held_slots().await? {
            self.delete(&name, entry.version).await?;
        }
        Ok(())
    }

    /// This node's concurrency slots, including expired ones that no other node has taken.
    async fn held_slots(&self) -> Result<BTreeMap<String, LeaseState>, ApiError> {
        let mut entries = self.read().await?.entries;
        let prefix = Slot::Concurrent.prefix();
        entries.retain(|name, entry| name.starts_with(prefix) && entry.holder == self.node);
        Ok(entries)
    }

    async fn write(
        &self,
        name: &str,
        old: Option<&LeaseState>,
        life: Duration,
        owner: Option<OwnerReference>,
    ) -> Result<(), ApiError> {
        let now = Timestamp::now();
        let renewed = old.filter(|old| old.holder == self.node && !old.expired);
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(name.to_owned()),
                resource_version: old.and_then(|old| old.version.clone()),
                owner_references: owner.map(|owner| vec![owner]),
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.node.clone()),
                acquire_time: Some(MicroTime(renewed.and_then(|old| old.since).unwrap_or(now))),
                renew_time: Some(MicroTime(now)),
                lease_duration_seconds: i32::try_from(life.as_secs()).ok(),
                ..LeaseSpec::default()
            }),
        };
        let (doing, params) = (format!("write lease {name}"), PostParams::default());
        match old {
            Some(_) => call(doing, self.api.replace(name, &params, &lease)).await.map(drop),
            None => call(doing, self.api.create(&params, &lease)).await.map(drop),
        }
    }

    /// Deletes every node's reports and slots.
    pub async fn delete_all(&self) -> Result<(), ApiError> {
        let prefixes = [REPORT, Slot::Concurrent.prefix(), Slot::Hourly.prefix()];
        let is_ours = |name: &String| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let names = self.read().await?.entries.into_keys().filter(is_ours);
        for_each_name(names, async |name| self.delete(&name, None).await).await
    }

    async fn delete(&self, name: &str, resource_version: Option<String>) -> Result<(), ApiError> {
        let same = Preconditions { resource_version, uid: None };
        delete(&self.api, "lease", name, DeleteParams::default().preconditions(same)).await
    }
}

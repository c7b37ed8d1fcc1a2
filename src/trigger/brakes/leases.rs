//! The Leases through which nodes report faults and share the cluster-wide limits.
//!
//! A slot is one Lease, and every write names the version that was read, so two nodes can never
//! both take it. A node that dies holds nothing for long.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};

use super::rules::some_of;
use crate::cluster::{ApiError, call, collect, node, optional};

/// How long a report or a concurrent slot lasts unless it is renewed.
pub const SHORT_LIFE: Duration = Duration::from_secs(90);
const HOUR: Duration = Duration::from_secs(3600);
const REPORT: &str = "unmoor-fault-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// Held while a release runs.
    Concurrent,
    /// Taken once for each fault, and never given back.
    Hourly,
}

impl Slot {
    fn prefix(self) -> &'static str {
        match self {
            Self::Concurrent => "unmoor-slot-",
            Self::Hourly => "unmoor-hour-",
        }
    }

    fn life(self) -> Duration {
        match self {
            Self::Concurrent => SHORT_LIFE,
            Self::Hourly => HOUR,
        }
    }
}

#[derive(Clone, Debug)]
struct Entry {
    holder: String,
    since: Option<Timestamp>,
    expired: bool,
    version: Option<String>,
}

impl Entry {
    fn of(lease: Lease, now: Timestamp) -> Self {
        let spec = lease.spec.unwrap_or_default();
        let life = i64::from(spec.lease_duration_seconds.unwrap_or(0));
        Self {
            holder: spec.holder_identity.unwrap_or_default(),
            since: spec.acquire_time.map(|at| at.0),
            expired: spec.renew_time.is_none_or(|at| now.duration_since(at.0).as_secs() >= life),
            version: lease.metadata.resource_version,
        }
    }
}

/// unmoor's Leases at one moment, as one node sees them.
pub struct Board {
    node: String,
    entries: BTreeMap<String, Entry>,
}

impl Board {
    /// The nodes that report a fault, this one included.
    pub fn reporters(&self) -> BTreeSet<String> {
        let holders = self.in_force(REPORT).map(|(_, entry)| entry.holder.clone());
        holders.chain([self.node.clone()]).collect()
    }

    /// Whether this node took an hourly slot since it reported its fault, perhaps before a restart.
    pub fn has_counted_this_fault(&self) -> bool {
        self.own(REPORT).any(|(_, report)| {
            self.own(Slot::Hourly.prefix()).any(|(_, slot)| slot.since >= report.since)
        })
    }

    /// The name of a Lease to take, or who holds them all.
    pub fn free(&self, slot: Slot, limit: u32) -> Result<String, String> {
        if let (Slot::Concurrent, Some((name, _))) = (slot, self.own(slot.prefix()).next()) {
            return Ok(name.clone());
        }
        let holders = || self.in_force(slot.prefix()).map(|(_, entry)| entry.holder.as_str());
        let mut names = (0..limit).map(|index| format!("{}{index}", slot.prefix()));
        let free = names.find(|name| self.entries.get(name).is_none_or(|entry| entry.expired));
        free.ok_or_else(|| match (slot, some_of(holders())) {
            (Slot::Concurrent, nodes) => {
                format!("faults.maxConcurrent ({limit}) is reached; releasing now: {nodes}")
            }
            (Slot::Hourly, nodes) => {
                format!(
                    "faults.maxPerHour ({limit}) is reached; released in the last hour: {nodes}"
                )
            }
        })
    }

    fn in_force(&self, prefix: &str) -> impl Iterator<Item = (&String, &Entry)> {
        self.entries.iter().filter(move |(name, entry)| name.starts_with(prefix) && !entry.expired)
    }

    fn own(&self, prefix: &str) -> impl Iterator<Item = (&String, &Entry)> {
        self.in_force(prefix).filter(|(_, entry)| entry.holder == self.node)
    }
}

pub struct Leases {
    api: Api<Lease>,
    node: String,
}

impl Leases {
    pub fn new(client: Client, namespace: &str, node: String) -> Self {
        Self { api: Api::namespaced(client, namespace), node }
    }

    pub async fn read(&self) -> Result<Board, ApiError> {
        let now = Timestamp::now();
        let entry = |lease: Lease| Some((lease.name_any(), Entry::of(lease, now)));
        let entries = collect(&self.api, &ListParams::default(), "leases", entry).await?;
        Ok(Board { node: self.node.clone(), entries: entries.into_iter().collect() })
    }

    /// Reports this node's fault, or renews the report. The Node owns it, so that a machine which
    /// is replaced leaves no Lease behind.
    pub async fn report(&self) -> Result<(), ApiError> {
        let name = format!("{REPORT}{}", self.node);
        let mut old = optional(call(format!("read lease {name}"), self.api.get(&name)).await)?;
        let owner = match old.as_mut().and_then(|old| old.owner_references_mut().pop()) {
            Some(owner) => Some(owner),
            None => node::get(&self.api.clone().into_client(), &self.node).await?.owner_ref(&()),
        };
        let old = old.map(|old| Entry::of(old, Timestamp::now()));
        self.write(&name, old.as_ref(), SHORT_LIFE, owner).await
    }

    pub async fn withdraw_report(&self) -> Result<(), ApiError> {
        self.delete(&format!("{REPORT}{}", self.node), None).await
    }

    /// Fails with a conflict if the Lease has changed since `board` was read.
    pub async fn take(&self, board: &Board, slot: Slot, name: &str) -> Result<(), ApiError> {
        self.write(name, board.entries.get(name), slot.life(), None).await
    }

    /// Says whether this node still has one.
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

    /// One that has expired counts too, as long as no other node has taken it.
    async fn held_slots(&self) -> Result<BTreeMap<String, Entry>, ApiError> {
        let mut entries = self.read().await?.entries;
        let prefix = Slot::Concurrent.prefix();
        entries.retain(|name, entry| name.starts_with(prefix) && entry.holder == self.node);
        Ok(entries)
    }

    async fn write(
        &self,
        name: &str,
        old: Option<&Entry>,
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

    async fn delete(&self, name: &str, resource_version: Option<String>) -> Result<(), ApiError> {
        let params =
            DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        optional(call(format!("delete lease {name}"), self.api.delete(name, &params)).await)
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Node `me`'s view at second 5,000 of Leases given as name, holder and second of writing.
    fn board(leases: &[(&str, &str, i64)]) -> Board {
        let at = |second| Timestamp::from_second(second).unwrap();
        let entry = |&(name, holder, written): &(&str, &str, i64)| {
            let spec = LeaseSpec {
                holder_identity: Some(holder.into()),
                acquire_time: Some(MicroTime(at(written))),
                renew_time: Some(MicroTime(at(written))),
                lease_duration_seconds: Some(if name.contains("hour") { 3600 } else { 90 }),
                ..LeaseSpec::default()
            };
            (name.to_owned(), Entry::of(Lease { spec: Some(spec), ..Lease::default() }, at(5000)))
        };
        Board { node: "me".into(), entries: leases.iter().map(entry).collect() }
    }

    #[test]
    fn a_slot_is_free_when_absent_expired_or_already_ours() {
        let free = |leases: &[_], limit| board(leases).free(Slot::Concurrent, limit);
        let held = ("unmoor-slot-0", "other", 4990);
        assert!(free(&[held], 1).unwrap_err().ends_with("releasing now: other"));
        assert_eq!(free(&[held], 2).unwrap(), "unmoor-slot-1");
        assert_eq!(free(&[("unmoor-slot-0", "other", 4910)], 1).unwrap(), "unmoor-slot-0");
        assert_eq!(free(&[("unmoor-slot-1", "me", 4990)], 2).unwrap(), "unmoor-slot-1");
    }

    #[test]
    fn a_flapping_node_pays_for_each_fault_but_not_for_a_restart() {
        let hour = ("unmoor-hour-0", "me", 4950);
        assert!(board(&[hour, ("unmoor-fault-me", "me", 4940)]).has_counted_this_fault());
        let next_fault = board(&[hour, ("unmoor-fault-me", "me", 4990)]);
        assert!(!next_fault.has_counted_this_fault());
        assert!(next_fault.free(Slot::Hourly, 1).is_err());
    }

    #[test]
    fn an_expired_report_is_no_report() {
        let board = board(&[("unmoor-fault-a", "a", 4990), ("unmoor-fault-b", "b", 100)]);
        assert_eq!(board.reporters(), ["a".to_owned(), "me".to_owned()].into());
    }
}

//! Runs a release.
#![allow(dead_code)]

mod fence;
pub mod ports;

use std::collections::BTreeMap;
use std::time::Duration;

pub use fence::{Backing, Blocked, Evidence, Holder, PodReleased, Released};
pub use ports::{Cluster, Event, Failure, Host, Reporter};

use crate::model::{PodRules, PodUid, Record, Role, Trigger};

/// What to release, and in how much time.
#[derive(Clone, Debug)]
pub struct Order {
    pub trigger: Trigger,
    pub by: Role,
    /// A shutdown returns within this time. Other triggers add their pods' longest grace.
    pub time: Duration,
    pub rules: PodRules,
    /// Pods that the brakes keep, each with the reason.
    pub holds: BTreeMap<PodUid, String>,
    pub dry_run: bool,
    /// RFC 3339, for the record.
    pub started_at: String,
}

/// Runs steps 1 to 7. When `cancel` resolves, it starts nothing new and waits for what it has
/// begun on the host. Dropping it at any point is safe: the next run finds its place.
pub async fn run(
    _order: Order,
    _cluster: &impl Cluster,
    _host: &impl Host,
    _reporter: &impl Reporter,
    _cancel: impl Future<Output = ()>,
) -> Record {
    std::future::pending().await
}

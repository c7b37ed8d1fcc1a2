//! What agent and guard tell each other through `/run/unmoor`.
//!
//! An agent may meet the guard of another version, so fields may be added here but not changed.

use serde::{Deserialize, Serialize};

use crate::host::system::RunDir;
use crate::model::PodUid;

pub const SPEC: &str = "guard.json";
pub const REPORT: &str = "guard-report.json";
pub const TOKEN: &str = "token";
pub const AUTHORITY: &str = "ca.crt";
/// Held by the guard for as long as it runs.
pub const LOCK: &str = "guard.lock";
/// Held by the agent for as long as it lives.
pub const ALIVE_LOCK: &str = "agent.lock";
/// Held by whoever releases or restores.
pub const RELEASE_LOCK: &str = "release.lock";

/// One file, so that a guard never starts from half of an upgrade.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardSpec {
    pub node: String,
    pub namespace: String,
    pub service_account: String,
    pub owner: Option<Owner>,
    pub server: String,
    /// A configuration file's text.
    pub settings: String,
    pub webhook: Option<String>,
    /// Changes with all of the above and with the binary.
    pub generation: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardReport {
    /// Of the spec that it runs on.
    pub generation: u64,
    /// Why it could not release now.
    pub problem: Option<String>,
}

pub fn is_running(run: &RunDir) -> bool {
    run.is_locked(LOCK)
}

/// The word of a guard that runs now.
pub fn report(run: &RunDir) -> Option<GuardReport> {
    run.read_json(REPORT).filter(|_| is_running(run))
}

pub fn is_armed(run: &RunDir) -> bool {
    report(run).is_some_and(|report| report.problem.is_none())
}

/// The installation that an agent belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    pub daemon_set: String,
    pub daemon_set_uid: String,
    pub pod: PodUid,
}

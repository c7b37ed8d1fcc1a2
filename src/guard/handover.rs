//! What the agent leaves in `/run/unmoor` for the guard, and what the guard answers.
//!
//! An agent may meet the guard of another version, so fields may be added here but not changed.

use serde::{Deserialize, Serialize};

use super::pod::Owner;
use crate::host::system::RunDir;

pub const UNIT: &str = "unmoor-guard.service";
pub const BINARY: &str = "bin/unmoor";
pub const BRIEF: &str = "guard.json";
pub const REPORT: &str = "guard-report.json";
pub const TOKEN: &str = "token";
pub const AUTHORITY: &str = "ca.crt";
/// Held by the guard for as long as it runs.
pub const LOCK: &str = "guard.lock";

/// One file, so that a guard never starts from half of an upgrade.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Brief {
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
pub struct Report {
    /// Of the brief that it runs on.
    pub generation: u64,
    /// Why it could not release now.
    pub problem: Option<String>,
}

pub fn is_running(run: &RunDir) -> bool {
    run.is_locked(LOCK)
}

/// The word of a guard that runs now.
pub fn report(run: &RunDir) -> Option<Report> {
    run.read_json(REPORT).filter(|_| is_running(run))
}

pub fn is_armed(run: &RunDir) -> bool {
    report(run).is_some_and(|report| report.problem.is_none())
}

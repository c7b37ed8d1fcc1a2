//! Can a node's volumes land elsewhere? Pure checks over a [`Survey`]: no I/O and no clock.
//!
//! Each finding has a remedy, one cause gives one finding, and a healthy cluster has none.

mod finding;
mod nodes;
mod pods;
mod storage;

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

pub use finding::{Check, Finding, Severity};

use crate::cluster::operator::{Subject, Survey};
use crate::plan::Plan;

/// How the nodes would leave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intent {
    /// For good, so that each Longhorn replica needs a new home.
    pub permanent: bool,
    pub accept_local_data: bool,
}

/// One node that is being examined, as if it alone were to leave.
struct Leaving<'a> {
    name: &'a str,
    subject: &'a Subject,
    plan: Plan,
}

/// Errors come first.
pub fn examine(survey: &Survey, intent: Intent, now: Timestamp) -> Vec<Finding> {
    let mut findings = BTreeSet::new();
    for (name, subject) in &survey.subjects {
        let leaving = Leaving { name, subject, plan: Plan::new(&subject.snapshot, subject.rules) };
        findings.extend(nodes::readiness(survey, &leaving));
        findings.extend(pods::landings(survey, &leaving));
        findings.extend(pods::budgets(survey, &leaving));
        findings.extend(pods::tolerations(&leaving));
        findings.extend(pods::kept(&leaving));
        findings.extend(pods::graces(&leaving));
        findings.extend(storage::lifecycle_modes(survey, &leaving));
        findings.extend(storage::tolerations(&leaving));
    }
    findings.extend(nodes::skew(survey));
    findings.extend(storage::attachers(survey));
    findings.extend(storage::stuck_attachments(survey, now));
    findings.extend(storage::longhorn(survey, intent));
    findings.into_iter().collect()
}

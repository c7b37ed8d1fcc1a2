//! One thing that stands between a node and a clean release.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: Check,
    /// `kind/name`, or `kind/namespace/name`.
    pub object: String,
    pub message: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Severity {
    /// A release would leave a workload down or could never end, so `release` refuses.
    Error,
    Warning,
}

impl Severity {
    pub const fn error_if(grave: bool) -> Self {
        if grave { Self::Error } else { Self::Warning }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    NoOtherNode,
    NodeAffinity,
    Topology,
    Taints,
    NodeReadiness,
    Network,
    DriverRegistration,
    AttachLimit,
    LifecycleModes,
    VersionSkew,
    Attacher,
    StorageToleration,
    PodToleration,
    DisruptionBudget,
    KeptPod,
    GracePeriod,
    StuckAttachment,
    LonghornNoRoom,
    LonghornLastReplica,
}

impl Check {
    pub fn name(self) -> String {
        let value = clap::ValueEnum::to_possible_value(&self);
        value.map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub(super) fn finds(
        self,
        severity: Severity,
        object: String,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding { severity, check: self, object, message: message.into(), remedy: remedy.into() }
    }
}

impl Finding {
    pub fn headline(&self) -> String {
        let Self { severity, check, object, message, .. } = self;
        format!("{}: {object}: {message} [{}]", severity.as_str(), check.name())
    }
}

crate::model::as_str!(Severity);

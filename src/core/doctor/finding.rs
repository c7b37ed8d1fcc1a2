//! One thing that stands between a node and a clean release.

use serde::Serialize;

use crate::model::named;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: Check,
    /// `kind/name`, or `kind/namespace/name`.
    pub object: String,
    pub message: String,
    pub remedy: String,
}

named! {
    pub enum Severity {
        /// A release would leave a workload down or could never end, so `release` refuses.
        Error,
        Warning,
    }
}

named! {
    #[derive(clap::ValueEnum)]
    pub enum Check {
        NoOtherNode, NodeAffinity, Topology, Taints, NodeReadiness, Network, DriverRegistration,
        AttachLimit, LifecycleModes, VersionSkew, Attacher, StorageToleration, PodToleration,
        DisruptionBudget, KeptPod, GracePeriod, StuckAttachment, LonghornNoRoom, LonghornLastReplica,
        Resources, HostPorts, PodAffinity, TopologySpread, PlacementUnknown,
        #[value(skip)] HardPowerOff,
    }
}

impl Check {
    /// Whether an error from this check means that a pod has nowhere to go.
    pub const fn is_about_placement(self) -> bool {
        use Check::*;
        matches!(
            self,
            NoOtherNode
                | NodeAffinity
                | Topology
                | Taints
                | NodeReadiness
                | Network
                | DriverRegistration
                | AttachLimit
        )
    }

    pub(super) fn warns(self, object: String, message: &str, remedy: &str) -> Finding {
        let (message, remedy) = (message.to_owned(), remedy.to_owned());
        Finding { severity: Severity::Warning, check: self, object, message, remedy }
    }
}

impl Finding {
    pub(super) fn error_if(self, is_grave: bool) -> Self {
        Self { severity: if is_grave { Severity::Error } else { Severity::Warning }, ..self }
    }

    pub fn headline(&self) -> String {
        let Self { severity, check, object, message, .. } = self;
        format!("{severity}: {object}: {message} [{check}]")
    }
}

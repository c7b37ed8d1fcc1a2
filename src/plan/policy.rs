//! All that a release does differently by its trigger, as one table.

use crate::model::Trigger;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The node goes down at the deadline. Grace is cut to fit, there is no next pass, and a
    /// kubelet that has been stopped is not started again.
    pub is_final: bool,
    /// Pods that stay in the cluster are stopped too, and their volumes unmounted.
    pub stops_kept_pods: bool,
    /// Other processes that have a volume open are ended, and other pods stopped.
    pub ends_holders: bool,
    /// No brake has held it back, so it reports the budgets and the data that it puts at risk.
    pub reports_risks: bool,
    /// Otherwise the operator's command evicts them, which honours their budgets.
    pub deletes_pods: bool,
    /// It may unmount ahead of a live kubelet. That one takes the volume for staged until it has
    /// caught up, which only matters to a node that gets new pods.
    pub allows_fast_path: bool,
    pub kubelet: KubeletRole,
}

/// How much can be left to the kubelet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeletRole {
    /// All, until it stalls.
    Trusted,
    /// All, and it may be running a graceful shutdown of its own, which must not be cut short.
    ShuttingDown,
    /// Hooks and signals. For the rest it would need its disk.
    WithoutDisk,
    /// Nothing, unless it answers again.
    Down,
}

impl Policy {
    pub const fn of(trigger: Trigger) -> Self {
        let node_stays_up = Self {
            is_final: false,
            stops_kept_pods: false,
            ends_holders: false,
            reports_risks: false,
            deletes_pods: true,
            allows_fast_path: false,
            kubelet: KubeletRole::Trusted,
        };
        match trigger {
            Trigger::Shutdown => Self {
                is_final: true,
                stops_kept_pods: true,
                ends_holders: true,
                reports_risks: true,
                deletes_pods: true,
                allows_fast_path: true,
                kubelet: KubeletRole::ShuttingDown,
            },
            Trigger::ReadOnly => Self { kubelet: KubeletRole::WithoutDisk, ..node_stays_up },
            Trigger::KubeletDown => Self { kubelet: KubeletRole::Down, ..node_stays_up },
            Trigger::Request => Self { deletes_pods: false, ..node_stays_up },
        }
    }
}

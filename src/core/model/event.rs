//! The reasons of the Kubernetes events about a Node, from the agent, the guard or the controller.

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::VariantArray,
)]
pub enum Event {
    ReleaseStarted,
    NodeClosed,
    PodsDeleted,
    PodsStopped,
    TookOver,
    VolumeUnmounted,
    VolumeBlocked,
    DetachRequested,
    VolumeDetached,
    BudgetBreached,
    DataAtRisk,
    ReleaseFinished,
    NodeReopened,
    KubeletRestarted,
    KubeletMisread,
    FaultDetected,
    FaultHeld,
    FaultCleared,
    NoticeReceived,
    NoticeWithdrawn,
    NoticeAcknowledged,
    MachineFoundOff,
    MachinePoweredOff,
    MachinePoweredOn,
    MachineLeftOff,
    DrillPassed,
    DrillFailed,
    MappingRefuted,
}

impl Event {
    pub const fn is_warning(self) -> bool {
        use Event::*;
        let of_release = matches!(self, TookOver | VolumeBlocked | BudgetBreached | DataAtRisk);
        let of_fault = matches!(self, FaultDetected | FaultHeld | KubeletMisread | NoticeReceived);
        let of_power = matches!(self, MachineFoundOff | MachinePoweredOff | MachineLeftOff);
        of_release || of_fault || of_power || matches!(self, DrillFailed | MappingRefuted)
    }

    /// `node` is for the controller, which logs the events of many.
    pub fn log(self, node: Option<&str>, message: &str) {
        if self.is_warning() {
            tracing::warn!(node, event = %self, "{message}");
        } else {
            tracing::info!(node, event = %self, "{message}");
        }
    }
}

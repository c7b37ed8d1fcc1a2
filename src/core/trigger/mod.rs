//! What starts a release. Pure decisions over readings; the agent takes the readings, and acts.

pub mod brakes;
pub mod kubelet_down;
pub mod notice;
pub mod read_only;
pub mod request;
pub mod shutdown;

use crate::model::Trigger;

/// What is known of one kind of fault.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum FaultState {
    /// Not checked yet, or not bad for long enough. It starts nothing, and undoes nothing.
    #[default]
    Unsure,
    Clear,
    Fault(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FaultStates {
    pub read_only: FaultState,
    pub kubelet_down: FaultState,
}

impl FaultStates {
    pub fn state(&self, trigger: Trigger) -> Option<&FaultState> {
        match trigger {
            Trigger::ReadOnly => Some(&self.read_only),
            Trigger::KubeletDown => Some(&self.kubelet_down),
            Trigger::Shutdown | Trigger::Request | Trigger::Notice => None,
        }
    }

    pub fn has(&self, trigger: Trigger) -> bool {
        matches!(self.state(trigger), Some(FaultState::Fault(_)))
    }

    /// A bad disk comes first: it is what kills the kubelet.
    pub fn first(&self) -> Option<Trigger> {
        [Trigger::ReadOnly, Trigger::KubeletDown].into_iter().find(|trigger| self.has(*trigger))
    }
}

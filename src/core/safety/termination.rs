//! The readings of one pod's termination, on which the fast path rests.

use super::Round;
use crate::model::Acknowledgement;

/// What is known of the kubelet's work on one pod.
#[derive(Default)]
pub struct Termination {
    pub(super) acknowledgement: Acknowledgement,
    /// When the acknowledgement was first seen.
    pub acknowledged: Option<Round>,
    /// The start time of the pod's oldest process.
    pub(super) started: Option<u64>,
    /// Why a mount is pending, if one is. The outer `None`: not read since the acknowledgement.
    pub(super) pending_mount: Option<Option<String>>,
    /// The pod was still overtaken once it had ended, when no new kubelet could learn of it.
    pub(super) is_for_good: bool,
}

impl Termination {
    pub(super) fn see_acknowledgement(&mut self, acknowledgement: Acknowledgement, round: Round) {
        self.acknowledgement = acknowledgement;
        if acknowledgement == Acknowledgement::Given {
            self.acknowledged.get_or_insert(round);
        }
    }

    pub(super) fn see_start(&mut self, started: Option<u64>) {
        self.started = self.started.into_iter().chain(started).min();
    }

    pub(super) fn see_pending_mount(&mut self, pending: Option<String>, asked_in: Round) {
        if self.acknowledged.is_some_and(|since| since <= asked_in) {
            self.pending_mount = Some(pending);
        }
    }

    /// The kubelet supports acknowledgements, and has not acknowledged this deletion.
    pub fn is_unacknowledged(&self) -> bool {
        self.acknowledgement == Acknowledgement::Awaited && self.acknowledged.is_none()
    }

    pub const fn has_read_mounts(&self) -> bool {
        self.pending_mount.is_some()
    }
}

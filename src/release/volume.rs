//! One volume's way through a release: unmounted by the kubelet or else by unmoor, scanned, detached.
//!
//! A live driver is waited for. Only it knows all that the next node needs to be undone here.

use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Shortfall};
use super::context::Context;
use super::pod::PodMachine;
use super::pods::Pods;
use super::ports::{Event, Teardown};
use super::tasks::RETRIES;
use crate::model::{Attachment, PodUid};
use crate::safety::{Blocked, Evidence, Idle, KnownPod, KnownVolume, Ledger};

/// udev and its kind open a device for a moment after each unmount.
const QUIET_REFUSALS: u32 = 2;
/// For the unmount, and for the mappings under it.
const UNMOUNT_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct VolumeMachine {
    pub state: VolumePhase,
    /// Why the last scans did not find it free.
    pub refusal: Option<Refusal>,
    last_teardown: Option<Teardown>,
    /// How the last teardown of each kind fell short.
    driver: Option<Shortfall>,
    unmount: Option<Shortfall>,
}

#[derive(Default)]
pub enum VolumePhase {
    /// Its pods still run, or it is the kubelet's turn.
    #[default]
    Waiting,
    TeardownDue(Teardown, Instant),
    TearingDown(Teardown),
    ScanDue,
    Scanning(Idle, Instant),
    Free(Detach),
}

#[derive(Default)]
pub struct Detach {
    pub attachment: Attachment,
    /// When it was last removed from `volumesInUse`.
    pub removed: Option<Instant>,
    /// Since when nothing on unmoor's side holds the volume back.
    pub requested: Option<Instant>,
}

pub struct Refusal {
    pub blocked: Blocked,
    in_a_row: u32,
}

impl Detach {
    pub fn is_done(&self) -> bool {
        self.requested.is_some() && self.attachment == Attachment::Gone
    }

    pub const fn has_begun(&self) -> bool {
        matches!(self.attachment, Attachment::Detaching { .. } | Attachment::Gone)
    }
}

/// The driver has work after the unmount, such as closing a mapping. The kubelet removes its
/// directories only when that is done.
fn is_unstaged(ledger: &Ledger, known: &KnownVolume) -> bool {
    let is_leftover = |uid: &PodUid| ledger.pod(uid).is_none_or(KnownPod::is_gone);
    let footprint = &known.footprint;
    footprint.mounts == 0 && !footprint.staged && footprint.pods.iter().all(is_leftover)
}

impl VolumeMachine {
    pub const fn detach(&self) -> Option<&Detach> {
        if let VolumePhase::Free(detach) = &self.state { Some(detach) } else { None }
    }

    /// It starts over when the ledger no longer has it free.
    pub fn see(&mut self, known: &KnownVolume, attachment: Attachment) {
        match &mut self.state {
            VolumePhase::Free(detach) if known.is_free() => detach.attachment = attachment,
            VolumePhase::Free(_) => self.state = VolumePhase::Waiting,
            _ => {}
        }
    }

    /// For an idle volume.
    pub fn stop_waiting(
        &mut self,
        cx: &Context,
        ledger: &Ledger,
        known: &KnownVolume,
        pods: &Pods,
    ) {
        let VolumePhase::Waiting = self.state else { return };
        let was_taken_over =
            known.users.iter().filter_map(|uid| pods.get(uid)).any(PodMachine::is_taken_over);
        let was_torn_down = self.last_teardown.is_some() && known.footprint.mounts == 0;
        if is_unstaged(ledger, known) || was_torn_down {
            self.state = VolumePhase::ScanDue;
        } else if was_taken_over || cx.is_kubelet_out() || cx.is_stalled() {
            self.state = VolumePhase::TeardownDue(Teardown::Driver, cx.now);
        }
    }

    pub fn tear_down(&mut self, cx: &mut Context, idle: Idle, how: Teardown) {
        let limit = match how {
            Teardown::Driver => cx.schedule.left_for_driver(cx.now).max(cx.stall_timeout()),
            Teardown::Unmount => UNMOUNT_LIMIT,
        };
        let message = format!("unmounting {}", idle.volume().volume);
        if cx.ask(Action::TearDown(idle, how, limit)) {
            cx.log.report_once(Event::TookOver, message);
            self.state = VolumePhase::TearingDown(how);
        }
    }

    pub fn see_teardown(&mut self, shortfall: Option<Shortfall>, now: Instant) {
        let VolumePhase::TearingDown(how) = self.state else { return };
        self.state = match (how, &shortfall) {
            (Teardown::Driver, Some(_)) => VolumePhase::TeardownDue(Teardown::Unmount, now),
            _ => VolumePhase::ScanDue,
        };
        self.last_teardown = Some(how);
        match how {
            Teardown::Driver => self.driver = shortfall,
            Teardown::Unmount => self.unmount = shortfall,
        }
    }

    pub fn see_free(&mut self, cx: &mut Context, known: &KnownVolume, evidence: &Evidence) {
        let message = format!("{} is unmounted and free", known.volume);
        cx.log.report_once(Event::VolumeUnmounted, message);
        for mapping in &evidence.left_behind {
            cx.log.note(format!("{}: flushed, but left in place: {mapping}", known.volume));
        }
        (self.state, self.refusal) = (VolumePhase::Free(Detach::default()), None);
    }

    /// The driver and a plain unmount take turns, each followed by a scan.
    pub fn see_blocked(
        &mut self,
        cx: &mut Context,
        ledger: &Ledger,
        known: &KnownVolume,
        blocked: Blocked,
    ) {
        let in_a_row = self.refusal.as_ref().map_or(0, |refusal| refusal.in_a_row) + 1;
        if in_a_row > QUIET_REFUSALS {
            cx.log.report_once(Event::VolumeBlocked, format!("{}: {blocked}", known.volume));
        }
        self.refusal = Some(Refusal { blocked, in_a_row });
        let how = match self.last_teardown {
            Some(Teardown::Unmount) if !is_unstaged(ledger, known) => Teardown::Driver,
            _ => Teardown::Unmount,
        };
        self.state = VolumePhase::TeardownDue(how, cx.now + RETRIES.after(in_a_row));
    }

    /// Why a volume that is free may still not be usable elsewhere.
    pub fn unfinished_teardown(&self, ledger: &Ledger, known: &KnownVolume) -> Option<String> {
        let (whose, why) = match (&self.driver, &self.unmount) {
            _ if is_unstaged(ledger, known) => return None,
            (Some(Shortfall::Unfinished(why)), _) => ("the driver's teardown", why),
            (Some(_), Some(Shortfall::Unfinished(why))) => {
                ("the teardown in the driver's place", why)
            }
            _ => return None,
        };
        Some(format!("{whose} did not finish in time: {why}"))
    }

    /// A note for a volume that unmoor took down in the driver's place.
    pub fn failed_teardown(&self, ledger: &Ledger, known: &KnownVolume) -> Option<String> {
        let Some(Shortfall::Failed(why)) = &self.driver else { return None };
        let volume = &known.volume;
        (volume.id.is_csi() && !is_unstaged(ledger, known))
            .then(|| format!("{volume}: the driver's teardown did not finish: {why}"))
    }
}

//! A volume's teardown by unmoor: how long it may take, and what the record says if it fell short.
//!
//! A live driver is waited for. Only it knows all that the next node needs to be undone here.

use std::time::Duration;

use super::action::Key;
use super::engine::Engine;
use super::ledger::KnownVolume;
use super::ports::{Failure, Subject, Teardown};
use super::volumes::State;
use super::work::VolumeWork;

/// For the unmount, and for the mappings under it.
const UNMOUNT_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Teardowns {
    pub last: Option<Teardown>,
    /// How the last of each kind fell short.
    driver: Option<Shortfall>,
    unmount: Option<Shortfall>,
}

pub enum Shortfall {
    Failed(Failure),
    /// It was still under way when its time ran out.
    Unfinished(Failure),
}

impl Engine<'_> {
    pub(super) fn teardown_limit(&self, how: Teardown) -> Duration {
        match how {
            Teardown::Driver => self.schedule.left_for_driver(self.now).max(self.patience()),
            Teardown::Unmount => UNMOUNT_LIMIT,
        }
    }

    pub(super) fn see_teardown(&mut self, of: &Subject, how: Teardown, short: Option<Shortfall>) {
        let Some(known) = self.ledger.volumes.get_mut(&of.volume.id) else { return };
        let progress = &mut known.progress;
        progress.state = match how {
            Teardown::Driver if short.is_some() => State::TearDown(Teardown::Unmount, self.now),
            Teardown::Driver | Teardown::Unmount => State::Inspect,
        };
        progress.teardowns.last = Some(how);
        match how {
            Teardown::Driver => progress.teardowns.driver = short,
            Teardown::Unmount => progress.teardowns.unmount = short,
        }
    }

    /// Waiting for it any longer would cost a later stage's pods their grace.
    pub(super) fn is_slow_teardown(&self, volume: &VolumeWork) -> bool {
        self.pacer.is_running(&Key::TearDown(volume.plan.id.clone()))
            && self.schedule.is_due(volume.stage, self.now)
    }

    /// Why a volume that is free may still not be usable elsewhere.
    pub(super) fn unfinished_teardown(&self, known: &KnownVolume) -> Option<String> {
        let Teardowns { driver, unmount, .. } = &known.progress.teardowns;
        match (driver, unmount) {
            _ if self.is_unstaged(known) => None,
            (Some(Shortfall::Unfinished(why)), _) => {
                Some(format!("the driver's teardown did not finish in time: {why}"))
            }
            (Some(_), Some(Shortfall::Unfinished(why))) => {
                Some(format!("the teardown in the driver's place did not finish in time: {why}"))
            }
            _ => None,
        }
    }

    /// A note for a volume that unmoor took down in the driver's place.
    pub(super) fn failed_teardown(&self, known: &KnownVolume) -> Option<String> {
        let Some(Shortfall::Failed(why)) = &known.progress.teardowns.driver else { return None };
        let volume = &known.volume;
        (volume.id.is_csi() && !self.is_unstaged(known))
            .then(|| format!("{volume}: the driver's teardown did not finish: {why}"))
    }
}

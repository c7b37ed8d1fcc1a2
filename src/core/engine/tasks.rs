//! Deduplicates and paces actions, so that the engine can request the same one in every round.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key, Task};
use super::ports::Failure;
use crate::model::backoff::Backoff;
use crate::safety::Round;

pub const RETRIES: Backoff = Backoff::millis(100, 2000);

#[derive(Default)]
pub struct Tasks {
    attempts: BTreeMap<Key, Attempts>,
    due: Vec<Task>,
}

#[derive(Default)]
struct Attempts {
    running: bool,
    began: Option<Instant>,
    /// How long the last finished attempt took.
    took: Option<Duration>,
    succeeded: bool,
    /// Why the last attempt failed.
    failure: Option<Failure>,
    failures_in_a_row: u32,
    not_before: Option<Instant>,
}

impl Tasks {
    /// Returns whether the action will start. `stall` is the schedule's stall timeout.
    pub fn ask(&mut self, action: Action, round: Round, now: Instant, stall: Duration) -> bool {
        let attempts = self.attempts.entry(action.key()).or_default();
        if attempts.running || attempts.not_before.is_some_and(|at| now < at) {
            return false;
        }
        (attempts.running, attempts.began) = (true, Some(now));
        let limit = action.limit(stall, attempts.failures_in_a_row);
        self.due.push(Task { action, asked_in: round, limit });
        true
    }

    pub fn take_due(&mut self) -> Vec<Task> {
        std::mem::take(&mut self.due)
    }

    pub fn ended(&mut self, key: &Key, failure: Option<&Failure>, now: Instant) {
        let pause = pause_after_success(key);
        let attempts = self.attempts.entry(key.clone()).or_default();
        if let Some(failure) = failure.filter(|new| attempts.failure.as_ref() != Some(new)) {
            tracing::warn!(action = ?key, "failed: {failure}");
        }
        attempts.took = attempts.began.map(|began| now - began);
        tracing::debug!(action = ?key, "took {} ms", attempts.took.unwrap_or_default().as_millis());
        attempts.running = false;
        attempts.succeeded |= failure.is_none();
        attempts.failure = failure.cloned();
        attempts.failures_in_a_row = failure.map_or(0, |_| attempts.failures_in_a_row + 1);
        attempts.not_before =
            Some(now + failure.map_or(pause, |_| RETRIES.after(attempts.failures_in_a_row)));
    }

    /// When the last attempt began.
    pub fn began(&self, key: &Key) -> Option<Instant> {
        self.attempts.get(key)?.began
    }

    pub fn took(&self, key: &Key) -> Option<Duration> {
        self.attempts.get(key)?.took
    }

    pub fn is_running(&self, key: &Key) -> bool {
        self.attempts.get(key).is_some_and(|attempts| attempts.running)
    }

    pub fn has_succeeded(&self, key: &Key) -> bool {
        self.attempts.get(key).is_some_and(|attempts| attempts.succeeded)
    }

    pub fn has_ended(&self, key: &Key) -> bool {
        self.attempts.get(key).is_some_and(|attempts| attempts.not_before.is_some())
    }

    pub fn failure(&self, key: &Key) -> Option<&Failure> {
        self.attempts.get(key)?.failure.as_ref()
    }

    /// The number of consecutive failures.
    pub fn failures(&self, key: &Key) -> u32 {
        self.attempts.get(key).map_or(0, |attempts| attempts.failures_in_a_row)
    }

    pub fn running(&self) -> impl Iterator<Item = &Key> {
        self.attempts.iter().filter(|(_, attempts)| attempts.running).map(|(key, _)| key)
    }
}

/// Time for an action's effect to show before the action is repeated.
const fn pause_after_success(key: &Key) -> Duration {
    Duration::from_millis(match key {
        Key::CheckAttacher(_) => 3000,
        Key::CheckBudgets
        | Key::Delete(_)
        | Key::ForceDelete(_)
        | Key::StopKubelet
        | Key::EndHolders(_) => 1000,
        Key::CheckKubeletsShutdown => 500,
        Key::Signal(_) | Key::FindHolders | Key::Refresh => 250,
        _ => 0,
    })
}

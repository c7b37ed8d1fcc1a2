//! A release's events, step times and notes, without duplicates.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::ports::Reporter;
use crate::model::Event;
use crate::model::record::{Step, StepTime, milliseconds};

/// Bounds the events, as each new holder has its own message. The record still has the last one.
const MOST_BLOCKED_EVENTS: usize = 32;

pub struct ReleaseLog<'a> {
    reporter: &'a dyn Reporter,
    pub steps: Vec<StepTime>,
    pub notes: Vec<String>,
    start: Instant,
    reported: BTreeMap<Event, BTreeSet<String>>,
    counts: BTreeMap<Step, usize>,
}

impl<'a> ReleaseLog<'a> {
    pub fn new(reporter: &'a dyn Reporter, start: Instant) -> Self {
        let (reported, counts) = (BTreeMap::new(), BTreeMap::new());
        Self { reporter, steps: Vec::new(), notes: Vec::new(), start, reported, counts }
    }

    pub fn report(&self, event: Event, message: String) {
        self.reporter.report(event, message);
    }

    /// Reports the event unless it is a duplicate, and returns whether it did.
    pub fn report_once(&mut self, event: Event, message: String) -> bool {
        let reported = self.reported.entry(event).or_default();
        let has_room = event != Event::VolumeBlocked || reported.len() < MOST_BLOCKED_EVENTS;
        let is_new = has_room && reported.insert(message.clone());
        if is_new {
            self.report(event, message);
        }
        is_new
    }

    /// Reports each line and keeps it for the record.
    pub fn warn(&mut self, event: Event, lines: Vec<String>) {
        for line in lines {
            self.note(line.clone());
            self.report(event, line);
        }
    }

    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn step(&mut self, step: Step, now: Instant) {
        StepTime { step, at_ms: milliseconds(now - self.start) }.add_to(&mut self.steps);
    }

    /// Records that `count` pods are deleted, or stopped. Reports only when the count has grown.
    pub fn milestone(&mut self, step: Step, count: Option<usize>, now: Instant) {
        let before = self.counts.entry(step).or_default();
        let Some(count) = count.filter(|count| count > before) else { return };
        *before = count;
        self.step(step, now);
        match step {
            Step::Delete => self.report(Event::PodsDeleted, format!("{count} pod(s) deleted")),
            _ => self.report(Event::PodsStopped, format!("{count} pod(s) stopped")),
        }
    }
}

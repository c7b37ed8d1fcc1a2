//! A platform's word that it will stop this machine, and the work that it leaves to the node. Pure.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Fate, PodRules, Snapshot, Trigger};
use crate::plan::{Holds, Observed, Policy, StagedPlan};

/// Azure gives up to 15 minutes, but days for failing hardware. The node serves until this long before.
const LONGEST_LEAD: Duration = Duration::from_secs(20 * 60);
/// A notice's time is only the earliest start, and less than this would cut a pod's grace to nothing.
const LEAST_TIME: Duration = Duration::from_secs(30);
/// Two readings of one time differ by the steps of the wall clock.
const SAME_TIME: Duration = Duration::from_secs(5);

/// One stop of this machine, as a metadata service lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// The same in each reading.
    pub id: String,
    /// For people.
    pub what: String,
    pub fate: Fate,
    pub start: Start,
    /// The platform takes an acknowledgement, and that would start the stop of no other machine.
    pub may_be_hastened: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    NotBefore(Timestamp),
    Unstated,
    Begun,
}

/// One look at the service.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub announced: Vec<Announcement>,
    /// What could not be read or understood. The list may then lack something.
    pub trouble: Option<String>,
}

/// The stop that the node is preparing for. It is stored until the next boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    pub id: String,
    pub what: String,
    pub fate: Fate,
    /// As an uptime.
    pub deadline: Duration,
    pub may_be_hastened: bool,
}

/// One moment, on both clocks.
#[derive(Clone, Copy)]
pub struct Now {
    pub wall: Timestamp,
    pub uptime: Duration,
}

impl Reading {
    pub fn failed(why: impl std::fmt::Display) -> Self {
        Self { announced: Vec::new(), trouble: Some(format!("{why:#}")) }
    }

    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.announced.extend(other.announced);
        Self { trouble: self.trouble.or(other.trouble), ..self }
    }

    /// The notice that stands after this reading. One that states no time gets `usual` from now.
    pub fn follow(&self, before: Option<&Notice>, now: Now, usual: Duration) -> Option<Notice> {
        let notice = |it: &Announcement| {
            let known = before.filter(|before| before.id == it.id).map(|before| before.deadline);
            let deadline = match it.start {
                // A stop that was under way before this boot heard of it is the one that it came from.
                Start::Begun => known?,
                Start::Unstated => known.unwrap_or(now.uptime + usual),
                Start::NotBefore(time) => {
                    let stated =
                        now.uptime_at(time).filter(|at| *at <= now.uptime + LONGEST_LEAD)?;
                    known.filter(|known| known.abs_diff(stated) < SAME_TIME).unwrap_or(stated)
                }
            };
            let Announcement { id, what, fate, may_be_hastened, .. } = it.clone();
            Some(Notice { id, what, fate, deadline, may_be_hastened })
        };
        let is_in_doubt = |before: &&Notice| {
            self.trouble.is_some() && self.announced.iter().all(|it| it.id != before.id)
        };
        let all =
            self.announced.iter().filter_map(notice).chain(before.filter(is_in_doubt).cloned());
        all.reduce(|one, other| {
            let fate = one.fate.max(other.fate);
            Notice { fate, ..if other.deadline < one.deadline { other } else { one } }
        })
    }
}

impl Now {
    /// `None` for a time before this boot.
    fn uptime_at(self, time: Timestamp) -> Option<Duration> {
        let ahead = time.duration_since(self.wall);
        match ahead.is_negative() {
            true => self.uptime.checked_sub(ahead.unsigned_abs()),
            false => self.uptime.checked_add(ahead.unsigned_abs()),
        }
    }
}

impl Notice {
    /// The time that a release has, if it begins at this uptime.
    pub fn time_left(&self, uptime: Duration) -> Duration {
        self.deadline.saturating_sub(uptime).max(LEAST_TIME)
    }

    /// Whether a release for the other would do the same, in the same time.
    pub fn has_terms_of(&self, other: &Self) -> bool {
        (self.fate, self.deadline) == (other.fate, other.deadline)
    }

    /// The pods and volumes that have yet to leave.
    pub fn work(&self, snapshot: &Snapshot, rules: PodRules) -> BTreeSet<String> {
        let policy = Policy::of(Trigger::Notice).with_fate(self.fate);
        let plan =
            StagedPlan::new(snapshot, rules, policy, Holds::new(), &Observed::default()).plan;
        let volumes = plan.released_volumes().map(|volume| volume.id.unique_name());
        plan.released_pods().map(|pod| pod.uid.to_string()).chain(volumes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Duration = Duration::from_secs(180);

    /// The machine booted at the second 1000.
    fn wall(uptime: i64) -> Timestamp {
        Timestamp::from_second(1000 + uptime).unwrap()
    }

    fn listing(id: &str, fate: Fate, start: Start) -> Reading {
        let (id, what) = (id.to_owned(), String::new());
        let announced = vec![Announcement { id, what, fate, start, may_be_hastened: false }];
        Reading { announced, trouble: None }
    }

    fn follow(reading: &Reading, before: Option<&Notice>, uptime: u32) -> Option<Notice> {
        let now = Now { wall: wall(uptime.into()), uptime: Duration::from_secs(uptime.into()) };
        reading.follow(before, now, USUAL)
    }

    fn deadline(start: Start, before: Option<&Notice>, uptime: u32) -> Option<u64> {
        follow(&listing("a", Fate::PowerOff, start), before, uptime).map(|it| it.deadline.as_secs())
    }

    #[test]
    fn only_a_good_reading_that_lacks_a_notice_withdraws_it() {
        let reading = listing("a", Fate::PowerOff, Start::NotBefore(wall(220)));
        let notice = follow(&reading, None, 100);
        assert_eq!(notice.as_ref().unwrap().time_left(Duration::from_secs(100)).as_secs(), 120);
        assert_eq!(follow(&Reading::failed("500"), None, 101), None);
        assert_eq!(follow(&Reading::failed("500"), notice.as_ref(), 9000), notice);
        assert_eq!(follow(&reading, notice.as_ref(), 9000), notice, "its time has only passed");
        assert_eq!(notice.as_ref().unwrap().time_left(Duration::from_secs(9000)), LEAST_TIME);
        assert_eq!(follow(&Reading::default(), notice.as_ref(), 101), None);
    }

    #[test]
    fn a_stop_that_is_days_away_or_was_before_this_boot_is_no_notice() {
        let week = Start::NotBefore(wall(604_800));
        assert_eq!(deadline(week, None, 100), None);
        assert_eq!(deadline(week, None, 603_700), Some(604_800));
        assert_eq!(deadline(Start::NotBefore(wall(-1)), None, 100), None);
        assert_eq!(deadline(Start::NotBefore(wall(99)), None, 100), Some(99));
        assert_eq!(deadline(Start::Begun, None, 100), None);
        for absurd in [Timestamp::MIN, Timestamp::MAX] {
            assert_eq!(deadline(Start::NotBefore(absurd), None, 100), None);
        }
    }

    #[test]
    fn a_deadline_moves_only_when_the_platform_moves_it() {
        let first = follow(&listing("a", Fate::PowerOff, Start::Unstated), None, 100);
        for same in [Start::Unstated, Start::Begun, Start::NotBefore(wall(281))] {
            assert_eq!(deadline(same, first.as_ref(), 150), Some(280));
        }
        assert_eq!(deadline(Start::NotBefore(wall(200)), first.as_ref(), 150), Some(200));
    }

    #[test]
    fn of_two_stops_the_earlier_time_and_the_worse_fate_count() {
        let reboot = listing("a", Fate::Reboot, Start::NotBefore(wall(200)));
        let both = listing("b", Fate::Termination, Start::Unstated).and(reboot);
        let notice = follow(&both.and(Reading::failed("a third")), None, 100).unwrap();
        assert_eq!((&*notice.id, notice.deadline.as_secs()), ("a", 200));
        assert_eq!(notice.fate, Fate::Termination);
    }
}

//! Publishes which nodes are covered, and why the others are not. Writes only on a change.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use unmoor_core::model::cut;
use unmoor_core::model::marks::{EXCLUDE, FORMAT};
use unmoor_core::model::power::{Coverage, Stored};
use unmoor_core::safety::power::trust;

use super::fleet::{Fleet, Member, Notes};
use crate::cluster::config_map::coverage::publish;
use crate::telemetry::LogOnce;

const PERIOD: Duration = Duration::from_secs(1);
/// Limits the write rate, so that a large cluster's coverage is published less often.
const BYTES_A_SECOND: f64 = 10_000.0;
/// These two limits keep the coverage within a ConfigMap's size.
const MAX_TEXTS: usize = 200;
const MAX_TEXT_BYTES: usize = 500;

pub async fn keep(fleet: &Fleet) -> ! {
    let (mut published, mut problem_log) = (Coverage::default(), LogOnce::default());
    loop {
        let pause = PERIOD.mul_f64(1.0 + fleet.members.borrow().len() as f64 / 1000.0);
        sleep(pause).await;
        let coverage = survey(fleet);
        if coverage != published {
            let json = serde_json::json!(coverage).to_string();
            if !problem_log
                .note(publish(&fleet.replica.client, &fleet.replica.namespace, &json).await)
            {
                published = coverage;
            }
            sleep(Duration::from_secs_f64(json.len() as f64 / BYTES_A_SECOND)).await;
        }
    }
}

fn survey(fleet: &Fleet) -> Coverage {
    let mut coverage =
        Coverage { version: FORMAT, leader: fleet.replica.identity.clone(), ..Coverage::default() };
    let (members, states, now) =
        (fleet.members.borrow(), fleet.states.objects.borrow(), Instant::now());
    let (mut notes, storm) = (fleet.notes.borrow_mut(), fleet.storm.borrow());
    // While any Lease is renewed, each silent node has a task that reports its activity.
    let storm = storm.as_deref().filter(|_| !fleet.heartbeats.borrow().is_anyone_heard(now));
    if fleet.is_synced() {
        let uids: BTreeSet<_> = members.values().map(|member| &member.uid).collect();
        notes.retain(|uid, _| uids.contains(uid));
    }
    let (nothing_stored, nothing_noted) = (Ok(Stored::default()), Notes::default());
    let (mut failing, mut silent, mut held, mut switched_off) = (0, 0, 0, 0);
    for (name, member) in members.iter() {
        let stored = states.get(&member.uid).unwrap_or(&nothing_stored);
        let (noted, uid) = (notes.get(&member.uid).unwrap_or(&nothing_noted), member.uid.clone());
        match why_not(fleet, name, member, stored, noted) {
            None => coverage.covered.push(uid.clone()),
            Some(why) => {
                failing += usize::from(fleet.mapping(member).is_ok() && !member.is_excluded);
                let has_room = coverage.uncovered.len() < MAX_TEXTS
                    || coverage.uncovered.contains_key(cut(&why, MAX_TEXT_BYTES));
                let why = if has_room {
                    cut(&why, MAX_TEXT_BYTES)
                } else {
                    "the controller's log says why"
                };
                if fleet.mapping(member).is_err()
                    || member.is_excluded
                    || fleet.replica.config.rules.dry_run
                {
                    coverage.bars_to_drill.insert(why.to_owned());
                }
                coverage.uncovered.entry(why.to_owned()).or_default().push(uid.clone());
            }
        }
        let is_silent = fleet.heartbeats.borrow().silence(name, now).is_some();
        let in_storm = storm.filter(|_| is_silent).map(|why| (why, true));
        let activity = noted.activity.as_ref().map(|(text, is_held)| (&**text, *is_held));
        let activity = in_storm.or(activity);
        if let Some((text, _)) = activity.filter(|_| coverage.activity.len() < MAX_TEXTS) {
            coverage.activity.insert(uid, cut(text, MAX_TEXT_BYTES).to_owned());
        }
        let state = stored.as_ref().map(|it| &it.state);
        silent += usize::from(is_silent);
        held += usize::from(activity.is_some_and(|(_, is_held)| is_held));
        switched_off += usize::from(state.is_ok_and(|it| it.owes_power_on() || it.is_drilling()));
    }
    let covered = coverage.covered.len();
    for (state, count) in [
        ("covered", covered),
        ("uncovered", failing),
        ("unmapped", members.len() - covered - failing),
        ("silent", silent),
        ("held", held),
        ("switched-off", switched_off),
    ] {
        fleet.replica.metrics.set_nodes(state, count);
    }
    coverage
}

fn why_not(
    fleet: &Fleet,
    name: &str,
    member: &Member,
    stored: &Result<Stored, String>,
    notes: &Notes,
) -> Option<String> {
    let (mapping, stored) = match (fleet.mapping(member), stored) {
        _ if member.is_excluded => return Some(format!("the node is labelled {EXCLUDE}")),
        (Err(why), _) => return Some(why.into()),
        (_, Err(why)) => return Some(why.clone()),
        (Ok(mapping), Ok(stored)) => (mapping, stored),
    };
    let rules = &fleet.replica.config.rules;
    let why = if !fleet.is_synced() {
        "the controller cannot watch the cluster; its /readyz says why"
    } else if let Some(Err(why)) = &notes.call {
        why
    } else if rules.dry_run {
        "the controller is in dry run"
    } else if let Err(why) = trust(mapping, &stored.state, rules) {
        &why.to_string()
    } else if !fleet.heartbeats.borrow().has_lease(name) {
        "the kubelet has no Lease"
    } else if notes.call.is_none() && !rules.require_drill {
        "the fence agent has not been tried yet"
    } else if !mapping.is_exact() && rules.revoking_drivers.is_empty() {
        "the fence agent also calls a suspended machine off, so nothing moves from one that is found off; set revokingDrivers"
    } else {
        return None;
    };
    Some(why.to_owned())
}

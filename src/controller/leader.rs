//! The leader's work for power control: a task for each node to reconcile or to check.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use unmoor_core::model::backoff::Backoff;
use unmoor_core::model::power::Stored;

use super::coverage;
use super::fleet::{Fleet, Member, TICK};
use super::node_client::NodeClient;
use crate::{OwnedTask, spawn_owned};

const CHECKS_AT_ONCE: usize = 16;
const CHECK_EVERY: Duration = Duration::from_hours(6);
/// The backoff after a failed check. A BMC may lock an account after a few wrong passwords.
const CHECK_AGAIN: Backoff = Backoff::millis(15_000, 1_800_000);

impl Fleet {
    pub async fn lead(self: &Rc<Self>) -> ! {
        // The notes may be stale: another replica may have led since this one last did.
        self.notes.take();
        tokio::select! {
            never = self.attend_nodes() => never,
            never = self.check_mappings() => never,
            never = coverage::keep(self) => never,
        }
    }

    /// Runs a task for each silent or busy node. The tasks are aborted when leadership is lost.
    async fn attend_nodes(self: &Rc<Self>) -> ! {
        let mut tasks: BTreeMap<(String, String), OwnedTask> = BTreeMap::new();
        loop {
            sleep(TICK).await;
            if !self.is_synced() {
                continue;
            }
            let members = self.members.borrow();
            tasks.retain(|_, task| !task.is_finished());
            // If no Lease is renewed, thousands may be silent, and none would be acted on.
            let is_anyone_heard = self.heartbeats.borrow().is_anyone_heard(Instant::now());
            let needs_reconciling = |(name, it): &(&String, &Member)| {
                self.is_busy(it) || (is_anyone_heard && self.is_silent(name, it))
            };
            for (name, member) in members.iter().filter(needs_reconciling) {
                let attend = || spawn_owned(NodeClient::new(self, name, member).attend());
                tasks.entry((name.clone(), member.uid.clone())).or_insert_with(attend);
            }
        }
    }

    fn is_silent(&self, name: &str, member: &Member) -> bool {
        member.entry().is_ok() && self.heartbeats.borrow().silence(name, Instant::now()).is_some()
    }

    fn is_busy(&self, member: &Member) -> bool {
        let is_busy = |stored: &Stored| stored.state.is_busy() || stored.open_request().is_some();
        self.states.get(&member.uid).is_some_and(|it| it.as_ref().is_ok_and(is_busy))
    }

    /// Checks the healthy nodes' mappings. One check starts per tick, the most overdue first.
    async fn check_mappings(self: &Rc<Self>) -> ! {
        let mut checks: BTreeMap<String, OwnedTask> = BTreeMap::new();
        loop {
            sleep(TICK).await;
            checks.retain(|_, check| !check.is_finished());
            if checks.len() < CHECKS_AT_ONCE
                && let Some(node_client) = self.next_to_check(|uid| checks.contains_key(uid))
            {
                checks.insert(node_client.uid.clone(), spawn_owned(Self::check(node_client)));
            }
        }
    }

    async fn check(node_client: NodeClient) {
        let failed = node_client.check().await.is_err();
        let mut notes = node_client.notes();
        notes.failed_checks = if failed { notes.failed_checks.saturating_add(1) } else { 0 };
        let pause = if failed { CHECK_AGAIN.after(notes.failed_checks) } else { CHECK_EVERY };
        notes.next_check = Some(Instant::now() + pause);
    }

    fn next_to_check(self: &Rc<Self>, is_under_way: impl Fn(&str) -> bool) -> Option<NodeClient> {
        let (members, now) = (self.members.borrow(), Instant::now());
        let (notes, heartbeats) = (self.notes.borrow(), self.heartbeats.borrow());
        let due = members.iter().filter_map(|(name, member)| {
            let noted = notes.get(&member.uid);
            // Check at once if a call failed after the last good check, as the node was silent.
            let has_news =
                noted.is_some_and(|it| it.failed_checks == 0 && matches!(it.call, Some(Err(_))));
            let at = noted.and_then(|it| it.next_check).filter(|_| !has_news);
            let is_due = at.is_none_or(|at| at <= now)
                && self.mapping(member).is_ok()
                && !member.is_excluded
                && heartbeats.is_renewing(name, now)
                && !self.is_busy(member)
                && !is_under_way(&member.uid);
            is_due.then_some((at, name, member))
        });
        let (_, name, member) = due.min_by_key(|(at, ..)| *at).filter(|_| self.is_synced())?;
        Some(NodeClient::new(self, name, member))
    }
}

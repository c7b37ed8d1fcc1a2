//! Waits for what Longhorn still needs of this node after a volume's attachment has gone.
//!
//! Longhorn lets the attachment go before its engine has stopped. This node's manager then has to
//! finish the detach and pass the volume on, and the next attach starts this node's replica. If the
//! node goes down first, all of that waits until the Node is not Ready, and so does the next mount
//! if it is sent to this node's manager. So a shutdown stays until the volume is mounted elsewhere.
//! It changes none of Longhorn's objects, and so can cost no copy.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key};
use super::context::Context;
use super::facts::Facts;
use super::outlook::awaits_replicas;
use super::volume::{Detach, VolumeMachine};
use super::volumes::{Volumes, report_detached};
use crate::model::VolumeId;
use crate::model::longhorn::{Handover, Replicas, shared_volume};
use crate::safety::Round;

/// A reading lists every volume, so the pause grows with the time that one takes.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// How many stall timeouts Longhorn gets for a step. It starts processes and logs in to a target.
const PATIENCE: u32 = 4;

#[derive(Default)]
pub struct Handovers {
    followed: BTreeMap<VolumeId, Followed>,
    /// When any of them was last seen to get further. Longhorn works through them in turn.
    progressed: Option<Instant>,
    /// Longhorn goes on without a node that is not Ready.
    is_not_ready: bool,
}

struct Followed {
    /// As the release's other events call it.
    name: String,
    cause: Cause,
    /// Only a reading that was requested from this round on says anything about it.
    round: Round,
    began: Instant,
    /// The furthest that it has got, and since when.
    furthest: Option<(Handover, Instant)>,
    /// False also if the replicas cannot be read.
    has_other_copy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// This release had its attachment removed, or deleted its share manager.
    Released,
    /// It only has a replica here. An earlier run, or a drain, may have set it moving.
    Replica,
    /// Its share manager is still here, so nothing is under way.
    Shared,
}

impl Handovers {
    pub fn follow(
        &mut self,
        cx: &mut Context,
        facts: &Facts,
        volumes: &Volumes,
        replicas: Option<&Replicas>,
    ) {
        self.is_not_ready = facts.ledger.is_not_ready();
        let mut due = BTreeMap::new();
        if cx.policy.is_final {
            let volumes = replicas.into_iter().flat_map(Replicas::volumes);
            due.extend(volumes.map(|id| (id.clone(), Cause::Replica)));
        }
        for (id, _, volume) in facts.staged_volumes().filter(|(id, ..)| id.is_longhorns()) {
            let detach = volumes.get(id).and_then(VolumeMachine::detach);
            if volume.moves() && detach.is_some_and(Detach::is_done) {
                due.insert(id.clone(), Cause::Released);
            } else {
                due.remove(id);
            }
        }
        // A shared volume's engine goes with its share manager, whatever its clients do.
        for (uid, known) in facts.ledger.pods().iter().filter(|(_, it)| it.pod.serves_storage) {
            let Some(id) = shared_volume(&known.pod) else { continue };
            let has_left = known.is_gone() && facts.plan.pods.contains_key(uid);
            due.insert(id, if has_left { Cause::Released } else { Cause::Shared });
        }
        self.followed.retain(|id, it| due.get(id) == Some(&it.cause));
        for (id, cause) in due {
            // While the replicas are being read, it is too early to give up.
            let has_other_copy = replicas.map_or(awaits_replicas(cx), |it| !it.is_last(&id));
            let new = || {
                self.progressed = Some(cx.now);
                let planned = facts.plan.volumes.iter().find(|it| it.plan.id == id);
                let name = planned.map_or(&*id.handle, |it| it.plan.name()).to_owned();
                Followed {
                    name,
                    cause,
                    round: cx.round,
                    began: cx.now,
                    furthest: None,
                    has_other_copy,
                }
            };
            self.followed.entry(id.clone()).or_insert_with(new).has_other_copy = has_other_copy;
        }
        let last = cx.tasks.began(&Key::CheckHandovers).zip(cx.tasks.took(&Key::CheckHandovers));
        let has_rested =
            last.is_none_or(|(began, took)| cx.now >= began + (took * 3).max(SHORTEST_PAUSE));
        if has_rested && !self.are_settled(cx) {
            let is_moving = |it: &Followed| match it.furthest {
                Some((furthest, _)) => furthest != Handover::Done,
                None => it.cause == Cause::Released,
            };
            let moving = self.followed.iter().filter(|(_, it)| is_moving(it));
            cx.ask(Action::CheckHandovers(moving.map(|(id, _)| id.clone()).collect()));
        }
    }

    /// `all` lacks a volume that has been deleted, which leaves nothing to wait for.
    pub fn see(&mut self, cx: &mut Context, all: &BTreeMap<VolumeId, Handover>, asked_in: Round) {
        for (id, it) in self.followed.iter_mut().filter(|(_, it)| it.round <= asked_in) {
            let is_at_rest = |now| matches!(now, Handover::WantedHere | Handover::Unclaimed);
            let now = match all.get(id).copied() {
                Some(now)
                    if it.cause == Cause::Replica && it.furthest.is_none() && is_at_rest(now) =>
                {
                    Handover::Done
                }
                now => now.unwrap_or(Handover::Done),
            };
            if it.furthest.is_some_and(|(before, _)| before >= now) {
                continue;
            }
            (it.furthest, self.progressed) = (Some((now, cx.now)), Some(cx.now));
            if it.cause == Cause::Released && it.has_stopped() {
                report_detached(cx, &it.name);
            }
        }
    }

    pub fn are_settled(&self, cx: &Context) -> bool {
        let steps = if self.is_not_ready { 1 } else { PATIENCE };
        let is_stalled = self.progressed.is_none_or(|at| cx.now >= at + cx.stall_timeout() * steps);
        let is_settled = |it: &Followed| it.is_settled(cx, self.is_missed(cx));
        is_stalled || cx.is_api_lost() || self.followed.values().all(is_settled)
    }

    /// Whether the next attach would wait for this node if the release ended now.
    const fn is_missed(&self, cx: &Context) -> bool {
        cx.policy.is_final && !self.is_not_ready
    }

    /// Why a volume whose attachment has gone cannot be called detached.
    pub fn shortfall(&self, cx: &Context, id: &VolumeId) -> Option<String> {
        let unknown = || {
            let failure = cx.tasks.failure(&Key::CheckHandovers);
            let why = failure.map_or("there was no time to ask", |failure| &failure.0);
            format!("it is not known whether Longhorn's engine has stopped: {why}")
        };
        // The deadline or a cancellation may come in the very round in which the attachment goes.
        let Some(followed) = self.followed.get(id) else { return id.is_longhorns().then(unknown) };
        let why = match (followed.cause, followed.furthest) {
            (Cause::Shared, _) if cx.policy.is_final => {
                "its share manager stays here, and its clients will wait for it"
            }
            (Cause::Shared, _) => return None,
            (Cause::Released, None) => return Some(unknown()),
            (_, Some((Handover::WantedHere, _))) => {
                "Longhorn keeps it attached here, perhaps for a backup or by hand"
            }
            (_, Some((Handover::Stopping, _))) => {
                "Longhorn has not finished its detach, so its engine may still run"
            }
            _ => return None,
        };
        Some(why.to_owned())
    }

    /// Each volume that is not detached, with the reason.
    pub fn shortfalls(&self, cx: &Context) -> Vec<(VolumeId, String)> {
        let ids = self.followed.keys();
        ids.filter_map(|id| Some((id.clone(), self.shortfall(cx, id)?))).collect()
    }

    /// A line for each attach elsewhere that the node leaves unfinished.
    pub fn notes(&self, cx: &Context) -> Vec<String> {
        let is_left = |it: &Followed| {
            it.cause != Cause::Shared
                && self.is_missed(cx)
                && matches!(it.furthest, Some((Handover::Attaching, _)))
        };
        let late = "its attach elsewhere is unfinished, and may wait until this Node is not Ready";
        let left = self.followed.values().filter(|it| is_left(it));
        left.map(|it| format!("{}: {late}", it.name)).collect()
    }
}

impl Followed {
    fn has_stopped(&self) -> bool {
        self.furthest.is_some_and(|(furthest, _)| furthest > Handover::Stopping)
    }

    fn is_settled(&self, cx: &Context, is_missed: bool) -> bool {
        let is_out_of_time = cx.detach_wait.is_some_and(|limit| cx.now >= self.began + limit);
        match self.furthest {
            _ if self.cause == Cause::Shared || (cx.policy.is_final && is_out_of_time) => true,
            None => self.cause == Cause::Replica && cx.tasks.failures(&Key::CheckHandovers) > 0,
            _ if !self.has_stopped() => false,
            // To start a pod on the only replica, and then take that away, would crash it.
            _ if !is_missed || !self.has_other_copy => true,
            Some((Handover::Unclaimed, since)) => cx.now >= since + cx.stall_timeout(),
            Some((furthest, _)) => furthest == Handover::Done,
        }
    }
}

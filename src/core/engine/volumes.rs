//! Coordinates the volumes of a release. Scans and writes are batched over all volumes that are
//! due, and a stuck volume holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::action::{Action, Key};
use super::context::Context;
use super::facts::Facts;
use super::holders::Holders;
use super::ports::PerVolume;
use super::volume::{Detach, Refusal, VolumeMachine, VolumePhase};
use crate::model::record::Step;
use crate::model::{Event, PodUid, VolumeId};
use crate::plan::{StagedVolume, VolumePlan};
use crate::safety::{Blocked, Evidence, KnownPod, Ledger, Released, ScanVerdict};

/// A live kubelet puts a name back in `volumesInUse` while it still counts the volume.
const REMOVE_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// Check for a missing attacher only once a detach has taken this long.
const ASK_AFTER_ATTACHER: Duration = Duration::from_secs(2);
/// On top of the stall timeout: the attach/detach controller answers within a second.
const CONTROLLER_WAIT: Duration = Duration::from_secs(2);
/// One refusal may be chance. A platform that is stopping the machine refuses until it is off.
const MOST_REFUSALS: u32 = 2;
const LONGEST_WAIT_FOR_COMPANY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Volumes {
    machines: BTreeMap<VolumeId, VolumeMachine>,
    gathering: Option<Gathering>,
    /// By driver, why no attacher will detach its volumes.
    pub missing_attachers: BTreeMap<String, Option<String>>,
}

/// The batch of volumes that are due for a scan.
struct Gathering {
    count: usize,
    first_came: Instant,
    last_came: Instant,
}

impl Volumes {
    pub fn get(&self, id: &VolumeId) -> Option<&VolumeMachine> {
        self.machines.get(id)
    }

    pub fn machine(&mut self, id: &VolumeId) -> &mut VolumeMachine {
        self.machines.entry(id.clone()).or_default()
    }

    /// Unmounts and scans the volumes whose turn it is.
    pub fn free(
        &mut self,
        cx: &mut Context,
        facts: &Facts,
        holders: &Holders,
        is_taken_over: impl Fn(&PodUid) -> bool,
    ) {
        let (mut to_scan, stage) = (Vec::new(), cx.stage);
        for (id, known, volume) in facts.staged_volumes().filter(|it| it.2.stage <= stage) {
            let machine = self.machine(id);
            let may_unmount = !cx.may_get_new_pod(&facts.ledger, known);
            let Some(idle) = facts.ledger.idle(id) else {
                if volume.moves() && !holders.delay_teardown(cx, &facts.ledger, volume) {
                    to_scan.extend(machine.go_ahead(cx, facts.ledger.ahead(id), may_unmount));
                }
                continue;
            };
            let was_taken_over = known.users.iter().any(&is_taken_over);
            machine.stop_waiting(cx, &facts.ledger, known, was_taken_over, &idle);
            let is_due = |at| cx.now >= at && !holders.delay_teardown(cx, &facts.ledger, volume);
            match machine.state {
                VolumePhase::ScanDue => to_scan.push(idle.unused().clone()),
                VolumePhase::TeardownDue(how, at) if may_unmount && is_due(at) => {
                    machine.tear_down(cx, idle, how);
                }
                // The kubelet has unmounted the volume after all, so only a scan is left to do.
                VolumePhase::TeardownDue(_, at)
                    if facts.ledger.is_unstaged(known) && is_due(at) =>
                {
                    to_scan.push(idle.unused().clone());
                }
                _ => {}
            }
        }
        if to_scan.is_empty() {
            self.gathering = None;
        } else if !self.should_batch_scan(cx, to_scan.len())
            && cx.ask(Action::Scan(to_scan.clone()))
        {
            for unused in to_scan {
                let machine = self.machine(&unused.volume().volume.id);
                machine.state = VolumePhase::Scanning(unused, cx.now);
            }
        }
    }

    /// Whether to delay the scan to batch it, as teardowns that began together end one by one. The
    /// wait for the next is at most one scan's time, which that volume would otherwise lose.
    fn should_batch_scan(&mut self, cx: &Context, count: usize) -> bool {
        let alone = Gathering { count, first_came: cx.now, last_came: cx.now };
        let due = self.gathering.get_or_insert(alone);
        if std::mem::replace(&mut due.count, count) < count {
            due.last_came = cx.now;
        }
        let scan_takes = cx.tasks.took(&Key::Scan).or(cx.tasks.took(&Key::FindHolders));
        cx.now < due.last_came + scan_takes.unwrap_or_default()
            && cx.now < due.first_came + LONGEST_WAIT_FOR_COMPANY
            && self.machines.values().any(|it| matches!(it.state, VolumePhase::TearingDown(_)))
    }

    /// Scans never overlap, so this result is for every volume in the phase `Scanning`.
    pub fn see_scan(
        &mut self,
        cx: &mut Context,
        ledger: &mut Ledger,
        holders: &mut Holders,
        scan: &PerVolume<Evidence>,
    ) {
        for (id, machine) in &mut self.machines {
            let VolumePhase::Scanning(unused, since) = &machine.state else { continue };
            let evidence = scan.as_ref().map_err(|failure| &*failure.0);
            let evidence = evidence.and_then(|all| all.get(id).ok_or("no reading"));
            let evidence =
                evidence.map_err(|why| Blocked::Busy(format!("it could not be inspected: {why}")));
            let verdict = ledger.see_scan(unused, evidence.clone());
            let Some(known) = ledger.volume(id) else { continue };
            match (verdict, evidence) {
                (ScanVerdict::Free { is_for_good }, Ok(evidence)) => {
                    cx.log.step(Step::Unmount, *since);
                    if is_for_good {
                        cx.log.step(Step::Prove, cx.now);
                    }
                    holders.see_free(id);
                    machine.see_free(cx, known, evidence);
                }
                (ScanVerdict::Blocked(blocked), _) => {
                    let is_held = matches!(blocked, Blocked::Held(_));
                    machine.see_blocked(cx, ledger, known, blocked);
                    let is_passing = machine.refusal.as_ref().is_some_and(Refusal::awaits_udev);
                    holders.see_blocked_scan(cx, known, is_held && !is_passing);
                }
                _ => machine.state = VolumePhase::Waiting,
            }
        }
    }

    /// Removes each released volume from `volumesInUse`, and follows its detach.
    pub fn request_detaches(&mut self, cx: &mut Context, Facts { ledger, plan }: &Facts) {
        let (mut to_remove, mut is_repeat, mut slow_drivers) = (Vec::new(), false, BTreeSet::new());
        for volume in plan.volumes.iter().filter(|volume| volume.moves()) {
            let id = &volume.plan.id;
            let Some(released) = ledger.released(id) else { continue };
            let VolumePhase::Free(detach) = &mut self.machine(id).state else { continue };
            let is_listed = ledger.is_in_volumes_in_use(id);
            let is_due = |at: Instant| !detach.has_begun() && cx.now >= at + REMOVE_AGAIN_AFTER;
            let may_return = ledger.volume(id).is_some_and(|it| cx.may_get_new_pod(ledger, it));
            if is_listed && !may_return && detach.removed.is_none_or(is_due) {
                to_remove.push(released);
                is_repeat |= detach.removed.is_some();
            }
            let is_slow = detach.requested.is_some_and(|at| cx.now >= at + ASK_AFTER_ATTACHER);
            if is_slow && !detach.is_done() {
                slow_drivers.insert(id.driver.clone());
            }
            let has_let_go = |uid: &PodUid| {
                !plan.pods.get(uid).is_some_and(|pod| pod.leaves)
                    || ledger.pod(uid).is_some_and(KnownPod::is_gone)
            };
            if (!is_listed || detach.removed.is_some()) && volume.plan.users.iter().all(has_let_go)
            {
                report_request(cx, detach, &volume.plan);
            }
        }
        if !to_remove.is_empty() {
            cx.ask_to_write(Action::RemoveFromVolumesInUse(to_remove), is_repeat);
        }
        for driver in slow_drivers {
            cx.ask(Action::CheckAttacher(driver));
        }
    }

    pub fn see_removal(&mut self, volumes: &[Released], now: Instant) {
        for released in volumes {
            if let VolumePhase::Free(detach) = &mut self.machine(released.volume()).state {
                detach.removed = Some(now);
            }
        }
    }

    /// Why waiting any longer for the detach would be in vain.
    pub fn why_not_to_wait(&self, cx: &Context, id: &VolumeId, detach: &Detach) -> Option<String> {
        if cx.is_api_lost() {
            return Some(cx.api_trouble());
        }
        let requested = detach.requested?;
        let stalled = requested + cx.stall_timeout();
        let limit = cx.detach_wait.filter(|limit| cx.now >= requested + *limit);
        if cx.policy.is_final && detach.refusals >= MOST_REFUSALS {
            Some("the backend refuses it, as some do until the machine is off".to_owned())
        } else if let Some(limit) = limit.filter(|_| cx.policy.is_final) {
            let seconds = limit.as_secs();
            Some(format!(
                "not detached after {seconds} s (detachWait); it goes on without the node"
            ))
        } else if detach.has_begun() {
            self.missing_attachers.get(&id.driver)?.clone().filter(|_| cx.now >= stalled)
        } else {
            (cx.now >= stalled + CONTROLLER_WAIT)
                .then(|| "the controller manager has not begun the detach".to_owned())
        }
    }

    pub fn is_finished(&self, cx: &Context, volume: &StagedVolume) -> bool {
        let id = &volume.plan.id;
        self.get(id).and_then(VolumeMachine::detach).is_some_and(|detach| {
            !volume.moves() || detach.is_done() || self.why_not_to_wait(cx, id, detach).is_some()
        })
    }
}

fn report_request(cx: &mut Context, detach: &mut Detach, volume: &VolumePlan) {
    let name = volume.name();
    detach.requested.get_or_insert(cx.now);
    if cx.log.report_once(Event::DetachRequested, format!("{name} may be detached")) {
        cx.log.step(Step::RequestDetach, cx.now);
    }
    // Longhorn's volumes are detached only once their engines have stopped.
    if detach.is_done() && !volume.id.is_longhorns() {
        report_detached(cx, name);
    }
}

pub fn report_detached(cx: &mut Context, name: &str) {
    if cx.log.report_once(Event::VolumeDetached, format!("{name} is detached")) {
        cx.log.step(Step::Detach, cx.now);
    }
}

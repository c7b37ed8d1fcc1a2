//! Coordinates the pods of a release: which are due, and which must wait for another.

use std::collections::{BTreeMap, BTreeSet};

use super::action::{Action, Key};
use super::context::{Context, KubeletHealth};
use super::facts::Facts;
use super::holders::Holders;
use super::outlook::Outlook;
use super::pod::PodMachine;
use super::volume::VolumeMachine;
use super::volumes::Volumes;
use crate::model::record::Step;
use crate::model::{PodUid, Snapshot};
use crate::plan::{KubeletRole, Observed, Stage, StagedPod};
use crate::safety::{KnownPod, Ledger, Listing};

/// A controller that gets this many replacements past the taint would keep doing so for ever.
const LATE_PODS_PER_CONTROLLER: usize = 2;

#[derive(Default)]
pub struct Pods {
    machines: BTreeMap<PodUid, PodMachine>,
    /// Pods that a controller created after its first one was deleted, by the controller's UID.
    replacements: BTreeMap<String, Vec<PodUid>>,
}

impl Pods {
    pub fn get(&self, uid: &PodUid) -> Option<&PodMachine> {
        self.machines.get(uid)
    }

    pub fn machine(&mut self, uid: &PodUid) -> &mut PodMachine {
        self.machines.entry(uid.clone()).or_default()
    }

    /// For a snapshot that the ledger has not seen yet.
    pub fn see_arrivals(&mut self, ledger: &Ledger, snapshot: &Snapshot) {
        let is_listed = |uid| ledger.pod(uid).is_some_and(|it| it.listing == Listing::Listed);
        for pod in snapshot.pods.iter().filter(|pod| !is_listed(&pod.uid)) {
            let is_replaced =
                |it: &KnownPod| it.deleted.is_some() && it.pod.controller == pod.controller;
            if let Some(controller) = &pod.controller
                && ledger.pods().values().any(is_replaced)
            {
                self.replacements.entry(controller.uid.clone()).or_default().push(pod.uid.clone());
            }
        }
    }

    /// Updates each pod's state machine from the ledger, and returns what the planner needs.
    pub fn observe(&mut self, cx: &Context, ledger: &mut Ledger, holders: &Holders) -> Observed {
        let held_by = holders.all_lasting();
        let holding: BTreeSet<&PodUid> = held_by.values().flatten().collect();
        holding.iter().for_each(|uid| ledger.follow_pod(uid));
        for (uid, known) in ledger.pods() {
            let machine = self.machine(uid);
            machine.see(known, cx.now);
            if holding.contains(uid) {
                machine.holds_volume = !known.pod.serves_storage;
            }
        }
        let those = |test: fn(&PodMachine) -> bool| {
            self.machines.iter().filter(|(_, it)| test(it)).map(|(uid, _)| uid.clone()).collect()
        };
        Observed {
            undeletable: those(PodMachine::is_undeletable),
            holders: those(|machine| machine.holds_volume),
            held_by,
            is_kubelet_out: cx.is_kubelet_out(),
            ..Observed::default()
        }
    }

    /// The pods that are not to be deleted whatever the rules say, each with the reason.
    pub fn holds(&self, cx: &Context, ledger: &Ledger) -> Vec<(PodUid, String)> {
        let late =
            self.replacements.values().flat_map(|it| it.iter().skip(LATE_PODS_PER_CONTROLLER));
        let late = late.map(|uid| (uid, "its controller keeps putting it back"));
        let others = ledger.pods().iter().filter_map(|(uid, known)| match known.listing {
            Listing::Unlisted(_) => Some((uid, "the API server does not list it")),
            _ => (!cx.policy.deletes_pods).then_some((uid, "not evicted yet")),
        });
        others.chain(late).map(|(uid, reason)| (uid.clone(), reason.to_owned())).collect()
    }

    pub fn delete(
        &self,
        cx: &mut Context,
        facts: &Facts,
        holders: &mut Holders,
        outlook: &Outlook,
    ) {
        let leaving = || facts.staged_pods().filter(|(_, pod)| pod.leaves);
        let due = Vec::from_iter(leaving().filter(|(known, pod)| {
            known.listing == Listing::Listed
                && !known.pod.finished
                && pod.is_due_to_leave(cx.stage)
                && outlook.is_clear(cx, &facts.ledger, known)
        }));
        let has_begun = |known: &KnownPod, pod: &StagedPod| {
            known.deleted.is_some() || (pod.stops_first && self.is_stopping(&facts.ledger, known))
        };
        let next = due.iter().filter(|(known, pod)| !has_begun(known, pod));
        holders.search(cx, facts, &Vec::from_iter(next.flat_map(|(_, pod)| &pod.moving)));
        for (known, pod) in due {
            if let Some(machine) = self.get(&known.pod.uid) {
                machine.delete(cx, facts, known, pod.stage);
            }
        }

        let is_deleted = |known: &KnownPod| known.deleted.is_some() || known.pod.finished;
        cx.log.milestone(Step::Delete, facts.count_if_all(cx, is_deleted), cx.now);
    }

    /// Stops the pods that the kubelet does not. Returns whether the kubelet must be stopped first.
    #[must_use]
    pub fn stop(
        &mut self,
        cx: &mut Context,
        facts: &Facts,
        holders: &Holders,
        volumes: &Volumes,
        outlook: &Outlook,
    ) -> bool {
        let Facts { ledger, plan } = facts;
        // If no refresh has succeeded, any volume may have a pod that the cache lacks.
        let is_blind =
            cx.policy.stops_kept_pods && ledger.cluster_read().is_none() && cx.is_api_lost();
        let mut is_in_the_way = is_blind && !plan.volumes.is_empty();
        for (known, pod) in facts.staged_pods() {
            if ledger.stoppable(&known.pod.uid).is_none() {
                self.machine(&known.pod.uid).hand_back();
            }
            // A release that stops kept pods also stops a pod that it cannot delete.
            let is_undeleted = cx.policy.stops_kept_pods && pod.leaves && !known.is_ending();
            let is_held_up =
                is_undeleted && !self.can_await_holders(cx, facts, holders, known, pod);
            let to_leave = Stage { stays: false, ..pod.stage };
            let is_too_late = cx.is_api_lost() || cx.schedule.is_over(to_leave, cx.now);
            let may_begin = cx.policy.is_final
                || self.is_stopping(&facts.ledger, known)
                || (outlook.is_clear(cx, ledger, known)
                    && is_worth_stopping(cx, facts, known, pod));
            let must_wait = pod.stops_first && !may_begin;
            let machine = self.machine(&known.pod.uid);
            machine.reconsider(is_held_up, is_undeleted && is_too_late);

            let is_busy_ahead = |id| volumes.get(id).is_some_and(VolumeMachine::is_busy_ahead);
            let may_go_ahead = |id| ledger.volume(id).is_some_and(|it| ledger.may_go_ahead(it));
            let gets_on = if cx.policy.is_final {
                pod.moving.iter().any(is_busy_ahead)
            } else {
                // A volume of a later stage is not unmounted until this pod has stopped.
                let later = || plan.volumes.iter().filter(|volume| volume.stage > cx.stage);
                pod.moving.iter().all(|id| may_go_ahead(id) && later().all(|it| it.plan.id != *id))
            };
            let needs_no_kubelet = ledger.overtaken(known).is_ok()
                && gets_on
                && !cx.schedule.is_due(pod.stage, cx.now);
            if pod.stage > cx.stage
                || must_wait
                || needs_no_kubelet
                || ledger.is_stopped(&known.pod.uid)
                || !machine.needs_takeover(cx, known, pod.stage)
            {
                continue;
            }
            match ledger.stoppable(&known.pod.uid) {
                Some(stoppable) => machine.take_over(cx, known, stoppable, pod.stage),
                // A deleted pod is settled by the next snapshot that has no kubelet.
                None => is_in_the_way |= pod.stage.stays || cx.kubelet != KubeletHealth::Absent,
            }
        }
        is_in_the_way
    }

    fn is_stopping(&self, ledger: &Ledger, KnownPod { pod, .. }: &KnownPod) -> bool {
        ledger.is_stopped(&pod.uid) || self.is_taken_over(&pod.uid)
    }

    pub fn is_taken_over(&self, uid: &PodUid) -> bool {
        self.get(uid).is_some_and(PodMachine::is_taken_over)
    }

    /// Whether every pod that holds this pod's volumes will stop in time to delete this pod after.
    fn can_await_holders(
        &self,
        cx: &Context,
        facts: &Facts,
        holders: &Holders,
        own: &KnownPod,
        pod: &StagedPod,
    ) -> bool {
        let is_held = |pod: &StagedPod| pod.moving.iter().any(|id| holders.lasting(id).count() > 0);
        let is_in_time = |uid: &PodUid| {
            let Some((known, holder)) = facts.ledger.pod(uid).zip(facts.plan.pods.get(uid)) else {
                return false;
            };
            let ends = self.get(uid).and_then(PodMachine::due).unwrap_or(cx.now + known.pod.grace);
            let left = cx.schedule.grace(pod.stage, own.pod.grace, ends);
            holder.leaves
                && holder.stage <= pod.stage
                && (known.is_ending() || !is_held(holder))
                && left >= own.pod.grace.min(known.pod.grace)
        };
        pod.moving.iter().flat_map(|id| holders.lasting(id)).all(is_in_time)
    }
}

/// On a node that stays up, a running pod is stopped only if its deletion can be expected to
/// follow. So not while a kubelet that was down answers again: the fault is about to clear.
fn is_worth_stopping(cx: &Context, facts: &Facts, known: &KnownPod, pod: &StagedPod) -> bool {
    let is_back = cx.policy.kubelet == KubeletRole::Down
        && cx.kubelet == KubeletHealth::Answering
        && cx.now < cx.kubelet_failed + cx.stall_timeout();
    cx.tasks.has_succeeded(&Key::CheckDeletion(known.pod.uid.clone()))
        && cx.tainted.is_some()
        && !cx.is_api_lost()
        && !is_back
        && pod.moving.iter().all(|id| facts.ledger.has_no_holder(id, cx.now))
}

/// Force-deletes the released pods: a pod's object keeps its volumes attached while it exists.
pub fn force_delete(cx: &mut Context, Facts { ledger, plan }: &Facts) {
    for (uid, _) in plan.pods.iter().filter(|(_, pod)| pod.leaves) {
        if let Some(released) = ledger.pod_released(uid, &plan.plan) {
            let is_repeat = cx.tasks.has_succeeded(&Key::ForceDelete(uid.clone()));
            cx.ask_to_write(Action::ForceDelete(Box::new(released)), is_repeat);
        }
    }
}

pub fn are_finished(cx: &Context, facts: &Facts) -> bool {
    facts.staged_pods().all(|(known, pod)| {
        facts.ledger.is_stopped(&known.pod.uid)
            && (known.is_gone() || !pod.leaves || cx.is_api_lost())
    })
}

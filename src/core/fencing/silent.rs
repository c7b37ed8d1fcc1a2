//! A silent node with no work under way: read its power, then defer to its agent or start a move.

use std::time::Duration;

use tokio::time::Instant;

use super::heartbeats::Silence;
use super::power_off::{self, Candidate};
use super::{FenceReconciler, LONG_REST, MIN_REST, Next, Step, World};
use crate::engine::Failure;
use crate::model::power::{Mapping, NodeView, Power, Stored};
use crate::model::record::Cause;
use crate::model::{Event, Snapshot, VolumeId};
use crate::plan::Plan;
use crate::safety::power::{PowerReading, PowerReadings, PoweredOff, Sighting};
use crate::trigger::brakes::Answer;
use crate::trigger::brakes::rules::Held;

/// Every healthy kubelet renews its Lease within this time.
const CALM_WAIT: Duration = Duration::from_secs(10);
const ASK_AGAIN: Duration = Duration::from_secs(15);
const ANSWER_WAIT: Duration = Duration::from_secs(10);
const MAY_RESUME: &str = "this fence agent also calls a suspended machine off, and the volume's \
    driver is not in revokingDrivers; if the machine is off for good, run `unmoor release` on it \
    with --powered-off";

pub(super) struct Question {
    text: String,
    /// When the API server had accepted the question.
    put: Instant,
    lease: String,
}

impl<W: World> FenceReconciler<'_, W> {
    pub(super) async fn examine(&mut self, mut stored: Stored, silence: Silence) -> Step {
        // In a storm thousands of nodes may be on and silent, so avoid relisting their pods.
        if matches!(self.last_reading, Some((Power::On, _))) && self.check_calm().is_err() {
            let node = self.world.node().await?;
            self.target.trusted_mapping(&node, &stored.state)?;
            if self.read_power_noting_retraction(&mut stored, &node).await?.power == Power::On {
                self.question = None;
                self.check_calm()?;
            }
        }
        let sighting = self.target.sight().await?;
        let plan = self.target.plan(&sighting.snapshot, &Held::new());
        if plan.released_volumes().next().is_none() {
            self.note_if_off(&mut stored, &sighting.node).await;
            return Ok(Next::After(
                LONG_REST,
                "the node is silent, and has no volume to move".into(),
            ));
        }
        let mapping = self.target.trusted_mapping(&sighting.node, &stored.state)?;
        if self.may_move().is_err() {
            self.question = None;
            self.note_if_off(&mut stored, &sighting.node).await;
            self.target.until(CALM_WAIT, || self.may_move().is_ok()).await;
            return self.may_move().map(|()| Next::Now);
        }
        if self.rehearsed.as_ref() == Some(&silence.lease) {
            return Ok(Next::After(LONG_REST, "a dry run has recorded what would be done".into()));
        }
        let power = self.read_power_noting_retraction(&mut stored, &sighting.node).await?;
        if power.power == Power::Off {
            return self.found_off(stored, mapping, &sighting, power, &silence.lease).await;
        }
        self.target.trusted_mapping(&sighting.node, &stored.state)?;
        if self.may_power_off().is_err() {
            self.question = None;
            self.check_calm()?;
            self.target.until(CALM_WAIT, || self.may_power_off().is_ok()).await;
            return self.may_power_off().map(|()| Next::Now);
        }
        if let Some(wait) = self.wait_before_power_off(&stored, &sighting, &silence).await? {
            return Ok(wait);
        }
        let kept = self.permit(&sighting.snapshot).await?;
        // The holds only decide whether to cut the power. Once it is cut, no pod is left to keep.
        let holds = Held::new();
        if self.target.plan(&sighting.snapshot, &kept).released_volumes().next().is_none() {
            self.world.give_back_slot().await;
            return Err(Failure(
                "the machine is on and silent, and stays on: each of its volumes is held".into(),
            ));
        } else if self.target.rules.dry_run {
            return self.rehearse(&sighting, &holds, &silence.lease, Cause::Unresponsive).await;
        }
        let moving = self.new_move(&sighting, holds, &silence.lease);
        self.power_off(stored, mapping, moving).await
    }

    /// Notes whether the machine is off, so that a long-dead one does not count towards a storm.
    async fn note_if_off(&mut self, stored: &mut Stored, node: &NodeView) {
        let is_known = self.target.heartbeats.borrow().has_read_off(self.target.name);
        if self.target.rules.power_off
            && !is_known
            && self.target.trusted_mapping(node, &stored.state).is_ok()
        {
            // A failure shows in the coverage, and the node goes on counting as silent.
            let _ = self.read_power_noting_retraction(stored, node).await;
        }
    }

    fn check_calm(&self) -> Result<(), Failure> {
        self.target
            .heartbeats
            .borrow()
            .check_calm(self.target.rules.storm_limit, Instant::now())
            .map_err(Failure)
    }

    fn may_move(&self) -> Result<(), Failure> {
        self.target.heartbeats.borrow().may_move(self.target.name, Instant::now()).map_err(Failure)
    }

    pub(super) fn may_power_off(&self) -> Result<(), Failure> {
        let (heartbeats, limit) = (self.target.heartbeats.borrow(), self.target.rules.storm_limit);
        heartbeats.may_power_off(self.target.name, limit, Instant::now()).map_err(Failure)
    }

    async fn permit(&self, snapshot: &Snapshot) -> Result<Held, Failure> {
        match self.world.permit(snapshot).await {
            Answer::Permit { holds } => Ok(holds),
            Answer::Wait(why) => Err(Failure(why)),
        }
    }

    async fn found_off(
        &mut self,
        mut stored: Stored,
        mapping: &Mapping,
        sighting: &Sighting,
        power: PowerReading,
        silent_lease: &str,
    ) -> Step {
        let (rules, state, lease) =
            (self.target.rules, &stored.state, &self.target.read_lease().await?);
        let readings =
            PowerReadings { rules, mapping, state, silent_lease, sighting, power, lease };
        let proof = PoweredOff::prove(&readings, Instant::now());
        let proof = proof.map_err(|why| Failure(format!("the machine reads off, but {why}")))?;
        let snapshot = &sighting.snapshot;
        let exposed =
            snapshot.pods.iter().filter(|it| !it.volumes.iter().all(|id| proof.covers(id)));
        let holds: Held = exposed.map(|pod| (pod.uid.clone(), MAY_RESUME.to_owned())).collect();
        if !can_move(&proof, &self.target.plan(snapshot, &holds)) {
            return Err(Failure(format!("the machine reads off, but {MAY_RESUME}")));
        }
        if rules.dry_run {
            return self.rehearse(sighting, &holds, silent_lease, Cause::PowerLoss).await;
        }
        let mut moving = self.new_move(sighting, holds, silent_lease);
        moving.volumes.retain(|(id, _)| proof.covers(id));
        stored.state.begin(moving);
        self.target.save(&mut stored).await?;
        let message = format!("{} says that it is off; its volumes move", mapping.agent);
        self.world.report(Event::MachineFoundOff, message);
        Ok(Next::Now)
    }

    /// What to wait for before a running machine is powered off. None once only the brakes remain.
    pub(super) async fn wait_before_power_off(
        &mut self,
        stored: &Stored,
        Sighting { node, snapshot, .. }: &Sighting,
        silence: &Silence,
    ) -> Result<Option<Next>, Failure> {
        let wait = |pause, what: &str| Ok(Some(Next::After(pause, what.to_owned())));
        let Some(unanswered_for) = self.question(node, &silence.lease).await? else {
            return wait(ASK_AGAIN, "the node's agent or guard is alive, so it is not fenced");
        };
        if unanswered_for < ANSWER_WAIT {
            return wait(MIN_REST, "the machine is on; the agent and the guard have been asked");
        }
        let refusal =
            |why: &str| Failure(format!("the machine is on and silent, and stays on: {why}"));
        if !self.target.rules.power_off {
            return Err(refusal("powerOff is not set"));
        }
        let (pods, state, is_own_node) = (&snapshot.pods, &stored.state, self.target.is_own_node);
        let lease_silent_for = silence.length;
        let candidate =
            Candidate { node, pods, state, is_own_node, lease_silent_for, unanswered_for };
        if !power_off::is_due(&candidate).map_err(|why| refusal(&why))? {
            return wait(
                MIN_REST,
                "the machine is on and silent; the agent and the guard get 60 s to answer",
            );
        }
        self.world.needed_storage(pods).await?.map_or(Ok(None), |why| Err(refusal(&why)))
    }

    /// Asks the node's agent if need be. Returns how long it has not answered, or None if it has.
    async fn question(
        &mut self,
        node: &NodeView,
        lease: &str,
    ) -> Result<Option<Duration>, Failure> {
        let stands = |it: &Question| it.lease == lease && node.question.as_ref() == Some(&it.text);
        match self.question.take().filter(stands) {
            Some(question) if node.answer.as_ref() == Some(&question.text) => Ok(None),
            Some(question) => Ok(Some(self.question.insert(question).put.elapsed())),
            None => {
                let text = self.world.ask().await?;
                self.question = Some(Question { text, put: Instant::now(), lease: lease.into() });
                Ok(Some(Duration::ZERO))
            }
        }
    }

    pub(super) fn is_unanswered(&self, node: &NodeView) -> bool {
        let own = self.question.as_ref().map(|it| &it.text);
        own.is_some() && node.question.as_ref() == own && node.answer.as_ref() != own
    }
}

/// Whether a move would do anything. No volume is released until the node is tainted.
fn can_move(proof: &PoweredOff, plan: &Plan) -> bool {
    let is_covered = |id: &VolumeId| proof.covers(id);
    plan.released_volumes().any(|volume| is_covered(&volume.id))
        && !(proof.node().is_closed
            && proof.pods_released(plan).is_empty()
            && proof.released(plan).is_empty())
}

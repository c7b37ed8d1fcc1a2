//! Powers a silent machine off, and on again.

use tokio::time::Instant;

use super::{FenceReconciler, Next, Step, World, soon};
use crate::engine::Failure;
use crate::model::Event;
use crate::model::power::{Mapping, Move, Power, PowerOff, PowerOffStage, Stored};
use crate::model::record::milliseconds;
use crate::safety::power::READING_IS_FRESH;

impl<W: World> FenceReconciler<'_, W> {
    /// Rechecks that the node is silent, since the brakes may have taken long, and powers it off.
    /// The intent is stored first, so that of two leaders one fails on the write conflict.
    pub(super) async fn power_off(
        &mut self,
        mut stored: Stored,
        mapping: &Mapping,
        mut moving: Move,
    ) -> Step {
        let heard = Instant::now();
        let (node, lease) = (self.world.node().await?, self.world.lease().await?);
        let is_silent = self.is_unanswered(&node)
            && lease.as_ref() == Some(&moving.lease)
            && self.may_power_off().is_ok()
            && self.world.shares_machine() == Ok(false);
        let Some(boot_id) =
            node.boot_id.filter(|it| is_silent && Some(it) == moving.boot_id.as_ref())
        else {
            self.world.give_back_slot().await;
            return soon("the power-off is called off: the node may be alive");
        };
        let earlier = stored.state.power_off.take().filter(|it| it.boot_id == boot_id);
        let attempts = earlier.map_or(1, |it| it.attempts.saturating_add(1));
        let (attempted_at, stage) = (self.world.wall_clock(), PowerOffStage::Intended);
        let intent = PowerOff { boot_id, mapping: mapping.hash(), stage, attempts, attempted_at };
        moving.extend_past(self.settles_at(attempted_at));
        stored.state.power_off = Some(intent);
        stored.state.begin(moving);
        self.question = None;
        self.target.save(&mut stored).await?;
        if heard.elapsed() > READING_IS_FRESH {
            return Err(Failure("the API server was too slow for a power-off".into()));
        }
        if self.world.switch(Power::Off).await? {
            (self.confirmed, self.last_reading) = (Some(attempted_at), None);
            let why = "the kubelet, agent and guard were silent for 60 s; the node's volumes move";
            self.world.report(Event::MachinePoweredOff, why.into());
        }
        Ok(Next::Now)
    }

    pub(super) async fn store_confirmation(&mut self, stored: &mut Stored) -> Result<(), Failure> {
        let is_confirmed = |it: &&mut PowerOff| {
            it.stage == PowerOffStage::Intended && Some(it.attempted_at) == self.confirmed
        };
        if let Some(power_off) = stored.state.power_off.as_mut().filter(is_confirmed) {
            power_off.stage = PowerOffStage::Confirmed;
            self.target.save(stored).await?;
        }
        self.confirmed = None;
        Ok(())
    }

    /// The time by which any replica's power command of `attempted_at` has succeeded or failed.
    pub(super) fn settles_at(&self, attempted_at: u64) -> u64 {
        attempted_at.saturating_add(milliseconds(READING_IS_FRESH + self.target.rules.call_timeout))
    }

    pub(super) fn may_be_in_flight(&self, power_off: &PowerOff) -> bool {
        power_off.stage == PowerOffStage::Intended
            && self.world.wall_clock() < self.settles_at(power_off.attempted_at)
    }

    pub(super) async fn power_on(&mut self, mut stored: Stored) -> Step {
        // From here on, a reading of "on" does not contradict the earlier "off".
        self.last_reading = None;
        let Some(power_off) = &mut stored.state.power_off else { return Ok(Next::Now) };
        if self.may_be_in_flight(power_off) {
            return soon("an order to power the machine off may be under way");
        }
        let left_off = if !self.target.mapping.is_ok_and(|it| it.hash() == power_off.mapping) {
            Some("the node's entry under machines has changed; power it on yourself")
        } else if !self.target.rules.power_on {
            Some("powerOn is false")
        } else {
            self.world.is_being_deleted().await?.then_some("the node is being deleted")
        };
        match left_off {
            Some(why) => self.world.report(Event::MachineLeftOff, why.into()),
            None => match self.world.switch(Power::On).await {
                Ok(true) => {
                    self.world.report(Event::MachinePoweredOn, "the release has ended".into())
                }
                Err(Failure(why)) if !self.has_booted_since(&power_off.boot_id).await? => {
                    return Err(Failure(format!(
                        "unmoor cannot power the machine on again: {why}"
                    )));
                }
                Ok(false) | Err(_) => {}
            },
        }
        power_off.stage = PowerOffStage::Over;
        self.target.save(&mut stored).await.map(|()| Next::Now)
    }

    /// Whether the node is alive in a new boot, so that a failure to power it on does not matter.
    pub(super) async fn has_booted_since(&self, boot_id: &str) -> Result<bool, Failure> {
        Ok(self.target.is_renewing()
            && self.target.is_heard_anew().await?
            && self.world.node().await?.boot_id.is_some_and(|it| it != boot_id))
    }
}

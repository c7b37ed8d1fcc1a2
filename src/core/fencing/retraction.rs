//! Handles a fence agent that says off and then on. The machine may be booting, or two BMCs may
//! share an address. Only the node's boot id tells which, so until then the agent is not trusted.

use std::time::Duration;

use tokio::time::Instant;

use super::{FenceReconciler, Next, Step, World, soon};
use crate::engine::Failure;
use crate::model::Event;
use crate::model::power::{NodeView, Power, Retraction, Stored};
use crate::safety::power::PowerReading;

/// A booted kubelet renews its Lease before it reports its boot id, but not for this long.
const TIME_TO_REPORT: Duration = Duration::from_secs(120);

impl<W: World> FenceReconciler<'_, W> {
    /// Reads a silent node's power, and records "on" after "off" in one boot. `node` must be fresh.
    pub(super) async fn read_power_noting_retraction(
        &mut self,
        stored: &mut Stored,
        node: &NodeView,
    ) -> Result<PowerReading, Failure> {
        let reading = self.target.read_power().await?;
        let boot_id = node.boot_id.clone();
        if reading.power == Power::On && self.last_reading == Some((Power::Off, boot_id.clone())) {
            let mapping = self.target.mapping()?.hash();
            stored.state.retraction = Some(Retraction { mapping, boot_id: boot_id.clone() });
            self.target.save(stored).await?;
        }
        self.last_reading = Some((reading.power, boot_id));
        let is_off = reading.power == Power::Off;
        self.target.heartbeats.borrow_mut().note_power(self.target.name, is_off, reading.asked);
        Ok(reading)
    }

    pub(super) async fn clear_retraction_after_boot(
        &self,
        stored: &mut Stored,
    ) -> Result<(), Failure> {
        let Some(retraction) = &stored.state.retraction else { return Ok(()) };
        if self.world.node().await?.boot_id != retraction.boot_id {
            stored.state.retraction = None;
            self.target.save(stored).await?;
        }
        Ok(())
    }

    /// Decides whether "off" was wrong, for a node that is no longer silent and has not rebooted.
    pub(super) async fn judge_retraction(&mut self, mut stored: Stored) -> Step {
        let retracted = stored.state.retraction.take().map(|it| it.mapping);
        // An inexact fence agent also says "off" of a suspended machine, which may have resumed.
        let exact = self.target.mapping.ok().filter(|it| it.is_exact()).map(|it| it.hash());
        let refuted = retracted.filter(|it| Some(it) == exact.as_ref());
        let heard_for = self.outlives_off.get_or_insert_with(Instant::now).elapsed();
        if !self.target.is_renewing() || (refuted.is_some() && heard_for < TIME_TO_REPORT) {
            return soon("waiting for its kubelet to report a new boot");
        }
        refuted.iter().for_each(|it| stored.state.refute(it.clone()));
        self.target.save(&mut stored).await?;
        if refuted.is_some() {
            let why = "the machine read off, but it has not rebooted; correct the node's entry under machines";
            self.world.report(Event::MappingRefuted, why.into());
        }
        Ok(Next::Now)
    }
}

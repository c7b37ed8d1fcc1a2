//! Reads a healthy node's power now and then. That finds an expired password before it matters,
//! and an address that has passed to a machine which is off.

use super::{FenceTarget, World};
use crate::engine::Failure;
use crate::model::Event;
use crate::model::power::Power;

impl<W: World> FenceTarget<'_, W> {
    /// Checks that the healthy node's machine reads on. The error is why the node is not covered.
    pub async fn check(&self) -> Result<(), Failure> {
        let mapping = self.mapping()?;
        let boot = self.world.node().await?.boot_id;
        if self.world.status().await? == Power::On {
            return Ok(());
        }
        // Wait for two renewals, so that a machine that really was off can report its new boot id.
        for _ in 0..2 {
            // An inexact agent also says "off" of a suspended machine, which may have resumed.
            if !mapping.is_exact() && self.world.status().await? == Power::On {
                return Ok(());
            } else if !self.is_heard_anew().await? {
                return Err(Failure("the machine read off at its last check".into()));
            }
        }
        let mut stored = self.world.load().await?;
        if self.world.node().await?.boot_id == boot && stored.state.refuted != Some(mapping.hash())
        {
            stored.state.refute(mapping.hash());
            self.save(&mut stored).await?;
            let why = "the machine reads off while its kubelet runs; correct the node's entry under machines";
            self.world.report(Event::MappingRefuted, why.into());
        }
        Ok(())
    }
}

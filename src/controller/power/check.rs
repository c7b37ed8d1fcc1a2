//! Reads a healthy node's power now and then. That finds an expired password before it matters,
//! and an address that has passed to a machine which is off.

use std::time::Duration;

use tokio::time::sleep;

use super::drill::IN_FLIGHT;
use super::ports::PowerEvent;
use super::{Charge, World};
use crate::model::power::Power;
use crate::release::Failure;

/// More than a kubelet takes between two renewals.
const HEARING: Duration = Duration::from_secs(15);

impl<W: World> Charge<'_, W> {
    /// The error is why the node is not covered.
    pub async fn check(&self) -> Result<(), Failure> {
        let mapping = self.mapping()?;
        if self.world.status().await? == Power::On {
            return Ok(());
        }
        // Twice, in one boot, so that a restart between the readings is no contradiction.
        let boot = self.world.node().await?.boot_id;
        for _ in 0..2 {
            if self.world.status().await? == Power::On {
                return Ok(());
            }
            sleep(IN_FLIGHT).await;
            let lease = self.world.lease().await?;
            sleep(HEARING).await;
            if self.world.lease().await? == lease {
                return Ok(());
            }
        }
        let mut stored = self.world.load().await?;
        if self.world.node().await?.boot_id == boot && stored.state.refuted != Some(mapping.hash())
        {
            stored.state.refute(mapping.hash());
            self.save(&mut stored).await?;
            let why =
                "its machine reads off while its kubelet runs; correct its entry under machines";
            self.world.report(PowerEvent::MappingRefuted, why.into());
        }
        Ok(())
    }
}

//! A cloud's metadata service for the node, in the lab's own network.

use std::time::Duration;

use anyhow::Result;
use unmoor_lab_control::metadata::{MetadataServer, Page, SPOT};

use super::Stage;
use crate::cluster::GATEWAY;

pub const SPOT_NOTICE: Duration = Duration::from_secs(120);

impl Stage<'_> {
    pub fn metadata_server(&self) -> Result<MetadataServer> {
        MetadataServer::start(GATEWAY.into(), self.node.address().into())
    }

    /// As [`Self::ready`], with unmoor following this provider's notices at `server`.
    pub fn ready_on(
        &mut self,
        provider: &str,
        server: &MetadataServer,
        values: &[&str],
    ) -> Result<()> {
        let provider = format!("config.notices.provider={provider}");
        let address = format!("config.notices.address={}", server.address);
        self.ready(&[&[&*provider, &address], values].concat())
    }

    pub fn give_spot_notice(&mut self, server: &MetadataServer) -> Result<()> {
        self.mark("EC2 gives notice of two minutes")?;
        server.set(SPOT, Page::spot("terminate", SPOT_NOTICE));
        Ok(())
    }
}

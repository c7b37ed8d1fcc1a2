//! The data that lives on a node: Longhorn's replicas, which can be moved, and local volumes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::pass::{Holdups, volume_key};
use super::{Mode, Run, Stop};
use crate::cluster::longhorn::{self, Volume};
use crate::cluster::operator::Survey;
use crate::cluster::{ApiError, node};

const INTERVAL: Duration = Duration::from_secs(2);

type Volumes = BTreeMap<String, Volume>;

impl Run<'_> {
    /// Every replica if the node leaves for good, and otherwise those that are a volume's last.
    pub(super) fn replicas_to_move(&self, volumes: &Volumes) -> Vec<String> {
        let node = &self.order.node;
        let must_move = |volume: &Volume| match self.order.mode {
            _ if volume.is_strictly_local() => false,
            Mode::PoweredOff => false,
            Mode::Permanent => volume.has_replica_on(node),
            _ => volume.lives_only_on(node) && !self.order.accept_local_data,
        };
        volumes
            .iter()
            .filter(|(_, volume)| must_move(volume))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Longhorn evicts whole nodes. Unless this one leaves for good, the request is withdrawn as
    /// soon as each volume has a healthy replica elsewhere.
    pub(super) async fn move_replicas(&mut self, before: &Volumes) -> Result<(), Stop> {
        let (client, name) = (self.client, &self.order.node);
        let permanent = self.order.mode == Mode::Permanent;
        let has_work = !self.replicas_to_move(before).is_empty();
        if (has_work || permanent) && longhorn::request_eviction(client, name).await? {
            self.progress.say(&format!("asked Longhorn to move its replicas off {name}"));
        }
        if has_work && node::is_ready(&self.node().await?) {
            self.wait_for(INTERVAL, async |run| run.rebuilding().await).await?;
        } else if has_work {
            self.progress
                .say(&format!("warning: Longhorn moves nothing off {name}, as it is not Ready"));
        }
        if !permanent && longhorn::withdraw_eviction(client, name).await? {
            self.progress.say(&format!("put back Longhorn's settings for {name}"));
        }
        Ok(())
    }

    async fn rebuilding(&self) -> Result<Holdups, Stop> {
        self.node().await?;
        let volumes = longhorn::volumes(self.client).await?;
        let rebuilds = self.rebuilds().await?;
        let state = |name: String| {
            let volume = volumes.get(&name)?;
            let (have, want) =
                (volume.healthy_elsewhere(&self.order.node), volume.spec.number_of_replicas);
            let doing = match rebuilds.get(&name) {
                Some(percent) => format!("rebuilding elsewhere, {percent}%"),
                None => "waiting for Longhorn".to_owned(),
            };
            Some((
                format!("replica/{name}"),
                format!("{doing}; {have} of {want} healthy elsewhere"),
            ))
        };
        Ok(self.replicas_to_move(&volumes).into_iter().filter_map(state).collect())
    }

    /// The percentages are a nicety, for which no release should fail.
    async fn rebuilds(&self) -> Result<BTreeMap<String, i64>, ApiError> {
        match longhorn::rebuilds(self.client).await {
            Err(error) if error.is_forbidden() => Ok(BTreeMap::new()),
            result => result,
        }
    }

    /// The data that would go with the machine, unless the operator has accepted that.
    pub(super) fn local_data(&mut self, survey: &Survey, longhorn: &Volumes) -> Holdups {
        let node = &self.order.node;
        let mut data = Holdups::new();
        for (volume, claim) in &survey.local_data {
            data.insert(
                volume_key(volume),
                format!("the data of claim {claim} lives only on {node}"),
            );
        }
        for (name, volume) in longhorn {
            if volume.lives_only_on(node) || volume.may_need_salvage_from(node) {
                let reason = format!("Longhorn has no healthy replica of it outside {node}");
                data.insert(volume_key(name), reason);
            }
        }
        if self.order.accept_local_data {
            for (object, reason) in std::mem::take(&mut data) {
                self.progress.say(&format!("accepted: {object}: {reason}"));
            }
        }
        for reason in data.values_mut() {
            reason.push_str("; move it, or use --accept-local-data");
        }
        data
    }
}

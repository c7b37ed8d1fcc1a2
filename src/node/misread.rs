//! Restarts a kubelet that would let a volume be detached while it is mounted.
//!
//! A kubelet asks once, at its start, which of the volumes that it has files for are attached
//! (`updateReconstructedFromNodeStatus`). It treats the others as needing no attachment, until it
//! has removed those files. If such a volume comes back before that, the mistake stays: the kubelet
//! drops it from `volumesInUse` as soon as its pod ends, ahead of the unmount. A kubelet that
//! starts while the volume is attached gets it right.
//!
//! The evidence is on the disk and in the cluster, so an agent that starts late finds it too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use tokio::time::sleep;
use unmoor_core::engine::{Host, Reporter};
use unmoor_core::model::{Event, VolumeId};
use unmoor_core::objects::node;
use unmoor_core::trigger::shutdown::Phase;

use super::handover::RELEASE_LOCK;
use super::state::Context;
use crate::cluster::attachment::attached::{self, Attached};
use crate::host::{Machine, system};

/// On `/run`: the attachments that the last restart was for, by UID.
const CORRECTED: &str = "corrected-attachments.json";
/// The volumes of one pod come back together, and should share a restart.
const GATHER: Duration = Duration::from_secs(2);
/// The Node lists an attachment a little after it is made, and the two clocks differ.
const MARGIN: Duration = Duration::from_secs(30);

/// The attached volumes that have been checked. In steady state that is all of them.
#[derive(Default)]
pub struct Misreadings(BTreeSet<VolumeId>);

/// Whether unmoor could restart the kubelet, so that a volume may return before its cleanup.
pub fn can_correct(context: &Context) -> bool {
    !context.settings.dry_run && context.machine().is_some_and(|it| it.kubelet_unit().is_some())
}

impl Misreadings {
    pub async fn correct(&mut self, context: &Context) -> anyhow::Result<()> {
        let is_calm = || !context.settings.dry_run && context.faults.get().first().is_none();
        let Some(machine) = context.machine().filter(|_| is_calm()) else { return Ok(()) };
        if self.find(context, &machine).await?.is_empty() {
            return Ok(());
        }
        sleep(GATHER).await;
        let misread = self.find(context, &machine).await?;
        let Some(_lock) = context.run.try_lock(RELEASE_LOCK)? else { return Ok(()) };
        if misread.is_empty() || !is_calm() || context.watch.look().await != Phase::Running {
            return Ok(());
        }
        let handles = Vec::from_iter(misread.keys().map(|id| &*id.handle)).join(", ");
        let what = format!("{handles} came back before the kubelet had cleaned up");
        let risk = "or it may be detached while mounted";
        let stopped = machine.stop_kubelet().await;
        // Mark them checked even on failure: stopping the kubelet is attempted only once.
        self.0.extend(misread.keys().cloned());
        system::start_stopped_units(&context.run).await?;
        if let Err(why) = stopped {
            let message = format!("{what}, and {why}: restart the kubelet, {risk}");
            context.report(Event::KubeletMisread, message);
            return Ok(());
        }
        context.report(
            Event::KubeletRestarted,
            format!("{what}, and could have been detached while mounted"),
        );
        context.run.write_json(CORRECTED, &Vec::from_iter(misread.values()))
    }

    /// The volumes that the kubelet has misread, each with the UID of its attachment.
    async fn find(
        &mut self,
        context: &Context,
        machine: &Machine,
    ) -> anyhow::Result<BTreeMap<VolumeId, String>> {
        let mut misread = BTreeMap::new();
        let Some(own) = context.own_node() else { return Ok(misread) };
        let attached: BTreeSet<_> =
            node::names_attached(&own).filter_map(|it| VolumeId::from_unique_name(it)).collect();
        self.0.retain(|id| attached.contains(id));
        if self.0 == attached {
            return Ok(misread);
        }
        let ages = machine.kubelet_ages().await.context("cannot read the kubelet's files")?;
        let corrected: Vec<String> = context.run.read_json(CORRECTED).unwrap_or_default();
        for id in &attached - &self.0 {
            // With no kubelet nothing is misread, and the next one will find the volume attached.
            let inherited = ages.started.zip(ages.files.get(&id)).filter(|(it, files)| *files < it);
            if let Some((started, files)) = inherited
                && let Some(attachment) =
                    attached::read(&context.client, &id, &context.node).await?
                && came_back(*files, started, &attachment)
                && !corrected.contains(&attachment.uid)
            {
                misread.insert(id, attachment.uid);
            } else {
                self.0.insert(id);
            }
        }
        Ok(misread)
    }
}

/// Whether the kubelet's inherited files are from an earlier attachment, and it may have started
/// before this one. In doubt, yes: a needless restart costs less than a detach while mounted.
fn came_back(files: SystemTime, kubelet_started: SystemTime, attachment: &Attached) -> bool {
    files < attachment.asked && kubelet_started < attachment.done + MARGIN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_volume_that_was_away_when_the_kubelet_started_is_misread() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let is_misread = |files, started, asked, done| {
            let attachment = Attached { uid: String::new(), asked: at(asked), done: at(done) };
            came_back(at(files), at(started), &attachment)
        };
        assert!(is_misread(100, 500, 510, 512), "it came back after the boot");
        assert!(is_misread(100, 500, 200, 512), "its attach had to wait for the boot");
        assert!(is_misread(100, 500, 490, 498), "the Node may not have listed it yet");
        assert!(!is_misread(100, 500, 200, 202), "it came back while the machine was off");
        assert!(!is_misread(100, 500, 95, 97), "it stayed through the reboot");
        assert!(!is_misread(100, 105, 95, 97), "the kubelet was restarted just after the mount");
    }
}

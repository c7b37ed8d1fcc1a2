//! Evicts a node's pods and waits for their attachments to go.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::pass::{Holdups, Pass};
use super::{Mode, Run, Stop};
use crate::cluster::node;
use crate::cluster::operator::{self, Attachment, attachment};
use crate::cluster::snapshot;
use crate::model::record::VolumeState;
use crate::model::{Record, marks};
use crate::plan::Plan;

const INTERVAL: Duration = Duration::from_secs(1);

impl Run<'_> {
    /// The attachments that stay, once all others are gone.
    pub(super) async fn drain(&mut self, known: &[Attachment]) -> Result<Holdups, Stop> {
        let mut names: BTreeSet<String> = known.iter().map(|known| known.name.clone()).collect();
        let mut staying = Holdups::new();
        self.wait_for(INTERVAL, async |run| {
            let mut waiting;
            (waiting, staying) = run.pass(&mut names).await?;
            if waiting.is_empty() {
                // Only a list of all attachments shows one that no pod has led to.
                let all = attachment::list(run.client, |one| one.node == run.order.node).await?;
                names.extend(all.into_iter().map(|one| one.name));
                (waiting, staying) = run.pass(&mut names).await?;
            }
            Ok(waiting)
        })
        .await?;
        Ok(staying)
    }

    /// What is waited for, and what stays. `names` are the attachments that may exist.
    async fn pass(&self, names: &mut BTreeSet<String>) -> Result<(Holdups, Holdups), Stop> {
        let node = self.node().await?;
        let snapshot = &snapshot::read_for(self.client, &node).await?;
        let plan = &Plan::new(snapshot, self.rules);
        names.extend(plan.volumes.iter().filter_map(|volume| volume.attachment.clone()));
        let mut attachments = Vec::new();
        for name in &*names {
            attachments.extend(attachment::get(self.client, name).await?);
        }
        *names = attachments.iter().map(|attachment| attachment.name.clone()).collect();

        let powered_off = self.order.mode == Mode::PoweredOff;
        let pass = Pass { plan, snapshot, attachments: &attachments, powered_off };
        let mut refusals = BTreeMap::new();
        for pod in pass.to_evict() {
            let refusal = operator::evict(self.client, pod).await?;
            refusals.extend(refusal.map(|reason| (pod.uid.clone(), reason)));
        }
        let mut waiting = pass.waiting(&refusals);
        let request: Option<marks::Request> = node::annotation(&node, marks::REQUEST);
        if let Some((request, record)) = request.zip(node::annotation(&node, marks::LAST_RELEASE)) {
            add_the_agents_reasons(&mut waiting, &request, &record);
        }
        Ok((waiting, pass.staying()))
    }
}

/// Only the agent knows what holds a volume on the host.
fn add_the_agents_reasons(waiting: &mut Holdups, request: &marks::Request, record: &Record) {
    let time = |text: &str| text.parse::<k8s_openapi::jiff::Timestamp>().ok();
    if time(&record.started_at) < time(&request.requested_at) {
        return;
    }
    for volume in record.volumes.iter().filter(|volume| volume.state == VolumeState::Blocked) {
        let state = waiting.get_mut(&super::pass::volume_key(&volume.name));
        if let Some((state, reason)) = state.zip(volume.reason.as_ref()) {
            *state = format!("{state}; the {} reports: {reason}", record.by);
        }
    }
}

//! Once its infrastructure machine is gone, a machine is off for good. This clears what it left
//! attached, as `sweep` does but with no grace.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};
use unmoor_core::objects::capi::{Leftover, Machine, is_another_machine};
use unmoor_core::safety::power::pod_of_destroyed_machine;

use super::Hooks;
use super::workload::Workload;
use crate::cluster::node::fencing;
use crate::cluster::{ApiError, attachment, node, optional, snapshot};
use crate::telemetry::{LogOnce, warn_of};

const MIN_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// Counted from the deletion of the infrastructure machine, or from when it was last seen. `unmoor
/// sweep` finds what is left after that.
const GIVE_UP: Duration = Duration::from_secs(3600);

/// The attachments that are being deleted, each with whether its failure has been reported.
type Deleted = BTreeMap<String, bool>;

impl Hooks {
    pub(super) async fn sweep_after(self: Rc<Self>, leftover: Leftover) {
        let (began, mut gone_since, mut problem_log) = (Instant::now(), None, LogOnce::default());
        let (workload, mut answered) = (self.workload(&leftover.cluster), began);
        let mut deleted = Deleted::new();
        loop {
            sleep((gone_since.unwrap_or(began).elapsed() / 10).clamp(MIN_PAUSE, MAX_PAUSE)).await;
            let cluster = self.clusters.get(&leftover.cluster).as_deref().cloned();
            match cluster {
                _ if !self.is_synced() || self.replica.config.rules.dry_run => continue,
                Some(cluster) if cluster.is_paused => continue,
                Some(cluster) if cluster.opts_in && !cluster.is_deleting => {}
                _ => break,
            }
            let cleared = self.clear(&leftover, &workload, &mut gone_since, &mut deleted).await;
            if cleared == Ok(true) {
                break;
            }
            if !problem_log.note(cleared.map(drop)) {
                answered = Instant::now();
            }
            if gone_since.unwrap_or(answered).elapsed() > GIVE_UP {
                warn!(machine = %leftover.machine, "attachments of its node may remain; run `unmoor sweep` in its cluster");
                break;
            }
        }
        warn_of(self.store.forget(&leftover).await);
        self.leftovers.borrow_mut().remove(&leftover.uid);
    }

    /// Makes one cleanup pass. Returns true when nothing is left to do.
    async fn clear(
        &self,
        leftover: &Leftover,
        workload: &Workload,
        gone_since: &mut Option<Instant>,
        deleted: &mut Deleted,
    ) -> Result<bool, ApiError> {
        let Leftover { machine, uid, node, infrastructure, let_go_at, .. } = leftover;
        if gone_since.is_none()
            && self.referents.get(&machine.namespace, infrastructure).await?.is_some()
        {
            return Ok(false);
        }
        gone_since.get_or_insert_with(Instant::now);
        let client = &*workload.client(&self.replica.client).await?;
        // Cluster API deletes the Node next. A newer Node of the same name is another machine.
        let is_earlier = |at: Option<Timestamp>| at.is_some_and(|at| at.as_second() <= *let_go_at);
        if let Some(found) = optional(node::get(client, node).await)? {
            return Ok(is_another_machine(&found, leftover.provider_id.as_deref())
                || !is_earlier(found.metadata.creation_timestamp.map(|at| at.0)));
        }
        // While a pod with volumes exists, Kubernetes recreates a deleted attachment. It would
        // remove the pod itself, but a minute later.
        let pods = snapshot::pods_with_volumes(client, node).await?;
        if !pods.is_empty() {
            for pod in pods {
                if !node::exists(client, node).await? {
                    fencing::finish_pod(client, &pod_of_destroyed_machine(pod)).await?;
                }
            }
            return Ok(false);
        }
        let mut left = workload.lists.attachments(client, node, Duration::ZERO).await?;
        left.retain(|it| is_earlier(it.created_at) || deleted.contains_key(&it.name));
        for one in &left {
            let volume = one.volume_name();
            if one.deleted_at.is_none() {
                if !node::exists(client, node).await? && attachment::delete(client, one).await? {
                    info!(%machine, "the machine is gone; deleted the attachment of {volume}");
                    deleted.entry(one.name.clone()).or_default();
                }
            } else if let Some(error) = &one.detach_error
                && deleted.insert(one.name.clone(), true) != Some(true)
            {
                let gone = Machine {
                    key: machine.clone(),
                    uid: uid.clone(),
                    node: Some(node.clone()),
                    ..Machine::default()
                };
                let message = format!(
                    "the machine is gone, and the detach of {volume} fails; `unmoor sweep` in its cluster has the remedy: {error}"
                );
                self.report(&gone, "DetachFailed", true, &message).await;
            }
        }
        Ok(left.is_empty())
    }
}

//! Once its infrastructure machine is gone, a machine is off for good. This clears what it left
//! attached, as `sweep` does but with no grace.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::Hooks;
use crate::cluster::controller::leftovers::Leftover;
use crate::cluster::controller::workload;
use crate::cluster::operator::{self, attachment};
use crate::cluster::{ApiError, capi, node, optional};
use crate::daemon::context::LogOnce;
use crate::daemon::warn_of;
use crate::objects::attachment::Attachment;
use crate::objects::capi::is_another_machine;

const MIN_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// From the end of the infrastructure machine, or the last sight of it. `unmoor sweep` finds what is left after that.
const GIVE_UP: Duration = Duration::from_secs(3600);

impl Hooks {
    pub(super) async fn sweep_after(self: Rc<Self>, leftover: Leftover) {
        let (began, mut gone_since, mut problem_log) = (Instant::now(), None, LogOnce::default());
        let (mut deleted, mut answered) = (BTreeSet::new(), began);
        loop {
            sleep((gone_since.unwrap_or(began).elapsed() / 10).clamp(MIN_PAUSE, MAX_PAUSE)).await;
            let cluster = self.clusters.objects.borrow().get(&leftover.cluster).cloned();
            match cluster {
                _ if !self.is_synced() || self.config.rules.dry_run => continue,
                Some(cluster) if cluster.is_paused => continue,
                Some(cluster) if cluster.opts_in && !cluster.is_deleting => {}
                _ => break,
            }
            let cleared = self.clear(&leftover, &mut gone_since, &mut deleted).await;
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

    /// Says whether nothing is left.
    async fn clear(
        &self,
        leftover: &Leftover,
        gone_since: &mut Option<Instant>,
        deleted: &mut BTreeSet<String>,
    ) -> Result<bool, ApiError> {
        let Leftover { machine, cluster, node, infrastructure, let_go_at, .. } = leftover;
        if gone_since.is_none()
            && capi::referred(&self.client, &machine.namespace, infrastructure).await?.is_some()
        {
            return Ok(false);
        }
        gone_since.get_or_insert_with(Instant::now);
        let client = &workload::connect(&self.client, cluster).await?;
        // Cluster API deletes the Node next. A later one of that name is another machine.
        let is_earlier = |at: Option<Timestamp>| at.is_some_and(|at| at.as_second() <= *let_go_at);
        if let Some(found) = optional(node::get(client, node).await)? {
            return Ok(is_another_machine(&found, leftover.provider_id.as_deref())
                || !is_earlier(found.metadata.creation_timestamp.map(|at| at.0)));
        }
        // Until Kubernetes has removed the node's pods, it attaches their volumes again.
        let may_attach = operator::has_pods(client, node).await?;
        let is_its_own = |it: &Attachment| {
            it.node == *node && (is_earlier(it.created_at) || deleted.contains(&it.name))
        };
        let left = attachment::list(client, is_its_own).await?;
        for one in left.iter().filter(|it| it.deleted_at.is_none()) {
            if !operator::node_exists(client, node).await?
                && attachment::delete(client, one).await?
            {
                info!(%machine, "its machine is gone; deleted the attachment of {}", one.volume_name());
                deleted.insert(one.name.clone());
            }
        }
        Ok(left.is_empty() && !may_attach)
    }
}

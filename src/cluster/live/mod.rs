//! One node's cached view of the cluster, and the release engine's access to the API server.
//!
//! Outside a release it watches only its own Node and pods, and prefetches what a release needs.

mod attacher;
mod feed;
mod pending;
mod sources;
mod view;
pub(super) mod writes;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::rc::Rc;

use k8s_openapi::api::core::v1::Node;
use kube::Client;
use tokio::sync::watch;
use unmoor_core::engine::ports::PerVolume;
use unmoor_core::engine::{Cluster, Failure};
use unmoor_core::model::longhorn::{Handover, Replicas};
use unmoor_core::model::{Acknowledgement, Attachment, Pod, PodUid, Snapshot, Trigger, VolumeId};
use unmoor_core::objects::budget::Budget;
use unmoor_core::safety::{PodReleased, Released};

use self::feed::Feed;
use self::sources::{OneAttachment, OwnNode, OwnPods, Shared, ViewPart};
use super::survey::landing;
use super::{ApiError, budgets, longhorn};
use crate::{OwnedTask, spawn_owned};

/// The API server allows 100 concurrent requests on a connection, and watches must leave room for
/// the writes. Attachments beyond this number are polled.
const MOST_WATCHED: usize = 64;

/// Clones share one view. The watches end when the last clone is dropped.
#[derive(Clone)]
pub struct Live(Rc<Watches>);

struct Watches {
    shared: Rc<Shared>,
    node: Feed,
    pods: Feed,
    _claims: OwnedTask,
    attachments: RefCell<BTreeMap<VolumeId, Followed>>,
}

struct Followed {
    state: Rc<RefCell<Attachment>>,
    _feed: Feed,
}

/// From the next refresh until this is dropped, watches use short timeouts, so that a lost
/// connection is replaced within seconds. Dropping the last one ends the attachment watches.
#[must_use]
pub struct Releasing(Live);

/// Pauses the Node and pod watches until it is dropped.
#[must_use]
pub(crate) struct Paused(Live);

impl Live {
    /// Starts the watches on the current `LocalSet`, and does not wait for an answer.
    pub fn start(client: Client, node: impl Into<String>) -> Self {
        let shared = Rc::new(Shared::new(client, node.into()));
        Self(Rc::new(Watches {
            node: Feed::start(OwnNode(shared.clone())),
            pods: Feed::start(OwnPods(shared.clone())),
            _claims: spawn_owned(shared.clone().follow_claims()),
            attachments: RefCell::default(),
            shared,
        }))
    }

    pub fn client(&self) -> &Client {
        &self.0.shared.client
    }

    pub fn node_name(&self) -> &str {
        &self.0.shared.node
    }

    /// The Node as last seen. None before the first answer, and if there is no such Node.
    pub fn node(&self) -> Option<Rc<Node>> {
        self.0.shared.view.borrow().node()
    }

    /// Fires when the Node, the snapshot or [`Self::last_error`] may have changed.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.0.shared.for_subscribers.subscribe()
    }

    /// Whether the Node, its pods and their claims have been read, and are being kept current.
    pub fn is_synced(&self) -> bool {
        let health = self.0.shared.health.borrow();
        let parts = [ViewPart::Node, ViewPart::Pods, ViewPart::Claims];
        parts.iter().all(|part| health.get(part) == Some(&Ok(())))
    }

    /// Why the view is not current. The error clears once a retry succeeds.
    pub fn last_error(&self) -> Option<ApiError> {
        self.0.shared.health.borrow().values().find_map(|result| result.clone().err())
    }

    /// To be held for as long as a release runs.
    pub fn releasing(&self) -> Releasing {
        self.0.shared.releases.update(|count| count + 1);
        Releasing(self.clone())
    }

    pub(crate) fn pause(&self) -> Paused {
        self.set_paused(true);
        Paused(self.clone())
    }

    fn set_paused(&self, is_paused: bool) {
        [&self.0.node, &self.0.pods].iter().for_each(|feed| feed.set_paused(is_paused));
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        self.0.set_paused(false);
    }
}

impl Drop for Releasing {
    fn drop(&mut self) {
        let Watches { shared, attachments, .. } = &*self.0.0;
        shared.releases.update(|count| count.saturating_sub(1));
        if shared.releases.get() == 0 {
            attachments.take();
        }
    }
}

impl Cluster for Live {
    fn snapshot(&self) -> Snapshot {
        self.0.shared.view.borrow().snapshot(self.node_name())
    }

    async fn changed(&self) {
        self.0.shared.for_engine.notified().await;
    }

    async fn refresh(&self) -> Result<(), Failure> {
        tokio::try_join!(self.0.node.refresh(), self.0.pods.refresh())?;
        match self.0.shared.read_claims().await {
            Err(error) if error.is_unreachable() => Err(error.into()),
            // Retrying a refused claim would not help. Its pod lists it in `unread_claims`.
            _ => Ok(()),
        }
    }

    fn attachment(&self, volume: &VolumeId) -> Attachment {
        let mut attachments = self.0.attachments.borrow_mut();
        if let Some(followed) = attachments.get(volume) {
            return followed.state.borrow().clone();
        }
        let Some(name) = volume.attachment_name(self.node_name()) else { return Attachment::Gone };
        let state = Rc::<RefCell<Attachment>>::default();
        let (shared, polls) = (self.0.shared.clone(), attachments.len() >= MOST_WATCHED);
        let source = OneAttachment { shared, name, state: state.clone(), polls };
        attachments.insert(volume.clone(), Followed { state, _feed: Feed::start(source) });
        Attachment::Unknown
    }

    fn acknowledgement(&self, pod: &Pod) -> Acknowledgement {
        self.0.shared.view.borrow().acknowledgement(pod)
    }

    async fn pending_mount(&self, pod: &Pod) -> Result<Option<String>, Failure> {
        let claims = self.0.shared.view.borrow().claims(pod);
        let claims = claims.ok_or_else(|| Failure(format!("pod {pod} had gone")))?;
        Ok(pending::mount(self.client(), pod, &claims).await?)
    }

    async fn close_node(&self, trigger: Trigger) -> Result<(), Failure> {
        Ok(writes::close(self, trigger).await?)
    }

    async fn check_deletion(&self, pod: &Pod) -> Result<(), Failure> {
        Ok(writes::check_deletion(self.client(), pod).await?)
    }

    async fn delete_pod(&self, pod: &Pod, grace: NonZeroU32, why: Trigger) -> Result<(), Failure> {
        Ok(writes::delete_pod(self, pod, grace, why).await?)
    }

    async fn finish_pod(&self, proof: &PodReleased) -> Result<(), Failure> {
        writes::finish_pod(self.client(), proof).await
    }

    async fn remove_from_volumes_in_use(&self, proofs: &[Released]) -> Result<(), Failure> {
        Ok(writes::remove_from_volumes_in_use(self, proofs).await?)
    }

    async fn missing_attacher(&self, driver: &str) -> Result<Option<String>, Failure> {
        Ok(attacher::missing(self.client(), self.node_name(), driver).await?)
    }

    async fn budgets(&self, pods: &[Pod]) -> Result<Vec<Budget>, Failure> {
        Ok(budgets::at_stake(self.client(), pods).await?)
    }

    async fn nowhere_to_go(&self) -> Result<BTreeMap<PodUid, String>, Failure> {
        Ok(landing::nowhere_to_go(self.client(), self.node_name()).await?)
    }

    async fn drops_attachments(&self) -> Result<bool, Failure> {
        Ok(longhorn::drops_attachments(self.client()).await?)
    }

    async fn replicas(&self) -> Result<Replicas, Failure> {
        Ok(longhorn::replicas(self.client(), self.node_name()).await?)
    }

    async fn handovers(&self, moving: &[VolumeId]) -> PerVolume<Handover> {
        Ok(longhorn::handovers(self.client(), self.node_name(), moving).await?)
    }
}

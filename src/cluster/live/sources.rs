//! What the live view tracks: one Node, its pods and their claims, and single attachments.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::{Api, Client, ResourceExt};
use tokio::sync::{Notify, watch};
use unmoor_core::model::Attachment;

use super::feed::{Source, Timing};
use super::view::View;
use crate::cluster::snapshot::{PARALLEL_READS, current_pods, follow_claim, on_node, pods_of_node};
use crate::cluster::{ApiError, all};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ViewPart {
    Node,
    Pods,
    Claims,
}

/// What the background tasks write and [`super::Live`] reads.
pub struct Shared {
    pub client: Client,
    pub node: String,
    pub view: RefCell<View>,
    /// The result of the latest read of each part. Absent before the first.
    pub health: RefCell<BTreeMap<ViewPart, Result<(), ApiError>>>,
    pub releases: Cell<usize>,
    pub for_engine: Notify,
    pub for_subscribers: watch::Sender<()>,
    pods_changed: Notify,
}

impl Shared {
    pub fn new(client: Client, node: String) -> Self {
        let (view, health, releases, for_engine, for_subscribers, pods_changed) =
            Default::default();
        Self { client, node, view, health, releases, for_engine, for_subscribers, pods_changed }
    }

    /// Reads every claim that is not known yet. One that fails does not hold back the others.
    pub async fn read_claims(&self) -> Result<(), ApiError> {
        let wanted = self.view.borrow().unread_claims();
        let mut reads = stream::iter(wanted)
            .map(|((namespace, name), pods)| async move {
                let claim = follow_claim(&self.client, &namespace, &name, &self.node).await?;
                self.view.borrow_mut().set_claim(&name, &pods, &claim);
                self.announce();
                Ok(())
            })
            .buffer_unordered(PARALLEL_READS);
        let mut result = Ok(());
        while let Some(read) = reads.next().await {
            result = result.and(read);
        }
        self.note(ViewPart::Claims, result.clone());
        result
    }

    /// Reads claims as pods arrive, so that they are cached when a release starts.
    pub async fn follow_claims(self: Rc<Self>) {
        let mut failures = 0;
        loop {
            let retry = tokio::time::sleep(self.timing().retry_after(failures));
            tokio::select! {
                () = self.pods_changed.notified() => {}
                () = retry, if failures > 0 => {}
            }
            let failed = self.read_claims().await.is_err();
            failures = if failed { failures.saturating_add(1) } else { 0 };
        }
    }

    fn timing(&self) -> Timing {
        if self.releases.get() > 0 { Timing::RELEASE } else { Timing::REST }
    }

    fn note(&self, part: ViewPart, result: Result<(), ApiError>) {
        let before = self.health.borrow_mut().insert(part, result.clone());
        if before.as_ref() != Some(&result) {
            if let Err(error) = result {
                tracing::warn!("{error}");
            }
            self.announce();
        }
    }

    fn announce(&self) {
        self.for_engine.notify_one();
        self.for_subscribers.send_replace(());
    }

    fn set_node(&self, node: Option<Node>) {
        let found = node.as_ref().map(drop).ok_or_else(|| ApiError::unknown_node(&self.node));
        self.view.borrow_mut().set_node(node);
        self.note(ViewPart::Node, found);
        self.announce();
    }

    fn change_pods(&self, change: impl FnOnce(&mut View)) {
        change(&mut self.view.borrow_mut());
        self.note(ViewPart::Pods, Ok(()));
        self.pods_changed.notify_one();
        self.announce();
    }
}

pub struct OwnNode(pub Rc<Shared>);

impl Source for OwnNode {
    type Object = Node;

    fn api(&self) -> (Api<Node>, String) {
        (all(&self.0.client), named(&self.0.node))
    }

    fn timing(&self) -> Timing {
        self.0.timing()
    }

    async fn list(&self) -> Result<String, ApiError> {
        let (node, version) = self.list_one(format!("read node {}", self.0.node)).await?;
        self.0.set_node(node);
        Ok(version)
    }

    fn apply(&self, node: Node, exists: bool) {
        self.0.set_node(exists.then_some(node));
    }

    fn failed(&self, error: &ApiError) {
        self.0.note(ViewPart::Node, Err(error.clone()));
    }
}

pub struct OwnPods(pub Rc<Shared>);

impl Source for OwnPods {
    type Object = Pod;

    fn api(&self) -> (Api<Pod>, String) {
        (all(&self.0.client), on_node(&self.0.node))
    }

    fn timing(&self) -> Timing {
        self.0.timing()
    }

    async fn list(&self) -> Result<String, ApiError> {
        let Shared { client, node, .. } = &*self.0;
        let (drafts, version) = pods_of_node(client, node, current_pods(node)).await?;
        self.0.change_pods(|view| view.set_pods(drafts));
        Ok(version)
    }

    fn apply(&self, pod: Pod, exists: bool) {
        let key = (pod.namespace().unwrap_or_default(), pod.name_any());
        self.0.change_pods(|it| if exists { it.put_pod(pod.into()) } else { it.remove_pod(&key) });
    }

    fn failed(&self, error: &ApiError) {
        self.0.note(ViewPart::Pods, Err(error.clone()));
    }
}

pub struct OneAttachment {
    pub shared: Rc<Shared>,
    pub name: String,
    pub state: Rc<RefCell<Attachment>>,
    pub polls: bool,
}

impl OneAttachment {
    fn set(&self, object: Option<VolumeAttachment>) {
        self.state.replace(object.into());
        self.shared.for_engine.notify_one();
    }
}

impl Source for OneAttachment {
    type Object = VolumeAttachment;

    fn api(&self) -> (Api<VolumeAttachment>, String) {
        (all(&self.shared.client), named(&self.name))
    }

    fn timing(&self) -> Timing {
        Timing::RELEASE
    }

    fn polls(&self) -> bool {
        self.polls
    }

    async fn list(&self) -> Result<String, ApiError> {
        let (object, version) = self.list_one(format!("read attachment {}", self.name)).await?;
        self.set(object);
        Ok(version)
    }

    fn apply(&self, object: VolumeAttachment, exists: bool) {
        self.set(exists.then_some(object));
    }

    fn failed(&self, error: &ApiError) {
        tracing::debug!(attachment = self.name, "{error}");
    }
}

pub fn named(name: &str) -> String {
    format!("metadata.name={name}")
}

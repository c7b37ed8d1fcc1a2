//! Attachments whose Node no longer exists.
//!
//! Nothing is changed until this process has itself seen the Node missing for the whole grace, and
//! has checked once more just before. Kubernetes records no time at which a Node was deleted.

mod judge;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use kube::Client;
use serde::Serialize;
use tokio::time::Instant;
use unmoor_core::model::named;
use unmoor_core::objects::attachment::Attachment;

use self::watch::Watch;
use crate::cluster::{ApiError, attachment, node};

pub use judge::Action;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    pub node: String,
    pub driver: String,
    pub persistent_volume: Option<String>,
    pub action: Action,
    pub reason: String,
    pub state: State,
    #[serde(skip)]
    attachment: Attachment,
}

named! {
    pub enum State {
        Untouched,
        /// The action was taken, and the attachment may still be there.
        Applied,
        Gone,
        NodeIsBack,
    }
}

impl State {
    pub const fn is_settled(self) -> bool {
        matches!(self, Self::Gone | Self::NodeIsBack)
    }
}

pub struct Sweeper {
    client: Client,
    grace: Duration,
    strippable: Vec<String>,
    /// When each attachment, by UID, was first seen to call for its present action.
    since: BTreeMap<String, (Action, Instant)>,
    watch: Watch,
}

impl Sweeper {
    /// A scan that comes much later than `interval` after the last restarts every grace.
    pub fn new(
        client: Client,
        grace: Duration,
        interval: Duration,
        strippable: Vec<String>,
    ) -> Self {
        Self { client, grace, strippable, since: BTreeMap::new(), watch: Watch::every(interval) }
    }

    /// Scans for orphaned attachments. An attachment's grace restarts if a scan does not find it.
    pub async fn look(&mut self) -> Result<Vec<Entry>, ApiError> {
        // If this scan fails, the timers are dropped: a Node may come back unseen.
        let (mut since, began) = (std::mem::take(&mut self.since), Instant::now());
        let before = node::names(&self.client).await?;
        let mut orphans = attachment::list(&self.client, |a| !before.contains(&a.node)).await?;
        if !orphans.is_empty() {
            // A node may have joined, and got a volume, between the two lists.
            let after = node::names(&self.client).await?;
            orphans.retain(|orphan| !after.contains(&orphan.node));
        }
        let entries: Vec<Entry> = orphans.into_iter().map(|orphan| self.entry(orphan)).collect();
        let now = Instant::now();
        if self.watch.was_broken(began, now) {
            since.clear();
        }
        let clock = |entry: &Entry| {
            let uid = &entry.attachment.uid;
            let running = since.get(uid).filter(|(action, _)| *action == entry.action);
            (uid.clone(), running.copied().unwrap_or((entry.action, now)))
        };
        self.since = entries.iter().map(clock).collect();
        Ok(entries)
    }

    /// The entry's remaining grace. `None` if there is nothing to do, or the last scan missed it.
    pub fn due_in(&self, entry: &Entry) -> Option<Duration> {
        let (action, since) = self.since.get(&entry.attachment.uid)?;
        let pending = entry.state == State::Untouched && entry.action != Action::Report;
        (pending && *action == entry.action).then(|| self.grace.saturating_sub(since.elapsed()))
    }

    /// Takes the entry's action if it is due.
    pub async fn apply(&self, entry: &mut Entry) -> Result<(), ApiError> {
        if self.due_in(entry) != Some(Duration::ZERO) {
            return Ok(());
        }
        let action = entry.action;
        self.refresh(entry).await?;
        if entry.state != State::Untouched || entry.action != action {
            return Ok(());
        }
        let (client, orphan) = (&self.client, &entry.attachment);
        let foreign = judge::foreign_finalizers(orphan);
        let applied = match action {
            Action::Delete => attachment::delete(client, orphan).await?,
            Action::StripFinalizer => attachment::set_finalizers(client, orphan, &foreign).await?,
            Action::Report => false,
        };
        if applied {
            entry.state = State::Applied;
        }
        Ok(())
    }

    /// Reads the attachment and its Node again.
    pub async fn refresh(&self, entry: &mut Entry) -> Result<(), ApiError> {
        let current = attachment::get(&self.client, &entry.name).await?;
        match current.filter(|current| current.uid == entry.attachment.uid) {
            None => entry.state = State::Gone,
            Some(_) if node::exists(&self.client, &entry.node).await? => {
                entry.state = State::NodeIsBack;
            }
            Some(current) if entry.state == State::Untouched => *entry = self.entry(current),
            Some(current) => entry.reason = self.entry(current).reason,
        }
        Ok(())
    }

    fn entry(&self, attachment: Attachment) -> Entry {
        let (action, reason) = judge::judge(&attachment, &self.strippable);
        Entry {
            name: attachment.name.clone(),
            node: attachment.node.clone(),
            driver: attachment.driver.clone(),
            persistent_volume: attachment.persistent_volume.clone(),
            action,
            reason,
            state: State::Untouched,
            attachment,
        }
    }
}

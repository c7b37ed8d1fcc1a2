//! Keeps a cache of some objects current: list, watch, and list again after any error.
//!
//! One task does both in turn, so an older watch event can never undo a newer list.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use unmoor_core::model::backoff::Backoff;

use crate::cluster::client::list::Object;
use crate::cluster::{ApiError, ErrorKind, call};
use crate::{OwnedTask, spawn_owned};

/// A watch that outlasts its server-side timeout by this much is on a dead connection.
const OVERDUE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Timing {
    /// How long the server is asked to keep a watch open.
    watch_seconds: u32,
    retries: Backoff,
}

impl Timing {
    /// Outside a release. Agent and guard have two watches each: four requests in three minutes.
    pub const REST: Self = Self { watch_seconds: 180, retries: Backoff::millis(1000, 30_000) };
    pub const RELEASE: Self = Self { watch_seconds: 10, retries: Backoff::millis(100, 1000) };

    /// Exponential backoff with jitter, so that a cluster's agents do not all reconnect at once.
    pub fn retry_after(self, failures: u32) -> Duration {
        let full = self.retries.after(failures.saturating_add(1));
        let spread = (RandomState::new().hash_one(failures) % 500) as f64 / 1000.0;
        full.mul_f64(0.5 + spread)
    }
}

/// A set of objects to watch, and the cache that holds them.
pub trait Source: 'static {
    type Object: Object;

    /// The API, and the field selector that picks the objects.
    fn api(&self) -> (Api<Self::Object>, String);
    fn timing(&self) -> Timing;
    /// Whether to poll with lists instead of watching.
    fn polls(&self) -> bool {
        false
    }
    /// Replaces the cache, and returns the list's resource version.
    async fn list(&self) -> Result<String, ApiError>;
    fn apply(&self, object: Self::Object, exists: bool);
    fn failed(&self, error: &ApiError);

    /// Lists a source of one object. A get would not do: its version may be too old to watch from.
    async fn list_one(&self, doing: String) -> Result<(Option<Self::Object>, String), ApiError> {
        let (api, selector) = self.api();
        let mut list = call(doing, api.list(&ListParams::default().fields(&selector))).await?;
        Ok((list.items.pop(), list.metadata.resource_version.unwrap_or_default()))
    }
}

/// The number of a refresh, and the result of the latest list since that refresh.
type Listed = (u64, Result<(), ApiError>);

/// Keeps a [`Source`] current until the `Feed` is dropped.
pub struct Feed {
    asked: watch::Sender<u64>,
    answered: watch::Receiver<Listed>,
    paused: watch::Sender<bool>,
    _task: OwnedTask,
}

impl Feed {
    pub fn start(source: impl Source) -> Self {
        let (asked, mut rounds) = watch::channel(1);
        let (answer, answered) = watch::channel((0, Ok(())));
        let (paused, mut pauses) = watch::channel(false);
        let task = spawn_owned(async move {
            loop {
                let (round, is_paused) = (*rounds.borrow_and_update(), *pauses.borrow_and_update());
                tokio::select! {
                    biased;
                    asked = rounds.changed() => if asked.is_err() { return },
                    Ok(()) = pauses.changed() => {}
                    () = follow(&source, |it| drop(answer.send((round, it)))), if !is_paused => {}
                }
            }
        });
        Self { asked, answered, paused, _task: task }
    }

    /// Stops or resumes the watch. Resuming starts with a new list.
    pub fn set_paused(&self, is_paused: bool) {
        self.paused.send_replace(is_paused);
    }

    /// Cancels the current list or watch, which may be hanging, and resolves with the result of a
    /// list that began after this call.
    pub async fn refresh(&self) -> Result<(), ApiError> {
        self.asked.send_modify(|round| *round += 1);
        let round = *self.asked.borrow();
        match self.answered.clone().wait_for(|answer| answer.0 >= round).await {
            Ok(answer) => answer.1.clone(),
            Err(_) => Err(ApiError::other("refresh", "the watch has ended")),
        }
    }
}

async fn follow(source: &impl Source, answer: impl Fn(Result<(), ApiError>)) {
    let mut failures = 0;
    loop {
        let listed = source.list().await;
        answer(listed.as_ref().map(drop).map_err(Clone::clone));
        let error = match listed {
            Err(error) => error,
            Ok(_) if source.polls() => {
                sleep(source.timing().retries.longest()).await;
                continue;
            }
            Ok(mut version) => loop {
                let (timing, began) = (source.timing(), Instant::now());
                let ended = watch_once(source, &mut version).await;
                let lasted = began.elapsed() >= timing.retries.longest();
                if lasted {
                    failures = 0;
                }
                if let Err(error) = ended {
                    break error;
                }
                // A proxy that ends each watch at once must not cause a flood of them.
                if !lasted {
                    sleep(timing.retry_after(failures)).await;
                    failures = failures.saturating_add(1);
                }
            },
        };
        if error.kind() != ErrorKind::Expired {
            source.failed(&error);
        }
        sleep(source.timing().retry_after(failures)).await;
        failures = failures.saturating_add(1);
    }
}

/// Applies events until the server ends the watch, and leaves `version` where the next resumes.
async fn watch_once<S: Source>(source: &S, version: &mut String) -> Result<(), ApiError> {
    let ((api, selector), seconds) = (source.api(), source.timing().watch_seconds);
    let params = WatchParams::default().fields(&selector).timeout(seconds);
    let doing = format!("watch {}", api.resource_url().rsplit('/').next().unwrap_or_default());
    let failed = |error| ApiError::new(&doing, &error);
    let from = version.clone();
    let apply_all = async {
        let mut events = pin!(call(&doing, api.watch(&params, &from)).await?);
        while let Some(event) = events.next().await {
            // Load balancers reset idle connections. A real outage will fail the next watch.
            if matches!(event, Err(kube::Error::ReadEvents(_))) {
                break;
            }
            let event = event.map_err(failed)?;
            let exists = !matches!(event, WatchEvent::Deleted(_));
            match event {
                WatchEvent::Added(it) | WatchEvent::Modified(it) | WatchEvent::Deleted(it) => {
                    *version = it.resource_version().unwrap_or_default();
                    source.apply(it, exists);
                }
                WatchEvent::Bookmark(mark) => *version = mark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(failed(kube::Error::Api(status))),
            }
        }
        Ok(())
    };
    let limit = Duration::from_secs(seconds.into()) + OVERDUE;
    timeout(limit, apply_all).await.unwrap_or_else(|_| {
        Err(ApiError::because(ErrorKind::Unreachable, &doing, "the connection has gone silent"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_slow_down_to_a_bound() {
        assert!(Timing::REST.retry_after(0) <= Duration::from_secs(1));
        for failures in [5, 31, 32, u32::MAX] {
            let pause = Timing::REST.retry_after(failures).as_secs_f64();
            assert!((15.0..=30.0).contains(&pause), "{pause}");
            assert!(Timing::RELEASE.retry_after(failures) <= Duration::from_secs(1));
        }
    }
}

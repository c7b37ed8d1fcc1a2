//! Lets a task wait for a change in just the values that it reads.

use std::time::Duration;

use futures::stream::{self, LocalBoxStream, SelectAll, StreamExt};
use tokio::sync::watch;
use tokio::time::timeout;

use super::shutdown::ports::Systemd;
use super::shutdown::watch::ShutdownWatch;
use crate::cluster::live::Live;

/// Something whose changes a task can wait for.
pub trait Source {
    /// Yields once for each change from now on. Changes in quick succession may count as one.
    fn changes(&self) -> LocalBoxStream<'static, ()>;
}

fn changes_of<T: 'static>(receiver: watch::Receiver<T>) -> LocalBoxStream<'static, ()> {
    let next = async |mut receiver: watch::Receiver<T>| {
        receiver.changed().await.ok().map(|()| ((), receiver))
    };
    stream::unfold(receiver, next).boxed_local()
}

impl Source for Live {
    fn changes(&self) -> LocalBoxStream<'static, ()> {
        changes_of(self.subscribe())
    }
}

impl<S: Systemd> Source for ShutdownWatch<S> {
    fn changes(&self) -> LocalBoxStream<'static, ()> {
        changes_of(self.subscribe())
    }
}

/// Resolves once `condition`, which reads only `sources`, holds.
pub async fn until(sources: &[&dyn Source], condition: impl FnMut() -> bool) {
    Changes::of(sources).until(Changes::NO_LIMIT, condition).await;
}

/// A value that one task writes and others wait for.
#[derive(Default)]
pub struct Watched<T>(watch::Sender<T>);

impl<T: Clone> Watched<T> {
    pub fn new(value: T) -> Self {
        Self(watch::Sender::new(value))
    }

    pub fn get(&self) -> T {
        self.0.borrow().clone()
    }

    /// Wakes the readers, whether or not the value differs.
    pub fn replace(&self, value: T) {
        self.0.send_replace(value);
    }

    /// Wakes the readers only if the value differs.
    pub fn set(&self, value: T)
    where
        T: PartialEq,
    {
        if *self.0.borrow() != value {
            self.replace(value);
        }
    }
}

impl<T: 'static> Source for Watched<T> {
    fn changes(&self) -> LocalBoxStream<'static, ()> {
        changes_of(self.0.subscribe())
    }
}

/// The changes of several sources.
pub struct Changes(SelectAll<LocalBoxStream<'static, ()>>);

impl Changes {
    /// For a wait that only a change can end.
    pub const NO_LIMIT: Duration = Duration::from_secs(3600);

    pub fn of(sources: &[&dyn Source]) -> Self {
        // The endless stream keeps `wait` from spinning once every source has been dropped.
        let endless = stream::pending().boxed_local();
        Self(sources.iter().map(|source| source.changes()).chain([endless]).collect())
    }

    /// Returns at once if there was a change since it last returned.
    pub async fn wait(&mut self, limit: Duration) {
        let _ = timeout(limit, self.0.next()).await;
    }

    /// Tests `condition` on each change, and every `period` for what no source announces.
    pub async fn until(mut self, period: Duration, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.wait(period).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_a_new_value_of_a_named_source_ends_a_wait() {
        let (read, also_read, other) = (Watched::new(0), Watched::new(0), Watched::new(0));
        let mut changes = Changes::of(&[&read, &also_read]);
        let mut is_woken = || changes.wait(Changes::NO_LIMIT).now_or_never().is_some();
        other.set(1);
        read.set(0);
        assert!(!is_woken());
        read.set(1);
        assert!(is_woken() && !is_woken());
        also_read.replace(0);
        assert!(is_woken());
    }
}

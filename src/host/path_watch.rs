//! An inotify watch that wakes a release as soon as a file changes or a directory loses an entry.
//!
//! Events are only hints, never evidence. If the node is out of inotify watches or the disk hangs,
//! there are none, and the release finds the change on its next tick.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, Inotify, WatchDescriptor};
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::inotify;
use super::threads::Threads;
use crate::lock;

const ADDING_LIMIT: Duration = Duration::from_secs(2);
const CHANGES: AddWatchFlags = AddWatchFlags::IN_MODIFY
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_DELETE_SELF)
    .union(AddWatchFlags::IN_DONT_FOLLOW);

pub struct PathWatch {
    threads: Threads,
    events: Option<AsyncFd<OwnedFd>>,
    shared: Arc<Registrations>,
}

#[derive(Default)]
struct Registrations {
    wanted: Mutex<BTreeSet<PathBuf>>,
    /// Only the thread that adds watches takes this lock, since it may hang while holding it.
    watches: Mutex<BTreeSet<WatchDescriptor>>,
    added: Notify,
}

impl PathWatch {
    pub fn new(threads: Threads) -> Self {
        let events =
            inotify::open().inspect_err(|error| tracing::debug!(%error, "cannot use inotify"));
        Self { threads, events: events.ok().map(|it| it.1), shared: Arc::default() }
    }

    /// Replaces the set of watched paths, without blocking. No path may be inside a volume.
    pub fn follow(&self, paths: BTreeSet<PathBuf>) {
        let mut wanted = lock(&self.shared.wanted);
        let has_new = !paths.is_subset(&wanted);
        *wanted = paths;
        let Some(events) = self.events.as_ref().filter(|_| has_new) else { return };
        let Ok(copy) = events.get_ref().try_clone() else { return };
        let (threads, shared) = (self.threads.clone(), self.shared.clone());
        tokio::spawn(async move {
            let lent = shared.clone();
            let renew = move |inotify: BorrowedFd| lent.renew(inotify);
            match threads.run_on("path watch", ADDING_LIMIT, copy, renew).await {
                // Wake the caller: a change before the watch was added raised no event.
                Ok(()) => shared.added.notify_one(),
                Err(error) => tracing::debug!(%error, "cannot watch the pods' paths"),
            }
        });
    }

    /// Resolves when a path may have changed since it last resolved.
    pub async fn changed(&self) {
        tokio::select! {
            () = self.shared.added.notified() => {}
            Some(()) = self.next_events() => {}
        }
    }

    async fn next_events(&self) -> Option<()> {
        inotify::next_events(self.events.as_ref()?).await.ok().map(drop)
    }
}

impl Registrations {
    fn renew(&self, inotify: BorrowedFd) -> io::Result<()> {
        // SAFETY: this is a new copy of the inotify descriptor that `open` made.
        let inotify = unsafe { Inotify::from_owned_fd(inotify.try_clone_to_owned()?) };
        let wanted = lock(&self.wanted).clone();
        let mut watches = lock(&self.watches);
        // A path that has gone needs no watch, and cgroup v1 has no file to watch.
        let add = |path| inotify.add_watch::<PathBuf>(path, CHANGES).ok();
        let renewed: BTreeSet<_> = wanted.iter().filter_map(add).collect();
        for unwanted in watches.difference(&renewed) {
            // The kernel drops the watch of a deleted directory itself, but not of a cgroup.
            let _ = inotify.rm_watch(*unwanted);
        }
        *watches = renewed;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use futures::FutureExt;
    use tokio::time::timeout;

    use super::*;

    async fn hears(watch: &PathWatch) {
        timeout(Duration::from_secs(60), watch.changed()).await.expect("nothing was heard");
    }

    async fn is_quiet(watch: &PathWatch) -> bool {
        timeout(Duration::from_millis(50), watch.changed()).await.is_err()
    }

    #[tokio::test]
    async fn only_the_latest_paths_are_heard_and_a_missing_one_spoils_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let [absent, first, second] = ["a", "b", "c"].map(|name| directory.path().join(name));
        let watch = PathWatch::new(Threads::default());
        for file in [&first, &second] {
            fs::write(file, "populated 1").unwrap();
            watch.follow([absent.clone(), file.clone()].into());
            watch.shared.added.notified().await;
            while !is_quiet(&watch).await {}
            fs::write(file, "populated 0").unwrap();
            hears(&watch).await;
        }
        while !is_quiet(&watch).await {}
        fs::write(&first, "populated 1").unwrap();
        assert!(is_quiet(&watch).await);
    }

    #[tokio::test]
    async fn new_watches_ask_for_one_more_look_and_old_ones_for_none() {
        let directory = tempfile::tempdir().unwrap();
        let paths = BTreeSet::from([directory.path().to_owned()]);
        let watch = PathWatch::new(Threads::default());
        watch.follow(paths.clone());
        hears(&watch).await;
        watch.follow(paths);
        assert!(is_quiet(&watch).await);
    }

    #[tokio::test]
    async fn with_no_inotify_it_is_silent() {
        let watch = PathWatch { events: None, ..PathWatch::new(Threads::default()) };
        watch.follow([std::env::temp_dir()].into());
        assert_eq!(watch.changed().now_or_never(), None);
    }
}

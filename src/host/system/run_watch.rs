//! An inotify watch on the run directory, for changes by the other process. Events are only hints.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::inotify::AddWatchFlags;
use tokio::io::unix::AsyncFd;
use tokio::time::{sleep, timeout};

use super::RunDir;
use crate::host::inotify;

/// The polling interval on a node that is out of inotify instances.
const POLL: Duration = Duration::from_millis(100);

pub(crate) struct RunWatch {
    events: Option<AsyncFd<OwnedFd>>,
    has_just_heard: bool,
}

impl RunWatch {
    /// Wakes when one of these locks is dropped, or its holder dies.
    pub fn locks(run: &RunDir, names: &[&str]) -> Self {
        Self::new(names.iter().map(|name| run.touch(name)), AddWatchFlags::IN_CLOSE_WRITE)
    }

    /// Wakes when a file in the directory is written.
    pub fn files(run: &RunDir) -> Self {
        Self::new([run.path("")], AddWatchFlags::IN_MOVED_TO)
    }

    fn new(paths: impl IntoIterator<Item = PathBuf>, changes: AddWatchFlags) -> Self {
        let open = || {
            let (inotify, events) = inotify::open()?;
            paths.into_iter().try_for_each(|path| inotify.add_watch(&path, changes).map(drop))?;
            std::io::Result::Ok(events)
        };
        Self { events: open().ok(), has_just_heard: false }
    }

    /// Waits for a possible change, for `limit` at most.
    pub async fn changed(&mut self, limit: Duration) {
        let Some(events) = &self.events else { return sleep(POLL.min(limit)).await };
        // Check again soon: the kernel reports a dead process's close before it frees the lock.
        let limit = if self.has_just_heard { POLL.min(limit) } else { limit };
        self.has_just_heard = timeout(limit, inotify::next_events(events)).await.is_ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    async fn returns(watch: &mut RunWatch, within: Duration) -> bool {
        timeout(within, watch.changed(LONG)).await.is_ok()
    }

    #[tokio::test]
    async fn a_dropped_lock_and_a_written_file_are_heard_and_a_look_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let run = RunDir::at(directory.path());
        let (mut locks, mut files) = (RunWatch::locks(&run, &["lock"]), RunWatch::files(&run));
        let held = run.try_lock("lock").unwrap();
        assert!(run.is_locked("lock"));
        assert!(!returns(&mut locks, POLL * 2).await && !returns(&mut files, POLL * 2).await);
        drop(held);
        assert!(returns(&mut locks, LONG / 60).await);
        run.write("file", "text").unwrap();
        assert!(returns(&mut files, LONG / 60).await);
    }

    #[tokio::test]
    async fn with_nothing_to_watch_it_polls() {
        assert!(returns(&mut RunWatch::files(&RunDir::at("/dev/null/run")), LONG / 60).await);
    }
}

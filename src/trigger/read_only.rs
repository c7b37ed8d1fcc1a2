//! Finds a filesystem that has stopped taking writes, by writing to it. The mount table cannot
//! tell: after an error, ext4 and XFS may go on saying `rw`.
//!
//! Only a refusal that repeats, or a hang that lasts, is a fault. A full disk is not.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use nix::libc;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::host::{Threads, mountinfo};

const EVERY: Duration = Duration::from_secs(2);
/// How soon a first refusal is checked by a second.
const CONFIRM_AFTER: Duration = Duration::from_millis(500);
const REFUSALS_FOR_FAULT: u32 = 2;
/// A write that has taken this long is worth a warning.
const SLOW: Duration = Duration::from_secs(10);
const LOGS: &str = "/var/log/pods";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// Why the node cannot write, naming the device.
    pub fault: Option<String>,
    /// Trouble that is no reason to empty the node.
    pub warning: Option<String>,
    /// The slowest of the latest writes, finished or not.
    pub latency: Duration,
}

/// Probes until it is dropped.
pub struct Probe {
    state: watch::Receiver<State>,
    logs_wanted: watch::Sender<bool>,
    task: JoinHandle<()>,
}

impl Probe {
    pub fn start(directories: Vec<PathBuf>, hung_after: Duration) -> Self {
        let (sender, state) = watch::channel(State::default());
        let (logs_wanted, wanted) = watch::channel(false);
        let task = tokio::spawn(async move {
            let board = Board {
                states: std::sync::Mutex::new(vec![State::default(); directories.len() + 1]),
                sender,
            };
            let logs = (PathBuf::from(LOGS), Some(wanted));
            let targets = directories.into_iter().map(|path| (path, None)).chain([logs]);
            join_all(targets.enumerate().map(|(at, (directory, wanted))| {
                let board = &board;
                Target { directory, wanted, hung_after }.run(move |state| board.post(at, state))
            }))
            .await;
        });
        Self { state, logs_wanted, task }
    }

    /// Hears the state after every probe.
    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.state.clone()
    }

    /// Probes the pods' logs too, to confirm or refute another detector's report.
    pub fn check_logs(&self, wanted: bool) {
        self.logs_wanted.send_if_modified(|now| std::mem::replace(now, wanted) != wanted);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Each directory's state, and the worst of them for the subscribers.
struct Board {
    states: std::sync::Mutex<Vec<State>>,
    sender: watch::Sender<State>,
}

impl Board {
    fn post(&self, at: usize, state: State) {
        let Ok(mut states) = self.states.lock() else { return };
        if let Some(old) = states.get_mut(at) {
            *old = state;
        }
        self.sender.send_replace(State {
            fault: states.iter().find_map(|state| state.fault.clone()),
            warning: states.iter().find_map(|state| state.warning.clone()),
            latency: states.iter().map(|state| state.latency).max().unwrap_or_default(),
        });
    }
}

struct Target {
    directory: PathBuf,
    /// Set for a directory that is probed only on demand, and may be read-only by design.
    wanted: Option<watch::Receiver<bool>>,
    hung_after: Duration,
}

impl Target {
    async fn run(mut self, post: impl Fn(State)) {
        let threads = Threads::default();
        let mut judge = Judge::new(self.hung_after);
        let mut place = None;
        loop {
            if !self.is_due(&threads).await {
                if std::mem::replace(&mut judge, Judge::new(self.hung_after)).has_probed {
                    post(State::default());
                }
                sleep(EVERY).await;
                if let Some(wanted) = &mut self.wanted {
                    let _ = wanted.wait_for(|is_wanted| *is_wanted).await;
                }
                continue;
            }
            let (directory, began) = (self.directory.clone(), Instant::now());
            let write = threads.run("probe", Duration::MAX, move || write_to(&directory));
            let mut write = std::pin::pin!(write);
            loop {
                let outcome = timeout(EVERY, &mut write).await.ok();
                let mut state = judge.hear(outcome.as_ref(), began.elapsed());
                for trouble in [&mut state.fault, &mut state.warning].into_iter().flatten() {
                    if place.is_none() {
                        place = self.mount(&threads).await.map(|mount| mount.source);
                    }
                    let device = place.as_deref().unwrap_or("a disk");
                    *trouble = format!("{device} ({}) {trouble}", self.directory.display());
                }
                post(state);
                if outcome.is_some() {
                    break;
                }
            }
            sleep(if judge.refusals == 1 { CONFIRM_AFTER } else { EVERY }).await;
        }
    }

    async fn is_due(&self, threads: &Threads) -> bool {
        let Some(wanted) = &self.wanted else { return true };
        let is_wanted = *wanted.borrow();
        is_wanted && self.mount(threads).await.is_some_and(|mount| !mount.read_only)
    }

    async fn mount(&self, threads: &Threads) -> Option<mountinfo::Mount> {
        let mounts = threads.run("mounts", SLOW, mountinfo::read).await.ok()?;
        let mut mount = mountinfo::containing(&mounts, &self.directory)?.clone();
        // The kernel's name for a root that it mounted itself.
        if mount.source == "/dev/root"
            && let Ok(device) = fs::read_link(format!("/sys/dev/block/{}", mount.dev))
        {
            mount.source = format!("/dev/{}", device.file_name()?.display());
        }
        Some(mount)
    }
}

/// Turns one directory's run of outcomes into a state.
struct Judge {
    hung_after: Duration,
    refusals: u32,
    fault: Option<String>,
    has_probed: bool,
}

impl Judge {
    fn new(hung_after: Duration) -> Self {
        Self { hung_after, refusals: 0, fault: None, has_probed: false }
    }

    /// `outcome` is None while the write is still in flight.
    fn hear(&mut self, outcome: Option<&io::Result<()>>, latency: Duration) -> State {
        self.has_probed = true;
        let mut warning = None;
        match outcome {
            Some(Err(error)) if is_refusal(error) => {
                self.refusals = self.refusals.saturating_add(1);
                if self.refusals >= REFUSALS_FOR_FAULT {
                    self.fault = Some(format!("refuses writes: {error}"));
                }
            }
            Some(result) => {
                (self.refusals, self.fault) = (0, None);
                warning = result.as_ref().err().map(|error| format!("failed a write: {error}"));
            }
            None if latency >= self.hung_after => {
                let limit = humantime::format_duration(self.hung_after);
                self.fault.get_or_insert(format!("has not finished a write in {limit}"));
            }
            None => warning = (latency >= SLOW).then(|| "is slow to take a write".to_owned()),
        }
        State { fault: self.fault.clone(), warning, latency }
    }
}

/// `EUCLEAN` is how ext4 and XFS report that they are corrupt.
fn is_refusal(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EROFS | libc::EIO | libc::EUCLEAN))
}

/// Leaves no file behind.
fn write_to(directory: &Path) -> io::Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    let mut file = match options.clone().custom_flags(libc::O_TMPFILE).open(directory) {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::IsADirectory) => {
            let path = directory.join(".unmoor-probe");
            let file = options.create(true).custom_flags(libc::O_NOFOLLOW).open(&path)?;
            fs::remove_file(path)?;
            file
        }
        file => file?,
    };
    file.write_all(b"unmoor\n")?;
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HUNG_AFTER: Duration = Duration::from_secs(300);

    /// Whether each outcome in turn leaves a fault. 0 is a success.
    fn faults<const N: usize>(errors: [i32; N]) -> [bool; N] {
        let mut judge = Judge::new(HUNG_AFTER);
        errors.map(|errno| {
            let outcome =
                if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) };
            judge.hear(Some(&outcome), Duration::ZERO).fault.is_some()
        })
    }

    #[test]
    fn two_refusals_in_a_row_are_a_fault_and_one_success_clears_it() {
        assert_eq!(
            faults([libc::EIO, 0, libc::EROFS, libc::EIO, 0]),
            [false, false, false, true, false]
        );
    }

    #[test]
    fn a_full_or_forbidden_disk_is_never_a_fault() {
        for errno in [libc::ENOSPC, libc::EDQUOT, libc::EACCES, libc::ENOENT] {
            assert_eq!(faults([errno; 3]), [false; 3]);
        }
    }

    #[test]
    fn a_stall_is_a_warning_until_it_has_lasted() {
        let mut judge = Judge::new(HUNG_AFTER);
        let stalled = judge.hear(None, HUNG_AFTER - EVERY);
        assert!(stalled.fault.is_none() && stalled.warning.is_some());
        assert!(judge.hear(None, HUNG_AFTER).fault.is_some());
        assert_eq!(judge.hear(Some(&Ok(())), HUNG_AFTER).fault, None);
    }
}

//! Replaces the guard's program in place. The unit stays active and the delay lock stays held, so
//! the node is never unguarded.

use std::convert::Infallible;
use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::Context as _;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SigSet, Signal};

use super::BINARY;
use crate::host::system::{self, RunDir};

/// Any read from a disk is uninterruptible for a moment.
const LOOKS: u32 = 10;
const PAUSE: Duration = Duration::from_millis(50);

fn caught() -> SigSet {
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect()
}

/// The kernel has [`exec`] wait for every other thread to end. With one that is stuck, the guard
/// would hang there, holding its lock.
pub async fn is_possible() -> bool {
    for _ in 0..LOOKS {
        if !system::has_stuck_thread() {
            return true;
        }
        tokio::time::sleep(PAUSE).await;
    }
    false
}

/// Returns only if it fails.
pub fn exec(run: &RunDir, lock: Option<OwnedFd>) -> anyhow::Result<Infallible> {
    let program = CString::new(run.path(BINARY).into_os_string().into_vec())?;
    let mut arguments = vec![program.clone(), c"guard".into()];
    if let Some(lock) = &lock {
        fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
        arguments.push(CString::new(format!("--inherited-lock={}", lock.as_raw_fd()))?);
    }
    // Or one would end the new program before it has its handlers.
    caught().thread_block()?;
    let failed = nix::unistd::execv(&program, &arguments);
    admit_signals()?;
    failed.context("cannot load the new program")
}

/// Delivers the signals that waited during [`exec`].
pub fn admit_signals() -> anyhow::Result<()> {
    Ok(caught().thread_unblock()?)
}

/// Takes over the lock that [`exec`] passed on. To be called before anything else is opened.
pub fn adopt(lock: RawFd) -> Option<OwnedFd> {
    let kind = std::fs::metadata(format!("/proc/self/fd/{lock}")).ok()?.file_type();
    // logind hands out a pipe; later versions may use a socket.
    if lock <= 2 || !(kind.is_fifo() || kind.is_socket()) {
        return None;
    }
    // SAFETY: it is open and no standard stream, and this program has opened nothing yet.
    let lock = unsafe { OwnedFd::from_raw_fd(lock) };
    fcntl(&lock, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
    Some(lock)
}

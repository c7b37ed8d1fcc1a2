//! Mount namespaces. Each is entered on a short-lived thread, so unmoor never stays in one.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;

use super::cached::{open_cached, stat_cached_at};
use super::mountinfo::{self, Filter, Mount};
use super::threads::STACK_BYTES;

#[derive(Clone, Debug)]
pub struct Namespace {
    pub inode: u64,
    /// The namespace files to `setns` into, in order, to get there. Empty for our own namespace.
    pub way: Vec<PathBuf>,
}

/// Reads from the mount table of the namespace that the thread is in.
pub type Table<'a> = &'a dyn Fn(Filter) -> io::Result<Vec<Mount>>;

/// The inode in a name such as `mnt:[4026531841]`.
pub fn inode_in(name: &Path) -> Option<u64> {
    name.to_str()?.strip_prefix("mnt:[")?.strip_suffix(']')?.parse().ok()
}

/// Uses a cached lookup if it can, since the path to a bind mount may cross a dead share.
fn handle_at(path: &Path) -> io::Result<OwnedFd> {
    let plain = || Ok(open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?);
    if path.starts_with("/proc") {
        return plain();
    }
    match open_cached(path) {
        Err(error) if error.kind() == ErrorKind::Unsupported => plain(),
        opened => opened,
    }
}

impl Namespace {
    pub fn own() -> io::Result<Self> {
        Ok(Self { inode: std::fs::metadata("/proc/thread-self/ns/mnt")?.ino(), way: Vec::new() })
    }

    pub fn is_own(&self) -> bool {
        self.way.is_empty()
    }

    /// Runs `work` inside the namespace. Fails with `ENOENT` if `way` no longer leads to it.
    pub fn visit<T: Send>(
        &self,
        work: impl FnOnce(Table) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        if self.is_own() {
            return work(&mountinfo::select);
        }
        let visit = || {
            // Open this before entering: the namespace need not have a /proc.
            let myself = File::open("/proc/thread-self")?;
            let read = |name: &str| {
                openat(&myself, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())
            };
            let nsfs = stat_cached_at(&myself, "ns/mnt")?.filesystem;
            unshare(CloneFlags::CLONE_FS)?;
            for (hops_left, path) in (0..self.way.len()).rev().zip(&self.way) {
                // The path may name another file by now, even one that blocks when opened.
                let handle = handle_at(path)?;
                let file = stat_cached_at(&handle, "").unwrap_or_default();
                if file.filesystem != nsfs || (hops_left == 0 && file.inode != self.inode) {
                    return Err(Errno::ENOENT.into());
                }
                match setns(read(&format!("fd/{}", handle.as_raw_fd()))?, CloneFlags::CLONE_NEWNS) {
                    // The file is a namespace, but not a mount namespace.
                    Err(Errno::EINVAL) => return Err(Errno::ENOENT.into()),
                    entered => entered?,
                }
            }
            work(&|keep| mountinfo::select_from(read("mountinfo")?.into(), keep))
        };
        on_own_thread(visit)
    }
}

/// Runs work that changes its thread's namespace on a new thread, and waits for it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let visitor = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        visitor.join().unwrap_or_else(|_| Err(io::Error::other("the visit failed")))
    })
}

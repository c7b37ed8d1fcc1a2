//! Mount namespaces: entered on a thread that ends with the visit, so we never stay in one.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;

use super::mountinfo::{self, Mount};
use super::threads::STACK_BYTES;

#[derive(Clone, Debug)]
pub struct Namespace {
    pub inode: u64,
    /// The files to enter one after the other. Empty for our own namespace.
    pub way: Vec<PathBuf>,
}

/// Reads the mount table of the namespace that the thread is in.
pub type Table<'a> = &'a dyn Fn() -> io::Result<Vec<Mount>>;

/// The inode in a name such as `mnt:[4026531841]`.
pub fn inode_in(name: &Path) -> Option<u64> {
    name.to_str()?.strip_prefix("mnt:[")?.strip_suffix(']')?.parse().ok()
}

impl Namespace {
    pub fn own() -> io::Result<Self> {
        Ok(Self { inode: std::fs::metadata("/proc/thread-self/ns/mnt")?.ino(), way: Vec::new() })
    }

    pub fn is_own(&self) -> bool {
        self.way.is_empty()
    }

    /// Fails with `ENOENT` when the way no longer leads to it.
    pub fn visit<T: Send>(
        &self,
        work: impl FnOnce(Table) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        if self.is_own() {
            return work(&mountinfo::read);
        }
        let visit = || {
            // The namespace need not have a /proc.
            let myself = File::open("/proc/thread-self")?;
            unshare(CloneFlags::CLONE_FS)?;
            for (hops_left, path) in (0..self.way.len()).rev().zip(&self.way) {
                let is_namespace = |name: PathBuf| inode_in(&name).is_some();
                // The descriptor's number may have been reused, for a file that blocks when opened.
                if !std::fs::read_link(path).map_or(true, is_namespace) {
                    return Err(Errno::ENOENT.into());
                }
                let handle = File::open(path)?;
                if hops_left == 0 && handle.metadata()?.ino() != self.inode {
                    return Err(Errno::ENOENT.into());
                }
                setns(handle, CloneFlags::CLONE_NEWNS)?;
            }
            work(&|| {
                let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
                mountinfo::read_from(openat(&myself, "mountinfo", flags, Mode::empty())?.into())
            })
        };
        thread::scope(|scope| {
            let visitor =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, visit)?;
            visitor.join().unwrap_or_else(|_| Err(io::Error::other("the visit failed")))
        })
    }
}

//! Identifies a filesystem through a mount that is in no mount table, as after a lazy unmount.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::sys::statfs::{self, FsType, fstatfs};

use super::watchdog;
use crate::host::cached::stat_cached_at;
use crate::host::mountinfo::Dev;
use crate::host::source::{Tree, fsid};

/// The types that a node mounts and unmounts all the time.
const COMMON: [(FsType, &str); 7] = [
    (statfs::BTRFS_SUPER_MAGIC, "btrfs"),
    (statfs::CGROUP2_SUPER_MAGIC, "cgroup2"),
    (statfs::DEVPTS_SUPER_MAGIC, "devpts"),
    (statfs::OVERLAYFS_SUPER_MAGIC, "overlay"),
    (statfs::PROC_SUPER_MAGIC, "proc"),
    (statfs::SYSFS_MAGIC, "sysfs"),
    (statfs::TMPFS_MAGIC, "tmpfs"),
];

/// A `/proc` link to a file on a detached mount, and the device number that `stat` gave for it.
#[derive(Clone, Debug)]
pub struct Sample {
    pub dev: Dev,
    pub link: PathBuf,
}

pub struct Detached {
    /// Its type, if that is a common one.
    pub kind: Option<&'static str>,
    pub fsid: u64,
}

impl Sample {
    /// Calls `statfs` in a child process, since that may wait for the file's server.
    pub fn describe(&self) -> Option<Detached> {
        let link = CString::new(self.link.as_os_str().as_bytes()).ok()?;
        let ask = || {
            let file = open(&*link, OFlag::O_PATH, Mode::empty())?;
            // The descriptor's number may have been reused since.
            match stat_cached_at(&file, c"") {
                Ok(now) if now.filesystem == Some(self.dev) => fstatfs(&file),
                _ => Err(Errno::ENOENT),
            }
        };
        // SAFETY: `ask` makes system calls only, and their errors are plain numbers.
        let found = unsafe { watchdog::in_child(ask) }.ok()?;
        let kind = COMMON.iter().find(|it| it.0 == found.filesystem_type()).map(|it| it.1);
        Some(Detached { kind, fsid: fsid(&found) })
    }
}

impl Detached {
    /// Whether it is the tree's filesystem, if that can be told.
    pub fn is(&self, tree: &Tree) -> Option<bool> {
        let is_common = COMMON.iter().any(|it| it.1 == tree.kind);
        let differs = match self.kind {
            Some(kind) => kind != tree.kind && (is_common || tree.is_remote()),
            None => is_common,
        };
        if differs { Some(false) } else { tree.signature.map(|noted| noted.fsid == self.fsid) }
    }
}

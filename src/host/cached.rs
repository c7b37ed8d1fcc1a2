//! Looks at files through the kernel's caches alone, since their disk or server may be dead.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::libc;
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::mountinfo::Dev;

/// A file's attributes, as far as the kernel has them cached.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cached {
    pub filesystem: Option<Dev>,
    /// Known from Linux 5.8.
    pub mount_id: Option<u32>,
    pub inode: u64,
    /// The device number, if the file is a block device node.
    pub node: Option<Dev>,
    /// The device number, if the file is a character device node.
    pub character: Option<Dev>,
}

/// A `stat` that does not contact the file's server, which might be dead. The path lookup may.
pub fn stat_cached(path: &Path) -> io::Result<Cached> {
    stat_cached_at(AT_FDCWD, path)
}

/// Like [`stat_cached`], relative to a directory. An empty path means the descriptor itself.
pub fn stat_cached_at(at: impl AsFd, path: impl rustix::path::Arg) -> io::Result<Cached> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
    let found = statx(at, path, flags, StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID)?;
    let device = |kind| {
        (u32::from(found.stx_mode) & libc::S_IFMT == kind)
            .then_some(Dev(found.stx_rdev_major, found.stx_rdev_minor))
    };
    let has_mount_id = found.stx_mask & StatxFlags::MNT_ID.bits() != 0;
    Ok(Cached {
        filesystem: Some(Dev(found.stx_dev_major, found.stx_dev_minor)),
        mount_id: u32::try_from(found.stx_mnt_id).ok().filter(|_| has_mount_id),
        inode: found.stx_ino,
        node: device(libc::S_IFBLK),
        character: device(libc::S_IFCHR),
    })
}

/// Resolves an absolute path from the dentry cache alone, which has every open file. Fails with
/// `WouldBlock` if that needs a disk or a server, and with `Unsupported` before Linux 5.12.
pub fn open_cached(path: &Path) -> io::Result<OwnedFd> {
    let cached = ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED);
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(cached);
    // Retry, since a mount or an unmount anywhere on the machine makes an attempt fail.
    for _ in 0..4 {
        match openat2(AT_FDCWD, path, how) {
            Err(Errno::EAGAIN) => {}
            Err(Errno::ENOSYS | Errno::EINVAL) => return Err(io::ErrorKind::Unsupported.into()),
            opened => return Ok(opened?),
        }
    }
    Err(Errno::EAGAIN.into())
}

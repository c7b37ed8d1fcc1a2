//! Reading `/proc`, `/sys` and `/run`, where an entry may vanish at any moment.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::libc;
use rustix::fs::{AtFlags, StatxFlags, statx};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mountinfo::Dev;

const SMALL_FILE: usize = 1000;

/// Turns "it is not there (any more)" into `None`. Every other error is a missing reading.
pub fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    const ABSENT: [i32; 5] = [libc::ENOENT, libc::ENOTDIR, libc::ESRCH, libc::ENODEV, libc::ENXIO];
    let is_absent = |error: &io::Error| error.raw_os_error().is_some_and(|it| ABSENT.contains(&it));
    if result.as_ref().is_err_and(is_absent) { Ok(None) } else { result.map(Some) }
}

/// Whether the kernel gets there within this many looks. It blocks.
pub fn within(
    looks: u32,
    pause: Duration,
    is_so: impl Fn() -> io::Result<bool>,
) -> io::Result<bool> {
    for _ in 0..looks {
        if is_so()? {
            return Ok(true);
        }
        std::thread::sleep(pause);
    }
    Ok(false)
}

/// Puts what was being done in front of an error.
pub fn about(subject: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{subject}: {error}"))
}

/// The names in a directory; none if it does not exist.
pub fn names(directory: impl AsRef<Path>) -> io::Result<Vec<String>> {
    let list = || {
        fs::read_dir(&directory)?
            .filter_map(|entry| entry.map(|entry| entry.file_name().into_string().ok()).transpose())
            .collect()
    };
    Ok(present(list())?.unwrap_or_default())
}

pub fn numbered(directory: impl AsRef<Path>) -> io::Result<Vec<u32>> {
    Ok(names(directory)?.iter().filter_map(|name| name.parse().ok()).collect())
}

/// A small file's text, without the final newline.
pub fn text(path: impl AsRef<Path>) -> io::Result<Option<String>> {
    // `fs::read` goes by the size, which these files do not tell, and then reads 32 bytes at a time.
    let mut bytes = Vec::with_capacity(SMALL_FILE);
    let read = File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    Ok(present(read)?.map(|_| String::from_utf8_lossy(&bytes).trim_end_matches('\n').to_owned()))
}

/// Writes to a file of the kernel's, and never creates one.
pub fn set(file: &Path, value: &str) -> io::Result<()> {
    fs::OpenOptions::new().write(true).open(file)?.write_all(value.as_bytes())
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub fn store(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(value)?, 0o600)
}

/// A reader sees the old content or the new, whenever the writer is killed. A directory that has
/// to be made is as private as the file.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{}~", std::process::id()));
    let write = || {
        if let Some(parent) = path.parent() {
            DirBuilder::new().recursive(true).mode(mode | (mode & 0o444) >> 2).create(parent)?;
        }
        let file = File::options().write(true).create(true).truncate(true).mode(mode).open(&draft);
        file?.write_all(bytes)?;
        fs::rename(&draft, path)
    };
    let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
    written.map_err(about(format!("cannot write {}", path.display())))
}

/// What the kernel already knows of a file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cached {
    pub filesystem: Option<Dev>,
    /// Known from Linux 5.8.
    pub mount_id: Option<u32>,
    pub inode: u64,
    /// The block device that it stands for.
    pub node: Option<Dev>,
    /// The character device that it stands for.
    pub character: Option<Dev>,
}

/// A `stat` that asks no file server, which might be dead. The way to the file may ask one.
pub fn stat_cached(path: &Path) -> io::Result<Cached> {
    stat_cached_at(AT_FDCWD, path)
}

/// The same, below a directory. An empty path stands for the descriptor itself.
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

/// Follows an absolute path through the kernel's cache of names alone, which has every file that
/// is open. It fails with `WouldBlock` where a disk or a server would have to be asked, and with
/// `Unsupported` before Linux 5.12.
pub fn open_cached(path: &Path) -> io::Result<OwnedFd> {
    let cached = ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED);
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(cached);
    // A mount or an unmount anywhere on the machine spoils an attempt.
    for _ in 0..4 {
        match openat2(AT_FDCWD, path, how) {
            Err(Errno::EAGAIN) => {}
            Err(Errno::ENOSYS | Errno::EINVAL) => return Err(io::ErrorKind::Unsupported.into()),
            opened => return Ok(opened?),
        }
    }
    Err(Errno::EAGAIN.into())
}

/// The value of a line such as `mnt_id:  25` in a file of `/proc`.
pub fn field<T: std::str::FromStr>(text: &str, name: &str) -> Option<T> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.trim().parse().ok()
}

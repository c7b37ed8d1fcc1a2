//! The kernel's mount table. A read never misses a mount that existed throughout the read.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::files::about;

const OWN_TABLE: &str = "/proc/thread-self/mountinfo";

/// A device number: major and minor.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    derive_more::Display,
)]
#[display("{_0}:{_1}")]
pub struct Dev(pub u32, pub u32);

impl Dev {
    pub fn parse(text: &str, radix: u32) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self(u32::from_str_radix(major, radix).ok()?, u32::from_str_radix(minor, radix).ok()?))
    }

    pub fn from_raw(number: u64) -> Self {
        Self(libc::major(number), libc::minor(number))
    }

    /// Whether the kernel made the number up, for a filesystem that has no single device. Such a
    /// number is reused once the filesystem is gone.
    pub fn is_anonymous(self) -> bool {
        self.0 == 0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    pub id: u32,
    pub parent: u32,
    pub dev: Dev,
    /// The directory of the filesystem that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    /// The mount's own flag, which a filesystem error does not set.
    pub read_only: bool,
    pub kind: String,
    pub source: String,
    /// An overlay's `upperdir`.
    pub upper: Option<PathBuf>,
    /// An overlay's options as the kernel prints them. Few callers need them parsed.
    pub overlay_options: Box<[u8]>,
}

impl Mount {
    /// Whether touching it may wait for a server.
    pub fn is_remote(&self) -> bool {
        const LOCAL: [&str; 6] = ["btrfs", "devtmpfs", "overlay", "rootfs", "tmpfs", "zfs"];
        self.dev.is_anonymous() && !LOCAL.contains(&self.kind.as_str())
    }

    /// Whether `stat` reports a different device number for its files than the mount table does.
    pub fn renumbers(&self) -> bool {
        matches!(self.kind.as_str(), "bcachefs" | "btrfs" | "ceph" | "overlay")
    }

    /// The files, directories or device behind a mount whose device number does not show them. The
    /// paths are as given to `mount`, and the writable layer comes first.
    pub fn layers(&self) -> Vec<PathBuf> {
        if matches!(self.kind.as_str(), "btrfs" | "ecryptfs" | "erofs") && self.dev.is_anonymous() {
            return vec![self.source.clone().into()];
        }
        let (mut upper, mut lower) = (Vec::new(), Vec::new());
        for option in self.overlay_options.split(|byte| *byte == b',') {
            let mut parts = option.splitn(2, |byte| *byte == b'=');
            match (parts.next(), parts.next()) {
                // `workdir` is skipped: it is always on the same mount as `upperdir`.
                (Some(b"upperdir"), Some(value)) => upper.extend(directories(value, None)),
                (Some(b"lowerdir"), Some(value)) => lower.extend(directories(value, Some(b':'))),
                (Some(b"lowerdir+" | b"datadir+"), Some(value)) => lower.push(path(value)),
                _ => {}
            }
        }
        upper.into_iter().chain(lower).collect()
    }
}

/// Splits an overlayfs option, which has its own backslash escapes inside the table's octal ones.
fn directories(value: &[u8], separator: Option<u8>) -> Vec<PathBuf> {
    let (mut all, mut name) = (Vec::new(), Vec::new());
    let mut bytes = unescape(value).into_iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => name.extend(bytes.next()),
            _ if Some(byte) == separator => all.push(std::mem::take(&mut name)),
            _ => name.push(byte),
        }
    }
    let named = all.into_iter().chain([name]).filter(|name| !name.is_empty());
    named.map(|name| OsString::from_vec(name).into()).collect()
}

/// Says which mounts to keep. It may be called twice for the same mount.
pub type Filter<'a> = &'a mut dyn FnMut(&Mount) -> bool;

/// This thread's mount table.
pub fn read() -> io::Result<Vec<Mount>> {
    select(&mut |_| true)
}

/// The mounts in this thread's table that `keep` accepts.
pub fn select(keep: Filter) -> io::Result<Vec<Mount>> {
    let table = File::open(OWN_TABLE).and_then(|file| select_from(file, keep));
    table.map_err(about("cannot read the mount table"))
}

/// Before Linux 5.8, a read that overlaps a change can skip a line. Retrying until the table is
/// stable may never end, so it is read just once more, and a mount counts if either pass has it.
pub fn select_from(mut file: File, keep: Filter) -> io::Result<Vec<Mount>> {
    let has_changed = |file: &File| {
        poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO).map(|n| n > 0)
    };
    let mut mounts = Vec::new();
    each_line(BufReader::new(&file), |mount| mounts.extend(keep(&mount).then_some(mount)))?;
    if !has_changed(&file)? {
        return Ok(mounts);
    }
    file.rewind()?;
    let first: HashMap<u32, usize> = mounts.iter().zip(0..).map(|(it, at)| (it.id, at)).collect();
    let mut again = vec![false; mounts.len()];
    each_line(BufReader::new(&file), |mount| match first.get(&mount.id) {
        Some(at) if mounts[*at] == mount => again[*at] = true,
        _ => mounts.extend(keep(&mount).then_some(mount)),
    })?;
    if !has_changed(&file)? {
        let mut again = again.into_iter();
        mounts.retain(|_| again.next().unwrap_or(true));
    }
    Ok(mounts)
}

fn each_line(mut table: impl BufRead, mut take: impl FnMut(Mount)) -> io::Result<()> {
    let malformed = |line: &[u8]| format!("malformed line {:?}", String::from_utf8_lossy(line));
    let mut buffer = Vec::new();
    while table.read_until(b'\n', &mut buffer)? > 0 {
        let line = buffer.strip_suffix(b"\n").unwrap_or(&buffer);
        if !line.is_empty() {
            take(parse_line(line).ok_or_else(|| io::Error::other(malformed(line)))?);
        }
        buffer.clear();
    }
    Ok(())
}

pub fn parse(table: &[u8]) -> io::Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    each_line(table, |mount| mounts.push(mount)).map(|()| mounts)
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ');
    let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let parent = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let dev = Dev::parse(str::from_utf8(fields.next()?).ok()?, 10)?;
    let root = fields.next()?;
    let root = path(root.strip_suffix(b"//deleted").unwrap_or(root));
    let point = path(fields.next()?);
    let read_only = fields.next()?.starts_with(b"ro");
    fields.find(|field| *field == b"-")?;
    let kind = String::from_utf8_lossy(&unescape(fields.next()?)).into_owned();
    let source = String::from_utf8_lossy(&unescape(fields.next()?)).into_owned();
    let options = fields.next()?;
    let upper = options.split(|it| *it == b',').find_map(|it| it.strip_prefix(b"upperdir="));
    let upper = upper.map(path);
    let overlay_options = if kind == "overlay" { options.into() } else { Box::default() };
    Some(Mount { id, parent, dev, root, point, read_only, kind, source, upper, overlay_options })
}

/// Decodes a path that has the kernel's octal escapes.
pub fn path(field: &[u8]) -> PathBuf {
    OsString::from_vec(unescape(field)).into()
}

fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return bytes,
        };
    }
}

/// The mount that a path without symbolic links lies on.
pub fn containing<'a, M: Borrow<Mount>>(
    mounts: impl IntoIterator<Item = &'a M>,
    path: &Path,
) -> Option<&'a M> {
    let above = mounts.into_iter().filter(|mount| path.starts_with(&(*mount).borrow().point));
    above.max_by_key(|mount| (*mount).borrow().point.as_os_str().len())
}

/// Watches the mount table for changes, without polling.
pub struct MountWatch(AsyncFd<File>);

impl MountWatch {
    pub fn new() -> io::Result<Self> {
        // SAFETY: a `File` keeps its one descriptor open, and nothing else has access to this one.
        let register =
            |file| Ok(unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }?);
        File::open(OWN_TABLE)
            .and_then(register)
            .map(Self)
            .map_err(about("cannot watch the mount table"))
    }

    /// Resolves when the table has changed since it last resolved.
    pub async fn changed(&self) {
        match self.0.ready(Interest::PRIORITY).await {
            Ok(mut ready) => ready.clear_ready(),
            // The tokio runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }
}

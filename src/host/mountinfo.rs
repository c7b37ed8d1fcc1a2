//! The kernel's mount table. It is read whole and consistent, or not at all.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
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
const READ_ATTEMPTS: usize = 50;

/// A device number: major and minor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dev(pub u32, pub u32);

impl Dev {
    pub fn parse(text: &str, radix: u32) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self(u32::from_str_radix(major, radix).ok()?, u32::from_str_radix(minor, radix).ok()?))
    }

    pub fn from_raw(number: u64) -> Self {
        Self(libc::major(number), libc::minor(number))
    }

    /// Made up by the kernel for a filesystem that has no one device, and reused after it.
    pub fn is_anonymous(self) -> bool {
        self.0 == 0
    }
}

impl fmt::Display for Dev {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0, self.1)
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
    /// Where an overlay keeps what is written to it.
    pub upper: Option<PathBuf>,
}

impl Mount {
    /// Whether touching it may wait for a server.
    pub fn is_remote(&self) -> bool {
        const LOCAL: [&str; 6] = ["btrfs", "devtmpfs", "overlay", "rootfs", "tmpfs", "zfs"];
        self.dev.is_anonymous() && !LOCAL.contains(&self.kind.as_str())
    }
}

/// This thread's mount table.
pub fn read() -> io::Result<Vec<Mount>> {
    File::open(OWN_TABLE).and_then(read_from).map_err(about("cannot read the mount table"))
}

/// A read that overlaps a change can skip a line, so it is repeated.
pub fn read_from(mut file: File) -> io::Result<Vec<Mount>> {
    let mut bytes = Vec::new();
    for _ in 0..READ_ATTEMPTS {
        file.read_to_end(&mut bytes)?;
        if poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO)? == 0 {
            return parse(&bytes);
        }
        bytes.clear();
        file.rewind()?;
    }
    Err(io::Error::other("it keeps changing"))
}

pub fn parse(table: &[u8]) -> io::Result<Vec<Mount>> {
    let malformed = |line| format!("malformed line {:?}", String::from_utf8_lossy(line));
    table
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty())
        .map(|line| parse_line(line).ok_or_else(|| io::Error::other(malformed(line))))
        .collect()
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
    let mut options = fields.next()?.split(|byte| *byte == b',');
    let upper = options.find_map(|option| option.strip_prefix(b"upperdir=")).map(path);
    Some(Mount { id, parent, dev, root, point, read_only, kind, source, upper })
}

fn path(field: &[u8]) -> PathBuf {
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
pub fn containing<'a>(
    mounts: impl IntoIterator<Item = &'a Mount>,
    path: &Path,
) -> Option<&'a Mount> {
    let above = mounts.into_iter().filter(|mount| path.starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.as_os_str().len())
}

/// Hears of changes to the table, at no cost in between.
pub struct Watch(AsyncFd<File>);

impl Watch {
    pub fn new() -> io::Result<Self> {
        // SAFETY: a `File` keeps its one descriptor open, and nothing else gets at this one.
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
            // The runtime is going away.
            Err(_) => std::future::pending().await,
        }
    }
}

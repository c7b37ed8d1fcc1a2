//! Reading `/proc`, `/sys` and `/run`, where an entry may vanish at any moment.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use nix::libc;
use serde::Serialize;
use serde::de::DeserializeOwned;

const SMALL_FILE: usize = 1000;

/// Turns "not there (any more)" into `None`. Any other error stays one: the answer is unknown.
pub fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    const ABSENT: [i32; 5] = [libc::ENOENT, libc::ENOTDIR, libc::ESRCH, libc::ENODEV, libc::ENXIO];
    let is_absent = |error: &io::Error| error.raw_os_error().is_some_and(|it| ABSENT.contains(&it));
    if result.as_ref().is_err_and(is_absent) { Ok(None) } else { result.map(Some) }
}

/// Polls `is_so` up to `looks` times, `pause` apart, and returns whether it became true. Blocking.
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

/// Prefixes an error's message with `used`, and keeps its kind.
pub fn about(used: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{used}: {error}"))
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
    // `fs::read` goes by the file size, which these files lack, and then reads 32 bytes at a time.
    let mut bytes = Vec::with_capacity(SMALL_FILE);
    let read = File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    Ok(present(read)?.map(|_| String::from_utf8_lossy(&bytes).trim_end_matches('\n').to_owned()))
}

/// Writes to a kernel control file, as in sysfs. Never creates the file.
pub fn set(file: &Path, value: &str) -> io::Result<()> {
    fs::OpenOptions::new().write(true).open(file)?.write_all(value.as_bytes())
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub fn store(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(value)?, 0o600)
}

/// Replaces a file atomically: a reader sees the old content or the new, even if the writer is
/// killed. Missing directories are created with permissions as strict as the file's.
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

/// The value of a line such as `mnt_id:  25` in a file of `/proc`.
pub fn field<T: std::str::FromStr>(text: &str, name: &str) -> Option<T> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.trim().parse().ok()
}

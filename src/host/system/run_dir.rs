//! `/run/unmoor`: the state that the agent and the guard share. Only root can enter it.
//!
//! Files are replaced atomically, and a lock is released when its holder dies.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::files;

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

#[must_use = "the lock is dropped with this value"]
pub struct FileLock(File);

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child still has the descriptor.
        let _ = self.0.unlock();
    }
}

impl RunDir {
    pub fn host() -> Self {
        Self::at("/run/unmoor")
    }

    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn create(&self) -> anyhow::Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        made.with_context(|| format!("cannot create {} (unmoor needs root)", self.0.display()))
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.path(name)).ok()
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        files::load(&self.path(name))
    }

    pub fn write(&self, name: &str, text: &str) -> anyhow::Result<()> {
        self.create()?;
        write_file(&self.path(name), text, 0o600).map(drop)
    }

    pub(crate) fn copy_in(&self, name: &str, from: &Path) -> anyhow::Result<()> {
        self.write(name, &fs::read_to_string(from).map_err(files::about(from.display()))?)
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> anyhow::Result<()> {
        self.write(name, &serde_json::to_string(value)?)
    }

    pub fn remove(&self, name: &str) -> anyhow::Result<()> {
        remove_file(&self.path(name)).map(drop)
    }

    pub fn remove_all(&self) -> anyhow::Result<()> {
        let removed = files::present(fs::remove_dir_all(&self.0));
        removed.map(drop).with_context(|| format!("cannot remove {}", self.0.display()))
    }

    /// Returns the path of a lock file, and creates the file if possible.
    pub(super) fn touch(&self, name: &str) -> PathBuf {
        let _ = OpenOptions::new().append(true).create_new(true).mode(0o600).open(self.path(name));
        self.path(name)
    }

    /// `None` while someone else holds the lock.
    pub fn try_lock(&self, name: &str) -> anyhow::Result<Option<FileLock>> {
        self.create()?;
        let path = self.path(name);
        let cannot = || format!("cannot lock {}", path.display());
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
        let file = file.with_context(cannot)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(FileLock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot),
        }
    }

    /// This check takes the lock for an instant, so callers of [`Self::try_lock`] must retry.
    pub fn is_locked(&self, name: &str) -> bool {
        let Ok(file) = File::open(self.path(name)).map(FileLock) else { return false };
        matches!(file.0.try_lock_shared(), Err(TryLockError::WouldBlock))
    }
}

/// Replaces the file's content atomically, and returns whether that changed it.
pub fn write_file(path: &Path, text: &str, mode: u32) -> anyhow::Result<bool> {
    if fs::read(path).is_ok_and(|present| present == text.as_bytes()) {
        return Ok(false);
    }
    files::replace(path, text.as_bytes(), mode)?;
    Ok(true)
}

/// Returns whether the file existed.
pub fn remove_file(path: &Path) -> anyhow::Result<bool> {
    let removed = files::present(fs::remove_file(path));
    Ok(removed.with_context(|| format!("cannot remove {}", path.display()))?.is_some())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_lock_has_one_holder_and_ends_with_it() {
        let dir = tempfile::tempdir().unwrap();
        let run = RunDir::at(dir.path().join("unmoor"));
        assert!(!run.is_locked("a"));
        let held = run.try_lock("a").unwrap().unwrap();
        assert!(run.is_locked("a"));
        assert!(run.try_lock("a").unwrap().is_none());
        drop(held);
        assert!(!run.is_locked("a"));
        assert!(run.try_lock("a").unwrap().is_some());
    }

    #[test]
    fn only_the_owner_can_read_what_is_written() {
        let dir = tempfile::tempdir().unwrap();
        let run = RunDir::at(dir.path().join("unmoor"));
        run.write("token", "secret").unwrap();
        let mode = |name| fs::metadata(run.path(name)).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(""), mode("token")), (0o700, 0o600));
        assert!(!write_file(&run.path("token"), "secret", 0o600).unwrap());
        assert_eq!(fs::read_dir(run.path("")).unwrap().count(), 1);
    }
}

//! Lists the host directories that pods and local volumes have used, unless they are empty.

use std::io;
use std::path::Path;

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::libc;
use nix::sys::stat::{Mode, fstat};
use unmoor_core::model::inventory::Entry;

use super::Hints;
use crate::host::files::about;
use crate::host::mountinfo::{Mount, containing};

/// Longhorn's default. Its pods mount the whole host, so their mounts do not reveal this path.
const LONGHORN_REPLICAS: &str = "/var/lib/longhorn/replicas";

pub fn entries(mounts: &[Mount], hints: &Hints) -> io::Result<Vec<Entry>> {
    let busy = [Path::new("/"), Path::new("/var/lib"), &hints.kubelet_dir];
    let busy = Vec::from_iter(busy.iter().filter_map(|it| Some(containing(mounts, it)?.dev)));
    let mut used = hints.used.clone();
    used.entry(LONGHORN_REPLICAS.into()).or_default();
    let mut entries = Vec::new();
    for (path, users) in used {
        let Some(mount) = containing(mounts, path.as_ref()) else { continue };
        let finding = if mount.is_remote() || mount.kind.ends_with("tmpfs") {
            None
        } else if busy.contains(&mount.dev) {
            content(mount, path.as_ref()).map_err(io::Error::from).map_err(about(&path))?
        } else {
            // The root of a mount is left out: its disk has an entry of its own.
            let is_part = Path::new(&path) != mount.point && !users.is_empty();
            is_part.then_some("it is on a disk that is not looked into")
        };
        let Some(finding) = finding else { continue };
        let entry = Entry::new("directory", &path, finding);
        entries.push(hints.judged(Entry { paths: vec![path], users, ..entry }, &[]));
    }
    Ok(entries)
}

/// Why `path` may hold data, if it may. Never crosses into another mount, which may be a spun-down
/// disk or a dead share.
fn content(mount: &Mount, path: &Path) -> nix::Result<Option<&'static str>> {
    let only_name = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let top = open(&mount.point, only_name, Mode::empty())?;
    let rest = Path::new(".").join(path.strip_prefix(&mount.point).unwrap_or(path));
    let how = OpenHow::new().flags(only_name).resolve(ResolveFlag::RESOLVE_NO_XDEV);
    let opened = match openat2(&top, &rest, how) {
        // Before Linux 5.6.
        Err(Errno::ENOSYS) => nix::fcntl::openat(&top, &rest, only_name, Mode::empty()),
        opened => opened,
    };
    let found = match opened {
        Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::ENAMETOOLONG) => {
            return Ok(None);
        }
        Err(Errno::EXDEV) => return Ok(Some("it leads to a filesystem that is not looked into")),
        found => found?,
    };
    let status = fstat(&found)?;
    let is_used = match status.st_mode & libc::S_IFMT {
        libc::S_IFREG => status.st_size > 0,
        libc::S_IFDIR => {
            let flags = OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
            let mut directory = Dir::openat(&found, ".", flags, Mode::empty())?;
            let is_content = |name: &std::ffi::CStr| ![c".", c"..", c"lost+found"].contains(&name);
            let mut names = directory
                .iter()
                .filter(|it| it.as_ref().map_or(true, |it| is_content(it.file_name())));
            names.next().transpose()?.is_some()
        }
        _ => false,
    };
    Ok(is_used.then_some("it is not empty"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::host::mountinfo::Dev;

    #[test]
    fn a_directory_counts_while_it_is_not_empty_and_no_other_disk_is_read() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        for name in ["full/a", "empty/lost+found"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        fs::write(path("file"), "x").unwrap();
        std::os::unix::fs::symlink("/proc/self", path("link")).unwrap();
        let mount = |name, dev, kind: &str| Mount {
            point: path(name),
            dev,
            kind: kind.into(),
            ..Mount::default()
        };
        let mounts = [
            mount("", Dev(8, 1), "ext4"),
            mount("asleep", Dev(8, 17), "xfs"),
            mount("dead", Dev(0, 50), "nfs4"),
        ];
        let names = ["full", "empty", "gone", "file", "link", "asleep", "asleep/db", "dead/db"];
        let used = names.map(|it| (path(it).display().to_string(), ["pod/a/b".to_owned()].into()));
        let hints = Hints { kubelet_dir: path("kubelet"), used: used.into(), ..Hints::default() };
        let found = entries(&mounts, &hints).unwrap();
        let expected = ["asleep/db", "file", "full", "link"]
            .map(|it| format!("directory{}", path(it).display()));
        assert_eq!(Vec::from_iter(found.into_iter().map(|it| it.object)), expected);
    }
}

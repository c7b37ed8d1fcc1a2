//! Block devices. A device is known by more than its number, which the kernel reuses.

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use serde::{Deserialize, Serialize};

use super::files::{self, about, present};
use super::mountinfo::{self, Dev, Mount};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    pub number: Dev,
    /// Its node, such as `/dev/sdb`.
    pub path: String,
    sysfs_inode: u64,
    /// Known from Linux 5.15.
    sequence: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Present,
    Gone,
    /// Its number is another device's now.
    Replaced,
}

/// Whether a test of a device may write what the kernel has cached for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Yes,
    No,
}

fn sysfs(number: Dev) -> PathBuf {
    PathBuf::from(format!("/sys/dev/block/{number}"))
}

fn number_at(directory: &Path) -> io::Result<Option<Dev>> {
    Ok(files::text(directory.join("dev"))?.and_then(|text| Dev::parse(&text, 10)))
}

fn numbers_beneath(top: &Path) -> io::Result<Vec<Dev>> {
    let (mut found, mut pending) = (Vec::new(), VecDeque::from([top.to_owned()]));
    while let Some(directory) = pending.pop_front() {
        let slaves = directory.join("slaves");
        let mut lower: Vec<_> = files::names(&slaves)?.iter().map(|it| slaves.join(it)).collect();
        lower.sort();
        lower.extend(directory.join("partition").exists().then(|| directory.join("..")));
        for directory in lower {
            if let Some(number) = number_at(&directory)?.filter(|it| !found.contains(it)) {
                found.push(number);
                pending.push_back(directory);
            }
        }
    }
    Ok(found)
}

impl Device {
    /// The device that has this number now.
    pub fn numbered(number: Dev) -> io::Result<Option<Self>> {
        let directory = sysfs(number);
        let Some(uevent) = files::text(directory.join("uevent"))? else {
            // Without sysfs, every device would seem gone.
            return fs::metadata("/sys/dev/block").map(|_| None).map_err(about("/sys/dev/block"));
        };
        let value = |key: &str| uevent.lines().find_map(|line| line.strip_prefix(key));
        let name = value("DEVNAME=").ok_or_else(|| io::Error::other("a device has no name"))?;
        // A loop device's own directory outlives what is attached to it.
        let entry = match present(fs::metadata(directory.join("loop")))? {
            None => present(fs::metadata(&directory))?,
            attached => attached,
        };
        Ok(entry.map(|entry| Self {
            number,
            path: format!("/dev/{name}"),
            sysfs_inode: entry.ino(),
            sequence: value("DISKSEQ=").map(str::to_owned),
        }))
    }

    pub fn presence(&self) -> io::Result<Presence> {
        Ok(match Self::numbered(self.number)? {
            Some(now) if now == *self => Presence::Present,
            Some(_) => Presence::Replaced,
            None => Presence::Gone,
        })
    }

    /// Whether it is certainly no longer attached.
    pub fn has_left(&self) -> bool {
        matches!(self.presence(), Ok(Presence::Gone | Presence::Replaced))
    }

    /// Its number and those of its partitions.
    pub fn family(&self) -> io::Result<Vec<Dev>> {
        let mut family = vec![self.number];
        let (directory, name) = (sysfs(self.number), self.path.trim_start_matches("/dev/"));
        for entry in files::names(&directory)?.iter().filter(|entry| entry.starts_with(name)) {
            family.extend(number_at(&directory.join(entry))?);
        }
        Ok(family)
    }

    /// The devices that it is made of, upper ones first. A partition is made of its disk.
    pub fn beneath(&self) -> io::Result<Vec<Self>> {
        let numbers = numbers_beneath(&sysfs(self.number))?;
        numbers.into_iter().filter_map(|number| Self::numbered(number).transpose()).collect()
    }

    /// Succeeds when nothing in the kernel claims it and nothing is left to write to it.
    pub fn test(&self, flush: Flush) -> io::Result<()> {
        if self.has_left() {
            return Ok(());
        }
        let claimed = match self.open(libc::O_EXCL) {
            Err(_) if self.has_left() => return Ok(()),
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                let why = "the kernel still claims it, as it does after a lazy unmount";
                return Err(io::Error::other(why));
            }
            opened => opened.map_err(about("cannot open it"))?,
        };
        if flush == Flush::Yes {
            claimed.sync_all().map_err(about("cannot flush it"))?;
        }
        // Our claim would get in the driver's way.
        drop(claimed);
        // udev reads a device for a moment after each change.
        for _ in 0..20 {
            let counts = files::text(sysfs(self.number).join("inflight"))?.unwrap_or_default();
            if counts.split_whitespace().all(|count| count == "0") {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(io::Error::other("it has I/O in flight"))
    }

    /// Reads one block, past every cache of this machine.
    pub fn respond(&self) -> io::Result<()> {
        #[repr(align(4096))]
        struct Block([u8; 4096]);
        self.open(libc::O_DIRECT)?.read_at(&mut Block([0; 4096]).0, 0).map(drop)
    }

    fn open(&self, flags: i32) -> io::Result<File> {
        let file = OpenOptions::new().read(true).custom_flags(flags).open(&self.path)?;
        let node = file.metadata()?;
        if !node.file_type().is_block_device() || Dev::from_raw(node.rdev()) != self.number {
            return Err(io::Error::other(format!("it is not device {}", self.number)));
        }
        Ok(file)
    }

    /// What its driver set up to reach it, and only its driver can remove.
    pub fn mappings(&self) -> io::Result<Vec<String>> {
        let mut found = Vec::new();
        let mut pending = vec![sysfs(self.number)];
        while let Some(link) = pending.pop() {
            let Some(directory) = present(fs::canonicalize(link))? else { continue };
            let name = directory.file_name().unwrap_or_default().to_string_lossy();
            let lower = files::names(directory.join("slaves"))?;
            if !lower.is_empty() {
                found.push(format!("{} over {}", describe(&name), lower.join(", ")));
            } else if directory.to_string_lossy().contains("/session") {
                found.push(format!("the iSCSI session of /dev/{name}"));
            } else if name.starts_with("rbd") || name.starts_with("nbd") {
                found.push(format!("the mapping /dev/{name}"));
            }
            pending.extend(lower.iter().map(|lower| directory.join("slaves").join(lower)));
        }
        Ok(found)
    }
}

/// The devices that are stacked on this one.
pub fn stacked_on(number: Dev) -> io::Result<Vec<String>> {
    Ok(files::names(sysfs(number).join("holders"))?.iter().map(|name| describe(name)).collect())
}

fn describe(name: &str) -> String {
    match files::text(format!("/sys/class/block/{name}/dm/name")) {
        Ok(Some(mapping)) => format!("/dev/mapper/{mapping}"),
        _ => format!("/dev/{name}"),
    }
}

/// A loop device holds its backing file open with no process and no exclusive claim.
#[derive(Clone, Debug)]
pub struct Loop {
    pub device: Device,
    pub file: PathBuf,
}

/// `struct loop_info64`.
#[repr(C)]
struct LoopStatus {
    filesystem: u64,
    inode: u64,
    node: u64,
    rest: [u64; 26],
}

nix::ioctl_none_bad!(loop_clear, 0x4C01);
nix::ioctl_read_bad!(loop_status, 0x4C05, LoopStatus);

impl Loop {
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for name in files::names("/sys/block")?.iter().filter(|name| name.starts_with("loop")) {
            let directory = Path::new("/sys/block").join(name);
            let Some(file) = files::text(directory.join("loop/backing_file"))? else { continue };
            let Some(number) = number_at(&directory)? else { continue };
            let file = PathBuf::from(file.trim_end_matches(" (deleted)"));
            all.extend(Device::numbered(number)?.map(|device| Self { device, file }));
        }
        Ok(all)
    }

    /// Where its file lies. The path alone may be another mount namespace's.
    pub fn backing(&self, mounts: &[Mount]) -> io::Result<files::Cached> {
        let mount = mountinfo::containing(mounts, &self.file);
        let by_path =
            files::Cached { filesystem: mount.map(|mount| mount.dev), ..Default::default() };
        // The kernel would ask the file's server.
        if mount.is_some_and(Mount::is_remote) {
            return Ok(by_path);
        }
        let mut status = LoopStatus { filesystem: 0, inode: 0, node: 0, rest: [0; 26] };
        let asked = self.device.open(0).and_then(|file| {
            // SAFETY: the descriptor is open, and `status` has the size that the kernel writes.
            Ok(unsafe { loop_status(file.as_raw_fd(), &raw mut status) }?)
        });
        Ok(match asked {
            Ok(_) => files::Cached {
                filesystem: Some(Dev::from_raw(status.filesystem)),
                mount_id: None,
                node: (status.node != 0).then(|| Dev::from_raw(status.node)),
            },
            // It was just detached, its filesystem has failed, or its node is missing.
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => files::Cached {
                node: files::stat_cached(&self.file).ok().and_then(|file| file.node),
                ..by_path
            },
            Err(error) => return Err(about(&self.device.path)(error)),
        })
    }

    pub fn detach(&self) -> io::Result<()> {
        let Some(file) = present(self.device.open(0))? else { return Ok(()) };
        // While we have it open, it cannot be given to anyone else.
        if self.device.presence()? != Presence::Present {
            return Ok(());
        }
        // SAFETY: the descriptor is open, and the request takes no argument.
        match unsafe { loop_clear(file.as_raw_fd()) } {
            Ok(_) | Err(Errno::ENXIO) => Ok(()),
            Err(error) => Err(about(format!("cannot detach {}", self.device.path))(error.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn luks_on_a_multipath_partition_leads_down_to_each_path_once() {
        let sys = tempfile::tempdir().unwrap();
        let add = |name: &str, number: &str, slaves: &[&str]| {
            let directory = sys.path().join(name);
            fs::create_dir_all(directory.join("slaves")).unwrap();
            fs::write(directory.join("dev"), number).unwrap();
            for (at, slave) in slaves.iter().enumerate() {
                symlink(sys.path().join(slave), directory.join(format!("slaves/{at}"))).unwrap();
            }
        };
        add("sda", "8:0", &[]);
        add("sda/sda1", "8:1", &[]);
        fs::write(sys.path().join("sda/sda1/partition"), "1").unwrap();
        add("sdb", "8:16", &[]);
        add("dm-0", "253:0", &["sda/sda1", "sdb", "sdb"]);
        add("dm-1", "253:1", &["dm-0"]);
        let found = numbers_beneath(&sys.path().join("dm-1")).unwrap();
        assert_eq!(found, [Dev(253, 0), Dev(8, 1), Dev(8, 16), Dev(8, 0)]);
    }
}

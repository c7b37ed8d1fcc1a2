//! Block devices. The kernel reuses device numbers, so a number alone does not identify one.

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use serde::{Deserialize, Serialize};

use super::cached::stat_cached;
use super::files::{self, about, present};
use super::mountinfo::Dev;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    pub number: Dev,
    /// The device node, such as `/dev/sdb`.
    pub path: String,
    sysfs_inode: u64,
    /// The disk sequence number (`DISKSEQ`), which Linux has from 5.15.
    sequence: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceState {
    Present,
    Gone,
    /// The kernel has reused its number for another device.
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

fn device_under_loop(directory: &Path) -> io::Result<Option<Dev>> {
    // Only paths in /dev: looking up any other could hang on a dead network share.
    let file =
        files::text(directory.join("loop/backing_file"))?.filter(|it| it.starts_with("/dev/"));
    Ok(file.and_then(|file| stat_cached(file.as_ref()).ok()?.node))
}

fn numbers_beneath(top: &Path) -> io::Result<Vec<Dev>> {
    let (mut found, mut pending) = (Vec::new(), VecDeque::from([top.to_owned()]));
    while let Some(directory) = pending.pop_front() {
        let slaves = directory.join("slaves");
        let mut lower: Vec<_> = files::names(&slaves)?.iter().map(|it| slaves.join(it)).collect();
        lower.sort();
        lower.extend(device_under_loop(&directory)?.map(sysfs));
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
        // A loop device's sysfs directory survives a detach, but its `loop` subdirectory does not.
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

    /// The device's directory in sysfs.
    pub fn directory(&self) -> PathBuf {
        sysfs(self.number)
    }

    pub fn presence(&self) -> io::Result<DeviceState> {
        Ok(match Self::numbered(self.number)? {
            Some(now) if now == *self => DeviceState::Present,
            Some(_) => DeviceState::Replaced,
            None => DeviceState::Gone,
        })
    }

    /// Whether the device is known to be gone or replaced. False if sysfs cannot be read.
    pub fn has_left(&self) -> bool {
        matches!(self.presence(), Ok(DeviceState::Gone | DeviceState::Replaced))
    }

    /// The numbers of the device and of its partitions.
    pub fn family(&self) -> io::Result<Vec<Dev>> {
        let mut family = vec![self.number];
        let (directory, name) = (sysfs(self.number), self.path.trim_start_matches("/dev/"));
        for entry in files::names(&directory)?.iter().filter(|entry| entry.starts_with(name)) {
            family.extend(number_at(&directory.join(entry))?);
        }
        Ok(family)
    }

    /// The devices that this one is stacked on, upper ones first. For a partition, its disk.
    pub fn beneath(&self) -> io::Result<Vec<Self>> {
        let numbers = numbers_beneath(&sysfs(self.number))?;
        numbers.into_iter().filter_map(|number| Self::numbered(number).transpose()).collect()
    }

    /// Succeeds if the device is gone, or can be opened exclusively and has no I/O in flight.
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
        // Our exclusive open would get in the CSI driver's way.
        drop(claimed);
        // udev reads a device for a moment after each change.
        let is_quiet = files::within(20, Duration::from_millis(10), || {
            let counts = files::text(sysfs(self.number).join("inflight"))?.unwrap_or_default();
            Ok(counts.split_whitespace().all(|count| count == "0"))
        });
        if is_quiet? { Ok(()) } else { Err(io::Error::other("it has I/O in flight")) }
    }

    /// Whether anyone else has the device open, by any means. `None` if it cannot be read.
    ///
    /// The kernel drops a device's page cache at its last close. So pages that we have read are
    /// still cached after our own close only if someone else has the device open.
    pub fn has_other_openers(&self) -> Option<bool> {
        // udev reads a device for a moment after each change.
        let is_alone = || Ok(!self.keeps_its_cache()?);
        Some(!files::within(10, Duration::from_millis(20), is_alone).ok()?)
    }

    fn keeps_its_cache(&self) -> io::Result<bool> {
        const ALIGNED: u64 = 1 << 16;
        let mut file = self.open(0)?;
        // Two pages far apart, since another opener's direct write evicts the page that it hits.
        let places = [0, file.seek(SeekFrom::End(0))? / 2 / ALIGNED * ALIGNED];
        posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
        places.iter().try_for_each(|at| file.read_exact_at(&mut [0], *at))?;
        drop(file);
        let file = self.open(0)?;
        Ok(is_cached(&file, places[0])? || is_cached(&file, places[1])?)
    }

    /// Checks that the device responds, by reading one block with `O_DIRECT`.
    pub fn respond(&self) -> io::Result<()> {
        #[repr(align(4096))]
        struct Block([u8; 4096]);
        self.open(libc::O_DIRECT)?.read_at(&mut Block([0; 4096]).0, 0).map(drop)
    }

    pub(super) fn open(&self, flags: i32) -> io::Result<File> {
        let file = OpenOptions::new().read(true).custom_flags(flags).open(&self.path)?;
        let node = file.metadata()?;
        if !node.file_type().is_block_device() || Dev::from_raw(node.rdev()) != self.number {
            return Err(io::Error::other(format!("it is not device {}", self.number)));
        }
        Ok(file)
    }

    /// Describes the stacked devices, iSCSI sessions and RBD or NBD mappings behind this device.
    /// The CSI driver set them up, and is the one to remove them.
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

fn is_cached(file: &File, at: u64) -> io::Result<bool> {
    let (length, at) = (NonZeroUsize::MIN, at.try_into().map_err(io::Error::other)?);
    let mut resident = 0;
    // SAFETY: the mapping is new, one page long and never touched; `mincore` writes one byte for it.
    unsafe {
        let page = mmap(None, length, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, file, at)?;
        let asked = Errno::result(libc::mincore(page.as_ptr(), length.get(), &raw mut resident));
        munmap(page, length.get())?;
        asked?;
    }
    Ok(resident & 1 == 1)
}

/// A device that is stacked on another.
pub struct Upper {
    pub device: Device,
    /// The path that an operator would recognize, such as `/dev/mapper/NAME`.
    pub name: String,
    /// It may use only part of the lower device, as LVM does. The rest may be another volume's.
    pub is_slice: bool,
}

/// The devices that are stacked on this one: device-mapper, md, bcache and their like.
pub fn stacked_on(number: Dev) -> io::Result<Vec<Upper>> {
    let (holders, mut all) = (sysfs(number).join("holders"), Vec::new());
    for name in files::names(&holders)? {
        let Some(number) = number_at(&holders.join(&name))? else { continue };
        let uuid = files::text(sysfs(number).join("dm/uuid"))?;
        let is_slice =
            uuid.is_some_and(|it| !it.starts_with("CRYPT-") && !it.starts_with("mpath-"));
        let upper = |device| Upper { device, name: describe(&name), is_slice };
        all.extend(Device::numbered(number)?.map(upper));
    }
    Ok(all)
}

/// Every device of the btrfs that `member` belongs to.
pub fn btrfs_devices(member: &Device) -> io::Result<Vec<Device>> {
    for filesystem in files::names("/sys/fs/btrfs")? {
        let directory = Path::new("/sys/fs/btrfs").join(filesystem).join("devices");
        let numbers =
            files::names(&directory)?.into_iter().map(|it| number_at(&directory.join(it)));
        let numbers: Vec<Dev> = numbers.filter_map(Result::transpose).collect::<io::Result<_>>()?;
        if numbers.contains(&member.number) {
            return numbers.into_iter().filter_map(|it| Device::numbered(it).transpose()).collect();
        }
    }
    Ok(Vec::new())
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
    pub is_deleted: bool,
}

nix::ioctl_none_bad!(loop_clear, 0x4C01);

impl Loop {
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for name in files::names("/sys/block")?.iter().filter(|name| name.starts_with("loop")) {
            let directory = Path::new("/sys/block").join(name);
            let Some(file) = files::text(directory.join("loop/backing_file"))? else { continue };
            let Some(number) = number_at(&directory)? else { continue };
            let is_deleted = file.ends_with(" (deleted)");
            let file = PathBuf::from(file.trim_end_matches(" (deleted)"));
            all.extend(Device::numbered(number)?.map(|device| Self { device, file, is_deleted }));
        }
        Ok(all)
    }

    pub fn detach(&self) -> io::Result<()> {
        let Some(file) = present(self.device.open(0))? else { return Ok(()) };
        // While we have the loop device open, the kernel cannot reassign it after this check.
        if self.device.presence()? != DeviceState::Present {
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

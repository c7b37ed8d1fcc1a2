//! What is behind a volume, in terms that still identify it after it has been unmounted.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{Statfs, fstatfs};
use serde::{Deserialize, Serialize};

use super::block::Device;
use super::cached::{open_cached, stat_cached, stat_cached_at};
use super::files;
use super::mountinfo::{Dev, Mount};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Raw(Device),
    /// A device's whole filesystem.
    Filesystem(Tree, Device),
    /// One directory of a device's filesystem.
    Directory(Tree, Device),
    /// A filesystem with no device. Other volumes may share its superblock.
    Share(Tree),
}

/// A directory of a filesystem, with all that is below it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    pub dev: Dev,
    pub kind: String,
    pub mount_id: u32,
    place: String,
    /// See [`bdi`]. Distinguishes the superblock from a later one that reuses its device number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bdi: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<Signature>,
}

/// How a file of a btrfs or a tmpfs is recognised once its mount is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The device number that `stat` gives, which on btrfs is not the mount's.
    pub files: Dev,
    pub fsid: u64,
}

impl Signature {
    fn of(mount: &Mount) -> Option<Self> {
        if !matches!(mount.kind.as_str(), "btrfs" | "tmpfs") {
            return None;
        }
        // Cached lookup only: another filesystem, even a dead share, may be mounted there by now.
        let root = open_cached(&mount.point).ok()?;
        let file = stat_cached_at(&root, "").ok().filter(|it| it.mount_id == Some(mount.id))?;
        let fsid = fsid(&fstatfs(&root).ok()?);
        (fsid != 0).then_some(Self { files: file.filesystem?, fsid })
    }
}

pub fn fsid(filesystem: &Statfs) -> u64 {
    // SAFETY: `fsid_t` is two 32-bit integers, whose fields the bindings keep private.
    unsafe { std::mem::transmute(filesystem.filesystem_id()) }
}

/// The inode of a superblock's entry in sysfs. NFS and FUSE have one under their device number,
/// and it goes only when the last user has let go and everything is written back.
pub fn bdi(dev: Dev) -> io::Result<Option<u64>> {
    let entry = files::present(std::fs::metadata(format!("/sys/class/bdi/{dev}")))?;
    if entry.is_none() {
        // Without sysfs, every superblock would seem gone.
        std::fs::metadata("/sys/class/bdi").map_err(files::about("/sys/class/bdi"))?;
    }
    Ok(entry.map(|entry| entry.ino()))
}

/// Where a mount's root lies in its filesystem. NFS shows that in the source, others in the root.
pub fn place(mount: &Mount) -> PathBuf {
    let source = if mount.dev.is_anonymous() { mount.source.as_str() } else { "" };
    format!("{source}/{}", mount.root.to_string_lossy()).into()
}

/// Where a file that is reached through `mount` lies in its filesystem.
pub fn place_of(mount: &Mount, path: &Path) -> PathBuf {
    place(mount).join(path.strip_prefix(&mount.point).unwrap_or(Path::new("")))
}

impl Tree {
    fn of(mount: &Mount) -> Self {
        let place = place(mount).components().collect::<PathBuf>().to_string_lossy().into_owned();
        let bdi = mount.dev.is_anonymous().then(|| bdi(mount.dev).ok()?).flatten();
        let (kind, signature) = (mount.kind.clone(), Signature::of(mount));
        Self { dev: mount.dev, kind, mount_id: mount.id, place, bdi, signature }
    }

    /// The device number that `stat` gives for the tree's files.
    pub fn files(&self) -> Dev {
        self.signature.map_or(self.dev, |it| it.files)
    }

    pub fn place(&self) -> &Path {
        self.place.as_ref()
    }

    /// Whether `path`, reached through `mount`, is in the tree.
    pub fn covers(&self, mount: &Mount, path: &Path) -> bool {
        mount.dev == self.dev
            && mount.kind == self.kind
            && place_of(mount, path).starts_with(&self.place)
    }

    /// Whether `mount` has the tree's device number, but is evidently another filesystem.
    pub fn is_displaced_by(&self, mount: &Mount) -> bool {
        // For other types, mounts of one superblock may each name a different source.
        let has_one_source = self.is_fuse() || self.kind == "tmpfs";
        mount.dev == self.dev
            && (mount.kind != self.kind
                || (has_one_source && !self.place().starts_with(format!("{}/", mount.source))))
    }

    /// Whether `place` tells the tree apart from a later filesystem with the same device number.
    pub fn is_distinct(&self) -> bool {
        self.dev.is_anonymous() && self.place.contains([':', '/'])
    }

    pub fn is_remote(&self) -> bool {
        Mount { dev: self.dev, kind: self.kind.clone(), ..Mount::default() }.is_remote()
    }

    pub fn is_fuse(&self) -> bool {
        self.kind.starts_with("fuse")
    }
}

impl Source {
    pub fn of_filesystem(mount: &Mount) -> io::Result<Self> {
        let number = match mount.kind.as_str() {
            "btrfs" => stat_cached(Path::new(&mount.source)).ok().and_then(|it| it.node),
            _ => Some(mount.dev).filter(|dev| !dev.is_anonymous()),
        };
        let tree = Tree::of(mount);
        Ok(match number.map(Device::numbered).transpose()?.flatten() {
            Some(device) if mount.root == Path::new("/") => Self::Filesystem(tree, device),
            Some(device) => Self::Directory(tree, device),
            None => Self::Share(tree),
        })
    }

    pub fn device(&self) -> Option<&Device> {
        match self {
            Self::Raw(it) | Self::Filesystem(_, it) | Self::Directory(_, it) => Some(it),
            Self::Share(_) => None,
        }
    }

    /// The device, if all of it is the volume's.
    pub fn own_device(&self) -> Option<&Device> {
        self.device().filter(|_| !matches!(self, Self::Directory(..)))
    }

    pub fn tree(&self) -> Option<&Tree> {
        match self {
            Self::Filesystem(tree, _) | Self::Directory(tree, _) | Self::Share(tree) => Some(tree),
            Self::Raw(_) => None,
        }
    }

    /// Whether both stand for the same storage, through whichever mount.
    pub fn is_same(&self, other: &Self) -> bool {
        let alike = |a: &Tree, b: &Tree| {
            (a.dev, &a.kind, &a.place) == (b.dev, &b.kind, &b.place)
                && a.bdi.zip(b.bdi).is_none_or(|(a, b)| a == b)
        };
        self.device() == other.device()
            && match (self.tree(), other.tree()) {
                (Some(a), Some(b)) => alike(a, b),
                (a, b) => a == b,
            }
    }

    /// The device's node, or the share's address.
    pub fn name(&self) -> &str {
        match self {
            Self::Raw(it) | Self::Filesystem(_, it) | Self::Directory(_, it) => &it.path,
            Self::Share(tree) => &tree.place,
        }
    }
}

/// The block device whose node is bound at this mount, if that is what it is.
pub fn bound_node(mount: &Mount) -> Option<Dev> {
    if mount.is_remote() {
        return None;
    }
    // The mount point's path crosses a disk that may have failed, so fall back to the node in /dev.
    let original = || Path::new("/dev").join(mount.root.strip_prefix("/").unwrap_or(&mount.root));
    stat_cached(&mount.point).or_else(|_| stat_cached(&original())).ok()?.node
}

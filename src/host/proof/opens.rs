//! The files that one thread has open or mapped. Each costs one system call, and of the files that
//! belong to the same volumes only the first is kept.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use super::detached::Sample;
use super::interest::Located;
use super::views::Index;
use crate::host::cached::{Cached, stat_cached, stat_cached_at};
use crate::host::files::{self, present};
use crate::host::mountinfo::{self, Dev};
use crate::host::namespace::{Namespace, inode_in};
use crate::lock;

const FUSE_DEVICE: Dev = Dev(10, 229);
const RING: &str = "anon_inode:[io_uring]";

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Descriptors,
    Directories,
    /// A separate task, since a process that waits for a dead share may keep its mappings locked.
    Mappings,
}

#[derive(Clone, Copy, Debug)]
pub struct ScannedTask {
    pub pid: u32,
    pub thread: u32,
    pub part: Part,
}

pub struct Open {
    pub pid: u32,
    pub how: &'static str,
    pub file: Located,
    /// The file is a lower device, and is open read-only.
    pub only_reads: bool,
}

#[derive(Default)]
pub struct Found {
    pub opens: Vec<Open>,
    pub namespaces: Vec<Namespace>,
    /// One file from each mount that is in no mount table and has no block device.
    pub detached: Vec<Sample>,
    /// Descriptors of sockets and of io_uring instances, which can hold further files.
    pub sockets: Vec<u32>,
    pub rings: Vec<u32>,
    pub maps_a_ring: bool,
    pub serves_fuse: bool,
}

/// What all walks of one scan share.
pub struct ScanContext {
    index: Arc<Index>,
    nsfs: Option<Dev>,
    /// Hashes of the mapped files that do not matter. Most processes map the same ones.
    plain: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

/// How to treat the files of one mount.
#[derive(Clone)]
enum Class {
    Irrelevant,
    Sockets,
    /// Anonymous inodes, such as eventfd and io_uring, which only their names tell apart.
    Anonymous,
    /// All belong to the same volumes.
    Alike(Located),
    /// Each file's path decides which volume it belongs to.
    Divided(Located),
}

/// What decides which volumes a file belongs to: its mount id, filesystem and device number,
/// whether it is open read-only, and the directory of interest that it is in.
type Owners<'a> = (Option<u32>, Option<Dev>, Option<Dev>, bool, Option<&'a Path>);

struct Walk<'a> {
    context: &'a ScanContext,
    task: ScannedTask,
    classes: HashMap<(Option<u32>, Option<Dev>), Class>,
    kept: HashSet<Owners<'a>>,
    found: Found,
}

impl ScanContext {
    pub fn new(index: Arc<Index>) -> io::Result<Self> {
        let nsfs = stat_cached("/proc/thread-self/ns/mnt".as_ref())?.filesystem;
        Ok(Self { index, nsfs, plain: Mutex::default(), hasher: RandomState::new() })
    }

    pub fn walk(&self, task: ScannedTask) -> io::Result<Found> {
        let (classes, kept, found) = Default::default();
        let mut walk = Walk { context: self, task, classes, kept, found };
        present(match task.part {
            Part::Descriptors => walk.descriptors(),
            Part::Directories => walk.directories(),
            Part::Mappings => walk.mappings(),
        })?;
        Ok(walk.found)
    }
}

/// A symlink under a thread's `/proc` directory.
struct Link<'a> {
    directory: &'a Path,
    name: &'a str,
    fd: Option<u32>,
}

impl Link<'_> {
    fn path(&self) -> PathBuf {
        self.directory.join(self.name)
    }

    fn target(&self) -> io::Result<PathBuf> {
        match fs::read_link(self.path()) {
            Err(error) if error.kind() == ErrorKind::InvalidFilename => Ok("/".into()),
            target => target,
        }
    }

    /// The mount id from `fdinfo`. `statx` lacks it on a failed filesystem and before Linux 5.8.
    fn mount_id(&self) -> io::Result<Option<u32>> {
        let info = match self.fd {
            Some(fd) => fs::read(self.directory.with_file_name(format!("fdinfo/{fd}")))?,
            None => {
                let file = open(&self.path(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
                fs::read(format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()))?
            }
        };
        Ok(files::field(&String::from_utf8_lossy(&info), "mnt_id"))
    }
}

impl Walk<'_> {
    /// `/proc/TID` is not listed but can be opened, and has `map_files`, unlike
    /// `/proc/PID/task/TID`.
    fn directory(&self) -> PathBuf {
        format!("/proc/{}", self.task.thread).into()
    }

    fn descriptors(&mut self) -> io::Result<()> {
        let directory = self.directory().join("fd");
        let at = File::open(&directory)?;
        for entry in fs::read_dir(&directory)? {
            let name = entry?.file_name();
            let Some(name) = name.to_str() else { continue };
            let link = Link { directory: &directory, name, fd: name.parse().ok() };
            present(self.add("open file", &link, stat_cached_at(&at, name)))?;
        }
        Ok(())
    }

    fn directories(&mut self) -> io::Result<()> {
        let directory = self.directory();
        let all = [("working directory", "cwd"), ("root directory", "root"), ("program", "exe")];
        for (how, name) in all {
            let link = Link { directory: &directory, name, fd: None };
            present(self.add(how, &link, stat_cached(&link.path())))?;
        }
        Ok(())
    }

    fn mappings(&mut self) -> io::Result<()> {
        let (context, directory) = (self.context, self.directory().join("map_files"));
        let mut last = None;
        for line in BufReader::new(File::open(self.directory().join("maps"))?).split(b'\n') {
            let line = line?;
            self.found.maps_a_ring |= line.ends_with(RING.as_bytes());
            let Some(start) = line.iter().position(|byte| *byte == b'/') else { continue };
            let (fields, path) = line.split_at(start);
            let mut fields = str::from_utf8(fields).unwrap_or_default().split(' ');
            let (Some(range), Some(access), Some(dev), Some(inode)) =
                (fields.next(), fields.next(), fields.nth(1), fields.next())
            else {
                continue;
            };
            let file = context.hasher.hash_one((dev, inode, path));
            let this = Some((file, access.ends_with('s')));
            if std::mem::replace(&mut last, this) == this || lock(&context.plain).contains(&file) {
                continue;
            }
            let number = |end| u64::from_str_radix(end, 16).unwrap_or_default();
            let (from, to) = range.split_once('-').unwrap_or_default();
            let name = format!("{:x}-{:x}", number(from), number(to));
            let link = Link { directory: &directory, name: &name, fd: None };
            let (stat, dev) = (stat_cached(&link.path()), Dev::parse(dev, 16));
            let matters = dev.is_some_and(|dev| context.index.interest.has_filesystem(dev));
            match stat {
                Ok(stat) if !matters && stat.node.is_none() && self.is_plain(&stat) => {
                    lock(&context.plain).insert(file);
                }
                Ok(_) => drop(present(self.add("mapped file", &link, stat))?),
                // Its filesystem has failed, or the mapping has just been moved or split.
                Err(_) if matters => {
                    let mount_id = link.mount_id().ok().flatten();
                    let known = Cached { filesystem: dev, mount_id, ..Cached::default() };
                    let file =
                        Located { path: mountinfo::path(path), ..context.index.locate(&known) };
                    if context.index.interest.has(&file) {
                        self.keep("mapped file", file, false);
                    }
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Whether the file's mount is known, and not stacked on anything of interest.
    fn is_plain(&self, file: &Cached) -> bool {
        let index = &self.context.index;
        file.mount_id.is_none()
            || index.attached(file).is_some_and(|dev| !index.interest.has_filesystem(dev))
    }

    fn add(&mut self, how: &'static str, link: &Link, stat: io::Result<Cached>) -> io::Result<()> {
        let (context, mut file) = (self.context, stat.unwrap_or_default());
        let interest = &context.index.interest;
        if file.filesystem == context.nsfs {
            return self.add_namespace(link, file.inode);
        }
        if file.mount_id.is_none() {
            file.mount_id = link.mount_id()?;
        }
        self.found.serves_fuse |= file.character == Some(FUSE_DEVICE);
        let key = (file.mount_id, file.filesystem);
        if !self.classes.contains_key(&key) {
            let class = self.classify(link, &file)?;
            self.classes.insert(key, class);
        }
        let is_device = interest.has_node(file.node);
        let (mut path, mut part) = (None, None);
        let place = match self.classes.get(&key) {
            Some(Class::Alike(place)) => Some(place),
            Some(Class::Divided(place)) => {
                let path = path.insert(link.target()?);
                part = place.mount.as_ref().and_then(|mount| interest.part(mount, path));
                part.map(|_| place)
            }
            Some(Class::Sockets) => {
                self.found.sockets.extend(link.fd);
                None
            }
            Some(Class::Anonymous) if link.target()? == Path::new(RING) => {
                self.found.rings.extend(link.fd);
                None
            }
            _ => None,
        };
        if place.is_none() && !is_device {
            return Ok(());
        }
        // The symlink's permission bits show the mode that the file was opened with.
        let only_reads = file.node.is_some_and(|node| interest.beneath.contains(&node))
            && fs::symlink_metadata(link.path())?.mode() & 0o200 == 0;
        let key = (file.mount_id, file.filesystem, file.node, only_reads, part);
        if !self.kept.contains(&key) {
            let path = path.map_or_else(|| link.target(), Ok)?;
            let file = Located { path, node: file.node, ..place.cloned().unwrap_or_default() };
            self.kept.insert(key);
            self.keep(how, file, only_reads);
        }
        Ok(())
    }

    fn keep(&mut self, how: &'static str, file: Located, only_reads: bool) {
        self.found.opens.push(Open { pid: self.task.pid, how, file, only_reads });
    }

    fn add_namespace(&mut self, link: &Link, inode: u64) -> io::Result<()> {
        // A namespace opened through a bind mount shows a path, not its type, so it may be `mnt`.
        let name = link.target()?;
        if name.has_root() || inode_in(&name).is_some() {
            self.found.namespaces.push(Namespace { inode, way: vec![link.path()] });
        }
        Ok(())
    }

    fn classify(&mut self, link: &Link, file: &Cached) -> io::Result<Class> {
        let index = &self.context.index;
        let place = index.locate(file);
        if index.attached(file).is_none() {
            let name = link.target()?;
            match name.as_os_str().as_encoded_bytes() {
                name if name.starts_with(b"socket:") => return Ok(Class::Sockets),
                name if name.starts_with(b"anon_inode:") => return Ok(Class::Anonymous),
                name if !name.starts_with(b"/") => return Ok(Class::Irrelevant),
                _ => {}
            }
            let dev = file.filesystem.filter(|dev| dev.is_anonymous());
            self.found.detached.extend(dev.map(|dev| Sample { dev, link: link.path() }));
        }
        Ok(match &place.mount {
            Some(mount) if index.interest.divides(mount) => Class::Divided(place),
            _ if place.filesystem.is_none() || index.interest.has(&place) => Class::Alike(place),
            _ => Class::Irrelevant,
        })
    }
}

//! One pass over every process, mount namespace and loop device. It asks no file server anything.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::host::block::Loop;
use crate::host::files::{self, Cached, about, present};
use crate::host::kubelet::layout::Slot;
use crate::host::mountinfo::{self, Dev, Mount};
use crate::host::namespace::{Namespace, inode_in};
use crate::host::process::Process;
use crate::model::PodUid;

/// Only what touches these is kept.
#[derive(Default)]
pub struct Interest {
    pub filesystems: BTreeSet<Dev>,
    pub devices: BTreeSet<Dev>,
}

#[derive(Default)]
pub struct Scan {
    interest: Interest,
    pub users: BTreeMap<u32, User>,
    pub views: BTreeMap<u64, View>,
    pub opens: Vec<Open>,
    pub loops: Vec<(Loop, Cached)>,
    /// The first process that could not be read, and why.
    pub blind_spot: Option<String>,
    /// The id of every mount in any namespace, and whether it was kept.
    attached: BTreeMap<u32, bool>,
}

pub struct User {
    pub process: Process,
    pub pod: Option<PodUid>,
    pub namespace: Option<u64>,
    pub serves_fuse: bool,
    /// Its directory in /proc.
    directory: PathBuf,
}

/// A mount namespace, as far as it matters.
pub struct View {
    pub namespace: Namespace,
    pub mounts: Vec<(Mount, Option<Slot>)>,
    /// Its processes, or else the one that keeps it open. None if a bind mount keeps it.
    pub keepers: Vec<u32>,
}

pub struct Open {
    pub pid: u32,
    pub how: &'static str,
    pub path: PathBuf,
    pub file: Cached,
    /// The mount through which it was opened, if that was kept.
    pub mount: Option<Mount>,
}

impl Scan {
    pub fn take(mut interest: Interest) -> io::Result<Self> {
        let mounts = mountinfo::read()?;
        let mut loops = Vec::new();
        for device in Loop::all()? {
            let backing = device.backing(&mounts)?;
            if backing.node.is_some_and(|node| interest.devices.contains(&node)) {
                interest.devices.insert(device.device.number);
            }
            loops.push((device, backing));
        }
        let mut scan = Self { interest, loops, ..Self::default() };
        scan.add_view(Namespace::own()?, mounts, None)?;
        for pid in files::numbered("/proc")? {
            scan.of_process(pid, Self::add_user);
        }
        for pid in scan.users.keys().copied().collect::<Vec<_>>() {
            scan.of_process(pid, Self::add_opens);
        }
        for mut open in std::mem::take(&mut scan.opens) {
            open.mount = scan.mount_of(&open).cloned();
            scan.opens.push(open);
        }
        Ok(scan)
    }

    /// Whether the file's mount is in no namespace, as after a lazy unmount.
    pub fn is_detached(&self, mount_id: u32) -> bool {
        !self.attached.contains_key(&mount_id)
    }

    /// A process that is ending answers with all kinds of errors, so it is asked twice.
    fn of_process(&mut self, pid: u32, read: fn(&mut Self, u32) -> io::Result<()>) {
        let again = |scan: &mut Self| match Process::read(pid)? {
            Some(process) if !process.has_ended() => present(read(scan, pid)),
            _ => Ok(None),
        };
        if let Err(error) = present(read(self, pid)).or_else(|_| again(self)) {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => "; unmoor needs root, unconfined",
                _ => "",
            };
            let why = format!("cannot see what process {pid} has open: {error}{remedy}");
            self.blind_spot.get_or_insert(why);
        }
    }

    fn add_user(&mut self, pid: u32) -> io::Result<()> {
        let Some(process) = Process::read(pid)? else { return Ok(()) };
        if process.in_kernel || process.has_ended() {
            return Ok(());
        }
        let mut directory = PathBuf::from(format!("/proc/{pid}"));
        if process.zombie {
            let threads = files::numbered(directory.join("task"))?;
            directory.extend(threads.iter().find(|id| **id != pid).map(|id| format!("task/{id}")));
        }
        let handle = directory.join("ns/mnt");
        let namespace = present(fs::read_link(&handle))?.and_then(|name| inode_in(&name));
        let user = User { pod: process.pod()?, process, namespace, serves_fuse: false, directory };
        let table = user.directory.join("mountinfo");
        self.users.insert(pid, user);
        let Some(inode) = namespace else { return Ok(()) };
        if let Some(view) = self.views.get_mut(&inode) {
            view.keepers.push(pid);
            return Ok(());
        }
        // From inside, a chroot hides nothing.
        let namespace = Namespace { inode, way: vec![handle] };
        let mounts = match namespace.visit(|table| table()) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                File::open(table).and_then(mountinfo::read_from)
            }
            mounts => mounts,
        };
        present(mounts)?.map_or(Ok(()), |mounts| self.add_view(namespace, mounts, Some(pid)))
    }

    fn add_pinned(&mut self, namespace: Namespace, keeper: Option<u32>) -> io::Result<()> {
        if self.views.contains_key(&namespace.inode) {
            return Ok(());
        }
        let mounts = present(namespace.visit(|table| table()))
            .map_err(about(format!("cannot enter mount namespace {}", namespace.inode)))?;
        mounts.map_or(Ok(()), |mounts| self.add_view(namespace, mounts, keeper))
    }

    fn add_view(
        &mut self,
        namespace: Namespace,
        table: Vec<Mount>,
        keeper: Option<u32>,
    ) -> io::Result<()> {
        let (mut mounts, mut pinned) = (Vec::new(), Vec::new());
        for mount in table {
            if let Some(inode) = inode_in(&mount.root).filter(|_| mount.kind == "nsfs") {
                let way = namespace.way.iter().chain([&mount.point]).cloned().collect();
                pinned.push(Namespace { inode, way });
            }
            let slot = Slot::seen_at(&mount.point);
            let matters = self.interest.filesystems.contains(&mount.dev);
            self.attached.insert(mount.id, matters);
            if matters || slot.is_some() || namespace.is_own() {
                mounts.push((mount, slot));
            }
        }
        let keepers = keeper.into_iter().collect();
        self.views.insert(namespace.inode, View { namespace, mounts, keepers });
        pinned.into_iter().try_for_each(|namespace| self.add_pinned(namespace, None))
    }

    fn add_opens(&mut self, pid: u32) -> io::Result<()> {
        let Some(directory) = self.users.get(&pid).map(|user| user.directory.clone()) else {
            return Ok(());
        };
        for fd in files::numbered(directory.join("fd"))? {
            let info = directory.join(format!("fdinfo/{fd}"));
            self.add_link(pid, "open file", directory.join(format!("fd/{fd}")), Some(&info))?;
        }
        self.add_link(pid, "working directory", directory.join("cwd"), None)?;
        self.add_link(pid, "root directory", directory.join("root"), None)?;
        self.add_mappings(pid, &directory)
    }

    fn add_link(
        &mut self,
        pid: u32,
        how: &'static str,
        link: PathBuf,
        info: Option<&Path>,
    ) -> io::Result<()> {
        let path = match present(fs::read_link(&link)) {
            Ok(None) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::InvalidFilename => PathBuf::from("/"),
            path => path?.unwrap_or_default(),
        };
        if let Some(inode) = inode_in(&path) {
            return self.add_pinned(Namespace { inode, way: vec![link] }, Some(pid));
        }
        if !path.has_root() {
            return Ok(());
        }
        if path == Path::new("/dev/fuse") {
            self.users.entry(pid).and_modify(|user| user.serves_fuse = true);
        }
        // A failed filesystem refuses even this, and older kernels do not name the mount.
        let mut file = files::stat_cached(&link).unwrap_or_default();
        if let (None, Some(info)) = (file.mount_id, info) {
            let Some(info) = files::text(info)? else { return Ok(()) };
            let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
            file.mount_id = id.and_then(|id| id.trim().parse().ok());
        }
        self.keep(Open { pid, how, path, file, mount: None });
        Ok(())
    }

    fn add_mappings(&mut self, pid: u32, directory: &Path) -> io::Result<()> {
        let mut last = Vec::new();
        for line in BufReader::new(File::open(directory.join("maps"))?).split(b'\n') {
            let line = line?;
            let Some(start) = line.iter().position(|byte| *byte == b'/') else { continue };
            let (fields, path) = line.split_at(start);
            let mut fields = str::from_utf8(fields).unwrap_or_default().split(' ');
            let (Some(range), Some(access), Some(dev)) =
                (fields.next(), fields.next(), fields.nth(1))
            else {
                continue;
            };
            let shared = access.ends_with('s');
            if last == path && !shared {
                continue;
            }
            last = path.to_vec();
            let mut file = Cached { filesystem: Dev::parse(dev, 16), ..Cached::default() };
            let matters = file.filesystem.is_some_and(|it| self.interest.filesystems.contains(&it));
            if matters || (shared && !self.interest.devices.is_empty()) {
                let ends: Vec<&str> =
                    range.split('-').map(|end| end.trim_start_matches('0')).collect();
                let link = format!("/proc/{pid}/map_files/{}", ends.join("-"));
                let found = files::stat_cached(Path::new(&link)).unwrap_or_default();
                file = Cached { filesystem: file.filesystem, ..found };
            }
            self.keep(Open {
                pid,
                how: "mapped file",
                path: OsStr::from_bytes(path).into(),
                file,
                mount: None,
            });
        }
        Ok(())
    }

    fn keep(&mut self, open: Open) {
        let Cached { filesystem, mount_id, node } = open.file;
        let by_mount = mount_id.and_then(|id| self.attached.get(&id).copied());
        if filesystem.map_or(by_mount.is_none(), |dev| self.interest.filesystems.contains(&dev))
            || by_mount == Some(true)
            || node.is_some_and(|node| self.interest.devices.contains(&node))
        {
            self.opens.push(open);
        }
    }

    fn mount_of(&self, open: &Open) -> Option<&Mount> {
        match open.file.mount_id {
            Some(id) => self.views.values().flat_map(View::mounts).find(|mount| mount.id == id),
            None => {
                let view = self.views.get(&self.users.get(&open.pid)?.namespace?)?;
                let same = |mount: &&Mount| open.file.filesystem.is_none_or(|dev| dev == mount.dev);
                mountinfo::containing(view.mounts().filter(same), &open.path)
            }
        }
    }
}

impl View {
    fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().map(|(mount, _)| mount)
    }
}

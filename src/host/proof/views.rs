//! Every mount namespace, and the filesystems that are stacked on another's files.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use super::interest::{Interest, Located};
use crate::host::cached::{Cached, open_cached, stat_cached, stat_cached_at};
use crate::host::files::{about, present};
use crate::host::kubelet::layout::Slot;
use crate::host::mountinfo::{self, Dev, Mount};
use crate::host::namespace::{Namespace, Table, inode_in};

/// A mount namespace, with only its mounts of interest.
pub struct View {
    pub namespace: Namespace,
    pub mounts: Vec<(Arc<Mount>, Option<Slot>)>,
    /// The pids in the namespace, or else the one that has it open. Empty if a bind mount pins it.
    pub keepers: Vec<u32>,
}

/// Locates a file by its mount id, in constant time.
#[derive(Clone, Default)]
pub struct Index {
    pub interest: Interest,
    /// By mount id, for every namespace: the superblock's number, and [`Mount::renumbers`].
    attached: HashMap<u32, (Dev, bool)>,
    kept: HashMap<u32, Arc<Mount>>,
}

#[derive(Default)]
pub struct Views {
    pub index: Arc<Index>,
    pub all: BTreeMap<u64, View>,
    /// Filesystems such as overlays, each with one of its layers that is of interest.
    pub stacked: Vec<(Dev, Located)>,
    /// The type of every superblock that is mounted and has no device.
    pub kinds: HashMap<Dev, String>,
    /// A namespace that could not be entered.
    pub unseen: Option<String>,
    /// The stacked filesystems whose layers have been found.
    pub settled: HashSet<Dev>,
}

impl Index {
    /// The superblock of a file's mount, if that is in a namespace. Mount ids are reused at once,
    /// so the file's device number must match too.
    pub fn attached(&self, file: &Cached) -> Option<Dev> {
        let (dev, renumbers) = *self.attached.get(&file.mount_id?)?;
        (renumbers || file.filesystem.is_none_or(|own| own == dev)).then_some(dev)
    }

    pub fn locate(&self, file: &Cached) -> Located {
        let attached = self.attached(file);
        let mount = file.mount_id.and_then(|id| self.kept.get(&id));
        Located {
            filesystem: attached.or(file.filesystem),
            node: file.node,
            mount_id: file.mount_id,
            mount: mount.filter(|mount| Some(mount.dev) == attached).cloned(),
            ..Located::default()
        }
    }

    /// Looks a path up in the thread's namespace, whose mounts of interest are `mounts`. The flag
    /// is false if the path leads to no file that is in use.
    fn look_up(&self, path: &Path, mounts: &[(Arc<Mount>, Option<Slot>)]) -> (Located, bool) {
        if !path.has_root() {
            return (Located { path: path.to_owned(), ..Located::default() }, false);
        }
        let found = stat_if_cached(path);
        let file = match &found {
            Ok(file) => self.locate(file),
            Err(error) => {
                let mount = mountinfo::containing(mounts.iter().map(|it| &it.0), path);
                let mount = mount.filter(|mount| match error.kind() {
                    ErrorKind::NotFound | ErrorKind::NotADirectory => false,
                    // An open file's dentry is always cached, but on a share it can expire.
                    ErrorKind::WouldBlock => mount.is_remote(),
                    _ => true,
                });
                let filesystem = mount.map(|mount| mount.dev);
                Located { filesystem, mount: mount.cloned(), ..Located::default() }
            }
        };
        let is_found = found.err().is_none_or(|error| error.kind() == ErrorKind::Unsupported);
        (Located { path: path.to_owned(), slot: self.interest.slot_at(path), ..file }, is_found)
    }
}

pub fn stat_if_cached(path: &Path) -> io::Result<Cached> {
    // A lookup in /dev cannot wait for a server, and a plain `statx` works on every kernel.
    if path.starts_with("/dev") {
        return stat_cached(path);
    }
    stat_cached_at(open_cached(path)?, "")
}

impl Views {
    pub fn new(interest: Interest) -> Self {
        Self { index: Arc::new(Index { interest, ..Index::default() }), ..Self::default() }
    }

    /// Adds the namespace that a thread of the process `keeper` is in.
    pub fn add_inhabited(&mut self, inode: u64, thread: u32, keeper: u32) -> io::Result<()> {
        if let Some(view) = self.all.get_mut(&inode) {
            view.keepers.push(keeper);
            return Ok(());
        }
        // Read the table from inside the namespace, since a chroot hides mounts in /proc/PID.
        let namespace = Namespace { inode, way: vec![format!("/proc/{thread}/ns/mnt").into()] };
        let pinned = match namespace.visit(|table| self.read(&namespace, table, Some(keeper))) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let open = || File::open(format!("/proc/{thread}/mountinfo"));
                self.read(&namespace, &|keep| mountinfo::select_from(open()?, keep), Some(keeper))
            }
            read => read,
        };
        present(pinned)?.into_iter().flatten().try_for_each(|pinned| self.add(pinned, None))
    }

    /// Adds our own namespace, or one that a descriptor or a bind mount pins.
    pub fn add(&mut self, namespace: Namespace, keeper: Option<u32>) -> io::Result<()> {
        let inode = namespace.inode;
        if self.all.contains_key(&inode) {
            return Ok(());
        }
        let pinned = match present(namespace.visit(|table| self.read(&namespace, table, keeper))) {
            Ok(Some(pinned)) => pinned,
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                return Err(error).map_err(about(format!("cannot enter mount namespace {inode}")));
            }
            // The bind mount is covered or behind a dead share, or else the descriptor was closed.
            _ => {
                let why =
                    keeper.is_none().then(|| format!("mount namespace {inode} is out of reach"));
                self.unseen = why.or(self.unseen.take());
                return Ok(());
            }
        };
        pinned.into_iter().try_for_each(|pinned| self.add(pinned, None))
    }

    /// Reads a namespace's mounts from inside it. Returns the namespaces that its bind mounts pin.
    fn read(
        &mut self,
        namespace: &Namespace,
        table: Table,
        keeper: Option<u32>,
    ) -> io::Result<Vec<Namespace>> {
        let (index, mut pinned) = (Arc::make_mut(&mut self.index), Vec::new());
        let is_stacked =
            |mount: &Mount| !self.settled.contains(&mount.dev) && !mount.layers().is_empty();
        let mut rest = table(&mut |mount| {
            index.attached.insert(mount.id, (mount.dev, mount.renumbers()));
            if mount.is_remote() {
                self.kinds.entry(mount.dev).or_insert_with(|| mount.kind.clone());
            }
            if let Some(inode) = inode_in(&mount.root).filter(|_| mount.kind == "nsfs") {
                let way = namespace.way.iter().chain([&mount.point]).cloned().collect();
                pinned.push(Namespace { inode, way });
            }
            index.interest.has_mount(mount) || is_stacked(mount)
        })?;
        let keepers = Vec::from_iter(keeper);
        let mut view = View { namespace: namespace.clone(), mounts: Vec::new(), keepers };
        // A container's root overlay was mounted from outside, so its layer paths are invalid here.
        let is_named_here = |mount: &&Mount| {
            namespace.is_own() || mount.point != Path::new("/") || mount.kind != "overlay"
        };
        let stacked: Vec<Mount> =
            rest.iter().filter(is_named_here).filter(|it| is_stacked(it)).cloned().collect();
        self.keep(&mut rest, &mut view);
        for mount in stacked {
            if self.follow(&mount, &view.mounts) {
                self.keep(&mut rest, &mut view);
            }
        }
        self.all.insert(namespace.inode, view);
        Ok(pinned)
    }

    fn keep(&mut self, rest: &mut Vec<Mount>, view: &mut View) {
        let index = Arc::make_mut(&mut self.index);
        for mount in rest.extract_if(.., |mount| index.interest.has_mount(mount)).map(Arc::new) {
            index.kept.insert(mount.id, mount.clone());
            view.mounts.push((mount.clone(), Slot::seen_at(&mount.point)));
        }
    }

    /// Returns whether a layer of the mount is of interest. If so, the whole mount is from then on.
    fn follow(&mut self, mount: &Mount, here: &[(Arc<Mount>, Option<Slot>)]) -> bool {
        if self.settled.contains(&mount.dev) {
            return false;
        }
        let (mut matters, mut is_named_here) = (false, None);
        for layer in mount.layers() {
            let (file, found) = self.index.look_up(&layer, here);
            is_named_here.get_or_insert(found);
            if self.index.interest.has(&file) {
                self.stacked.push((mount.dev, file));
                matters = true;
            }
        }
        if matters {
            Arc::make_mut(&mut self.index).interest.whole.insert(mount.dev);
        }
        if matters || is_named_here == Some(true) {
            self.settled.insert(mount.dev);
        }
        matters
    }

    /// What each path names in one namespace, and whether it was found there.
    pub fn look_up(&self, inode: u64, paths: &[&Path]) -> Vec<(Located, bool)> {
        let unplaced = |path: &&Path| (Located { path: path.into(), ..Located::default() }, false);
        let inside = self.all.get(&inode).and_then(|view| {
            let each = paths.iter().map(|path| self.index.look_up(path, &view.mounts));
            view.namespace.visit(|_| Ok(each.collect())).ok()
        });
        inside.unwrap_or_else(|| paths.iter().map(unplaced).collect())
    }

    pub fn mounts(&self) -> impl Iterator<Item = (&View, &Arc<Mount>)> {
        self.all.values().flat_map(|view| view.mounts.iter().map(move |(mount, _)| (view, mount)))
    }
}

//! Picks out of a scan what has a hold on one volume, and tells whose hold it is.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use super::scan::{Interest, Open, Scan, User, View};
use crate::host::block::{self, Presence};
use crate::host::inventory::{Inventory, Local};
use crate::host::kubelet::layout::{self, Slot};
use crate::host::kubelet::running::is_kubelets_name;
use crate::host::mountinfo::{self, Dev, Mount};
use crate::host::namespace::Namespace;
use crate::host::process::Process;
use crate::host::source::{Source, Tree};
use crate::model::{PodUid, VolumeId};
use crate::release::Holder;
use crate::release::ports::Subject;

/// Host programs that touch a volume in the course of attaching, mounting or unmounting it.
const STORAGE_STACK: [&str; 18] = [
    "(udev-worker)",
    "blkid",
    "conmon",
    "containerd",
    "containerd-shim",
    "cri-dockerd",
    "crio",
    "crun",
    "dockerd",
    "iscsid",
    "mount",
    "multipath",
    "multipathd",
    "runc",
    "systemd-udevd",
    "udevd",
    "umount",
    "unmoor",
];

pub struct Finding {
    pub holder: Holder,
    pub hold: Hold,
    /// The holder's pod.
    pub pod: Option<PodUid>,
    /// It ends with the volume's pods and the kubelet's teardown, or can do no harm.
    pub expected: bool,
}

pub enum Hold {
    Process(Process),
    Mount { namespace: Namespace, mount: Mount },
    Kernel,
}

pub struct Claim<'a> {
    id: &'a VolumeId,
    inventory: &'a Inventory,
    local: Option<&'a Local>,
    pods: BTreeSet<&'a PodUid>,
    /// Devices that are wholly the volume's.
    devices: BTreeSet<Dev>,
    /// What device numbers cannot tell, each with whether other volumes may overlap it.
    trees: Vec<(&'a Tree, bool)>,
}

impl<'a> Claim<'a> {
    pub fn new(inventory: &'a Inventory, subject: &'a Subject) -> io::Result<Self> {
        let id = &subject.volume.id;
        let local = inventory.volumes.get(id);
        let (mut devices, mut trees) = (BTreeSet::new(), Vec::new());
        for source in local.iter().flat_map(|local| &local.sources) {
            if let Some(device) = source.device()
                && device.presence()? == Presence::Replaced
            {
                continue;
            }
            if let Some(device) = source.own_device() {
                devices.extend(device.family()?);
            }
            match source {
                Source::Filesystem(tree, _) if tree.dev.is_anonymous() => trees.push((tree, false)),
                Source::Directory(tree, _) | Source::Share(tree) => trees.push((tree, true)),
                Source::Filesystem(..) | Source::Raw(_) => {}
            }
        }
        let pods = subject.pods.iter().chain(local.into_iter().flat_map(Local::pods)).collect();
        Ok(Self { id, inventory, local, pods, devices, trees })
    }

    pub fn add_to(&self, interest: &mut Interest) {
        interest.devices.extend(&self.devices);
        interest.filesystems.extend(&self.devices);
        interest.filesystems.extend(self.trees.iter().map(|(tree, _)| tree.dev));
    }

    /// Processes first: they are what an operator can act on.
    pub fn findings(mut self, scan: &Scan) -> io::Result<Vec<Finding>> {
        let in_kernel = self.in_kernel(scan)?;
        let mut findings = Vec::new();
        let mut named = BTreeSet::new();
        for open in &scan.opens {
            let Some(user) = scan.users.get(&open.pid) else { continue };
            if self.is_open(scan, open, user) && named.insert(open.pid) {
                let how = format!("{} {}", open.how, open.path.display());
                findings.push(Finding {
                    holder: holder(Some(user), how),
                    hold: Hold::Process(user.process.clone()),
                    pod: user.pod.clone(),
                    expected: self.expects(user),
                });
            }
        }
        findings.extend(in_kernel);
        for view in scan.views.values() {
            self.in_view(scan, view, &mut findings);
        }
        Ok(findings)
    }

    /// A loop device over the volume is another way into it, so it joins the claim.
    fn in_kernel(&mut self, scan: &Scan) -> io::Result<Vec<Finding>> {
        let mut findings = Vec::new();
        let mut add = |command, how, expected| {
            let holder = Holder { pid: None, command, how };
            findings.push(Finding { holder, hold: Hold::Kernel, pod: None, expected });
        };
        for number in &self.devices {
            for name in block::stacked_on(*number)? {
                add(name, "stacked on its device".to_owned(), true);
            }
        }
        for (device, backing) in &scan.loops {
            let is_own = |dev: Option<Dev>| dev.is_some_and(|dev| self.devices.contains(&dev));
            let in_tree = || {
                !self.trees.is_empty()
                    && mountinfo::containing(&self.inventory.mounts, &device.file)
                        .is_some_and(|mount| self.in_tree(mount, &device.file, None))
            };
            if is_own(backing.node) || is_own(backing.filesystem) || in_tree() {
                let how = format!("loop device over {}", device.file.display());
                let is_kubelets = backing.node.is_some() && layout::is_kubelets(&device.file);
                add(device.device.path.clone(), how, is_kubelets);
                if is_own(backing.node) {
                    self.devices.insert(device.device.number);
                }
            }
        }
        Ok(findings)
    }

    fn in_view(&self, scan: &Scan, view: &View, findings: &mut Vec<Finding>) {
        let namespace = &view.namespace;
        let keepers = || view.keepers.iter().filter_map(|pid| scan.users.get(pid));
        // A shell that has entered a container's namespace does not make it any less the pod's.
        let keeper = keepers().find(|user| user.pod.is_some()).or_else(|| keepers().next());
        let keeper = keeper.filter(|_| !namespace.is_own());
        let pod = keeper.and_then(|user| user.pod.as_ref());
        for (mount, slot) in &view.mounts {
            if !self.is_mounted(mount, slot.as_ref(), namespace, pod) {
                continue;
            }
            let how = format!("mounted at {} in another namespace", mount.point.display());
            let how = if namespace.is_own() {
                format!("mounted at {}", mount.point.display())
            } else {
                how
            };
            let expected = layout::is_kubelets(&mount.point)
                || (namespace.is_own() && mount.point.starts_with(&self.inventory.root))
                || keeper.is_some_and(|user| self.expects(user))
                // A FUSE driver keeps the first mount for itself, and binds it for the kubelet.
                || self.is_fuse();
            findings.push(Finding {
                holder: holder(keeper, how),
                hold: Hold::Mount { namespace: namespace.clone(), mount: mount.clone() },
                pod: pod.cloned(),
                expected,
            });
        }
    }

    fn is_mounted(
        &self,
        mount: &Mount,
        slot: Option<&Slot>,
        namespace: &Namespace,
        pod: Option<&PodUid>,
    ) -> bool {
        let Some(local) = self.local else { return false };
        self.devices.contains(&mount.dev)
            || (namespace.is_own() && local.mounts.contains(mount))
            || match slot {
                // A copy of a device node's bind holds nothing.
                Some(slot) => local.owns(slot) && (namespace.is_own() || !slot.is_block()),
                None => self.in_tree(mount, &mount.point, pod),
            }
    }

    fn is_open(&self, scan: &Scan, open: &Open, user: &User) -> bool {
        let dev = open.mount.as_ref().map(|mount| mount.dev).or(open.file.filesystem);
        if [dev, open.file.node].iter().flatten().any(|dev| self.devices.contains(dev)) {
            return true;
        }
        if let Some(mount) = &open.mount {
            return self.in_tree(mount, &open.path, user.pod.as_ref());
        }
        // A detached mount no longer says which part of its filesystem it was. Any part of a share
        // counts; a disk has too many innocent ones.
        let Some(id) = open.file.mount_id.filter(|id| scan.is_detached(*id)) else { return false };
        self.trees.iter().any(|(tree, _)| match dev {
            Some(dev) => dev == tree.dev && (id == tree.mount_id || !self.has_device()),
            None => id == tree.mount_id,
        })
    }

    /// Whether a path is in one of its trees, and not in use as part of another volume.
    fn in_tree(&self, mount: &Mount, path: &Path, pod: Option<&PodUid>) -> bool {
        let Some(local) = self.local else { return false };
        self.trees.iter().any(|(tree, may_overlap)| {
            if !tree.covers(mount, path) {
                return false;
            }
            if let Some(slot) = Slot::seen_at(&mount.point).filter(|_| *may_overlap) {
                return local.owns(&slot);
            }
            let is_same_filesystem = tree.is_distinct()
                || self.has_device()
                || local.mounts.iter().any(|own| own.dev == tree.dev);
            is_same_filesystem && !(*may_overlap && self.is_neighbours(mount, path, pod))
        })
    }

    fn is_neighbours(&self, mount: &Mount, path: &Path, pod: Option<&PodUid>) -> bool {
        let Some(pod) = pod.filter(|pod| !self.pods.contains(pod)) else { return false };
        let mut others = self.inventory.volumes.iter().filter(|(id, _)| *id != self.id);
        others.any(|(_, other)| {
            other.pods().any(|user| user == pod)
                && other.sources.iter().filter_map(Source::tree).any(|it| it.covers(mount, path))
        })
    }

    fn expects(&self, user: &User) -> bool {
        let command = user.process.command.as_str();
        (user.serves_fuse && self.is_fuse())
            || match &user.pod {
                Some(pod) => self.pods.contains(pod),
                None => is_kubelets_name(command) || STORAGE_STACK.contains(&command),
            }
    }

    fn has_device(&self) -> bool {
        self.local.is_some_and(|local| local.sources.iter().any(|it| it.device().is_some()))
    }

    fn is_fuse(&self) -> bool {
        self.trees.iter().any(|(tree, _)| tree.is_fuse())
    }
}

fn holder(user: Option<&User>, how: String) -> Holder {
    Holder {
        pid: user.map(|user| user.process.pid),
        command: user.map_or("a mount", |user| &user.process.command).to_owned(),
        how,
    }
}

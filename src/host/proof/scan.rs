//! One pass over every thread, mount namespace and loop device. It waits for no file server.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use unmoor_core::model::PodUid;

use super::census::Superblocks;
use super::detached::{Detached, Sample};
use super::interest::{Interest, Located};
use super::loops::{self, Backed};
use super::opens::{Found, Open, Part, ScanContext, ScannedTask};
use super::unseen::{self, Unseen};
use super::views::Views;
use super::{kernel, stack, watchdog};
use crate::host::block::Loop;
use crate::host::files::{self, present};
use crate::host::mountinfo::{Dev, Mount};
use crate::host::namespace::{Namespace, inode_in};
use crate::host::process::{self, Process, Resource};
use crate::host::source;
use crate::host::threads::WORKER_NAME;

/// A process can pass its files to a child and exit, so each round scans the newly started ones.
const ROUNDS: usize = 3;

#[derive(Default)]
pub struct Scan {
    pub users: BTreeMap<u32, User>,
    pub views: Views,
    pub opens: Vec<Open>,
    /// Filesystems in use through a mount that is in no namespace, by their files' device number.
    pub detached: BTreeMap<Dev, Detached>,
    samples: BTreeMap<Dev, (u32, Sample)>,
    pub loops: Vec<Backed>,
    /// Files that swap, nfsd or LIO holds, as (holder, verb for the message, file).
    pub in_kernel: Vec<(&'static str, &'static str, Located)>,
    pub census: Superblocks,
    pub unseen: Unseen,
    /// The first process that could not be read, and why.
    pub blind_spot: Option<String>,
}

pub struct User {
    pub process: Process,
    pub pod: Option<PodUid>,
    pub serves_fuse: bool,
    namespace: Option<u64>,
    has_ring: bool,
}

impl User {
    pub fn name(&self) -> String {
        format!("{} (pid {})", self.process.command, self.process.pid)
    }
}

impl Scan {
    pub fn take(mut interest: Interest) -> io::Result<Self> {
        // Track every loop device's mounts: which volume backs it is known only after reading them.
        let loops = Loop::all()?;
        for device in &loops {
            let family = stack::with_uppers(&device.device)?.into_iter().map(|(number, _)| number);
            interest.whole.extend(family);
        }
        let mut scan = Self { views: Views::new(interest), ..Self::default() };
        let own = Namespace::own()?;
        scan.census.count()?;
        scan.views.add(own.clone(), None)?;
        let mut listed = BTreeSet::new();
        for _ in 0..ROUNDS {
            let mut tasks = Vec::new();
            for pid in files::numbered("/proc")?.into_iter().filter(|pid| listed.insert(*pid)) {
                tasks.extend(scan.tasks_of(pid));
            }
            if tasks.is_empty() {
                break;
            }
            scan.add_opens(tasks)?;
        }
        scan.census.count()?;
        scan.describe_detached()?;
        scan.loops = loops::place(loops, &scan.views, own.inode)?;
        for (who, how, path) in kernel::listed()? {
            let files = scan.views.look_up(own.inode, &[&path]).into_iter();
            scan.in_kernel.extend(files.map(|(file, _)| (who, how, file)));
        }
        let silent =
            scan.loops.iter().find(|it| it.is_silent && !scan.views.index.interest.has(&it.file));
        scan.unseen.silent_loop = silent.map(|it| {
            format!("{} over {} does not answer", it.device.device.path, it.device.file.display())
        });
        scan.unseen.known = scan.unseen.known.take().or(scan.views.unseen.take());
        Ok(scan)
    }

    /// The mounts that have this number, in any namespace.
    pub fn mounts_of(&self, dev: Dev) -> impl Iterator<Item = &Arc<Mount>> {
        self.views.mounts().map(|(_, mount)| mount).filter(move |mount| mount.dev == dev)
    }

    fn describe_detached(&mut self) -> io::Result<()> {
        // Skip NFS and FUSE: sysfs identifies them without a call to their servers.
        let samples = std::mem::take(&mut self.samples).into_values();
        let (pids, samples): (Vec<u32>, Vec<Sample>) =
            samples.filter(|(_, it)| matches!(source::bdi(it.dev), Ok(None))).unzip();
        let answers = watchdog::each(samples.clone(), Sample::describe)?;
        for ((pid, sample), answer) in pids.into_iter().zip(samples).zip(answers) {
            let Some(Some(detached)) = answer else { continue };
            // Another mount may show its layers. The agent's own program is on such an overlay,
            // since its container's mounts went when it entered the host's.
            if detached.kind == Some("overlay") && !self.views.settled.contains(&sample.dev) {
                self.doubt(
                    pid,
                    "uses an overlay that was unmounted lazily, whose layers are unknown",
                );
            }
            self.detached.insert(sample.dev, detached);
        }
        Ok(())
    }

    /// Reading an exiting process fails with all kinds of errors, so a failure is retried once.
    fn tasks_of(&mut self, pid: u32) -> Vec<ScannedTask> {
        let tasks = present(self.add_user(pid)).or_else(|_| present(self.add_user(pid)));
        tasks.inspect_err(|error| self.cannot_see(pid, error)).ok().flatten().unwrap_or_default()
    }

    fn add_user(&mut self, pid: u32) -> io::Result<Vec<ScannedTask>> {
        let Some(process) = Process::read(pid)? else { return Ok(Vec::new()) };
        if process.in_kernel || process.has_ended() {
            return Ok(Vec::new());
        }
        let mut threads = process.threads()?;
        // Skip our own workers: they have files open only for this scan, or to test a device.
        let is_worker = |id: &u32| {
            pid == std::process::id()
                && files::text(format!("/proc/{id}/comm"))
                    .is_ok_and(|it| it.as_deref() == Some(WORKER_NAME))
        };
        threads.retain(|id| !((process.zombie && *id == pid) || is_worker(id)));
        let task = |part| move |thread| ScannedTask { pid, thread, part };
        let mut tasks =
            Vec::from_iter(distinct(&threads, Resource::Descriptors).map(task(Part::Descriptors)));
        let mut namespaces = Vec::new();
        for thread in distinct(&threads, Resource::Directories) {
            tasks.push(task(Part::Directories)(thread));
            let name = present(fs::read_link(format!("/proc/{thread}/ns/mnt")))?;
            let inode = name.and_then(|it| inode_in(&it));
            if let Some(inode) = inode.filter(|it| !namespaces.contains(it)) {
                namespaces.push(inode);
                self.views.add_inhabited(inode, thread, pid)?;
            }
        }
        tasks.extend(threads.first().copied().map(task(Part::Mappings)));
        let (pod, namespace) = (process.pod()?, namespaces.first().copied());
        self.users
            .insert(pid, User { process, pod, serves_fuse: false, namespace, has_ring: false });
        Ok(tasks)
    }

    fn add_opens(&mut self, tasks: Vec<ScannedTask>) -> io::Result<()> {
        let context = ScanContext::new(self.views.index.clone())?;
        let walk = move |task: &ScannedTask| {
            // Reading an exiting thread fails with all kinds of errors, so retry if it lives.
            context.walk(*task).or_else(|_| match Process::read(task.thread)? {
                Some(thread) if !thread.zombie => context.walk(*task),
                _ => Ok(Found::default()),
            })
        };
        for (task, found) in tasks.iter().zip(watchdog::each(tasks.clone(), walk)?) {
            match found.map(|found| self.add_found(*task, found?)) {
                Some(Ok(())) => {}
                Some(Err(error)) => self.cannot_see(task.pid, &error),
                None => self.doubt(task.pid, "hangs, and what it has open cannot be read"),
            }
        }
        Ok(())
    }

    fn add_found(&mut self, task: ScannedTask, mut found: Found) -> io::Result<()> {
        let Some(user) = self.users.get_mut(&task.pid) else { return Ok(()) };
        user.serves_fuse |= found.serves_fuse;
        user.has_ring |= !found.rings.is_empty();
        let (name, namespace, has_ring) =
            (user.name(), user.namespace.unwrap_or_default(), user.has_ring);
        self.opens.append(&mut found.opens);
        if !found.sockets.is_empty() {
            self.unseen.sockets.push((name, task.thread, found.sockets));
        }
        for sample in found.detached {
            self.samples.entry(sample.dev).or_insert((task.pid, sample));
        }
        if found.maps_a_ring && !has_ring {
            self.doubt(task.pid, "has an io_uring with no descriptor");
        }
        for fd in found.rings {
            match unseen::registered_files(task.thread, fd)? {
                Some(paths) => self.add_registered(task.pid, namespace, &paths),
                None => self.doubt(task.pid, "has an io_uring that does not list its files"),
            }
        }
        found.namespaces.into_iter().try_for_each(|pinned| self.views.add(pinned, Some(task.pid)))
    }

    fn add_registered(&mut self, pid: u32, namespace: u64, paths: &[PathBuf]) {
        if paths.is_empty() {
            return;
        }
        let paths: Vec<&Path> = paths.iter().map(PathBuf::as_path).collect();
        for (file, found) in self.views.look_up(namespace, &paths) {
            if self.views.index.interest.has(&file) {
                self.opens.push(Open { pid, how: "io_uring file", file, only_reads: false });
            } else if !found {
                self.doubt(pid, &format!("has {} in an io_uring", file.path.display()));
            }
        }
    }

    fn doubt(&mut self, pid: u32, what: &str) {
        if let Some(user) = self.users.get(&pid) {
            self.unseen.known.get_or_insert_with(|| format!("{} {what}", user.name()));
        }
    }

    fn cannot_see(&mut self, pid: u32, error: &io::Error) {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "; unmoor needs root, unconfined",
            _ => "",
        };
        let why = format!("cannot see what process {pid} has open: {error}{remedy}");
        self.blind_spot.get_or_insert(why);
    }
}

/// One thread for each copy of the resource. A copy may come twice, but none is left out.
fn distinct(threads: &[u32], resource: Resource) -> impl Iterator<Item = u32> {
    let mut known: Option<[u32; 2]> = None;
    threads.iter().copied().filter(move |thread| {
        let is_new = !known.iter().flatten().any(|it| process::share(resource, *it, *thread));
        if is_new {
            known = Some([known.map_or(*thread, |[first, _]| first), *thread]);
        }
        is_new
    })
}

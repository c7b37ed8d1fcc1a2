//! Pods' cgroups: v1 or v2, with the systemd or cgroupfs driver. Needs no kubelet or runtime.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::libc;
use nix::sys::signal::Signal;
use unmoor_core::model::PodUid;
use unmoor_core::safety::Processes;

use super::cgroup_path::pod_named;
use super::files::{self, about, present};
use super::mountinfo::{self, Mount};
use super::process::Process;

/// How far below the hierarchy's root `kubepods` may be: under the kubelet's `--cgroup-root`, or
/// under the runtime's own cgroup.
const DEEPEST_ROOT: usize = 4;
const KILL_ROUNDS: usize = 20;

/// What a pod's cgroup holds.
pub struct Census {
    pub processes: Processes,
    /// The start time of the pod's sandbox, or else of its oldest process, in ticks since boot.
    pub started: Option<u64>,
    /// The names of the containers' cgroups that hold a process, other than the sandbox's.
    pub containers: BTreeSet<String>,
    /// The `cgroup.events` files, which change under cgroup v2 when a container becomes empty.
    pub events: Vec<PathBuf>,
}

/// A snapshot of every pod's cgroups. A pod has several if the kubelet's cgroup driver has changed,
/// or if the runtime uses another driver and puts the containers outside the kubelet's cgroup.
pub struct PodCgroups(BTreeMap<PodUid, Vec<PathBuf>>);

impl PodCgroups {
    pub fn find(mounts: &[Mount]) -> io::Result<Self> {
        let v1 = |controller: &str| {
            mounts.iter().find(|mount| mount.kind == "cgroup" && mount.point.ends_with(controller))
        };
        let v2 = || {
            let all = mounts.iter().filter(|mount| mount.kind == "cgroup2");
            all.min_by_key(|mount| !mount.point.starts_with("/sys/fs/cgroup"))
        };
        let hierarchy = v1("freezer").or_else(|| v1("pids")).or_else(|| v1("memory")).or_else(v2);
        let hierarchy = hierarchy.ok_or_else(|| io::Error::other("no cgroups are mounted"))?;
        Self::under(&hierarchy.point).map_err(about("cannot read the pods' cgroups"))
    }

    pub(super) fn under(hierarchy: &Path) -> io::Result<Self> {
        let mut level = vec![hierarchy.to_owned()];
        let mut pending = Vec::new();
        for _ in 0..DEEPEST_ROOT {
            level.retain(|group| !is_leaf(group));
            let below: io::Result<Vec<_>> = level.iter().map(|group| children(group)).collect();
            level = below?.into_iter().flatten().collect();
            pending.extend(level.extract_if(.., |group| name(group).contains("kubepods")));
        }
        let mut pods = BTreeMap::<_, Vec<_>>::new();
        while let Some(group) = pending.pop() {
            match pod_named(name(&group)) {
                Some(pod) => pods.entry(pod).or_default().push(group),
                None => pending.extend(children(&group)?),
            }
        }
        Ok(Self(pods))
    }

    pub fn is_running(&self, pod: &PodUid) -> io::Result<bool> {
        Ok(!self.pids(pod)?.is_empty())
    }

    pub fn count(&self, pod: &PodUid) -> io::Result<Census> {
        let groups = self.groups(pod)?;
        let (mut scaffolding, mut writers) = (BTreeSet::new(), BTreeSet::new());
        let mut containers = BTreeSet::new();
        for group in &groups {
            let pids = pids_in(std::slice::from_ref(group))?.into_iter();
            let (idle, busy): (Vec<_>, Vec<_>) = pids.partition(|pid| is_scaffolding(pod, *pid));
            if !busy.is_empty() {
                containers.extend(self.container(pod, group).map(str::to_owned));
            }
            scaffolding.extend(idle);
            writers.extend(busy);
        }
        let oldest = if scaffolding.is_empty() { &writers } else { &scaffolding };
        Ok(Census {
            processes: Processes { all: scaffolding.len() + writers.len(), writers: writers.len() },
            containers,
            started: oldest.iter().filter_map(|pid| Some(Process::read(*pid).ok()??.started)).min(),
            events: groups.iter().map(|group| group.join("cgroup.events")).collect(),
        })
    }

    /// The container that a cgroup belongs to. A container may make cgroups below its own.
    fn container<'a>(&self, pod: &PodUid, group: &'a Path) -> Option<&'a str> {
        let is_pods = |path: &Path| self.0.get(pod).into_iter().flatten().any(|it| it == path);
        group.ancestors().find(|it| is_pods(it) || it.parent().is_some_and(is_pods)).map(name)
    }

    /// Each container's first process.
    pub fn firsts(&self, pod: &PodUid) -> io::Result<Vec<Process>> {
        let mut writers = self.members(pod)?;
        writers.retain(|process| !is_scaffolding(pod, process.pid));
        let pids: BTreeSet<u32> = writers.iter().map(|process| process.pid).collect();
        writers.retain(|process| !pids.contains(&process.parent));
        Ok(writers)
    }

    pub fn kill(&self, pod: &PodUid) -> io::Result<()> {
        let mut groups = self.0.get(pod).into_iter().flatten();
        if groups.all(|group| files::set(&group.join("cgroup.kill"), "1").is_ok()) {
            return Ok(());
        }
        // No `cgroup.kill` in v1 or before Linux 5.14. Repeat, to catch children forked meanwhile.
        let mut killed = BTreeSet::new();
        for _ in 0..KILL_ROUNDS {
            let mut fresh = self.members(pod)?;
            fresh.retain(|process| killed.insert(process.pid));
            if fresh.is_empty() {
                break;
            }
            fresh.iter().map(|it| it.signal(Signal::SIGKILL)).fold(Ok(()), Result::and)?;
        }
        // A process that the v1 freezer has frozen cannot die until it is thawed.
        for group in self.groups(pod)? {
            present(files::set(&group.join("freezer.state"), "THAWED"))?;
        }
        Ok(())
    }

    fn members(&self, pod: &PodUid) -> io::Result<Vec<Process>> {
        let read = self.pids(pod)?.into_iter().filter_map(|pid| Process::read(pid).transpose());
        let mut members: Vec<Process> = read.collect::<io::Result<_>>()?;
        // A pid may have been reused between the listing and the reading of its start time.
        let still = self.pids(pod)?;
        members.retain(|process| still.contains(&process.pid));
        Ok(members)
    }

    fn pids(&self, pod: &PodUid) -> io::Result<BTreeSet<u32>> {
        pids_in(&self.groups(pod)?)
    }

    fn groups(&self, pod: &PodUid) -> io::Result<Vec<PathBuf>> {
        let mut pending = self.0.get(pod).cloned().unwrap_or_default();
        let mut groups = Vec::new();
        while let Some(group) = pending.pop() {
            pending.extend(children(&group)?);
            groups.push(group);
        }
        Ok(groups)
    }
}

fn pids_in(groups: &[PathBuf]) -> io::Result<BTreeSet<u32>> {
    let mut pids = BTreeSet::new();
    for group in groups {
        let listed = match files::text(group.join("cgroup.procs")) {
            // A threaded cgroup's processes are listed by its parent.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => continue,
            listed => listed.map_err(about(group.display()))?.unwrap_or_default(),
        };
        pids.extend(parse_pids(&listed).map_err(about(group.display()))?);
    }
    Ok(pids)
}

pub(super) fn parse_pids(listed: &str) -> io::Result<Vec<u32>> {
    listed.lines().map(|line| line.parse().map_err(io::Error::other)).collect()
}

/// Whether a process is the sandbox's pause process or a runtime's shim. Neither writes to volumes.
fn is_scaffolding(pod: &PodUid, pid: u32) -> bool {
    let read = |file: &str| files::text(format!("/proc/{pid}/{file}")).ok().flatten();
    match read("comm").as_deref() {
        Some("conmon" | "conmonrs" | "containerd-shim") => true,
        // A workload may have this name too, but a real pause has no arguments and no pod files.
        Some("pause" | "pod") => {
            read("cmdline").is_some_and(|line| line.matches('\0').count() < 2)
                && (fs::read(format!("/proc/{pid}/mountinfo")).and_then(|it| mountinfo::parse(&it)))
                    .is_ok_and(|mounts| !is_container_of(pod, &mounts))
        }
        _ => false,
    }
}

/// Whether `mounts` is the mount table of one of the pod's containers. The kubelet bind-mounts
/// `/etc/hosts` and the termination log from the pod's directory into each.
pub fn is_container_of(pod: &PodUid, mounts: &[Mount]) -> bool {
    mounts.iter().any(|mount| {
        let mut rest = mount.root.iter().skip_while(|name| **name != *pod.0).skip(1);
        rest.next().is_some_and(|name| name == "etc-hosts" || name == "containers")
    })
}

fn name(group: &Path) -> &str {
    group.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Most services' cgroups have no children. The link count shows that more cheaply than a listing.
fn is_leaf(group: &Path) -> bool {
    fs::metadata(group).is_ok_and(|directory| directory.nlink() == 2)
}

fn children(group: &Path) -> io::Result<Vec<PathBuf>> {
    let child = |entry: fs::DirEntry| Ok(entry.file_type()?.is_dir().then(|| entry.path()));
    let list = || fs::read_dir(group)?.filter_map(|it| it.and_then(child).transpose()).collect();
    Ok(present(list())?.unwrap_or_default())
}

//! What the path of a cgroup says: whose pod or which service it is.

use unmoor_core::model::PodUid;

/// The pod that a `/proc/PID/cgroup` file places its process in. The outermost counts.
pub fn pod_of(cgroups: &str) -> Option<PodUid> {
    paths(cgroups).flat_map(|(_, path)| path.split('/')).find_map(pod_named)
}

/// The systemd service that a `/proc/PID/cgroup` file places its process in.
pub fn service_of(cgroups: &str) -> Option<String> {
    let in_hierarchy = |name: &str| paths(cgroups).find(|(controllers, _)| *controllers == name);
    let (_, path) = in_hierarchy("name=systemd").or_else(|| in_hierarchy(""))?;
    let unit = path.split('/').find(|name| name.ends_with(".service") || name.ends_with(".scope"));
    unit.filter(|unit| unit.ends_with(".service")).map(str::to_owned)
}

fn paths(cgroups: &str) -> impl Iterator<Item = (&str, &str)> {
    cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

pub fn pod_named(name: &str) -> Option<PodUid> {
    // A runtime with the cgroupfs driver uses systemd's `SLICE:PREFIX:ID` as a directory name.
    let name = name.split_once(':').map_or(name, |(slice, _)| slice);
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.split_once("kubepods")?.1.rsplit_once("-pod")?.1.replace('_', "-"),
        None => name.strip_prefix("pod")?.to_owned(),
    };
    // A UUID, or a static pod's hash. This keeps `podman` and `podruntime` out.
    let is_uid = uid.len() >= 32 && uid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
    is_uid.then_some(PodUid(uid))
}

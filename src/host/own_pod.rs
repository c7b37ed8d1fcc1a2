//! Which pod this process is in. With `hostNetwork`, the host name is the node's and not the pod's.

use unmoor_core::model::PodUid;

use super::mountinfo::{self, Mount};
use super::{cgroup_path, files};

/// Candidates for the name of this process's pod.
pub fn own_pod_names() -> Vec<String> {
    let given = ["POD_NAME", "HOSTNAME"].into_iter().filter_map(|it| std::env::var(it).ok());
    given.chain(nix::unistd::gethostname().ok().and_then(|it| it.into_string().ok())).collect()
}

pub fn own_pod_uid() -> Option<PodUid> {
    let by_cgroup =
        files::text("/proc/self/cgroup").ok().flatten().and_then(|it| cgroup_path::pod_of(&it));
    by_cgroup.or_else(|| by_mounts(&mountinfo::read().ok()?))
}

/// A cgroup namespace hides the pod's cgroup, but these mounts still come from the pod's directory.
fn by_mounts(mounts: &[Mount]) -> Option<PodUid> {
    let is_kubelets = |it: &&Mount| {
        ["/etc/hosts", "/dev/termination-log"]
            .iter()
            .any(|file| it.point == std::path::Path::new(file))
    };
    mounts.iter().filter(is_kubelets).find_map(|mount| {
        let uid = mount.root.iter().skip_while(|part| *part != "pods").nth(1)?;
        Some(PodUid(uid.to_str()?.to_owned()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_containers_own_files_name_its_pod() {
        let uid = |point: &str| {
            let root = "/var/lib/kubelet/pods/1234/etc-hosts".into();
            by_mounts(&[Mount { root, point: point.into(), ..Mount::default() }])
        };
        assert_eq!(
            [uid("/etc/hosts"), uid("/run/other/etc/hosts")],
            [Some(PodUid("1234".into())), None]
        );
    }
}

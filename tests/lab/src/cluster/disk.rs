//! The workers' root disks: the cached Debian root, plus what belongs to this cluster.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use unmoor_lab_control::process::run;
use unmoor_lab_control::{ControlPlane, Tool};

use crate::paths;
use crate::worker::Worker;

pub fn make_roots(plane: &ControlPlane, root: &Path, binary: &Path, image: &Path) -> Result<()> {
    let staging = paths::cluster("staging");
    let copy = |how: &str, from: &Path, to: &Path| {
        run(Command::new("cp").args([how, "--remove-destination", "-RT"]).arg(from).arg(to))
    };
    copy("-al", root, &staging)?;
    let add = |from: &Path, to: &str| copy("-L", from, &staging.join(to));
    add(&paths::source("tests/lab/node/overlay"), "")?;
    add(&plane.kubernetes().program("kubelet"), "usr/local/bin/kubelet")?;
    add(binary, "usr/local/bin/lab")?;
    add(image, "var/lib/lab-image.tar")?;
    add(&plane.ca_certificate(), "etc/kubernetes/ca.crt")?;
    add(&plane.dir().join("pki/apiserver.crt"), "etc/kubernetes/kubelet.crt")?;
    add(&plane.dir().join("pki/apiserver.key"), "etc/kubernetes/kubelet.key")?;
    for worker in Worker::WITH_SPARE {
        let user = format!("system:node:{worker}");
        let kubeconfig = plane.kubeconfig_for_user(&user, &["system:nodes"])?;
        add(&kubeconfig, &format!("etc/kubernetes/{worker}.kubeconfig"))?;
        // For the agent as a host unit.
        let kubeconfig =
            plane.kubeconfig_for_user(&format!("unmoor:node:{worker}"), &["unmoor:nodes"])?;
        std::fs::rename(kubeconfig, worker.file("unmoor.kubeconfig"))?;
    }
    // The name comes from the kernel's command line.
    let _ = std::fs::remove_file(staging.join("etc/hostname"));

    let [first, copies @ ..] = Worker::WITH_SPARE.map(|worker| worker.file("disk"));
    let options = ["-q", "-e", "remount-ro", "-E", "lazy_itable_init=0", "-d"];
    run(Tool::MKFS_EXT4.command()?.args(options).arg(&staging).arg(&first).arg("8G"))?;
    copies.iter().try_for_each(|disk| copy("--sparse=always", &first, disk).map(drop))?;
    Ok(std::fs::remove_dir_all(staging)?)
}

//! Longhorn's image, from the user's files.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use unmoor_lab_control::process::run;
use unmoor_lab_control::tools::cache_dir;

use crate::artifacts::{self, Image, Root, fingerprint};
use crate::paths;
use crate::progress::step;

const PROGRAMS: [&str; 10] = [
    "longhorn-manager",
    "nsmounter",
    "longhorn",
    "longhorn-instance-manager",
    "instance-manager",
    "tgtd",
    "tgtadm",
    "grpc_health_probe",
    "csi-attacher",
    "csi-node-driver-registrar",
];

pub fn image(parts: &Path) -> Result<Image> {
    let all = PROGRAMS.into_iter().chain([super::install::MANIFEST]);
    let missing = Vec::from_iter(all.filter(|name| !parts.join(name).is_file())).join(", ");
    ensure!(
        missing.is_empty(),
        "{} lacks {missing}; docs/contributing.md says what each is",
        parts.display()
    );
    let programs = PROGRAMS.map(|name| parts.join(name));
    let [dockerfile, entry] =
        ["Dockerfile", "entry.sh"].map(|name| paths::source("tests/lab/longhorn").join(name));
    let debian = Root::Longhorn.path()?;
    let recipe = paths::source("tests/lab/longhorn/build-root.sh");
    let inputs = programs.iter().chain([&dockerfile, &entry, &recipe]);
    let tag = inputs.map(|file| fingerprint(file)).collect::<Result<String>>()?;
    let dir = cache_dir().join("longhorn-image");
    let archive = dir.join(format!("{tag}.tar"));
    if !archive.exists() {
        step("Building the image longhorn", || {
            let root = paths::fresh(dir.clone())?.join("root");
            run(Command::new("cp").arg("-al").arg(debian).arg(&root))?;
            run(Command::new("install").args(&programs).arg(root.join("usr/local/bin")))?;
            std::fs::copy(entry, root.join("entry.sh"))?;
            artifacts::build(&reference(&tag), &dockerfile, &dir, &archive, &[])
        })?;
    }
    Ok(Image { binary: parts.join(PROGRAMS[0]), archive, tag })
}

pub(super) fn reference(tag: &str) -> String {
    format!("localhost/longhorn:{tag}")
}

//! Where a volume's bytes are kept, and how the lab reads them with no kernel client.

use std::path::Path;

use anyhow::{Result, bail};
use unmoor_lab_control::Tool;
use unmoor_lab_control::process::run;

use super::{Server, ceph, program, run_script};
use crate::cluster::Order;
use crate::paths;
use crate::progress::{PATIENCE, wait};
use crate::worker::Worker;

const PASSPHRASE: &str = "secret,id=key,data=lab";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// A SCSI disk that an attach hot-plugs.
    Disk,
    /// The same, with a driver that takes 20 s to unstage it.
    Slow,
    Rbd,
    /// LUKS on a logical unit with two paths.
    Iscsi,
    /// Replicas on the workers' own disks.
    Longhorn,
}

impl Storage {
    /// The end of a volume's handle, and but for Longhorn the name of its script in
    /// `tests/lab/backends`.
    pub const fn backend(self) -> Option<&'static str> {
        match self {
            Self::Disk => None,
            Self::Slow => Some("slow"),
            Self::Rbd => Some("rbd"),
            Self::Iscsi => Some("iscsi"),
            Self::Longhorn => Some("longhorn"),
        }
    }

    pub fn of(handle: &str) -> Self {
        let suffix = handle.rsplit('-').next();
        let all = [Self::Slow, Self::Rbd, Self::Iscsi, Self::Longhorn];
        all.into_iter().find(|storage| storage.backend() == suffix).unwrap_or(Self::Disk)
    }

    pub const fn is_hot_plugged(self) -> bool {
        matches!(self, Self::Disk | Self::Slow)
    }

    /// Moves the plain image at [`paths::volume`] to where this storage keeps it.
    pub fn import(self, handle: &str) -> Result<()> {
        let file = paths::volume(handle);
        match self {
            // Longhorn first has to say where the replicas go.
            Self::Disk | Self::Slow | Self::Longhorn => {}
            Self::Rbd => {
                ceph::start()?;
                let features = "--image-feature=layering,exclusive-lock";
                ceph::rbd(&["import", features, &format!("/lab/volumes/{handle}"), handle])?;
                std::fs::remove_file(file)?;
            }
            Self::Iscsi => {
                Order::Start(Server::IscsiTarget).send()?;
                let encrypted = file.with_extension("luks");
                let mut convert = Tool::QEMU_IMG.command()?;
                convert.args(["convert", "--object", PASSPHRASE, "-fraw", "-Oluks"]);
                convert.arg("-okey-secret=key,iter-time=1").arg(&file).arg(&encrypted);
                // It times its key derivation, and gives up when that took less than a clock tick.
                wait("qemu-img", PATIENCE, || run(&mut convert))?;
                std::fs::rename(encrypted, file)?;
            }
        }
        Ok(())
    }

    /// Copies the plain image, or only its first mebibyte, to a file.
    pub fn export(self, handle: &str, to: &Path, only_head: bool) -> Result<()> {
        let file = paths::volume(handle);
        match self {
            Self::Disk | Self::Slow => drop(std::fs::copy(file, to)?),
            Self::Longhorn => bail!("only a worker can read {handle}"),
            Self::Rbd => {
                let head = if only_head { "2>/dev/null | head -c 1M" } else { "" };
                let export = format!("timeout 120 rbd export --no-progress \"$0\" - {head}");
                run(program(&["sh", "-c", &export, handle])?.stdout(std::fs::File::create(to)?))?;
            }
            Self::Iscsi => {
                let mut dd = Tool::QEMU_IMG.command()?;
                dd.args(["dd", "--object", PASSPHRASE, "--image-opts", "-U", "bs=1M"]);
                dd.arg(format!("if=driver=luks,key-secret=key,file.filename={}", file.display()));
                run(dd.arg(format!("of={}", to.display())).args(only_head.then_some("count=1")))?;
            }
        }
        Ok(())
    }

    /// The server's part of an attach. Ceph has none: any client with the key may map an image.
    pub fn grant(self, handle: &str, node: Worker) -> Result<()> {
        if self == Self::Iscsi {
            run_script("iscsi", &["attach", handle, &node.address().to_string()])?;
        }
        Ok(())
    }

    /// The server's part of a detach. Returns what `node` still has there that keeps others out.
    pub fn revoke(self, handle: &str, node: Worker) -> Result<Vec<String>> {
        match self {
            Self::Disk | Self::Slow | Self::Longhorn => Ok(Vec::new()),
            Self::Rbd => ceph::claims(handle, node),
            Self::Iscsi => run_script("iscsi", &["detach", handle]).map(|_| Vec::new()),
        }
    }
}

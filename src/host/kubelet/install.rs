//! Where the kubelet is installed. A wrong directory is an error, never a node with no volumes.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::layout;
use super::running::{DEFAULT_DIRECTORY, Flags, MICROK8S_DIRECTORY, MICROK8S_SOCKET, socket_path};
use crate::host::files::{self, about, present};
use crate::host::mountinfo::Mount;

const REMEDY: &str = "set kubeletDir (--kubelet-dir) to the kubelet's --root-dir";

/// k3s writes its runtime's address here at each start, whichever runtime that is.
const K3S_CRICTL: &str = "/var/lib/rancher/k3s/agent/etc/crictl.yaml";

const USUAL_DIRECTORIES: [&str; 4] = [
    DEFAULT_DIRECTORY,
    "/var/lib/k0s/kubelet",
    MICROK8S_DIRECTORY,
    "/var/lib/rancher/k3s/agent/kubelet",
];

/// A distribution's own runtime comes first: Docker's containerd may run beside it.
const USUAL_SOCKETS: [&str; 7] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k3s/cri-dockerd/cri-dockerd.sock",
    "/run/k0s/containerd.sock",
    MICROK8S_SOCKET,
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/containerd/containerd.sock",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Install {
    /// The kubelet's directory with symlinks resolved, as in the mount table.
    pub directory: PathBuf,
    /// The same directory as the kubelet passes it to drivers. Their containers may know only this.
    pub named: PathBuf,
    pub runtime_socket: Option<PathBuf>,
    pub unit: Option<String>,
    pub hosts_api: bool,
}

/// All that is known without touching the disk.
#[derive(Clone, Debug, Default)]
pub struct KubeletHints {
    pub configured: Option<PathBuf>,
    pub running: Option<Flags>,
    pub remembered: Option<Install>,
    pub mounts: Vec<Mount>,
}

impl KubeletHints {
    pub fn resolve(&self) -> io::Result<Install> {
        let (named, directory) = self.directory()?;
        let remembered = self.remembered.clone().filter(|old| old.directory == directory);
        let remembered = remembered.unwrap_or_default();
        Ok(Install {
            directory,
            named,
            runtime_socket: self.runtime_socket(remembered.runtime_socket),
            unit: remembered.unit,
            hosts_api: self.running.as_ref().map_or(remembered.hosts_api, |flags| flags.hosts_api),
        })
    }

    /// What an earlier run found, unless a setting or flag contradicts it. Used if the disk fails.
    pub fn remembered(&self) -> Option<Install> {
        let asked = self.configured.as_ref().or(self.certain());
        let fits = |old: &Install| asked.is_none_or(|it| *it == old.named || *it == old.directory);
        self.remembered.clone().filter(fits)
    }

    fn certain(&self) -> Option<&PathBuf> {
        let flags = self.running.as_ref()?;
        flags.directory_is_certain.then_some(&flags.directory)
    }

    fn directory(&self) -> io::Result<(PathBuf, PathBuf)> {
        let in_use = self.certain().map(|named| (named, validate(named)));
        match (&self.configured, in_use) {
            (Some(configured), Some((named, Ok(directory)))) => {
                if inode(&validate(configured)?)? != inode(&directory)? {
                    let (configured, named) = (configured.display(), named.display());
                    return Err(wrong(format!("the kubelet uses {named}, not {configured}")));
                }
                Ok((named.clone(), directory))
            }
            (Some(configured), _) => Ok((std::path::absolute(configured)?, validate(configured)?)),
            (None, Some((named, directory))) => Ok((named.clone(), directory?)),
            (None, None) => self.likeliest(),
        }
    }

    /// The directory with pods' mounts in it, or else the one whose pods changed last.
    fn likeliest(&self) -> io::Result<(PathBuf, PathBuf)> {
        let mut mounted: Vec<PathBuf> =
            self.mounts.iter().filter_map(|mount| layout::root_above(&mount.point)).collect();
        mounted.dedup();
        let names = (self.running.iter().map(|flags| flags.directory.clone()))
            .chain(self.remembered.iter().map(|old| old.named.clone()))
            .chain(USUAL_DIRECTORIES.map(PathBuf::from))
            .chain(mounted.iter().cloned());
        let mut best = None;
        for named in names {
            let directory = match validate(&named) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => continue,
                directory => directory?,
            };
            let changed = fs::metadata(directory.join("pods")).and_then(|pods| pods.modified());
            let rank = (mounted.contains(&directory), changed.ok());
            if best.as_ref().is_none_or(|(best, _)| rank > *best) {
                best = Some((rank, (named, directory)));
            }
        }
        best.map(|(_, found)| found).ok_or_else(|| {
            wrong(format!("found no kubelet directory (tried {})", USUAL_DIRECTORIES.join(", ")))
        })
    }

    fn runtime_socket(&self, remembered: Option<PathBuf>) -> Option<PathBuf> {
        let stated = self.running.as_ref().and_then(|flags| {
            let (file, key) = match flags.is_k3s {
                true => (Some(Path::new(K3S_CRICTL)), "runtime-endpoint"),
                false => (flags.config_file.as_deref(), "containerRuntimeEndpoint"),
            };
            flags.runtime_socket.clone().or_else(|| endpoint_in(&files::text(file?).ok()??, key))
        });
        let mut usual = USUAL_SOCKETS.iter().map(PathBuf::from);
        stated.or(remembered).or_else(|| usual.find(|socket| socket.exists()))
    }
}

/// The runtime's socket under `key` of a configuration file, which is YAML or JSON.
pub fn endpoint_in(config: &str, key: &str) -> Option<PathBuf> {
    let mut lines = config.lines().filter(|line| !line.trim_start().starts_with('#'));
    let (_, rest) = lines.find_map(|line| line.split_once(key))?;
    let value =
        rest.trim_start_matches(['"', '\'', ':', ' ']).split(['"', '\'', ' ', ',']).next()?;
    value.contains('/').then(|| socket_path(value))
}

fn validate(named: &Path) -> io::Result<PathBuf> {
    let unreadable = || about(format!("cannot read {}", named.display()));
    let Some(directory) = present(fs::canonicalize(named)).map_err(unreadable())? else {
        return Err(wrong(format!("{} does not exist", named.display())));
    };
    for sign in ["pods", "plugins/kubernetes.io"] {
        if present(fs::read_dir(directory.join(sign))).map_err(unreadable())?.is_some() {
            return Ok(directory);
        }
    }
    Err(wrong(format!("{} is not a kubelet's directory: it has no `pods`", named.display())))
}

fn inode(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

fn wrong(cause: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, format!("{cause}; {REMEDY}"))
}

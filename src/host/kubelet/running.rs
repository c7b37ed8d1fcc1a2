//! Finds the kubelet's process, under whichever name its distribution runs it.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::host::process::Process;
use crate::host::{cgroup_path, files};

pub const DEFAULT_DIRECTORY: &str = "/var/lib/kubelet";
pub const MICROK8S_DIRECTORY: &str = "/var/snap/microk8s/common/var/lib/kubelet";
pub const MICROK8S_SOCKET: &str = "/var/snap/microk8s/common/run/containerd.sock";
const HEALTHZ_PORT: u16 = 10248;
const STATUS_PERIOD: &str = "node-status-update-frequency";

#[derive(Clone, Debug)]
pub struct KubeletProcess {
    pub process: Process,
    pub flags: Flags,
    pub unit: Option<String>,
}

/// What a kubelet's command line says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flags {
    pub directory: PathBuf,
    /// False for a guess: k3s and MicroK8s do not show the kubelet's flags, so a default is used.
    pub directory_is_certain: bool,
    pub runtime_socket: Option<PathBuf>,
    /// k3s erases its arguments, so they may lack a socket that it was given.
    pub is_k3s: bool,
    pub config_file: Option<PathBuf>,
    /// `--config-dir` is set, so drop-ins may override `config_file`.
    pub has_config_directory: bool,
    pub status_period: Option<Duration>,
    pub healthz_port: u16,
    pub hosts_api: bool,
}

pub fn is_kubelets_name(command: &str) -> bool {
    matches!(command, "kubelet" | "kubelite" | "k3s" | "k3s-server" | "k3s-agent")
}

impl Flags {
    /// None for a process that runs no kubelet, such as `k3s kubectl`.
    pub fn parse(command: &str, arguments: &[String]) -> Option<Self> {
        // k3s rewrites its command line as one string.
        let words: Vec<&str> = match command {
            "kubelet" => arguments.iter().map(String::as_str).collect(),
            _ => arguments.iter().flat_map(|argument| argument.split_whitespace()).collect(),
        };
        let flag = |name: &str| values(&words, name).last().copied();
        let passed_on = |name: &str| {
            let passed = values(&words, "kubelet-arg");
            passed.iter().rev().find_map(|value| {
                value.trim_start_matches('-').strip_prefix(name)?.strip_prefix('=')
            })
        };
        let (default, socket, hosts_api) = match (command, words.get(1).copied()) {
            ("kubelet", Some("--version" | "--help")) => return None,
            ("kubelet", _) => (DEFAULT_DIRECTORY, None, false),
            ("kubelite", _) => {
                let worker = flag("start-control-plane") == Some("false");
                (MICROK8S_DIRECTORY, Some(MICROK8S_SOCKET), !worker)
            }
            _ if !is_kubelets_name(command) => return None,
            (_, role) => {
                let has = |name: &str| words.contains(&name);
                let server = has("server") || (role.is_none() && command == "k3s-server");
                let agent = has("agent") || (role.is_none() && command == "k3s-agent");
                (server || agent).then_some((DEFAULT_DIRECTORY, None, server))?
            }
        };
        let directory = flag("root-dir").or_else(|| passed_on("root-dir"));
        let port = flag("healthz-port").or_else(|| passed_on("healthz-port"));
        let period = flag(STATUS_PERIOD).or_else(|| passed_on(STATUS_PERIOD));
        Some(Self {
            directory: directory.unwrap_or(default).into(),
            directory_is_certain: directory.is_some() || command == "kubelet",
            runtime_socket: flag("container-runtime-endpoint").or(socket).map(socket_path),
            is_k3s: command.starts_with("k3s"),
            config_file: flag("config").map(PathBuf::from),
            has_config_directory: flag("config-dir").is_some(),
            status_period: period.and_then(|period| humantime::parse_duration(period).ok()),
            healthz_port: port.and_then(|port| port.parse().ok()).unwrap_or(HEALTHZ_PORT),
            hosts_api,
        })
    }
}

pub fn socket_path(endpoint: &str) -> PathBuf {
    endpoint.strip_prefix("unix://").unwrap_or(endpoint).into()
}

/// Each value of `--name=value` or `--name value`.
fn values<'a>(words: &[&'a str], name: &str) -> Vec<&'a str> {
    let value = |(at, word): (usize, &&'a str)| match word.strip_prefix("--")?.strip_prefix(name)? {
        "" => words.get(at + 1).copied(),
        rest => rest.strip_prefix('='),
    };
    words.iter().enumerate().filter_map(value).collect()
}

impl KubeletProcess {
    pub fn find() -> io::Result<Option<Self>> {
        // Reading a command line can block on that process's memory, so filter by name first.
        for pid in files::numbered("/proc")? {
            if files::text(format!("/proc/{pid}/comm"))?.is_some_and(|c| is_kubelets_name(&c))
                && let Some(running) = Self::read(pid)?
            {
                return Ok(Some(running));
            }
        }
        Ok(None)
    }

    fn read(pid: u32) -> io::Result<Option<Self>> {
        let Some(process) = Process::read(pid)? else { return Ok(None) };
        if process.has_ended() || is_nested(&process)? {
            return Ok(None);
        }
        let Some(mut flags) = Flags::parse(&process.command, &arguments(pid)?) else {
            return Ok(None);
        };
        // k0s and RKE2 may move their kubelet to a cgroup that is named after another unit.
        let supervisor = Process::read(process.parent)?
            .filter(|parent| matches!(parent.command.as_str(), "k0s" | "rke2"));
        let unit = cgroup_path::service_of(&supervisor.as_ref().unwrap_or(&process).cgroups()?)
            .filter(|unit| !is_someone_elses(unit));
        flags.hosts_api |= unit.as_deref() == Some("k0scontroller.service");
        Ok(Some(Self { process, flags, unit }))
    }
}

fn arguments(pid: u32) -> io::Result<Vec<String>> {
    let pid = Pid::from_u32(pid);
    let mut system = System::new().map_err(|error| io::Error::other(error.to_string()))?;
    let command_only = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, command_only);
    let words = system.process(pid).map(sysinfo::Process::cmd).unwrap_or_default();
    Ok(words.iter().map(|word| word.to_string_lossy().into_owned()).collect())
}

/// Whether this kubelet belongs to a nested cluster, which runs in a pod or a container here.
fn is_nested(process: &Process) -> io::Result<bool> {
    let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/pid")).ok();
    let theirs = namespace(&process.pid.to_string());
    Ok(process.pod()?.is_some() || (theirs.is_some() && theirs != namespace("self")))
}

/// Units that a kubelet is in if started by hand or as a container. unmoor must not stop these.
fn is_someone_elses(unit: &str) -> bool {
    ["containerd", "crio", "docker", "ssh", "user@", "cloud-", "getty@", "cron"]
        .iter()
        .any(|prefix| unit.starts_with(prefix))
}

//! Processes, told apart by their start time so that a reused id is never mistaken or signalled.

use std::io;
use std::num::NonZeroI32;

use nix::libc;
use nix::sys::signal::Signal;
use rustix::process::{self, Pid, PidfdFlags};
use unmoor_core::model::PodUid;

use super::{cgroup_path, files};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub command: String,
    /// The main thread has ended. Other threads may still run.
    pub zombie: bool,
    pub in_kernel: bool,
    threads: u32,
    /// The start time, in clock ticks since boot.
    pub started: u64,
}

impl Process {
    pub fn read(pid: u32) -> io::Result<Option<Self>> {
        let Some(stat) = files::text(format!("/proc/{pid}/stat"))? else { return Ok(None) };
        let malformed = || io::Error::other(format!("/proc/{pid}/stat is malformed"));
        Self::parse(pid, &stat).map(Some).ok_or_else(malformed)
    }

    fn parse(pid: u32, stat: &str) -> Option<Self> {
        const PF_KTHREAD: u64 = 0x0020_0000;
        let (command, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| rest.split(' ').nth(number - 3);
        Some(Self {
            pid,
            // A process that is being reaped has no parent.
            parent: field(4)?.parse().unwrap_or(0),
            command: command.to_owned(),
            zombie: matches!(field(3)?, "Z" | "X"),
            in_kernel: field(9)?.parse::<u64>().ok()? & PF_KTHREAD != 0,
            threads: field(20)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
        })
    }

    /// The ids of its threads, the main thread first.
    pub fn threads(&self) -> io::Result<Vec<u32>> {
        let mut all = vec![self.pid];
        if self.threads > 1 {
            let listed = files::numbered(format!("/proc/{}/task", self.pid))?;
            all.extend(listed.into_iter().filter(|id| *id != self.pid));
        }
        Ok(all)
    }

    pub fn has_ended(&self) -> bool {
        self.zombie && self.threads <= 1
    }

    pub fn is_alive(&self) -> io::Result<bool> {
        Ok(Self::read(self.pid)?.is_some_and(|now| now.started == self.started && !now.has_ended()))
    }

    pub fn cgroups(&self) -> io::Result<String> {
        Ok(files::text(format!("/proc/{}/cgroup", self.pid))?.unwrap_or_default())
    }

    pub fn pod(&self) -> io::Result<Option<PodUid>> {
        Ok(cgroup_path::pod_of(&self.cgroups()?))
    }

    /// Succeeds if the process has already ended.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        self.signal_by_number(signal as i32)
    }

    /// Takes a number, since [`Signal`] lacks real-time signals. One stops systemd in a container.
    pub fn signal_by_number(&self, signal: i32) -> io::Result<()> {
        let pid =
            i32::try_from(self.pid).ok().filter(|pid| *pid > 1 && self.pid != std::process::id());
        let Some((pid, signal)) = pid.and_then(Pid::from_raw).zip(NonZeroI32::new(signal)) else {
            return Err(io::Error::other(format!("{} must not be ended", self.command)));
        };
        // SAFETY: the signal goes to another process, so those that our libc reserves are harmless.
        let signal = unsafe { process::Signal::from_raw_nonzero_unchecked(signal) };
        let pidfd = process::pidfd_open(pid, PidfdFlags::empty());
        if !self.is_alive()? {
            return Ok(());
        }
        let sent = match pidfd {
            Ok(pidfd) => process::pidfd_send_signal(pidfd, signal),
            // Before Linux 5.3.
            Err(_) => process::kill_process(pid, signal),
        };
        files::present(sent.map_err(io::Error::from))
            .map(drop)
            .map_err(files::about(format!("cannot signal {} (pid {})", self.command, self.pid)))
    }
}

/// A resource that threads may or may not share, numbered as in kcmp(2).
#[derive(Clone, Copy)]
pub enum Resource {
    Descriptors = 2,
    /// The root and working directories. Threads that share these share a mount namespace.
    Directories = 3,
}

/// Whether two threads are known to share `resource`.
pub fn share(resource: Resource, one: u32, other: u32) -> bool {
    // SAFETY: the call takes numbers and touches no memory.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, resource as i32, 0_usize, 0_usize) == 0 }
}

/// Whether one of our threads is blocked, as opposed to running or waiting for a CPU.
pub fn is_asleep(thread: i32) -> bool {
    let stat = files::text(format!("/proc/self/task/{thread}/stat")).ok().flatten();
    stat.is_some_and(|stat| stat.rsplit_once(") ").is_some_and(|(_, it)| !it.starts_with('R')))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_command_may_look_like_the_fields_after_it() {
        let stat = "7 (a) Z 9 (b) S 3 7 7 0 -1 4194560 1 0 0 0 0 0 0 0 20 0 2 0 555 1 1";
        let process = Process::parse(7, stat).unwrap();
        assert_eq!((process.command.as_str(), process.parent), ("a) Z 9 (b", 3));
        assert_eq!((process.zombie, process.threads, process.started), (false, 2, 555));
    }

    #[test]
    fn a_reused_id_is_not_signalled() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let process = Process::read(child.id()).unwrap().unwrap();
        let earlier = Process { started: process.started - 1, ..process.clone() };
        earlier.signal(Signal::SIGKILL).unwrap();
        process.signal(Signal::SIGTERM).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    }
}

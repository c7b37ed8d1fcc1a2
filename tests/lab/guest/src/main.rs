//! What the lab runs inside its guests. It shares no code with unmoor.

mod backend;
mod csi;
mod grpc;
mod registrar;
mod service;
mod writer;

use std::os::unix::process::CommandExt;

use anyhow::{Result, bail};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, Signal};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["/pause"] => pause(),
        [_, "service"] => service::run(),
        [_, "csi", ref drivers @ ..] => csi::run(drivers),
        [_, "write", ref options @ ..] => writer::run(options),
        [_, "on-host", script] => on_host(script),
        _ => bail!("commands: service | csi DRIVER... | write [--stubborn] FILE... | on-host SH"),
    }
}

/// The first process of a container ignores SIGTERM unless it asks for it.
fn termination() -> Result<SigSet> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    Ok(signals)
}

/// Must be called before any other thread starts.
fn exit_on_termination() -> Result<()> {
    let signals = termination()?;
    std::thread::spawn(move || signals.wait().map(|_| std::process::exit(0)));
    Ok(())
}

fn pause() -> Result<()> {
    termination()?.wait()?;
    Ok(())
}

/// Lets a pod with an empty image run the node's programs. It stays in the pod's cgroup.
fn on_host(script: &str) -> Result<()> {
    setns(std::fs::File::open("/proc/1/ns/mnt")?, CloneFlags::CLONE_NEWNS)?;
    Err(std::process::Command::new("/bin/sh").args(["-c", script]).exec().into())
}

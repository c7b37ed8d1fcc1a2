//! The scan for holders on a node with 200,000 descriptors and 20,000 mounts, beside a plain walk
//! that reads the link of every descriptor. It needs root, and runs in namespaces of its own.
//!
//! `cargo bench --bench scan` prints a table, and fails if the scan takes over three times as long
//! as the walk, or 32 MiB. `UNMOOR_BINARY` names another binary to measure.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::mount::{MsFlags, mount, umount};
use serde_json::Value;

const DESCRIPTORS: usize = 200_000;
/// Few enough descriptors in each for the usual limit of 1,024.
const PROCESSES: usize = 200;
const MOUNTS: usize = 20_000;
const RUNS: usize = 7;
const MOST_TIMES: f64 = 3.0;
const MOST_MIB: f64 = 32.0;
const KUBELET: &str = "/run/kubelet";

fn main() -> Result<()> {
    if std::process::id() != 1 {
        ensure!(nix::unistd::geteuid().is_root(), "this benchmark needs root");
        let flags = ["--mount", "--pid", "--fork", "--mount-proc", "--kill-child"];
        let inside = Command::new("unshare").args(flags).arg(std::env::current_exe()?).status()?;
        std::process::exit(inside.code().unwrap_or(1));
    }
    let volume = lay_out()?;
    println!("| Descriptors | Plain walk | `unmoor volumes` | Times | Peak memory |");
    println!("|---|---|---|---|---|");
    let file = |at: usize| Ok(File::create(format!("{volume}/{at}"))?.into());
    let mut within = row("files of the volume", false, file)?;

    fs::create_dir("/run/unmoor")?;
    unmoor::cli::block_on(async {
        let state = "/run/unmoor".as_ref();
        Ok(unmoor::host::Machine::discover(Some(KUBELET.into()), None, state)
            .await?
            .remember()
            .await?)
    })?;
    umount(volume.as_str())?;
    within &=
        row("files, sockets and event counters; the volume is free", true, |at| match at % 3 {
            0 => Ok(File::create(format!("/run/file-{at}"))?.into()),
            1 => Ok(UnixDatagram::unbound()?.into()),
            // SAFETY: the call takes two numbers, and the descriptor is new.
            _ => Ok(unsafe {
                std::os::fd::FromRawFd::from_raw_fd(nix::errno::Errno::result(libc::eventfd(0, 0))?)
            }),
        })?;
    ensure!(within, "the target is {MOST_TIMES} times the walk, and under {MOST_MIB} MiB");
    Ok(())
}

/// One ext4 volume, and a mount table with paths as long as a kubelet's. Gives the volume's path.
fn lay_out() -> Result<String> {
    let pod = |n: usize| format!("{KUBELET}/pods/{n:08}-0000-4000-8000-000000000000");
    let volume = format!("{}/volumes/kubernetes.io~csi/data", pod(0));
    let script = format!(
        r#"mount -t tmpfs tmpfs /run; mkdir -p {volume}/mount /run/secret
        echo '{{"driverName": "d", "volumeHandle": "h"}}' >{volume}/vol_data.json
        truncate -s 16M /run/disk; mkfs.ext4 -q -N 2000 /run/disk; mount -o loop /run/disk {volume}/mount"#
    );
    ensure!(Command::new("sh").args(["-ec", &script]).status()?.success(), "cannot make a volume");
    let bind = |from: &str, to: &str| {
        fs::create_dir_all(to)?;
        anyhow::Ok(mount(
            Some(from),
            to,
            None::<&str>,
            MsFlags::MS_BIND | MsFlags::MS_REC,
            None::<&str>,
        )?)
    };
    // Each mount takes longer than the last, so they are copied a hundred at a time.
    for n in 1..100 {
        bind(
            "/run/secret",
            &format!("/run/pod/volumes/kubernetes.io~projected/kube-api-access-{n:05}"),
        )?;
    }
    (1..=MOUNTS / 100).try_for_each(|n| bind("/run/pod", &pod(n)))?;
    Ok(format!("{volume}/mount"))
}

/// Prints the medians for one kind of descriptor, and says whether they are within the target.
fn row(name: &str, is_free: bool, open: impl Fn(usize) -> Result<OwnedFd>) -> Result<bool> {
    let start = |_| {
        let all: Vec<OwnedFd> = (0..DESCRIPTORS / PROCESSES).map(&open).collect::<Result<_>>()?;
        all.iter().try_for_each(|fd| fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop))?;
        Ok(Command::new("sleep").arg("1000").spawn()?)
    };
    let crowd: Vec<Child> = (0..PROCESSES).map(start).collect::<Result<_>>()?;
    let (mut walks, mut scans, mut peak) = (Vec::new(), Vec::new(), 0.0_f64);
    for _ in 0..RUNS {
        walks.push(walk()?);
        let (took, mib, report) = scan()?;
        let volume = &report["volumes"][0];
        let holders = volume["holders"].as_array().map(Vec::len);
        let expected = if is_free { 0 } else { PROCESSES };
        ensure!(
            volume["free"] == is_free && holders == Some(expected),
            "{:.500}",
            report.to_string()
        );
        scans.push(took);
        peak = peak.max(mib);
    }
    for mut process in crowd {
        process.kill()?;
        process.wait()?;
    }
    let [walk, scan] = [walks, scans].map(|mut times| {
        times.sort();
        times[RUNS / 2].as_secs_f64()
    });
    println!("| {name} | {walk:.2} s | {scan:.2} s | {:.1} | {peak:.0} MiB |", scan / walk);
    Ok(scan <= MOST_TIMES * walk && peak < MOST_MIB)
}

fn walk() -> Result<Duration> {
    let (began, mut links) = (Instant::now(), 0);
    for process in fs::read_dir("/proc")? {
        for fd in fs::read_dir(process?.path().join("fd")).into_iter().flatten() {
            links += usize::from(fs::read_link(fd?.path()).is_ok());
        }
    }
    ensure!(links >= DESCRIPTORS, "the walk read only {links} links");
    Ok(began.elapsed())
}

/// The time, the peak memory in MiB, and the report of one whole run of the command.
fn scan() -> Result<(Duration, f64, Value)> {
    let binary = std::env::var_os("UNMOOR_BINARY").unwrap_or(env!("CARGO_BIN_EXE_unmoor").into());
    let mut command = Command::new(binary);
    command.args(["volumes", "--kubelet-dir", KUBELET, "-o", "json"]);
    let began = Instant::now();
    let mut child = command.stdout(File::create("/run/report")?).spawn()?;
    // The kernel's figure at exit would start from this process's own peak.
    let mut kib = None;
    while child.try_wait()?.is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak = status.split_once("VmHWM:").and_then(|(_, it)| it.split_whitespace().next());
        kib = peak.and_then(|it| it.parse::<f64>().ok()).or(kib);
        std::thread::sleep(Duration::from_millis(5));
    }
    let took = began.elapsed();
    let report = serde_json::from_slice(&fs::read("/run/report")?).context("the scan failed")?;
    Ok((took, kib.context("the scan ended unmeasured")? / 1024.0, report))
}

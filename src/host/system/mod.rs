//! systemd, logind, and this process's own place on the host.
//!
//! Every call to the bus has a time limit and reads the present value, never a cached one. State
//! that must outlive a process is kept on `/run`, so nothing here needs a writable disk.

mod bus;
mod kubelet;
mod kubelet_namespace;
pub mod logind;
mod notify;
mod private;
mod process;
mod run_dir;
pub mod systemd;

use std::time::Duration;

pub(crate) use kubelet::kubelet_shuts_down;
pub use kubelet::{has_stopped_units, start_stopped_units, stop_kubelet_unit};
pub(crate) use kubelet_namespace::KubeletNamespace;
use nix::time::{ClockId, clock_gettime};
pub(crate) use notify::notify;
pub use process::{enter_host, lock_memory};
pub(crate) use process::{has_stuck_thread, in_host_namespace};
pub use run_dir::{FileLock, RunDir, remove_file, write_file};
pub use systemd::is_stopping;

/// The time since boot, by the clock that logind's timer and every other process here share.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

/// What the kubelet reports as the Node's `bootID`.
pub fn boot_id() -> Option<String> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(text.trim().to_owned())
}

//! All access to the host: the kernel, systemd, the container runtime and the CSI drivers.
//!
//! Nothing here blocks the async runtime's thread, and nothing that a release calls writes to the
//! disk or runs a program from it. What cannot be read is an error, never an empty result.

mod block;
mod cached;
mod cgroup;
mod cgroup_path;
mod data;
mod device_mapper;
mod files;
pub(crate) mod guard;
mod inotify;
mod inventory;
mod journal;
mod kubelet;
mod machine;
mod mapping;
pub(crate) mod mountinfo;
mod namespace;
mod own_pod;
mod path_watch;
mod process;
pub(crate) mod program;
mod proof;
mod single_flight;
mod source;
pub(crate) mod system;
mod takeover;
#[cfg(test)]
mod tests;
mod threads;
mod unstaging;
pub mod write_probe;

pub(crate) use machine::CountOrder;
pub use machine::{Machine, VolumeReport};
pub(crate) use own_pod::{own_pod_names, own_pod_uid};
pub use threads::Threads;

//! Installs the lab's tools and runs a real Kubernetes control plane.
//!
//! Nothing started here outlives its owner: every process ends when its handle is dropped, or when
//! the process that started it dies.
//!
//! ```no_run
//! # async fn example() -> anyhow::Result<()> {
//! use unmoor_lab_control::{ControlPlane, Options};
//!
//! let plane = ControlPlane::start(Options::default()).await?;
//! let admin: kube::Client = plane.client().await?;
//! # Ok(()) }
//! ```

mod bmc;
mod cluster_api;
mod flags;
mod kubeconfig;
pub mod metadata;
mod parts;
mod pki;
mod plane;
pub mod process;
pub mod tools;

pub use bmc::{Bmc, Chassis};
pub use cluster_api::ClusterApi;
pub use kubeconfig::client_from;
pub use parts::Parts;
pub use plane::{Component, ControlPlane, Options, SERVICE_ADDRESS};
pub use tools::{Kubernetes, Tool};

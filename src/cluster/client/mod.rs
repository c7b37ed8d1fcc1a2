//! Reaches the API server, whatever the resource: connections, credentials, retries and paging.

pub mod decode;
pub mod error;
pub mod failover;
pub mod identity;
pub mod kubeconfig;
pub mod latest;
pub mod list;
pub mod reread;
pub mod retry;
pub mod target;
pub mod transport;
pub mod workload_cluster;
pub(super) mod write;

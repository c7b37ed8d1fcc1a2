//! unmoor gives a Kubernetes node's volumes back before the node goes away.
//!
//! Data flows one way: trigger, observe, plan, execute, report. The command line is the product;
//! the modules are public for the test tiers.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

pub mod brakes;
pub mod cli;
#[allow(clippy::disallowed_types)]
pub mod cluster;
pub mod config;
mod controller;
#[allow(clippy::disallowed_methods)]
pub mod host;
pub mod metadata;
pub mod node;
mod ops;
pub mod telemetry;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The data behind these locks is valid at every step, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A task of this thread that ends when its handle is dropped.
type OwnedTask = tokio_util::task::AbortOnDropHandle<()>;

fn spawn_owned(work: impl Future<Output = ()> + 'static) -> OwnedTask {
    OwnedTask::new(tokio::task::spawn_local(work))
}

//! All that speaks to the API server.
//!
//! Every request has a time limit, every list is paged, and every failure is one line that names
//! the cause and the remedy.

pub mod budgets;
pub mod convert;
mod error;
pub mod events;
mod failover;
mod identity;
mod kubeconfig;
pub mod landing;
mod list;
pub mod live;
pub mod longhorn;
pub mod node;
pub mod operator;
mod reread;
mod retry;
pub mod selector;
pub mod snapshot;
mod target;
pub mod token;
mod transport;

pub use error::{ApiError, ErrorKind, call, optional};
pub use list::{collect, for_each, visit_until};
pub(crate) use retry::with_retries;
pub use target::{Credentials, SERVICE_ACCOUNT_DIR, Target};

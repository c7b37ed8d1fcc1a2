//! The kubelet: where it is installed, what it has set up, and whether it answers.
//!
//! All of it can be found out while the kubelet is dead, and none of its files is ever changed.

pub mod directory;
pub mod health;
pub mod install;
pub mod layout;
pub mod running;
pub mod status_period;

//! What starts a release.

pub mod brakes;
pub mod read_only;

//! All that speaks to the machine.

pub mod system;

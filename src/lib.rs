//! unmoor gives a Kubernetes node's volumes back before the node goes away.
//!
//! Data flows one way: trigger, observe, plan, execute, report. The command line is the product;
//! the modules are public for the test tiers.

pub mod model;

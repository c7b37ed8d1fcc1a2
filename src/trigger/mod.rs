//! What starts a release. Each trigger only observes; the agent and the guard act.

pub mod brakes;
pub mod kubelet_down;
pub mod read_only;
pub mod request;
pub mod shutdown;

/// What is known of one kind of fault.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Sight {
    /// Not looked at yet, or not bad for long enough. It starts nothing, and undoes nothing.
    #[default]
    Unsure,
    Clear,
    Fault(String),
}

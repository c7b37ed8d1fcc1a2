//! The one rule for when unmoor's taints may go, once the kubelet is back. The agent, the
//! controller and `unmoor restore` each apply it to what they can see.
//!
//! No wait is endless, since the taint may keep out the very pod that would end it. Only `restore`
//! also insists that old attachments have gone: it runs once, and nobody looks again after it.

use std::time::Duration;

/// Something that a tainted node is still waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The kubelet's cleanup, with no driver on the node to do it: the taint may keep it out.
    AbsentDriver,
    /// The kubelet's cleanup, or its readiness. A long one may need a pod that the taint keeps out.
    Cleanup,
    /// The kubelet's cleanup, where no agent would restart a kubelet that misreads a volume.
    CleanupWithoutAgent,
    /// The agent's word that its own wait is over.
    Agent,
}

impl Awaited {
    /// Whether the node stays tainted for this, after so long a wait.
    pub fn keeps_closed(self, waited: Duration) -> bool {
        let patience = match self {
            Self::AbsentDriver => 0,
            Self::Cleanup => 30,
            // The driver has to start, and the kubelet then backs off for up to 122 s.
            Self::CleanupWithoutAgent | Self::Agent => 300,
        };
        waited < Duration::from_secs(patience)
    }
}

//! Why promise 1 holds: unmoor lets no volume move while this node can write to it.
//!
//! Each step that could break the promise takes a witness as its argument, and only the [`Ledger`]
//! makes them. It is fed readings and nothing else, and a reading that is missing counts against
//! the step. `ledger.rs` has what follows from each reading, and `witness.rs` has the conditions.
//!
//! | Witness | Allows | Needs |
//! |---|---|---|
//! | [`Deletable`] | a graceful deletion, after which a live kubelet unmounts and gives up the volumes | a search of the last 2 s found no other holder of any that moves |
//! | [`Stoppable`] | stopping a pod behind the kubelet's back | the pod is *settled*; or the node is going down and the kubelet is *held* |
//! | [`Idle`] | unmounting a volume, and scanning it | all its users are known, stoppable and without a process |
//! | [`Released`] | removing a volume from `volumesInUse` | a scan of the idle volume found it *free*, and began after all its users were settled; the cluster has been read afresh |
//! | [`PodReleased`] | deleting a pod with no grace | it was seen empty after it settled, and each volume that moves with it is released |
//!
//! - A pod is **settled** once no kubelet can start it again. It has finished; or no kubelet ran at
//!   some moment after its deletion, so that the next one learns of that before it starts anything;
//!   or it is gone from the API server and has neither a process nor a mount left.
//! - The kubelet is **held** once its unit has been stopped and it was seen gone afterwards.
//! - A volume is **free** when a scan finds no process of its users, no holder, no mount, and a
//!   device that is idle and flushed. `docs/proof.md` says how the scan knows.
//!
//! A free volume cannot be written to, and only the kubelet would mount it again, for a pod that
//! uses it. All of those are settled, so it stays free.
//!
//! # What withdraws a witness
//!
//! Witnesses are made anew in each round, so one is withdrawn when what it needs no longer holds.
//!
//! - A pod that was thought gone and is listed again, neither deleted nor finished, is not settled.
//! - A kubelet that is seen again is not held.
//! - A volume is no longer free when it gains a user or a mount, when a user has a process or is no
//!   longer stoppable, or when its users' being settled changes. Only a new scan restores it.
//!
//! # What is assumed
//!
//! The taint keeps new pods off the node. A pod that gets past it and names a released volume finds
//! it detached or is a new user, which withdraws the witness but cannot undo a write already sent.

mod ledger;
mod readings;
#[cfg(test)]
mod tests;
mod witness;

pub(crate) use ledger::{KnownPod, KnownVolume, Ledger, Listing, Round};
pub use readings::{
    Backing, Evidence, Footprint, Holder, HostSnapshot, Kubelet, PodHolder, Processes, UsedVolume,
};
pub use witness::{Blocked, PodReleased, Released};
pub(crate) use witness::{Deletable, Idle, SEARCH_IS_FRESH, ScanVerdict, Stoppable};

//! What reconciling one node needs from the API server and from the fence agent.

#![allow(async_fn_in_trait, reason = "all of it runs on one thread")]

use crate::engine::Failure;
use crate::model::power::{DrillRequest, NodeView, Power, Stored};
use crate::model::{Attachment, Event, Pod, Record, Snapshot, VolumeId};
use crate::safety::power::PoweredOff;
use crate::safety::{PodReleased, Released};
use crate::trigger::brakes::Answer;

/// The API calls for one Node, never for a later Node of the same name. No read is from a cache.
pub trait Cluster {
    async fn node(&self) -> Result<NodeView, Failure>;
    /// Reads the Node first, and then its pods.
    async fn node_and_pods(&self) -> Result<(NodeView, Snapshot), Failure>;
    /// The resource version of the kubelet's Lease.
    async fn lease(&self) -> Result<Option<String>, Failure>;
    async fn attachment(&self, volume: &VolumeId) -> Result<Attachment, Failure>;
    /// Names storage on the node that the cluster cannot spare.
    async fn needed_storage(&self, pods: &[Pod]) -> Result<Option<String>, Failure>;
    /// Whether the Node or its Machine is being deleted.
    async fn is_being_deleted(&self) -> Result<bool, Failure>;
    /// Whether another Node's entry gives the same machine. It fails while that is not known.
    fn shares_machine(&self) -> Result<bool, Failure>;
    /// The Node is known to be gone.
    fn is_deleted(&self) -> bool;
    /// Reserves the node until the drill's end is reported. Fails if the cluster cannot spare it.
    fn reserve_for_drill(&self) -> Result<(), Failure>;

    async fn load(&self) -> Result<Stored, Failure>;
    /// Writes the state and returns its new version. Fails if it has changed since it was read.
    async fn store(&self, stored: &Stored) -> Result<String, Failure>;

    /// Puts a new liveness question on the Node for the agent and the guard, and returns it.
    async fn ask(&self) -> Result<String, Failure>;
    /// Stores the shutdown order where no node can write, and tells the agent to read it.
    async fn order_shutdown(&self, request: &DrillRequest) -> Result<(), Failure>;
    /// Withdraws the shutdown order, so that the agent can no longer accept it.
    async fn withdraw_shutdown(&self) -> Result<(), Failure>;
    async fn close(&self, proof: &PoweredOff<'_>) -> Result<(), Failure>;
    /// Marks the pod Failed, and deletes it with no grace.
    async fn finish_pod(&self, proof: &PodReleased) -> Result<(), Failure>;
    /// Removes the volumes from `volumesInUse`, if that list and the boot id are as `off` saw them.
    async fn remove_from_volumes_in_use(
        &self,
        off: &PoweredOff<'_>,
        proofs: &[Released],
    ) -> Result<(), Failure>;
    async fn put_out_of_service(&self, proof: &PoweredOff<'_>) -> Result<(), Failure>;
    async fn record(&self, record: &Record) -> Result<(), Failure>;
    /// Removes the controller's taints.
    async fn reopen(&self) -> Result<(), Failure>;

    /// Applies a fault's brakes, except the storm limit, to a power-off. A permit holds a slot.
    async fn permit(&self, snapshot: &Snapshot) -> Answer;
    /// Renews the slot. An agent that loses its slot stops, since its pods still serve. The
    /// controller carries on: the power is already cut, so stopping would only prolong the outage.
    async fn keep_slot(&self);
    async fn give_back_slot(&self);
}

/// No call outlasts the rules' `call_timeout`.
pub trait FenceAgent {
    async fn status(&self) -> Result<Power, Failure>;
    /// Returns whether the machine was in the other state, and was seen to change.
    async fn switch(&self, to: Power) -> Result<bool, Failure>;
}

/// Events, status and the clock. No method may block.
pub trait Reporter {
    fn report(&self, event: Event, message: String);
    /// What the controller is doing for the node, or waiting for.
    fn show(&self, activity: &str, is_held: bool);
    /// Milliseconds since 1970. Only for deadlines that replicas share, never for a proof.
    fn wall_clock(&self) -> u64;
}

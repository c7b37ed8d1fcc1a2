//! What the engine can ask of the world. Every action runs under a time limit of its own.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use super::outsiders::Found;
use super::ports::{Cluster, Failure, Force, Glance, Host, Stop, StopOrder, Subject, Teardown};
use super::{Evidence, PodReleased, Released};
use crate::model::{Pod, PodUid, Trigger, Volume, VolumeId};

/// Counts the engine's decisions. An action started in a round comes after all that was known in
/// that round, which a clock cannot say of two readings that are equal.
pub type Round = u64;

#[derive(Debug)]
pub enum Action {
    Close(Trigger),
    Refresh,
    CheckBudgets(Vec<Pod>),
    CheckData,
    CheckAttacher(String),
    Delete(Box<Pod>, NonZeroU32, Trigger),
    Finish(Box<PodReleased>),
    Offer(Vec<Released>),
    Glance(Vec<PodUid>, Vec<Volume>),
    FindOutsiders(Vec<Subject>),
    Inspect(Vec<Subject>),
    EndOutsiders(Subject, Force),
    CheckKubeletsShutdown,
    StopKubelet,
    StopPod(PodUid, Stop, StopOrder),
    /// With what is left of the pod's grace.
    SignalSidecars(PodUid, Duration, StopOrder),
    /// With its time limit.
    TearDown(Subject, Teardown, Duration),
}

/// Actions with the same key never overlap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Close,
    Refresh,
    CheckBudgets,
    CheckData,
    CheckAttacher(String),
    Delete(PodUid),
    Finish(PodUid),
    Offer,
    Glance,
    FindOutsiders,
    Inspect,
    EndOutsiders(VolumeId),
    CheckKubeletsShutdown,
    StopKubelet,
    StopThroughRuntime(PodUid),
    Signal(PodUid),
    SignalSidecars(PodUid),
    TearDown(VolumeId),
}

pub enum Reply {
    Done,
    Answer(bool),
    Lines(Vec<String>),
    Glance(Glance),
    Outsiders(BTreeMap<VolumeId, Found>),
    Evidence(BTreeMap<VolumeId, Evidence>),
}

pub struct Task {
    pub action: Action,
    pub round: Round,
    pub limit: Duration,
    /// It was given up on at its limit.
    pub ran_out: bool,
}

impl Key {
    /// The release needs the API server for it, so its fate says whether the server answers.
    pub const fn needs_api(&self) -> bool {
        use Key::{CheckAttacher, Close, Delete, Finish, Offer, Refresh};
        matches!(self, Close | Refresh | CheckAttacher(_) | Delete(_) | Finish(_) | Offer)
    }

    pub const fn changes_host(&self) -> bool {
        use Key::{
            EndOutsiders, Signal, SignalSidecars, StopKubelet, StopThroughRuntime, TearDown,
        };
        matches!(
            self,
            EndOutsiders(_)
                | StopKubelet
                | StopThroughRuntime(_)
                | Signal(_)
                | SignalSidecars(_)
                | TearDown(_)
        )
    }
}

impl Action {
    pub fn key(&self) -> Key {
        match self {
            Self::Close(_) => Key::Close,
            Self::Refresh => Key::Refresh,
            Self::CheckBudgets(_) => Key::CheckBudgets,
            Self::CheckData => Key::CheckData,
            Self::CheckAttacher(driver) => Key::CheckAttacher(driver.clone()),
            Self::Delete(pod, ..) => Key::Delete(pod.uid.clone()),
            Self::Finish(proof) => Key::Finish(proof.pod().uid.clone()),
            Self::Offer(_) => Key::Offer,
            Self::Glance(..) => Key::Glance,
            Self::FindOutsiders(_) => Key::FindOutsiders,
            Self::Inspect(_) => Key::Inspect,
            Self::EndOutsiders(subject, _) => Key::EndOutsiders(subject.volume.id.clone()),
            Self::CheckKubeletsShutdown => Key::CheckKubeletsShutdown,
            Self::StopKubelet => Key::StopKubelet,
            Self::StopPod(pod, Stop::Runtime(_), _) => Key::StopThroughRuntime(pod.clone()),
            Self::StopPod(pod, Stop::Terminate | Stop::Kill, _) => Key::Signal(pod.clone()),
            Self::SignalSidecars(pod, ..) => Key::SignalSidecars(pod.clone()),
            Self::TearDown(subject, ..) => Key::TearDown(subject.volume.id.clone()),
        }
    }

    /// It grows with each failure, so that what is merely slow gets through in the end.
    pub fn limit(&self, patience: Duration, failures: u32) -> Duration {
        let growing = |first: u64| Duration::from_secs(first) * (failures.min(2) + 1);
        match self {
            Self::StopPod(_, Stop::Runtime(grace), _) | Self::SignalSidecars(_, grace, _) => {
                *grace + patience
            }
            Self::TearDown(.., limit) => *limit,
            Self::FindOutsiders(_) | Self::Inspect(_) | Self::StopKubelet => growing(10),
            _ => growing(5),
        }
    }

    async fn perform(&self, cluster: &impl Cluster, host: &impl Host) -> Result<Reply, Failure> {
        let done = |()| Reply::Done;
        match self {
            Self::Close(trigger) => cluster.close_node(*trigger).await.map(done),
            Self::Refresh => cluster.refresh().await.map(done),
            Self::CheckBudgets(pods) => cluster.breached_budgets(pods).await.map(Reply::Lines),
            Self::CheckData => cluster.data_at_risk().await.map(Reply::Lines),
            Self::CheckAttacher(driver) => {
                cluster.missing_attacher(driver).await.map(|why| Reply::Lines(Vec::from_iter(why)))
            }
            Self::Delete(pod, grace, why) => cluster.delete_pod(pod, *grace, *why).await.map(done),
            Self::Finish(proof) => cluster.finish_pod(proof).await.map(done),
            Self::Offer(proofs) => cluster.offer(proofs).await.map(done),
            Self::Glance(pods, volumes) => host.glance(pods, volumes).await.map(Reply::Glance),
            Self::FindOutsiders(of) => host.outsiders_with_pods(of).await.map(Reply::Outsiders),
            Self::Inspect(of) => host.inspect(of).await.map(Reply::Evidence),
            Self::EndOutsiders(of, force) => host.end_outsiders(of, *force).await.map(done),
            Self::CheckKubeletsShutdown => host.kubelet_shuts_down().await.map(Reply::Answer),
            Self::StopKubelet => host.stop_kubelet().await.map(done),
            Self::StopPod(pod, how, order) => {
                host.stop_pod_in_order(pod, *how, order).await.map(Reply::Lines)
            }
            Self::SignalSidecars(pod, grace, order) => {
                host.signal_sidecars(pod, *grace, order).await.map(done)
            }
            Self::TearDown(of, how, _) => host.tear_down(of, *how).await.map(done),
        }
    }
}

impl Task {
    pub async fn run(
        mut self,
        cluster: &impl Cluster,
        host: &impl Host,
    ) -> (Self, Result<Reply, Failure>) {
        let result = tokio::time::timeout(self.limit, self.action.perform(cluster, host)).await;
        self.ran_out = result.is_err();
        let late = |_| Err(Failure(format!("no answer within {} s", self.limit.as_secs())));
        let result = result.unwrap_or_else(late);
        (self, result)
    }
}

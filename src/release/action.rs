//! What the engine can ask of the world. Every action runs under a time limit of its own.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use super::ports::{Cluster, Failure, Force, Host, Stop, StopOrder, Teardown};
use crate::model::{Pod, PodUid, Trigger, Volume, VolumeId};
use crate::safety::{
    Deletable, Evidence, HostSnapshot, Idle, PodHolder, PodReleased, Released, Round, Stoppable,
    UsedVolume,
};

/// One that could break promise 1 cannot be built without its witness.
#[derive(Debug)]
pub enum Action {
    Taint(Trigger),
    Refresh,
    CheckBudgets(Vec<Pod>),
    CheckData,
    CheckAttacher(String),
    Delete(Deletable, NonZeroU32, Trigger),
    ForceDelete(Box<PodReleased>),
    RemoveFromVolumesInUse(Vec<Released>),
    ReadHost(Vec<PodUid>, Vec<Volume>),
    FindHolders(Vec<UsedVolume>),
    Scan(Vec<Idle>),
    EndHolders(UsedVolume, Force),
    CheckKubeletsShutdown,
    StopKubelet,
    StopPod(Stoppable, Stop, StopOrder),
    /// With what is left of the pod's grace.
    SignalSidecars(Stoppable, Duration, StopOrder),
    /// With its time limit.
    TearDown(Idle, Teardown, Duration),
}

/// Actions with the same key never overlap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Taint,
    Refresh,
    CheckBudgets,
    CheckData,
    CheckAttacher(String),
    Delete(PodUid),
    ForceDelete(PodUid),
    RemoveFromVolumesInUse,
    ReadHost,
    FindHolders,
    Scan,
    EndHolders(VolumeId),
    CheckKubeletsShutdown,
    StopKubelet,
    StopThroughRuntime(PodUid),
    Signal(PodUid),
    SignalSidecars(PodUid),
    TearDown(VolumeId),
}

/// What an action that succeeded has to tell.
pub enum Reply {
    /// Its effect shows in a later reading.
    Done,
    Tainted,
    Refreshed,
    BudgetsBreached(Vec<String>),
    DataAtRisk(Vec<String>),
    Attacher {
        driver: String,
        why_missing: Option<String>,
    },
    RemovedFromVolumesInUse(Vec<Released>),
    Host {
        snapshot: HostSnapshot,
        asked_for: Vec<PodUid>,
    },
    Holders(Vec<(VolumeId, Vec<PodHolder>)>),
    Scanned(BTreeMap<VolumeId, Evidence>),
    KubeletShutsDown(bool),
    KubeletStopped,
    /// `lacks` is what its containers had to go without.
    PodStopped {
        uid: PodUid,
        how: Stop,
        lacks: Vec<String>,
    },
    TornDown(VolumeId),
}

pub enum Shortfall {
    Failed(Failure),
    /// It was still under way when its time ran out.
    Unfinished(Failure),
}

pub struct Task {
    pub action: Action,
    pub asked_in: Round,
    pub limit: Duration,
}

pub struct Completion {
    pub key: Key,
    pub asked_in: Round,
    pub result: Result<Reply, Shortfall>,
}

impl Shortfall {
    pub const fn failure(&self) -> &Failure {
        let (Self::Failed(failure) | Self::Unfinished(failure)) = self;
        failure
    }
}

impl Key {
    /// The release needs the API server for it, so its fate says whether the server answers.
    pub const fn needs_api(&self) -> bool {
        use Key::{CheckAttacher, Delete, ForceDelete, Refresh, RemoveFromVolumesInUse, Taint};
        matches!(
            self,
            Taint
                | Refresh
                | CheckAttacher(_)
                | Delete(_)
                | ForceDelete(_)
                | RemoveFromVolumesInUse
        )
    }

    pub const fn changes_host(&self) -> bool {
        use Key::{EndHolders, Signal, SignalSidecars, StopKubelet, StopThroughRuntime, TearDown};
        matches!(
            self,
            EndHolders(_)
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
            Self::Taint(_) => Key::Taint,
            Self::Refresh => Key::Refresh,
            Self::CheckBudgets(_) => Key::CheckBudgets,
            Self::CheckData => Key::CheckData,
            Self::CheckAttacher(driver) => Key::CheckAttacher(driver.clone()),
            Self::Delete(pod, ..) => Key::Delete(pod.pod().uid.clone()),
            Self::ForceDelete(pod) => Key::ForceDelete(pod.pod().uid.clone()),
            Self::RemoveFromVolumesInUse(_) => Key::RemoveFromVolumesInUse,
            Self::ReadHost(..) => Key::ReadHost,
            Self::FindHolders(_) => Key::FindHolders,
            Self::Scan(_) => Key::Scan,
            Self::EndHolders(of, _) => Key::EndHolders(of.volume.id.clone()),
            Self::CheckKubeletsShutdown => Key::CheckKubeletsShutdown,
            Self::StopKubelet => Key::StopKubelet,
            Self::StopPod(pod, Stop::Runtime(_), _) => Key::StopThroughRuntime(pod.uid().clone()),
            Self::StopPod(pod, Stop::Terminate | Stop::Kill, _) => Key::Signal(pod.uid().clone()),
            Self::SignalSidecars(pod, ..) => Key::SignalSidecars(pod.uid().clone()),
            Self::TearDown(idle, ..) => Key::TearDown(idle.volume().volume.id.clone()),
        }
    }

    /// It grows with each failure, so that what is merely slow gets through in the end.
    pub fn limit(&self, stall_timeout: Duration, failures: u32) -> Duration {
        let growing = |first: u64| Duration::from_secs(first) * (failures.min(2) + 1);
        match self {
            Self::StopPod(_, Stop::Runtime(grace), _) | Self::SignalSidecars(_, grace, _) => {
                *grace + stall_timeout
            }
            Self::TearDown(.., limit) => *limit,
            Self::FindHolders(_) | Self::Scan(_) | Self::StopKubelet => growing(10),
            _ => growing(5),
        }
    }

    async fn perform(self, cluster: &impl Cluster, host: &impl Host) -> Result<Reply, Failure> {
        let done = |()| Reply::Done;
        match self {
            Self::Taint(trigger) => cluster.close_node(trigger).await.map(|()| Reply::Tainted),
            Self::Refresh => cluster.refresh().await.map(|()| Reply::Refreshed),
            Self::CheckBudgets(pods) => {
                cluster.breached_budgets(&pods).await.map(Reply::BudgetsBreached)
            }
            Self::CheckData => cluster.data_at_risk().await.map(Reply::DataAtRisk),
            Self::CheckAttacher(driver) => {
                let why_missing = cluster.missing_attacher(&driver).await?;
                Ok(Reply::Attacher { driver, why_missing })
            }
            Self::Delete(pod, grace, why) => {
                cluster.delete_pod(pod.pod(), grace, why).await.map(done)
            }
            Self::ForceDelete(pod) => cluster.finish_pod(&pod).await.map(done),
            Self::RemoveFromVolumesInUse(volumes) => {
                cluster.offer(&volumes).await?;
                Ok(Reply::RemovedFromVolumesInUse(volumes))
            }
            Self::ReadHost(asked_for, volumes) => {
                let snapshot = host.glance(&asked_for, &volumes).await?;
                Ok(Reply::Host { snapshot, asked_for })
            }
            Self::FindHolders(of) => {
                let mut found = host.outsiders_with_pods(&of).await?;
                let holders = |it: UsedVolume| {
                    let holders = found.remove(&it.volume.id).unwrap_or_default();
                    (it.volume.id, holders)
                };
                Ok(Reply::Holders(of.into_iter().map(holders).collect()))
            }
            Self::Scan(idle) => {
                let volumes: Vec<UsedVolume> = idle.iter().map(Idle::volume).cloned().collect();
                host.inspect(&volumes).await.map(Reply::Scanned)
            }
            Self::EndHolders(of, force) => host.end_outsiders(&of, force).await.map(done),
            Self::CheckKubeletsShutdown => {
                host.kubelet_shuts_down().await.map(Reply::KubeletShutsDown)
            }
            Self::StopKubelet => host.stop_kubelet().await.map(|()| Reply::KubeletStopped),
            Self::StopPod(pod, how, order) => {
                let lacks = host.stop_pod_in_order(pod.uid(), how, &order).await?;
                Ok(Reply::PodStopped { uid: pod.uid().clone(), how, lacks })
            }
            Self::SignalSidecars(pod, grace, order) => {
                host.signal_sidecars(pod.uid(), grace, &order).await.map(done)
            }
            Self::TearDown(idle, how, _) => {
                host.tear_down(idle.volume(), how).await?;
                Ok(Reply::TornDown(idle.volume().volume.id.clone()))
            }
        }
    }
}

impl Task {
    pub async fn run(self, cluster: &impl Cluster, host: &impl Host) -> Completion {
        let Self { action, asked_in, limit } = self;
        let key = action.key();
        let result = match tokio::time::timeout(limit, action.perform(cluster, host)).await {
            Ok(result) => result.map_err(Shortfall::Failed),
            Err(_) => {
                let why = Failure(format!("no answer within {} s", limit.as_secs()));
                Err(Shortfall::Unfinished(why))
            }
        };
        Completion { key, asked_in, result }
    }
}

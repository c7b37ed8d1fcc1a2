//! The calls that the engine can make to the cluster and the host. Each has its own timeout.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use super::ports::{Cluster, Failure, Force, Host, PerVolume, Stop, StopOrder, Teardown};
use crate::model::longhorn::{Handover, Replicas};
use crate::model::{Pod, PodUid, Trigger, Volume, VolumeId};
use crate::objects::budget::Budget;
use crate::plan::Holds;
use crate::safety::{
    Ahead, Deletable, Evidence, Holder, HostSnapshot, Idle, PodReleased, Released, Round,
    Stoppable, Unused, UsedVolume,
};

/// An action that could move a volume too early cannot be built without its witness.
#[derive(Debug)]
pub enum Action {
    Taint(Trigger),
    Refresh,
    CheckBudgets(Vec<Pod>),
    CheckReplicas,
    CheckHandovers(Vec<VolumeId>),
    CheckPlacement,
    CheckLonghorn,
    CheckAttacher(String),
    CheckMounts(Box<Pod>),
    CheckDeletion(Box<Pod>),
    Delete(Deletable, NonZeroU32, Trigger),
    ForceDelete(Box<PodReleased>),
    RemoveFromVolumesInUse(Vec<Released>),
    ReadHost(Vec<PodUid>, Vec<Volume>),
    FindHolders(Vec<UsedVolume>),
    Scan(Vec<Unused>),
    EndHolders(UsedVolume, Force),
    CheckKubeletsShutdown,
    StopKubelet,
    StopPod(Stoppable, Stop, StopOrder),
    /// The duration is what is left of the pod's grace.
    SignalSidecars(Stoppable, Duration, StopOrder),
    /// The duration is the timeout.
    TearDown(Idle, Teardown, Duration),
    TearDownAhead(Ahead, Duration),
}

/// Actions with the same key never overlap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Taint,
    Refresh,
    CheckBudgets,
    CheckReplicas,
    CheckHandovers,
    CheckPlacement,
    CheckLonghorn,
    CheckAttacher(String),
    CheckMounts(PodUid),
    CheckDeletion(PodUid),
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

/// The result of an action that succeeded. After `Done`, the effect shows in a later reading.
/// `lacks` lists the hooks and stop signals that a pod's containers did not get.
pub enum Reply {
    Done,
    Tainted,
    Refreshed,
    Budgets(Vec<Budget>, Vec<Pod>),
    Replicated(Replicas),
    Handovers(BTreeMap<VolumeId, Handover>),
    Stranded(Result<Holds, Failure>),
    DropsAttachments(bool),
    Attacher(String, Option<String>),
    RemovedFromVolumesInUse(Vec<Released>),
    PendingMount(PodUid, Option<String>),
    Host { reading: HostSnapshot, asked_for: Vec<PodUid> },
    Holders(Vec<(Vec<Holder>, VolumeId)>),
    Scanned(PerVolume<Evidence>),
    KubeletShutsDown(bool),
    KubeletStopped,
    PodStopped { uid: PodUid, how: Stop, lacks: Vec<String> },
    TornDown(VolumeId, Option<Shortfall>),
}

pub enum Shortfall {
    Failed(Failure),
    /// The action timed out.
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
    /// Whether the action's success or failure shows if the API server is reachable.
    pub const fn needs_api(&self) -> bool {
        use Key::*;
        matches!(
            self,
            Taint
                | Refresh
                | CheckAttacher(_)
                | CheckHandovers
                | Delete(_)
                | ForceDelete(_)
                | RemoveFromVolumesInUse
        )
    }

    pub const fn changes_host(&self) -> bool {
        use Key::*;
        let stops_pod = matches!(self, StopThroughRuntime(_) | Signal(_) | SignalSidecars(_));
        stops_pod || matches!(self, EndHolders(_) | StopKubelet | TearDown(_))
    }
}

impl Action {
    pub fn key(&self) -> Key {
        match self {
            Self::Taint(_) => Key::Taint,
            Self::Refresh => Key::Refresh,
            Self::CheckBudgets(_) => Key::CheckBudgets,
            Self::CheckReplicas => Key::CheckReplicas,
            Self::CheckHandovers(_) => Key::CheckHandovers,
            Self::CheckPlacement => Key::CheckPlacement,
            Self::CheckLonghorn => Key::CheckLonghorn,
            Self::CheckAttacher(driver) => Key::CheckAttacher(driver.clone()),
            Self::CheckMounts(pod) => Key::CheckMounts(pod.uid.clone()),
            Self::CheckDeletion(pod) => Key::CheckDeletion(pod.uid.clone()),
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
            Self::TearDown(idle, ..) => Key::TearDown(idle.unused().volume().volume.id.clone()),
            Self::TearDownAhead(ahead, _) => {
                Key::TearDown(ahead.unused().volume().volume.id.clone())
            }
        }
    }

    /// The timeout. Most grow after a failure, so that a call that is merely slow gets through.
    pub fn limit(&self, stall_timeout: Duration, failures: u32) -> Duration {
        let growing = |first: u64| Duration::from_secs(first) * (failures.min(2) + 1);
        match self {
            Self::StopPod(_, Stop::Runtime(grace), _) | Self::SignalSidecars(_, grace, _) => {
                *grace + stall_timeout
            }
            Self::TearDown(.., limit) | Self::TearDownAhead(_, limit) => *limit,
            Self::FindHolders(_) | Self::Scan(_) | Self::StopKubelet => growing(10),
            // This check reads the whole cluster, and is not retried.
            Self::CheckPlacement => stall_timeout * 2,
            _ => growing(5),
        }
    }

    async fn perform(self, cluster: &impl Cluster, host: &impl Host) -> Result<Reply, Failure> {
        use Reply::*;
        Ok(match self {
            Self::Taint(trigger) => cluster.close_node(trigger).await.map(|()| Tainted)?,
            Self::Refresh => cluster.refresh().await.map(|()| Refreshed)?,
            Self::CheckBudgets(pods) => Budgets(cluster.budgets(&pods).await?, pods),
            Self::CheckReplicas => Replicated(cluster.replicas().await?),
            Self::CheckHandovers(moving) => Handovers(cluster.handovers(&moving).await?),
            Self::CheckPlacement => Stranded(Ok(cluster.nowhere_to_go().await?)),
            Self::CheckLonghorn => DropsAttachments(cluster.drops_attachments().await?),
            Self::CheckAttacher(it) => Attacher(it.clone(), cluster.missing_attacher(&it).await?),
            Self::CheckMounts(it) => {
                PendingMount(it.uid.clone(), cluster.pending_mount(&it).await?)
            }
            Self::CheckDeletion(pod) => cluster.check_deletion(&pod).await.map(|()| Done)?,
            Self::Delete(it, grace, why) => {
                cluster.delete_pod(it.pod(), grace, why).await.map(|()| Done)?
            }
            Self::ForceDelete(pod) => cluster.finish_pod(&pod).await.map(|()| Done)?,
            Self::RemoveFromVolumesInUse(volumes) => cluster
                .remove_from_volumes_in_use(&volumes)
                .await
                .map(|()| RemovedFromVolumesInUse(volumes))?,
            Self::ReadHost(asked_for, volumes) => {
                Host { reading: host.read(&asked_for, &volumes).await?, asked_for }
            }
            Self::FindHolders(of) => {
                let mut found = host.outsiders(&of).await?;
                let holders = |id| (found.remove(&id).unwrap_or_default(), id);
                Holders(of.into_iter().map(|it| it.volume.id).map(holders).collect())
            }
            Self::Scan(unused) => {
                let volumes = Vec::from_iter(unused.iter().map(Unused::volume).cloned());
                Scanned(Ok(host.inspect(&volumes).await?))
            }
            Self::EndHolders(of, force) => host.end_outsiders(&of, force).await.map(|()| Done)?,
            Self::CheckKubeletsShutdown => KubeletShutsDown(host.kubelet_shuts_down().await?),
            Self::StopKubelet => host.stop_kubelet().await.map(|()| KubeletStopped)?,
            Self::StopPod(pod, how, order) => {
                let lacks = host.stop_pod(pod.uid(), how, &order).await?;
                PodStopped { uid: pod.uid().clone(), how, lacks }
            }
            Self::SignalSidecars(pod, grace, order) => {
                host.signal_sidecars(pod.uid(), grace, &order).await.map(|()| Done)?
            }
            Self::TearDown(idle, how, _) => {
                host.tear_down(idle.unused().volume(), how).await?;
                TornDown(idle.unused().volume().volume.id.clone(), None)
            }
            Self::TearDownAhead(ahead, _) => {
                host.tear_down_ahead(ahead.unused().volume()).await?;
                TornDown(ahead.unused().volume().volume.id.clone(), None)
            }
        })
    }
}

impl Task {
    pub async fn run(self, cluster: &impl Cluster, host: &impl Host) -> Completion {
        let Self { action, asked_in, limit } = self;
        let key = action.key();
        let late = || Failure(format!("no answer within {} s", limit.as_secs()));
        let result = match tokio::time::timeout(limit, action.perform(cluster, host)).await {
            Ok(result) => result.map_err(Shortfall::Failed),
            Err(_) => Err(Shortfall::Unfinished(late())),
        };
        Completion { key, asked_in, result }
    }
}

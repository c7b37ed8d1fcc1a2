//! What a pod's volumes are waiting for, for how long, and the safe remedy. Pure.

mod attachments;
mod holders;
pub mod trace;
mod volume;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube_core::ResourceExt;
use serde::Serialize;

use self::trace::{Subject, Trace, bound_volume, claim_of, id_of};
use crate::objects::capi::Key;
use crate::objects::pod_state::{PodState, Stage};
use crate::objects::{convert, node};

const NEVER: &str = "never";

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Wait {
    /// The pod that waits.
    pub waiter: Option<String>,
    pub claim: Option<String>,
    pub persistent_volume: Option<String>,
    pub attachment: Option<String>,
    /// The node on which the cause is.
    pub node: Option<String>,
    /// The pod that holds the volume there.
    pub pod: Option<String>,
    pub cause: String,
    /// When Kubernetes ends the wait with no help.
    pub by_itself: String,
    pub remedy: String,
    /// The latest warning about the volumes of the pod or the claim.
    pub event: Option<String>,
    pub last_release: Option<String>,
}

fn wait(cause: impl Into<String>, by_itself: impl Into<String>, remedy: impl Into<String>) -> Wait {
    let (cause, by_itself, remedy) = (cause.into(), by_itself.into(), remedy.into());
    Wait { cause, by_itself, remedy, ..Wait::default() }
}

impl Trace {
    /// What the subject is waiting for. Empty only if nothing is stuck.
    pub fn waits(&self, subject: &Subject) -> Vec<Wait> {
        let claim = match subject {
            Subject::Pod(key) => {
                return self
                    .pods
                    .get(key)
                    .map_or(Vec::new(), |pod| self.of_pod(pod, pod.claim_keys()));
            }
            Subject::Claim(key) => key.clone(),
            Subject::Volume(name) => {
                let Some(volume) = self.volumes.get(name) else { return Vec::new() };
                let is_its =
                    |claim: &Key| self.claims.get(claim).and_then(bound_volume) == Some(name);
                let Some(claim) = claim_of(volume).filter(is_its) else {
                    return self.of_volume(volume, None);
                };
                claim
            }
        };
        let waiting = Vec::from_iter(self.users_of(&claim).filter(|pod| pod.wants_volumes()));
        if waiting.is_empty() {
            return self.of_claim(&claim, None);
        }
        waiting.into_iter().flat_map(|pod| self.of_pod(pod, [claim.clone()].into_iter())).collect()
    }

    /// Like `waits`, but for a listing: leaves out pods with no sign of waiting for a volume.
    pub fn volume_waits(&self, subject: &Subject) -> Vec<Wait> {
        let Subject::Pod(key) = subject else { return Vec::new() };
        let Some(pod) = self.pods.get(key) else { return Vec::new() };
        let may_be_volume = match (&pod.node, &pod.unschedulable) {
            _ if self.events.contains_key(subject) => true,
            (None, said) => said.as_ref().is_some_and(|it| it.to_lowercase().contains("volume")),
            (Some(_), _) => !pod.claims.is_empty(),
        };
        let mut waits = self.waits(subject);
        waits.retain(|wait| may_be_volume || wait.claim.is_some());
        waits
    }

    fn of_pod(&self, pod: &PodState, claims: impl Iterator<Item = Key>) -> Vec<Wait> {
        if pod.stage == Stage::Finished && pod.deleted_at.is_none() {
            return Vec::new();
        }
        let mut waits = Vec::from_iter(self.one_disk_twice(pod));
        waits.extend(claims.flat_map(|claim| self.of_claim(&claim, Some(pod))));
        let event = self
            .events
            .get(&Subject::Pod(pod.key.clone()))
            .filter(|_| pod.stage == Stage::Unmounted);
        if waits.is_empty() {
            waits.extend(self.without_cause(pod, event.is_some()));
        }
        for wait in &mut waits {
            wait.waiter = Some(pod.to_string());
            wait.event = wait.event.take().or(event.cloned());
        }
        waits
    }

    /// Finds two of the pod's volumes with one driver and handle. The kubelet mounts only one.
    fn one_disk_twice(&self, pod: &PodState) -> Option<Wait> {
        let mut seen = BTreeMap::new();
        pod.claim_keys().filter(|_| pod.wants_volumes()).find_map(|claim| {
            let volume = self.volume_of(&claim)?;
            let (id, name) = (id_of(volume)?, volume.name_any());
            let other = seen.insert(id.clone(), name.clone()).filter(|other| *other != name)?;
            let cause = format!("{other} and {name} have the same handle, {}, and the kubelet mounts only one", id.handle);
            let remedy = "give each PersistentVolume a volumeHandle of its own, or use one claim with subPath";
            Some(Wait { claim: Some(claim.to_string()), persistent_volume: Some(name), ..wait(cause, NEVER, remedy) })
        })
    }

    /// The fallback explanation, for a pod whose volumes show nothing wrong.
    fn without_cause(&self, pod: &PodState, has_event: bool) -> Option<Wait> {
        let Key { namespace, name } = &pod.key;
        let describe = format!("`kubectl describe pod -n {namespace} {name}` has all its events");
        let Some(on) = &pod.node else {
            let said = pod.unschedulable.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
            return Some(wait(
                format!("{name} has no node yet{said}"),
                "when a node fits",
                describe,
            ));
        };
        let is_stuck = pod.wants_volumes() || pod.is_pending;
        let is_down = !self.nodes.get(on).is_some_and(node::is_ready);
        Some(if pod.deleted_at.is_some() || (is_down && (is_stuck || !pod.claims.is_empty())) {
            self.of_holder(pod, on)
        } else if !is_stuck {
            return None;
        } else if pod.stage == Stage::Mounted {
            let cause =
                format!("{name} has its volumes on {on}, and has not started for another reason");
            wait(cause, "unknown: an image or an init container may hold it up", describe)
        } else if has_event {
            let remedy = format!(
                "act on the event; the logs of the kubelet and the driver on {on} say more"
            );
            wait(
                format!("the kubelet of {on} cannot set up a volume of {name}"),
                "when a retry succeeds",
                remedy,
            )
        } else {
            let unread =
                self.events_unread.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
            let cause = format!(
                "{name} has not started on {on}, and unmoor finds no cause: no attachment holds it up{unread}"
            );
            wait(cause, "unknown: the kubelet may be mounting, or pulling an image", describe)
        })
    }

    fn unbound(&self, claim: &PersistentVolumeClaim) -> Wait {
        let is_gone =
            |node: &&String| !self.candidates.is_empty() && !self.candidates.contains_key(*node);
        match claim.annotations().get(convert::SELECTED_NODE).filter(is_gone) {
            Some(node) => wait(
                format!(
                    "the claim is not bound, and is to be provisioned on {node}, whose Node is gone"
                ),
                "never, unless its provisioner gives that node up",
                format!("remove its annotation {}", convert::SELECTED_NODE),
            ),
            None => wait(
                "the claim is not bound",
                "when it is provisioned, which may wait for a pod to get its node",
                "`kubectl describe pvc` has the provisioner's events",
            ),
        }
    }

    fn of_claim(&self, key: &Key, wanted_by: Option<&PodState>) -> Vec<Wait> {
        let is_needed = wanted_by.is_none_or(PodState::wants_volumes);
        let waits = match (self.claims.get(key), self.volume_of(key)) {
            (Some(claim), _)
                if claim.metadata.deletion_timestamp.is_some()
                    && wanted_by.is_some_and(PodState::wants_volumes) =>
            {
                vec![wait(
                    "the claim is being deleted",
                    NEVER,
                    "delete the pods that name it, so that it can go and be made again",
                )]
            }
            (_, Some(volume)) => self.of_volume(volume, wanted_by),
            _ if !is_needed => Vec::new(),
            (None, _) => {
                vec![wait("the claim does not exist", NEVER, "create it, or correct the pod")]
            }
            (Some(claim), None) => vec![match bound_volume(claim) {
                Some(name) => wait(
                    format!("its PersistentVolume {name} is gone"),
                    NEVER,
                    "create that object again for the same disk, which may still have the data",
                ),
                None => Wait {
                    event: self.events.get(&Subject::Claim(key.clone())).cloned(),
                    ..self.unbound(claim)
                },
            }],
        };
        waits.into_iter().map(|wait| Wait { claim: Some(key.to_string()), ..wait }).collect()
    }
}

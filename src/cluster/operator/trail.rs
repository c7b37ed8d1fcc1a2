//! Follows a pod or a claim to its volumes, their attachments, and the nodes and pods that hold them.

use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::{CSINode, VolumeAttachment};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::attachment::{self, Attachment, MACHINE};
use super::lean_pod::LeanPod;
use crate::cluster::{ApiError, ErrorKind, call, collect, convert, node, optional};
use crate::model::VolumeId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Asked {
    Pod(String),
    Claim(String),
    /// A pod if there is one of that name.
    Either(String),
}

pub struct Trail {
    pub namespace: String,
    /// The one that was asked about.
    pub pod: Option<Pod>,
    pub claims: Vec<ClaimTrail>,
}

pub struct ClaimTrail {
    pub name: String,
    pub claim: Option<PersistentVolumeClaim>,
    pub volume: Option<PersistentVolume>,
    pub id: Option<VolumeId>,
    /// The pods that name the claim.
    pub users: Vec<Pod>,
    pub holds: Vec<Hold>,
}

/// An attachment of the volume.
pub struct Hold {
    pub attachment: Attachment,
    pub node: Option<Node>,
    /// The machine that had the node's name when it was made, if that was another.
    pub earlier_machine: Option<String>,
}

pub async fn read(client: &Client, namespace: &str, asked: &Asked) -> Result<Trail, ApiError> {
    let (Asked::Pod(name) | Asked::Claim(name) | Asked::Either(name)) = asked;
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let pod = match asked {
        Asked::Claim(_) => None,
        _ => optional(call(format!("read pod {namespace}/{name}"), pods.get(name)).await)?,
    };
    let names = pod.as_ref().map_or_else(|| vec![name.clone()], convert::claims);
    let mut claims = Vec::new();
    for name in names.into_iter().filter(|_| pod.is_some() || !matches!(asked, Asked::Pod(_))) {
        claims.push(follow(client, namespace, name).await?);
    }
    if pod.is_none() && claims.iter().all(|trail| trail.claim.is_none()) {
        let cause = format!("there is none in the namespace {namespace}; name another with -n");
        let what = match asked {
            Asked::Pod(_) => "pod",
            Asked::Claim(_) => "claim",
            Asked::Either(_) => "a pod or claim",
        };
        return Err(ApiError::because(ErrorKind::NotFound, format!("find {what} {name}"), cause));
    }

    // The API server can select neither by volume. Its cache is quick, and nothing acts on this.
    let cached = ListParams::default().match_any();
    let uses_a_claim = |LeanPod(pod)| {
        let names = convert::claims(&pod);
        claims.iter().any(|trail| names.contains(&trail.name)).then_some((names, pod))
    };
    let pods = Api::namespaced(client.clone(), namespace);
    let (attachments, users) = tokio::try_join!(
        attachment::volumes_by_name(client),
        collect(&pods, &cached, "pods", uses_a_claim),
    )?;
    for trail in &mut claims {
        let its_users = users.iter().filter(|(names, _)| names.contains(&trail.name));
        trail.users = its_users.map(|(_, pod)| pod.clone()).collect();
        let bound = trail.claim.as_ref().and_then(|it| it.spec.as_ref()?.volume_name.as_ref());
        for (name, _) in attachments.iter().filter(|(_, volume)| Some(volume) == bound) {
            trail.holds.extend(hold(client, name).await?);
        }
    }
    Ok(Trail { namespace: namespace.to_owned(), pod, claims })
}

async fn follow(client: &Client, namespace: &str, name: String) -> Result<ClaimTrail, ApiError> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let claim = optional(call(format!("read claim {namespace}/{name}"), claims.get(&name)).await)?;
    let volumes = Api::<PersistentVolume>::all(client.clone());
    let bound = claim.as_ref().and_then(|it| it.spec.as_ref()?.volume_name.as_deref());
    let volume = match bound.filter(|name| !name.is_empty()) {
        Some(name) => optional(call(format!("read volume {name}"), volumes.get(name)).await)?,
        None => None,
    };
    let id = volume.as_ref().and_then(|volume| convert::volume(volume, "")).map(|it| it.id);
    Ok(ClaimTrail { name, claim, volume, id, users: Vec::new(), holds: Vec::new() })
}

async fn hold(client: &Client, name: &str) -> Result<Option<Hold>, ApiError> {
    let attachments = Api::<VolumeAttachment>::all(client.clone());
    let found = optional(call(format!("read attachment {name}"), attachments.get(name)).await)?;
    let Some(object) = found else { return Ok(None) };
    let then = object.annotations().get(MACHINE).cloned();
    let attachment = Attachment::from(object);
    let (name, registrations) = (&attachment.node, Api::<CSINode>::all(client.clone()));
    let Some(node) = optional(node::get(client, name).await)? else {
        return Ok(Some(Hold { attachment, node: None, earlier_machine: None }));
    };
    let drivers = optional(call(format!("read CSI node {name}"), registrations.get(name)).await)?;
    let mut drivers = drivers.into_iter().flat_map(|it| it.spec.drivers);
    let now = drivers.find(|driver| driver.name == attachment.driver).map(|it| it.node_id);
    let earlier_machine = then.filter(|then| now.is_some_and(|now| now != *then));
    Ok(Some(Hold { attachment, node: Some(node), earlier_machine }))
}

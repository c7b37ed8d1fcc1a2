//! Every claim and PersistentVolume of the cluster, in compact form.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, Client, ResourceExt};

use super::large_pages;
use crate::cluster::landing::{Cargo, Site};
use crate::cluster::{ApiError, convert, for_each};
use crate::model::Volume;

pub struct Stored {
    /// `None` for a disk or directory of a node.
    pub volume: Option<Volume>,
    pub cargo: Cargo,
    /// Its claim, past or present. A volume that never had one holds no data.
    pub claim: Option<String>,
}

impl Stored {
    pub fn is_local(&self) -> bool {
        self.volume.as_ref().is_none_or(|volume| volume.node_bound)
    }
}

#[derive(Default)]
pub struct Volumes {
    /// The volume of each bound claim, by namespace and name.
    claims: BTreeMap<(String, String), String>,
    stored: BTreeMap<String, Stored>,
}

impl Volumes {
    pub async fn read(client: &Client, sites: &BTreeMap<String, Site>) -> Result<Self, ApiError> {
        let Self { mut claims, mut stored } = Self::default();
        let (pages, claim_api, volume_api) =
            (large_pages(), Api::all(client.clone()), Api::all(client.clone()));
        let read_claims = for_each(&claim_api, &pages, "claims", |claim: PersistentVolumeClaim| {
            let key = (claim.namespace().unwrap_or_default(), claim.name_any());
            claims.extend(claim.spec.and_then(|spec| spec.volume_name).map(|name| (key, name)));
        });
        let read_volumes = for_each(&volume_api, &pages, "volumes", |object: PersistentVolume| {
            stored.insert(object.name_any(), compact(&object, sites));
        });
        tokio::try_join!(read_claims, read_volumes)?;
        for ((namespace, name), volume) in &claims {
            if let Some(stored) = stored.get_mut(volume) {
                stored.claim.get_or_insert_with(|| format!("{namespace}/{name}"));
            }
        }
        Ok(Self { claims, stored })
    }

    pub fn behind(&self, namespace: &str, claim: &str) -> Option<&Stored> {
        self.stored.get(self.claims.get(&(namespace.to_owned(), claim.to_owned()))?)
    }

    /// The local volumes with data whose affinity puts them on this node.
    pub fn held_by(&self, site: &Site) -> impl Iterator<Item = &Stored> {
        self.stored.values().filter(|stored| {
            let is_here = stored.cargo.affinity.as_ref().is_some_and(|nodes| site.matches(nodes));
            stored.is_local() && stored.claim.is_some() && is_here
        })
    }
}

fn compact(object: &PersistentVolume, sites: &BTreeMap<String, Site>) -> Stored {
    let spec = object.spec.as_ref();
    // Whether a volume is bound to a node is asked of the node that its affinity names, if any.
    let required = spec.and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
    let named = (required.iter().flat_map(|selector| &selector.node_selector_terms))
        .flat_map(|term| term.match_expressions.iter().flatten())
        .flat_map(|rule| rule.values.iter().flatten())
        .find(|value| sites.contains_key(*value));
    let volume = convert::volume(object, named.map_or("", String::as_str));
    let claim = spec.and_then(|spec| spec.claim_ref.as_ref());
    let claim = claim
        .and_then(|claim| Some(format!("{}/{}", claim.namespace.as_ref()?, claim.name.as_ref()?)));
    Stored { cargo: Cargo::of(object, volume.as_ref()), volume, claim }
}

//! The cached view of one node. It holds only what is there now, so it cannot grow with time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use k8s_openapi::api::core::v1::Node;
use unmoor_core::model::{Acknowledgement, Pod, PodUid, Snapshot, Volume, VolumeId};
use unmoor_core::objects::convert::{Draft, OwnPod};

use crate::cluster::node;
use crate::cluster::snapshot::{Claim, add_pod, is_not_ready};

/// A namespace and a name.
pub type Key = (String, String);

#[derive(Default)]
pub struct View {
    node: Option<Rc<Node>>,
    pods: BTreeMap<Key, CachedPod>,
    /// Volumes that the Node still lists although their pods are gone.
    departed: BTreeMap<VolumeId, Volume>,
}

/// A claim cannot be replaced while a pod uses it, so its volume is cached with the pod.
struct CachedPod {
    draft: Draft,
    acknowledgement: Acknowledgement,
    claims: BTreeMap<String, Claim>,
    /// Claims to read: new ones, and unbound ones whenever the pod changes.
    unread: BTreeSet<String>,
}

impl View {
    pub fn node(&self) -> Option<Rc<Node>> {
        self.node.clone()
    }

    pub fn set_node(&mut self, node: Option<Node>) {
        self.node = node.map(|mut node| {
            node.metadata.managed_fields = None;
            node.status.iter_mut().for_each(|status| status.images = None);
            Rc::new(node)
        });
        self.forget_unlisted();
    }

    pub fn set_pods(&mut self, pods: Vec<OwnPod>) {
        let present: BTreeSet<Key> = pods.iter().map(|pod| key(&pod.draft)).collect();
        let gone: Vec<Key> = self.pods.keys().filter(|k| !present.contains(*k)).cloned().collect();
        gone.iter().for_each(|key| self.remove_pod(key));
        pods.into_iter().for_each(|pod| self.put_pod(pod));
    }

    pub fn put_pod(&mut self, OwnPod { draft, acknowledgement }: OwnPod) {
        let key = key(&draft);
        if self.pods.get(&key).is_some_and(|old| old.draft.pod.uid != draft.pod.uid) {
            self.remove_pod(&key);
        }
        let claims = self.pods.remove(&key).map(|old| old.claims).unwrap_or_default();
        let unread = (draft.claims.iter())
            .filter(|name| matches!(claims.get(*name), None | Some(Claim::Unbound)))
            .cloned()
            .collect();
        self.pods.insert(key, CachedPod { draft, acknowledgement, claims, unread });
    }

    pub fn remove_pod(&mut self, key: &Key) {
        for claim in self.pods.remove(key).into_iter().flat_map(|old| old.claims.into_values()) {
            if let Claim::Volume(volume) = claim {
                self.departed.insert(volume.id.clone(), volume);
            }
        }
        self.forget_unlisted();
    }

    /// Each claim to read, with the pods that wait for it.
    pub fn unread_claims(&self) -> BTreeMap<Key, BTreeSet<PodUid>> {
        let mut wanted: BTreeMap<Key, BTreeSet<PodUid>> = BTreeMap::new();
        for CachedPod { draft: Draft { pod, .. }, unread, .. } in self.pods.values() {
            for claim in unread {
                let key = (pod.namespace.clone(), claim.clone());
                wanted.entry(key).or_default().insert(pod.uid.clone());
            }
        }
        wanted
    }

    /// Updates only `pods`, which asked for the read: a later pod may use a new claim of that name.
    pub fn set_claim(&mut self, name: &str, pods: &BTreeSet<PodUid>, claim: &Claim) {
        for entry in self.pods.values_mut().filter(|entry| pods.contains(&entry.draft.pod.uid)) {
            // Two reads may overlap, and a claim never becomes unbound again.
            if matches!(entry.claims.get(name), None | Some(Claim::Unbound)) {
                entry.claims.insert(name.to_owned(), claim.clone());
            }
            entry.unread.remove(name);
        }
    }

    pub fn snapshot(&self, node: &str) -> Snapshot {
        let mut snapshot = Snapshot {
            node: node.to_owned(),
            is_not_ready: self.node.as_deref().is_some_and(is_not_ready),
            in_use: self.in_use(),
            ..Snapshot::default()
        };
        for id in &snapshot.in_use {
            let volume = self.departed.get(id).cloned();
            snapshot.volumes.insert(id.clone(), volume.unwrap_or_else(|| Volume::bare(id.clone())));
        }
        for entry in self.pods.values() {
            add_pod(&mut snapshot, &entry.draft, |claim| entry.claims.get(claim).cloned());
        }
        snapshot
    }

    pub fn acknowledgement(&self, pod: &Pod) -> Acknowledgement {
        let may_restart = || self.node.as_deref().is_none_or(node::may_restart_sidecars);
        match self.entry(pod).map(|entry| entry.acknowledgement).unwrap_or_default() {
            Acknowledgement::Given if !pod.sidecars.is_empty() && may_restart() => {
                Acknowledgement::SidecarMayRestart
            }
            other => other,
        }
    }

    /// None for a pod that has gone.
    pub fn claims(&self, pod: &Pod) -> Option<Vec<String>> {
        self.entry(pod).map(|entry| entry.draft.claims.clone())
    }

    fn entry(&self, pod: &Pod) -> Option<&CachedPod> {
        let entry = self.pods.get(&(pod.namespace.clone(), pod.name.clone()));
        entry.filter(|entry| entry.draft.pod.uid == pod.uid)
    }

    fn in_use(&self) -> BTreeSet<VolumeId> {
        self.node.as_deref().map(node::in_use).unwrap_or_default()
    }

    fn forget_unlisted(&mut self) {
        let in_use = self.in_use();
        self.departed.retain(|id, _| in_use.contains(id));
    }
}

fn key(draft: &Draft) -> Key {
    (draft.pod.namespace.clone(), draft.pod.name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(uid: &str) -> OwnPod {
        let pod = Pod { name: "db-0".into(), uid: PodUid(uid.into()), ..Pod::default() };
        let acknowledgement = Default::default();
        OwnPod { draft: Draft { pod, claims: vec!["data".into()] }, acknowledgement }
    }

    fn volume() -> Volume {
        Volume { persistent_volume: Some("pv".into()), ..Volume::bare(VolumeId::new("d", "h")) }
    }

    fn answer(view: &mut View, claim: &Claim) {
        for ((_, name), pods) in view.unread_claims() {
            view.set_claim(&name, &pods, claim);
        }
    }

    #[test]
    fn restartable_sidecar() {
        use Acknowledgement::{Given, SidecarMayRestart};
        for (kubelet, sidecars, expected) in [
            ("v1.37.9+k3s1", 1, Given),
            ("v1.38.0-alpha.1", 1, SidecarMayRestart),
            ("v2.0.0", 1, SidecarMayRestart),
            ("v1.38.0", 0, Given),
        ] {
            let (mut view, mut pod) =
                (View::default(), OwnPod { acknowledgement: Given, ..draft("1") });
            pod.draft.pod.sidecars = vec!["proxy".into(); sidecars];
            let node = serde_json::json!({"status": {"nodeInfo": {"kubeletVersion": kubelet}}});
            view.set_node(Some(serde_json::from_value(node).unwrap()));
            view.put_pod(pod);
            assert_eq!(view.acknowledgement(&view.snapshot("n").pods[0]), expected, "{kubelet}");
        }
    }

    #[test]
    fn a_claim_is_read_once_for_a_pod_and_again_for_its_namesake() {
        let mut view = View::default();
        view.put_pod(draft("1"));
        assert_eq!(view.snapshot("n").pods[0].unread_claims, ["data"]);
        let asked = view.unread_claims().into_values().next().unwrap();
        answer(&mut view, &Claim::Volume(volume()));
        view.set_pods(vec![draft("1")]);
        assert!(view.unread_claims().is_empty());
        assert_eq!(view.snapshot("n").pods[0].volumes, [volume().id]);

        view.set_pods(vec![draft("2")]);
        view.set_claim("data", &asked, &Claim::Volume(volume()));
        assert_eq!(view.snapshot("n").pods[0].unread_claims, ["data"]);
    }

    #[test]
    fn an_unbound_claim_is_read_again_only_when_its_pod_changes() {
        let mut view = View::default();
        view.put_pod(draft("1"));
        answer(&mut view, &Claim::Unbound);
        assert!(view.unread_claims().is_empty());
        view.put_pod(draft("1"));
        assert_eq!(view.unread_claims().len(), 1);
    }

    #[test]
    fn a_volume_keeps_its_name_while_the_node_lists_it_and_no_longer() {
        let listing = serde_json::json!({"status": {"volumesInUse": [volume().id.unique_name()]}});
        let mut view = View::default();
        view.set_node(serde_json::from_value(listing).ok());
        view.put_pod(draft("1"));
        answer(&mut view, &Claim::Volume(volume()));
        view.set_pods(Vec::new());
        assert_eq!(view.snapshot("n").volumes[&volume().id], volume());
        view.set_node(Some(Node::default()));
        assert!(view.departed.is_empty() && view.snapshot("n").volumes.is_empty());
    }
}

//! What keeps one volume from a pod, or on a node.

use k8s_openapi::api::core::v1::{Node, PersistentVolume};
use kube_core::ResourceExt;

use super::attachments::{of_attacher, of_stale};
use super::trace::{Trace, claim_of, id_of};
use super::{NEVER, Wait, wait};
use crate::doctor::stale::{Stale, stuck};
use crate::doctor::storage::start_driver;
use crate::model::{Record, VolumeId, marks};
use crate::objects::attachment::Attachment;
use crate::objects::pod_state::{PodState, Stage};
use crate::objects::{convert, node};

/// A disk, with the attachments and users of every PersistentVolume that refers to it.
pub(super) struct Disk<'a> {
    pub trace: &'a Trace,
    pub object: &'a PersistentVolume,
    pub id: Option<VolumeId>,
    attachments: Vec<&'a Attachment>,
    /// The pods that use the disk and have not finished.
    users: Vec<&'a PodState>,
}

impl Trace {
    pub(super) fn of_volume(
        &self,
        object: &PersistentVolume,
        wanted_by: Option<&PodState>,
    ) -> Vec<Wait> {
        let twins = self.twins(object);
        let attachments =
            twins.iter().filter_map(|it| self.attachments.get(&it.name_any())).flatten().collect();
        let users =
            twins.iter().filter_map(|it| claim_of(it)).flat_map(|claim| self.users_of(&claim));
        let users = users.filter(|pod| pod.stage != Stage::Finished).collect();
        let disk = Disk { trace: self, object, id: id_of(object), attachments, users };

        let mut waits = Vec::from_iter(disk.faulted());
        if waits.is_empty() {
            waits = match wanted_by.map(|pod| (pod, &pod.node)) {
                None => disk.unwanted(),
                Some((pod, None)) => Vec::from_iter(disk.unplaced(pod)),
                Some((pod, Some(on))) if pod.wants_volumes() => disk.wanted_on(pod, on),
                Some((pod, Some(on))) => Vec::from_iter(disk.used_on(pod, on)),
            };
        }
        let name = object.name_any();
        for wait in &mut waits {
            let node = wait.node.as_ref().and_then(|it| self.nodes.get(it));
            wait.last_release = node.and_then(|node| last_release(node, &name));
            wait.persistent_volume = Some(name.clone());
        }
        waits
    }
}

impl<'a> Disk<'a> {
    fn is_up(&self, node: &str) -> bool {
        self.trace.nodes.get(node).is_some_and(node::is_ready)
    }

    fn has_mode(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.object
            .spec
            .iter()
            .flat_map(|spec| spec.access_modes.iter().flatten())
            .any(|it| is_it(it))
    }

    fn is_shared(&self) -> bool {
        self.has_mode(|mode| mode.ends_with("Many"))
    }

    fn needs_attachment(&self) -> bool {
        self.id
            .as_ref()
            .is_some_and(|id| id.is_csi() && !self.trace.attachless_drivers.contains(&id.driver))
    }

    fn attachment_on(&self, node: &str) -> Option<&'a Attachment> {
        self.attachments.iter().copied().find(|it| it.node == node)
    }

    /// A user of the disk on `node`. A pod that has it mounted comes before one that only wants it.
    pub fn user_on(&self, node: &str) -> Option<&'a PodState> {
        let there = self.users.iter().copied().filter(|pod| pod.node.as_deref() == Some(node));
        there.min_by_key(|pod| pod.stage != Stage::Mounted)
    }

    /// The earlier machine that the attachment was made for, unless a pod there mounts the disk.
    pub fn earlier_machine(&self, attachment: &Attachment) -> Option<String> {
        let (trace, name) = (self.trace, &attachment.node);
        let id = trace.drivers.get(name).and_then(|all| all.get(&attachment.driver));
        let made = trace.nodes.get(name)?.creation_timestamp().map(|time| time.0);
        let is_in_use = self.user_on(name).is_some_and(|pod| pod.stage == Stage::Mounted);
        attachment.earlier_machine(id, made).filter(|_| attachment.attached && !is_in_use)
    }

    pub fn missing_driver(&self, node: &str) -> Option<Wait> {
        let driver = &self.id.as_ref().filter(|id| id.is_csi() && self.is_up(node))?.driver;
        let cause = format!(
            "its driver {driver} is not registered on {node}, so the kubelet can neither mount nor unmount it"
        );
        let found = wait(cause, "when that plugin starts there", start_driver(driver, node));
        (!self.trace.drivers.get(node)?.contains_key(driver))
            .then(|| Wait { node: Some(node.into()), ..found })
    }

    fn faulted(&self) -> Option<Wait> {
        let id = self.id.as_ref().filter(|id| id.is_longhorns())?;
        let volume = self.trace.longhorn.get(&id.handle).filter(|it| it.spec.is_faulted)?;
        let nodes = volume.replicas.iter().map(|it| &*it.node).filter(|it| !it.is_empty());
        let (up, down): (Vec<_>, Vec<_>) = nodes.partition(|node| self.is_up(node));
        let cause = "Longhorn has it as faulted, with no healthy replica";
        Some(match (&up[..], &down[..]) {
            ([], []) => wait(cause, NEVER, "restore it from a backup"),
            (_, []) => wait(
                format!("{cause}; its replicas are on {}", up.join(", ")),
                "if auto-salvage is on and a replica's disk is sound",
                "repair the disks of those nodes and salvage a replica in Longhorn, or restore it from a backup",
            ),
            _ => wait(
                format!("{cause}; it has a replica on {}, which is down", down.join(", ")),
                "when that node is back, if auto-salvage is on",
                "bring that node back, or restore the volume from a backup",
            ),
        })
    }

    /// The waits when no pod asks for the disk. A pod that runs on a healthy node holds nothing up.
    fn unwanted(&self) -> Vec<Wait> {
        let is_held_up = |node: &str| {
            !self.is_up(node) || self.user_on(node).is_none_or(|pod| pod.deleted_at.is_some())
        };
        self.places()
            .filter(|node| is_held_up(node))
            .filter_map(|node| self.held_on(node))
            .collect()
    }

    /// The nodes that have it attached, or else mounted.
    fn places(&self) -> impl Iterator<Item = &'a str> {
        let mounted =
            self.users.iter().filter(|pod| pod.stage == Stage::Mounted && !self.needs_attachment());
        let attached = self.attachments.iter().map(|it| &*it.node);
        std::collections::BTreeSet::from_iter(
            attached.chain(mounted.filter_map(|pod| pod.node.as_deref())),
        )
        .into_iter()
    }

    fn held_on(&self, node: &str) -> Option<Wait> {
        match self.attachment_on(node) {
            Some(attachment) => Some(self.of_old_attachment(attachment)),
            None => self.user_on(node).map(|pod| self.of_user(pod, node)),
        }
    }

    /// Why the disk keeps an unscheduled pod from getting a node.
    fn unplaced(&self, pod: &PodState) -> Option<Wait> {
        let is_exclusive = self.has_mode(|mode| mode == "ReadWriteOncePod");
        let rival = self.users.iter().filter(|it| is_exclusive && it.key != pod.key);
        if let Some((rival, node)) = rival.into_iter().find_map(|it| Some((it, it.node.as_ref()?)))
        {
            return Some(self.of_user(rival, node));
        }
        let affinity = convert::node_affinity(self.object)?;
        let homes = Vec::from_iter(
            self.trace.candidates.values().filter(|candidate| candidate.matches(&affinity)),
        );
        if homes.iter().any(|candidate| candidate.is_staying() && !candidate.cordoned) {
            return None;
        }
        let names = Vec::from_iter(homes.iter().map(|candidate| &*candidate.name)).join(", ");
        let rules = affinity
            .node_selector_terms
            .iter()
            .flat_map(|it| it.match_expressions.iter().chain(&it.match_fields).flatten());
        let places =
            Vec::from_iter(rules.flat_map(|rule| rule.values.iter().flatten()).map(String::as_str))
                .join(", ");
        Some(match homes.is_empty() {
            true => wait(
                format!("it is tied to {places}, and no such node exists"),
                "never, unless such a node joins",
                "bring that node back. If its data is lost for good, delete the claim and the pod, to start with an empty volume",
            ),
            false => wait(
                format!("it is tied to {names}, which is down or closed to new pods"),
                "when that node takes pods again",
                "bring it back, and reopen it with `unmoor restore` or `kubectl uncordon`",
            ),
        })
    }

    /// The waits of a pod that has yet to mount the disk.
    fn wanted_on(&self, pod: &PodState, node: &str) -> Vec<Wait> {
        if !self.is_up(node) {
            return vec![
                self.attachment_on(node)
                    .map_or_else(|| self.of_user(pod, node), |it| self.of_old_attachment(it)),
            ];
        }
        let own = self.attachment_on(node);
        let is_attached = own.is_some_and(|it| it.attached);
        // Even a shared volume may be unable to attach here while its first node is down.
        let is_in_the_way = |other: &&str| match self.is_shared() {
            _ if *other == node => false,
            true => !self.is_up(other) && self.needs_attachment() && !is_attached,
            false => true,
        };
        let mut waits = Vec::from_iter(self.missing_driver(node));
        waits.extend(self.places().filter(is_in_the_way).filter_map(|other| self.held_on(other)));
        match own {
            Some(own) if !own.attached || own.deleted_at.is_some() => {
                waits.push(of_attacher(own, self.trace.now))
            }
            Some(own) => waits.extend(
                self.earlier_machine(own)
                    .map(|it| of_stale(Stale::EarlierMachine(&it), own, true, NEVER)),
            ),
            None if waits.is_empty() && self.needs_attachment() => {
                let cause = format!("Kubernetes has yet to ask for it to be attached to {node}");
                waits.push(wait(
                    cause,
                    "within seconds, or never",
                    "if it stays so, read the log of kube-controller-manager",
                ));
            }
            None => {}
        }
        if waits.is_empty() {
            waits.extend(self.shared_handle());
        }
        waits
    }

    /// Reports another PersistentVolume with the same handle: the likely cause if nothing else is.
    fn shared_handle(&self) -> Option<Wait> {
        let (own, twins) = (self.object.name_any(), self.trace.twins(self.object));
        let other = twins.iter().map(|it| it.name_any()).find(|name| *name != own)?;
        Some(wait(
            format!(
                "{other} has the same handle, {}, so Kubernetes takes the two for one volume",
                self.id.as_ref()?.handle
            ),
            "unknown: the kubelet may have mounted the other in its place",
            "give each PersistentVolume a volumeHandle of its own",
        ))
    }

    /// The wait of a pod that has the disk mounted, or is stopping.
    fn used_on(&self, pod: &PodState, node: &str) -> Option<Wait> {
        let own = self.attachment_on(node);
        if pod.deleted_at.is_some() || !self.is_up(node) {
            let attachment = own.map(|it| it.name.clone());
            let gone = own.filter(|_| !self.trace.nodes.contains_key(node));
            return Some(gone.map_or_else(
                || Wait { attachment, ..self.of_user(pod, node) },
                |it| self.of_old_attachment(it),
            ));
        }
        own.filter(|it| it.deleted_at.is_some() || stuck(it, self.trace.now).is_some())
            .map(|it| of_attacher(it, self.trace.now))
    }
}

fn last_release(node: &Node, volume: &str) -> Option<String> {
    let record: Record = node::annotation(node, marks::LAST_RELEASE)?;
    let entry = record.volumes.iter().find(|entry| entry.name == volume).map(|entry| {
        let reason = entry.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("; this one was {}{reason}", entry.state.as_str())
    });
    Some(format!("{}, {}{}", record.started_at, record.summary(), entry.unwrap_or_default()))
}

//! Why a node does not give a volume up: a pod, an attachment, or the node itself.

use k8s_openapi::api::core::v1::Node;
use kube_core::ResourceExt;

use super::attachments::{FORCED_DETACH, about, of_attacher, of_orphan, of_stale};
use super::trace::Trace;
use super::volume::Disk;
use super::{NEVER, Wait, wait};
use crate::doctor::stale::{Stale, bring_back};
use crate::model::marks;
use crate::objects::attachment::Attachment;
use crate::objects::node;
use crate::objects::pod_state::PodState;

impl Disk<'_> {
    pub fn of_old_attachment(&self, attachment: &Attachment) -> Wait {
        let mut found = about(attachment, self.why_attached(attachment));
        let own = self.object.name_any();
        if let Some(twin) = attachment.persistent_volume.as_ref().filter(|it| **it != own) {
            found.cause = format!("{twin} has the same handle, and {}", found.cause);
        }
        found
    }

    fn why_attached(&self, attachment: &Attachment) -> Wait {
        let name = &attachment.node;
        let Some(node) = self.trace.nodes.get(name) else { return of_orphan(attachment) };
        let is_up = node::is_ready(node);
        let is_listed = self.id.as_ref().is_some_and(|id| node::in_use(node).contains(id));
        match (self.earlier_machine(attachment), self.user_on(name)) {
            _ if attachment.deleted_at.is_some() || attachment.detach_error.is_some() => {
                of_attacher(attachment, self.trace.now)
            }
            (Some(machine), _) => {
                of_stale(Stale::EarlierMachine(&machine), attachment, is_up, NEVER)
            }
            (None, Some(pod)) => self.of_user(pod, name),
            (None, None) if !is_listed => {
                of_stale(Stale::Forgotten, attachment, is_up, "within seconds, or never")
            }
            (None, None) if is_up => self.missing_driver(name).unwrap_or_else(|| {
                let by_itself =
                    "when the kubelet has unmounted it; it is never forced off a Ready node";
                of_stale(Stale::StillListed, attachment, is_up, by_itself)
            }),
            (None, None) => wait(
                format!(
                    "it is attached to {name}, which is not Ready and still lists it as in use"
                ),
                FORCED_DETACH,
                release_remedy(node),
            ),
        }
    }

    pub fn of_user(&self, pod: &PodState, node: &str) -> Wait {
        let missing = self.missing_driver(node).filter(|_| pod.deleted_at.is_some());
        missing.map_or_else(
            || self.trace.of_holder(pod, node),
            |wait| Wait { pod: Some(pod.to_string()), ..wait },
        )
    }
}

impl Trace {
    pub(super) fn of_holder(&self, pod: &PodState, name: &str) -> Wait {
        let left = pod.deleted_at.map(|at| at.as_second() - self.now.as_second());
        let wait = match (self.nodes.get(name), left) {
            (None, _) => wait(
                format!("pod {pod} is on {name}, whose Node is gone"),
                "in about a minute, when Kubernetes deletes the pod, unless it has a finalizer",
                "make sure that the machine is off, and wait",
            ),
            (Some(node), _) if !node::is_ready(node) => wait(
                format!("pod {pod} is on {name}, which is not Ready"),
                "never, unless that node comes back: no one else can confirm that the pod has stopped",
                release_remedy(node),
            ),
            (_, None) => wait(
                format!("pod {pod} runs on {name}, and the volume can be in one place only"),
                NEVER,
                "stop that pod; a Deployment with such a volume needs `strategy: Recreate`",
            ),
            (_, Some(left)) if left > 0 => wait(
                format!("pod {pod} is stopping on {name}"),
                format!("when it has stopped, in {left} s at most"),
                "wait",
            ),
            (_, Some(left)) => wait(
                format!("pod {pod} should have stopped on {name} {} s ago", -left),
                "when the kubelet has stopped it and unmounted, and it has no finalizer",
                format!(
                    "`unmoor volumes` on {name} shows what holds it. Do not force the deletion"
                ),
            ),
        };
        Wait { pod: Some(pod.to_string()), node: Some(name.to_owned()), ..wait }
    }
}

/// The remedy for a node whose kubelet is down. Only an agent can still act there.
fn release_remedy(node: &Node) -> String {
    let name = node.name_any();
    match node.annotations().contains_key(marks::STATUS) {
        true => format!(
            "if the machine runs, `unmoor release {name}` has its agent free it; only if it is off, add --powered-off"
        ),
        false => bring_back(&name),
    }
}

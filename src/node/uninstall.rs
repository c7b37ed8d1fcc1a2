//! Removes unmoor's marks from the Node, but only on evidence that unmoor was removed.

use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::time::timeout;
use unmoor_core::model::marks;

use super::handover::Owner;
use super::state::Context;
use crate::cluster::node;
use crate::telemetry::warn_of;

const NODE_LIMIT: Duration = Duration::from_secs(20);

/// Why the Node says that unmoor must leave, if it does.
pub fn ordered(context: &Context, owner: Option<&Owner>) -> Option<&'static str> {
    order_on(&*context.own_node()?, owner)
}

fn order_on(node: &Node, owner: Option<&Owner>) -> Option<&'static str> {
    // Ignore a retire annotation that was left behind for an earlier installation.
    let uid = node.annotations().get(marks::RETIRE);
    if owner.is_some_and(|owner| uid == Some(&owner.daemon_set_uid)) {
        return Some("unmoor is being uninstalled");
    }
    node::is_excluded(node).then_some("the Node has the label unmoor.io/exclude=true")
}

pub async fn clear_node(context: &Context) {
    let clear = node::clear(&context.client, &context.node, |marks| {
        // An operator's release request keeps its taint, which needs no agent.
        if !marks.annotations.contains_key(marks::REQUEST) {
            marks.reopen();
        }
        marks.annotations.remove(marks::STATUS);
        marks.annotations.remove(marks::DELAY_SCALE_DOWN);
    });
    let answer = timeout(NODE_LIMIT, clear).await.ok().context("no answer");
    let cleared = answer.and_then(|node| Ok(node.map(drop)?));
    warn_of(cleared.context("marks remain on the Node, for `unmoor uninstall`"));
}

#[cfg(test)]
mod tests {
    use super::*;
    use unmoor_core::model::PodUid;

    #[test]
    fn only_an_order_for_this_installation_or_the_label_retires() {
        let owner = Owner {
            daemon_set: "unmoor".into(),
            daemon_set_uid: "new".into(),
            pod: PodUid::default(),
        };
        let mut node = Node::default();
        assert_eq!(order_on(&node, None), None);
        node.labels_mut().insert(marks::EXCLUDE.into(), "false".into());
        node.annotations_mut().insert(marks::RETIRE.into(), "old".into());
        assert_eq!(order_on(&node, Some(&owner)), None);

        node.annotations_mut().insert(marks::RETIRE.into(), "new".into());
        assert!(order_on(&node, Some(&owner)).is_some());
        assert_eq!(order_on(&node, None), None);

        node.labels_mut().insert(marks::EXCLUDE.into(), "true".into());
        assert!(order_on(&node, None).is_some());
    }
}

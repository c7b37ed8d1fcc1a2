//! Leaves a node as it was found, and only on evidence that unmoor was removed.
//!
//! An agent that is silent is no evidence: that is when the guard is needed.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::credential::Claims;
use super::handover::{TOKEN, UNIT};
use super::pod::Owner;
use super::{files, install};
use crate::agent::context::Context;
use crate::cluster::{self, ApiError, ErrorKind, node};
use crate::host::Threads;
use crate::host::system::{logind, systemd};
use crate::model::marks;

const POLL: Duration = Duration::from_secs(20);
/// An API server that is starting may refuse a good token for a moment.
const REFUSED_FOR: Duration = Duration::from_secs(60);
const NODE_LIMIT: Duration = Duration::from_secs(20);
const DISK_LIMIT: Duration = Duration::from_secs(5);

/// Why the Node says that unmoor must leave, if it does.
pub fn ordered(context: &Context, owner: Option<&Owner>) -> Option<&'static str> {
    order_on(&*context.own_node()?, owner)
}

fn order_on(node: &Node, owner: Option<&Owner>) -> Option<&'static str> {
    // An order that was left behind for an earlier installation means nothing to this one.
    let uid = node.annotations().get(marks::RETIRE);
    if owner.is_some_and(|owner| uid == Some(&owner.daemon_set_uid)) {
        return Some("unmoor is being uninstalled");
    }
    node::is_excluded(node).then_some("the Node has the label unmoor.io/exclude=true")
}

/// Resolves once the cluster shows that unmoor was removed with no order given.
pub async fn removed(context: &Context, owner: Option<&Owner>) -> &'static str {
    let Some(owner) = owner else { return std::future::pending().await };
    let sets = Api::<DaemonSet>::namespaced(context.client.clone(), &context.namespace);
    let mut refused_since = None;
    loop {
        let answer =
            cluster::call("read the DaemonSet", sets.get_metadata(&owner.daemon_set)).await;
        match answer.map_err(|error| error.kind()) {
            Err(ErrorKind::NotFound) => return "its DaemonSet is gone",
            Err(ErrorKind::Unauthorized) => {
                let since: &Instant = refused_since.get_or_insert_with(Instant::now);
                let claims = context.run.read(TOKEN).and_then(|token| Claims::of(&token));
                if since.elapsed() >= REFUSED_FOR
                    && claims.is_some_and(|claims| claims.is_valid_at(SystemTime::now()))
                    && pod_is_gone(context, owner).await
                {
                    return "its credential is revoked and the agent's pod is gone";
                }
            }
            _ => refused_since = None,
        }
        sleep(POLL).await;
    }
}

async fn pod_is_gone(context: &Context, owner: &Owner) -> bool {
    let Some(machine) = context.machine() else { return false };
    let pods = machine.kubelet_dir().join("pods");
    let own = pods.join(&owner.pod.0);
    let look = move || Ok(pods.try_exists()? && !own.try_exists()?);
    Threads::default().run("pod-dir", DISK_LIMIT, look).await.unwrap_or(false)
}

/// Nothing may be keeping the lock or the guard any more.
pub async fn as_agent(context: &Context, why: &str) {
    info!("retiring: {why}");
    drop(context.watch.take_lock());
    warn_of(install::remove(&context.run).await);
    warn_of(logind::restore_cap().await);
    warn_of(context.run.remove_all());
    clear_node(context).await;
}

/// The process must end after this.
pub async fn as_guard(context: &Context, why: &str) {
    info!("retiring: {why}");
    drop(context.watch.take_lock());
    warn_of(logind::restore_cap().await);
    clear_node(context).await;
    // Or systemd would start it again.
    warn_of(systemd::stop(UNIT).await);
    warn_of(files::remove_unit());
    warn_of(files::remove_binary(&context.run));
    warn_of(context.run.remove_all());
}

async fn clear_node(context: &Context) {
    let (client, name) = (&context.client, &context.node);
    let clear = async {
        for kind in [marks::ARMED_CONDITION, marks::FILESYSTEM_CONDITION] {
            node::remove_condition(client, name, kind).await?;
        }
        // The uninstall waits for the status to go, so that comes last.
        node::edit(client, name, |_, marks| {
            // A request is the operator's own, and needs no agent.
            if !marks.annotations.contains_key(marks::REQUEST) {
                marks.reopen();
            }
            marks.annotations.remove(marks::STATUS);
        })
        .await?;
        Ok::<(), ApiError>(())
    };
    match timeout(NODE_LIMIT, clear).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => warn!("marks remain on the Node, for `unmoor uninstall`: {error}"),
        Err(_) => warn!("marks remain on the Node, for `unmoor uninstall`: no answer"),
    }
}

fn warn_of(result: anyhow::Result<()>) {
    if let Err(error) = result {
        warn!("{error:#}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::PodUid;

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

//! Why an attachment stays: its attacher, a Node that is gone, or nothing that uses it.

use k8s_openapi::jiff::Timestamp;

use super::{NEVER, Wait, wait};
use crate::doctor::stale::{Stale, ask_the_attacher, stuck};
use crate::objects::attachment::Attachment;

pub const FORCED_DETACH: &str =
    "6 minutes after its pods went, by a forced detach, unless that is turned off";

pub fn about(attachment: &Attachment, wait: Wait) -> Wait {
    Wait { attachment: Some(attachment.name.clone()), node: Some(attachment.node.clone()), ..wait }
}

pub fn of_orphan(Attachment { node, driver, detach_error, .. }: &Attachment) -> Wait {
    let gone = format!("it is attached to {node}, whose Node is gone");
    match detach_error {
        None => wait(
            gone,
            FORCED_DETACH,
            "make sure that the machine is off, then run `unmoor sweep --apply`",
        ),
        Some(error) => wait(
            format!("{gone}, and the detach fails: {error}"),
            NEVER,
            format!(
                "make sure that the machine is off and the disk is free at the backend, then run `unmoor sweep --apply --strip-finalizers {driver}`"
            ),
        ),
    }
}

pub fn of_stale(stale: Stale, attachment: &Attachment, is_up: bool, by_itself: &str) -> Wait {
    let cause = format!("it is attached to {}: {stale}", attachment.node);
    about(attachment, wait(cause, by_itself, stale.remedy(attachment, is_up)))
}

pub fn of_attacher(attachment: &Attachment, now: Timestamp) -> Wait {
    let (node, remedy) = (&attachment.node, ask_the_attacher(&attachment.driver));
    let doing = if attachment.deleted_at.is_some() { "detached from" } else { "attached to" };
    let found = match stuck(attachment, now) {
        Some(trouble) => wait(format!("on {node}, {trouble}"), "when a retry succeeds", remedy),
        None => wait(
            format!("it is being {doing} {node}"),
            "when the driver is done",
            format!("wait, or {remedy}"),
        ),
    };
    about(attachment, found)
}

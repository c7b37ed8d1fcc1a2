//! Where the time goes between the event and the last detach, when a live kubelet unmounts.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::api::items;
use crate::journal::{Fact, PodState};
use crate::stage::Stage;

/// Seconds that each part took. Together they are the time until the last attachment was gone.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    /// Until the release began: `systemctl` and logind.
    pub announce: f64,
    /// Until the last pod was deleted.
    pub delete: f64,
    /// Until the last superblock said that it was unmounted.
    pub unmount: f64,
    /// Until the last attachment was gone, the controller's and the backend's time included.
    pub detach: f64,
    /// From the last deletion until the kubelet had acknowledged them all.
    pub acknowledged: Option<f64>,
    /// The same, until it had reported them all stopped.
    pub stopped: Option<f64>,
}

impl Profile {
    /// `None` for a row that did not watch the unmounts.
    pub fn of(stage: &mut Stage) -> Result<Option<Self>> {
        let (Ok(unmounted), Some(detached)) =
            (stage.when(|fact| *fact == Fact::AllUnmounted), stage.figures()?.detached)
        else {
            return Ok(None);
        };
        let (ours, node) = (format!("{}/", stage.namespace), stage.node);
        let seen = stage.seen()?;
        let last = |wanted: PodState| {
            let entry = seen.iter().rfind(|entry| {
                matches!(&entry.fact, Fact::Pod { name, node: on, state }
                    if name.starts_with(&ours) && *on == node && *state == wanted)
            });
            entry.map(|entry| entry.at - seen[0].at)
        };
        let Some(deleted) = last(PodState::Deleting) else { return Ok(None) };
        let [acknowledged, stopped] =
            [PodState::Acknowledged, PodState::Stopped].map(|it| Some(last(it)? - deleted));
        let delete = if stage.with_unmoor { by_the_record(stage)?.min(deleted) } else { deleted };
        let (announce, unmount, detach) =
            (deleted - delete, unmounted - deleted, detached - unmounted);
        Ok(Some(Self { announce, delete, unmount, detach, acknowledged, stopped }))
    }
}

/// Only unmoor knows when it heard of the shutdown.
fn by_the_record(stage: &Stage) -> Result<f64> {
    let record = stage.record()?;
    let step = items(&record["steps"]).iter().find(|step| step["step"] == "delete");
    Ok(step.and_then(|step| step["atMs"].as_f64()).unwrap_or(f64::INFINITY) / 1000.0)
}

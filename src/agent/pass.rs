//! One run of the engine, and its record.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::context::Context;
use crate::cluster::node;
use crate::host::Machine;
use crate::model::{PodUid, Record, Trigger, marks};
use crate::release::{self, Order};

/// How long a shutdown waits for the record and the events to be stored.
pub const RECORD_WAIT: Duration = Duration::from_secs(4);
const RECORD_TRIES: u32 = 10;

pub struct Pass {
    pub trigger: Trigger,
    pub time: Duration,
    pub holds: BTreeMap<PodUid, String>,
}

impl Pass {
    /// The caller holds the release lock.
    pub async fn run(
        self,
        context: &Context,
        machine: &Machine,
        cancel: impl Future<Output = ()>,
    ) -> Record {
        let Self { trigger, time, holds } = self;
        info!(%trigger, seconds = time.as_secs(), held_pods = holds.len(), "releasing");
        let order = Order {
            trigger,
            by: context.role,
            time,
            rules: context.settings.pods,
            holds,
            dry_run: context.settings.dry_run,
            started_at: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        };
        let _releasing = context.live.releasing();
        let record = release::run(order, &context.live, machine, context, cancel).await;
        context.metrics.observe_release(&record);
        context.webhook.send(&record);
        record
    }
}

/// Returns within [`RECORD_WAIT`]. The attempts go on for as long as the node stays up.
pub async fn store(context: &Context, record: &Record) {
    let (client, name, json) =
        (context.client.clone(), context.node.clone(), record.to_annotation());
    // The journal has it even when the API server does not.
    info!(record = %json, "release recorded");
    let task = spawn_local(async move {
        for attempt in 0..RECORD_TRIES {
            match node::annotate(&client, &name, marks::LAST_RELEASE, Some(&json)).await {
                Ok(_) => return,
                Err(error) => warn!("the record is not on the Node yet: {error}"),
            }
            sleep(Duration::from_millis(500 << attempt)).await;
        }
    });
    if let Some(older) = context.recording.replace(Some(task.abort_handle())) {
        older.abort();
    }
    let _ = tokio::join!(timeout(RECORD_WAIT, task), context.events.flush(RECORD_WAIT));
}

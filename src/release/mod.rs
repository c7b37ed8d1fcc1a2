//! Runs a release: never lets a volume move without a proof, and always returns by the deadline.
//!
//! The engine decides in rounds and does no I/O. This file starts what it asks for, side by side,
//! and wakes it when something has happened.

mod account;
mod action;
mod detach;
mod engine;
mod fence;
mod kubelet;
mod ledger;
mod outcome;
mod outsiders;
mod pacer;
mod pods;
pub mod ports;
mod schedule;
mod teardown;
mod volumes;
mod work;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};

pub use fence::{Backing, Blocked, Evidence, Holder, PodReleased, Released};
pub use ports::{Cluster, Event, Failure, Host, Reporter};

use self::engine::Engine;
use crate::model::{PodRules, PodUid, Record, Role, Trigger};

/// What to release, and in how much time.
#[derive(Clone, Debug)]
pub struct Order {
    pub trigger: Trigger,
    pub by: Role,
    /// A shutdown returns within this time. Other triggers add their pods' longest grace.
    pub time: Duration,
    pub rules: PodRules,
    /// Pods that the brakes keep, each with the reason.
    pub holds: BTreeMap<PodUid, String>,
    pub dry_run: bool,
    /// RFC 3339, for the record.
    pub started_at: String,
}

/// Runs steps 1 to 7. When `cancel` resolves, it starts nothing new and waits for what it has
/// begun on the host. Dropping it at any point is safe: the next run finds its place.
pub async fn run(
    order: Order,
    cluster: &impl Cluster,
    host: &impl Host,
    reporter: &impl Reporter,
    cancel: impl Future<Output = ()>,
) -> Record {
    let manner = if order.dry_run { ", dry run" } else { "" };
    let started = format!("{} by the {}{manner}", order.trigger, order.by);
    reporter.report(Event::ReleaseStarted, started);

    let mut engine = Engine::new(order, reporter, Instant::now());
    let mut running = FuturesUnordered::new();
    let mut cancel = pin!(cancel);
    let mut cancelled = None;
    let work = loop {
        let work = engine.observe(cluster, Instant::now());
        if engine.now >= engine.schedule.deadline() {
            break work;
        }
        if cancelled.is_none() {
            engine.act(&work);
        }
        reporter.blocked(engine.count_blocked(&work));
        let is_over = match cancelled {
            Some(since) => engine.has_wound_down(since),
            None => engine.is_finished(&work),
        };
        if is_over {
            break work;
        }
        running.extend(engine.pacer.take_due().into_iter().map(|task| task.run(cluster, host)));

        tokio::select! {
            biased;
            () = &mut cancel, if cancelled.is_none() => cancelled = Some(Instant::now()),
            Some((task, result)) = running.next() => engine.apply(task, result, Instant::now()),
            () = cluster.changed() => engine.stir(),
            () = host.changed() => engine.stir(),
            () = sleep_until(engine.wake_at()) => {}
        }
        // What ended together is decided together, so that one scan and one write serve all.
        while let Some(Some((task, result))) = running.next().now_or_never() {
            engine.apply(task, result, Instant::now());
        }
        // The watches and the signals run on this thread too.
        tokio::task::yield_now().await;
    };

    let record = engine.into_record(&work, cancelled.is_some());
    reporter.report(Event::ReleaseFinished, record.summary());
    record
}

//! Reconciles one node whose Lease is silent: read its power, defer to its agent, power it off,
//! move its volumes, power it on.
//!
//! Each step starts from the stored state and fresh readings, so any replica can take the next.

mod check;
mod drill;
pub mod heartbeats;
mod moving;
mod outcome;
pub mod ports;
pub mod power_off;
mod retraction;
mod silent;
mod switching;

use std::cell::RefCell;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::heartbeats::{Heartbeats, Silence};
use self::ports::{Cluster, FenceAgent, Reporter};
use crate::engine::Failure;
use crate::model::marks::EXCLUDE;
use crate::model::power::{Mapping, NodeState, NodeView, Power, PowerRules, Stored};
use crate::model::record::StepTime;
use crate::model::reopening::Awaited;
use crate::model::{Event, Snapshot};
use crate::plan::{self, Occasion, Plan};
use crate::safety::power::{self, LeaseReading, PowerReading, Sighting};
use crate::trigger::brakes::rules::Held;
use crate::trigger::request;

pub const SHARED_MACHINE: &str =
    "the node's entry under machines gives the same machine as another node's; correct one";

const GLANCE: Duration = Duration::from_millis(250);
/// The bounds of the retry interval for a held step, which grows as the hold lasts.
const MIN_REST: Duration = Duration::from_secs(2);
const MAX_REST: Duration = Duration::from_secs(30);
/// The poll interval for a dead node with nothing to move.
const LONG_REST: Duration = Duration::from_secs(120);
/// The most steps without a pause: enough for a move, but no flood if one keeps being undone.
const STEPS_IN_A_ROW: u32 = 10;
/// A shorter hold is worth no event.
const HOLD_WORTH_TELLING: Duration = Duration::from_secs(10);
/// The least time between two events for a hold whose reason changes.
const TELL_AGAIN: Duration = Duration::from_secs(300);
/// How long a Lease renewal that was sent before the power went may take to arrive.
const IN_FLIGHT: Duration = Duration::from_secs(2);
/// More than a kubelet takes between two renewals.
const HEARING: Duration = Duration::from_secs(15);

pub trait World: Cluster + FenceAgent + Reporter {}
impl<T: Cluster + FenceAgent + Reporter> World for T {}

/// The node to reconcile, with the inputs that do not change meanwhile.
pub struct FenceTarget<'a, W> {
    pub world: &'a W,
    pub name: &'a str,
    /// The node's fence agent and options, or why it has none.
    pub mapping: Result<&'a Mapping, &'a str>,
    pub rules: &'a PowerRules,
    /// This replica runs on the node.
    pub is_own_node: bool,
    pub heartbeats: &'a RefCell<Heartbeats>,
}

/// The reconciler's in-memory state. Losing it costs time, and nothing else.
struct FenceReconciler<'a, W> {
    target: &'a FenceTarget<'a, W>,
    world: &'a W,
    question: Option<silent::Question>,
    /// The time of an attempt that was seen to power the machine off, until that is stored.
    confirmed: Option<u64>,
    /// The version of the silent Lease for which a dry run has been recorded.
    rehearsed: Option<String>,
    steps: Vec<StepTime>,
    /// What last kept the move from going on.
    obstacle: Option<String>,
    /// When the wait for cleanup began: the kubelet is back, and the node is still tainted.
    awaits_cleanup: Option<Instant>,
    /// The last power reading in this silence, and the Node's boot id just before it.
    last_reading: Option<(Power, Option<String>)>,
    /// Since when the kubelet has been alive in the same boot in which its machine read off.
    outlives_off: Option<Instant>,
    /// When this replica began the drill that is under way.
    drill_began: Option<Instant>,
    /// A drill may have the machine off. Kept here because the stored state goes with the Node.
    may_be_off_for_drill: bool,
}

enum Next {
    Now,
    After(Duration, String),
    Done,
}

/// An error is a hold: it is shown, and the step is tried again.
type Step = Result<Next, Failure>;

/// Shows `activity`, and takes the next step after the shortest rest.
fn soon(activity: &str) -> Step {
    Ok(Next::After(MIN_REST, activity.to_owned()))
}

impl<'a, W: World> FenceTarget<'a, W> {
    /// Reconciles until the node is deleted, or is no longer silent and has no work pending.
    pub async fn attend(&'a self) {
        let mut reconciler = FenceReconciler {
            target: self,
            world: self.world,
            question: None,
            confirmed: None,
            rehearsed: None,
            steps: Vec::new(),
            obstacle: None,
            awaits_cleanup: None,
            last_reading: None,
            outlives_off: None,
            drill_began: None,
            may_be_off_for_drill: false,
        };
        let (mut held_since, mut told, mut in_a_row) = (None, None::<(String, Instant)>, 0);
        while !self.world.is_deleted() {
            let silence = self.silence().map(|it| it.lease);
            let pause = match reconciler.step().await {
                Ok(Next::Done) => return,
                Ok(Next::Now) if in_a_row < STEPS_IN_A_ROW => {
                    in_a_row += 1;
                    continue;
                }
                Ok(Next::Now) => MIN_REST,
                Ok(Next::After(pause, activity)) => {
                    self.world.show(&activity, false);
                    (held_since, told) = (None, None);
                    pause
                }
                Err(Failure(why)) => {
                    self.world.show(&why, true);
                    let lasted = held_since.get_or_insert_with(Instant::now).elapsed();
                    let is_news =
                        |(said, at): &(_, Instant)| *said != why && at.elapsed() >= TELL_AGAIN;
                    if lasted >= HOLD_WORTH_TELLING && told.as_ref().is_none_or(is_news) {
                        self.world.report(Event::FaultHeld, why.clone());
                        told = Some((why.clone(), Instant::now()));
                    }
                    reconciler.obstacle = Some(why);
                    (lasted / 4).clamp(MIN_REST, MAX_REST)
                }
            };
            in_a_row = 0;
            let has_news =
                || self.silence().map(|it| it.lease) != silence || self.world.is_deleted();
            self.until(pause, has_news).await;
        }
        reconciler.end_lost_drill().await;
    }

    /// Polls `condition` for up to `limit`, and returns whether it came to hold.
    async fn until(&self, limit: Duration, condition: impl Fn() -> bool) -> bool {
        let end = Instant::now() + limit;
        while !condition() && Instant::now() < end {
            sleep(GLANCE).await;
        }
        condition()
    }

    fn silence(&self) -> Option<Silence> {
        self.heartbeats.borrow().silence(self.name, Instant::now())
    }

    fn is_renewing(&self) -> bool {
        self.heartbeats.borrow().is_renewing(self.name, Instant::now())
    }

    /// Waits to see whether the kubelet sends a Lease renewal after this moment.
    async fn is_heard_anew(&self) -> Result<bool, Failure> {
        sleep(IN_FLIGHT).await;
        let lease = self.world.lease().await?;
        while self.is_renewing() {
            sleep(HEARING).await;
            if self.world.lease().await? != lease {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn mapping(&self) -> Result<&'a Mapping, Failure> {
        self.mapping.map_err(|why| Failure(why.to_owned()))
    }

    fn usable_mapping(&self, node: &NodeView) -> Result<&'a Mapping, Failure> {
        if node.is_excluded {
            return Err(Failure(format!("the node is labelled {EXCLUDE}")));
        }
        if self.world.shares_machine()? {
            return Err(Failure(SHARED_MACHINE.into()));
        }
        self.mapping()
    }

    fn trusted_mapping(&self, node: &NodeView, state: &NodeState) -> Result<&'a Mapping, Failure> {
        let mapping = self.usable_mapping(node)?;
        power::trust(mapping, state, self.rules).map_err(|why| Failure(why.to_string()))?;
        Ok(mapping)
    }

    async fn sight(&self) -> Result<Sighting, Failure> {
        let (node, snapshot) = self.world.node_and_pods().await?;
        let snapshot = plan::despite_evictions(&snapshot, self.rules.pods);
        Ok(Sighting { node, snapshot, at: Instant::now() })
    }

    async fn read_power(&self) -> Result<PowerReading, Failure> {
        let asked = Instant::now();
        let power = self.world.status().await?;
        Ok(PowerReading { power, asked, answered: Instant::now() })
    }

    async fn read_lease(&self) -> Result<LeaseReading, Failure> {
        let asked = Instant::now();
        Ok(LeaseReading { version: self.world.lease().await?, asked })
    }

    fn plan(&self, snapshot: &Snapshot, holds: &Held) -> Plan {
        Plan::new(snapshot, Occasion::ProvenOff, self.rules.pods, holds.clone())
    }

    async fn save(&self, stored: &mut Stored) -> Result<(), Failure> {
        stored.version = Some(self.world.store(stored).await?);
        Ok(())
    }
}

impl<W: World> FenceReconciler<'_, W> {
    async fn step(&mut self) -> Step {
        let mut stored = self.world.load().await?;
        if stored.state.drill.is_none() {
            self.end_lost_drill().await;
        }
        self.may_be_off_for_drill = stored.state.is_drilling();
        self.drill_began.take_if(|_| !self.may_be_off_for_drill);
        self.store_confirmation(&mut stored).await?;
        self.clear_retraction_after_boot(&mut stored).await?;
        if self.target.is_renewing() {
            self.last_reading = None;
        } else {
            self.outlives_off = None;
        }
        if stored.state.is_drilling() {
            self.drill(stored).await
        } else if let Some(moving) = stored.state.moving.clone() {
            match self.carry_on(stored.clone(), moving.clone()).await {
                Err(Failure(why)) if self.is_long_overdue(&moving) => {
                    self.give_up(stored, &why).await
                }
                step => step,
            }
        } else if stored.state.owes_power_on() {
            self.power_on(stored).await
        } else if let Some(request) = stored.open_request().cloned() {
            self.begin_drill(stored, request).await
        } else if let Some(silence) = self.target.silence() {
            self.awaits_cleanup = None;
            self.examine(stored, silence).await
        } else if stored.state.closed_at_lease.is_some() {
            self.reopen(stored).await
        } else if stored.state.retraction.is_some() {
            self.judge_retraction(stored).await
        } else {
            Ok(Next::Done)
        }
    }

    async fn reopen(&mut self, mut stored: Stored) -> Step {
        let wait = |what: &str| soon(&format!("the node stays closed until {what}"));
        if !self.target.is_renewing() || self.world.lease().await? == stored.state.closed_at_lease {
            self.awaits_cleanup = None;
            return wait("the kubelet is back");
        }
        let (node, snapshot) = self.world.node_and_pods().await?;
        let waited = self.awaits_cleanup.get_or_insert_with(Instant::now).elapsed();
        let is_settled = node.is_ready && request::leftovers(&snapshot).is_empty();
        if !is_settled && Awaited::Cleanup.keeps_closed(waited) {
            return wait("it is Ready, and the kubelet has cleaned up");
        }
        if node.is_closed && node.awaits_cleanup && Awaited::Agent.keeps_closed(waited) {
            return wait("the agent has seen the kubelet remove the moved volumes' files");
        }
        self.world.reopen().await?;
        self.awaits_cleanup = None;
        if node.is_closed {
            self.world.report(Event::NodeReopened, "the kubelet is back".into());
        }
        stored.state.closed_at_lease = None;
        self.target.save(&mut stored).await.map(|()| Next::Now)
    }
}

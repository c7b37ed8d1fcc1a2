//! Proves that a mapping is the node's own machine: the node shuts down, the mapping reads off, and
//! `on` brings a new boot.
//!
//! No power command goes to a machine that reads on. Once it has read off, it is powered on again
//! whatever goes wrong.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{FenceReconciler, HEARING, IN_FLIGHT, MIN_REST, Next, Step, World, soon};
use crate::engine::Failure;
use crate::model::Event;
use crate::model::power::{Drill, DrillRequest, DrillStage, Power, Stored};
use crate::model::record::milliseconds;

const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// This and the next two limits add up to less than [`DrillRequest::WAKE_AFTER`].
const SHUTDOWN_LIMIT: Duration = Duration::from_mins(8);
/// Long enough for any other node that also went down to miss two Lease renewals.
const MUST_STAY_SILENT: Duration = Duration::from_secs(30);
const BOOT_LIMIT: Duration = Duration::from_mins(20);
const INTERRUPTED: &str = "the drill was interrupted; run it again";

impl<W: World> FenceReconciler<'_, W> {
    pub(super) async fn begin_drill(&mut self, mut stored: Stored, request: DrillRequest) -> Step {
        let mapping = self.target.mapping.map(|it| it.hash()).unwrap_or_default();
        let (stage, since) = (DrillStage::Asking, self.world.wall_clock());
        let mut drill =
            Drill { request, mapping, stage, since, lease: None, failure: None, log: vec![] };
        if let Err(Failure(why)) = self.check_before_drill(&drill.request).await {
            // Reload: the checks may have stored that the mapping is wrong.
            stored = self.world.load().await?;
            if stored.state.is_drilling() || stored.open_request() != Some(&drill.request) {
                return Ok(Next::Now);
            }
            return self.fail(stored, drill, format!("{why}; nothing was powered off")).await;
        }
        self.drill_began = Some(Instant::now());
        let line = "the machine reads on; asking the agent to shut it down";
        self.enter(&mut stored, &mut drill, stage, line).await.map(|()| Next::Now)
    }

    async fn check_before_drill(&self, request: &DrillRequest) -> Result<(), Failure> {
        let refuse = |why: &str| Err(Failure(why.to_owned()));
        self.target.usable_mapping(&self.world.node().await?)?;
        if self.target.rules.dry_run {
            return refuse("the controller is in dry run");
        } else if self.target.is_own_node {
            return refuse(
                "the controller's leader runs on this node; delete that pod, so that another leads",
            );
        } else if !self.target.until(HEARING, || self.target.is_renewing()).await {
            return refuse("the kubelet is not renewing its Lease");
        } else if self.target.read_power().await?.power == Power::Off {
            self.target.check().await?;
            return refuse(
                "the node's entry under machines names a machine that is off; correct it",
            );
        }
        self.world.reserve_for_drill()?;
        let node = self.world.node().await?;
        let heartbeats = self.target.heartbeats.borrow();
        if let Some(other) = heartbeats.other_lately_silent(self.target.name, Instant::now()) {
            refuse(&format!(
                "{other} has fallen silent, and its machine could be taken for this one"
            ))
        } else if node.boot_id.as_ref() != Some(&request.boot_id) {
            refuse("the node has booted since the drill was asked for")
        } else if !node.is_requested || !node.names_in_use.is_empty() {
            refuse("the node is not released, or still has a volume in use")
        } else {
            Ok(())
        }
    }

    /// Resumes a drill at its stored stage.
    pub(super) async fn drill(&mut self, mut stored: Stored) -> Step {
        let Some(mut drill) = stored.state.drill.clone() else { return Ok(Next::Now) };
        let now = self.world.wall_clock();
        if !self.target.mapping.is_ok_and(|it| it.hash() == drill.mapping) {
            self.world.withdraw_shutdown().await?;
            let why = "the node's entry under machines changed in the drill; check that the machine is on";
            return self.fail(stored, drill, why.into()).await;
        }
        match drill.stage {
            DrillStage::Asking => self.ask_for_shutdown(stored, drill).await,
            DrillStage::ShuttingDown => self.await_shutdown(stored, drill).await,
            DrillStage::PoweringOff if now < self.settles_at(drill.since) => soon("a drill"),
            DrillStage::PoweringOff | DrillStage::Off => {
                let why = drill.failure.take().unwrap_or(INTERRUPTED.into());
                self.abandon(stored, drill, &why).await
            }
            DrillStage::PoweringOn => {
                if let Err(Failure(why)) = self.world.switch(Power::On).await {
                    let why = format!("cannot power the machine on again: {why}");
                    if !self.has_booted_since(&drill.request.boot_id).await? {
                        return Err(Failure(why));
                    }
                    drill.failure.get_or_insert(why);
                }
                if drill.failure.is_some() {
                    drill.log.push("the machine is on again".into());
                    return self.conclude(stored, drill).await;
                }
                let line = "the machine is on; waiting for a new boot id";
                self.enter(&mut stored, &mut drill, DrillStage::Booting, line).await?;
                soon("a drill")
            }
            DrillStage::Booting => {
                let boot = self.world.node().await?.boot_id;
                if boot.is_some_and(|it| it != drill.request.boot_id) && self.target.is_renewing() {
                    return self.conclude(stored, drill).await;
                } else if !self.has_lasted(&drill, BOOT_LIMIT) {
                    return soon("a drill");
                }
                self.fail(stored, drill, "the node reported no new boot id in 20 minutes".into())
                    .await
            }
            DrillStage::Passed | DrillStage::Failed => Ok(Next::Now),
        }
    }

    fn has_lasted(&self, drill: &Drill, limit: Duration) -> bool {
        self.world.wall_clock() >= drill.since.saturating_add(milliseconds(limit))
    }

    async fn ask_for_shutdown(&self, mut stored: Stored, mut drill: Drill) -> Step {
        let (request, node) = (&drill.request, self.world.node().await?);
        let is_answered = node.answer.is_some_and(|it| request.reply(&it).is_some());
        if !is_answered && !self.has_lasted(&drill, ANSWER_LIMIT) {
            if node.question != Some(request.question()) {
                self.world.order_shutdown(request).await?;
            }
            return soon("a drill");
        }
        self.world.withdraw_shutdown().await?;
        let answer = self.world.node().await?.answer.unwrap_or_default();
        let why = match request.reply(&answer) {
            Some(Ok(())) => {
                let line = "the node is shutting down; waiting for its entry to read off";
                self.enter(&mut stored, &mut drill, DrillStage::ShuttingDown, line).await?;
                return soon("a drill");
            }
            Some(Err(why)) => format!("the agent will not shut the node down: {why}"),
            None => "the agent did not answer; see `unmoor status`".to_owned(),
        };
        self.fail(stored, drill, format!("{why}; nothing was powered off")).await
    }

    async fn await_shutdown(&self, mut stored: Stored, drill: Drill) -> Step {
        const WRONG: &str = "so it probably names another machine; correct it";
        let node = self.world.node().await?;
        let refusal = node.answer.as_ref().and_then(|it| drill.request.reply(it)?.err());
        let why = if let Some(why) = refusal {
            let why = format!("the agent could not shut the node down: {why}");
            return self.fail(stored, drill, why).await;
        } else if node.boot_id.as_ref() != Some(&drill.request.boot_id) {
            format!(
                "the node has shut down and is back, and its entry under machines never read off, {WRONG}"
            )
        } else if self.target.read_power().await?.power == Power::Off {
            return self.watch_while_off(stored, drill).await;
        } else if !self.has_lasted(&drill, SHUTDOWN_LIMIT) {
            return soon("a drill");
        } else if self.target.is_renewing() {
            return self
                .fail(stored, drill, "the node has not shut down in 8 minutes".into())
                .await;
        } else {
            let alarm = match node.wake_alarm {
                Some(true) => ", or its wake alarm does 30 minutes after the shutdown",
                _ => "",
            };
            format!(
                "the node has shut down, and its entry under machines still reads on, {WRONG}. Power the \
                 node on yourself{alarm}"
            )
        };
        stored.state.refute(drill.mapping.clone());
        self.fail(stored, drill, why).await
    }

    /// Checks that only this node's Lease stops while the machine reads off, then sends `off`. This
    /// proves nothing unless one replica has seen the whole drill.
    async fn watch_while_off(&self, mut stored: Stored, mut drill: Drill) -> Step {
        const BACK_ON: &str = "the machine read on again, although nothing had powered it on";
        let Some(began) = self.drill_began else {
            return self.abandon(stored, drill, INTERRUPTED).await;
        };
        sleep(IN_FLIGHT).await;
        drill.lease = self.world.lease().await?;
        let line = "the node's entry reads off; watching that the Lease stops";
        self.enter(&mut stored, &mut drill, DrillStage::Off, line).await?;
        let off = Instant::now();
        while off.elapsed() < MUST_STAY_SILENT || self.target.silence().is_none() {
            if self.world.lease().await? != drill.lease {
                let why = "the kubelet went on renewing its Lease, so the node's entry under machines \
                    names another machine; correct it";
                stored.state.refute(drill.mapping.clone());
                return self.abandon(stored, drill, why).await;
            } else if off.elapsed() > BOOT_LIMIT || !self.target.heartbeats.borrow().is_watching() {
                return self.abandon(stored, drill, "the controller cannot watch the Leases").await;
            } else if self.target.read_power().await?.power == Power::On {
                return self.abandon(stored, drill, BACK_ON).await;
            }
            sleep(MIN_REST).await;
        }
        let other = self
            .target
            .heartbeats
            .borrow()
            .other_silenced(self.target.name, began, Instant::now())
            .map(String::from);
        if let Some(other) = other {
            let why = format!("{other} fell silent too, so the drill shows nothing; run it again");
            return self.abandon(stored, drill, &why).await;
        }
        let line = "the node's Lease has stopped; sending off, and then on";
        self.enter(&mut stored, &mut drill, DrillStage::PoweringOff, line).await?;
        if self.target.read_power().await?.power == Power::On {
            return self.abandon(stored, drill, BACK_ON).await;
        }
        match self.world.switch(Power::Off).await {
            Ok(false) => {}
            Ok(true) => return self.abandon(stored, drill, BACK_ON).await,
            // The failed `off` may still take effect, so the next step waits for it to settle.
            Err(Failure(why)) => {
                stored.state.drill = Some(Drill { failure: Some(why), ..drill });
                return self.target.save(&mut stored).await.map(|()| Next::Now);
            }
        }
        let line = "powering the machine on";
        self.enter(&mut stored, &mut drill, DrillStage::PoweringOn, line).await.map(|()| Next::Now)
    }

    /// Powers the machine on if its Node, and with it the drill's state, was deleted in mid-drill.
    pub(super) async fn end_lost_drill(&mut self) {
        if !std::mem::take(&mut self.may_be_off_for_drill) {
            return;
        }
        let end = Instant::now() + SHUTDOWN_LIMIT;
        while Instant::now() < end {
            // Repeat: the machine may still be shutting down, and then `on` does nothing.
            if self.world.switch(Power::On).await == Ok(true) {
                let why = "the Node was deleted in the middle of a drill";
                return self.world.report(Event::MachinePoweredOn, why.into());
            }
            sleep(HEARING).await;
        }
    }

    async fn fail(&self, stored: Stored, drill: Drill, why: String) -> Step {
        self.conclude(stored, Drill { failure: Some(why), ..drill }).await
    }

    async fn abandon(&self, mut stored: Stored, mut drill: Drill, why: &str) -> Step {
        drill.failure = Some(why.to_owned());
        let line = "the drill fails; powering the machine on";
        self.enter(&mut stored, &mut drill, DrillStage::PoweringOn, line).await.map(|()| Next::Now)
    }

    async fn conclude(&self, mut stored: Stored, mut drill: Drill) -> Step {
        let (stage, event, line) = match drill.failure.clone() {
            Some(why) => (DrillStage::Failed, Event::DrillFailed, why),
            None => {
                (stored.state.drilled, stored.state.refuted) = (Some(drill.mapping.clone()), None);
                let line = "the node is back under a new boot id, so its entry is its own machine";
                (DrillStage::Passed, Event::DrillPassed, line.to_owned())
            }
        };
        self.enter(&mut stored, &mut drill, stage, &line).await?;
        self.world.report(event, line);
        Ok(Next::Now)
    }

    async fn enter(
        &self,
        stored: &mut Stored,
        drill: &mut Drill,
        stage: DrillStage,
        line: &str,
    ) -> Result<(), Failure> {
        (drill.stage, drill.since) = (stage, self.world.wall_clock());
        drill.log.push(line.to_owned());
        stored.state.drill = Some(drill.clone());
        self.world.show(&format!("a drill: {line}"), false);
        self.target.save(stored).await
    }
}

//! Shows that a mapping is the node's own machine: off stops that Lease, and on brings a new boot.
//!
//! Whatever goes wrong after the order to power off, the machine is powered on again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::ports::PowerEvent;
use super::{Care, HEARING, IN_FLIGHT, MIN_REST, Next, Step, World, millis};
use crate::model::power::{Drill, DrillRequest, DrillStage, Power, Stored};
use crate::release::Failure;
use crate::safety::power::READING_IS_FRESH;

/// Time for two renewals of any other node that the same switch has stopped to be overdue.
const MUST_STAY_SILENT: Duration = Duration::from_secs(30);
const BOOT_LIMIT: Duration = Duration::from_secs(1200);

impl<W: World> Care<'_, W> {
    pub(super) async fn begin_drill(&self, mut stored: Stored, request: DrillRequest) -> Step {
        let mapping = self.mapping.map(|it| it.hash()).unwrap_or_default();
        let (stage, since) = (DrillStage::PoweringOff, self.world.wall_clock());
        let mut drill =
            Drill { request, mapping, stage, since, lease: None, failure: None, log: vec![] };
        let checked = match self.check_before_drill(&drill.request).await {
            Ok(checked) => checked,
            Err(Failure(why)) => {
                // The checks may have stored a refutation.
                stored = self.world.load().await?;
                if stored.state.is_drilling() || stored.open_request() != Some(&drill.request) {
                    return Ok(Next::Now);
                }
                drill.failure = Some(format!("{why}; nothing was powered off"));
                return self.conclude(stored, drill).await;
            }
        };
        self.enter(&mut stored, &mut drill, stage, "its machine reads on; powering it off").await?;
        let switched = match checked.elapsed() <= READING_IS_FRESH {
            true => self.world.switch(Power::Off).await,
            false => Err(Failure("the API server was too slow".into())),
        };
        match switched {
            Ok(true) => {}
            Ok(false) => return self.abandon(stored, drill, "something else powered it off").await,
            // The order may yet take effect, which the next step waits out.
            Err(Failure(why)) => {
                stored.state.drill = Some(Drill { failure: Some(why), ..drill });
                return self.save(&mut stored).await.map(|()| Next::Now);
            }
        }
        sleep(IN_FLIGHT).await;
        drill.lease = self.world.lease().await?;
        let line = "the machine is off; watching that the Lease stops";
        self.enter(&mut stored, &mut drill, DrillStage::Off, line).await?;
        self.watch_while_off(stored, drill, checked).await
    }

    /// Gives the time at which the node was last seen empty.
    async fn check_before_drill(&self, request: &DrillRequest) -> Result<Instant, Failure> {
        let refuse = |why: &str| Err(Failure(why.to_owned()));
        self.usable_mapping(&self.world.node().await?)?;
        if self.rules.dry_run {
            return refuse("the controller is in dry run");
        } else if self.is_own_node {
            return refuse(
                "the controller's leader runs on it; delete that pod, so that another leads",
            );
        } else if !self.until(HEARING, || self.is_renewing()).await {
            return refuse("its kubelet is not renewing its Lease");
        } else if self.read_power().await?.power == Power::Off {
            self.check().await?;
            return refuse("its entry under machines names a machine that is off; correct it");
        }
        self.world.reserve_for_drill()?;
        let (checked, node) = (Instant::now(), self.world.node().await?);
        if node.boot_id.as_ref() != Some(&request.boot_id) {
            refuse("it has booted since the drill was asked for")
        } else if !node.is_requested || !node.names_in_use.is_empty() {
            refuse("it is not released, or still has a volume in use")
        } else {
            Ok(checked)
        }
    }

    /// One replica sees all of this, or it proves nothing.
    async fn watch_while_off(&self, mut stored: Stored, mut drill: Drill, began: Instant) -> Step {
        let off = Instant::now();
        while off.elapsed() < MUST_STAY_SILENT || self.silence().is_none() {
            if self.world.lease().await? != drill.lease {
                let why = "its kubelet went on renewing its Lease, so its entry under machines \
                    names another machine; correct it";
                stored.state.refute(drill.mapping.clone());
                return self.abandon(stored, drill, why).await;
            } else if off.elapsed() > BOOT_LIMIT || !self.heartbeats.borrow().is_watching() {
                return self.abandon(stored, drill, "the controller cannot watch the Leases").await;
            }
            sleep(MIN_REST).await;
        }
        let other = self
            .heartbeats
            .borrow()
            .other_silenced(self.name, began, Instant::now())
            .map(String::from);
        if let Some(other) = other {
            let why = format!("{other} fell silent too, so the drill shows nothing; run it again");
            return self.abandon(stored, drill, &why).await;
        } else if self.read_power().await?.power == Power::On {
            return self.abandon(stored, drill, "something else powered it on").await;
        }
        let line = "its Lease has stopped; powering it on";
        self.enter(&mut stored, &mut drill, DrillStage::PoweringOn, line).await.map(|()| Next::Now)
    }

    /// Takes up a drill at its stored stage.
    pub(super) async fn drill(&self, mut stored: Stored) -> Step {
        let Some(mut drill) = stored.state.drill.clone() else { return Ok(Next::Now) };
        let (now, wait) = (self.world.wall_clock(), Ok(Next::After(MIN_REST, "a drill".into())));
        if !self.mapping.is_ok_and(|it| it.hash() == drill.mapping) {
            let why = "its entry under machines changed in the drill; check that the machine is on";
            return self.conclude(stored, Drill { failure: Some(why.into()), ..drill }).await;
        }
        match drill.stage {
            DrillStage::PoweringOff if now < self.settles_at(drill.since) => wait,
            DrillStage::PoweringOff | DrillStage::Off => {
                let why = drill.failure.take().unwrap_or("it was interrupted; run it again".into());
                self.abandon(stored, drill, &why).await
            }
            DrillStage::PoweringOn => {
                if let Err(Failure(why)) = self.world.switch(Power::On).await {
                    let why = format!("cannot power it on again: {why}");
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
                wait
            }
            DrillStage::Booting => {
                let boot = self.world.node().await?.boot_id;
                if boot.is_some_and(|it| it != drill.request.boot_id) && self.is_renewing() {
                    return self.conclude(stored, drill).await;
                } else if now < drill.since.saturating_add(millis(BOOT_LIMIT)) {
                    return wait;
                }
                drill.failure = Some("it reported no new boot id in 20 minutes".into());
                self.conclude(stored, drill).await
            }
            DrillStage::Passed | DrillStage::Failed => Ok(Next::Now),
        }
    }

    async fn abandon(&self, mut stored: Stored, mut drill: Drill, why: &str) -> Step {
        drill.failure = Some(why.to_owned());
        let line = "the drill fails; powering the machine on";
        self.enter(&mut stored, &mut drill, DrillStage::PoweringOn, line).await.map(|()| Next::Now)
    }

    async fn conclude(&self, mut stored: Stored, mut drill: Drill) -> Step {
        let (stage, event, line) = match drill.failure.clone() {
            Some(why) => (DrillStage::Failed, PowerEvent::DrillFailed, why),
            None => {
                (stored.state.drilled, stored.state.refuted) = (Some(drill.mapping.clone()), None);
                let line = "it is back under a new boot id, so its entry is its own machine";
                (DrillStage::Passed, PowerEvent::DrillPassed, line.to_owned())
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
        self.save(stored).await
    }
}

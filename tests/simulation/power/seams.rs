//! The controller's ports on the model, and replicas that run the real care of each node.

use std::cell::{Cell, RefCell};
use std::mem::replace;
use std::rc::Rc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::task::spawn_local;
use tokio::time::{Instant, interval, sleep};
use unmoor_core::engine::Failure;
use unmoor_core::fencing::FenceTarget;
use unmoor_core::fencing::heartbeats::{Heartbeats, SeenLease};
use unmoor_core::fencing::ports::{Cluster, FenceAgent, Reporter};
use unmoor_core::model::power::{DrillRequest, NodeView, Power, Stored};
use unmoor_core::model::record::VolumeState;
use unmoor_core::model::{Attachment, Event, Pod, Record, Snapshot, VolumeId};
use unmoor_core::safety::power::PoweredOff;
use unmoor_core::safety::{PodReleased, Released};
use unmoor_core::trigger::brakes::Answer;
use unmoor_core::trigger::brakes::slots::{LeaseState, LeaseTable, Slot};

use super::world::{NODES, Run, TICK, World, name};

pub type Shared = Rc<RefCell<World>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// Once the pods are gone, it goes by the reading that let it delete them.
    SkipsSecondReading,
    /// It takes every question for unanswered.
    IgnoresAnswers,
    /// It takes every mapping for drilled.
    TrustsAnyMapping,
    /// It forgets that a fence agent has contradicted itself.
    ForgetsRetraction,
}

struct Site {
    world: Shared,
    node: usize,
    replica: usize,
    flaw: Option<Flaw>,
    has_read_off: Cell<bool>,
    has_hourly_slot: Cell<bool>,
    activity: RefCell<String>,
}

/// Runs until it is dropped, which is how it is killed.
pub async fn replica(world: Shared, replica: usize, leads: Rc<Cell<bool>>, flaw: Option<Flaw>) {
    let heartbeats = &RefCell::new(Heartbeats::default());
    let (rules, mappings) = (&world.borrow().rules.clone(), &world.borrow().mappings.clone());
    let names = &Vec::from_iter((0..NODES).map(name));
    let attend = async |node: usize| {
        let world = &Site {
            world: world.clone(),
            node,
            replica,
            flaw,
            has_read_off: Cell::new(false),
            has_hourly_slot: Cell::new(false),
            activity: RefCell::default(),
        };
        let (name, mapping) = (&names[node], Ok(&mappings[node]));
        FenceTarget { world, name, mapping, rules, is_own_node: false, heartbeats }.attend().await;
        node
    };
    let (mut tasks, mut attended, mut ticks) =
        (FuturesUnordered::new(), [false; NODES], interval(TICK));
    loop {
        tokio::select! {
            biased;
            Some(node) = tasks.next() => attended[node] = false,
            _ = ticks.tick() => {}
        }
        let (world, mut heartbeats, now) =
            (world.borrow(), heartbeats.borrow_mut(), Instant::now());
        if world.now() < world.outages.api.max(world.outages.broken_watch[replica]) {
            heartbeats.watch_broke();
        } else if world.now() >= world.outages.watch[replica] {
            for (name, api) in names.iter().zip(&world.api) {
                heartbeats.see(
                    name,
                    SeenLease { version: api.lease.to_string(), ..SeenLease::default() },
                    now,
                );
            }
            if !heartbeats.is_watching() {
                heartbeats.listed(now);
            }
        }
        let _ = heartbeats.tick(rules.storm_limit, now);
        for node in (0..NODES).filter(|node| leads.get() && !world.api[*node].is_deleted) {
            let stored = &world.api[node].stored;
            let is_silent =
                heartbeats.is_anyone_heard(now) && heartbeats.silence(&names[node], now).is_some();
            if !attended[node]
                && (is_silent || stored.state.is_busy() || stored.open_request().is_some())
            {
                attended[node] = true;
                tasks.push(attend(node));
            }
        }
    }
}

fn failure<T>(why: &str) -> Result<T, Failure> {
    Err(Failure(why.into()))
}

impl Site {
    fn chance(&self) -> bool {
        let world = &mut *self.world.borrow_mut();
        world.random.f64() < world.flakiness
    }

    fn delay(&self, longest: f64) -> Duration {
        let longest = if self.chance() { longest } else { 0.05 };
        Duration::from_secs_f64(self.world.borrow_mut().random.f64().powi(3) * longest)
    }

    /// A request takes effect whether or not its sender still waits.
    async fn request<T: 'static>(
        &self,
        effect: impl FnOnce(&mut World, usize) -> Result<T, Failure> + 'static,
    ) -> Result<T, Failure> {
        let (world, node, there, back) =
            (self.world.clone(), self.node, self.delay(25.0), self.delay(8.0));
        let (is_lost, reply_is_lost) = (self.chance(), self.chance());
        let sent = spawn_local(async move {
            let stall = (world.borrow().outages.slow_api - world.borrow().now()).max(0.0);
            sleep(there + Duration::from_secs_f64(stall)).await;
            let world = &mut *world.borrow_mut();
            if is_lost || world.now() < world.outages.api {
                failure("no API server")
            } else {
                effect(world, node)
            }
        });
        let answer = sent.await.unwrap();
        sleep(back).await;
        if reply_is_lost { failure("the reply was lost") } else { answer }
    }

    /// As the API server holds a write to the boot id that it names.
    async fn write_node(
        &self,
        proof: &PoweredOff<'_>,
        write: impl FnOnce(&mut World, usize) -> Result<(), Failure> + 'static,
    ) -> Result<(), Failure> {
        let boot = proof.node().boot_id.clone();
        self.request(move |world, node| {
            if world.api[node].node.boot_id == boot {
                write(world, node)
            } else {
                failure("it has booted")
            }
        })
        .await
    }

    /// Two writes, as on the real API server.
    async fn put_order(&self, order: Option<DrillRequest>) -> Result<(), Failure> {
        let question = order.as_ref().map(DrillRequest::question);
        self.request(|world, node| Ok(replace(&mut world.api[node].shutdown_order, order))).await?;
        self.request(|world, node| Ok(replace(&mut world.api[node].node.question, question)))
            .await
            .map(drop)
    }

    fn end_slot_in(&self, time: Duration) {
        let world = &mut *self.world.borrow_mut();
        let now = world.now();
        for (lease, (holder, end)) in &mut world.slots {
            if lease.starts_with(Slot::Concurrent.prefix()) && *holder == name(self.node) {
                *end = now + time.as_secs_f64();
            }
        }
    }

    fn bmc_answers(&self) -> bool {
        let is_up = self.world.borrow().now() >= self.world.borrow().outages.bmc;
        is_up && !self.chance()
    }

    fn say(&self, line: impl std::fmt::Display) {
        self.world.borrow_mut().say(format!(
            "replica {} on {}: {line}",
            self.replica,
            name(self.node)
        ));
    }

    fn flaps(&self) -> bool {
        let world = &mut *self.world.borrow_mut();
        let state = &world.api[self.node].stored.state;
        let is_distrusted = state.retraction.is_some() || state.refuted.is_some();
        let Some(left) = &mut world.machines[self.node].false_offs else { return false };
        replace(left, left.saturating_sub(1)) > 0 || is_distrusted
    }

    fn reading(&self) -> Power {
        let world = self.world.borrow();
        let machine = world.wiring[self.node];
        match world.machines[machine].run {
            Run::Off | Run::Suspended => Power::Off,
            _ => Power::On,
        }
    }
}

impl FenceAgent for Site {
    async fn status(&self) -> Result<Power, Failure> {
        let has_pods =
            self.world.borrow().api[self.node].pods.iter().any(|it| it.controller.is_some());
        if self.flaw == Some(Flaw::SkipsSecondReading) && self.has_read_off.get() && !has_pods {
            return Ok(Power::Off);
        }
        sleep(self.delay(20.0)).await;
        let lies = {
            let world = self.world.borrow();
            world.now() < world.outages.bmc_lies && world.is_renewing(self.node)
        };
        let lies = lies || self.flaps();
        let power = if lies { Power::Off } else { self.reading() };
        // By the time that it arrives, it may be long out of date.
        sleep(Duration::from_millis(300) + self.delay(30.0)).await;
        self.has_read_off.set(power == Power::Off);
        if self.bmc_answers() { Ok(power) } else { failure("the BMC does not answer") }
    }

    async fn switch(&self, to: Power) -> Result<bool, Failure> {
        self.say(format!("orders {to}"));
        let (node, is_drill) =
            (self.node, self.world.borrow().api[self.node].stored.state.is_drilling());
        if to == Power::Off && !is_drill {
            let world = &mut *self.world.borrow_mut();
            let (machine, now) = (&world.machines[world.wiring[node]], world.now());
            let is_healthy = machine.audible_since.is_some_and(|since| since < now - 20.0);
            let is_again = machine.cycled.contains(&world.api[node].node.boot_id);
            world.require(!is_healthy, || {
                format!("a healthy machine was powered off for {}", name(node))
            });
            world
                .require(!is_again, || format!("{} was powered off twice in one boot", name(node)));
            world.require(world.rules.power_off && !world.rules.dry_run, || {
                "powerOff is not set".into()
            });
        }
        if let (Power::Off, true) = (to, is_drill) {
            let world = &mut *self.world.borrow_mut();
            let machine = &world.machines[world.wiring[node]];
            // One that someone has started since its last reading runs nothing yet.
            let runs = machine.run == Run::Up && machine.on_since < world.now() - 35.0;
            let runs = runs && world.mappings[node].is_exact();
            world.require(!runs, || format!("the drill of {} cut a running machine", name(node)));
        }
        sleep(self.delay(25.0)).await;
        if !self.bmc_answers() {
            return failure("the BMC does not answer");
        }
        let changes = self.reading() != to;
        if changes {
            let world = &mut *self.world.borrow_mut();
            let (machine, boot) = (world.wiring[node], world.api[node].node.boot_id.clone());
            world.switches.push((machine, to == Power::On));
            if to == Power::Off {
                world.cut_power(machine);
                world.machines[machine].is_off_by_controller = true;
            } else {
                world.machines[machine].cycled.extend((!is_drill).then_some(boot));
                world.power_on(machine);
            }
        }
        sleep(Duration::from_secs(2) + self.delay(25.0)).await;
        if self.chance() { failure("the reply was lost") } else { Ok(changes) }
    }
}

impl Cluster for Site {
    async fn node(&self) -> Result<NodeView, Failure> {
        let view = self.request(|world, node| Ok(world.api[node].node.clone())).await?;
        Ok(NodeView {
            answer: view.answer.filter(|_| self.flaw != Some(Flaw::IgnoresAnswers)),
            ..view
        })
    }

    async fn node_and_pods(&self) -> Result<(NodeView, Snapshot), Failure> {
        let view = self.node().await?;
        let pods = self.request(|world, node| Ok(world.api[node].pods.clone())).await?;
        let in_use =
            view.names_in_use.iter().filter_map(|it| VolumeId::from_unique_name(it)).collect();
        Ok((view, Snapshot { node: name(self.node), pods, in_use, ..Snapshot::default() }))
    }

    async fn lease(&self) -> Result<Option<String>, Failure> {
        self.request(|world, node| Ok(Some(world.api[node].lease.to_string()))).await
    }

    async fn attachment(&self, volume: &VolumeId) -> Result<Attachment, Failure> {
        let volume = volume.clone();
        let is_attached =
            self.request(move |world, node| Ok(world.api[node].attached.contains(&volume)));
        Ok(if is_attached.await? { Attachment::Attached } else { Attachment::Gone })
    }

    async fn needed_storage(&self, _: &[Pod]) -> Result<Option<String>, Failure> {
        self.request(|_, _| Ok(None)).await
    }

    async fn is_being_deleted(&self) -> Result<bool, Failure> {
        self.request(|_, _| Ok(false)).await
    }

    fn shares_machine(&self) -> Result<bool, Failure> {
        let world = self.world.borrow();
        if world.now() < world.outages.broken_watch[self.replica] {
            return failure("the Nodes cannot be watched");
        }
        Ok(world.now() < world.outages.own_machine)
    }

    fn is_deleted(&self) -> bool {
        self.world.borrow().api[self.node].is_deleted
    }

    /// Two leaders can each begin one, so the drill itself has to notice.
    fn reserve_for_drill(&self) -> Result<(), Failure> {
        Ok(())
    }

    async fn load(&self) -> Result<Stored, Failure> {
        let mut stored = self.request(|world, node| Ok(world.api[node].stored.clone())).await?;
        if self.flaw == Some(Flaw::TrustsAnyMapping) {
            stored.state.drilled = Some(self.world.borrow().mappings[self.node].hash());
        }
        stored.state.retraction.take_if(|_| self.flaw == Some(Flaw::ForgetsRetraction));
        Ok(stored)
    }

    async fn store(&self, stored: &Stored) -> Result<String, Failure> {
        let (version, json) =
            (stored.version.clone(), serde_json::to_string(&stored.state).unwrap());
        self.request(move |world, node| {
            let (now, next) = (&mut world.api[node].stored, world.random.u64(..).to_string());
            if now.version != version {
                return failure("someone else wrote first");
            }
            (now.state, now.version) = (serde_json::from_str(&json).unwrap(), Some(next.clone()));
            Ok(next)
        })
        .await
    }

    async fn ask(&self) -> Result<String, Failure> {
        self.request(|world, node| {
            let question = world.random.u64(..).to_string();
            Ok(world.api[node].node.question.insert(question).clone())
        })
        .await
    }

    async fn order_shutdown(&self, request: &DrillRequest) -> Result<(), Failure> {
        self.put_order(Some(request.clone())).await
    }

    async fn withdraw_shutdown(&self) -> Result<(), Failure> {
        self.put_order(None).await
    }

    async fn close(&self, proof: &PoweredOff<'_>) -> Result<(), Failure> {
        self.write_node(proof, |world, node| {
            world.api[node].node.is_closed = true;
            Ok(())
        })
        .await
    }

    async fn finish_pod(&self, proof: &PodReleased) -> Result<(), Failure> {
        let pod = proof.pod().clone();
        {
            let world = &mut *self.world.borrow_mut();
            world.require(pod.controller.is_some(), || format!("{} was to be kept", pod.name));
            world.require(!world.rules.dry_run, || "a dry run deleted a pod".into());
            if std::mem::take(&mut world.comes_back) {
                world.say("the machine comes back, and the API server is slow");
                world.power_on(self.node);
                world.outages.slow_api = world.now() + world.random.f64() * 29.0;
            }
        }
        self.request(move |world, node| {
            world.say(format!("{} is deleted", pod.name));
            world.api[node].pods.retain(|it| it.uid != pod.uid);
            Ok(())
        })
        .await
    }

    async fn remove_from_volumes_in_use(
        &self,
        off: &PoweredOff<'_>,
        proofs: &[Released],
    ) -> Result<(), Failure> {
        let volumes: Vec<_> = proofs.iter().map(|it| it.volume().clone()).collect();
        let listed = off.node().names_in_use.clone();
        self.write_node(off, move |world, node| {
            if world.api[node].node.names_in_use != listed {
                return failure("the list has changed");
            }
            for volume in volumes {
                let (handle, is_safe) = (&volume.handle, !world.can_write(node, &volume));
                world.require(is_safe, || {
                    format!("{handle} was offered while its machine could write")
                });
                let is_used = world.api[node].pods.iter().any(|pod| pod.volumes.contains(&volume));
                world.require(!is_used, || format!("{handle} was offered under its pod"));
                world.api[node].node.names_in_use.retain(|it| *it != volume.unique_name());
            }
            Ok(())
        })
        .await
    }

    async fn put_out_of_service(&self, proof: &PoweredOff<'_>) -> Result<(), Failure> {
        self.write_node(proof, |world, node| {
            let is_empty = world.api[node].pods.is_empty();
            world.require(is_empty, || "the out-of-service taint took a pod".into());
            world.api[node].is_out_of_service = true;
            Ok(())
        })
        .await
    }

    async fn record(&self, record: &Record) -> Result<(), Failure> {
        let record = record.clone();
        self.request(move |world, node| {
            if world.now() < world.outages.records {
                return Err(Failure("the record is refused".into()));
            }
            for volume in record.volumes.iter().filter(|it| it.state == VolumeState::Detached) {
                let is_true = world.api[node].attached.iter().all(|it| it.handle != volume.name);
                world.require(is_true, || format!("the record misleads: {volume:?}"));
            }
            world.api[node].records.push(record);
            Ok(())
        })
        .await
    }

    async fn reopen(&self) -> Result<(), Failure> {
        self.request(|world, node| {
            (world.api[node].node.is_closed, world.api[node].is_out_of_service) = (false, false);
            Ok(())
        })
        .await
    }

    /// The real limits, at their defaults.
    async fn permit(&self, snapshot: &Snapshot) -> Answer {
        let mut wanted = vec![(Slot::Concurrent, 1)];
        wanted.extend((!self.has_hourly_slot.get()).then_some((Slot::Hourly, 3)));
        let taken = self.request(move |world, node| {
            let now = world.now();
            let entries = world.slots.iter().map(|(name, (holder, end))| {
                let state = LeaseState {
                    holder: holder.clone(),
                    since: None,
                    expired: *end <= now,
                    version: None,
                };
                (name.clone(), state)
            });
            let table = LeaseTable { node: name(node), entries: entries.collect() };
            let free = wanted.iter().map(|(slot, limit)| Ok((*slot, table.free(*slot, *limit)?)));
            for (slot, lease) in free.collect::<Result<Vec<_>, _>>().map_err(Failure)? {
                world.slots.insert(lease, (name(node), now + slot.life().as_secs_f64()));
            }
            Ok(now < world.outages.room_elsewhere)
        });
        match taken.await {
            Ok(is_full) => {
                self.has_hourly_slot.set(true);
                let held =
                    snapshot.pods.iter().map(|pod| (pod.uid.clone(), "nowhere to go".to_owned()));
                Answer::Permit { holds: held.filter(|_| is_full).collect() }
            }
            Err(Failure(why)) => Answer::Wait(why),
        }
    }

    async fn keep_slot(&self) {
        self.end_slot_in(Slot::Concurrent.life());
    }

    async fn give_back_slot(&self) {
        self.end_slot_in(Duration::ZERO);
    }
}

impl Reporter for Site {
    fn report(&self, event: Event, message: String) {
        self.say(format!("{event}: {message}"));
    }

    fn show(&self, activity: &str, _: bool) {
        if self.activity.replace(activity.into()) != activity {
            self.say(activity);
        }
    }

    /// The two replicas' clocks differ.
    fn wall_clock(&self) -> u64 {
        (self.world.borrow().now() * 1000.0) as u64 + 1_800_000_000_000 + 2000 * self.replica as u64
    }
}

//! Cluster API's pre-drain and pre-terminate hooks: added in advance, served, and always removed.
//!
//! Each Machine has its own task, so an unreachable workload cluster holds up no other.

mod access;
mod afterwards;
mod release;
mod workload;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::time::Duration;

use kube::core::DynamicObject;
use serde_json::json;
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;
use tracing::{info, warn};
use unmoor_core::hook::{Duty, duty};
use unmoor_core::model::backoff::Backoff;
use unmoor_core::objects::capi::{Cluster, DRAIN_HOOK, HOOK, Key, Leftover, Machine};

use self::workload::Workload;
use super::Replica;
use crate::cluster::ApiError;
use crate::cluster::capi::{self, Management, Referents};
use crate::cluster::config_map::leftovers::Leftovers;
use crate::cluster::watch::{Change, Mirror};
use crate::telemetry::{LogOnce, warn_of};
use crate::{OwnedTask, spawn_owned};

const TICK: Duration = Duration::from_millis(500);
const RETRY: Backoff = Backoff::millis(1000, 30_000);
const WRITES_AT_ONCE: usize = 8;
const CHECK: &str = "cluster-api";

struct Hooks {
    replica: Rc<Replica>,
    api: Management,
    machines: Mirror<Key, Machine>,
    clusters: Mirror<Key, Cluster>,
    referents: Referents,
    /// Whether the controller may read each Cluster's kubeconfig.
    access: RefCell<BTreeMap<Key, bool>>,
    /// The workload clusters. Each entry lives for as long as a Machine's task uses it.
    workloads: RefCell<BTreeMap<Key, Weak<Workload>>>,
    store: Leftovers,
    /// The released Machines whose attachments may need cleanup, by the Machine's UID.
    leftovers: RefCell<BTreeMap<String, Leftover>>,
    writes: Semaphore,
}

/// Serves the hooks, or removes them if `clusterApi` is off. Only the leader runs this.
pub(super) async fn lead(replica: &Rc<Replica>) -> ! {
    if !replica.config.hooks.enabled {
        // Remove leftover hooks. Forbidden is taken to mean that clusterApi was never enabled.
        match capi::remove_hooks(&replica.client).await {
            Ok(machines) => machines.iter().for_each(|it| {
                info!(machine = %it.key, held_data = it.holds_data(), "clusterApi is off; removed the hook");
            }),
            Err(error) if !error.is_forbidden() => warn!("{error}"),
            _ => {}
        }
        match std::future::pending::<std::convert::Infallible>().await {}
    }
    let (mut problem_log, mut retries) = (LogOnce::default(), RETRY.retries());
    loop {
        let problem = match serve(replica).await {
            Ok(()) => "Cluster API is not served in v1beta1 or v1beta2; install it, or turn clusterApi off".to_owned(),
            Err(error) => error.to_string(),
        };
        replica.health.set(CHECK, Err(problem.clone()));
        problem_log.note(Err(problem));
        sleep(retries.pause()).await;
    }
}

/// Serves the hooks. Returns if Cluster API's version is not served, as after an upgrade.
async fn serve(replica: &Rc<Replica>) -> Result<(), ApiError> {
    let Some(api) = Management::find(&replica.client).await? else { return Ok(()) };
    let store = Leftovers::new(replica.client.clone(), &replica.namespace);
    let leftovers = store.list().await?.into_iter().map(|it| (it.uid.clone(), it)).collect();
    let hooks = &Rc::new(Hooks {
        replica: replica.clone(),
        api,
        machines: Mirror::new(),
        clusters: Mirror::new(),
        referents: Referents::new(replica.client.clone()),
        access: RefCell::default(),
        workloads: RefCell::default(),
        store,
        leftovers: RefCell::new(leftovers),
        writes: Semaphore::new(WRITES_AT_ONCE),
    });
    let unserved = Notify::new();
    tokio::select! {
        never = hooks.follow("Machine", &hooks.machines, &unserved) => never,
        never = hooks.follow("Cluster", &hooks.clusters, &unserved) => never,
        never = hooks.attend() => never,
        never = hooks.check_access() => never,
        () = unserved.notified() => Ok(()),
    }
}

impl Hooks {
    async fn follow<T: for<'a> From<&'a DynamicObject>>(
        &self,
        kind: &str,
        into: &Mirror<Key, T>,
        unserved: &Notify,
    ) -> ! {
        let mut problem_log = LogOnce::default();
        let tell = |change| {
            into.apply(&change, Key::of, |object| T::from(object));
            if let Change::Restart(Some(error)) = change {
                self.replica.health.set(CHECK, Err(error.to_string()));
                problem_log.note(Err(&error));
                if error.is_not_found() {
                    unserved.notify_one();
                }
            }
        };
        self.api.watch(kind, tell).await
    }

    fn is_synced(&self) -> bool {
        self.machines.is_whole() && self.clusters.is_whole()
    }

    /// Runs a task per Machine. A new duty replaces the task, so a pause or accept acts at once.
    async fn attend(self: &Rc<Self>) -> ! {
        let mut tasks: BTreeMap<String, (Duty, OwnedTask)> = BTreeMap::new();
        let mut sweeps: BTreeMap<String, OwnedTask> = BTreeMap::new();
        loop {
            sleep(TICK).await;
            if !self.is_synced() {
                continue;
            }
            self.replica.health.set(CHECK, Ok(()));
            let (machines, mut before) =
                (self.machines.objects.borrow(), std::mem::take(&mut tasks));
            for (machine, duty) in machines.values().filter_map(|it| Some((it, self.duty(it)?))) {
                let same = before
                    .remove(&machine.uid)
                    .filter(|(old, task)| *old == duty && !task.is_finished());
                let start = || {
                    (duty.clone(), spawn_owned(self.clone().fulfil(machine.clone(), duty.clone())))
                };
                tasks.insert(machine.uid.clone(), same.unwrap_or_else(start));
            }
            // Do not abort a task that has just removed a hook: it still has to report that.
            let hooked = || machines.values().filter(|it| it.has_hook);
            let is_hooked = BTreeSet::from_iter(hooked().map(|it| &it.uid));
            for (uid, (_, task)) in before {
                if !is_hooked.contains(&uid) {
                    drop(task.detach());
                }
            }
            sweeps.retain(|_, task| !task.is_finished());
            for (uid, leftover) in self.leftovers.borrow().iter() {
                let sweep = || spawn_owned(self.clone().sweep_after(leftover.clone()));
                sweeps.entry(uid.clone()).or_insert_with(sweep);
            }
            let waits = |it: &&Machine| {
                it.has_reached_hooks() || (it.awaits_drain_hooks && it.has_drain_hook)
            };
            self.replica.metrics.set_machines("hooked", hooked().count());
            self.replica.metrics.set_machines("waiting", hooked().filter(waits).count());
        }
    }

    fn duty(&self, machine: &Machine) -> Option<Duty> {
        duty(
            machine,
            self.clusters.get(&machine.cluster).as_deref(),
            self.access.borrow().get(&machine.cluster).copied(),
            self.replica.config.rules.dry_run,
        )
    }

    fn workload(&self, cluster: &Key) -> Rc<Workload> {
        let mut all = self.workloads.borrow_mut();
        all.get(cluster).and_then(Weak::upgrade).unwrap_or_else(|| {
            let workload = Rc::new(Workload::new(cluster.clone()));
            all.retain(|_, it| it.strong_count() > 0);
            all.insert(cluster.clone(), Rc::downgrade(&workload));
            workload
        })
    }

    /// Carries out `duty`, with retries, until that succeeds or the Machine no longer needs it.
    async fn fulfil(self: Rc<Self>, machine: Machine, duty: Duty) {
        let (mut problem_log, mut retries) = (LogOnce::default(), RETRY.retries());
        loop {
            let done = match &duty {
                Duty::Hook => {
                    let hooks = json!({HOOK: "unmoor", DRAIN_HOOK: "unmoor"});
                    self.write(&machine, &duty, hooks).await.map(drop)
                }
                Duty::Unhook(why) => self.unhook(&machine, &duty, why).await,
                Duty::Look(accept) | Duty::Release(accept) => {
                    self.serve_hook(&machine, &duty, accept).await
                }
            };
            let has_failed = problem_log.note(done);
            // Sleep after a success too, so that the watch can catch up.
            sleep(retries.pause()).await;
            if !has_failed {
                return;
            }
        }
    }

    /// Annotates the Machine if `duty` still applies to it, and returns whether it did.
    async fn write(
        &self,
        machine: &Machine,
        duty: &Duty,
        annotations: serde_json::Value,
    ) -> Result<bool, ApiError> {
        let _turn = self.writes.acquire().await;
        let is_due = |now: &Machine| self.is_synced() && self.duty(now).as_ref() == Some(duty);
        self.api.annotate(machine, |now| is_due(now).then(|| annotations.clone())).await
    }

    async fn unhook(&self, machine: &Machine, duty: &Duty, why: &str) -> Result<(), ApiError> {
        if self.write(machine, duty, json!({HOOK: null, DRAIN_HOOK: null})).await? {
            let loss = if machine.holds_data() {
                "; data that lives only on the node goes with it"
            } else {
                ""
            };
            self.report(machine, "HookRemoved", machine.holds_data(), &format!("{why}{loss}"))
                .await;
        }
        Ok(())
    }

    async fn report(&self, machine: &Machine, reason: &str, is_warning: bool, message: &str) {
        if is_warning {
            warn!(machine = %machine.key, event = reason, "{message}");
            let node = machine.node.as_ref().unwrap_or(&machine.key.name);
            self.replica
                .webhook
                .for_node(node)
                .send_event(reason, &format!("Machine {}: {message}", machine.key));
        } else {
            info!(machine = %machine.key, event = reason, "{message}");
        }
        warn_of(
            self.api
                .record_event(("Machine", &machine.key, &machine.uid), reason, is_warning, message)
                .await,
        );
    }
}

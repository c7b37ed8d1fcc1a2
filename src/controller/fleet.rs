//! The watched state of every node.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::core::DynamicObject;
use tokio::time::{Instant, sleep};
use unmoor_core::fencing::SHARED_MACHINE;
use unmoor_core::fencing::heartbeats::{Heartbeats, SeenLease};
use unmoor_core::model::marks;
use unmoor_core::model::power::{Mapping, Stored};
use unmoor_core::objects::node;
use unmoor_core::trigger::brakes::storm::LATELY;

use super::Replica;
use super::readings::Readings;
use crate::cluster::config_map::state;
use crate::cluster::watch::{self, Change, Mirror};
use crate::config::machines;
use crate::telemetry::LogOnce;

pub const TICK: Duration = Duration::from_millis(500);

pub(super) struct Fleet {
    pub replica: Rc<Replica>,
    pub heartbeats: RefCell<Heartbeats>,
    /// Every Node, by name.
    pub members: RefCell<BTreeMap<String, Member>>,
    /// Each node's stored state, by the Node's UID.
    pub states: Mirror<String, Result<Stored, String>>,
    pub notes: RefCell<BTreeMap<String, Notes>>,
    /// How many nodes have each mapping, by its hash.
    sharers: RefCell<BTreeMap<String, usize>>,
    /// The node reserved for a drill. Kept here because the watch shows the drill only later.
    drilling: RefCell<Weak<String>>,
    pub storm: RefCell<Option<String>>,
    pub readings: Readings,
    has_members: Cell<bool>,
}

pub struct Member {
    pub uid: String,
    pub is_excluded: bool,
    pub is_control_plane: bool,
    /// Its fence agent and options, with their hash.
    mapping: Option<(Mapping, String)>,
}

impl Member {
    /// The node's mapping, without checking whether another node has the same one.
    pub fn entry(&self) -> Result<&Mapping, &'static str> {
        self.mapping.as_ref().map(|it| &it.0).ok_or("no entry under machines names it")
    }
}

/// What this leader has found out about one node.
#[derive(Default)]
pub struct Notes {
    /// The result of the last call to the node's fence agent.
    pub call: Option<Result<(), String>>,
    /// What the controller is doing for the node, and whether it is held up.
    pub activity: Option<(String, bool)>,
    pub next_check: Option<Instant>,
    pub failed_checks: u32,
}

impl Fleet {
    pub(super) fn new(replica: Rc<Replica>) -> Rc<Self> {
        Rc::new(Self {
            replica,
            heartbeats: RefCell::default(),
            members: RefCell::default(),
            states: Mirror::new(),
            notes: RefCell::default(),
            sharers: RefCell::default(),
            drilling: RefCell::default(),
            storm: RefCell::default(),
            readings: Readings::new(),
            has_members: Cell::new(false),
        })
    }

    pub fn is_synced(&self) -> bool {
        self.has_members.get() && self.states.is_whole() && self.heartbeats.borrow().is_watching()
    }

    pub fn mapping<'a>(&self, member: &'a Member) -> Result<&'a Mapping, &'static str> {
        let is_shared = member.mapping.as_ref().and_then(|(_, hash)| self.is_shared(hash));
        if is_shared == Some(true) { Err(SHARED_MACHINE) } else { member.entry() }
    }

    /// Whether several nodes have the mapping with this hash. None while the Nodes are not known.
    pub fn is_shared(&self, hash: &str) -> Option<bool> {
        self.has_members.get().then(|| self.sharers.borrow().get(hash).is_some_and(|it| *it > 1))
    }

    /// Whether a Node with this name and UID exists. None until the Nodes have been listed.
    pub fn has_node(&self, name: &str, uid: &str) -> Option<bool> {
        self.has_members
            .get()
            .then(|| self.members.borrow().get(name).is_some_and(|it| it.uid == uid))
    }

    /// See [`Heartbeats::count_unheard`].
    pub fn count_unheard(&self) -> usize {
        if self.is_synced() {
            self.heartbeats.borrow().count_unheard(Instant::now())
        } else {
            usize::MAX
        }
    }

    /// Runs the watches. A standby does too, so that it knows which nodes are alive when it leads.
    pub async fn watch(&self) -> ! {
        let (client, mut logs) = (&self.replica.client, <[LogOnce; 3]>::default());
        let [leases_log, nodes_log, states_log] = &mut logs;
        let leases = watch::kubelet_leases(client, |change| {
            self.note_health("leases", &change, leases_log);
            let (mut heartbeats, now) = (self.heartbeats.borrow_mut(), Instant::now());
            match change {
                Change::Restart(_) => heartbeats.watch_broke(),
                Change::Put(lease) => heartbeats.see(&lease.name_any(), seen(lease), now),
                Change::Gone(lease) => heartbeats.forget(&lease.name_any()),
                Change::Listed => heartbeats.listed(now),
            }
        });
        let nodes = watch::nodes(client, |change| {
            self.note_health("nodes", &change, nodes_log);
            match change {
                Change::Restart(_) => {
                    self.has_members.set(false);
                    (_, _) = (self.members.take(), self.sharers.take());
                }
                Change::Put(node) => self.put_member(node.name_any(), &node),
                Change::Gone(node) => self.remove_member(&node.name_any()),
                Change::Listed => self.has_members.set(true),
            }
        });
        let states = watch::states(client, &self.replica.namespace, |change| {
            self.note_health("state", &change, states_log);
            self.states.apply(
                &change,
                |map| map.labels().get(state::LABEL).cloned().unwrap_or_default(),
                |map| state::parse(map).map_err(|error| error.to_string()),
            );
        });
        let storms = async {
            let mut problem_log = LogOnce::default();
            loop {
                let limit = self.replica.config.rules.storm_limit;
                let calm = self.heartbeats.borrow_mut().tick(limit, Instant::now());
                problem_log.note(calm.as_ref().map(drop));
                self.storm.replace(calm.err());
                sleep(TICK).await;
            }
        };
        tokio::select! {
            never = leases => never,
            never = nodes => never,
            never = states => never,
            never = storms => never,
        }
    }

    fn note_health<K>(&self, check: &'static str, change: &Change<K>, log: &mut LogOnce) {
        match change {
            Change::Restart(None) => self.replica.health.set(check, Err("listing".into())),
            Change::Restart(Some(error)) => {
                self.replica.health.set(check, Err(error.to_string()));
                log.note(Err(error));
            }
            Change::Listed => {
                self.replica.health.set(check, Ok(()));
                log.note(Ok::<(), &str>(()));
            }
            Change::Put(_) | Change::Gone(_) => {}
        }
    }

    fn put_member(&self, name: String, node: &impl ResourceExt) {
        self.remove_member(&name);
        let mapping = machines::mapping(&self.replica.config.machines, &name).map(|it| {
            let hash = it.hash();
            *self.sharers.borrow_mut().entry(hash.clone()).or_default() += 1;
            (it, hash)
        });
        let member = Member {
            uid: node.uid().unwrap_or_default(),
            is_excluded: node.labels().get(marks::EXCLUDE).is_some_and(|it| it == "true"),
            is_control_plane: node::is_control_plane(node.labels()),
            mapping,
        };
        self.members.borrow_mut().insert(name, member);
    }

    fn remove_member(&self, name: &str) {
        let Some((_, hash)) = self.members.borrow_mut().remove(name).and_then(|it| it.mapping)
        else {
            return;
        };
        let mut sharers = self.sharers.borrow_mut();
        let others = sharers.remove(&hash).filter(|count| *count > 1);
        sharers.extend(others.map(|count| (hash, count - 1)));
    }

    /// Reserves the node for a drill, until the result is dropped. Fails if another node is in a
    /// drill, or if the control plane cannot spare this one.
    pub fn reserve_for_drill(&self, name: &str) -> Result<Rc<String>, String> {
        let (members, states, now) =
            (self.members.borrow(), self.states.objects.borrow(), Instant::now());
        let member = members.get(name).filter(|_| self.is_synced());
        let member = member.ok_or("the controller cannot watch the cluster")?;
        let mut others = members.iter().filter(|(other, _)| *other != name);
        let reserved = self.drilling.borrow().upgrade();
        let is_drilling = |(other, member): &(&String, &Member)| {
            let stored = states.get(&member.uid).and_then(|it| it.as_ref().ok());
            reserved.as_deref() == Some(other) || stored.is_some_and(|it| it.state.is_drilling())
        };
        if let Some((other, _)) = others.clone().find(is_drilling) {
            return Err(format!("{other} is in a drill; wait for its end"));
        }
        let heartbeats = self.heartbeats.borrow();
        let peers = others.clone().filter(|(_, member)| member.is_control_plane).count();
        let has_quorum = peers >= 2
            && others.all(|(name, it)| !it.is_control_plane || heartbeats.is_renewing(name, now));
        if member.is_control_plane && !has_quorum {
            return Err("a drill of a control-plane node needs two others, all of them up".into());
        }
        let reservation = Rc::new(name.to_owned());
        self.drilling.replace(Rc::downgrade(&reservation));
        Ok(reservation)
    }
}

fn seen(lease: DynamicObject) -> SeenLease {
    let spec = &lease.data["spec"];
    let renewed = spec["renewTime"].as_str().and_then(|it| it.parse().ok());
    let age = renewed.map(|at| Timestamp::now().duration_since(at).as_secs_f64());
    SeenLease {
        duration: Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or_default()),
        is_old: age.is_none_or(|age| age >= LATELY.as_secs_f64()),
        version: lease.metadata.resource_version.unwrap_or_default(),
    }
}

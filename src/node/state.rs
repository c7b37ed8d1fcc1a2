//! The state that the tasks of one agent or guard share. They all run on one thread.
//!
//! Each [`Watched`] value has one writer, which its comment names.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use tokio::task::{AbortHandle, spawn_local};
use tracing::{info, warn};
use unmoor_core::engine::Reporter;
use unmoor_core::model::marks::HoldingPod;
use unmoor_core::model::{Event, Role};
use unmoor_core::objects::node;
use unmoor_core::trigger::FaultStates;

use super::changes::{Changes, Watched};
use super::cleanup_wait::CleanupWait;
use super::handover::RELEASE_LOCK;
use super::readiness::{Cgroups, Check, GuardStatus};
use super::shutdown::watch::ShutdownWatch;
use crate::cluster::events::Events;
use crate::cluster::live::Live;
use crate::config::Settings;
use crate::host::Machine;
use crate::host::system::{self, RunDir, SIGHUP, Signals};
use crate::telemetry::{Metrics, Webhook};

/// What differs between the agent and the guard.
pub struct Parts {
    pub role: Role,
    pub node: String,
    /// unmoor's own namespace, where the brakes keep their Leases.
    pub namespace: String,
    pub settings: Settings,
    pub client: Client,
    pub metrics: Metrics,
    pub webhook: Webhook,
    /// Why the process cannot reach the host, if it cannot.
    pub host_access: Check,
    /// Until the agent has tried to install the guard.
    pub guard_status: GuardStatus,
}

pub struct Context {
    pub role: Role,
    pub node: String,
    pub namespace: String,
    pub settings: Settings,
    pub client: Client,
    pub metrics: Metrics,
    pub webhook: Webhook,
    pub host_access: Check,
    pub run: RunDir,
    pub boot_id: Option<String>,
    pub live: Live,
    pub events: Events,
    pub watch: Rc<ShutdownWatch>,
    /// From `monitors::kubelet`. `None` until the first attempt to find the kubelet has ended.
    pub machine: Watched<Option<Result<Rc<Machine>, String>>>,
    /// From `monitors::kubelet`.
    pub kubelet_status_seconds: Watched<Option<u64>>,
    /// From `monitors::cgroups`.
    pub cgroups: Watched<Cgroups>,
    /// From `monitors::faults`.
    pub faults: Watched<FaultStates>,
    /// From `monitors::holders`: the pods that hold another pod's volume, or why that is unknown.
    pub holders: Watched<Result<Vec<HoldingPod>, String>>,
    /// From `monitors::cleanup`: the node need not stay tainted for the kubelet's cleanup.
    pub is_cleaned_up: Watched<bool>,
    /// From `agent::install`.
    pub guard_status: Watched<GuardStatus>,
    /// Whether SIGTERM or SIGINT has come.
    pub terminating: Watched<bool>,
    /// How many times SIGHUP has come.
    pub hangups: Watched<u64>,
    /// Private to `monitors::cleanup`.
    pub cleanup_wait: RefCell<CleanupWait>,
    /// Private to `pass`: the task that is still trying to store the last record.
    pub recording: RefCell<Option<AbortHandle>>,
}

impl Context {
    pub fn start(parts: Parts, signals: Signals, inherited_lock: Option<OwnedFd>) -> Rc<Self> {
        let Parts { role, node, settings, client, .. } = parts;
        let run = RunDir::host();
        let context = Rc::new(Self {
            live: Live::start(client.clone(), &node),
            events: Events::start(client.clone(), &node, role),
            watch: ShutdownWatch::new(role, settings.shutdown.timeout, run.clone(), inherited_lock),
            boot_id: system::boot_id(),
            machine: Watched::default(),
            kubelet_status_seconds: Watched::default(),
            cgroups: Watched::default(),
            faults: Watched::default(),
            holders: Watched::new(Ok(Vec::new())),
            is_cleaned_up: Watched::default(),
            guard_status: Watched::new(parts.guard_status),
            terminating: Watched::default(),
            hangups: Watched::default(),
            cleanup_wait: RefCell::default(),
            recording: RefCell::default(),
            role,
            node,
            namespace: parts.namespace,
            settings,
            client,
            metrics: parts.metrics,
            webhook: parts.webhook,
            host_access: parts.host_access,
            run,
        });
        spawn_local(Rc::clone(&context).follow_signals(signals));
        context
    }

    async fn follow_signals(self: Rc<Self>, mut signals: Signals) {
        while let Some(signal) = signals.next().await {
            if signal == SIGHUP {
                self.hangups.set(self.hangups.get() + 1);
                continue;
            }
            info!("asked to end; a release that is under way finishes first");
            if !self.terminating.get() {
                spawn_local(system::extend_stop_timeout(self.role, self.settings.shutdown.timeout));
            }
            self.terminating.set(true);
        }
    }

    /// Resolves once the process has been asked to end.
    pub async fn terminated(&self) {
        Changes::of(&[&self.terminating]).until(Changes::NO_LIMIT, || self.terminating.get()).await;
    }

    /// The cached Node, unless it is another machine's.
    pub fn own_node(&self) -> Option<Rc<Node>> {
        self.live.node().filter(|_| self.wrong_node().is_none())
    }

    /// Whether the configured node name matches no Node, or another machine's.
    pub fn is_misnamed(&self) -> bool {
        self.wrong_node().is_some() || self.live.last_error().is_some_and(|it| it.is_not_found())
    }

    pub fn is_going_down(&self) -> bool {
        self.watch.phase().pending().is_some()
    }

    /// A release may be under way, in this process or in the other.
    pub fn is_busy(&self) -> bool {
        self.is_going_down() || self.run.is_locked(RELEASE_LOCK)
    }

    pub fn machine(&self) -> Option<Rc<Machine>> {
        self.machine.get()?.ok()
    }

    /// Why the Node is not this machine's. A release would then delete another machine's pods.
    pub fn wrong_node(&self) -> Option<String> {
        let (node, name) = (self.live.node()?, &self.node);
        let remedy = "wait for the kubelet to start, or correct NODE_NAME or --node-name";
        (node::boot_id(&node)? != self.boot_id.as_ref()?)
            .then(|| format!("Node {name} has not reported this machine's boot id: {remedy}"))
    }
}

impl Reporter for Context {
    fn report(&self, event: Event, message: String) {
        if event.is_warning() {
            warn!(%event, "{message}");
        } else {
            info!(%event, "{message}");
        }
        if matches!(event, Event::FaultDetected | Event::FaultCleared) {
            self.webhook.send_event(&event.to_string(), &message);
        }
        self.events.send(event, &message);
    }

    fn blocked(&self, volumes: usize) {
        self.metrics.set_blocked(volumes);
    }
}

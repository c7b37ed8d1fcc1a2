//! What the tasks of one agent or guard share. They run on one thread, and wake on any news.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::sync::watch;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout;
use tracing::{info, warn};

use super::cgroups::Cgroups;
use super::faults::Faults;
use super::holders::Holders;
use super::stop_timeout;
use crate::cluster::events::Events;
use crate::cluster::live::Live;
use crate::config::Settings;
use crate::host::Machine;
use crate::host::system::{self, RunDir};
use crate::model::Role;
use crate::release::{Event, Reporter};
use crate::telemetry::{Metrics, Webhook};
use crate::trigger::shutdown::Watch;

/// Held by the agent for as long as it lives.
pub const ALIVE_LOCK: &str = "agent.lock";
/// Held by whoever releases or restores.
pub const RELEASE_LOCK: &str = "release.lock";

/// What differs between the agent and the guard.
pub struct Parts {
    pub role: Role,
    pub node: String,
    /// unmoor's own, where the brakes keep their Leases.
    pub namespace: String,
    pub settings: Settings,
    pub client: Client,
    pub metrics: Metrics,
    pub webhook: Webhook,
    pub signals: Signals,
    pub inherited_lock: Option<OwnedFd>,
}

pub struct Context {
    pub role: Role,
    pub node: String,
    pub namespace: String,
    pub settings: Settings,
    pub client: Client,
    pub metrics: Metrics,
    pub webhook: Webhook,
    pub run: RunDir,
    pub boot_id: Option<String>,
    pub live: Live,
    pub events: Events,
    pub watch: Rc<Watch>,
    /// `None` until the first attempt to find the kubelet has ended.
    pub machine: RefCell<Option<Result<Rc<Machine>, String>>>,
    pub cgroups: RefCell<Cgroups>,
    pub faults: RefCell<Faults>,
    pub holders: RefCell<Holders>,
    pub terminating: Cell<bool>,
    pub hung_up: Cell<bool>,
    /// The task that is still trying to store the last record.
    pub recording: RefCell<Option<AbortHandle>>,
    news: watch::Sender<()>,
}

/// From this call on, none of these signals ends the process.
pub fn catch_signals() -> anyhow::Result<Signals> {
    Ok(Signals::new([SIGTERM, SIGINT, SIGHUP])?)
}

impl Context {
    pub fn start(parts: Parts) -> Rc<Self> {
        let Parts { role, node, namespace, settings, client, metrics, webhook, .. } = parts;
        let run = RunDir::host();
        let context = Rc::new(Self {
            live: Live::start(client.clone(), &node),
            events: Events::start(client.clone(), &node, role),
            watch: Watch::new(role, settings.shutdown.timeout, run.clone(), parts.inherited_lock),
            boot_id: system::boot_id(),
            machine: RefCell::default(),
            cgroups: RefCell::default(),
            faults: RefCell::default(),
            holders: RefCell::default(),
            terminating: Cell::default(),
            hung_up: Cell::default(),
            recording: RefCell::default(),
            news: watch::Sender::new(()),
            role,
            node,
            namespace,
            settings,
            client,
            metrics,
            webhook,
            run,
        });
        spawn_local(Rc::clone(&context).gather_news(parts.signals));
        context
    }

    async fn gather_news(self: Rc<Self>, mut signals: Signals) {
        let (mut cluster, mut shutdown) = (self.live.subscribe(), self.watch.subscribe());
        loop {
            tokio::select! {
                Some(signal) = signals.next() => if signal == SIGHUP {
                    self.hung_up.set(true);
                } else {
                    info!("asked to end; a release that is under way finishes first");
                    if !self.terminating.replace(true) {
                        spawn_local(stop_timeout::extend(self.role, self.settings.shutdown.timeout));
                    }
                },
                Ok(()) = cluster.changed() => {}
                Ok(()) = shutdown.changed() => {}
            }
            self.notify();
        }
    }

    /// Wakes every task to look again.
    pub fn notify(&self) {
        self.news.send_replace(());
    }

    pub fn news(&self) -> News {
        News(self.news.subscribe())
    }

    /// Tests `condition` on any news, and every `period` for what makes no news.
    pub async fn until(&self, period: Duration, mut condition: impl FnMut() -> bool) {
        let mut news = self.news();
        while !condition() {
            news.wait(period).await;
        }
    }

    pub fn machine(&self) -> Option<Rc<Machine>> {
        self.machine.borrow().as_ref()?.as_ref().ok().cloned()
    }

    /// The cached Node, unless it is another machine's.
    pub fn own_node(&self) -> Option<Rc<Node>> {
        self.live.node().filter(|_| self.wrong_node().is_none())
    }

    /// Whether the API server has no Node of this name, or another machine's.
    pub fn is_misnamed(&self) -> bool {
        self.wrong_node().is_some() || self.live.last_error().is_some_and(|it| it.is_not_found())
    }

    /// A release under a wrong name would delete another machine's pods.
    pub fn wrong_node(&self) -> Option<String> {
        let node = self.live.node()?;
        let reported = &node.status.as_ref()?.node_info.as_ref()?.boot_id;
        (!reported.is_empty() && reported != self.boot_id.as_ref()?).then(|| {
            format!(
                "Node {} has not reported this machine's boot id: \
                 wait for the kubelet to start, or correct NODE_NAME or --node-name",
                self.node
            )
        })
    }
}

pub struct News(watch::Receiver<()>);

impl News {
    /// For a wait that only news can end.
    pub const NO_LIMIT: Duration = Duration::from_secs(3600);

    /// Returns at once if there was news since it last returned.
    pub async fn wait(&mut self, limit: Duration) {
        let _ = timeout(limit, self.0.changed()).await;
    }
}

impl Reporter for Context {
    fn report(&self, event: Event, message: String) {
        if event.is_warning() {
            warn!(event = %event.reason(), "{message}");
        } else {
            info!(event = %event.reason(), "{message}");
        }
        if matches!(event, Event::FaultDetected | Event::FaultCleared) {
            self.webhook.send_event(&event.reason(), &message);
        }
        self.events.send(event, message);
    }

    fn blocked(&self, volumes: usize) {
        self.metrics.set_blocked(volumes);
    }
}

/// Logs a problem that is retried once, and again only when it changes.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Says whether there is a problem.
    pub fn note<E: std::fmt::Display>(&mut self, result: Result<(), E>) -> bool {
        let problem = result.err().map(|error| format!("{error:#}"));
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.0) {
            warn!("{problem}");
        }
        self.0 = problem;
        self.0.is_some()
    }
}

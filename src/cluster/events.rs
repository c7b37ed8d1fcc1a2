//! Records Kubernetes events about the Node. Sending never waits, and the backlog is bounded.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use backon::Retryable;
use futures::future::join_all;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, Time};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::timeout;
use unmoor_core::model::record::Runner;
use unmoor_core::model::{Event, cut};

use super::{ApiError, call};

/// Kubernetes keeps the events about Nodes here.
const NAMESPACE: &str = "default";
const BACKLOG: usize = 512;
const PARALLEL: usize = 4;
const RETRY_AFTER: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// The API server's limits.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_INSTANCE_BYTES: usize = 128;

/// Clones share one queue.
#[derive(Clone)]
pub struct Events(Rc<EventQueue>);

struct EventQueue {
    api: Api<core::Event>,
    node: String,
    by: Runner,
    waiting: RefCell<VecDeque<QueuedEvent>>,
    latest: Cell<Timestamp>,
    state: watch::Sender<Backlog>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backlog {
    Idle,
    Sending,
    /// The latest attempt got no answer.
    Stuck,
}

struct QueuedEvent {
    event: Event,
    message: String,
    at: Timestamp,
}

impl Events {
    pub fn start(client: Client, node: impl Into<String>, by: impl Into<Runner>) -> Self {
        Self(Rc::new(EventQueue {
            api: Api::namespaced(client, NAMESPACE),
            node: node.into(),
            by: by.into(),
            waiting: RefCell::default(),
            latest: Cell::new(Timestamp::UNIX_EPOCH),
            state: watch::Sender::new(Backlog::Idle),
        }))
    }

    /// Stamps the event with the present time, and sends it from the current `LocalSet`.
    /// A full backlog loses its oldest entry.
    pub fn send(&self, event: Event, message: &str) {
        let queue = &self.0;
        // Each event gets a distinct time, which orders the events and makes their names unique.
        let next = queue.latest.get().checked_add(SignedDuration::from_micros(1));
        let at = Timestamp::now().max(next.unwrap_or_default());
        queue.latest.set(at);
        let message = cut(message, MAX_MESSAGE_BYTES).to_owned();
        let mut waiting = queue.waiting.borrow_mut();
        if waiting.len() == BACKLOG {
            waiting.pop_front();
        }
        waiting.push_back(QueuedEvent { event, message, at });
        if *queue.state.borrow() == Backlog::Idle {
            queue.state.send_replace(Backlog::Sending);
            tokio::task::spawn_local(queue.clone().drain());
        }
    }

    /// Waits until all is sent, the API server proves unreachable, or `limit` has passed.
    pub async fn flush(&self, limit: Duration) {
        let mut state = self.0.state.subscribe();
        let _ = timeout(limit, state.wait_for(|state| *state != Backlog::Sending)).await;
    }
}

impl EventQueue {
    async fn drain(self: Rc<Self>) {
        loop {
            let batch: Vec<QueuedEvent> =
                (0..PARALLEL).map_while(|_| self.waiting.borrow_mut().pop_front()).collect();
            if batch.is_empty() {
                self.state.send_replace(Backlog::Idle);
                return;
            }
            join_all(batch.into_iter().map(|entry| self.deliver(entry))).await;
        }
    }

    async fn deliver(&self, entry: QueuedEvent) {
        let object = self.object(entry);
        let create = || async {
            let created =
                call("record an event", self.api.create(&PostParams::default(), &object)).await;
            let is_stuck = created.as_ref().is_err_and(ApiError::is_unreachable);
            self.state.send_replace(if is_stuck { Backlog::Stuck } else { Backlog::Sending });
            created
        };
        let error =
            create.retry(RETRY_AFTER.into_iter()).when(ApiError::is_unreachable).await.err();
        // A conflict means that an earlier attempt arrived.
        error.filter(|error| !error.is_conflict()).inspect(|error| tracing::warn!("{error}"));
    }

    fn object(&self, QueuedEvent { event, message, at }: QueuedEvent) -> core::Event {
        let instance = cut(&self.node, MAX_INSTANCE_BYTES).trim_end_matches(['.', '-']);
        let name = Some(format!("{instance}.{:x}", at.as_nanosecond()));
        let (host, component) = (Some(self.node.clone()), Some(format!("unmoor-{}", self.by)));
        core::Event {
            metadata: ObjectMeta { name, ..ObjectMeta::default() },
            involved_object: core::ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Node".into()),
                name: Some(self.node.clone()),
                // The kubelet also uses the name as the UID, which `kubectl describe node` matches.
                uid: Some(self.node.clone()),
                ..core::ObjectReference::default()
            },
            type_: Some(if event.is_warning() { "Warning" } else { "Normal" }.into()),
            reason: Some(event.to_string()),
            action: Some("Release".into()),
            message: Some(message),
            event_time: Some(MicroTime(at)),
            first_timestamp: Some(Time(at)),
            last_timestamp: Some(Time(at)),
            count: Some(1),
            source: Some(core::EventSource { component: component.clone(), host }),
            reporting_component: component,
            reporting_instance: Some(instance.to_owned()),
            ..core::Event::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::client::Body;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_that_never_answers_costs_bounded_memory_and_time() {
        let silent = tower::service_fn(|_: http::Request<Body>| {
            std::future::pending::<Result<http::Response<Body>, std::io::Error>>()
        });
        let events = Events::start(Client::new(silent, NAMESPACE), "node", Runner::Agent);
        let work = async {
            (0..2000).for_each(|index| events.send(Event::VolumeDetached, &index.to_string()));
            let started = tokio::time::Instant::now();
            events.flush(Duration::from_secs(2)).await;
            started.elapsed()
        };
        assert_eq!(tokio::task::LocalSet::new().run_until(work).await, Duration::from_secs(2));
        let waiting = events.0.waiting.borrow();
        assert_eq!(waiting.len(), BACKLOG - PARALLEL);
        assert_eq!(waiting.back().unwrap().message, "1999");
    }
}

//! Watches every object of a kind.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::core::{ApiResource, DynamicObject, PartialObjectMeta};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client};
use tokio::time::{Instant, sleep};
use unmoor_core::model::backoff::Backoff;

use super::client::decode::Lenient;
use super::client::list::Object;
use super::config_map::state;
use super::lease::heartbeat;
use crate::cluster::{ApiError, all};

const RETRY: Backoff = Backoff::millis(1000, 15_000);
const SETTLED: Duration = Duration::from_secs(60);

pub enum Change<K> {
    /// The watch has broken or is starting over. Changes are missed until `Listed`.
    Restart(Option<ApiError>),
    Put(K),
    Gone(K),
    /// The list is complete: every object has been sent as a `Put`. Watch events follow.
    Listed,
}

/// What a watch has shown, with each object reduced to a `V`. Empty while the watch is broken.
pub struct Mirror<K, V> {
    pub objects: RefCell<BTreeMap<K, V>>,
    is_whole: Cell<bool>,
}

impl<K: Ord, V> Mirror<K, V> {
    pub const fn new() -> Self {
        Self { objects: RefCell::new(BTreeMap::new()), is_whole: Cell::new(false) }
    }

    /// Whether an object that is missing here is missing in the cluster too.
    pub fn is_whole(&self) -> bool {
        self.is_whole.get()
    }

    pub fn get(&self, key: &K) -> Option<Ref<'_, V>> {
        Ref::filter_map(self.objects.borrow(), |objects| objects.get(key)).ok()
    }

    pub fn apply<O>(&self, change: &Change<O>, key: impl Fn(&O) -> K, value: impl Fn(&O) -> V) {
        let mut objects = self.objects.borrow_mut();
        match change {
            Change::Put(object) => _ = objects.insert(key(object), value(object)),
            Change::Gone(object) => _ = objects.remove(&key(object)),
            Change::Listed => self.is_whole.set(true),
            Change::Restart(_) => {
                self.is_whole.set(false);
                objects.clear();
            }
        }
    }
}

/// Untyped, so that one Lease with an unparsable timestamp does not end the watch for all nodes.
pub async fn kubelet_leases(client: &Client, tell: impl FnMut(Change<DynamicObject>)) -> ! {
    let kind = ApiResource::erase::<Lease>(&());
    follow(
        Api::namespaced_with(client.clone(), heartbeat::NAMESPACE, &kind),
        "",
        "node leases",
        tell,
    )
    .await
}

pub async fn nodes(client: &Client, tell: impl FnMut(Change<PartialObjectMeta<Node>>)) -> ! {
    follow(all(client), "", "nodes", tell).await
}

pub async fn states(client: &Client, namespace: &str, tell: impl FnMut(Change<ConfigMap>)) -> ! {
    follow(Api::namespaced(client.clone(), namespace), state::LABEL, "ConfigMaps", tell).await
}

/// Lists again after an error, because a resumed watch would deliver old changes as if new.
pub(in crate::cluster) async fn follow<K: Object + Send + 'static>(
    api: Api<Lenient<K>>,
    labels: &str,
    what: &str,
    mut tell: impl FnMut(Change<K>),
) -> ! {
    let (doing, mut retries) = (format!("watch {what}"), RETRY.retries());
    loop {
        let (began, config) =
            (Instant::now(), watcher::Config::default().labels(labels).page_size(250));
        let mut events = pin!(watcher(api.clone(), config));
        let error = loop {
            tell(match events.next().await {
                Some(Ok(Event::Init)) => Change::Restart(None),
                Some(Ok(Event::InitApply(object) | Event::Apply(object))) => Change::Put(object.0),
                Some(Ok(Event::Delete(object))) => Change::Gone(object.0),
                Some(Ok(Event::InitDone)) => Change::Listed,
                Some(Err(
                    watcher::Error::InitialListFailed(error)
                    | watcher::Error::WatchStartFailed(error)
                    | watcher::Error::WatchFailed(error),
                )) => break ApiError::new(&doing, &error),
                Some(Err(error)) => break ApiError::other(&doing, error),
                None => break ApiError::other(&doing, "it has ended"),
            });
        };
        tell(Change::Restart(Some(error)));
        if began.elapsed() > SETTLED {
            retries.reset();
        }
        sleep(retries.pause()).await;
    }
}

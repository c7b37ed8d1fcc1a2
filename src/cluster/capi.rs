//! Cluster API's resources, in whichever version is served. Without it, every result is empty.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Event, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use unmoor_core::model::cut;
use unmoor_core::objects::capi::{DRAIN_HOOK, GROUP, HOOK, Key, Machine, Reference};

use super::watch::{Change, follow};
use super::{ApiError, again_on_conflict, call, collect, optional, permitted, read};
use crate::cluster::client::list::is_served;

const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const MAX_MESSAGE_BYTES: usize = 1024;

/// A management cluster.
#[derive(Clone)]
pub struct Management {
    client: Client,
    version: &'static str,
}

impl Management {
    /// Finds the newest served API version that unmoor knows. None if there is no such version.
    pub async fn find(client: &Client) -> Result<Option<Self>, ApiError> {
        for version in VERSIONS {
            let found = Self { client: client.clone(), version };
            if is_served(client, &found.resource("Machine"), "Cluster API").await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn resource(&self, kind: &str) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, self.version, kind))
    }

    fn all(&self, kind: &str) -> Api<DynamicObject> {
        Api::all_with(self.client.clone(), &self.resource(kind))
    }

    fn machines_in(&self, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, &self.resource("Machine"))
    }

    /// `kind` is `Machine` or `Cluster`.
    pub async fn watch(&self, kind: &str, tell: impl FnMut(Change<DynamicObject>)) -> ! {
        let resource = self.resource(kind);
        let api = Api::all_with(self.client.clone(), &resource);
        follow(api, "", &format!("{}.{GROUP}", resource.plural), tell).await
    }

    pub async fn machines(
        &self,
        wanted: impl Fn(&Machine) -> bool,
    ) -> Result<Vec<Machine>, ApiError> {
        let keep = |object| Some(Machine::from(&object)).filter(&wanted);
        collect(&self.all("Machine"), &ListParams::default(), &format!("machines.{GROUP}"), keep)
            .await
    }

    pub async fn machine(&self, key: &Key) -> Result<Option<Machine>, ApiError> {
        Ok(read(&self.machines_in(&key.namespace), "Machine", &key.name)
            .await?
            .as_ref()
            .map(Machine::from))
    }

    /// Reads the Machine again, checks its UID, and sets the annotations that `change` returns for
    /// it; null removes one. Returns whether anything was written.
    pub async fn annotate(
        &self,
        machine: &Machine,
        change: impl Fn(&Machine) -> Option<Value>,
    ) -> Result<bool, ApiError> {
        let (api, name) = (self.machines_in(&machine.key.namespace), &machine.key.name);
        again_on_conflict(async || {
            let object = read(&api, "Machine", name).await?;
            let object = object.filter(|it| it.uid().as_ref() == Some(&machine.uid));
            let Some(object) = object else { return Ok(false) };
            let Some(annotations) = change(&Machine::from(&object)) else { return Ok(false) };
            let version = object.resource_version();
            let metadata = json!({"resourceVersion": version, "annotations": annotations});
            let patch = Patch::Merge(json!({"metadata": metadata}));
            let doing = format!("change Machine {}", machine.key);
            let written = call(doing, api.patch(name, &PatchParams::default(), &patch)).await;
            Ok(optional(written)?.is_some())
        })
        .await
    }

    pub async fn record_event(
        &self,
        (kind, Key { namespace, name }, uid): (&str, &Key, &str),
        reason: &str,
        is_warning: bool,
        message: &str,
    ) -> Result<(), ApiError> {
        let now = Some(Time(Timestamp::now()));
        let mut object = DynamicObject::new(name, &self.resource(kind)).within(namespace);
        object.metadata.uid = Some(uid.to_owned());
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("unmoor-".into()), ..ObjectMeta::default() },
            involved_object: object.object_ref(&self.resource(kind)),
            type_: Some(if is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason.into()),
            message: Some(cut(message, MAX_MESSAGE_BYTES).into()),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            reporting_component: Some("unmoor-controller".into()),
            ..Event::default()
        };
        let events = Api::namespaced(self.client.clone(), namespace);
        call("record an event", events.create(&PostParams::default(), &event)).await.map(drop)
    }
}

/// The Node's Machine, if this cluster manages itself and the caller may read Machines.
pub async fn machine_of(client: &Client, node: &Node) -> Result<Option<Machine>, ApiError> {
    let Some(key) = Key::of_nodes_machine(node.annotations()) else { return Ok(None) };
    let Some(api) = Management::find(client).await? else { return Ok(None) };
    Ok(permitted(api.machine(&key).await)?.flatten())
}

/// Reads the objects that Machines and Clusters refer to, and remembers where each kind is served.
pub struct Referents {
    client: Client,
    resources: RefCell<BTreeMap<(String, String), ApiResource>>,
}

impl Referents {
    pub fn new(client: Client) -> Self {
        Self { client, resources: RefCell::default() }
    }

    /// None only if the kind is served and the object does not exist.
    pub async fn get(
        &self,
        namespace: &str,
        to: &Reference,
    ) -> Result<Option<DynamicObject>, ApiError> {
        let kind = (to.group.clone(), to.kind.clone());
        let get = async |resource: &ApiResource| {
            read(
                &Api::namespaced_with(self.client.clone(), namespace, resource),
                &to.kind,
                &to.name,
            )
            .await
        };
        let known = self.resources.borrow().get(&kind).cloned();
        // The cached API version may no longer be served, which also gives a 404.
        if let Some(resource) = known
            && let Some(found) = get(&resource).await?
        {
            return Ok(Some(found));
        }
        let resource = discover(&self.client, to).await?;
        self.resources.borrow_mut().insert(kind, resource.clone());
        get(&resource).await
    }
}

async fn discover(
    client: &Client,
    Reference { group, kind, .. }: &Reference,
) -> Result<ApiResource, ApiError> {
    let doing = format!("look for {kind}.{group}");
    let served = call(&doing, kube::discovery::group(client, group)).await?;
    let found = served.resources_by_stability().into_iter().find(|(it, _)| it.kind == *kind);
    found.map(|(it, _)| it).ok_or_else(|| ApiError::other(doing, "it is not served"))
}

/// Removes unmoor's hooks from every Machine, paused or not, and returns those that had one.
pub async fn remove_hooks(client: &Client) -> Result<Vec<Machine>, ApiError> {
    let Some(api) = Management::find(client).await? else { return Ok(Vec::new()) };
    let (hooked, mut result) = (api.machines(Machine::has_any_hook).await?, Ok(()));
    // A failure on one Machine must not leave the hooks on the others.
    for machine in &hooked {
        result = result.and(
            api.annotate(machine, |_| Some(json!({HOOK: null, DRAIN_HOOK: null}))).await.map(drop),
        );
    }
    result.map(|()| hooked)
}

/// The Machines of `nodes` that have no pre-terminate hook and would be powered off hard when
/// deleted. Only the vSphere provider exposes that. Empty if the caller may not read them.
pub async fn cut_without_hook(
    client: &Client,
    nodes: &BTreeMap<String, Key>,
) -> Result<Vec<Machine>, ApiError> {
    let look = async {
        let Some(api) = Management::find(client).await? else { return Ok(Vec::new()) };
        let mut machines = api
            .machines(|it| {
                !it.has_hook
                    && it.node.as_ref().and_then(|node| nodes.get(node)) == Some(&it.key)
                    && it.infrastructure.as_ref().is_some_and(|it| it.kind == "VSphereMachine")
            })
            .await?;
        let Some(kind) = machines.first().and_then(|it| it.infrastructure.as_ref()) else {
            return Ok(machines);
        };
        let all = Api::all_with(client.clone(), &discover(client, kind).await?);
        let is_hard = |it: &DynamicObject| {
            it.data["spec"]["powerOffMode"].as_str().is_none_or(|mode| mode == "hard")
        };
        let hard = collect(&all, &ListParams::default(), "vspheremachines", |it| {
            is_hard(&it).then(|| Key::of(&it))
        })
        .await?;
        let hard = BTreeSet::from_iter(hard);
        let is_cut = |machine: &Machine, it: &Reference| {
            hard.contains(&Key { name: it.name.clone(), ..machine.key.clone() })
        };
        machines.retain(|machine| {
            machine.infrastructure.as_ref().is_some_and(|it| is_cut(machine, it))
        });
        Ok(machines)
    };
    if nodes.is_empty() { Ok(Vec::new()) } else { Ok(permitted(look.await)?.unwrap_or_default()) }
}

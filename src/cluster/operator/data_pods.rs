//! The pods that may keep data on a node: known servers, and others by what they mount and serve.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::large_pages;
use crate::cluster::landing::{Demands, Site};
use crate::cluster::{ApiError, collect, convert, snapshot};
use crate::model::systems::{self, DataServer};
use crate::model::{self, PodUid};

const PORTS: [(i32, &str); 4] = [(2049, "NFS"), (3260, "iSCSI"), (445, "SMB"), (4420, "NVMe")];

#[derive(Debug, Default)]
pub struct Found {
    pub pods: Vec<DataPod>,
    /// The volumes that name the node itself as their server, each with that address.
    pub exports: BTreeMap<String, String>,
    /// Why the Services could not be followed to their pods.
    pub unread: Option<ApiError>,
}

#[derive(Debug)]
pub struct DataPod {
    pub pod: model::Pod,
    /// False for one that was evicted, and waits for the node to reopen.
    pub is_scheduled: bool,
    pub evidence: Evidence,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Evidence {
    Server(&'static DataServer),
    /// It holds Longhorn's replicas, which its resources have to account for.
    Longhorn,
    /// A volume names it as its server.
    Exports(String),
    Listens(&'static str),
    Mounts(String),
}

/// `servers` are as in [`Details`](super::Details). `on_volumes` are the pods that have a volume
/// that can move, which is taken to hold what they serve.
pub async fn read(
    client: &Client,
    node: &Node,
    servers: &BTreeMap<String, String>,
    on_volumes: &BTreeSet<&PodUid>,
) -> Result<Found, ApiError> {
    let (site, api) = (Site::of(node), Api::<Pod>::all(client.clone()));
    let on = |node: &str| large_pages().fields(&snapshot::on_node(node));
    let mut pods = collect(&api, &on(&site.name), "pods", Some).await?;
    let waits_for_it =
        |pod: &Pod| pod.spec.as_ref().is_some_and(|it| Demands::of(it).pins_to(&site));
    pods.extend(collect(&api, &on(""), "pods", |pod| Some(pod).filter(waits_for_it)).await?);

    let addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let addresses = addresses.map(|it| it.address.to_ascii_lowercase()).chain([site.name.clone()]);
    let exports = addresses.filter_map(|it| Some((servers.get(&it)?.clone(), it))).collect();
    let (services, unread) = match services(client, servers).await {
        Err(error) if error.is_forbidden() => (Vec::new(), Some(error)),
        services => (services?, None),
    };
    let exported_by = |pod: &Pod| {
        let is_on_host = pod.spec.as_ref().and_then(|spec| spec.host_network) == Some(true);
        let address = pod.status.as_ref().and_then(|it| it.pod_ip.as_ref()).filter(|_| !is_on_host);
        let through_service = services.iter().find(|(service, _)| selects(service, pod));
        address.and_then(|it| servers.get(it)).or(through_service.map(|(_, volume)| *volume))
    };
    let judged = pods.iter().filter_map(|object| {
        let pod = convert::pod(object);
        let evidence = evidence(object, &pod, on_volumes.contains(&pod.uid), exported_by(object))?;
        let is_scheduled = object.spec.as_ref().is_some_and(|spec| spec.node_name.is_some());
        Some(DataPod { pod, is_scheduled, evidence })
    });
    Ok(Found { pods: judged.collect(), exports, unread })
}

fn evidence(
    object: &Pod,
    pod: &model::Pod,
    is_on_volume: bool,
    exported: Option<&String>,
) -> Option<Evidence> {
    if let Some(server) = systems::data_server(&pod.labels) {
        // Rook may run on claims. It pins a pod whose claim cannot be used from another node.
        let is_pinned = pod.labels.get("portable").is_some_and(|it| it == "false");
        let is_portable = is_on_volume && !is_pinned && !pod.is_owned_by("DaemonSet");
        return (!is_portable).then_some(Evidence::Server(server));
    } else if systems::is_longhorn(&pod.labels, "instance-manager") {
        return Some(Evidence::Longhorn);
    }
    let may_serve = !is_on_volume && !pod.finished && !systems::is_managed(&pod.labels);
    let containers = object.spec.iter().flat_map(|spec| &spec.containers);
    let protocol = (containers.flat_map(|container| container.ports.iter().flatten()))
        .find_map(|port| PORTS.iter().find(|(number, _)| *number == port.container_port));
    let serves = exported.map(|volume| Evidence::Exports(volume.clone()));
    let serves = serves.or(protocol.map(|(_, name)| Evidence::Listens(name))).filter(|_| may_serve);
    serves.or_else(|| Some(Evidence::Mounts(convert::host_data(object)?.to_owned())))
}

/// Each Service that a volume names as its server, with that volume.
async fn services<'a>(
    client: &Client,
    servers: &'a BTreeMap<String, String>,
) -> Result<Vec<(Service, &'a String)>, ApiError> {
    if servers.is_empty() {
        return Ok(Vec::new());
    }
    let named = |service: Service| {
        let spec = service.spec.as_ref()?;
        let balanced = (service.status.iter().flat_map(|status| &status.load_balancer))
            .flat_map(|balancer| balancer.ingress.iter().flatten())
            .flat_map(|ingress| ingress.ip.iter().chain(&ingress.hostname));
        let own = spec.cluster_ips.iter().chain(&spec.external_ips).flatten();
        let name = format!("{}.{}", service.name_any(), service.namespace()?);
        let is_its_name =
            |host: &str| host == name || format!(".{host}.").contains(&format!(".{name}.svc."));
        let by_name = servers.iter().find(|(host, _)| is_its_name(host)).map(|(_, volume)| volume);
        let volume = own.chain(balanced).find_map(|address| servers.get(address)).or(by_name)?;
        Some((service, volume))
    };
    collect(&Api::all(client.clone()), &ListParams::default(), "services", named).await
}

fn selects(service: &Service, pod: &Pod) -> bool {
    let selector = service.spec.as_ref().and_then(|spec| spec.selector.as_ref());
    service.namespace() == pod.namespace()
        && selector.is_some_and(|wanted| {
            !wanted.is_empty() && wanted.iter().all(|(key, is)| pod.labels().get(key) == Some(is))
        })
}

//! Longhorn itself, in the workers, from programs and a manifest that the user supplies.

mod image;
mod install;
mod observer;
mod volume;

use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub use self::image::image;
pub use self::install::install;
pub use self::observer::observe;
pub use self::volume::{await_healthy, create, healthy_replicas, replicas_of, source};
use crate::api::{Api, is, is_deleting, name, text};
use crate::paths;
use crate::progress::{PATIENCE, wait};
use crate::worker::Worker;

pub const DRIVER: &str = "driver.longhorn.io";
pub const DELETION_POLICY: &str = "node-down-pod-deletion-policy";
const NAMESPACE: &str = "longhorn-system";

/// Whether the running cluster was started with `--longhorn`.
pub fn is_in_lab() -> bool {
    paths::cluster("longhorn").exists()
}

/// A lab with Longhorn plays what needs it, and any other lab plays the rest.
pub fn fits(name: &str, needs_longhorn: bool) -> Result<()> {
    let manner = if needs_longhorn { "with `--longhorn DIR`" } else { "without `--longhorn`" };
    ensure!(needs_longhorn == is_in_lab(), "{name} needs a lab that was started {manner}");
    Ok(())
}

/// The API's path for Longhorn's objects of one kind, or for one of them: `volumes/NAME`.
pub fn path(rest: &str) -> String {
    format!("/apis/longhorn.io/v1beta2/namespaces/{NAMESPACE}/{rest}")
}

/// Its webhook answers only while a manager is up, so each write is tried until it is taken.
pub fn patch(api: &Api, rest: &str, patch: &Value) -> Result<()> {
    wait("Longhorn's webhook", PATIENCE, || api.patch(&path(rest), patch))
}

pub fn set(api: &Api, setting: &str, value: &str) -> Result<()> {
    patch(api, &format!("settings/{setting}"), &json!({"value": value}))
}

/// Undoes what any scenario may have done to Longhorn.
pub fn reset(api: &Api) -> Result<()> {
    wait("Longhorn's webhook", PATIENCE, || api.delete(&path("volumes")))?;
    set(api, DELETION_POLICY, "do-nothing")?;
    spread_attachers(api)?;
    let open = json!({"spec": {"allowScheduling": true, "evictionRequested": false}});
    Worker::ALL.into_iter().try_for_each(|worker| patch(api, &format!("nodes/{worker}"), &open))
}

/// A drain leaves both attachers on one worker.
fn spread_attachers(api: &Api) -> Result<()> {
    let pods = format!("/api/v1/namespaces/{NAMESPACE}/pods");
    wait("an attacher on each worker", PATIENCE, || {
        let mut attachers = api.list(&format!("{pods}?labelSelector=app=csi-attacher"))?;
        attachers.retain(|pod| !is_deleting(pod) && is(pod, "Ready"));
        let [first, second] = &attachers[..] else { bail!("{} are Ready", attachers.len()) };
        if first["spec"]["nodeName"] == second["spec"]["nodeName"] {
            api.delete(&format!("{pods}/{}", name(second)))?;
            bail!("both are on one");
        }
        Ok(())
    })
}

/// Waits until this boot of the worker could serve a replica and mount a volume.
pub fn await_ready(api: &Api, worker: Worker) -> Result<()> {
    await_storage(api, worker)?;
    // The socket's file may be that of the last boot. Its pod has a network of its own.
    let sockets = "/proc/$(pgrep -nf ^csi-node-driver-registrar)/net/unix";
    let script = format!("until grep -qs {DRIVER}-reg {sockets}; do sleep 2; done");
    wait("Longhorn's CSI plugin", PATIENCE, || worker.sh(&script).map(drop))
}

fn await_storage(api: &Api, worker: Worker) -> Result<()> {
    wait(&format!("Longhorn on {worker}"), 2 * PATIENCE, || {
        // A pod's status may be that of the last boot, so its port has to answer.
        serving_pod(api, worker, "app=longhorn-manager", 9500)?;
        let pod = serving_pod(api, worker, "longhorn.io/component=instance-manager", 8500)?;
        let status = &api.get(&path(&format!("instancemanagers/{}", name(&pod))))?["status"];
        let is_current = status["ip"] == pod["status"]["podIP"];
        ensure!(status["currentState"] == "running" && is_current, "its instance manager is not");
        ensure!(is(&api.get(&path(&format!("nodes/{worker}")))?, "Ready"), "its node is not Ready");
        let images = api.list(&path("engineimages"))?;
        let is_deployed = |it: &Value| it["status"]["nodeDeploymentMap"][worker.name()] == true;
        ensure!(images.iter().any(is_deployed), "it has no engine image");
        Ok(())
    })
}

fn serving_pod(api: &Api, worker: Worker, label: &str, port: u16) -> Result<Value> {
    let selectors = format!("labelSelector={label}&fieldSelector=spec.nodeName={worker}");
    let pods = api.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods?{selectors}"))?;
    let pod = pods.into_iter().find(|pod| is(pod, "Ready"));
    let pod = pod.with_context(|| format!("no pod with {label} is Ready"))?;
    let address: Ipv4Addr = text(&pod["status"]["podIP"]).parse()?;
    TcpStream::connect_timeout(&(address, port).into(), Duration::from_secs(2))
        .with_context(|| format!("{} does not answer", name(&pod)))?;
    Ok(pod)
}

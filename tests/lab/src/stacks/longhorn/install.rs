//! Applies Longhorn's own manifest, with what a small, slow cluster with no DNS needs changed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::NAMESPACE;
use crate::api::{items, name, text};
use crate::artifacts::Image;
use crate::lab::Lab;
use crate::progress::{PATIENCE, step, wait};
use crate::stage::network;
use crate::stage::workload::push;
use crate::worker::Worker;
use crate::{paths, stage};

pub(super) const MANIFEST: &str = "longhorn.yaml";
const DEPLOYER: &str = "longhorn-driver-deployer";
/// Fixed, so that a pod's hosts file can name them.
const BACKEND: &str = "10.96.0.50";
const WEBHOOK: &str = "10.96.0.51";
const SETTINGS: &str = "
upgrade-checker: false
allow-collecting-longhorn-usage-metrics: false
instance-manager-pod-liveness-probe-timeout: 60
";

/// Once for each cluster. Both workers must be on.
pub fn install(lab: &Lab, parts: &Path, image: &Image) -> Result<()> {
    let installed = paths::cluster("longhorn-installed");
    if installed.exists() {
        return Ok(());
    }
    step("Preparing the workers for Longhorn", || {
        Worker::each(|worker| {
            lab.await_ready(worker)?;
            network::connect(lab, worker)?;
            let script = std::fs::read(paths::source("tests/lab/longhorn/prepare.sh"))?;
            worker.sh_with_input("sh", &script)?;
            stage::load(image, worker)
        })?;
        network::allow_kube_proxy(&lab.api)?;
        let proxy = stage::workload::object(
            "DaemonSet",
            "kube-system",
            "kube-proxy",
            network::kube_proxy(),
        );
        lab.api.apply(&proxy)
    })?;
    let file = parts.join(MANIFEST);
    let objects: Vec<Value> = serde_saphyr::from_multiple(&std::fs::read_to_string(&file)?)
        .with_context(|| file.display().to_string())?;
    let reference = super::image::reference(&image.tag);
    let adapted = objects.into_iter().filter_map(|object| adapt(object, &reference));
    let (deployer, rest): (Vec<_>, _) = adapted.partition(|object| name(object) == DEPLOYER);
    step("Starting Longhorn's managers", || {
        apply(lab, &rest)?;
        calm(lab, "longhorn.io/component=engine-image")?;
        Worker::ALL.into_iter().try_for_each(|worker| super::await_storage(&lab.api, worker))
    })?;
    step("Starting Longhorn's CSI driver", || {
        apply(lab, &deployer)?;
        calm(lab, "longhorn.io/managed-by=longhorn-manager,!longhorn.io/component")?;
        // Its work is done, and it would start again at each boot.
        lab.api.delete(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{DEPLOYER}"))?;
        Worker::ALL.into_iter().try_for_each(|worker| super::await_ready(&lab.api, worker))
    })?;
    Ok(std::fs::write(installed, "")?)
}

fn apply(lab: &Lab, objects: &[Value]) -> Result<()> {
    let file = paths::cluster("longhorn.json");
    std::fs::write(
        &file,
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    )?;
    lab.kubectl(&["apply", "--server-side", "--filename", &file.to_string_lossy()]).map(drop)
}

/// `None` for what the lab does without.
fn adapt(mut object: Value, image: &str) -> Option<Value> {
    match (text(&object["kind"]), name(&object)) {
        ("", _) | ("Deployment", "longhorn-ui") => return None,
        ("Service", "longhorn-backend") => object["spec"]["clusterIP"] = json!(BACKEND),
        ("Service", "longhorn-admission-webhook") => object["spec"]["clusterIP"] = json!(WEBHOOK),
        ("ConfigMap", "longhorn-default-setting") => {
            let settings = &mut object["data"]["default-setting.yaml"];
            *settings = json!(format!("{}{SETTINGS}", text(settings)));
        }
        ("DaemonSet", "longhorn-manager") => {
            let pod = &mut object["spec"]["template"]["spec"];
            let webhook = format!("longhorn-admission-webhook.{NAMESPACE}.svc");
            pod["hostAliases"] = json!([{"ip": WEBHOOK, "hostnames": [webhook]}]);
            // The other container only pulls an image.
            pod["containers"] = json!([pod["containers"][0]]);
            pod["containers"][0]["readinessProbe"]["timeoutSeconds"] = json!(10);
        }
        ("Deployment", DEPLOYER) => {
            let pod = &mut object["spec"]["template"]["spec"];
            // It waits for the managers, and the lab does that.
            pod["initContainers"] = json!([]);
            for (name, value) in [
                ("KUBELET_ROOT_DIR", "/var/lib/kubelet"),
                ("CSI_ATTACHER_REPLICA_COUNT", "2"),
                ("CSI_PROVISIONER_REPLICA_COUNT", "0"),
                ("CSI_RESIZER_REPLICA_COUNT", "0"),
                ("CSI_SNAPSHOTTER_REPLICA_COUNT", "0"),
            ] {
                push(&mut pod["containers"][0]["env"], json!({"name": name, "value": value}));
            }
        }
        _ => {}
    }
    localize(&mut object, image);
    Some(object)
}

/// Points each image at the lab's, and each client at the managers' fixed address.
fn localize(value: &mut Value, image: &str) {
    match value {
        Value::String(word) if word.starts_with("docker.io/longhornio/") => image.clone_into(word),
        Value::String(word) => {
            *word = word.replace("//longhorn-backend:", &format!("//{BACKEND}:"))
        }
        Value::Array(items) => items.iter_mut().for_each(|item| localize(item, image)),
        Value::Object(fields) => fields.values_mut().for_each(|field| localize(field, image)),
        _ => {}
    }
}

/// Waits for the DaemonSet that Longhorn makes with these labels, and takes its periodic probes
/// away. Every 5 s they start programs that would leave an emulated worker no time for anything else.
fn calm(lab: &Lab, labels: &str) -> Result<()> {
    let sets = format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets");
    let set = wait(&format!("a DaemonSet with {labels}"), 2 * PATIENCE, || {
        let mut found = lab.api.list(&format!("{sets}?labelSelector={labels}"))?;
        ensure!(!found.is_empty(), "Longhorn has made none");
        Ok(found.remove(0))
    })?;
    let mut containers = items(&set["spec"]["template"]["spec"]["containers"]).to_vec();
    containers.retain(|container| container["name"] != "longhorn-liveness-probe");
    for container in containers.iter_mut().filter_map(Value::as_object_mut) {
        container.remove("livenessProbe");
        container.remove("startupProbe");
        // The engine image's pod is Ready once it has copied its program to the host.
        if let Some(mut probe) = container.remove("readinessProbe") {
            (probe["timeoutSeconds"], probe["failureThreshold"]) = (json!(30), json!(60));
            container.insert("startupProbe".into(), probe);
        }
    }
    let all_at_once = json!({"rollingUpdate": {"maxUnavailable": "100%"}});
    let spec =
        json!({"updateStrategy": all_at_once, "template": {"spec": {"containers": containers}}});
    lab.api.patch(&format!("{sets}/{}", name(&set)), &json!({"spec": spec}))
}

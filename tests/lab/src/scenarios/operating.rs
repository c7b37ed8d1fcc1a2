//! Installing, trying, misconfiguring and removing unmoor, and the operator's commands.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;
use unmoor_lab_control::process::run;

use super::shutdown::{POWEROFF, await_prompt_power_off, await_release};
use super::{Scenario, scenario};
use crate::api::{is, is_deleting};
use crate::cluster::Order;
use crate::stage::{Stage, uphold};
use crate::worker::Worker;
use crate::{paths, referee};

pub const ALL: &[Scenario] = &[
    scenario("reboot-tool", reboot_tool, "release --until-reboot, then a reboot"),
    scenario("powered-off", powered_off, "a worker loses power, and the operator says so"),
    scenario("dry-run", dry_run, "a shutdown in dry run changes nothing, and is recorded"),
    scenario("misconfigured", misconfigured, "a wrong kubelet directory, and a wrong node name"),
    scenario("uninstall", uninstall, "helm uninstall leaves nothing"),
    scenario("kustomize", kustomize, "kubectl apply -k, a power-off, kubectl delete -k"),
];

fn reboot_tool(stage: &mut Stage) -> Result<()> {
    let (node, volumes) = (stage.node, [stage.one_volume()?.handle]);
    stage.ready(&[])?;
    stage.unmoor(&["release", node.name(), "--until-reboot"])?;
    uphold(referee::detached_in_time(stage.seen()?, node, &volumes))?;
    stage.await_move()?;
    ensure!(stage.is_closed(node)?, "the node opened before its reboot");
    stage.go_down("systemctl reboot")?;
    stage.await_power_off()?;
    stage.boot(node)?;
    stage.await_armed(node)?;
    stage.await_no_leftovers()
}

fn powered_off(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    let vouch = ["release", node.name(), "--powered-off"];
    stage.one_volume()?;
    stage.ready(&[])?;
    ensure!(stage.unmoor(&vouch).is_err(), "a live node was taken for dead");
    stage.is_undisturbed()?;

    stage.mark("the power fails")?;
    Order::CutPower(node).send()?;
    (stage.may_be_dirty, stage.may_be_forced) = (true, true);
    stage.await_not_ready(node)?;
    stage.unmoor(&vouch)?;
    stage.await_move()?;
    // The referee knows a forced detach by Kubernetes' wording, which a new version may change.
    ensure!(!stage.forced_detaches()?.is_empty(), "the referee missed a forced detach");
    stage.boot(node)?;
    stage.wait("the out-of-service taint to go", |stage| {
        ensure!(!stage.has_taint(node, "node.kubernetes.io/out-of-service")?, "it remains");
        Ok(())
    })?;
    stage.await_armed(node)?;
    stage.await_no_leftovers()
}

fn dry_run(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    stage.ready(&["config.dryRun=true"])?;
    stage.go_down(POWEROFF)?;
    await_prompt_power_off(stage)?;
    let record = stage.await_record(&[("outcome", "dry-run")])?;
    ensure!(record["volumes"][0]["state"] == "would-release", "{record}");
    ensure!(!stage.is_closed(stage.node)?, "the node was tainted");
    ensure!(!is_deleting(&stage.api.get(&stage.pod_path("db-0"))?), "the pod was deleted");
    Ok(())
}

fn misconfigured(stage: &mut Stage) -> Result<()> {
    let node = stage.node;
    let await_complaint = |stage: &mut Stage, words: [&str; 2]| {
        stage.wait(&format!("a complaint with {words:?}"), |_| {
            let (ready, checks) = node.ask_agent("/readyz?verbose")?;
            ensure!(!ready && words.iter().all(|word| checks.contains(word)), "{checks}");
            Ok(checks)
        })
    };
    stage.ready(&[])?;
    stage.mark("kubeletDir is wrong")?;
    stage.install(&["config.kubeletDir=/var/lib/elsewhere"])?;
    await_complaint(stage, ["/var/lib/elsewhere", "kubeletDir"])?;
    stage.wait("the Node to say so", |stage| {
        ensure!(!is(&stage.api.get(&node.path())?, "UnmoorArmed"), "it looks armed");
        Ok(())
    })?;

    stage.mark("the node's name is wrong")?;
    stage.install(&[])?;
    let set_name = |how| ["--namespace=unmoor", "patch", "daemonset/unmoor", "--patch", how];
    let env = |entry| {
        json!({"spec": {"template": {"spec": {"containers": [{"name": "agent", "env": [entry]}]}}}})
            .to_string()
    };
    let wrong = env(json!({"name": "NODE_NAME", "value": "worker-z", "valueFrom": null}));
    stage.lab.kubectl(&set_name(&wrong))?;
    let complained = await_complaint(stage, ["worker-z", "NODE_NAME"]);
    stage.lab.kubectl(&[
        "--namespace=unmoor",
        "delete",
        "daemonset/unmoor",
        "--cascade=foreground",
    ])?;
    complained.map(drop)
}

fn uninstall(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    stage.ready(&[])?;
    stage.unmoor(&["release", stage.other.name()])?;
    ensure!(stage.is_closed(stage.other)?, "there is no taint to remove");
    stage.mark("helm uninstall")?;
    stage.uninstall()?;
    for worker in Worker::ALL {
        await_clean_host(stage, worker)?;
        let node = stage.api.get(&worker.path())?;
        let marks = json!([node["spec"]["taints"], node["status"]["conditions"]]);
        ensure!(!marks.to_string().to_lowercase().contains("unmoor"), "{worker} keeps {marks}");
    }
    stage.await_writes(stage.node, &stage.volumes())
}

fn await_clean_host(stage: &mut Stage, worker: Worker) -> Result<()> {
    const TRACES: &str = "find /run/unmoor /run/systemd/system /run/systemd/logind.conf.d -path '*unmoor*' 2>/dev/null
        grep /run/unmoor /proc/mounts; pgrep -x unmoor";
    stage.wait(&format!("{worker} to be clean"), |stage| {
        let traces = worker.sh(&format!("set +e; {TRACES}; sleep 1"))?;
        ensure!(traces.is_empty(), "{traces}");
        ensure!(!stage.locks(worker)?.contains("unmoor"), "a lock remains");
        Ok(())
    })
}

fn kustomize(stage: &mut Stage) -> Result<()> {
    stage.one_volume()?;
    stage.lab.await_ready(stage.other)?;
    stage.uninstall()?;
    stage.load_image(&stage.lab.unmoor)?;
    let dir = tempfile::tempdir()?;
    run(Command::new("cp").arg("-r").arg(paths::source("daemonset/manifests")).arg(dir.path()))?;
    let image = json!({"name": "localhost/unmoor", "newTag": stage.lab.unmoor.tag});
    let overlay = json!({"resources": ["manifests"], "images": [image]});
    std::fs::write(dir.path().join("kustomization.yaml"), overlay.to_string())?;
    let path = dir.path().display().to_string();

    stage.lab.kubectl(&["apply", "-k", &path])?;
    let mut play = || {
        Worker::ALL.into_iter().try_for_each(|worker| stage.await_armed(worker))?;
        stage.settle()?;
        stage.go_down(POWEROFF)?;
        await_release(stage)
    };
    let played = play();
    // Helm will not install over these, whatever became of the scenario.
    stage.boot(stage.node)?;
    let reopened = stage.await_armed(stage.node);
    stage.mark("kubectl delete -k")?;
    stage.lab.kubectl(&["delete", "-k", &path])?;
    played.and(reopened)?;
    Worker::ALL.into_iter().try_for_each(|worker| await_clean_host(stage, worker))
}

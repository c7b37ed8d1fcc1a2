//! What unmoor costs a node at rest, beside the kubelet in the same guest.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::paths;
use crate::stage::Stage;

const SETTLE: f64 = 20.0;
const WINDOW: f64 = 120.0;
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Footprint {
    pub processes: BTreeMap<String, Process>,
    pub image_bytes: u64,
    /// Of one node's agent and guard together.
    pub requests_per_minute: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub resident_kib: u64,
    pub cpu_percent: f64,
}

pub fn measure(stage: &mut Stage) -> Result<Footprint> {
    stage.four_volumes()?;
    stage.ready(&[])?;
    stage.hold(SETTLE, |_| Ok(()))?;
    let node = stage.node;
    let pids = [
        ("agent", node.sh("pgrep -of '^/unmoor agent'")?),
        ("guard", node.sh("systemctl show --value -p MainPID unmoor-guard")?),
        ("kubelet", node.sh("pidof kubelet")?),
    ];
    // User and system time, the process's own and that of the children it has waited for.
    let ticks = |pid: &str| -> Result<f64> {
        let stat = node.sh(&format!("cat /proc/{pid}/stat"))?;
        Ok(stat.split(' ').skip(13).take(4).map(str::parse::<f64>).sum::<Result<f64, _>>()?)
    };
    let requests = || -> Result<f64> {
        let log = std::fs::read_to_string(paths::cluster("audit.log"))?;
        let ours = log.lines().filter(|line| line.contains("serviceaccount:unmoor:"));
        let events = ours.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let received = events.filter(|event| event["stage"] == "RequestReceived");
        Ok(received.filter(|event| event["sourceIPs"][0] == node.address().to_string()).count()
            as f64)
    };

    let before = pids.iter().map(|(_, pid)| ticks(pid)).collect::<Result<Vec<_>>>()?;
    let requests_before = requests()?;
    stage.hold(WINDOW, |_| Ok(()))?;
    let requests_per_minute = (requests()? - requests_before) * 60.0 / WINDOW;
    let mut processes = BTreeMap::new();
    for ((name, pid), before) in pids.iter().zip(before) {
        let cpu_percent = (ticks(pid)? - before) / TICKS_PER_SECOND / WINDOW * 100.0;
        let resident = node.sh(&format!("grep VmRSS /proc/{pid}/status"))?;
        let resident_kib = resident.split_whitespace().nth(1).context("no VmRSS")?.parse()?;
        processes.insert((*name).to_owned(), Process { resident_kib, cpu_percent });
    }
    let image_bytes = stage.lab.unmoor.archive.metadata()?.len();
    Ok(Footprint { processes, image_bytes, requests_per_minute })
}

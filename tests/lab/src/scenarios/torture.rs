//! Seeded rounds: some pods, perhaps a fault, a way down, and a blow at a random moment.

use anyhow::Result;
use fastrand::Rng;

use super::ways_down::KILL_AGENT;
use super::{BREAK_ROOT, POWEROFF, STOP_KUBELET};
use crate::cluster::Order;
use crate::stage::Stage;
use crate::stage::workload::{stubborn, writer};

const KILL_PLUGIN: &str = "kill -KILL $(pgrep -f '^/pause csi')";
const FAULTS: [&str; 5] =
    ["true", "true", BREAK_ROOT, STOP_KUBELET, "kill -STOP $(pidof containerd)"];
const WAYS_DOWN: [&str; 4] =
    [POWEROFF, POWEROFF, "systemctl reboot", "systemctl start poweroff.target"];
const BLOWS: [&str; 6] = [
    KILL_AGENT,
    KILL_AGENT,
    KILL_PLUGIN,
    BREAK_ROOT,
    "systemctl kill --signal=KILL kubelet",
    "systemctl kill --signal=KILL containerd --kill-who=main",
];

pub fn round(stage: &mut Stage, seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    for pod in 0..random.usize(1..=3) {
        let volumes = (0..random.usize(1..=2)).map(|_| stage.volume(random.u8(..4) == 0));
        let mut template = writer(&volumes.collect::<Result<Vec<_>>>()?);
        if random.u8(..3) == 0 {
            template = stubborn(template, random.u32(1..=12));
        }
        let kind = if random.bool() { "StatefulSet" } else { "Deployment" };
        stage.deploy(kind, &format!("pod-{pod}"), template)?;
    }
    // The other worker may still be starting its agent, as it would be in a rolling reboot.
    stage.lab.await_ready(stage.other)?;
    stage.install(&[])?;
    stage.await_armed(stage.node)?;
    stage.settle()?;
    stage.act(FAULTS[random.usize(..FAULTS.len())])?;
    stage.hold(random.f64() * 12.0, |_| Ok(()))?;
    stage.go_down(WAYS_DOWN[random.usize(..WAYS_DOWN.len())])?;
    stage.hold(random.f64() * 6.0, |_| Ok(()))?;
    // Its target, or the whole machine, may be gone by now.
    let _ = stage.act(BLOWS[random.usize(..BLOWS.len())]);
    stage.await_power_off()?;
    Order::PowerOn(stage.node).send()?;
    stage.await_handover()
}

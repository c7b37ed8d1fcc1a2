//! Seeded rounds: perhaps a fault, a way down, and a blow at a random moment.
//!
//! The rounds of a bout share their pods, which flee from one worker to the other and back. As in a
//! rolling reboot, their refuge may still be booting. Every third bout has PostgreSQL on Ceph or iSCSI.
//! In a lab with Longhorn, every bout has it on that.

use anyhow::{Context, Result};
use fastrand::Rng;

use super::broken::KILL_DRIVER;
use super::ways_down::{BYPASS_LOGIND, KILL_AGENT, RESTART_KUBELET};
use super::{BREAK_ROOT, CRASH_KUBELET, POWEROFF, STOP_KUBELET, stacks};
use crate::cluster::Order;
use crate::journal;
use crate::stacks::{Storage, longhorn};
use crate::stage::workload::{stubborn, writer};
use crate::stage::{Stage, uphold};

pub const ROUNDS_IN_A_BOUT: usize = 5;
const FAULTS: [&str; 5] =
    ["true", "true", BREAK_ROOT, STOP_KUBELET, "kill -STOP $(pidof containerd)"];
const WAYS_DOWN: [&str; 4] = [POWEROFF, POWEROFF, "systemctl reboot", BYPASS_LOGIND];
const BLOWS: [&str; 7] = [
    KILL_AGENT,
    KILL_AGENT,
    KILL_DRIVER,
    BREAK_ROOT,
    CRASH_KUBELET,
    RESTART_KUBELET,
    "systemctl kill --signal=KILL containerd --kill-who=main",
];

/// A round for each seed. The first also picks the pods. Returns how many blows landed.
pub fn bout(stage: &mut Stage, seeds: &[u64]) -> Result<usize> {
    let stack = match seeds[0] / ROUNDS_IN_A_BOUT as u64 % 6 {
        _ if longhorn::is_in_lab() => Some(Storage::Longhorn),
        0 => Some(Storage::Rbd),
        3 => Some(Storage::Iscsi),
        _ => None,
    };
    let mut landed = 0;
    for (index, seed) in seeds.iter().enumerate() {
        let mut random = Rng::with_seed(*seed);
        match (index, stack) {
            (0, None) => deploy(stage, &mut random).and_then(|()| stage.ready_alone()),
            (0, Some(Storage::Longhorn)) => {
                stage.postgres(Storage::Longhorn).and_then(|_| stage.ready(&[]))
            }
            (_, Some(Storage::Longhorn)) => super::longhorn::follow_database(stage),
            (0, Some(stack)) => stage.postgres(stack).and_then(|_| stage.ready_alone()),
            (_, None) => stage.turn_around(),
            (_, Some(_)) => stacks::turn_around(stage),
        }?;
        let has_landed = round(stage, &mut random).with_context(|| format!("seed {seed}"))?;
        landed += usize::from(has_landed);
        let blow = if has_landed { "the blow landed" } else { "the blow came too late" };
        println!("        seed {seed}: {blow}; {}", stage.figures()?);
    }
    Ok(landed)
}

fn deploy(stage: &mut Stage, random: &mut Rng) -> Result<()> {
    for pod in 0..random.usize(1..=3) {
        let volumes = (0..random.usize(1..=2)).map(|_| stage.volume(random.u8(..4) == 0));
        let mut template = writer(&volumes.collect::<Result<Vec<_>>>()?);
        if random.u8(..3) == 0 {
            template = stubborn(template, random.u32(1..=12));
        }
        let kind = if random.bool() { "StatefulSet" } else { "Deployment" };
        stage.deploy(kind, &format!("pod-{pod}"), template)?;
    }
    Ok(())
}

/// Returns whether the blow landed before the machine was gone.
fn round(stage: &mut Stage, random: &mut Rng) -> Result<bool> {
    let fault = FAULTS[random.usize(..FAULTS.len())];
    if fault == BREAK_ROOT {
        // With nowhere to go, the brakes would leave it all to the shutdown.
        stage.await_armed(stage.other)?;
    }
    stage.act(fault)?;
    stage.hold(random.f64() * 12.0, |_| Ok(()))?;
    let way_down = WAYS_DOWN[random.usize(..WAYS_DOWN.len())];
    stage.go_down(way_down)?;
    stage.hold(random.f64() * 6.0, |_| Ok(()))?;
    let blow = match BLOWS[random.usize(..BLOWS.len())] {
        KILL_DRIVER if longhorn::is_in_lab() => "kill -KILL $(pgrep -f ^longhorn-manager)",
        blow => blow,
    };
    // The machine may be gone by now, or go before the blow could answer.
    let landed = format!("lab: blow {} has landed", fastrand::u64(..));
    let _ = stage.go_down(&format!("({blow}) && echo {landed}"));
    if (way_down, blow) == (BYPASS_LOGIND, RESTART_KUBELET) {
        // That revokes the power-off, but not the stop of everything else.
        stage.await_detach()?;
        Order::CutPower(stage.node).send()?;
    }
    stage.await_power_off()?;
    Order::PowerOn(stage.node).send()?;
    if longhorn::is_in_lab() {
        super::longhorn::await_what_was_said(stage)?;
        // The engine dies under the database, since it cannot write its log.
        if [fault, blow].contains(&BREAK_ROOT) {
            stage.may_recover_until = journal::now();
        }
    } else {
        stage.await_handover()?;
    }
    uphold(stage.objections()?)?;
    Ok(stage
        .timeline
        .log_text(&format!("{}.log", stage.node))?
        .lines()
        .any(|line| line.trim_end().ends_with(&landed)))
}

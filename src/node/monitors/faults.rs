//! Watches for faults, and reports when one begins and ends. It releases nothing.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use unmoor_core::engine::Reporter;
use unmoor_core::model::{Event, Trigger};
use unmoor_core::trigger::kubelet_down::{Reading, Timer};
use unmoor_core::trigger::{FaultState, FaultStates};

use crate::cluster::node;
use crate::host::Machine;
use crate::host::system::{systemd, uptime};
use crate::host::write_probe::Probe;
use crate::node::changes::{Changes, Source, until};
use crate::node::state::Context;
use crate::telemetry::LogOnce;

/// Set by node-problem-detector. It only adds a write test, and is never a fault by itself.
const DETECTOR_CONDITION: &str = "ReadonlyFilesystem";
/// Wait this long before reporting no fault: one directory may pass before all are tested.
const FIRST_ROUND: Duration = Duration::from_secs(3);
const KUBELET_POLL: Duration = Duration::from_secs(2);
const SYSTEMD_LIMIT: Duration = Duration::from_secs(5);

/// Keeps `context.faults` current, for as long as it is polled.
pub async fn watch(context: &Context) -> ! {
    context.faults.set(FaultStates::default());
    let sources: &[&dyn Source] = &[&context.machine];
    let mut changes = Changes::of(sources);
    loop {
        if let Some(machine) = context.machine() {
            let is_replaced = || context.machine().is_none_or(|now| !Rc::ptr_eq(&now, &machine));
            tokio::select! {
                never = read_only(context, &machine) => never,
                never = kubelet_down(context, &machine) => never,
                () = until(sources, is_replaced) => continue,
            }
        }
        // An agent that cannot check for faults must not keep the node tainted.
        if context.machine.get().is_some() {
            note(context, Trigger::ReadOnly, FaultState::Clear);
            note(context, Trigger::KubeletDown, FaultState::Clear);
        }
        changes.wait(Changes::NO_LIMIT).await;
    }
}

async fn read_only(context: &Context, machine: &Machine) -> ! {
    let settings = &context.settings.faults;
    if !settings.read_only {
        note(context, Trigger::ReadOnly, FaultState::Clear);
        pending::<()>().await;
    }
    let probe = Probe::start(machine.write_targets().await, settings.hung_after);
    let (mut states, started, mut warning) =
        (probe.subscribe(), Instant::now(), LogOnce::default());
    loop {
        if states.changed().await.is_err() {
            pending::<()>().await;
        }
        let state = states.borrow_and_update().clone();
        context.metrics.observe_probe(state.latency);
        warning.note(state.warning.map_or(Ok(()), Err));
        match state.fault {
            Some(fault) => note(context, Trigger::ReadOnly, FaultState::Fault(fault)),
            None if started.elapsed() < FIRST_ROUND => {}
            None => note(context, Trigger::ReadOnly, FaultState::Clear),
        }
        let node = context.own_node();
        probe.check_logs(node.is_some_and(|node| node::has_condition(&node, DETECTOR_CONDITION)));
    }
}

async fn kubelet_down(context: &Context, machine: &Machine) -> ! {
    let Some(after) = context.settings.faults.kubelet_down_after else {
        note(context, Trigger::KubeletDown, FaultState::Clear);
        match pending::<std::convert::Infallible>().await {}
    };
    let (mut timer, mut changes) = (Timer::new(after), Changes::of(&[&context.live]));
    loop {
        let reading = match context.own_node().filter(|_| context.live.is_synced()) {
            None => Reading::Stale,
            Some(node) if node::is_ready(&node) => Reading::Ready,
            Some(_) => Reading::NotReady(machine.kubelet_state().await),
        };
        if matches!(reading, Reading::NotReady(_))
            && !context.faults.get().has(Trigger::KubeletDown)
            && let Some(unit) = machine.kubelet_unit()
            && let Ok(Ok(service)) = timeout(SYSTEMD_LIMIT, systemd::service(&unit)).await
        {
            timer.see_service(service, uptime());
        }
        note(context, Trigger::KubeletDown, timer.observe(reading, uptime()));
        match reading {
            Reading::NotReady(_) => sleep(KUBELET_POLL).await,
            Reading::Ready | Reading::Stale => changes.wait(Changes::NO_LIMIT).await,
        }
    }
}

fn note(context: &Context, trigger: Trigger, state: FaultState) {
    let mut faults = context.faults.get();
    let known = match trigger {
        Trigger::ReadOnly => &mut faults.read_only,
        _ => &mut faults.kubelet_down,
    };
    let report = |event, what: &str| context.report(event, format!("{trigger}: {what}"));
    match (&*known, &state) {
        (before, after) if before == after => return,
        // Keep the first description, so that a changing figure in it causes no API writes.
        (FaultState::Fault(_), FaultState::Fault(_)) => return,
        (_, FaultState::Fault(what)) => report(Event::FaultDetected, what),
        (FaultState::Fault(_), _) => report(Event::FaultCleared, "the fault has cleared"),
        _ => {}
    }
    context.metrics.set_fault(trigger, matches!(state, FaultState::Fault(_)));
    *known = state;
    context.faults.set(faults);
}

//! Promise 6: a release says what it did and, where it falls short, at which step and why.

use unmoor_core::engine;
use unmoor_core::model::record::{Outcome, Step, VolumeState};
use unmoor_core::model::{Trigger, VolumeId};

use crate::schedule::order;
use crate::seams::Sim;
use crate::story::{
    TIME, after, all_move, finished_within, first_of, hold, is_single, lose_disk, on_nodes,
    reasons_are, time_of, times_said, warnings, within,
};
use crate::world::{Call, Kind, KubeletState, OwnShutdown, World, seconds};

/// Of the one volume of a node that `prepare` has broken.
fn falls_short(
    trigger: Trigger,
    prepare: impl Fn(&mut World),
    (state, step, reason): (VolumeState, Step, &str),
) {
    on_nodes(trigger, is_single, within(seconds(40), prepare), |_, record| {
        let volume = &record.volumes[0];
        assert!(record.outcome == Outcome::Incomplete);
        assert!((volume.state, volume.step) == (state, Some(step)));
        assert!(volume.reason.as_deref() == Some(reason));
    });
}

fn deny(call: Call) -> impl Fn(&mut World) {
    move |world| world.broken.denied = Some(call)
}

fn deny_with_no_kubelet(call: Call) -> impl Fn(&mut World) {
    move |world| {
        world.kill_kubelet();
        deny(call)(world);
    }
}

#[test]
fn each_event_comes_once_and_in_order() {
    let events = [
        "ReleaseStarted: kubelet-down by the agent",
        "NodeClosed",
        "TookOver: stopping the kubelet",
        "TookOver: stopping pod /p0",
        "PodsStopped: 1 pod(s) stopped",
        "TookOver: unmounting v0",
        "VolumeUnmounted: v0",
        "PodsDeleted: 1 pod(s) deleted",
        "DetachRequested: v0",
        "VolumeDetached: v0",
        "ReleaseFinished",
    ];
    on_nodes(Trigger::KubeletDown, is_single, after(World::kill_kubelet), |world, _| {
        let line_of = |event| world.log.iter().position(|line| line.contains(event));
        assert!(events.iter().all(|event| times_said(world, event) == 1));
        assert!(events.map(line_of).is_sorted());
        assert!(times_said(world, "VolumeBlocked") == 0);
    });
}

#[test]
fn the_record_has_the_time_of_each_step() {
    use Step::{Close, Delete, Detach, Prove, RequestDetach, Stop, Unmount};
    let by_kubelet = [Close, Delete, Stop, Unmount, Prove, RequestDetach, Detach];
    let stopped_first = [Close, Stop, Delete, Unmount, Prove, RequestDetach, Detach];
    for (trigger, steps) in [(Trigger::Shutdown, by_kubelet), (Trigger::KubeletDown, stopped_first)]
    {
        let story = after(|world| {
            if trigger == Trigger::KubeletDown {
                world.kill_kubelet();
            }
        });
        on_nodes(trigger, all_move, story, |_, record| {
            let times = steps.map(|it| time_of(record, it));
            assert!(record.steps.len() == times.len());
            assert!(times.is_sorted());
            assert!(times[0] > 0);
            assert!(time_of(record, Stop) >= 1_000);
            assert!(times[6] == record.duration_ms);
        });
    }
}

#[test]
fn a_pod_that_cannot_be_deleted() {
    let expected = (VolumeState::Blocked, Step::Delete, "pod /p0 was not deleted: denied");
    for call in [Call::Delete, Call::FindHolders] {
        let story = |world: &mut World| {
            lose_disk(world);
            deny(call)(world);
        };
        falls_short(Trigger::ReadOnly, story, expected);
    }
}

#[test]
fn a_pod_that_cannot_be_stopped() {
    let story = |world: &mut World| {
        world.broken.runtime = true;
        deny_with_no_kubelet(Call::Terminate)(world);
    };
    let expected = (VolumeState::Blocked, Step::Stop, "pod /p0 still has processes: denied");
    falls_short(Trigger::KubeletDown, story, expected);
}

#[test]
fn a_kubelet_that_cannot_be_stopped() {
    let hang = |world: &mut World| {
        world.kubelet.state = KubeletState::Hung;
        deny(Call::StopKubelet)(world);
    };
    let reason = "pod /p0 must stop before its deletion, and the kubelet was not stopped: denied";
    falls_short(Trigger::KubeletDown, hang, (VolumeState::Blocked, Step::Stop, reason));
}

#[test]
fn a_kubelet_whose_own_shutdown_outlasts_the_deadline() {
    let is_kept = |world: &World| matches!(&world.pods[..], [pod] if pod.kind == Kind::Bare);
    let story = within(seconds(40), |world| {
        world.kubelet.own_shutdown = OwnShutdown::UnderWay;
        (world.pods[0].object.grace, world.pods[0].exits_after) = (seconds(600), None);
    });
    on_nodes(Trigger::Shutdown, is_kept, story, |_, record| {
        let reason = record.volumes[0].reason.as_deref();
        assert!(reason == Some("the kubelet's own shutdown has not stopped pod /p0 yet"));
    });
}

#[test]
fn a_volume_that_cannot_be_unmounted() {
    let expected = (VolumeState::Blocked, Step::Unmount, "still mounted at /mount");
    falls_short(Trigger::KubeletDown, deny_with_no_kubelet(Call::TearDown), expected);
}

#[test]
fn a_call_that_is_under_way_at_the_deadline() {
    for (call, reason) in [
        (Call::TearDown, "its teardown did not finish in time"),
        (Call::Scan, "not unmounted in time"),
    ] {
        let story = within(seconds(8), |world| {
            world.kill_kubelet();
            world.broken.hung = Some(call);
        });
        on_nodes(Trigger::Shutdown, is_single, story, |_, record| {
            assert!(reasons_are(record, reason));
        });
    }
}

#[test]
fn only_pods_whose_turn_it_is_are_counted() {
    let one_of_each = |world: &World| {
        let kinds = [Kind::Managed, Kind::Bare, Kind::Storage];
        world.pods.len() == 3
            && !(0..3).any(|pod| world.shares_a_volume(pod))
            && kinds.iter().all(|kind| first_of(world, *kind).is_some())
    };
    on_nodes(Trigger::Shutdown, one_of_each, after(|_| ()), |world, _| {
        let counts =
            ["1 pod(s) deleted", "1 pod(s) stopped", "2 pod(s) deleted", "2 pod(s) stopped"];
        assert!(counts.iter().all(|count| times_said(world, count) == 1));
        assert!(times_said(world, "pod(s)") == 4);
    });
}

#[test]
fn a_dry_run_calls_no_volume_blocked_that_stays() {
    let story = async |sim: &Sim| {
        let order = engine::Order { dry_run: true, ..order(sim, TIME) };
        engine::run(order, sim, sim, sim, std::future::pending()).await
    };
    let is_kept = |world: &World| matches!(&world.pods[..], [pod] if pod.kind == Kind::Bare);
    on_nodes(Trigger::Shutdown, is_kept, story, |world, record| {
        assert!(record.count(VolumeState::Kept) == world.pods[0].volumes.len());
        assert!(record.duration_ms < 1_000);
    });
}

#[test]
fn a_volume_that_cannot_be_scanned() {
    let expected = (VolumeState::Blocked, Step::Prove, "it could not be inspected: denied");
    falls_short(Trigger::KubeletDown, deny_with_no_kubelet(Call::Scan), expected);
}

#[test]
fn a_detach_that_cannot_be_requested() {
    let reason = "a pod that uses it is not gone yet: denied";
    for call in [Call::ForceDelete, Call::RemoveFromVolumesInUse] {
        let expected = (VolumeState::Unmounted, Step::RequestDetach, reason);
        falls_short(Trigger::KubeletDown, deny_with_no_kubelet(call), expected);
    }
}

#[test]
fn a_detach_that_does_not_end() {
    let expected = (VolumeState::Unmounted, Step::Detach, "the detach did not finish in time");
    falls_short(Trigger::Shutdown, |world| world.broken.backend = true, expected);
}

#[test]
fn an_api_server_that_is_lost() {
    let reason = "the API server does not answer: refused";
    let expected = (VolumeState::Unmounted, Step::RequestDetach, reason);
    falls_short(Trigger::Shutdown, |world| world.broken.api = true, expected);
}

#[test]
fn a_host_that_cannot_be_read_is_never_called_released() {
    let is_empty = |world: &World| world.pods.is_empty() && world.volumes.is_empty();
    on_nodes(Trigger::Shutdown, is_empty, after(deny(Call::ReadHost)), |_, record| {
        assert!(record.outcome == Outcome::Incomplete);
        assert!(record.notes == ["the host could not be read: denied"]);
        assert!((8_000..9_000).contains(&record.duration_ms));
    });
}

#[test]
fn a_taint_that_is_refused_is_noted_and_waited_for_only_briefly() {
    on_nodes(Trigger::Shutdown, all_move, after(deny(Call::Taint)), |world, record| {
        assert!(warnings(record) == ["the node could not be tainted: denied"]);
        assert!((3_000..4_000).contains(&time_of(record, Step::Delete)));
        finished_within(8)(world, record);
    });
}

#[test]
fn a_shutdown_names_data_at_risk_even_with_no_volume_to_release() {
    let risk = "Longhorn volume db has its only healthy replica here";
    let story = after(|world| world.data_at_risk = Some(VolumeId::longhorn("db")));
    let has_no_volume = |world: &World| world.volumes.is_empty();
    on_nodes(Trigger::Shutdown, has_no_volume, story, |world, record| {
        assert!(record.notes == [risk]);
        assert!(times_said(world, &format!("DataAtRisk: {risk}")) == 1);
    });
}

#[test]
fn the_gauge_counts_a_volume_that_is_held_or_busy() {
    let claim: fn(&mut World) = |world| world.volumes[0].is_claimed = true;
    for prepare in [claim, |world| hold(world, false)] {
        on_nodes(Trigger::ReadOnly, all_move, within(seconds(40), prepare), |world, _| {
            assert!(world.blocked == 1);
            assert!(times_said(world, "VolumeBlocked: v0") == 1);
        });
    }
    on_nodes(Trigger::ReadOnly, all_move, after(|_| ()), |world, _| {
        assert!(world.blocked == 0);
    });
}

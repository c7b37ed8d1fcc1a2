//! A shutdown on a node whose kubelet is slow to stop a sandbox.

use std::future::pending;
use std::time::Duration;

use tokio::time::sleep;
use unmoor_core::engine;
use unmoor_core::model::record::Outcome;
use unmoor_core::model::{Record, Trigger};

use crate::schedule::{order, release, release_until, simulate};
use crate::seams::{Flaw, Sim};
use crate::story::{
    TIME, after, all_move, calls, finished_within, hold, is_single, on_nodes, said, times_said,
};
use crate::world::{Call, KubeletState, World, seconds};

fn with_slow_sandboxes(world: &mut World, takes: u64) {
    world.kubelet.acknowledges = true;
    world.pods.iter_mut().for_each(|pod| pod.sandbox_stops_after = seconds(takes));
}

fn has_path(record: &Record, start: &str) -> bool {
    matches!(&record.notes[..], [note] if note.starts_with(start))
}

async fn until(sim: &Sim, line: &str) {
    while !said(&sim.world.borrow(), line) {
        sleep(Duration::from_millis(5)).await;
    }
}

#[test]
fn volumes_are_detached_while_the_sandboxes_still_run() {
    let story = after(|world| with_slow_sandboxes(world, 60));
    on_nodes(Trigger::Shutdown, all_move, story, |world, record| {
        finished_within(4)(world, record);
        assert!(world.pods.iter().all(|pod| pod.sandbox && pod.hook_ran));
        assert!(!said(world, "TookOver"));
        assert!(has_path(record, "fast path: v"));
    });
}

#[test]
fn a_slow_driver_or_backend_is_no_reason_to_stop_the_kubelet() {
    let story = async |sim: &Sim| {
        {
            let world = &mut *sim.world.borrow_mut();
            with_slow_sandboxes(world, 120);
            (world.broken.unstage_takes, world.broken.backend) = (seconds(20), true);
        }
        let recover = async {
            sleep(seconds(50)).await;
            sim.world.borrow_mut().broken.backend = false;
        };
        tokio::join!(release(sim, TIME), recover).0
    };
    on_nodes(Trigger::Shutdown, all_move, story, |world, record| {
        finished_within(52)(world, record);
        assert!(!said(world, "TookOver"));
    });
}

#[test]
fn each_obstacle_leaves_the_volume_to_the_kubelet_and_is_named() {
    type Obstacle = fn(&mut World);
    // One that is unmoor's to delete would be stopped first.
    let is_tolerant_and_deleted = |world: &mut World| {
        let pod = &mut world.pods[0].object;
        (pod.tolerates_our_taint, pod.deleting) = (true, Some(seconds(30)));
    };
    let obstacles: [(Obstacle, &str); 6] = [
        (|world| world.kubelet.acknowledges = false, "the kubelet reports no observedGeneration"),
        (|world| world.volumes[0].republishes = true, "it republishes"),
        (|world| world.broken.denied = Some(Call::CheckMounts), "denied"),
        (|world| world.kubelet.started = 2, "the kubelet has not run since before"),
        (is_tolerant_and_deleted, "the pod's successor"),
        (|world| world.broken.denied = Some(Call::TearDown), "the teardown ahead of the kubelet"),
    ];
    for (obstacle, why) in obstacles {
        let story = after(|world| {
            with_slow_sandboxes(world, 5);
            obstacle(world);
        });
        on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
            finished_within(10)(world, record);
            assert!(!said(world, "tear "));
            let may_return = world.pods[0].object.tolerates_our_taint;
            assert_eq!(times_said(world, "TookOver"), usize::from(may_return), "of the kubelet");
            assert!(has_path(record, &format!("ordinary path ({why}")));
        });
    }
}

/// The kubelet's status update has to fall between the removal and the controller's next look, which
/// few random schedules arrange.
#[test]
fn an_engine_that_removes_a_name_only_once_is_caught() {
    let violations = |flaw| {
        let of_node = |seed| {
            let story = after(|world| {
                with_slow_sandboxes(world, 60);
                world.controller_period = seconds(3);
                world.kubelet.next_status = Duration::from_millis(2600);
            });
            simulate(seed, Trigger::Shutdown, flaw, story).1.borrow().violations.clone()
        };
        (0..20).flat_map(of_node).collect::<Vec<_>>()
    };
    assert_eq!(violations(None), [""; 0]);
    let caught = violations(Some(Flaw::RemovesNameOnce));
    assert!(caught.iter().any(|it| it.contains("still in volumesInUse")), "{caught:?}");
}

#[test]
fn udev_is_waited_for_in_silence_but_not_for_ever() {
    for (reads_for, is_named) in [(4, false), (30, true)] {
        let story = async |sim: &Sim| {
            with_slow_sandboxes(&mut sim.world.borrow_mut(), 60);
            sim.world.borrow_mut().holder = "(udev-worker)";
            let read = async {
                until(sim, "PodsStopped").await;
                hold(&mut sim.world.borrow_mut(), false);
                sleep(seconds(reads_for)).await;
                sim.world.borrow_mut().volumes[0].outsider = None;
            };
            tokio::join!(release(sim, TIME), read).0
        };
        on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
            finished_within(reads_for + 6)(world, record);
            assert!(said(world, "VolumeBlocked") == is_named);
            assert!(said(world, "TookOver") == is_named);
        });
    }
}

#[test]
fn it_waits_for_the_taint() {
    let story = after(|world| {
        with_slow_sandboxes(world, 5);
        world.broken.denied = Some(Call::Taint);
    });
    on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
        finished_within(13)(world, record);
        assert!(calls(world, Call::TearDown).is_empty());
    });
}

#[test]
fn teardowns_that_end_together_share_one_scan() {
    let story = after(|world| with_slow_sandboxes(world, 60));
    let is_one_pod = |world: &World| all_move(world) && world.pods.len() == 1;
    let scans = std::cell::RefCell::new(Vec::new());
    on_nodes(Trigger::Shutdown, is_one_pod, story, |world, record| {
        scans.borrow_mut().push(calls(world, Call::Scan).len());
        finished_within(4)(world, record);
    });
    let shared = scans.borrow().iter().filter(|count| **count == 1).count();
    assert!(shared > 10, "{scans:?}");
}

#[test]
fn teardowns_that_follow_each_other_share_one_scan_unless_it_means_a_long_wait() {
    let has_three = |world: &World| all_move(world) && world.volumes.len() == 3;
    for (search_ms, apart_ms, scans) in [(450, 300, 1), (450, 900, 3), (950, 700, 2)] {
        let story = after(|world| {
            with_slow_sandboxes(world, 60);
            world.broken.search_takes = Duration::from_millis(search_ms);
            world.broken.teardowns_apart = Duration::from_millis(apart_ms);
        });
        on_nodes(Trigger::Shutdown, has_three, story, |world, record| {
            finished_within(8)(world, record);
            assert!(calls(world, Call::Scan).len() == scans);
        });
    }
}

#[test]
fn it_can_be_turned_off() {
    let story = async |sim: &Sim| {
        with_slow_sandboxes(&mut sim.world.borrow_mut(), 5);
        let order = engine::Order { fast_path: false, ..order(sim, TIME) };
        engine::run(order, sim, sim, sim, pending()).await
    };
    on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
        finished_within(10)(world, record);
        assert!([Call::TearDown, Call::CheckMounts].iter().all(|it| calls(world, *it).is_empty()));
        assert!(record.notes == ["ordinary path (fastPath is false): v0"]);
    });
}

#[test]
fn a_kubelet_that_restarts_before_the_pod_has_gone_is_stopped_before_the_detach() {
    for moment in ["went ahead", "VolumeUnmounted"] {
        let story = async |sim: &Sim| {
            with_slow_sandboxes(&mut sim.world.borrow_mut(), 60);
            let restart = async {
                until(sim, moment).await;
                let world = &mut *sim.world.borrow_mut();
                world.kill_kubelet();
                world.kubelet.state = KubeletState::Running;
                world.tick();
            };
            tokio::join!(release(sim, TIME), restart).0
        };
        on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
            finished_within(8)(world, record);
            assert!(
                calls(world, Call::StopKubelet)[0] < calls(world, Call::RemoveFromVolumesInUse)[0]
            );
            assert!(has_path(record, "ordinary path (the kubelet has not run since"));
        });
    }
}

/// Random schedules arrange this about once in 200,000.
#[test]
fn a_volume_that_a_new_kubelet_mounts_and_unstages_between_two_readings_is_scanned_again() {
    let story = async |sim: &Sim| {
        with_slow_sandboxes(&mut sim.world.borrow_mut(), 60);
        let remount = async {
            until(sim, "VolumeUnmounted").await;
            let world = &mut *sim.world.borrow_mut();
            world.kill_kubelet();
            (world.kubelet.state, world.broken.write_back_takes) =
                (KubeletState::Running, seconds(10));
            world.tick();
            world.mount(0, 0, true);
            world.pods[0].sandbox = false;
            (0..3).for_each(|_| world.tick());
            assert!(world.volumes[0].is_busy() && !world.volumes[0].stage_dir);
        };
        tokio::join!(release(sim, TIME), remount).0
    };
    on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
        finished_within(20)(world, record);
        assert!(record.duration_ms > 10_000);
    });
}

#[test]
fn a_shutdown_that_is_called_off_ends_once_the_kubelet_has_caught_up() {
    let story = async |sim: &Sim| {
        with_slow_sandboxes(&mut sim.world.borrow_mut(), 4);
        release_until(sim, TIME, until(sim, "went ahead")).await
    };
    on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
        assert!(record.outcome == Outcome::Cancelled);
        assert!(!world.volumes[0].stage_dir);
        assert!(record.duration_ms < 8_000);
    });
}

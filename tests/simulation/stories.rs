//! One fault at a time, over many nodes: what the engine must achieve, and not only avoid.

use std::time::Duration;

use tokio::time::sleep;
use unmoor_core::engine;
use unmoor_core::model::record::{Outcome, Step, VolumeState};
use unmoor_core::model::{Attachment, Trigger};

use crate::schedule::{order, release, release_until};
use crate::seams::Sim;
use crate::story::{
    TIME, after, all_move, calls, finished_within, hold, is_single, lose_disk, on_nodes,
    reasons_are, said, stops, warnings,
};
use crate::world::{Call, Kind, World, seconds};

#[test]
fn a_healthy_kubelet_is_left_to_do_its_work() {
    on_nodes(
        Trigger::Shutdown,
        all_move,
        async |sim| release(sim, TIME).await,
        |world, record| {
            finished_within(4)(world, record);
            assert!(!said(world, "TookOver"));
        },
    );
}

#[test]
fn an_empty_node_is_not_delayed_even_with_no_api_server() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().broken.api = true;
        release(sim, TIME).await
    };
    on_nodes(
        Trigger::Shutdown,
        |world| world.volumes.is_empty(),
        story,
        |_, record| {
            assert!(record.outcome == Outcome::Released);
            assert!(record.duration_ms <= 1_200);
        },
    );
}

#[test]
fn a_dead_kubelet_is_not_waited_for() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().kill_kubelet();
        release(sim, TIME).await
    };
    on_nodes(Trigger::KubeletDown, all_move, story, finished_within(4));
}

#[test]
fn on_a_read_only_disk_the_kubelet_is_waited_for_only_until_the_writers_have_exited() {
    on_nodes(Trigger::ReadOnly, all_move, after(lose_disk), |world, record| {
        finished_within(5)(world, record);
        assert!(!world.kubelet.unit_stopped);
        assert!(world.pods.iter().all(|pod| pod.hook_ran));
    });
}

#[test]
fn on_a_read_only_disk_the_kubelet_stays_for_a_pod_that_is_deleted_late() {
    let fits =
        |world: &World| all_move(world) && world.pods.len() > 1 && world.users(0).count() == 1;
    let story = async |sim: &Sim| {
        lose_disk(&mut sim.world.borrow_mut());
        hold(&mut sim.world.borrow_mut(), true);
        let let_go = async {
            sleep(seconds(20)).await;
            sim.world.borrow_mut().volumes[0].outsider = None;
        };
        tokio::join!(release(sim, TIME), let_go).0
    };
    on_nodes(Trigger::ReadOnly, fits, story, |world, record| {
        finished_within(27)(world, record);
        assert!(!world.kubelet.unit_stopped);
        assert!(world.pods[0].hook_ran);
    });
}

#[test]
fn a_hung_runtime_and_a_dead_driver_cost_little_more_than_one_stall_timeout() {
    let story = async |sim: &Sim| {
        {
            let broken = &mut sim.world.borrow_mut().broken;
            (broken.runtime, broken.driver) = (true, true);
        }
        release(sim, TIME).await
    };
    on_nodes(Trigger::Shutdown, all_move, story, finished_within(16));
}

#[test]
fn a_stubborn_pod_is_killed_in_time_to_detach() {
    let story = async |sim: &Sim| {
        {
            let pod = &mut sim.world.borrow_mut().pods[0];
            (pod.exits_after, pod.object.grace) = (None, seconds(600));
        }
        sim.world.borrow_mut().update_view();
        release(sim, seconds(25)).await
    };
    on_nodes(Trigger::Shutdown, all_move, story, finished_within(20));
}

#[test]
fn with_no_api_server_everything_is_unmounted_after_a_short_wait() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().broken.api = true;
        release(sim, TIME).await
    };
    on_nodes(
        Trigger::Shutdown,
        |world| !world.volumes.is_empty(),
        story,
        |world, record| {
            assert!(world.volumes.iter().all(|volume| volume.mounts() == 0));
            assert!(record.duration_ms <= 16_000);
        },
    );
}

#[test]
fn a_hung_backend_is_waited_for_until_the_deadline_and_named() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().broken.backend = true;
        release(sim, seconds(40)).await
    };
    on_nodes(Trigger::Shutdown, all_move, story, |_, record| {
        assert!(record.duration_ms == 40_000);
        assert!(
            record.volumes.iter().all(|v| v.step == Some(Step::Detach) && v.attachment.is_some())
        );
    });
}

#[test]
fn a_missing_controller_manager_is_not_waited_for() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().broken.controller = true;
        release(sim, TIME).await
    };
    on_nodes(Trigger::Shutdown, all_move, story, |_, record| {
        assert!(record.duration_ms <= 15_000);
        assert!(record.count(VolumeState::Unmounted) == record.volumes.len());
    });
}

#[test]
fn a_held_volume_names_its_holder_and_keeps_its_pods() {
    let story = async |sim: &Sim| {
        hold(&mut sim.world.borrow_mut(), true);
        release(sim, seconds(40)).await
    };
    on_nodes(Trigger::ReadOnly, all_move, story, |world, record| {
        let reason = record.volumes[0].reason.as_deref();
        assert!(reason == Some("held by backup (pid 7, open file)"));
        assert!(world.pods[0].writes);
    });
}

#[test]
fn a_shutdown_ends_a_holder() {
    let story = async |sim: &Sim| {
        hold(&mut sim.world.borrow_mut(), true);
        release(sim, TIME).await
    };
    on_nodes(Trigger::Shutdown, all_move, story, finished_within(16));
}

#[test]
fn storage_pods_are_signalled_only_when_the_rest_is_unmounted() {
    let has = |world: &World, kind| world.pods.iter().any(|pod| pod.kind == kind && pod.in_api);
    let fits = |world: &World| {
        [Kind::Storage, Kind::Bare, Kind::Managed].map(|k| has(world, k)) == [true; 3]
    };
    let story = async |sim: &Sim| {
        let watch = async {
            loop {
                sleep(Duration::from_millis(10)).await;
                let world = &mut *sim.world.borrow_mut();
                let (servers, others): (Vec<_>, Vec<_>) =
                    world.pods.iter().partition(|pod| pod.kind == Kind::Storage);
                let mut theirs =
                    others.iter().filter(|pod| pod.in_api).flat_map(|pod| &pod.volumes);
                let too_early = servers.iter().any(|pod| pod.signalled.is_some())
                    && theirs.any(|volume| world.volumes[*volume].mounts() > 0);
                world.require(!too_early, 3, || "a storage pod was stopped under a client".into());
            }
        };
        tokio::select! { record = release(sim, TIME) => record, never = watch => never }
    };
    on_nodes(Trigger::Shutdown, fits, story, finished_within(20));
}

#[test]
fn a_request_finishes_only_what_was_evicted() {
    let fits = |world: &World| all_move(world) && world.pods.len() > 1;
    let story = async |sim: &Sim| {
        {
            let world = &mut *sim.world.borrow_mut();
            world.kill_kubelet();
            world.pods[0].object.deleting = Some(seconds(30));
        }
        release(sim, TIME).await
    };
    on_nodes(Trigger::Request, fits, story, |world, _| {
        assert!(!world.pods[0].in_api);
        assert!(world.pods[1..].iter().all(|pod| pod.in_api && pod.writes));
    });
}

#[test]
fn a_cancelled_release_starts_nothing_new() {
    let story = async |sim: &Sim| release_until(sim, TIME, async {}).await;
    on_nodes(Trigger::Shutdown, all_move, story, |world, record| {
        assert!(record.outcome == Outcome::Cancelled);
        assert!(!said(world, "delete"));
    });
}

#[test]
fn a_dry_run_changes_nothing_and_records_the_plan() {
    let story = async |sim: &Sim| {
        let order = engine::Order { dry_run: true, ..order(sim, TIME) };
        engine::run(order, sim, sim, sim, std::future::pending()).await
    };
    on_nodes(Trigger::Shutdown, all_move, story, |world, record| {
        assert!(record.count(VolumeState::WouldRelease) == world.volumes.len());
        assert!(world.tainted.is_none());
        assert!(world.pods.iter().all(|pod| pod.object.deleting.is_none() && pod.writes));
    });
}

#[test]
fn write_back_after_the_unmount_is_waited_for() {
    let story = after(|world| {
        world.kill_kubelet();
        world.broken.write_back_takes = seconds(20);
    });
    on_nodes(Trigger::KubeletDown, all_move, story, |world, record| {
        finished_within(30)(world, record);
        assert!(record.duration_ms > 20_000);
    });
}

#[test]
fn a_device_that_stays_busy_is_blocked_and_holds_up_no_other() {
    let story = after(|world| {
        world.kill_kubelet();
        world.volumes[0].is_claimed = true;
    });
    on_nodes(Trigger::KubeletDown, all_move, story, |world, record| {
        let shares_a_pod = |index| world.users(index).any(|(_, pod)| pod.volumes.contains(&0));
        let blocked = record.volumes.iter().find(|volume| volume.name == "v0").unwrap();
        assert!(
            (blocked.state, blocked.reason.as_deref())
                == (VolumeState::Blocked, Some("it is busy"))
        );
        assert!(!world.volumes[0].offered);
        assert!(
            (1..world.volumes.len())
                .all(|it| shares_a_pod(it) || world.volumes[it].attachment == Attachment::Gone)
        );
    });
}

#[test]
fn a_shutdown_stops_a_kubelet_that_would_give_up_a_busy_device() {
    let story = after(|world| {
        (world.kubelet.acknowledges, world.volumes[0].is_claimed) = (true, true);
        world.pods[0].sandbox_stops_after = seconds(3);
    });
    on_nodes(Trigger::Shutdown, is_single, story, |world, record| {
        assert!(world.volumes[0].attachment == Attachment::Attached);
        assert!(record.volumes[0].state == VolumeState::Blocked);
    });
}

#[test]
fn a_kubelet_that_someone_starts_gets_time_to_end_its_fault() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().kill_kubelet();
        stops(&mut sim.world.borrow_mut(), 0, 60, None);
        sim.world.borrow_mut().update_view();
        let mend = async {
            sleep(seconds(5)).await;
            sim.world.borrow_mut().start_kubelet();
            sleep(seconds(20)).await;
        };
        release_until(sim, TIME, mend).await
    };
    on_nodes(Trigger::KubeletDown, is_single, story, |world, _| {
        assert!(calls(world, Call::StopKubelet).len() == 1);
        assert!(world.pods[0].object.deleting.is_none());
    });
}

#[test]
fn a_scan_that_is_slower_than_its_first_limit_gets_more_time() {
    let story = after(|world| world.broken.scan_takes = seconds(15));
    on_nodes(Trigger::Shutdown, all_move, story, finished_within(120));
}

#[test]
fn a_lost_attacher_is_named_and_not_waited_for() {
    on_nodes(
        Trigger::Shutdown,
        all_move,
        after(|world| world.broken.attacher = true),
        |_, record| {
            assert!(record.outcome == Outcome::Incomplete);
            assert!(reasons_are(record, "its attacher has stopped"));
            assert!((8_000..25_000).contains(&record.duration_ms));
        },
    );
}

#[test]
fn a_shutdown_reads_a_budget_before_it_breaches_it() {
    on_nodes(
        Trigger::Shutdown,
        all_move,
        after(|world| world.budget = Some(0)),
        |world, record| {
            let pods = Vec::from_iter(world.pods.iter().map(|pod| &*pod.object.name)).join(", ");
            let note = format!("disruption budget /all allows 0 of these to go: {pods}");
            finished_within(15)(world, record);
            assert!(warnings(record) == [note]);
        },
    );
}

#[test]
fn a_full_node_takes_at_most_twice_as_long_as_a_small_one() {
    let slowest = |fits: fn(&World) -> bool| {
        let slowest = std::cell::Cell::new(0);
        on_nodes(Trigger::KubeletDown, fits, after(World::kill_kubelet), |world, record| {
            slowest.set(slowest.get().max(record.duration_ms));
            finished_within(15)(world, record);
        });
        slowest.get()
    };
    let small = slowest(|world| (1..=3).contains(&world.pods.len()));
    let full = slowest(|world| world.pods.len() > 15);
    assert!(full <= 2 * small, "{full} ms against {small} ms");
}

//! A release at a cloud's notice: the node is still up, and has a deadline.

use tokio::time::sleep;
use unmoor_core::model::Trigger::Notice;
use unmoor_core::model::record::{Outcome, VolumeState};
use unmoor_core::model::{Fate, Record};

use crate::schedule::{release_until, require_finished};
use crate::seams::Sim;
use crate::story::{
    all_move, calls, finished_within, first_of, is_pair, is_single, on_nodes, said, stops, within,
};
use crate::world::{Call, Kind, World, seconds};

/// With EC2's two minutes.
fn after(prepare: impl Fn(&mut World)) -> impl AsyncFn(&Sim) -> Record {
    within(seconds(120), prepare)
}

/// In seconds since the release began.
fn deletions(world: &World) -> Vec<u64> {
    let mut times = Vec::from_iter(
        world.pods.iter().filter_map(|pod| Some((pod.deleted_at? - world.start).as_secs())),
    );
    times.sort_unstable();
    times
}

#[test]
fn the_volumes_move_and_the_pods_that_stay_serve_on() {
    let has_kept_pod = |world: &World| first_of(world, Kind::Pinned).is_some();
    on_nodes(Notice, has_kept_pod, after(|_| ()), |world, record| {
        finished_within(30)(world, record);
        assert!(world.pods.iter().all(|pod| pod.kind != Kind::Pinned || pod.writes));
    });
}

#[test]
fn grace_is_cut_only_where_it_would_outlast_the_notice() {
    for (grace, least, most) in [(80, 80, 95), (600, 85, 110)] {
        on_nodes(
            Notice,
            is_single,
            after(move |world| stops(world, 0, grace, None)),
            |world, record| {
                finished_within(most)(world, record);
                assert!(record.duration_ms >= least * 1000);
            },
        );
    }
}

#[test]
fn a_pod_waits_for_its_budget_until_it_would_lose_grace() {
    let story = after(|world| {
        world.budget = Some(1);
        (0..2).for_each(|pod| stops(world, pod, 30, Some(29)));
    });
    on_nodes(Notice, is_pair, story, |world, record| {
        require_finished(world, record);
        assert!(matches!(deletions(world)[..], [0..=2, 55..=59]), "{:?}", deletions(world));
        assert!(world.pods.iter().all(|pod| !pod.was_killed));
        assert!(matches!(&record.notes[..], [note] if note.contains("budget /all allows no more")));
    });
}

#[test]
fn a_pod_goes_as_soon_as_its_budget_allows() {
    let story = async |sim: &Sim| {
        let recover = async {
            sleep(seconds(20)).await;
            sim.world.borrow_mut().budget = Some(1);
        };
        let release = after(|world| world.budget = Some(0));
        tokio::join!(release(sim), recover).0
    };
    on_nodes(Notice, is_single, story, |world, record| {
        require_finished(world, record);
        assert!(matches!(deletions(world)[..], [20..=23]) && !said(world, "BudgetBreached"));
    });
}

#[test]
fn a_budget_that_cannot_be_read_is_waited_for_and_named() {
    let story = after(|world| world.broken.denied = Some(Call::CheckBudgets));
    on_nodes(Notice, is_single, story, |world, record| {
        require_finished(world, record);
        assert!(deletions(world)[0] >= 55 && said(world, "cannot be read: denied"));
    });
}

#[test]
fn a_withdrawal_spares_the_pod_that_was_waiting() {
    let story = async |sim: &Sim| {
        sim.world.borrow_mut().budget = Some(0);
        release_until(sim, seconds(120), sleep(seconds(20))).await
    };
    on_nodes(Notice, is_single, story, |world, record| {
        assert_eq!(
            (record.outcome, record.volumes[0].state),
            (Outcome::Cancelled, VolumeState::Blocked)
        );
        assert!(record.volumes[0].reason.as_ref().unwrap().contains("allows no more"));
        assert!(world.pods[0].writes && deletions(world).is_empty());
    });
}

#[test]
fn a_takeover_that_follows_a_long_wait_is_not_taken_for_a_stall() {
    let story = after(|world| {
        world.budget = Some(0);
        (0..2).for_each(|pod| stops(world, pod, 10 - 5 * pod as u64, Some(1)));
        world.kill_kubelet();
    });
    on_nodes(Notice, is_pair, story, require_finished);
}

/// As by aws-node-termination-handler or Karpenter.
#[test]
fn a_drain_that_is_under_way_is_finished_in_time_and_asks_no_budget() {
    let story = after(|world| {
        world.budget = Some(0);
        stops(world, 0, 600, None);
        world.pods[0].object.deleting = Some(seconds(600));
    });
    on_nodes(Notice, is_single, story, |world, record| {
        finished_within(110)(world, record);
        assert!(calls(world, Call::CheckBudgets).is_empty());
    });
}

#[test]
fn data_on_the_host_keeps_a_pod_unless_the_machine_is_deleted() {
    for (fate, outcome) in
        [(Fate::PowerOff, Outcome::Incomplete), (Fate::Termination, Outcome::Released)]
    {
        let story = after(move |world| {
            world.fate = fate;
            world.pods[0].object.local.host_paths = vec!["/data".into()];
        });
        on_nodes(Notice, is_single, story, |world, record| {
            assert_eq!((record.outcome, world.pods[0].writes), (outcome, fate == Fate::PowerOff));
        });
    }
}

#[test]
fn a_pod_that_would_not_start_elsewhere_serves_until_the_shutdown() {
    type Reason = fn(&mut World);
    // No other node can be read here, so each pod may have nowhere to go.
    let reasons: [Reason; 2] = [
        |world| world.fate = Fate::Reboot,
        |world| world.pods.iter_mut().for_each(|pod| pod.object.tolerates_our_taint = true),
    ];
    for reason in reasons {
        on_nodes(Notice, all_move, after(reason), |world, record| {
            assert!(world.pods.iter().all(|pod| pod.writes && pod.object.deleting.is_none()));
            assert!(calls(world, Call::StopKubelet).is_empty() && record.duration_ms < 5000);
        });
    }
}

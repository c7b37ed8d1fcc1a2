//! The real engine under a simulated clock, against a model of the node and of the cluster around
//! it, with seeded faults at every step.
//!
//! `SCHEDULES=1000000 cargo simulate` runs more schedules, optimized, and `SEED=7` replays one.
//! With both, the schedules begin at that seed.

mod attachments;
mod cluster_stories;
mod fast_path;
mod kubernetes;
mod longhorn;
mod notices;
mod pace;
mod patience;
mod power;
mod reports;
mod schedule;
mod seams;
mod stories;
mod story;
mod successors;
mod workloads;
mod world;

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use schedule::{run_schedule, run_schedule_of};
use seams::Flaw;
use unmoor_core::model::Trigger;
use world::World;

/// A schedule would spend a quarter of its time in the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

/// The lowest seed that `fails`, among the usual count of them unless the environment says otherwise.
fn first_failure(usual: u64, fails: impl Fn(u64) -> bool + Sync) -> Option<u64> {
    let (first, count) = setting("SEED").map_or((0, usual), |seed| (seed, 1));
    let seeds = first..first.saturating_add(setting("SCHEDULES").unwrap_or(count));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let search =
        &|offset: usize| seeds.clone().skip(offset).step_by(threads).find(|seed| fails(*seed));
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|n| scope.spawn(move || search(n))).collect();
        workers.into_iter().filter_map(|worker| worker.join().unwrap()).min()
    })
}

fn keep_the_promises(usual: u64, run: impl Fn(u64) -> Rc<RefCell<World>> + Sync) {
    if let Some(seed) = first_failure(usual, |seed| !run(seed).borrow().violations.is_empty()) {
        let world = run(seed);
        let world = world.borrow();
        println!("{}\n{}", world.log.join("\n"), world.describe());
        panic!("SEED={seed} breaks {}", world.violations[0]);
    }
}

#[test]
fn every_schedule_keeps_the_promises() {
    keep_the_promises(2_000, |seed| run_schedule(seed, None));
}

#[test]
fn every_schedule_of_a_notice_keeps_the_promises() {
    keep_the_promises(500, |seed| {
        run_schedule_of(Trigger::Notice, seed, Rng::with_seed(!seed), None)
    });
}

#[test]
fn the_rare_schedules_that_once_broke_a_promise_hold() {
    for (seed, what) in [
        (8761, "a pod comes back before the taint has landed"),
        (8764, "someone else deletes a pod that tolerates the taint"),
        (18085, "an overtaken pod shares a volume with one that stops first"),
        (34006, "a leftover directory makes a volume look kept"),
        (55360, "the kubelet returns to a pod whose sharer has left"),
    ] {
        assert_eq!(run_schedule(seed, None).borrow().violations, [""; 0], "{what}");
    }
}

/// A kubelet restarts a container and dies, all between two readings of the host.
#[test]
fn a_container_that_is_restarted_unseen_gets_its_own_grace() {
    for seed in [289448, 350101] {
        assert_eq!(run_schedule(seed, None).borrow().violations, [""; 0]);
        let blind = run_schedule(seed, Some(Flaw::IgnoresNewContainers));
        assert!(
            blind.borrow().violations.iter().any(|it| it.contains("before its grace")),
            "{seed}"
        );
    }
}

#[test]
fn an_engine_that_drops_any_one_condition_is_caught() {
    for (flaw, broken) in [
        (Flaw::SkipsProof, "promise 1"),
        (Flaw::TrustsAnyDeletion, "was unmounted under a pod"),
        (Flaw::IgnoresContainers, "was unmounted under a pod"),
        (Flaw::IgnoresEarlierRestart, "promise 1"),
        (Flaw::IgnoresRepublish, "promise 1"),
        (Flaw::IgnoresRestart, "promise 1"),
        (Flaw::BypassesDriver, "promise 9"),
        (Flaw::IgnoresSingleWriter, "two nodes write to"),
        (Flaw::TrustsLonghornsAttachment, "the record misleads"),
    ] {
        let breaks_it = |seed: &u64| {
            run_schedule(*seed, Some(flaw)).borrow().violations.iter().any(|it| it.contains(broken))
        };
        let seed = (0..5_000).find(breaks_it).unwrap_or_else(|| panic!("{flaw:?} got through"));
        println!("{flaw:?} is caught at seed {seed}");
        assert_eq!(run_schedule(seed, None).borrow().violations, [""; 0]);
    }
}

#[test]
fn a_seed_replays_the_same_schedule() {
    for seed in 0..10 {
        assert_eq!(run_schedule(seed, None).borrow().log, run_schedule(seed, None).borrow().log);
    }
}

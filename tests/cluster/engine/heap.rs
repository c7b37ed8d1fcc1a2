//! Memory does not grow from release to release.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use serde_json::json;
use unmoor::model::Trigger;
use unmoor::telemetry::Metrics;

use super::machine::{Agent, Machine};
use super::release::assert_released;
use super::stage::{Stage, run};

const RELEASES: usize = 40;
/// By then the caches and the connection's buffers have their size.
const WARM_UP: usize = 10;
const VOLUMES: usize = 2;

thread_local! {
    /// What this thread has allocated and not freed. The agent runs on the test's thread.
    static IN_USE: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator, and the count allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get() + layout.size().cast_signed());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get() - layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_heap_does_not_grow_from_release_to_release() {
    run(async {
        let stage = Stage::shared().await;
        let agent = Agent::start(stage.add_agent("busy").await, "busy").await;
        let (machine, metrics) = (Machine::boot(&stage, "busy", 0).await, Metrics::new());
        let mut in_use = Vec::with_capacity(RELEASES);
        for release in 1..=RELEASES {
            for pod in 0..VOLUMES {
                stage.add_pod(&format!("busy-{release}-{pod}"), "busy", json!({})).await;
            }
            machine.await_volumes(VOLUMES).await;
            let record = machine.release_by(&agent, Trigger::Shutdown).await;
            assert_released(&record, VOLUMES);
            metrics.observe_release(&record);
            machine.forget_pods();
            in_use.push(IN_USE.get());
        }
        // The least of ten leaves out whatever was in flight at one reading.
        let least = |from: usize| in_use[from..from + 10].iter().min().unwrap();
        let per_release =
            (least(RELEASES - 10) - least(WARM_UP)) / (RELEASES - 10 - WARM_UP) as isize;
        eprintln!("{per_release} bytes a release: {in_use:?}");
        assert!(per_release < 256, "{per_release} bytes a release: {in_use:?}");
    });
}

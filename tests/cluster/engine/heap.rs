//! Memory does not grow from release to release.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;

use serde_json::json;
use unmoor::telemetry::Metrics;
use unmoor_core::model::Trigger;

use super::machine::{Agent, Machine};
use super::release::assert_released;
use super::stage::{Stage, run};

/// The releases to measure, after a warm-up. The second span is played only if the first grew: a
/// connection's table may grow once at any time, whereas a leaking collection doubles in each span.
const SPANS: [Range<usize>; 2] = [10..40, 40..100];
const VOLUMES: usize = 2;
/// Bytes a release.
const LEAK: isize = 64;
/// A connection's buffer. These come and go with the timing of the requests, and would drown a leak.
const BUFFER: Layout = Layout::new::<[u8; 8192]>();

thread_local! {
    /// What this thread has allocated and not freed. The agent runs on the test's thread.
    static IN_USE: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

fn counted(layout: Layout) -> isize {
    if layout == BUFFER { 0 } else { layout.size().cast_signed() }
}

// SAFETY: it passes every call on to the system's allocator, and the count allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get() + counted(layout));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get() - counted(layout));
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Bytes a release, between the least of the first readings and the least of the last. A collection
/// that doubles now and then shows here, though most steps are flat.
fn growth(in_use: &[isize]) -> isize {
    const READINGS: usize = 5;
    let least = |readings: &[isize]| *readings.iter().min().unwrap();
    let apart = in_use.len() - READINGS;
    (least(&in_use[apart..]) - least(&in_use[..READINGS])) / apart.cast_signed()
}

#[test]
fn the_heap_does_not_grow_from_release_to_release() {
    run(async {
        let stage = Stage::shared().await;
        let agent = Agent::start(stage.add_agent("busy").await, "busy").await;
        let (machine, metrics) = (Machine::boot(&stage, "busy", 0).await, Metrics::default());
        let mut in_use = Vec::with_capacity(SPANS[1].end);
        for span in SPANS {
            for release in in_use.len()..span.end {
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
            if growth(&in_use[span]) < LEAK {
                return;
            }
        }
        panic!("the heap keeps growing: {in_use:?}");
    });
}

#[test]
fn a_growing_list_is_told_from_buffers_that_come_and_go() {
    const RELEASES: usize = SPANS[1].end;
    let leaks = |release: &mut dyn FnMut(usize)| {
        let mut in_use = Vec::with_capacity(RELEASES);
        for number in 0..RELEASES {
            release(number);
            in_use.push(IN_USE.get());
        }
        SPANS.into_iter().all(|span| growth(&in_use[span]) >= LEAK)
    };
    let (mut buffers, mut table, mut list) = (Vec::with_capacity(RELEASES), Vec::new(), Vec::new());
    assert!(!leaks(&mut |number| buffers.resize(number / 10, vec![0_u8; 8192])));
    assert!(!leaks(&mut |number| table.resize(if number < 20 { 0 } else { 7000 }, 0_u8)));
    assert!(leaks(&mut |number| list.push([number; 8])));
}

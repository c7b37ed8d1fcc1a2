//! Whether memory grows from release to release. It runs on demand:
//! `cargo test --test cluster benchmark -- --ignored --nocapture`.
//! Set `GLIBC_TUNABLES=glibc.malloc.tcache_count=0`, or freed blocks in glibc's caches count as used.

use serde_json::json;
use unmoor::model::Trigger;
use unmoor::telemetry::Metrics;

use super::machine::{Agent, Machine};
use super::release::assert_released;
use super::stage::{Stage, run};

const RELEASES: usize = 200;
const VOLUMES: usize = 2;

fn heap_in_use_kib() -> usize {
    // SAFETY: it takes no argument, and reads the allocator's counts under the allocator's locks.
    let heap = unsafe { nix::libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd) / 1024
}

#[test]
#[ignore = "a benchmark"]
fn heap_over_200_releases() {
    run(async {
        let stage = Stage::shared().await;
        let agent = Agent::start(stage.add_agent("busy").await, "busy").await;
        let (machine, metrics) = (Machine::boot(&stage, "busy", 0).await, Metrics::new());
        for release in 1..=RELEASES {
            for pod in 0..VOLUMES {
                stage.add_pod(&format!("busy-{release}-{pod}"), "busy", json!({})).await;
            }
            machine.await_volumes(VOLUMES).await;
            let record = machine.release_by(&agent, Trigger::Shutdown).await;
            assert_released(&record, VOLUMES);
            metrics.observe_release(&record);
            machine.forget_pods();
            if release % 20 == 0 {
                eprintln!("after {release} releases: {} KiB of heap in use", heap_in_use_kib());
            }
        }
    });
}

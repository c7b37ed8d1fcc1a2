//! The rate of this machine's time-stamp counter, which the guests read as their own.
//!
//! A guest that measures it while the emulator waits for a processor can be out by a factor of
//! four. Its clock then runs that much too fast until the next boot.

/// The kernel option that spares a guest the measurement.
#[cfg(target_arch = "x86_64")]
pub fn kernel_option() -> String {
    use std::time::{Duration, Instant};

    // This process may be interrupted too, so the tightest of a few readings counts.
    let read = || {
        let attempt = |_| {
            let before = Instant::now();
            // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
            let ticks = unsafe { std::arch::x86_64::_rdtsc() };
            (before.elapsed(), before, ticks)
        };
        (1..5).map(attempt).fold(attempt(0), Ord::min)
    };
    let (_, began, first) = read();
    std::thread::sleep(Duration::from_millis(300));
    let (_, ended, last) = read();
    format!("tsc_early_khz={}", u128::from(last - first) * 1000 / (ended - began).as_micros())
}

#[cfg(not(target_arch = "x86_64"))]
pub fn kernel_option() -> String {
    String::new()
}

//! Progress on standard error, and waits that say what they were waiting for.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Only a real failure takes this long, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(300);

pub fn step<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("{what}");
    let started = Instant::now();
    let result = work();
    if result.is_ok() && started.elapsed().as_secs() >= 10 {
        eprintln!("  {what} took {} s", started.elapsed().as_secs());
    }
    result
}

/// Calls `check` until it succeeds. The error is its last one.
pub fn wait<T>(what: &str, limit: Duration, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match check() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > limit => {
                return Err(error.context(format!("waited {} s for {what}", limit.as_secs())));
            }
            Err(_) => std::thread::sleep(Duration::from_millis(250)),
        }
    }
}

//! The pauses between tries of something that fails.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// A pause that doubles up to a limit.
#[derive(Clone, Copy)]
pub struct Backoff(ExponentialBuilder);

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        let doubling = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        Self(doubling.without_max_times())
    }

    /// The pause after this many failures in a row.
    pub fn after(self, failures: u32) -> Duration {
        let pause = self.0.build().take(failures.clamp(1, 64) as usize).last().unwrap_or_default();
        // backon multiplies in floating point.
        Duration::from_millis(pause.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

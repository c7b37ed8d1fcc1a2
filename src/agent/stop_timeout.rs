//! Asks systemd for time while the process works, so that its unit's stop timeout can be short.
//!
//! A thread that never returns from a dead volume outlives its process. systemd then waits out the
//! unit's timeout four times, and the whole shutdown waits behind it.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::{Instant, sleep};

use crate::host::system;
use crate::model::Role;

/// The first that knows `EXTEND_TIMEOUT_USEC`.
pub const FIRST_SYSTEMD: u32 = 236;
/// How long systemd waits after the last request.
pub const EXTENSION: Duration = Duration::from_secs(15);
const EVERY: Duration = Duration::from_secs(2);

/// To be run from the stop signal on. It stops asking after `time`, or with the runtime's thread.
pub async fn extend(role: Role, time: Duration) {
    let began = Instant::now();
    let request = NotifyState::ExtendTimeoutUsec(EXTENSION.as_micros() as u32);
    while began.elapsed() <= time {
        system::notify(role, &request);
        sleep(EVERY).await;
    }
}

//! Waiting for something that is usually microseconds away.

use std::time::{Duration, Instant};

/// Longer than the gap between two operations or two queued steps, and too short to show when idle.
const PATIENCE: Duration = Duration::from_micros(500);
const POLLS_BETWEEN_YIELDS: usize = 64;

/// Polls `ready` briefly; `false` means that the caller should sleep.
///
/// It yields as it polls, because what it waits for may need this very core: the router, or another shard.
#[inline]
pub fn briefly(mut ready: impl FnMut() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..POLLS_BETWEEN_YIELDS {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
        std::thread::yield_now();
    }
}

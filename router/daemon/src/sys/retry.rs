//! Waiting for what a router that has just been killed still holds.

use std::time::{Duration, Instant};

/// For how long the kernel may go on closing a killed router's descriptors after its lock is free.
const TIMEOUT: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_millis(5);

/// Repeats an attempt for a moment, while it fails because something `is_taken`.
pub(crate) fn retry_while_taken<T, E>(
    mut attempt: impl FnMut() -> Result<T, E>,
    is_taken: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let is_last = Instant::now() >= deadline;
        match attempt() {
            Err(error) if !is_last && is_taken(&error) => std::thread::sleep(INTERVAL),
            outcome => return outcome,
        }
    }
}

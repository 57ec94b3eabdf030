//! Waiting for conditions, and ending the threads that a test has started.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use net64_testbed::wait_until;

/// How long a test waits for something that must happen. Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until a condition holds, and panics if it never does. `what` completes the words "waiting for".
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_until(what, || holds().then_some(())).unwrap();
}

/// Sets a flag when it is dropped. It tells scoped threads to end, even if the test panics.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

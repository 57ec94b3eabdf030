//! Waiting for a condition.

use std::time::{Duration, Instant};
use std::{io, thread};

/// How long a wait may take. Only a failure waits this long, so it is set for the most overloaded machine.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The pauses between polls double up to this. Some polls start a process, and more of those would slow what they wait
/// for.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Calls `poll` until it gives a value, for at most a minute. `what` completes the words "waiting for".
pub fn wait_until<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> io::Result<T> {
    let start = Instant::now();
    let mut pause = Duration::from_micros(500);
    loop {
        // The clock is read first, so that a thread that was held up gets one more look.
        let expired = start.elapsed() > TIMEOUT;
        if let Some(value) = poll() {
            return Ok(value);
        }
        if expired {
            let message = format!("gave up after {} s of waiting for {what}", TIMEOUT.as_secs());
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        }
        thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

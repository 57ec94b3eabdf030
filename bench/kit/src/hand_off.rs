//! How far apart the two cores are at this moment.
//!
//! A hypervisor moves virtual cores between physical ones that share a cache and ones that do not. On veth every
//! buffer crosses between the two, so that distance is a large part of what any server pays for a packet.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::cores::{self, Cores};

const ROUND_TRIPS: u32 = 2000;

/// Cores that share a cache hand a line over in well under this, and others take well over it.
pub const SHARED_CACHE: Duration = Duration::from_nanos(100);

/// The time for a write on one core to be seen on the other. Call it on the client core.
pub fn measure(cores: Cores) -> Result<Duration> {
    if cores.server == cores.client {
        return Ok(Duration::ZERO);
    }
    let ball = AtomicU32::new(0);
    let play = |first: u32, from: u32, to: u32| {
        for turn in (from..to).map(|trip| 2 * trip + first) {
            while ball.load(Ordering::Acquire) != turn {}
            ball.store(turn + 1, Ordering::Release);
        }
    };
    std::thread::scope(|scope| {
        let partner = scope.spawn(|| cores::pin(None, cores.server).map(|()| play(1, 0, 2 * ROUND_TRIPS)));
        // The first half only gets both threads running.
        while !partner.is_finished() && ball.load(Ordering::Acquire) < 2 {
            _ = ball.compare_exchange(0, 1, Ordering::AcqRel, Ordering::Relaxed);
            std::thread::yield_now();
        }
        if partner.is_finished() {
            return partner.join().map_err(|_| anyhow!("a thread panicked"))?.map(|()| Duration::ZERO);
        }
        play(0, 1, ROUND_TRIPS);
        let start = Instant::now();
        play(0, ROUND_TRIPS, 2 * ROUND_TRIPS);
        Ok(start.elapsed() / (2 * ROUND_TRIPS))
    })
}

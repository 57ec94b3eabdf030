//! How far apart the two cores are at this moment.
//!
//! A hypervisor moves virtual cores between physical ones that share a cache and ones that do not. On veth every
//! buffer crosses between the two, so that distance is a large part of what any server pays for a packet.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::cores::{self, Cores};

const ROUND_TRIPS: u32 = 2000;

/// The threshold for [`measure`]: cores that share a cache pass a line in well under this time, and others in well over it.
pub const SHARED_CACHE: Duration = Duration::from_nanos(100);

/// Measures the time for a write on one core to be seen on the other. Call it on the client core.
pub fn measure(cores: Cores) -> Result<Duration> {
    if cores.server == cores.client {
        return Ok(Duration::ZERO);
    }

    // The two threads take turns to count up: the client's from even values, and the server's from odd ones.
    let counter = AtomicU32::new(0);
    let take_turns = |parity: u32, trips: Range<u32>| {
        for trip in trips {
            let turn = 2 * trip + parity;
            while counter.load(Ordering::Acquire) != turn {}
            counter.store(turn + 1, Ordering::Release);
        }
    };

    std::thread::scope(|scope| {
        let server = scope.spawn(|| -> Result<()> {
            cores::pin(None, cores.server)?;
            take_turns(1, 0..2 * ROUND_TRIPS);
            Ok(())
        });

        // The first trip yields, because the new thread starts on this core, and may fail to leave it.
        while !server.is_finished() && counter.load(Ordering::Acquire) < 2 {
            _ = counter.compare_exchange(0, 1, Ordering::AcqRel, Ordering::Relaxed);
            std::thread::yield_now();
        }
        if server.is_finished() {
            server.join().map_err(|_| anyhow!("a thread panicked"))??;
            return Ok(Duration::ZERO);
        }

        // The first half of the trips only gets both threads running.
        take_turns(0, 1..ROUND_TRIPS);
        let start = Instant::now();
        take_turns(0, ROUND_TRIPS..2 * ROUND_TRIPS);
        Ok(start.elapsed() / (2 * ROUND_TRIPS))
    })
}

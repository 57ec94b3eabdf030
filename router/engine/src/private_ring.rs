//! Rings between the router's own threads.

use shm_ring::{Options, Ring, Segment};

/// A ring that no other process can see, with room for at least `entries`.
pub(crate) fn private_ring(entries: u32) -> Result<Ring, shm_ring::Error> {
    let options = Options::new(entries.max(2).next_power_of_two() as usize);
    Ring::create_in(&Segment::private(options.segment_len())?, 0, options)
}

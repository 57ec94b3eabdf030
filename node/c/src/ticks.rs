//! A fixed rate for a game's loop.

use std::mem::MaybeUninit;
use std::time::Instant;

use net64_node::Ticks;

use crate::boundary::free;

/// Says when each tick is due. The times do not drift, however long each tick takes.
pub struct net64_ticks(Ticks);

/// Starts now, with tick zero. A rate of zero counts as one.
#[unsafe(no_mangle)]
pub extern "C" fn net64_ticks_new(per_second: u32) -> Box<net64_ticks> {
    Box::new(net64_ticks(Ticks::per_second(per_second)))
}

/// Frees the ticks. A null pointer does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn net64_ticks_free(ticks: Option<Box<net64_ticks>>) {
    free(ticks);
}

/// Returns the microseconds until the next tick, as a time-out for net64_recv(). That is zero if the tick is due.
#[unsafe(no_mangle)]
pub extern "C" fn net64_ticks_timeout(ticks: Option<&net64_ticks>) -> i64 {
    ticks.map_or(0, |ticks| ticks.0.due().saturating_duration_since(Instant::now()).as_nanos().div_ceil(1000) as i64)
}

/// Returns true if the next tick is due, and writes its number to `tick` unless that is null. A loop that has fallen behind
/// gets its ticks in a row. One that is more than a quarter of a second behind goes on from now.
#[unsafe(no_mangle)]
pub extern "C" fn net64_ticks_take(ticks: Option<&mut net64_ticks>, tick: Option<&mut MaybeUninit<u64>>) -> bool {
    let number = ticks.and_then(|ticks| ticks.0.take());
    if let (Some(number), Some(tick)) = (number, tick) {
        tick.write(number);
    }
    number.is_some()
}

//! The exchange that is timed: the harness sends a number, and its partner sends it back.

use std::any::type_name;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::Run;

use super::channel::Channel;
use super::partner::{self, Partner};
use crate::contest::Turn;

/// The number that ends a series of round trips. The others count from 1 to `LAST - 1`, and start again.
const LAST: u32 = u32::MAX;
/// The numbers of spin-loop hints between two polls. Eager polling can take a cache line back before its writer is done,
/// and channels differ in what suits them. So each channel has a series with every pause, and keeps its best figure.
const PAUSES: [u32; 3] = [0, 1, 3];
/// How often the clock is read. Fewer trips would put the clock into the figure; more would overrun a short turn.
const TRIPS_PER_CLOCK_READING: u32 = 256;
/// The untimed start of a series: long enough for the partner to wake, and for both ends to touch all their memory.
const WARM_UP: Duration = Duration::from_millis(1);

/// Measures one turn. It has a fresh channel and a fresh partner, so that no lucky address lasts for more than a round.
pub fn measure<C: Channel>(run: &Run) -> Result<Turn> {
    let (mut channel, fd) = C::create()?;
    let mut partner = Partner::start(type_name::<C>(), fd, run.cores.server)?;
    let turn = Turn::measure(run, || {
        partner.release()?;
        let time = run.round_time / PAUSES.len() as u32;
        let mut number = 0;
        let mut best = f64::INFINITY;
        for pause in PAUSES {
            time_round_trips(&mut channel, &mut number, pause, WARM_UP)?;
            let nanoseconds = time_round_trips(&mut channel, &mut number, pause, time)?;
            round_trip(&mut channel, LAST, pause)?;
            best = best.min(nanoseconds / f64::from(C::MESSAGES));
        }
        Ok(best)
    })?;
    partner.finish()?;
    Ok(turn)
}

/// Runs the partner's side of one turn, which sends back whatever comes.
pub fn serve<C: Channel>() -> Result<()> {
    partner::run(C::join, |channel| {
        for pause in PAUSES {
            echo_series(channel, pause)?;
        }
        Ok(())
    })
}

fn echo_series(channel: &mut impl Channel, pause: u32) -> Result<()> {
    loop {
        let number = channel.receive(pause)?;
        channel.send(number)?;
        if number == LAST {
            return Ok(());
        }
    }
}

/// Makes round trips for `time`, and returns the mean nanoseconds for one way.
fn time_round_trips<C: Channel>(channel: &mut C, number: &mut u32, pause: u32, time: Duration) -> Result<f64> {
    let trips_per_reading = TRIPS_PER_CLOCK_READING / C::MESSAGES;
    let start = Instant::now();
    let mut trips = 0_u64;
    loop {
        for _ in 0..trips_per_reading {
            *number = if *number == LAST - 1 { 1 } else { *number + 1 };
            round_trip(channel, *number, pause)?;
        }
        trips += u64::from(trips_per_reading);

        let elapsed = start.elapsed();
        if elapsed >= time {
            return Ok(elapsed.as_nanos() as f64 / (2 * trips) as f64);
        }
    }
}

#[inline]
fn round_trip(channel: &mut impl Channel, number: u32, pause: u32) -> Result<()> {
    channel.send(number)?;
    let echo = channel.receive(pause)?;
    ensure!(echo == number, "message {number} came back as {echo}");
    Ok(())
}

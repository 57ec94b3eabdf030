//! The exchange that is timed, from both of its ends.

use std::any::type_name;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::Run;

use super::link::Link;
use super::partner::{self, Partner};
use crate::contest::Turn;

/// The number that ends a rally. The others count from 1 to `LAST - 1`, and start again.
const LAST: u32 = u32::MAX;
/// Spin-loop hints between looks. Eager polling can take a line back before its writer is done, and links differ in
/// what suits them. So each has a rally with every pause, and keeps its best figure.
const PAUSES: [u32; 3] = [0, 1, 3];
/// Fewer would put the clock into the figure; more would overrun a short turn.
const TRIPS_PER_CLOCK_READING: u32 = 256;
/// Long enough for the partner to wake, and for both ends to touch all their memory.
const WARM_UP: Duration = Duration::from_millis(1);

/// One turn, with a fresh link and a fresh partner, so that no lucky address lasts for more than a round.
pub fn lead<L: Link>(run: &Run) -> Result<Turn> {
    let (mut link, fd) = L::create()?;
    let mut partner = Partner::start(type_name::<L>(), fd, run.cores.server)?;
    let turn = Turn::measure(run, || {
        partner.release()?;
        let (mut number, time) = (0, run.round_time / PAUSES.len() as u32);
        PAUSES.iter().try_fold(f64::INFINITY, |best, &pause| {
            rally(&mut link, &mut number, pause, WARM_UP)?;
            let nanoseconds = rally(&mut link, &mut number, pause, time)?;
            trip(&mut link, LAST, pause)?;
            Ok((nanoseconds / f64::from(L::MESSAGES)).min(best))
        })
    })?;
    partner.finish()?;
    Ok(turn)
}

/// Sends back whatever comes.
pub fn follow<L: Link>() -> Result<()> {
    partner::attend(L::join, |link| PAUSES.iter().try_for_each(|&pause| echo(link, pause)))
}

fn echo(link: &mut impl Link, pause: u32) -> Result<()> {
    loop {
        let number = link.receive(pause)?;
        link.send(number)?;
        if number == LAST {
            return Ok(());
        }
    }
}

/// Returns the mean nanoseconds for one way.
fn rally<L: Link>(link: &mut L, number: &mut u32, pause: u32, time: Duration) -> Result<f64> {
    let (start, mut trips, run) = (Instant::now(), 0_u64, TRIPS_PER_CLOCK_READING / L::MESSAGES);
    loop {
        for _ in 0..run {
            *number = if *number == LAST - 1 { 1 } else { *number + 1 };
            trip(link, *number, pause)?;
        }
        trips += u64::from(run);
        let elapsed = start.elapsed();
        if elapsed >= time {
            return Ok(elapsed.as_nanos() as f64 / (2 * trips) as f64);
        }
    }
}

#[inline]
fn trip(link: &mut impl Link, number: u32, pause: u32) -> Result<()> {
    link.send(number)?;
    let echo = link.receive(pause)?;
    ensure!(echo == number, "message {number} came back as {echo}");
    Ok(())
}

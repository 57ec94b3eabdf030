//! Checking and timing replies.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Context;
use hdrhistogram::Histogram;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

use super::clients::{Clients, is_refusal};
use super::{Plan, Progress, probe, report};

/// How many datagrams back duplicates are told from late replies. One that this many have overtaken may be taken for
/// a duplicate; each costs four bytes.
const HISTORY: u64 = 1 << 22;
/// How long the end of the run may go unnoticed.
const WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// What came back.
pub struct Received {
    /// Datagrams that were echoed intact, to the client that sent them.
    pub packets: u64,
    /// Further intact echoes of those.
    pub duplicates: u64,
    /// Replies that are not what their client had sent.
    pub invalid: u64,
    /// ICMP errors that the receiver saw.
    pub refusals: u64,
    /// From each datagram's place in the schedule to its first echo, in nanoseconds.
    pub latency: Histogram<u64>,
}

/// Judges replies, one at a time.
pub struct Tally<'a> {
    plan: &'a Plan,
    /// For each sequence number modulo [`HISTORY`]: in which lap, counted from 1, it was last answered.
    laps: Vec<u32>,
    scratch: Vec<u8>,
    received: Received,
}

impl<'a> Tally<'a> {
    /// Starts with nothing received.
    pub fn new(plan: &'a Plan) -> Self {
        let received = Received { packets: 0, duplicates: 0, invalid: 0, refusals: 0, latency: report::histogram() };
        Self { plan, laps: vec![0; HISTORY as usize], scratch: vec![0; plan.size], received }
    }

    fn record(&mut self, client: usize, reply: &[u8], now: Duration, next_sequence: u64) {
        let sent_by_client = |&sequence: &u64| sequence < next_sequence && self.plan.client(sequence) == client;
        let Some(sequence) = probe::verify(reply, &mut self.scratch).filter(sent_by_client) else {
            self.received.invalid += 1;
            return;
        };
        let lap = (sequence / HISTORY) as u32 + 1;
        let last_lap = &mut self.laps[(sequence % HISTORY) as usize];
        if *last_lap >= lap {
            self.received.duplicates += 1;
            return;
        }
        *last_lap = lap;
        self.received.packets += 1;
        self.received.latency.saturating_record(now.saturating_sub(self.plan.due(sequence)).as_nanos() as u64);
    }
}

/// Reads every client's replies until the run is finished.
pub fn run(mut tally: Tally<'_>, clients: &Clients, start: Instant, progress: &Progress) -> anyhow::Result<Received> {
    let mut events = Vec::with_capacity(256);
    // The extra byte shows up a reply that is too long.
    let mut reply = vec![0; tally.plan.size + 1];
    while !progress.finished.load(Ordering::Relaxed) {
        events.clear();
        rustix::io::retry_on_intr(|| epoll::wait(&clients.epoll, spare_capacity(&mut events), Some(&WAIT)))
            .context("cannot wait for replies")?;
        // One datagram from each ready socket; epoll reports again those that have more.
        for event in &events {
            let client = event.data.u64() as usize;
            match clients.sockets[client].recv(&mut reply) {
                Ok(length) => {
                    let next_sequence = progress.next_sequence.load(Ordering::Acquire);
                    tally.record(client, &reply[..length], start.elapsed(), next_sequence);
                }
                Err(error) if is_refusal(&error) => tally.received.refusals += 1,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).with_context(|| format!("cannot reach {}", tally.plan.server)),
            }
        }
        progress.answered.store(tally.received.packets, Ordering::Relaxed);
    }
    Ok(tally.received)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn echo(sequence: u64) -> Vec<u8> {
        let mut payload = vec![0; Plan::example().size];
        probe::write(sequence, &mut payload);
        payload
    }

    #[test]
    fn latency_counts_from_the_schedule_so_a_stall_shows_in_all_that_it_held_up() {
        let plan = Plan::example();
        let mut tally = Tally::new(&plan);
        for sequence in 0..100 {
            tally.record(plan.client(sequence), &echo(sequence), Duration::from_millis(100), 100);
        }
        let millis = |quantile| tally.received.latency.value_at_quantile(quantile) / 1_000_000;
        assert_eq!((millis(0.5), millis(1.0)), (50, 100));
    }

    #[test]
    fn only_an_exact_echo_to_the_client_that_sent_it_counts() {
        let plan = Plan::example();
        let mut tally = Tally::new(&plan);
        let mut flipped = echo(0);
        flipped[63] ^= 1;
        let (short, long) = (echo(0)[..63].to_vec(), [echo(0), vec![0]].concat());
        let (for_another_client, never_sent) = (echo(1), echo(4));
        for reply in [flipped, short, long, Vec::new(), for_another_client, never_sent] {
            tally.record(0, &reply, Duration::ZERO, 4);
        }
        assert_eq!((tally.received.packets, tally.received.invalid), (0, 6));
    }

    #[test]
    fn a_second_echo_is_a_duplicate_but_the_next_lap_is_not() {
        let plan = Plan::example();
        let mut tally = Tally::new(&plan);
        for sequence in [4, 0, 4, HISTORY + 4, 4] {
            tally.record(0, &echo(sequence), Duration::ZERO, u64::MAX);
        }
        assert_eq!((tally.received.packets, tally.received.duplicates), (3, 2));
    }
}

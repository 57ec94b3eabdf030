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

/// For how many of the latest datagrams a duplicate can be told from a late reply. A datagram that this many have
/// overtaken may be taken for a duplicate. Each costs four bytes.
const HISTORY: u64 = 1 << 22;
/// How long the end of the run may go unnoticed.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// What came back.
pub struct Received {
    /// Datagrams that were echoed intact, to the client that sent them.
    pub packets: u64,
    /// Intact echoes of datagrams that had been echoed already.
    pub duplicates: u64,
    /// Replies that are not what their client had sent.
    pub invalid: u64,
    /// Datagrams that the router answered with a challenge for a cookie, and so did not pass on.
    pub challenged: u64,
    /// ICMP errors that the receiver saw.
    pub refusals: u64,
    /// The time from each datagram's place in the schedule to its first echo, in nanoseconds.
    pub latency: Histogram<u64>,
}

impl Default for Received {
    fn default() -> Self {
        Self { packets: 0, duplicates: 0, invalid: 0, challenged: 0, refusals: 0, latency: report::histogram() }
    }
}

impl Received {
    fn count(&mut self, verdict: Verdict, now: Duration) {
        match verdict {
            Verdict::Intact { due } => {
                self.packets += 1;
                self.latency.saturating_record(now.saturating_sub(due).as_nanos() as u64);
            }
            Verdict::Duplicate => self.duplicates += 1,
            Verdict::Invalid => self.invalid += 1,
        }
    }
}

/// What one reply is.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The reply is the first echo of the datagram that was due at `due`.
    Intact {
        due: Duration,
    },
    Duplicate,
    Invalid,
}

/// Classifies replies, one at a time.
pub trait ReplyChecker {
    /// Classifies a reply to `client`. No datagram numbered `next_sequence` or later has been sent.
    fn check(&mut self, client: usize, reply: &[u8], next_sequence: u64) -> Verdict;
}

/// Checks replies to the payloads that [`probe`] makes.
pub struct ProbeChecker<'a> {
    plan: &'a Plan,
    /// The lap, counted from 1, in which each sequence number modulo [`HISTORY`] was last answered.
    laps: Vec<u32>,
    scratch: Vec<u8>,
}

impl<'a> ProbeChecker<'a> {
    /// Makes a checker that has seen no reply.
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, laps: vec![0; HISTORY as usize], scratch: vec![0; plan.size] }
    }
}

impl ReplyChecker for ProbeChecker<'_> {
    fn check(&mut self, client: usize, reply: &[u8], next_sequence: u64) -> Verdict {
        let Some(sequence) = probe::verify(reply, &mut self.scratch) else { return Verdict::Invalid };
        if sequence >= next_sequence || self.plan.client(sequence) != client {
            return Verdict::Invalid;
        }

        let lap = (sequence / HISTORY) as u32 + 1;
        let last_lap = &mut self.laps[(sequence % HISTORY) as usize];
        if *last_lap >= lap {
            return Verdict::Duplicate;
        }
        *last_lap = lap;
        Verdict::Intact { due: self.plan.due(sequence) }
    }
}

/// Reads every client's replies until the run is finished.
pub fn run(
    plan: &Plan,
    mut checker: impl ReplyChecker,
    clients: &Clients,
    start: Instant,
    progress: &Progress,
) -> anyhow::Result<Received> {
    let mut received = Received::default();
    let mut events = Vec::with_capacity(256);
    // The extra byte shows up a reply that is too long.
    let mut reply = vec![0; plan.size.max(net64_abi::cookie::LEN) + 1];

    while !progress.finished.load(Ordering::Relaxed) {
        events.clear();
        rustix::io::retry_on_intr(|| epoll::wait(&clients.epoll, spare_capacity(&mut events), Some(&POLL_TIMEOUT)))
            .context("cannot wait for replies")?;
        // One datagram is read from each ready socket; epoll reports again those that have more.
        for event in &events {
            let client = event.data.u64() as usize;
            match clients.sockets[client].recv(&mut reply) {
                Ok(length) if let Some(answer) = net64_node::answer_challenge(&reply[..length]) => {
                    received.challenged += 1;
                    _ = clients.sockets[client].send(&answer);
                }
                Ok(length) => {
                    let next_sequence = progress.next_sequence.load(Ordering::Acquire);
                    let now = start.elapsed();
                    received.count(checker.check(client, &reply[..length], next_sequence), now);
                }
                Err(error) if is_refusal(&error) => received.refusals += 1,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).with_context(|| format!("cannot reach {}", plan.server)),
            }
        }
        progress.answered.store(received.packets + received.challenged, Ordering::Relaxed);
    }
    Ok(received)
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
        let mut checker = ProbeChecker::new(&plan);
        let mut received = Received::default();
        for sequence in 0..100 {
            received.count(checker.check(plan.client(sequence), &echo(sequence), 100), Duration::from_millis(100));
        }
        let millis = |quantile| received.latency.value_at_quantile(quantile) / 1_000_000;
        assert_eq!((millis(0.5), millis(1.0)), (50, 100));
    }

    #[test]
    fn only_an_exact_echo_to_the_client_that_sent_it_counts() {
        let plan = Plan::example();
        let mut checker = ProbeChecker::new(&plan);
        let mut received = Received::default();
        let mut flipped = echo(0);
        flipped[63] ^= 1;
        let short = echo(0)[..63].to_vec();
        let long = [echo(0), vec![0]].concat();
        let for_another_client = echo(1);
        let never_sent = echo(4);
        for reply in [flipped, short, long, Vec::new(), for_another_client, never_sent] {
            received.count(checker.check(0, &reply, 4), Duration::ZERO);
        }
        assert_eq!((received.packets, received.invalid), (0, 6));
    }

    #[test]
    fn a_second_echo_is_a_duplicate_but_the_next_lap_is_not() {
        let plan = Plan::example();
        let mut checker = ProbeChecker::new(&plan);
        let mut received = Received::default();
        for sequence in [4, 0, 4, HISTORY + 4, 4] {
            received.count(checker.check(0, &echo(sequence), u64::MAX), Duration::ZERO);
        }
        assert_eq!((received.packets, received.duplicates), (3, 2));
    }
}

//! Sending on schedule, whatever comes back.

use std::io::{self, ErrorKind};
use std::net::UdpSocket;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use hdrhistogram::Histogram;
use rustix::io::Errno;

use super::clients::{Clients, is_refusal};
use super::{Plan, Progress, probe, report};

/// An interruption goes unnoticed for at most this long.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// How often one datagram is offered to a socket that keeps reporting refusals of earlier ones.
const SEND_TRIES: usize = 3;

/// Which datagrams to send, and when. They are numbered from 0, in the order of their times.
pub trait Schedule {
    /// Returns when, after the start, this datagram should leave; `None` past the last.
    fn time(&self, sequence: u64) -> Option<Duration>;
    /// Returns how many datagrams should leave before `elapsed`.
    fn count_before(&self, elapsed: Duration) -> u64;
    /// Returns this datagram's client and payload. `scratch` has the plan's size.
    fn datagram<'a>(&'a self, sequence: u64, scratch: &'a mut [u8]) -> (usize, &'a [u8]);
}

impl Schedule for Plan {
    fn time(&self, sequence: u64) -> Option<Duration> {
        Some(self.due(sequence))
    }

    fn count_before(&self, elapsed: Duration) -> u64 {
        self.due_before(elapsed)
    }

    fn datagram<'a>(&'a self, sequence: u64, scratch: &'a mut [u8]) -> (usize, &'a [u8]) {
        probe::write(sequence, scratch);
        (self.client(sequence), scratch)
    }
}

/// What the sender did.
pub struct Sent {
    /// Datagrams that the kernel took.
    pub packets: u64,
    /// Datagrams that the schedule called for.
    pub due: u64,
    /// ICMP errors that the sender saw.
    pub refusals: u64,
    /// For how long datagrams were sent.
    pub elapsed: Duration,
    /// How long after its time each datagram was handed to the kernel, in nanoseconds.
    pub lag: Histogram<u64>,
    /// Whether the sender was told to stop early.
    pub interrupted: bool,
}

/// Sends until the schedule ends or the plan's time is up. When it falls behind it sends as fast as it can, but never
/// for longer.
pub fn run(
    plan: &Plan,
    schedule: &impl Schedule,
    clients: &Clients,
    start: Instant,
    progress: &Progress,
    interrupted: &AtomicBool,
) -> anyhow::Result<Sent> {
    // By default the kernel may lengthen each sleep by 50 µs, which would count as latency.
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
    let mut scratch = vec![0; plan.size];
    let mut lag = report::histogram();
    let mut sequence = 0;
    let mut packets = 0;
    let mut refusals = 0;

    let (elapsed, interrupted) = loop {
        let now = start.elapsed();
        let Some(due) = schedule.time(sequence) else { break (now, false) };
        if now >= plan.duration || interrupted.load(Ordering::Relaxed) {
            break (now.min(plan.duration), now < plan.duration);
        }
        if now < due {
            thread::sleep((due.min(plan.duration) - now).min(LONGEST_SLEEP));
            continue;
        }

        let (client, payload) = schedule.datagram(sequence, &mut scratch);
        // The number is published before the send, because the reply may be read before the call returns.
        progress.next_sequence.store(sequence + 1, Ordering::Release);
        let socket = &clients.sockets[client];
        if send(socket, payload, &mut refusals).with_context(|| format!("cannot send to {}", plan.server))? {
            packets += 1;
            lag.saturating_record((now - due).as_nanos() as u64);
        }
        sequence += 1;
    };

    let due = schedule.count_before(elapsed).max(sequence);
    Ok(Sent { packets, due, refusals, elapsed, lag, interrupted })
}

/// Sends a datagram, and returns whether the kernel took it. One for which this host has no room is not the server's
/// loss.
fn send(socket: &UdpSocket, payload: &[u8], refusals: &mut u64) -> io::Result<bool> {
    for _ in 0..SEND_TRIES {
        match socket.send(payload) {
            Ok(_) => return Ok(true),
            Err(error) if is_refusal(&error) => *refusals += 1,
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(false)
}

//! The simulated stretch of network between one client and the server.

use std::collections::VecDeque;
use std::time::Duration;

use net64_world::wire::IP_AND_UDP_BYTES;

/// What a link is like, in both directions. Its queue has no limit, so a sender that is too fast builds a backlog.
#[derive(Clone, Copy, Debug)]
pub struct LinkProfile {
    pub round_trip: Duration,
    /// The share of the datagrams that are lost.
    pub loss: f64,
    pub bytes_per_second: f64,
}

impl LinkProfile {
    pub const PERFECT: Self = Self { round_trip: Duration::ZERO, loss: 0.0, bytes_per_second: f64::INFINITY };
    pub const ORDINARY: Self = Self { round_trip: Duration::from_millis(100), loss: 0.05, ..Self::PERFECT };
    pub const DREADFUL: Self = Self { round_trip: Duration::from_secs(1), loss: 0.1, bytes_per_second: 10_000.0 };
}

struct InFlight {
    arrives: Duration,
    datagram: Vec<u8>,
}

/// One direction of a link.
#[derive(Default)]
pub(crate) struct Pipe {
    in_flight: VecDeque<InFlight>,
    busy_until: Duration,
    bytes: u64,
}

impl Pipe {
    /// Sends a datagram. One that is lost takes its time on the link all the same.
    pub fn push(&mut self, datagram: Vec<u8>, link: &LinkProfile, now: Duration, random: &mut fastrand::Rng) {
        let bytes = datagram.len() + IP_AND_UDP_BYTES;
        self.bytes += bytes as u64;
        self.busy_until = self.busy_until.max(now) + Duration::from_secs_f64(bytes as f64 / link.bytes_per_second);
        if random.f64() >= link.loss {
            self.in_flight.push_back(InFlight { arrives: self.busy_until + link.round_trip / 2, datagram });
        }
    }

    /// Returns the next datagram that has arrived by `now`.
    pub fn pop(&mut self, now: Duration) -> Option<Vec<u8>> {
        self.in_flight.pop_front_if(|next| next.arrives <= now).map(|next| next.datagram)
    }

    /// How long a datagram would have to wait behind the others.
    pub fn backlog(&self, now: Duration) -> Duration {
        self.busy_until.saturating_sub(now)
    }

    /// How many bytes have been sent, with IP and UDP headers.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

//! What to send, and when.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

/// The rates that may be asked for, in packets a second, up to more than one thread could ever send.
pub const RATES: RangeInclusive<u64> = 1..=100_000_000;
/// How long to wait for missing replies by default. A later reply is of no use to a game.
pub const DEFAULT_LINGER: Duration = Duration::from_secs(1);
const LONGEST_RUN: Duration = Duration::from_secs(24 * 60 * 60);
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// One run of the load. Datagrams are numbered from 0 and evenly spaced, and the clients take turns.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The echo server.
    pub server: SocketAddr,
    /// How many sockets send; at least 1.
    pub clients: u32,
    /// Packets a second from all clients together; at least 1.
    pub rate: u64,
    /// Bytes in each payload; at least 8.
    pub size: usize,
    /// How long to send.
    pub duration: Duration,
    /// How long to wait afterwards for missing replies.
    pub linger: Duration,
}

impl Plan {
    /// Returns when, after the start, this datagram should leave.
    pub(super) fn due(&self, sequence: u64) -> Duration {
        Duration::from_nanos((u128::from(sequence) * NANOS_PER_SECOND / u128::from(self.rate)) as u64)
    }

    /// Returns how many datagrams should leave before `elapsed`.
    pub(super) fn due_before(&self, elapsed: Duration) -> u64 {
        (elapsed.as_nanos() * u128::from(self.rate)).div_ceil(NANOS_PER_SECOND) as u64
    }

    /// Returns which client sends this datagram.
    pub(super) fn client(&self, sequence: u64) -> usize {
        (sequence % u64::from(self.clients)) as usize
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { server, clients, rate, size, .. } = self;
        let seconds = self.duration.as_secs_f64();
        write!(f, "Sending {rate} packets/s of {size} bytes from {clients} clients to {server} for {seconds} s")
    }
}

/// Parses a time with its unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if !duration.is_zero() && duration <= LONGEST_RUN => Ok(duration),
        _ => {
            let longest = humantime::format_duration(LONGEST_RUN);
            Err(format!("give a time with its unit, such as 500ms or 30s, of at most {longest}"))
        }
    }
}

/// Parses the address of one server.
pub fn parse_server(text: &str) -> Result<SocketAddr, String> {
    Ok(one_server(crate::hosts::parse_endpoint(text, "127.0.0.1:7777 or [::1]:7777")?)?)
}

/// Refuses an address at which no single server can be.
pub fn one_server(server: SocketAddr) -> Result<SocketAddr, &'static str> {
    let ip = server.ip().to_canonical();
    if server.port() == 0 {
        Err("no server listens on port 0")
    } else if ip.is_unspecified() || ip.is_multicast() || matches!(ip, IpAddr::V4(ip) if ip.is_broadcast()) {
        Err("give the address of one host, such as 127.0.0.1 for this one")
    } else {
        Ok(server)
    }
}

#[cfg(test)]
impl Plan {
    /// Returns a plan for four clients that send a datagram every millisecond between them, for a second.
    pub(super) fn example() -> Self {
        let server = ([127, 0, 0, 1], 7777).into();
        let second = Duration::from_secs(1);
        Self { server, clients: 4, rate: 1000, size: 64, duration: second, linger: second }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schedule_does_not_drift_at_a_rate_that_divides_a_second_badly() {
        let plan = Plan { rate: 3_000_001, ..Plan::example() };
        let count = plan.due_before(LONGEST_RUN);
        assert_eq!(count, 3_000_001 * 86_400);
        assert_eq!(plan.due(count), LONGEST_RUN);
        assert!(plan.due(count - 1) < LONGEST_RUN);
    }

    #[test]
    fn only_the_address_of_one_server_is_accepted() {
        assert!(parse_server("[::1]:7777").is_ok());
        assert_eq!(parse_server("localhost:7777"), parse_server("127.0.0.1:7777"));
        for text in ["0.0.0.0:1", "[::]:1", "224.0.0.1:1", "[ff02::1]:1", "255.255.255.255:1", "127.0.0.1:0", "10.1:1"]
        {
            assert!(parse_server(text).is_err(), "{text}");
        }
    }
}

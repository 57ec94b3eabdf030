//! The outcome of a run, for people and as JSON.

use std::fmt;
use std::net::SocketAddr;

use anyhow::bail;
use hdrhistogram::Histogram;
use serde::Serialize;

use super::Plan;
use super::receiver::Received;
use super::sender::Sent;

/// The asked rate counts as reached when this share of the schedule was sent. The last few datagrams of any run can
/// miss its end by a late wake-up.
const ENOUGH_OF_SCHEDULE: f64 = 0.99;

/// Returns an empty histogram for times of up to an hour, in nanoseconds, to three figures.
pub(super) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid")
}

/// What a run measured. The fields are those of `--json`.
#[derive(Debug, Serialize)]
pub struct Report {
    server: SocketAddr,
    clients: u32,
    size: usize,
    /// For how long datagrams were sent.
    seconds: f64,
    interrupted: bool,
    rate: Rate,
    packets: Packets,
    loss_percent: f64,
    /// The time from each datagram's place in the schedule to its echo. Lost datagrams have none.
    latency_us: Option<Percentiles>,
    /// The part of the latency that passed before the datagram left.
    send_lag_us: Option<Percentiles>,
}

/// Rates, in packets a second.
#[derive(Debug, Serialize)]
struct Rate {
    asked: u64,
    sent: f64,
    received: f64,
    /// Whether this host managed to send what was asked.
    reached: bool,
}

#[derive(Debug, Serialize)]
struct Packets {
    sent: u64,
    /// Datagrams that the schedule called for, but that were not sent. They do not count as lost.
    unsent: u64,
    received: u64,
    lost: u64,
    /// Datagrams that were answered with a challenge for a cookie. They do not count as lost.
    challenged: u64,
    duplicates: u64,
    invalid: u64,
    /// ICMP errors that came back.
    refused: u64,
}

#[derive(Debug, Serialize)]
struct Percentiles {
    p50: f64,
    p99: f64,
    p99_9: f64,
    max: f64,
}

impl Report {
    pub(super) fn new(plan: &Plan, sent: &Sent, received: &Received) -> Self {
        let seconds = sent.elapsed.as_secs_f64();
        let per_second = |packets: u64| if packets == 0 { 0.0 } else { packets as f64 / seconds };
        let lost = sent.packets.saturating_sub(received.packets + received.challenged);
        Self {
            server: plan.server,
            clients: plan.clients,
            size: plan.size,
            seconds,
            interrupted: sent.interrupted,
            rate: Rate {
                asked: plan.rate,
                sent: per_second(sent.packets),
                received: per_second(received.packets),
                reached: sent.packets >= (sent.due as f64 * ENOUGH_OF_SCHEDULE) as u64,
            },
            packets: Packets {
                sent: sent.packets,
                unsent: sent.due - sent.packets,
                received: received.packets,
                lost,
                challenged: received.challenged,
                duplicates: received.duplicates,
                invalid: received.invalid,
                refused: sent.refusals + received.refusals,
            },
            loss_percent: 100.0 * lost as f64 / sent.packets.max(1) as f64,
            latency_us: Percentiles::of(&received.latency),
            send_lag_us: Percentiles::of(&sent.lag),
        }
    }

    /// Returns how many datagrams came back intact.
    pub fn intact(&self) -> u64 {
        self.packets.received
    }

    /// Returns how many datagrams were sent.
    pub fn sent(&self) -> u64 {
        self.packets.sent
    }

    /// Returns how many replies were not what their client had sent.
    pub fn invalid(&self) -> u64 {
        self.packets.invalid
    }

    /// Returns how many datagrams had their turn before the run ended.
    pub(super) fn due(&self) -> u64 {
        self.packets.sent + self.packets.unsent
    }

    /// Fails, with the likely cause, unless some datagram came back intact.
    pub fn ensure_answered(&self) -> anyhow::Result<()> {
        let server = self.server;
        match self.packets {
            Packets { received: 1.., .. } => Ok(()),
            Packets { sent: 0, .. } if self.interrupted => Ok(()),
            Packets { sent: 0, .. } => bail!("the time was up before anything was sent; raise --duration"),
            Packets { invalid: 1.., .. } => {
                bail!("{server} answers, but not with what it was sent; the load needs a server such as `net64 echo`")
            }
            Packets { refused: 1.., .. } => bail!(
                "nothing listens on {server}, or a firewall rejects it; start `net64 router` and `net64 echo` there, \
                 or any UDP echo server"
            ),
            _ => bail!(
                "no reply from {server}; check the address and any firewall, and that `net64 status` there lists a \
                 node and no drops"
            ),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rate, packets, .. } = self;
        if self.interrupted {
            writeln!(f, "Interrupted after {:.1} s", self.seconds)?;
        }
        writeln!(f, "rate      {:.0} packets/s sent, {:.0} echoed", rate.sent, rate.received)?;
        writeln!(f, "loss      {:.3}% ({} of {})", self.loss_percent, packets.lost, packets.sent)?;
        if let (Some(latency), Some(lag)) = (&self.latency_us, &self.send_lag_us) {
            writeln!(f, "latency   {latency} (round trip, from when each packet was due)")?;
            writeln!(f, "send lag  {lag} (the part of it spent before sending)")?;
        }
        if !rate.reached {
            writeln!(
                f,
                "warning   the clients could not reach {} packets/s and left {} unsent: this host is the limit, and \
                 the latency includes its backlog",
                rate.asked, packets.unsent
            )?;
        }
        if packets.invalid > 0 {
            writeln!(f, "warning   {} replies were not what their client had sent", packets.invalid)?;
        }
        if packets.duplicates > 0 {
            writeln!(f, "warning   {} replies were duplicates", packets.duplicates)?;
        }
        Ok(())
    }
}

impl Percentiles {
    fn of(nanos: &Histogram<u64>) -> Option<Self> {
        let at = |quantile| nanos.value_at_quantile(quantile) as f64 / 1000.0;
        (!nanos.is_empty()).then(|| Self { p50: at(0.5), p99: at(0.99), p99_9: at(0.999), max: at(1.0) })
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p99, p99_9, max } = self;
        write!(f, "p50 {p50:.0} µs, p99 {p99:.0} µs, p99.9 {p99_9:.0} µs, max {max:.0} µs")
    }
}

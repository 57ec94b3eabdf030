//! What the test has found, as text to paste into a bug. It has no address and no host name.

use std::fmt::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use net64_router::status::Status;
use net64_userspace::ethtool;
use net64_userspace::interface::{Interface, Stack};

use super::helper::Counts;
use crate::text::inert;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trial {
    Socket,
    Router,
    Takeover,
}

pub(super) struct Measurement {
    counts: Counts,
    /// The time that all CPUs of the host were busy, whatever with.
    busy: Duration,
    /// How long the load was sent for.
    duration: Duration,
}

impl Measurement {
    /// Measures the host while `load` has the second host send for this `duration`.
    pub(super) fn of(duration: Duration, load: impl FnOnce() -> Result<Counts>) -> Result<Self> {
        let before = busy_time()?;
        let counts = load()?;
        Ok(Self { counts, busy: busy_time()?.saturating_sub(before), duration })
    }

    fn per_second(&self, packets: u64) -> f64 {
        packets as f64 / self.duration.as_secs_f64()
    }

    fn microseconds_per_echo(&self) -> f64 {
        self.busy.as_secs_f64() * 1e6 / self.counts.echoed.max(1) as f64
    }
}

/// Returns for how long the host's CPUs have been busy since it started.
fn busy_time() -> Result<Duration> {
    let stat = std::fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
    // The first line has user, nice, system, idle, iowait, irq and softirq.
    let ticks = stat.split_whitespace().skip(1).take(7).enumerate().filter(|(column, _)| !matches!(column, 3 | 4));
    let ticks: u64 = ticks.filter_map(|(_, ticks)| ticks.parse::<u64>().ok()).sum();
    Ok(Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32)
}

pub(super) struct Report {
    /// The lines on the host, and on the router's modes and counts.
    lines: String,
    /// The last line on the router's backend.
    backend: String,
    measurements: Vec<(Trial, Measurement)>,
}

impl Report {
    pub(super) fn new(stack: &Stack) -> Self {
        let host = rustix::system::uname();
        let (kernel, machine) = (host.release().to_string_lossy(), host.machine().to_string_lossy());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut lines =
            format!("net64     {}\nhost      Linux {kernel}, {machine}, {cores} cores\n", env!("CARGO_PKG_VERSION"));
        for device in [&stack.top].into_iter().chain(stack.wires.iter().filter(|wire| wire.index != stack.top.index)) {
            _ = writeln!(lines, "device    {}", inert(&describe(device)));
        }
        Self { lines, backend: String::new(), measurements: Vec::new() }
    }

    /// Notes the router's backend and any fault, unless they are as they were.
    pub(super) fn note_backend(&mut self, status: &Status) {
        let mut text = format!("backend   {}: {}\n", status.backend, inert(&status.backend_reason));
        if let Some(fault) = &status.fast_path_fault {
            _ = writeln!(text, "fault     {}", inert(fault));
        }
        if text != self.backend {
            self.lines += &text;
            self.backend = text;
        }
    }

    pub(super) fn note_counts(&mut self, status: &Status) {
        let packets = &status.packets;
        let percent = |part: u64, all: u64| 100.0 * part as f64 / all.max(1) as f64;
        let (received, sent) =
            (percent(packets.received_by.xdp, packets.received), percent(packets.sent_by.xdp, packets.sent));
        let busy_queues = status.queues.iter().filter(|queue| queue.received > 0).count();
        _ = writeln!(
            self.lines,
            "by XDP    {received:.1}% of packets in and {sent:.1}% out, on {busy_queues} of {} queues",
            status.queues.len()
        );
        _ = writeln!(self.lines, "router    {} loops, {} MiB", status.loops, status.memory_bytes >> 20);
        for (reason, count) in status.drops.iter().filter(|(_, count)| **count > 0) {
            _ = writeln!(self.lines, "dropped   {count} packets: {}", inert(reason));
        }
    }

    pub(super) fn add(&mut self, trial: Trial, measurement: Measurement) {
        self.measurements.push((trial, measurement));
    }

    fn of(&self, wanted: Trial) -> Option<&Measurement> {
        self.measurements.iter().find(|(trial, _)| *trial == wanted).map(|(_, measurement)| measurement)
    }
}

fn describe(device: &Interface) -> String {
    let driver = ethtool::driver(&device.name).unwrap_or_else(|_| "no driver".to_owned());
    let channels = device.channels();
    let ring = ethtool::rx_ring_entries(&device.name).map(|entries| format!(", ring {entries}")).unwrap_or_default();
    format!("{driver}, MTU {}, queues {} in and {} out{ring}", device.mtu, channels.rx_queues(), channels.tx_queues())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}\n{:<10}{:>12}{:>12}{:>12}{:>10}{:>14}",
            self.lines, "", "sent/s", "echoed/s", "lost", "damaged", "CPU µs/echo"
        )?;
        for (trial, measurement) in &self.measurements {
            let name = match trial {
                Trial::Socket => "socket",
                Trial::Router => "net64",
                Trial::Takeover => "takeover",
            };
            let Counts { sent, echoed, damaged } = measurement.counts;
            let (rate_sent, rate_echoed) = (measurement.per_second(sent), measurement.per_second(echoed));
            write!(
                f,
                "{name:<10}{rate_sent:>12.0}{rate_echoed:>12.0}{:>12}{damaged:>10}",
                sent.saturating_sub(echoed)
            )?;
            match trial {
                Trial::Takeover => writeln!(f)?,
                _ => writeln!(f, "{:>14.2}", measurement.microseconds_per_echo())?,
            }
        }

        let Some((socket, router)) = self.of(Trial::Socket).zip(self.of(Trial::Router)) else { return Ok(()) };
        let rate = router.counts.echoed as f64 / socket.counts.echoed.max(1) as f64;
        let cpu = router.microseconds_per_echo() / socket.microseconds_per_echo();
        writeln!(f, "\nNet64 echoed {rate:.2} times as many packets as the socket, for {cpu:.2} times the CPU each.")?;
        if router.counts.echoed >= router.counts.sent - router.counts.sent / 100 {
            writeln!(f, "It kept up with the second host, so it may be able to do more.")?;
        }
        Ok(())
    }
}

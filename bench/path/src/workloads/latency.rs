//! Round-trip times of 64-byte echoes from an open-loop sender, at rising rates until each server is saturated.

use std::time::Duration;

use anyhow::Result;
use net64_bench_kit::{Summary, print_table};

use super::Bench;
use crate::charts::{self, Curve};
use crate::clients::{Histogram, Outcome, Schedule, Traffic};
use crate::contenders::*;

const CONTENDERS: &[Contender] = &[NET64, NET64_SLEEP, NET64_SPIN, RECVFROM];

pub(super) const RATES: [u32; 10] = [100, 1000, 10_000, 50_000, 100_000, 150_000, 200_000, 300_000, 400_000, 600_000];

const BYTES: u16 = 64;
/// With the default rounds, enough for a 99.9th percentile.
const FEWEST_REQUESTS: u32 = 70;
/// A server that loses more than this in most rounds is saturated, and sits the higher rates out.
const SATURATED: f64 = 0.01;
/// Up to this rate the clients are woken for each reply, which is quicker. Above it, waking them would load the server.
const WAKING_RATE: u32 = 10_000;
const CLIENT_POLL: Duration = Duration::from_micros(20);

pub(super) fn run(bench: &Bench<'_>) -> Result<()> {
    let (flows, moderation) = (bench.options.flows, bench.moderation());
    println!("\n## Round trips: {BYTES}-byte echoes, {flows} flows, open loop, bursts at least {moderation:?} apart");
    let traffic = Traffic { flows, ports: 1, request_bytes: BYTES, reply_bytes: BYTES, poll: Duration::ZERO };
    let mut rigs = bench.rigs(CONTENDERS, Job::ECHO, |_| traffic)?;
    let mut curves: Vec<_> = rigs.iter().map(|rig| Curve { name: rig.contender.name, points: Vec::new() }).collect();
    let mut rows = Vec::new();
    for &rate in &bench.options.rate {
        let requests = FEWEST_REQUESTS.max((f64::from(rate) * bench.run.round_time.as_secs_f64()) as u32);
        let schedule = Schedule { requests, rate, random: true, moderation };
        let results = bench.run.interleave(&mut rigs, |rig| {
            rig.traffic.poll = if rate > WAKING_RATE { CLIENT_POLL } else { Duration::ZERO };
            rig.take_turn(|turn| Ok(turn.send(schedule)?.0))
        })?;
        let mut results = results.iter();
        rigs.retain(|rig| {
            let (name, Some(turns)) = (rig.contender.name, results.next()) else { return false };
            let loss = Summary::by(turns, |turn: &Outcome| 1.0 - turn.answered as f64 / turn.sent as f64).median;
            let all = Histogram::sum(turns.iter().map(|turn| &turn.round_trips));
            let [p50, p99] = [0.5, 0.99].map(|share| Summary::by(turns, |turn| turn.round_trips.micros(share)));
            let cells = [
                p50.to_string(),
                p99.to_string(),
                format!("{:.0}", all.micros(0.999)),
                format!("{:.2}%", 100.0 * loss),
            ];
            rows.push([rate.to_string(), name.to_owned()].into_iter().chain(cells).collect());
            if let Some(curve) = curves.iter_mut().find(|curve| curve.name == name && loss <= SATURATED) {
                curve.points.push((rate.into(), [p50.median, p99.median]));
            }
            loss <= SATURATED
        });
    }
    print_table(&["packets a second", "server", "p50, µs", "p99, µs", "p99.9 of all rounds, µs", "lost"], &rows);
    charts::curves(
        bench.options.charts.as_deref(),
        "latency",
        charts::Axes::Logarithmic,
        ["p50", "p99"].map(|title| (title, "round trip, µs")),
        &curves,
    )
}

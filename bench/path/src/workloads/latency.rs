//! Round-trip times of 64-byte echoes from an open-loop sender, at rising rates until each server is saturated.

use std::time::Duration;

use anyhow::Result;
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::Bench;
use crate::charts::{self, Axes, Curve, CurvePanel, Point};
use crate::clients::{Histogram, Outcome, Schedule, Traffic};
use crate::contenders::{Contender, Job, NET64, NET64_SLEEP, NET64_SPIN, RECVFROM};

const CONTENDERS: &[Contender] = &[NET64, NET64_SLEEP, NET64_SPIN, RECVFROM];

pub(super) const RATES: [u32; 10] = [100, 1000, 10_000, 50_000, 100_000, 150_000, 200_000, 300_000, 400_000, 600_000];

const BYTES: u16 = 64;
/// The fewest requests in a turn. With the default rounds, that is enough for a 99.9th percentile.
const MIN_REQUESTS: u32 = 70;
/// A server that loses more than this share in most rounds is saturated, and is not measured at the rates that follow.
const MAX_LOSS: f64 = 0.01;
/// Up to this rate the clients are woken for each reply, which is quicker. Above it, waking them would load the server.
const WAKING_RATE: u32 = 10_000;
/// The rates at which the median round trip has a target.
const TARGET_RATES: [u32; 2] = [1000, 10_000];
const CLIENT_POLL: Duration = Duration::from_micros(20);

/// One server's figures at one rate. The times are in microseconds.
struct Figures {
    p50: Summary,
    p99: Summary,
    /// The 99.9th percentile of all rounds together, since one round has too few requests for it.
    p999: f64,
    /// The share of requests that were lost in the median round.
    loss: f64,
}

impl Figures {
    fn of(turns: &[Outcome]) -> Self {
        Self {
            p50: Summary::by(turns, |turn| turn.round_trips.micros(0.5)),
            p99: Summary::by(turns, |turn| turn.round_trips.micros(0.99)),
            p999: Histogram::sum(turns.iter().map(|turn| &turn.round_trips)).micros(0.999),
            loss: Summary::by(turns, |turn| 1.0 - turn.answered as f64 / turn.sent as f64).median,
        }
    }

    fn row(&self, rate: u32, name: &str) -> Vec<String> {
        vec![
            rate.to_string(),
            name.to_owned(),
            self.p50.to_string(),
            self.p99.to_string(),
            format!("{:.0}", self.p999),
            format!("{:.2}%", 100.0 * self.loss),
        ]
    }
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let flows = bench.options.flows;
    let moderation = bench.moderation();
    println!("\n## Round trips: {BYTES}-byte echoes, {flows} flows, open loop, bursts at least {moderation:?} apart");

    let traffic = Traffic { flows, ports: 1, request_bytes: BYTES, reply_bytes: BYTES, poll: Duration::ZERO };
    let mut runners = bench.runners(CONTENDERS, Job::ECHO, |_| traffic)?;
    let mut curves: Vec<_> =
        runners.iter().map(|runner| Curve { name: runner.contender.name, points: Vec::new() }).collect();
    let mut rows = Vec::new();
    for &rate in &bench.options.rate {
        let requests = MIN_REQUESTS.max((f64::from(rate) * bench.run.round_time.as_secs_f64()) as u32);
        let schedule = Schedule { requests, rate, random: true, moderation };
        let results = bench.run.interleave(&mut runners, |runner| {
            runner.traffic.poll = if rate > WAKING_RATE { CLIENT_POLL } else { Duration::ZERO };
            runner.take_turn(|turn| Ok(turn.send(schedule)?.outcome))
        })?;

        let turns_of =
            |wanted: &Contender| Some(&results[runners.iter().position(|it| it.contender.name == wanted.name)?]);
        if let Some((ours, theirs)) = turns_of(&NET64).zip(turns_of(&RECVFROM)).filter(|_| TARGET_RATES.contains(&rate))
        {
            let ratio = Summary::ratio(ours, theirs, |turn| turn.round_trips.micros(0.5));
            targets.judge(&format!("Round trip at {rate} a second, net64 over recvfrom"), &ratio, Bound::AtMost(1.15));
        }

        let mut unsaturated = Vec::new();
        for (runner, turns) in runners.into_iter().zip(results) {
            let name = runner.contender.name;
            let figures = Figures::of(&turns);
            rows.push(figures.row(rate, name));
            if figures.loss <= MAX_LOSS {
                if let Some(curve) = curves.iter_mut().find(|curve| curve.name == name) {
                    curve.points.push(Point { rate: rate.into(), figures: [figures.p50.median, figures.p99.median] });
                }
                unsaturated.push(runner);
            }
        }
        runners = unsaturated;
    }

    print_table(&["packets a second", "server", "p50, µs", "p99, µs", "p99.9 of all rounds, µs", "lost"], &rows);
    let unit = "round trip, µs";
    let panels = [CurvePanel { title: "p50", unit }, CurvePanel { title: "p99", unit }];
    charts::curves(bench.options.charts.as_deref(), "latency", Axes::Logarithmic, panels, &curves)
}

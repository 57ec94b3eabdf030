//! A node is killed, a router takes over, and a router is killed and started again, each under traffic.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::{Process, wait_until};
use rustix::process::Signal;

use super::BACKENDS;
use crate::workloads::Bench;
use crate::workloads::trial::Trial;

const CLIENTS: u32 = 1000;
const RATE: u32 = 20_000;
const TIME: Duration = Duration::from_millis(1500);
const LINGER: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    NodeKilled,
    Takeover,
    RouterKilled,
}

impl Fault {
    const ALL: [Self; 4] = [Self::None, Self::NodeKilled, Self::Takeover, Self::RouterKilled];

    fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::NodeKilled => "a node is killed",
            Self::Takeover => "takeover",
            Self::RouterKilled => "the router is killed and started",
        }
    }
}

/// The figures of one trial.
struct Outcome {
    /// How long the fault lasted. For a node, that is from the signal until its frames were back and its sessions inherited.
    fault_ms: f64,
    packets_lost: f64,
    longest_round_trip_ms: f64,
}

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    println!("\n## Faults under {RATE} packets a second from {CLIENTS} clients, on two nodes that inherit");
    let trials = bench.run.rounds.div_ceil(3);
    let mut rows = Vec::new();
    for backend in BACKENDS {
        for fault in Fault::ALL {
            let outcomes: Vec<_> = (0..trials).map(|_| run_trial(bench, backend, fault)).collect::<Result<_>>()?;
            let worst = |figure: fn(&Outcome) -> f64| Summary::of([outcomes.iter().map(figure).fold(0.0, f64::max)]);
            let reclaim = worst(|outcome| outcome.fault_ms);
            let pause = worst(|outcome| outcome.longest_round_trip_ms);
            let lost = worst(|outcome| outcome.packets_lost);

            if fault == Fault::NodeKilled {
                let what = format!("{backend}: ms from a node's death to its frames");
                targets.judge(&what, &reclaim, Bound::AtMost(100.0));
            } else if fault == Fault::Takeover {
                targets.judge(&format!("{backend}: ms of pause in a takeover"), &pause, Bound::AtMost(200.0));
                targets.judge(&format!("{backend}: packets lost in a takeover"), &lost, Bound::AtMost(0.0));
            }

            let reclaim = if fault == Fault::NodeKilled { reclaim.to_string() } else { String::new() };
            rows.push(vec![backend.to_owned(), fault.name().to_owned(), lost.to_string(), pause.to_string(), reclaim]);
        }
    }
    println!("The worst of {trials} trials");
    print_table(&["backend", "fault", "packets lost", "longest round trip, ms", "frames back, ms"], &rows);
    Ok(())
}

fn run_trial(bench: &Bench<'_>, backend: &str, fault: Fault) -> Result<Outcome> {
    let trial = Trial::new(bench)?;
    let router = trial.start_router(backend, "--inherit")?;
    let nodes = [trial.start_net64("echo", "echoing")?, trial.start_net64("echo", "echoing")?];
    let load = trial.start_load(CLIENTS, RATE, TIME, LINGER)?;
    wait_until("every client", || (trial.status().ok()?.sessions.accepted == CLIENTS).then_some(()))?;
    bench.run.sleep(TIME / 8)?;

    let start = Instant::now();
    let _new_router: Option<Process> = match fault {
        Fault::None => None,
        Fault::NodeKilled => {
            nodes[0].signal(Signal::KILL);
            wait_until("its frames", || {
                let status = trial.status().ok()?;
                (status.nodes.len() + status.nodes_leaving == 1).then_some(())
            })?;
            None
        }
        Fault::Takeover => Some(trial.start_router(backend, "--inherit --takeover")?),
        Fault::RouterKilled => {
            router.signal(Signal::KILL);
            router.wait_for_exit()?;
            Some(trial.start_router(backend, "--inherit")?)
        }
    };
    let fault_ms = 1e3 * start.elapsed().as_secs_f64();
    ensure!(start.elapsed() < TIME * 3 / 4, "the fault took {fault_ms:.0} ms, and outlasted the load");

    let report = load.finish()?;
    ensure!(trial.status()?.sessions.accepted == CLIENTS, "sessions were lost");
    Ok(Outcome {
        fault_ms,
        packets_lost: report.figure("/packets/lost"),
        longest_round_trip_ms: report.figure("/latency_us/max") / 1e3,
    })
}

//! A node is killed, a router takes over, and a router is killed and started again, each under traffic.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Summary, Targets, print_table};
use net64_testbed::{Process, wait_until};
use rustix::process::Signal;

use super::{BACKENDS, Bench, Stage};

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

struct Outcome {
    /// From the signal until the node's frames were back and its sessions inherited.
    milliseconds: f64,
    lost: f64,
    longest_round_trip: f64,
}

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    println!("\n## Faults under {RATE} packets a second from {CLIENTS} clients, on two nodes that inherit");
    let faults = [
        (Fault::None, "none"),
        (Fault::NodeKilled, "a node is killed"),
        (Fault::Takeover, "takeover"),
        (Fault::RouterKilled, "the router is killed and started"),
    ];
    let mut rows = Vec::new();
    for backend in BACKENDS {
        for (fault, name) in faults {
            let trials: Vec<_> =
                (0..bench.run.rounds.div_ceil(3)).map(|_| trial(bench, backend, fault)).collect::<Result<_>>()?;
            let worst = |figure: fn(&Outcome) -> f64| Summary::of([trials.iter().map(figure).fold(0.0, f64::max)]);
            let (reclaim, pause, lost) =
                (worst(|it| it.milliseconds), worst(|it| it.longest_round_trip), worst(|it| it.lost));
            if fault == Fault::NodeKilled {
                targets.judge(
                    &format!("{backend}: ms from a node's death to its frames"),
                    &reclaim,
                    Bound::AtMost(100.0),
                );
            } else if fault == Fault::Takeover {
                targets.judge(&format!("{backend}: ms of pause in a takeover"), &pause, Bound::AtMost(200.0));
                targets.judge(&format!("{backend}: packets lost in a takeover"), &lost, Bound::AtMost(0.0));
            }
            let reclaim = if fault == Fault::NodeKilled { reclaim.to_string() } else { String::new() };
            rows.push(vec![backend.to_owned(), name.to_owned(), lost.to_string(), pause.to_string(), reclaim]);
        }
    }
    println!("The worst of {} trials", bench.run.rounds.div_ceil(3));
    print_table(&["backend", "fault", "packets lost", "longest round trip, ms", "frames back, ms"], &rows);
    Ok(())
}

fn trial(bench: &Bench<'_>, backend: &str, fault: Fault) -> Result<Outcome> {
    let stage = Stage::new(bench)?;
    let router = stage.router(backend, "--inherit")?;
    let nodes = [stage.net64("echo", "echoing")?, stage.net64("echo", "echoing")?];
    let load = stage.load(CLIENTS, RATE, TIME, LINGER)?;
    wait_until("every client", || stage.status().is_ok_and(|it| it.sessions.accepted == CLIENTS).then_some(()))?;
    bench.run.sleep(TIME / 8)?;

    let start = Instant::now();
    let _successor: Option<Process> = match fault {
        Fault::None => None,
        Fault::NodeKilled => {
            nodes[0].signal(Signal::KILL);
            wait_until("its frames", || {
                stage.status().is_ok_and(|it| it.nodes.len() + it.nodes_leaving == 1).then_some(())
            })?;
            None
        }
        Fault::Takeover => Some(stage.router(backend, "--inherit --takeover")?),
        Fault::RouterKilled => {
            router.signal(Signal::KILL);
            router.wait_for_exit()?;
            Some(stage.router(backend, "--inherit")?)
        }
    };
    let milliseconds = 1e3 * start.elapsed().as_secs_f64();
    ensure!(start.elapsed() < TIME * 3 / 4, "the fault took {milliseconds:.0} ms, and outlasted the load");
    let [lost, longest] = load.figures(["/packets/lost", "/latency_us/max"])?;
    ensure!(stage.status()?.sessions.accepted == CLIENTS, "sessions were lost");
    Ok(Outcome { milliseconds, lost, longest_round_trip: longest / 1e3 })
}

//! A slow server is offered up to ten times what it can handle.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use net64_bench_kit::{Bound, Summary, Targets, cores, print_table};
use net64_testbed::Process;
use rustix::process::Pid;

use super::{Bench, Stage};
use crate::charts::{self, Curve};
use crate::servers::Program;
use crate::servers::slow::CAPACITY;

const CLIENTS: u32 = 200;
const MULTIPLES: [f64; 6] = [0.5, 0.9, 1.2, 2.0, 5.0, 10.0];

/// A router's backend, and whether it shares the node's core. If not it runs beside the clients, as the kernel's receive
/// path does for the socket server.
type Server = (&'static str, Option<(&'static str, bool)>);

const SERVERS: [Server; 4] = [
    ("net64", Some(("xdp", false))),
    ("net64-socket", Some(("socket", false))),
    ("net64, one core", Some(("xdp", true))),
    ("recvfrom", None),
];

/// So short that what is still queued at the end does not count as goodput.
const LINGER: Duration = Duration::from_millis(10);

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let time = bench.run.round_time * bench.run.rounds * 2;
    println!("\n## Overload: {CLIENTS} clients for {time:?}, and a server that can handle {CAPACITY} packets a second");
    let (mut rows, mut curves, mut shares) = (Vec::new(), Vec::new(), Vec::new());
    for server @ (name, _) in SERVERS {
        let mut points = Vec::new();
        for rate in MULTIPLES.map(|multiple| (multiple * f64::from(CAPACITY)) as u32) {
            let (stage, _processes) = start(bench, server)?;
            let figures = ["/rate/received", "/latency_us/p50", "/latency_us/p99"];
            let [goodput, p50, p99] = stage.load(CLIENTS, rate, time, LINGER)?.figures(figures)?;
            let cells = [f64::from(rate), goodput, p50 / 1e3, p99 / 1e3].map(|it| Summary::of([it]).to_string());
            rows.push([name.to_owned()].into_iter().chain(cells).collect());
            points.push((f64::from(rate), [goodput, p99 / 1e3]));
        }
        if server.1.is_some() {
            let goodput = points.iter().map(|(_, [goodput, _])| *goodput);
            let share = goodput.clone().skip(3).fold(f64::MAX, f64::min) / goodput.fold(0.0, f64::max);
            let what = format!("overload: least goodput at 2 to 10 times, over the peak, {name}");
            targets.judge(&what, &Summary::of([share]), Bound::AtLeast(0.9));
        }
        curves.push(Curve { name, points });
        shares.push(vec![name.to_owned(), quiet_loss(bench, server, time)?.to_string()]);
    }
    print_table(&["server", "offered", "goodput", "p50, ms", "p99, ms"], &rows);
    print_table(&["server", "per cent lost by 20 clients at 20 Hz, beside 10 that offer 5 times capacity"], &shares);
    let panels = [("goodput", "echoes a second"), ("p99", "round trip, ms")];
    charts::curves(bench.options.charts.as_deref(), "overload", charts::Axes::FromZero, panels, &curves)
}

fn start<'a>(bench: &'a Bench<'a>, (_, router): Server) -> Result<(Stage<'a>, Vec<Process>)> {
    let stage = Stage::new(bench)?;
    let processes = match router {
        Some((backend, shares_core)) => {
            let router = stage.router(backend, "")?;
            for task in fs::read_dir(format!("/proc/{}/task", router.pid()))?.filter(|_| !shares_core) {
                cores::pin(Pid::from_raw(task?.file_name().to_string_lossy().parse()?), bench.run.cores.client)?;
            }
            vec![router, stage.server(Program::SlowNode)?]
        }
        None => vec![stage.server(Program::SlowSocket)?],
    };
    Ok((stage, processes))
}

/// The quiet clients join once the overload is under way.
fn quiet_loss(bench: &Bench<'_>, server: Server, time: Duration) -> Result<Summary> {
    let (stage, _processes) = start(bench, server)?;
    let _loud = stage.load(10, 5 * CAPACITY, 2 * time, LINGER)?;
    bench.run.sleep(time / 2)?;
    Ok(Summary::of(stage.load(20, 400, time, 3 * time / 4)?.figures(["/loss_percent"])?))
}

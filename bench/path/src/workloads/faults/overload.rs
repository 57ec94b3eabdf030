//! A slow server is offered up to ten times what it can handle.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use net64_bench_kit::{Bound, Summary, Targets, cores, print_table};
use net64_testbed::Process;
use rustix::process::Pid;

use crate::charts::{self, Axes, Curve, CurvePanel, Point};
use crate::servers::Program;
use crate::servers::slow::CAPACITY;
use crate::workloads::Bench;
use crate::workloads::trial::Trial;

const CLIENTS: u32 = 200;
/// The rates that are offered, as multiples of the server's capacity.
const MULTIPLES: [f64; 6] = [0.5, 0.9, 1.2, 2.0, 5.0, 10.0];
/// From this multiple up, the goodput has a target.
const HEAVY_OVERLOAD: f64 = 2.0;

/// How long the clients wait for late replies: so short that what is still queued at the end does not count as goodput.
const LINGER: Duration = Duration::from_millis(10);

/// One of the slow servers that are compared.
struct SlowServer {
    name: &'static str,
    /// The router in front of the server. Without one, the server has a plain socket.
    router: Option<RouterSetup>,
}

struct RouterSetup {
    backend: &'static str,
    /// Whether the router shares the node's core. If not, it runs beside the clients, as the kernel's receive path does for
    /// the socket server.
    shares_core: bool,
}

const SERVERS: [SlowServer; 4] = [
    SlowServer { name: "net64", router: Some(RouterSetup { backend: "xdp", shares_core: false }) },
    SlowServer { name: "net64-socket", router: Some(RouterSetup { backend: "socket", shares_core: false }) },
    SlowServer { name: "net64, one core", router: Some(RouterSetup { backend: "xdp", shares_core: true }) },
    SlowServer { name: "recvfrom", router: None },
];

pub fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    let time = bench.run.round_time * bench.run.rounds * 2;
    println!("\n## Overload: {CLIENTS} clients for {time:?}, and a server that can handle {CAPACITY} packets a second");

    let cell = |figure: f64| Summary::of([figure]).to_string();
    let mut rows = Vec::new();
    let mut quiet_rows = Vec::new();
    let mut curves = Vec::new();
    for server in &SERVERS {
        let name = server.name;
        let mut points = Vec::new();
        let mut peak_goodput = 0.0_f64;
        let mut least_overloaded_goodput = f64::MAX;
        for multiple in MULTIPLES {
            let rate = (multiple * f64::from(CAPACITY)) as u32;
            let trial = Trial::new(bench)?;
            let _processes = server.start(bench, &trial)?;
            let report = trial.start_load(CLIENTS, rate, time, LINGER)?.finish()?;

            let goodput = report.figure("/rate/received");
            let p50 = report.figure("/latency_us/p50") / 1e3;
            let p99 = report.figure("/latency_us/p99") / 1e3;
            rows.push(vec![name.to_owned(), cell(rate.into()), cell(goodput), cell(p50), cell(p99)]);
            points.push(Point { rate: rate.into(), figures: [goodput, p99] });
            peak_goodput = peak_goodput.max(goodput);
            if multiple >= HEAVY_OVERLOAD {
                least_overloaded_goodput = least_overloaded_goodput.min(goodput);
            }
        }

        if server.router.is_some() {
            let what = format!("overload: least goodput at 2 to 10 times, over the peak, {name}");
            targets.judge(&what, &Summary::of([least_overloaded_goodput / peak_goodput]), Bound::AtLeast(0.9));
        }
        curves.push(Curve { name, points });
        quiet_rows.push(vec![name.to_owned(), cell(quiet_clients_loss(bench, server, time)?)]);
    }

    print_table(&["server", "offered", "goodput", "p50, ms", "p99, ms"], &rows);
    print_table(
        &["server", "per cent lost by 20 clients at 20 Hz, beside 10 that offer 5 times capacity"],
        &quiet_rows,
    );
    let panels =
        [CurvePanel { title: "goodput", unit: "echoes a second" }, CurvePanel { title: "p99", unit: "round trip, ms" }];
    charts::curves(bench.options.charts.as_deref(), "overload", Axes::FromZero, panels, &curves)
}

impl SlowServer {
    /// Starts the server's processes, which run until they are dropped.
    fn start(&self, bench: &Bench<'_>, trial: &Trial<'_>) -> Result<Vec<Process>> {
        let Some(setup) = &self.router else { return Ok(vec![trial.start_server(Program::SlowSocket)?]) };
        let router = trial.start_router(setup.backend, "")?;
        if !setup.shares_core {
            for task in fs::read_dir(format!("/proc/{}/task", router.pid()))? {
                let thread = task?.file_name().to_string_lossy().parse()?;
                cores::pin(Pid::from_raw(thread), bench.run.cores.client)?;
            }
        }
        Ok(vec![router, trial.start_server(Program::SlowNode)?])
    }
}

/// The percentage of packets that a few quiet clients lose, who join once others are overloading the server.
fn quiet_clients_loss(bench: &Bench<'_>, server: &SlowServer, time: Duration) -> Result<f64> {
    let trial = Trial::new(bench)?;
    let _processes = server.start(bench, &trial)?;
    let _loud = trial.start_load(10, 5 * CAPACITY, 2 * time, LINGER)?;
    bench.run.sleep(time / 2)?;
    let quiet = trial.start_load(20, 400, time, 3 * time / 4)?;
    Ok(quiet.finish()?.figure("/loss_percent"))
}

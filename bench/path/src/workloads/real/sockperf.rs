//! sockperf's server, beside its own client on an ordinary socket.

use anyhow::{Context, Result, ensure};
use net64_bench_kit::{Summary, print_table};

use super::host::{Host, Way};
use crate::clients::SERVER_PORT;
use crate::workloads::Bench;

/// The client's modes: one message at a time, and a steady stream of which every message is answered.
const MODES: [(&str, &str); 2] =
    [("ping-pong", "ping-pong --mps 10000"), ("50,000 a second", "under-load --mps 50000 --reply-every 1")];

/// One run of the client. The times are in microseconds.
struct Turn {
    cpu_per_echo: f64,
    p50: f64,
    p99: f64,
}

pub fn run(bench: &Bench<'_>) -> Result<()> {
    println!("\n## sockperf: 64-byte messages from one client");
    let command = |port: u16| ["sockperf", "server", "-p", &port.to_string()].map(str::to_owned).to_vec();
    let start = |way| Host::start(bench, way, SERVER_PORT..=SERVER_PORT, command, "to block on socket");
    let mut hosts = Way::BOTH.into_iter().map(start).collect::<Result<Vec<_>>>()?;

    let mut rows = Vec::new();
    let mut ratios = Vec::new();
    for (mode, arguments) in MODES {
        let turns = bench.run.interleave(&mut hosts, |host| take_turn(host, arguments))?;
        for (host, turns) in hosts.iter().zip(&turns) {
            let figures = [|turn: &Turn| turn.cpu_per_echo, |turn: &Turn| turn.p50, |turn: &Turn| turn.p99];
            let figures = figures.map(|figure| Summary::by(turns, figure).to_string());
            rows.push([&[mode.to_owned(), host.way.name().to_owned()], &figures[..], &[host.share_on_xdp()?]].concat());
        }
        ratios.push(format!("{mode} {}", Summary::ratio(&turns[0], &turns[1], |turn| turn.cpu_per_echo)));
    }
    print_table(&["client", "server", "CPU an echo, µs", "p50 round trip, µs", "p99, µs", "on XDP"], &rows);
    println!("CPU an echo, net64 exec over socket: {}", ratios.join("; "));
    Ok(())
}

fn take_turn(host: &Host<'_>, arguments: &str) -> Result<Turn> {
    host.wait_until_served()?;
    let network = host.trial.network();
    let mut client = network.client.namespace.command("sockperf");
    client.args(arguments.split(' ')).args(["--full-rtt", "--msg-size", "64", "--time", "1"]);
    client.args(["-i", &network.server.ipv4.to_string(), "-p", &SERVER_PORT.to_string()]);

    let cpu_before = host.cpu_time()?;
    let output = client.output().context("cannot run sockperf")?;
    let cpu = host.cpu_time()? - cpu_before;

    let report = String::from_utf8_lossy(&output.stdout);
    let figure = |label: &str| {
        let number = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
        number.with_context(|| format!("sockperf printed no {label:?}:\n{report}"))
    };
    let echoes = figure("ReceivedMessages=")?;
    ensure!(echoes > 0.0, "sockperf's server answered nothing");
    let cpu_per_echo = cpu.as_secs_f64() * 1e6 / echoes;
    Ok(Turn { cpu_per_echo, p50: figure("percentile 50.000 =")?, p99: figure("percentile 99.000 =")? })
}

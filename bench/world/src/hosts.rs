//! The shipped commands on a veth pair: `serve` with one shard on one core, and `bots` on the other.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use net64_bench_kit::napi::Napi;
use net64_bench_kit::{Bound, Run, Summary, Targets, cores, print_table, sys};
use net64_testbed::{Host, Network, Process, wait_until};
use net64_world::shard::BASELINE_BYTES;
use tempfile::TempDir;

const BACKENDS: [&str; 3] = ["xdp", "io-uring", "socket"];

/// The time between the shard's reports, which is how long each measurement lasts.
const REPORT_INTERVAL: Duration = Duration::from_secs(4);

/// Each round takes a server's whole life, so there are fewer rounds than in other benchmarks.
const MAX_ROUNDS: u32 = 3;

#[derive(Clone, Copy)]
struct Sample {
    /// The share of the time that the server's core was busy.
    core: f64,
    /// The share of that core that the shard and the store used.
    shard: f64,
    /// The 99th percentile of the shard's ticks, in milliseconds.
    p99: f64,
    /// The snapshots that each player got in a second.
    rate: f64,
    in_view: f64,
    /// How much the shard and the store grew for each player.
    bytes: f64,
}

/// The clocks at the start or the end of a measurement.
struct Clocks {
    wall: Instant,
    core_idle: Duration,
    shard_cpu: Duration,
}

fn spawn(host: &Host, core: usize, folder: &TempDir, words: &str) -> Result<Process> {
    let program = PathBuf::from(std::env::var_os("NET64_BIN").context("set NET64_BIN, or use `cargo xtask bench`")?);
    let mut command = host.namespace.command(program.with_file_name("net64-world"));
    command
        .args(words.split(' '))
        .current_dir(folder)
        .env("NET64_CONTROL", folder.path().join("control"))
        .env_remove("SUDO_UID");
    host.namespace.run(|| {
        cores::pin(None, core)?;
        Ok(Process::spawn(command)?)
    })
}

/// Has a host's own core do its receiving, which veth would leave to the sender's.
fn receive_on(host: &Host, core: usize) -> Result<Napi> {
    // Without an XDP program, veth uses NAPI only if this end has GRO and the other has no TSO.
    let status =
        host.namespace.command("ethtool").args(["-K", &host.iface, "gro", "on", "tso", "off"]).output()?.status;
    ensure!(status.success(), "`ethtool -K` failed");
    let napi = host.namespace.run(|| Napi::on_core(&host.iface, core))?;
    napi.preempt(true)?;
    Ok(napi)
}

/// Returns the figures of the shard's last report, by name.
fn last_report(world: &Process) -> HashMap<String, f64> {
    let output = world.output();
    let fields = output.lines().rfind(|line| line.starts_with("shard=")).unwrap_or_default().split(' ');
    fields
        .filter_map(|field| field.split_once('='))
        .filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?)))
        .collect()
}

/// Returns the id of a node's process, once the router has logged it.
fn pid_of(world: &Process, node: &str) -> Result<u32> {
    let prefix = format!("({node}, pid ");
    world.wait_for_output(&prefix)?;
    let output = world.output();
    let pid = output.split_once(&prefix).and_then(|(_, rest)| rest.split(')').next()).context("the log has no pid")?;
    Ok(pid.parse()?)
}

fn private_bytes(pid: u32) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("there is no RssAnon")?;
    Ok(1024.0 * kibibytes.trim().trim_end_matches(" kB").parse::<f64>()?)
}

fn sample(run: &Run, backend: &str, players: usize) -> Result<Sample> {
    // The devices get names like no other on the machine, so that their NAPI threads can be found.
    let server = format!("s{:x}", fastrand::u32(..));
    let client = format!("c{:x}", fastrand::u32(..));
    let network = Network::with_names(1, &server, &client)?;
    let folder = TempDir::new()?;

    let place = crate::PLACE;
    let radius = crate::radius_for(players);
    let flags = format!(
        "--shards 1 --spawn {},{} --spread {radius} --report {}s",
        place.latitude,
        place.longitude,
        REPORT_INTERVAL.as_secs()
    );
    let world = spawn(
        &network.server,
        run.cores.server,
        &folder,
        &format!("serve {flags} -- --iface {server} --backend {backend}"),
    )?;
    let shard = pid_of(&world, "world-shard-0")?;
    let store = pid_of(&world, "world-store")?;
    let resident_bytes = || anyhow::Ok(private_bytes(shard)? + private_bytes(store)?);
    let _threads = [receive_on(&network.server, run.cores.server)?, receive_on(&network.client, run.cores.client)?];
    let empty = resident_bytes()?;

    let _bots = spawn(
        &network.client,
        run.cores.client,
        &folder,
        &format!("bots {players} --server {}:7777", network.server.ipv4),
    )?;
    wait_until("the bots to log in", || (last_report(&world).get("players") == Some(&(players as f64))).then_some(()))?;
    run.sleep(REPORT_INTERVAL)?;

    let read_clocks = || {
        let wall = Instant::now();
        anyhow::Ok(Clocks {
            wall,
            core_idle: cores::idle_time(run.cores.server)?,
            shard_cpu: sys::cpu_time(shard)? + sys::cpu_time(store)?,
        })
    };
    let before = read_clocks()?;
    run.sleep(REPORT_INTERVAL + Duration::from_millis(100))?;
    let after = read_clocks()?;
    let report = last_report(&world);
    ensure!(report["players"] == players as f64, "players were lost:\n{}", world.output());

    let share = |time: Duration| time.div_duration_f64(after.wall - before.wall);
    Ok(Sample {
        core: 1.0 - share(after.core_idle.saturating_sub(before.core_idle)),
        shard: share(after.shard_cpu - before.shard_cpu),
        p99: report["tick_p99_us"] / 1e3,
        rate: report["snapshots_a_second"] / players as f64,
        in_view: report["in_view"],
        bytes: (resident_bytes()? - empty) / players as f64,
    })
}

pub fn measure(run: &Run, targets: &mut Targets) -> Result<()> {
    net64_testbed::check_privileges().map_err(|reason| anyhow!("{reason}; run the benchmark as root"))?;
    let rounds = run.rounds.min(MAX_ROUNDS);
    println!("\n## The router, a shard and the store on one core, over veth: {rounds} rounds of {REPORT_INTERVAL:?}\n");
    let mut rows = Vec::new();
    let mut total_bytes = Vec::new();
    for players in [500, 1000] {
        let mut results = BACKENDS.map(|_| Vec::new());
        for _ in 0..rounds {
            for (backend, samples) in BACKENDS.iter().zip(&mut results) {
                samples.push(sample(run, backend, players)?);
            }
        }

        let [on_xdp, _, on_sockets] = &results;
        for (backend, samples) in BACKENDS.iter().zip(&results) {
            let median = |figure: fn(&Sample) -> f64| format!("{:.1}", Summary::by(samples, figure).median);
            rows.push(vec![
                players.to_string(),
                (*backend).to_owned(),
                Summary::ratio(samples, on_sockets, |sample| sample.core).to_string(),
                median(|sample| 100.0 * sample.core),
                median(|sample| 100.0 * sample.shard),
                median(|sample| sample.p99),
                median(|sample| sample.rate),
                median(|sample| sample.in_view),
            ]);
        }
        total_bytes.push(players as f64 * Summary::by(on_xdp, |sample| sample.bytes).median);
        if players == 1000 {
            targets.judge(
                "p99 tick in ms, 1000 players on XDP",
                &Summary::by(on_xdp, |sample| sample.p99),
                Bound::AtMost(crate::HALF_A_TICK),
            );
        }
    }
    print_table(
        &[
            "players",
            "backend",
            "CPU over sockets",
            "core, %",
            "shard and store, %",
            "p99 tick, ms",
            "snapshots a second",
            "in view",
        ],
        &rows,
    );

    let first = total_bytes[1] / 1000.0 - BASELINE_BYTES as f64;
    let further = (total_bytes[1] - total_bytes[0]) / 500.0 - BASELINE_BYTES as f64;
    println!(
        "Resident memory of the shard and the store, for each player: {BASELINE_BYTES} bytes of baselines, and besides those"
    );
    println!(
        "{first:.0} for the first 1,000 and {further:.0} for the last 500 of those, with chunks, items and SQLite's cache"
    );
    targets.judge("Bytes a player beyond its baselines, first 1000", &Summary::of([first]), Bound::AtMost(1000.0));
    Ok(())
}

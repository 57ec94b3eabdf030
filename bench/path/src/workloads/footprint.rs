//! What a router with two nodes costs for being there: its CPU time while nothing arrives, and its memory.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use super::Bench;
use crate::clients::Traffic;
use crate::contenders::{Job, NET64};
use crate::runner::Turn;

const NODES: u16 = 2;
const SESSIONS: [u32; 3] = [0, 1000, 100_000];
/// The longest time for which idling is measured, so that silent sessions stay open throughout.
const MAX_IDLE_TIME: Duration = Duration::from_secs(10);

struct Sample {
    /// Per cent of a core, for the router, its nodes and its NAPI thread.
    cpu: Summary,
    frame_memory_bytes: f64,
    /// All else that the router has resident: its code, heap, stacks, tables and rings.
    other_bytes: f64,
}

pub(super) fn run(bench: &Bench<'_>, targets: &mut Targets) -> Result<()> {
    println!("\n## An idle router with {NODES} nodes");
    let traffic = Traffic { flows: 0, ports: NODES, request_bytes: 64, reply_bytes: 64, poll: Duration::ZERO };
    let mut runner = bench.runner(&NET64, Job { processes: NODES, ..Job::ECHO }, traffic)?;
    let mut samples = Vec::new();
    for sessions in SESSIONS {
        runner.traffic.flows = sessions;
        samples.push(runner.take_turn(|turn| sample(bench, turn))?);
    }

    let megabytes = |bytes: f64| Summary::of([bytes / 1e6]);
    let mut rows = Vec::new();
    for (sessions, sample) in SESSIONS.iter().zip(&samples) {
        rows.push(vec![
            sessions.to_string(),
            sample.cpu.to_string(),
            megabytes(sample.frame_memory_bytes).to_string(),
            megabytes(sample.other_bytes).to_string(),
        ]);
    }
    print_table(&["silent sessions", "per cent of a core", "frame areas, MB", "other memory, MB"], &rows);

    let empty = &samples[0];
    targets.judge("Idle router and nodes, per cent of a core", &empty.cpu, Bound::AtMost(0.5));
    targets.judge("MB beyond the frames, before any session", &megabytes(empty.other_bytes), Bound::AtMost(20.0));

    // A router allocates its tables at the start, so it takes a smaller one to show what they cost. The entries that
    // are empty in the larger are charged to those that are not.
    drop(runner);
    let [_, few, many] = SESSIONS;
    let job = Job { processes: NODES, max_sessions: Some(few), ..Job::ECHO };
    let small = bench.runner(&NET64, job, Traffic { flows: few, ..traffic })?.take_turn(|turn| sample(bench, turn))?;
    let large = &samples[2];
    let bytes_per_session = (large.other_bytes - small.other_bytes) / f64::from(many - few);
    targets.judge("Bytes a session", &Summary::of([bytes_per_session]), Bound::AtMost(256.0));
    Ok(())
}

fn sample(bench: &Bench<'_>, turn: &mut Turn<'_>) -> Result<Sample> {
    let time = (bench.run.round_time * 2).min(MAX_IDLE_TIME / bench.run.rounds);
    let mut cpu_percentages = Vec::new();
    for _ in 0..bench.run.rounds {
        let cpu_before = turn.cpu_time()?;
        let start = Instant::now();
        bench.run.sleep(time)?;
        cpu_percentages.push(100.0 * (turn.cpu_time()? - cpu_before).div_duration_f64(start.elapsed()));
    }

    let router = turn.server.router.as_ref().context("there is no router")?;
    let frame_memory_bytes = router.status()?.frame_memory_bytes as f64;
    let other_bytes = resident_bytes(turn.server.processes[0].pid())? - frame_memory_bytes;
    Ok(Sample { cpu: Summary::of(cpu_percentages), frame_memory_bytes, other_bytes })
}

fn resident_bytes(pid: u32) -> Result<f64> {
    let memory = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let kibibytes = memory.lines().find_map(|line| line.strip_prefix("Rss:")?.trim().strip_suffix(" kB"));
    Ok(1024.0 * kibibytes.context("the kernel reports no resident memory")?.parse::<f64>()?)
}

//! What a packet costs the engine, from its descriptor to its reply's completion, and what it costs the node.
//!
//! All runs on one thread, and on one core unless the row says otherwise.
//! The NIC's stand-in has just written each packet, as the kernel has in copy mode.

mod meter;
mod rows;
mod stepping;
mod workload;

use std::time::Instant;

use anyhow::{Context, Result};
use meter::{Costs, Part, Stopwatch};
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use rows::{Caches, Row};
use workload::Workload;

use crate::stand_ins::Host;

/// The rows that matter most.
const MAIN_ROWS: [Row; 2] = [rows::BASELINE, rows::MANY_SESSIONS];

/// How many packets come before those that are stepped through, so that frames have been round.
const WARMING_PACKETS: usize = 8192;

/// The row as it is run when instructions are counted.
///
/// A step takes tens of microseconds, so any other than a main row gets a short batch, which shares a turn's work less.
fn as_stepped(row: Row) -> Row {
    let is_main = MAIN_ROWS.iter().any(|main| main.name == row.name);
    if is_main || !row.shortcuts { row } else { Row { batch: row.batch.min(32), ..row } }
}

fn chosen(filter: &str) -> impl Iterator<Item = Row> {
    rows::ALL.into_iter().filter(move |row| row.name.contains(filter))
}

/// A line of a table: the row's name, the engine's figure, its two halves, and the node's figure.
fn cells(row: Row, turns: &[Costs]) -> Vec<String> {
    let mut cells = vec![row.name.to_owned(), Summary::by(turns, Costs::engine).to_string()];
    for part in [Part::Receive, Part::Send, Part::Node] {
        cells.push(match row.server {
            rows::Server::Net64 => Summary::by(turns, |costs| costs[part]).to_string(),
            rows::Server::Swap => String::new(),
        });
    }
    cells
}

pub fn report_instructions(run: &Run, filter: &str) -> Result<()> {
    let mut table = Vec::new();
    for row in chosen(filter).filter(|row| row.caches == Caches::Warm) {
        run.check_interrupt()?;
        let batch = as_stepped(row).batch;
        let totals = stepping::count(crate::copy_of_self("stepped")?.arg(row.name))?;
        let costs = totals.each_of(batch);

        let mut line = cells(row, &[costs]);
        line.push(batch.to_string());
        table.push(line);
    }
    print_table(&["instructions a packet", "engine", "receiving", "sending", "node", "batch"], &table);
    Ok(())
}

/// Runs one row, in the process whose instructions are counted.
pub fn run_stepped(name: &str) -> Result<()> {
    let row = rows::ALL.into_iter().find(|row| row.name == name).context("there is no such row")?;
    let row = as_stepped(row);
    let host = Host::new()?;
    let mut workload = Workload::new(&host, row)?;
    for _ in 0..WARMING_PACKETS / row.batch {
        workload.batch(&mut Stopwatch::new())?;
    }
    workload.batch(&mut stepping::Stepped::new()?)?;
    workload.check()
}

pub fn report_time(run: &Run, targets: &mut Targets, filter: &str) -> Result<()> {
    let hosts = chosen(filter).map(|_| Host::new()).collect::<Result<Vec<_>>>()?;
    let mut workloads = Vec::new();
    for (host, row) in hosts.iter().zip(chosen(filter)) {
        workloads.push(Workload::new(host, row)?.with_cores(run.cores));
    }

    let turn_time = run.round_time / 2;
    let results = run.interleave(&mut workloads, |workload| {
        let started = Instant::now();
        let mut stopwatch = Stopwatch::new();
        let mut packets = 0;
        while packets == 0 || started.elapsed() < turn_time {
            workload.batch(&mut stopwatch)?;
            packets += workload.row.batch;
        }
        workload.check()?;
        Ok(stopwatch.totals.each_of(packets))
    })?;

    let table: Vec<_> = chosen(filter).zip(&results).map(|(row, turns)| cells(row, turns)).collect();
    println!("\nThe rows are many, so each has half a round at a time: {turn_time:?}");
    print_table(&["ns a packet", "engine", "receiving", "sending", "node"], &table);

    let turns_of =
        |row: Row| chosen(filter).position(|other| other.name == row.name).map(|position| &results[position]);
    let ratio = |ours, theirs| Some(Summary::ratio(turns_of(ours)?, turns_of(theirs)?, Costs::engine));
    if let Some(ratio) = ratio(rows::BASELINE, rows::SWAP) {
        println!("\nWith {}, the engine takes {ratio} times as long as {}", rows::BASELINE.name, rows::SWAP.name);
    }
    if let Some(ratio) = ratio(rows::MANY_SESSIONS, rows::BASELINE) {
        targets.judge("engine time, 100,000 sessions over 1,000", &ratio, Bound::AtMost(2.0));
    }
    Ok(())
}

//! What a packet costs the engine, from its descriptor to its reply's completion, and what it costs the node.
//!
//! All runs on one thread, and on one core unless the row says otherwise.
//! The NIC's stand-in has just written each packet, as the kernel has in copy mode.

mod meter;
mod rig;
mod rows;
mod stepping;

use std::time::Instant;

use anyhow::{Context, Result};
use meter::{Costs, Part, Stopwatch};
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use rig::Rig;
use rows::{Caches, Row};

use crate::stage::Host;

/// The rows that have a target for instructions.
const JUDGED: [Row; 2] = [rows::PLAIN, rows::CROWD];

/// How many packets come before those that are stepped through, so that frames have been round.
const WARMING_PACKETS: usize = 8192;

fn is_judged(row: Row) -> bool {
    JUDGED.iter().any(|judged| judged.name == row.name)
}

/// A step takes tens of microseconds, so a row without a target gets a short batch, which shares a turn's work less.
fn as_stepped(row: Row) -> Row {
    if is_judged(row) || !row.shortcuts { row } else { Row { batch: row.batch.min(32), ..row } }
}

fn chosen(filter: &str) -> impl Iterator<Item = Row> {
    rows::ALL.into_iter().filter(move |row| row.name.contains(filter))
}

/// The engine's figure, its two halves and the node's.
fn cells(row: Row, turns: &[Costs]) -> Vec<String> {
    let mut cells = vec![row.name.to_owned(), Summary::by(turns, Costs::engine).to_string()];
    cells.extend([Part::Receive, Part::Send, Part::Node].map(|part| match row.server {
        rows::Server::Net64 => Summary::by(turns, |costs| costs[part]).to_string(),
        rows::Server::Swap => String::new(),
    }));
    cells
}

pub fn report_instructions(run: &Run, targets: &mut Targets, filter: &str) -> Result<()> {
    let mut table = Vec::new();
    for row in chosen(filter).filter(|row| row.caches == Caches::Warm) {
        run.check_interrupt()?;
        let costs = stepping::count(crate::copy_of_self("stepped")?.arg(row.name))?.each_of(as_stepped(row).batch);
        table.push([cells(row, &[costs]), vec![as_stepped(row).batch.to_string()]].concat());
        if is_judged(row) {
            let what = format!("engine instructions a packet, {}", row.name);
            targets.judge(&what, &Summary::of([costs.engine()]), Bound::AtMost(400.0));
        }
    }
    print_table(&["instructions a packet", "engine", "receiving", "sending", "node", "batch"], &table);
    Ok(())
}

/// The process whose instructions are counted.
pub fn be_stepped(name: &str) -> Result<()> {
    let row = rows::ALL.into_iter().find(|row| row.name == name).context("there is no such row")?;
    let (row, host) = (as_stepped(row), Host::new()?);
    let mut rig = Rig::new(&host, row)?;
    (0..WARMING_PACKETS / row.batch).try_for_each(|_| rig.batch(&mut Stopwatch::new()))?;
    rig.batch(&mut stepping::Stepped::new()?)?;
    rig.check()
}

pub fn report_time(run: &Run, targets: &mut Targets, filter: &str) -> Result<()> {
    let hosts = chosen(filter).map(|_| Host::new()).collect::<Result<Vec<_>>>()?;
    let rigs = hosts.iter().zip(chosen(filter)).map(|(host, row)| Rig::new(host, row).map(|rig| rig.on(run.cores)));
    let turn_time = run.round_time / 2;
    let results = run.interleave(&mut rigs.collect::<Result<Vec<_>>>()?, |rig| {
        let (started, mut stopwatch, mut packets) = (Instant::now(), Stopwatch::new(), 0);
        while packets == 0 || started.elapsed() < turn_time {
            rig.batch(&mut stopwatch)?;
            packets += rig.row.batch;
        }
        rig.check()?;
        Ok(stopwatch.totals.each_of(packets))
    })?;

    let table: Vec<_> = chosen(filter).zip(&results).map(|(row, turns)| cells(row, turns)).collect();
    println!("\nThe rows are many, so each has half a round at a time: {turn_time:?}");
    print_table(&["ns a packet", "engine", "receiving", "sending", "node"], &table);
    let turns_of = |row: Row| chosen(filter).position(|other| other.name == row.name).map(|place| &results[place]);
    let ratio = |ours, theirs| Some(Summary::ratio(turns_of(ours)?, turns_of(theirs)?, Costs::engine));
    if let Some(ratio) = ratio(rows::PLAIN, rows::SWAP) {
        println!("\nWith {}, the engine takes {ratio} times as long as {}", rows::PLAIN.name, rows::SWAP.name);
    }
    if let Some(ratio) = ratio(rows::CROWD, rows::PLAIN) {
        targets.judge("engine time, 100,000 sessions over 1,000", &ratio, Bound::AtMost(2.0));
    }
    Ok(())
}

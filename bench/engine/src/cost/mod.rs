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

/// How many packets of each row are stepped through, and how many come first so that frames have been round.
/// A step takes tens of microseconds, so this is a smaller batch than is timed, and shares a turn's fixed work less.
const STEPPED_PACKETS: usize = 64;
const WARMING_PACKETS: usize = 8192;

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
        let costs = stepping::count(crate::copy_of_self("stepped")?.arg(row.name))?.each_of(STEPPED_PACKETS);
        table.push(cells(row, &[costs]));
        if [rows::PLAIN.name, rows::CROWD.name].contains(&row.name) {
            let what = format!("engine instructions a packet, {}", row.name);
            targets.judge(&what, &Summary::of([costs.engine()]), Bound::AtMost(400.0));
        }
    }
    print_table(&["instructions a packet", "engine", "receiving", "sending", "node"], &table);
    Ok(())
}

/// The process whose instructions are counted.
pub fn be_stepped(name: &str) -> Result<()> {
    let row = rows::ALL.into_iter().find(|row| row.name == name).context("there is no such row")?;
    let (row, host) = (Row { batch: row.batch.min(STEPPED_PACKETS), ..row }, Host::new()?);
    let mut rig = Rig::new(&host, row)?;
    (0..WARMING_PACKETS / row.batch).try_for_each(|_| rig.batch(&mut Stopwatch::new()))?;
    let mut meter = stepping::Stepped::new()?;
    (0..STEPPED_PACKETS / row.batch).try_for_each(|_| rig.batch(&mut meter))?;
    rig.check()
}

pub fn report_time(run: &Run, targets: &mut Targets, filter: &str) -> Result<()> {
    let hosts = chosen(filter).map(|_| Host::new()).collect::<Result<Vec<_>>>()?;
    let rigs = hosts.iter().zip(chosen(filter)).map(|(host, row)| Rig::new(host, row).map(|rig| rig.on(run.cores)));
    let results = run.interleave(&mut rigs.collect::<Result<Vec<_>>>()?, |rig| {
        let (started, mut stopwatch, mut packets) = (Instant::now(), Stopwatch::new(), 0);
        while packets == 0 || started.elapsed() < run.round_time {
            rig.batch(&mut stopwatch)?;
            packets += rig.row.batch;
        }
        rig.check()?;
        Ok(stopwatch.totals.each_of(packets))
    })?;

    let table: Vec<_> = chosen(filter).zip(&results).map(|(row, turns)| cells(row, turns)).collect();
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

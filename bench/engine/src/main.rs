//! The router's engine and the SDK, with no kernel between them and the packets.
//!
//! [`cost`] finds what a packet costs in time and in instructions, [`latency`] how soon a node has it, and
//! [`footprint`] how much memory a session takes. All run the code that ships. Only the NIC, the clients and the
//! daemon are [`stand_ins`].

mod cost;
mod footprint;
mod latency;
mod stand_ins;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};
use net64_bench_kit::Options;

/// The router's engine without a kernel. Exits non-zero if a target is missed
#[derive(Parser)]
#[command(name = "cargo xtask bench engine")]
struct Args {
    #[command(flatten)]
    options: Options,
    /// Run just this part; may be repeated
    #[arg(long, value_name = "PART")]
    only: Vec<Section>,
    /// Measure the cost of just the rows whose names contain this, to profile them for instance
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    rows: String,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// The memory that tables and rings take
    Memory,
    /// The instructions that a packet costs
    Instructions,
    /// The time that a packet costs
    Time,
    /// From a descriptor to a spinning node
    Latency,
}

/// What the harness starts copies of itself for.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Stepped { row: String },
    #[command(hide = true)]
    Node { control: PathBuf, core: usize },
}

fn main() -> ExitCode {
    let Args { options, only, rows, role } = Args::parse();
    if let Some(role) = role {
        let outcome = match role {
            Role::Stepped { row } => cost::run_stepped(&row),
            Role::Node { control, core } => latency::run_node(&control, core),
        };
        if let Err(error) = outcome {
            eprintln!("benchmark: {error:#}");
            return ExitCode::FAILURE;
        }
        return ExitCode::SUCCESS;
    }

    let wanted = |section| only.is_empty() || only.contains(&section);
    options.run(|run, targets| {
        if wanted(Section::Memory) {
            footprint::report(targets)?;
        }
        if wanted(Section::Instructions) {
            cost::report_instructions(run, &rows)?;
        }
        if wanted(Section::Time) {
            cost::report_time(run, targets, &rows)?;
        }
        if wanted(Section::Latency) {
            latency::report(run, targets)?;
        }
        Ok(())
    })
}

/// A command that starts this program again, in one of its [roles](Role).
fn copy_of_self(role: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find this program")?);
    command.arg(role);
    Ok(command)
}

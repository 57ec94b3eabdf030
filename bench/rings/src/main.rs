//! The ring beside other queues, and beside the least that the hardware allows.

mod contest;
mod latency;
mod throughput;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use net64_bench_kit::{Options, Run, Targets};

/// Measures the ring beside other queues
#[derive(Parser)]
// There are many contenders, and each needs little time.
#[command(mut_arg("round_ms", |arg| arg.default_value("60")))]
struct Arguments {
    /// Run only the contests whose names begin with one of these: latency, buffers, messages, stream, contended, exclusive
    #[arg(value_name = "CONTEST")]
    only: Vec<String>,
    #[command(flatten)]
    options: Options,
    /// Be the far end of this channel
    #[arg(long, hide = true)]
    partner: Option<String>,
}

fn main() -> ExitCode {
    let Arguments { only, options, partner } = Arguments::parse();
    let Some(channel) = partner else {
        return options.run(|run, targets| run_contests(&only, run, targets));
    };
    match latency::serve(&channel) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("benchmark's partner: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the contests whose names begin with one of `prefixes`, or all of them if there is no prefix.
fn run_contests(prefixes: &[String], run: &Run, targets: &mut Targets) -> Result<()> {
    let mut contests = latency::contests();
    contests.extend(throughput::contests());

    let names: Vec<&str> = contests.iter().map(|contest| contest.name.as_str()).collect();
    for prefix in prefixes {
        ensure!(names.iter().any(|name| name.starts_with(prefix)), "no contest is {prefix:?}; choose from {names:?}");
    }

    for contest in &mut contests {
        if prefixes.is_empty() || prefixes.iter().any(|prefix| contest.name.starts_with(prefix)) {
            contest.run(run, targets)?;
        }
    }
    Ok(())
}

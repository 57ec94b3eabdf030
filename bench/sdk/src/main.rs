//! What the SDK's conveniences cost and save, with the shipped router on XDP over a veth pair.

mod broadcast;
mod deployment;
mod layers;

use std::process::ExitCode;

use clap::Parser;
use net64_bench_kit::Options;

/// Measures broadcast, the socket layer and the bridge
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Be this server
    #[arg(long, hide = true, value_enum)]
    serve: Option<layers::Server>,
}

fn main() -> ExitCode {
    let Arguments { options, serve } = Arguments::parse();
    if let Some(server) = serve {
        let Err(error) = server.serve();
        eprintln!("benchmark's server: {error}");
        return ExitCode::FAILURE;
    }
    options.run(|run, targets| {
        broadcast::measure(run, targets)?;
        layers::measure(run)
    })
}

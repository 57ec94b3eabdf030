//! The benchmarks of a cluster, whose two hosts are network namespaces.

mod hop;
mod loss;
mod node;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use net64_bench_kit::{Options, Run, Targets, cores};
use net64_cluster_rig::{Etcd, Lan};

/// Measures the hop between two hosts, and how soon a lost host is noticed. Needs root
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench cluster --")]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

fn main() -> ExitCode {
    Arguments::parse().options.run(measure)
}

fn measure(run: &Run, targets: &mut Targets) -> Result<()> {
    net64_testbed::check_privileges().map_err(|reason| anyhow!("{reason}; run the benchmark as root"))?;
    let net64 = PathBuf::from(std::env::var_os("NET64_BIN").context("set NET64_BIN, or use `cargo xtask bench`")?);
    let lan = Lan::new(&net64.with_file_name(""));
    let _etcd = Etcd::start(&lan);

    // A host's processes inherit the core that this thread has when it starts them.
    let mut hosts = [lan.host(1), lan.host(2)];
    for (host, core) in hosts.iter_mut().zip([run.cores.client, run.cores.server]) {
        cores::pin(None, core)?;
        host.start_router();
        host.start_gateway("", "");
    }
    cores::pin(None, run.cores.client)?;
    for host in &hosts {
        host.wait_for_links(1);
    }

    hop::measure(run, &lan, &hosts)?;
    loss::measure(run, targets, &hosts)
}

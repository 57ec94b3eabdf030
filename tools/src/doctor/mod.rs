//! `net64 doctor`: what a router would get on this host, and why. It changes nothing.
//!
//! [`gather`] reads the host into plain [`facts`]. [`backend`], [`host`], [`firewall`] and [`device`] judge those without
//! a system call, and so can be tested on hardware that is not at hand.

mod backend;
mod device;
mod drivers;
mod facts;
mod firewall;
mod gather;
mod host;
mod placement;
mod report;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use facts::{Device, Firewall, Host};
use net64_router::status::Status;
use net64_router::{Config, PortRange};
use report::{InterfaceReport, Report};

use crate::control::ControlArg;

/// The arguments of `net64 doctor`.
#[derive(clap::Args)]
pub struct Args {
    /// Look at this interface [default: every interface, except loopback, that is up and has more than a link-local
    /// address]
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// Look at the firewall's rules for this port or range of ports [default: the ports of the running router, or else
    /// a router's default]
    #[arg(long, value_name = "N|N-M", value_delimiter = ',')]
    port: Vec<PortRange>,
    /// Work out the memory of a router for this many nodes
    #[arg(long, value_name = "N", default_value_t = Config::default().max_nodes)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    max_nodes: u16,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: ControlArg,
}

/// Prints the report. No finding makes it fail.
pub fn run(args: Args) -> anyhow::Result<()> {
    let running = Status::fetch(args.control.path().as_deref()).ok();
    let devices = gather::devices(args.iface.as_deref(), running.as_ref())?;
    let ports = if args.port.is_empty() { gather::served_ports(running.as_ref()) } else { args.port };
    let report = judge(&gather::host(args.max_nodes), &gather::firewall(ports), &devices, args.iface.is_some());
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(())
}

fn judge(host: &Host, firewall: &Firewall, devices: &[Device], named: bool) -> Report {
    let interfaces = Vec::from_iter(devices.iter().map(|device| InterfaceReport {
        name: device.name.clone(),
        prediction: backend::predict(host, Some(device)),
        memory_bytes: host.footprint(device).ok().map(|footprint| footprint.total_bytes),
        frame_memory_bytes: host.footprint(device).ok().map(|footprint| footprint.frame_bytes),
        findings: device::findings(host, device),
    }));
    let named_device = if named { devices.first() } else { None };
    let prediction = backend::predict(host, named_device);
    let mut findings = host::findings(host);
    findings.extend(firewall::findings(firewall, devices));
    Report { prediction, named, findings, interfaces }
}

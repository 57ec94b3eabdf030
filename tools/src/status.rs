//! `net64 status`.

use std::io::{self, Write};

use anyhow::Result;
use net64_router::status::{Frames, Packets, Port, Status};

use crate::control::ControlArg;
use crate::text::inert;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: ControlArg,
}

pub fn run(args: Args) -> Result<()> {
    let status = Status::fetch(args.control.path().as_deref())?;
    let mut out = io::stdout().lock();
    let printed =
        if args.json { writeln!(out, "{}", serde_json::to_string_pretty(&status)?) } else { print(&mut out, &status) };
    crate::unless_cut_off(printed)
}

fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Packets { received, sent, received_by, sent_by, .. } = &status.packets;
    let Frames { free, with_kernel, with_nodes, .. } = status.frames;
    let addresses: Vec<_> = status.addresses.iter().map(ToString::to_string).collect();
    let drops = status.drops.iter().filter(|&(_, &count)| count > 0);
    let drops: Vec<_> = drops.map(|(reason, count)| format!("{count} {reason}")).collect();

    writeln!(out, "backend   {}: {}", status.backend, inert(&status.backend_reason))?;
    if let Some(fault) = &status.fast_path_fault {
        writeln!(out, "fault     {fault}")?;
    }
    writeln!(out, "serving   port {} of {}", status.ports.join(", "), addresses.join(", "))?;
    if !status.config_reload_ok {
        writeln!(out, "settings  the last reload failed, and the log says why")?;
    }
    writeln!(out, "sessions  {} accepted, {} pending", status.sessions.accepted, status.sessions.pending)?;
    writeln!(out, "received  {received} ({} by XDP, {} by socket)", received_by.xdp, received_by.socket)?;
    writeln!(out, "sent      {sent} ({} by XDP, {} by socket)", sent_by.xdp, sent_by.socket)?;
    writeln!(out, "dropped   {}", if drops.is_empty() { "nothing".to_owned() } else { drops.join(", ") })?;

    writeln!(out, "frames    {free} free, {with_kernel} with the kernel, {with_nodes} with nodes")?;
    let (all, frames) = (status.memory_bytes >> 20, status.frame_memory_bytes >> 20);
    writeln!(out, "memory    {all} MiB in all, of which {frames} are frames")?;

    let leaving = match status.nodes_leaving {
        0 => String::new(),
        count => format!(", and {count} detached but still mapping frames"),
    };
    writeln!(out, "nodes     {} of {}{leaving}", status.nodes.len(), status.max_nodes)?;

    if !status.nodes.is_empty() {
        writeln!(out, "\nNODE            PID  PORT        SESSIONS  FRAMES       PACKETS  STATE     ACCESS    NAME")?;
    }
    for node in &status.nodes {
        let ports: Vec<_> = node.ports.iter().map(u16::to_string).collect();
        let port = format!("{}{}", ports.join(","), if node.pool { " pool" } else { "" });
        writeln!(
            out,
            "{:<11} {:>7}  {port:<10} {:>9} {:>7} {:>13}  {:<8}  {:<8}  {}",
            node.address,
            node.pid,
            node.sessions,
            node.inbox_frames,
            node.packets_received,
            node.state.to_string(),
            if node.isolated { "isolated" } else { "trusted" },
            node.name
        )?;
    }
    print_ports(out, &status.by_port)
}

fn print_ports(out: &mut impl Write, ports: &[Port]) -> io::Result<()> {
    if !ports.is_empty() {
        writeln!(out, "\n PORT  STATE       PACKETS IN       BYTES IN   PACKETS OUT      BYTES OUT     DROPPED  NAME")?;
    }
    for Port { port, state, name, packets_received, bytes_received, packets_sent, bytes_sent, packets_dropped } in ports
    {
        writeln!(
            out,
            "{port:>5}  {:<8} {packets_received:>13} {bytes_received:>14} {packets_sent:>13} {bytes_sent:>14} \
             {packets_dropped:>11}  {name}",
            state.to_string()
        )?;
    }
    Ok(())
}

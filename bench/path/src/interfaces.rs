//! What the benchmark needs to know of a network interface, in the calling thread's namespace.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, bail};
use net64_userspace::interface::Interface;

/// The index of the transmit drops among the figures of a row of `/proc/net/dev`.
const TRANSMIT_DROPS_COLUMN: usize = 11;

/// The first IPv4 address of an interface.
pub fn ipv4_of(interface: &Interface) -> Result<Ipv4Addr> {
    for address in &interface.addresses {
        if let IpAddr::V4(address) = address {
            return Ok(*address);
        }
    }
    bail!("{} has no IPv4 address", interface.name)
}

/// How many packets an interface has failed to send. On veth, these are the packets that found the other end's ring full.
pub fn transmit_drops(iface: &str) -> Result<u64> {
    let table = fs::read_to_string("/proc/thread-self/net/dev")?;
    let row = table.lines().find_map(|line| line.trim_start().strip_prefix(iface)?.strip_prefix(':'));
    let drops = row.and_then(|row| row.split_whitespace().nth(TRANSMIT_DROPS_COLUMN));
    Ok(drops.context("the interface has gone")?.parse()?)
}

//! Ports for servers on the machine's own loopback interface.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{fs, mem, process};

/// The lowest port that is given out. Most services have theirs below it.
const LOWEST_PORT: u16 = 10_000;

/// Returns a UDP port that is free and stays so: the kernel does not give it to clients, and no other call returns it,
/// in any process, while this process lives.
///
/// # Panics
///
/// If there is no such port.
pub fn free_udp_port() -> u16 {
    let ephemeral = ephemeral_ports();
    let bound = bound_ports();
    let mut ports: Vec<u16> =
        (LOWEST_PORT..=u16::MAX).filter(|port| !ephemeral.contains(port) && !bound.contains(port)).collect();

    // Each process starts somewhere else, so that it does not take over a port that a test has only just left.
    let start = (process::id() as usize * 101).checked_rem(ports.len()).unwrap_or(0);
    ports.rotate_left(start);
    let port = ports.into_iter().find(|&port| reserve(port));
    port.expect("no UDP port is free outside the ephemeral range; narrow the sysctl net.ipv4.ip_local_port_range")
}

/// Reserves a port, and returns whether it could. The lock is an abstract socket's name, which all users share, needs
/// no file, and ends with the process.
fn reserve(port: u16) -> bool {
    let name = SocketAddr::from_abstract_name(format!("net64-testbed-port-{port}"));
    let Ok(lock) = name.and_then(|name| UnixDatagram::bind_addr(&name)) else { return false };
    mem::forget(lock);
    true
}

fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut bounds = text.split_whitespace().filter_map(|word| word.parse().ok());
    bounds.next().unwrap_or(32_768)..=bounds.next().unwrap_or(60_999)
}

/// Returns the bound UDP ports, from the kernel's tables. A trial bind would be simpler, but a child that another
/// thread forks at that moment would hold the port until it calls exec.
fn bound_ports() -> HashSet<u16> {
    let mut ports = HashSet::new();
    for name in ["udp", "udp6"] {
        let table = fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
        ports.extend(table.lines().filter_map(local_port));
    }
    ports
}

/// Reads the local port from a line of `/proc/net/udp`, whose second column is `ADDRESS:PORT` in hexadecimal.
fn local_port(line: &str) -> Option<u16> {
    let (_, port) = line.split_whitespace().nth(1)?.rsplit_once(':')?;
    u16::from_str_radix(port, 16).ok()
}

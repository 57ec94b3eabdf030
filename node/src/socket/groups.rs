//! Telling the address of a group of hosts from that of one host.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};

/// Whether this is a multicast or broadcast address. No packet comes from one, so a send to it is never a reply.
pub(super) fn is_group(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_multicast() || ip.is_broadcast() || is_subnet_broadcast(ip),
        IpAddr::V6(ip) => ip.is_multicast(),
    }
}

/// Asks the kernel whether this is the broadcast address of one of the subnets in this thread's network namespace.
fn is_subnet_broadcast(ip: Ipv4Addr) -> bool {
    // The smallest subnet that has a broadcast address has two bits for its hosts, and that address sets them all.
    if ip.to_bits().trailing_ones() < 2 {
        return false;
    }
    let Ok(probe) = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)) else { return false };
    // Connecting sends nothing. A broadcast address is refused until the socket has `SO_BROADCAST`, whereas a route
    // that prohibits an address gives the same error either way.
    let connect = || probe.connect((ip, 1)).map_err(|error| error.kind());
    connect() == Err(ErrorKind::PermissionDenied) && probe.set_broadcast(true).is_ok() && connect().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_address_of_the_loopback_subnet_is_a_group_and_its_hosts_are_not() {
        for group in ["127.255.255.255", "255.255.255.255", "239.1.2.4", "ff02::1"] {
            assert!(is_group(group.parse().unwrap()), "{group}");
        }
        for host in ["127.0.0.1", "127.0.0.255", "::1"] {
            assert!(!is_group(host.parse().unwrap()), "{host}");
        }
    }
}

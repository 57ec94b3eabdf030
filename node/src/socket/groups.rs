//! Telling the address of a group of hosts from that of one host.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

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
    let Ok(probe) = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None) else {
        return false;
    };
    // Connecting sends nothing. A broadcast address is refused until the socket has `SO_BROADCAST`, whereas a route
    // that prohibits an address gives the same error either way.
    let connect = || rustix::net::connect(&probe, &SocketAddrV4::new(ip, 1));
    connect() == Err(Errno::ACCESS)
        && rustix::net::sockopt::set_socket_broadcast(&probe, true).is_ok()
        && connect().is_ok()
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

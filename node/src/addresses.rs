//! IP addresses in the one form that events give them, so that two addresses of the same peer are equal.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

/// Joins the parts of an address. `scope` is called only for an IPv6 address that needs an interface: a link-local one,
/// or a multicast one.
#[inline(always)]
pub(crate) fn join(ip: IpAddr, port: u16, scope: impl FnOnce() -> u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast() => {
            SocketAddrV6::new(ip, port, 0, scope()).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}

/// The index of the interface that an address names, or zero.
#[inline]
pub(crate) fn scope_of(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

/// An address as an event would give it: IPv4 is not mapped to IPv6, there is no flow label, and there is a scope only
/// where one means something.
#[inline]
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    join(address.ip().to_canonical(), address.port(), || scope_of(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_needs_an_interface_keeps_its_scope() {
        for (given, expected) in [
            ("[fe80::1%3]:9", "[fe80::1%3]:9"),
            ("[ff02::1%3]:9", "[ff02::1%3]:9"),
            ("[2001:db8::1%3]:9", "[2001:db8::1]:9"),
            ("[::ffff:192.0.2.1%3]:9", "192.0.2.1:9"),
        ] {
            assert_eq!(canonical(given.parse().unwrap()), expected.parse().unwrap());
        }
    }
}

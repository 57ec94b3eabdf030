//! A flow in the form in which packets carry it.

use bytemuck::{Pod, Zeroable, cast};
use net64_abi::address::Address;
use net64_abi::packet::{Flow, Ip};
use net64_abi::record::EventRecord;

use crate::Nanos;

/// The addresses and ports of a client's packet, in the order and the byte order of its headers. They are thus copied,
/// hashed and compared as whole words, and for IPv4 as only two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    /// The client's and then ours. For IPv4 both are in the first word, and the others mean nothing.
    pub(crate) addresses: [u64; 4],
    /// The client's and then ours.
    pub(crate) ports: u32,
    is_v6: u32,
}

impl Key {
    #[inline(always)]
    pub(crate) fn v4(addresses: u64, ports: u32) -> Self {
        Self { addresses: [addresses, 0, 0, 0], ports, is_v6: 0 }
    }

    #[inline(always)]
    pub(crate) fn v6(addresses: [u64; 4], ports: u32) -> Self {
        Self { addresses, ports, is_v6: 1 }
    }

    #[inline]
    pub(crate) fn of(flow: &Flow) -> Self {
        let ports = cast([flow.peer_port, flow.local_port].map(u16::to_be));
        match (flow.peer_ip.as_v4(), flow.local_ip.as_v4()) {
            (Some(peer), Some(local)) => Self::v4(cast([peer, local]), ports),
            _ => Self::v6(cast([flow.peer_ip, flow.local_ip]), ports),
        }
    }

    /// This key, whose family the caller has looked at, so that no code that follows looks again.
    #[inline(always)]
    pub(crate) fn known_as(&self, is_v6: bool) -> Self {
        if is_v6 { Self::v6(self.addresses, self.ports) } else { Self::v4(self.addresses[0], self.ports) }
    }

    /// Copies the words of `other` that mean something.
    #[inline(always)]
    pub(crate) fn set(&mut self, other: &Self) {
        if other.is_v6() {
            let [a, b, c, d] = other.addresses;
            (self.addresses, self.ports, self.is_v6) = ([a, b, c, d], other.ports, 1);
        } else {
            (self.addresses[0], self.ports, self.is_v6) = (other.addresses[0], other.ports, 0);
        }
    }

    #[inline(always)]
    pub(crate) fn is_v6(&self) -> bool {
        self.is_v6 != 0
    }

    /// The client's address and ours, if this is IPv4.
    #[inline(always)]
    pub(crate) fn v4_addresses(&self) -> [u32; 2] {
        cast(self.addresses[0])
    }

    #[inline(always)]
    pub(crate) fn flow(&self) -> Flow {
        let [peer_ip, local_ip] = match self.is_v6() {
            true => cast(self.addresses),
            false => self.v4_addresses().map(|address| Ip::v4(address.to_ne_bytes())),
        };
        let [peer_port, local_port] = cast::<_, [u16; 2]>(self.ports).map(u16::from_be);
        Flow { peer_ip, local_ip, peer_port, local_port }
    }

    /// An event of this flow's session.
    #[inline(always)]
    pub(crate) fn event(&self, session: Address, kind: u16, len: u16, arrived: Nanos) -> EventRecord {
        let Flow { peer_ip, peer_port, .. } = self.flow();
        EventRecord { session: session.to_bits(), arrived, peer_ip: peer_ip.0, peer_port, len, kind, detail: 0 }
    }
}

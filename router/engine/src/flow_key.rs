//! A flow in the form in which packets carry it, and its hash.

use std::hash::Hasher;

use bytemuck::{Pod, Zeroable, cast};
use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;
use net64_abi::address::Address;
use net64_abi::packet::{Flow, Ip};
use net64_abi::record::EventRecord;

use crate::policy::Policy;
use crate::time::Nanos;

/// The addresses and ports of a client's packet, in the order and the byte order of its headers.
///
/// They are thus copied, hashed and compared as whole words, and for IPv4 as only two words.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FlowKey {
    /// The client's address and then ours. For IPv4 both are in the first word, and the other words mean nothing.
    pub(crate) addresses: [u64; 4],
    /// The client's port and then ours.
    pub(crate) ports: u32,
    is_v6: u32,
}

impl FlowKey {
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
        let ports = cast([flow.peer_port.to_be(), flow.local_port.to_be()]);
        match (flow.peer_ip.as_v4(), flow.local_ip.as_v4()) {
            (Some(peer), Some(local)) => Self::v4(cast([peer, local]), ports),
            _ => Self::v6(cast([flow.peer_ip, flow.local_ip]), ports),
        }
    }

    /// Makes this key equal to `other`, and copies only the words that mean something.
    #[inline(always)]
    pub(crate) fn set(&mut self, other: &Self) {
        if other.is_v6() {
            *self = Self::v6(other.addresses, other.ports);
        } else {
            self.addresses[0] = other.addresses[0];
            self.ports = other.ports;
            self.is_v6 = 0;
        }
    }

    #[inline(always)]
    pub(crate) fn is_v6(&self) -> bool {
        self.is_v6 != 0
    }

    /// The client's address and ours, of an IPv4 key.
    #[inline(always)]
    pub(crate) fn v4_addresses(&self) -> [u32; 2] {
        cast(self.addresses[0])
    }

    #[inline(always)]
    pub(crate) fn flow(&self) -> Flow {
        let [peer_ip, local_ip] = if self.is_v6() {
            cast(self.addresses)
        } else {
            self.v4_addresses().map(|address| Ip::v4(address.to_ne_bytes()))
        };
        let [peer_port, local_port] = cast::<_, [u16; 2]>(self.ports).map(u16::from_be);
        Flow { peer_ip, local_ip, peer_port, local_port }
    }

    /// Makes the record of an event of this flow's session.
    #[inline(always)]
    pub(crate) fn event(&self, session: Address, kind: u16, len: u16, arrived: Nanos) -> EventRecord {
        let Flow { peer_ip, peer_port, .. } = self.flow();
        EventRecord { session: session.to_bits(), arrived, peer_ip: peer_ip.0, peer_port, len, kind, detail: 0 }
    }
}

/// Hashes flows with the router's secret key, so that clients cannot pick flows that collide. All loops hash alike.
#[derive(Clone)]
pub(crate) struct FlowHasher {
    seed: u64,
    shared_seed: SharedSeed,
}

impl FlowHasher {
    pub(crate) fn new(policy: &Policy) -> Self {
        Self { seed: policy.hash_key[0], shared_seed: SharedSeed::from_u64(policy.hash_key[1]) }
    }

    #[inline(always)]
    pub(crate) fn hash(&self, key: &FlowKey) -> u32 {
        let hash = self.after(key).finish();
        (hash ^ hash >> 32) as u32
    }

    /// A keyed hasher that has been given a flow, for a caller that has more to add.
    #[inline(always)]
    pub(crate) fn after(&self, key: &FlowKey) -> impl Hasher {
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared_seed);
        let [first, second, third, fourth] = key.addresses;
        if key.is_v6() {
            hasher.write_u128(u128::from(first) << 64 | u128::from(second));
            hasher.write_u128(u128::from(third) << 64 | u128::from(fourth));
        } else {
            hasher.write_u64(first);
        }
        hasher.write_u32(key.ports);
        hasher
    }
}

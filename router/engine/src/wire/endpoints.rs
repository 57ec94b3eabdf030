//! A session's addresses and ports, in the form that the headers of its replies need.

use bytemuck::{Pod, Zeroable, cast};
use net64_abi::packet::Flow;

use super::checksum::Sum;
use super::headers::{Be16, UDP};
use crate::flow_key::FlowKey;

#[derive(Clone, Copy)]
pub(crate) struct Endpoints {
    pub(crate) addresses: Addresses,
    /// The client's port and then ours, as in the client's packets.
    pub(crate) ports: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Addresses {
    V4(V4Template),
    /// The client's address and then ours, as in a [`FlowKey`].
    V6([u64; 4]),
}

impl Endpoints {
    #[inline(always)]
    pub(crate) fn flow(self) -> Flow {
        let key = match self.addresses {
            // The template has our address first, and a key has the client's first.
            Addresses::V4(template) => FlowKey::v4(template.addresses.rotate_left(32), self.ports),
            Addresses::V6(addresses) => FlowKey::v6(addresses, self.ports),
        };
        key.flow()
    }
}

/// The part of an IPv4 reply's headers that is the same throughout a session.
///
/// It is worked out when the session opens, and kept in the words that an IPv6 session needs for its addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct V4Template {
    /// Our address and then the client's, as they are stored in a reply.
    pub(super) addresses: u64,
    /// The folded sum of the two addresses.
    pub(super) ip_sum: u32,
    /// The folded sum of the UDP header and the pseudo-header, but for their lengths.
    pub(super) udp_sum: u32,
}

impl V4Template {
    /// Makes the template of an IPv4 key.
    pub(crate) fn of(key: &FlowKey) -> Self {
        let [client, local] = key.v4_addresses();
        Self {
            addresses: cast([local, client]),
            ip_sum: Sum::of([local, client]).fold().into(),
            udp_sum: Sum::of([local, client, key.ports, Be16::new(UDP.into()).0.into()]).fold().into(),
        }
    }
}

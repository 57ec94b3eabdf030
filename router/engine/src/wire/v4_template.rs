//! The part of an IPv4 reply's headers that is the same throughout a session.

use bytemuck::{Pod, Zeroable, cast};

use super::checksum::Sum;
use super::{Be16, HOP_LIMIT, UDP};
use crate::key::Key;

/// It is worked out when a session opens, and kept in the words that an IPv6 session needs for its addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct V4Template {
    /// Ours and then the client's, as stored.
    pub(super) addresses: u64,
    /// The same as numbers.
    pub(crate) local: u32,
    pub(crate) client: u32,
    /// Folded sums of the IP header but for its length and id, and of the UDP header and pseudo-header but for lengths.
    pub(super) ip_sum: u32,
    pub(super) udp_sum: u32,
}

impl V4Template {
    /// For an IPv4 key.
    pub(crate) fn of(key: &Key) -> Self {
        let [client, local] = key.v4_addresses();
        Self {
            addresses: cast([local, client]),
            local: u32::from_be(local),
            client: u32::from_be(client),
            ip_sum: Sum::of([local, client, cast([0x45, 0, HOP_LIMIT, UDP])]).fold().into(),
            udp_sum: Sum::of([local, client, key.ports, Be16::new(UDP.into()).0.into()]).fold().into(),
        }
    }
}

//! What a packet's IP header said, besides who sent it.

use std::fmt;
use std::net::SocketAddr;

use net64_abi::packet::Ip;
use net64_abi::record;

use crate::addresses;

/// The bytes of a [`record::PacketInfo`], which need not be aligned.
pub(crate) type InfoBytes = [u8; size_of::<record::PacketInfo>()];

/// The address to which a packet came, and its TOS. A socket gives these with `IP_PKTINFO` and `IP_RECVTOS`.
///
/// This borrows the packet's frame, as the payload does. Nothing is read until you call a method, so it costs nothing
/// if you do not use it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PacketInfo<'a> {
    bytes: &'a InfoBytes,
    port: u16,
}

impl<'a> PacketInfo<'a> {
    pub(crate) const EMPTY: Self = Self { bytes: &[0; _], port: 0 };

    /// The info in `bytes`, of a packet for a node whose first port is `port`.
    #[inline(always)]
    pub(crate) fn new(bytes: &'a InfoBytes, port: u16) -> Self {
        Self { bytes, port }
    }

    #[inline(always)]
    fn read(self) -> record::PacketInfo {
        bytemuck::cast(*self.bytes)
    }

    /// The server's address and port that the client used, from which the session's replies come.
    ///
    /// For a packet that was sent to a broadcast or multicast address, this is not that address. It is the one from
    /// which replies come, or an unspecified one if the kernel will choose it.
    #[inline]
    pub fn local_addr(self) -> SocketAddr {
        // A packet that another host relays has no port here, and came to the first.
        let port = Some(self.read().local_port).filter(|&port| port != 0).unwrap_or(self.port);
        addresses::join(Ip(self.read().local_ip).into(), port, || self.scope())
    }

    /// The packet's TOS, or for IPv6 its traffic class. The upper six bits are its DSCP, and the lower two its ECN.
    #[inline]
    pub fn tos(self) -> u8 {
        self.read().tos
    }

    /// The index of the interface on which a link-local client lives, or zero.
    #[inline(always)]
    pub(crate) fn scope(self) -> u32 {
        self.read().scope
    }
}

impl fmt::Debug for PacketInfo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacketInfo").field("local_addr", &self.local_addr()).field("tos", &self.tos()).finish()
    }
}

/// A copy of a [`PacketInfo`] that outlasts the packet's frame.
pub(crate) struct OwnedPacketInfo {
    bytes: InfoBytes,
    port: u16,
}

impl OwnedPacketInfo {
    pub(crate) fn new(info: PacketInfo<'_>) -> Self {
        Self { bytes: *info.bytes, port: info.port }
    }

    pub(crate) fn get(&self) -> PacketInfo<'_> {
        PacketInfo::new(&self.bytes, self.port)
    }
}

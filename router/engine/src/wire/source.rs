//! Refuses the sources that no client on an Ethernet link can have.
//!
//! The verdict depends only on a packet's way and key. A packet that has the same as an earlier one of its session
//! therefore needs none, which is why this is not part of parsing.

use super::Packet;
use crate::DropReason::{self, BadSource, Malformed};

/// A datagram from a socket passes, because the kernel has judged it.
#[inline]
pub(crate) fn check_source(packet: &Packet) -> Result<(), DropReason> {
    if !packet.way.is_ethernet() {
        return Ok(());
    }
    let flow = packet.key.flow();
    let is_impossible = match (packet.key.is_v6(), flow.peer_ip.as_v4()) {
        (true, _) if flow.local_ip.as_v4().is_some() => return Err(Malformed),
        // "This network", loopback, multicast and broadcast.
        (false, Some(octets)) => matches!(octets, [0 | 127 | 224..=239, ..] | [255, 255, 255, 255]),
        // It would pass for an IPv4 client.
        (true, Some(_)) => true,
        // Unspecified, loopback and multicast.
        (_, None) => flow.peer_ip.to_bits() <= 1 || flow.peer_ip.0[0] == 0xff,
    };
    // Our own address would have a node talk to itself for ever.
    if is_impossible || packet.way.is_group() || flow.peer_port == 0 || flow.peer_ip == flow.local_ip {
        return Err(BadSource);
    }
    Ok(())
}

//! Refuses the sources that no client on an Ethernet link can have.
//!
//! The verdict depends only on a packet's origin and key. A packet whose origin and key are those of an earlier packet
//! of its session therefore needs no check, which is why this is not part of parsing. A rule that looks at anything else
//! does not belong here.

use super::packet::Packet;
use crate::counters::DropReason::{self, BadSource, Malformed};

/// Checks a packet's source. A datagram from a socket passes, because the kernel has judged it.
#[inline]
pub(crate) fn check_source(packet: &Packet) -> Result<(), DropReason> {
    if !packet.origin.is_ethernet() {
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
    if is_impossible || packet.origin.is_group() || flow.peer_port == 0 || flow.peer_ip == flow.local_ip {
        return Err(BadSource);
    }
    Ok(())
}

//! The passes that ready a stage's packets for delivery. Each starts fetching the memory that the next will need.

use net64_abi::memory::Memory;
use net64_abi::packet::Span;

use super::flows::Flows;
use crate::DropReason;
use crate::key::Key;
use crate::sessions::Table;
use crate::wire::{self, Packet, Way};

/// Makes a packet of each frame, and stops at one that is not sound, to say which it is and why. `partial` counts
/// unfinished checksums, and is `None` if they are refused.
#[inline(never)]
pub(super) fn parse_sound(
    memory: Memory<'_>,
    flows: &Flows,
    partial: &mut Option<u64>,
    frames: &[Span],
    packets: &mut [Packet],
) -> Result<(), (usize, DropReason)> {
    for (number, (&frame, packet)) in frames.iter().zip(packets).enumerate() {
        wire::parse(memory, frame, Place { flows, partial, packet }).map_err(|reason| (number, reason))?;
    }
    Ok(())
}

struct Place<'a> {
    flows: &'a Flows,
    partial: &'a mut Option<u64>,
    packet: &'a mut Packet,
}

impl wire::Receiver for Place<'_> {
    #[inline(always)]
    fn accepts_partial_checksum(&mut self) -> bool {
        self.partial.as_mut().map(|count| *count += 1).is_some()
    }

    #[inline(always)]
    fn take(self, way: Way, payload: Span, key: &Key) {
        stage_packet(self.flows, self.packet, way, payload, key);
    }
}

#[inline(always)]
pub(super) fn stage_packet(flows: &Flows, packet: &mut Packet, way: Way, payload: Span, key: &Key) {
    (packet.way, packet.payload) = (way, payload);
    packet.key.set(key);
    (packet.hash, packet.position) = flows.hash(key);
}

/// Finds the likely session of each packet, by its hash alone.
#[inline(never)]
pub(super) fn guess_all(flows: &Flows, sessions: Table<'_>, packets: &mut [Packet]) {
    for packet in packets {
        sessions.prefetch(flows.guess(packet.hash, &mut packet.position));
    }
}

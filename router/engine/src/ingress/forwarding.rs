//! Passes packets to the loop on which their session lives. [`crate::loop_links`] says when that happens.

use shm_ring::{Consumer, Producer};

use super::frame_pool::{Buffer, Claimed, EVENT_HEADROOM};
use super::tables::Tables;
use crate::counters::DropReason;
use crate::loop_links::LoopLinks;
use crate::wire::Packet;

/// The most packets that a loop takes from other loops in a turn.
pub(super) const FORWARDED_BATCH: usize = 256;

// A packet's description travels at the start of its own buffer, before the payload.
const _: () = assert!(size_of::<Packet>() <= EVENT_HEADROOM as usize);

pub(super) struct Forwarder {
    incoming: Consumer,
    /// By loop.
    outgoing: Vec<Producer>,
    /// A bit for each loop that has been passed packets and not yet been woken.
    loops_to_wake: u64,
}

impl Forwarder {
    pub(super) fn new(links: &LoopLinks, loop_index: u8) -> Result<Self, shm_ring::Error> {
        Ok(Self {
            incoming: links.forwarded()[usize::from(loop_index)].consumer()?,
            outgoing: links.forwarded().iter().map(|ring| ring.producer()).collect::<Result<_, _>>()?,
            loops_to_wake: 0,
        })
    }

    /// Passes a received packet to another loop, or drops it if that loop is behind.
    pub(super) fn forward(&mut self, tables: &mut Tables<'_>, packet: &Packet, home: u8) -> Claimed {
        // Only this loop can use a queue frame again, so the other gets a copy.
        let mut packet = *packet;
        tables.frame_pool.move_out_of_bank(&mut packet.payload);
        let (buffer, claimed) = tables.frame_pool.claim(packet.payload);
        if let Err(buffer) = self.pass(tables, &packet, buffer, home) {
            tables.count_loss_of_flow(&packet.key, packet.hash, DropReason::LoopFull);
            tables.frame_pool.put(buffer);
        }
        claimed
    }

    /// Passes a packet and its buffer to another loop, or gives the buffer back if too many are out already.
    pub(super) fn pass(
        &mut self,
        tables: &mut Tables<'_>,
        packet: &Packet,
        buffer: Buffer,
        home: u8,
    ) -> Result<(), Buffer> {
        if !tables.frame_pool.can_give(buffer.size()) || tables.frame_pool.is_in_bank(buffer.start()) {
            return Err(buffer);
        }
        tables.frame_pool.write(buffer.start(), *packet);
        if self.outgoing[usize::from(home)].push_batch_quietly(&[buffer.start()]) != Ok(1) {
            return Err(buffer);
        }
        tables.frame_pool.given(buffer);
        tables.counters.forwarded += 1;
        self.loops_to_wake |= 1 << home;
        Ok(())
    }

    #[inline]
    pub(super) fn has_incoming(&self) -> bool {
        !self.incoming.is_empty()
    }

    /// Takes as many of the packets that other loops have passed to this one as fit, and returns where their buffers start.
    /// Each must then be [unpacked](Self::unpack).
    pub(super) fn receive<'s>(&mut self, starts: &'s mut [u32]) -> &'s [u32] {
        let count = self.incoming.pop_batch(starts).unwrap_or(0);
        &starts[..count]
    }

    pub(super) fn unpack(tables: &mut Tables<'_>, start: u32) -> Packet {
        tables.frame_pool.received(start);
        tables.frame_pool.read(start)
    }

    /// Takes one loop off the list of those that must be woken.
    #[inline]
    pub(super) fn next_loop_to_wake(&mut self) -> Option<u8> {
        if self.loops_to_wake == 0 {
            return None;
        }
        let loop_index = self.loops_to_wake.trailing_zeros() as u8;
        self.loops_to_wake &= !(1 << loop_index);
        Some(loop_index)
    }
}

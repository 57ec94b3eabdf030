//! Delivers the packets that need no decision: an accepted session's, within every limit, come the way of its last.
//! Its source is then one that has [passed](crate::wire::check_source).
//!
//! Nearly all are such, so they have a loop of their own, which calls nothing. It stops before any other packet, having
//! changed nothing for it, and [`Ingress::deliver`](super::Ingress::deliver) gives the same outcome for every packet.

use net64_abi::memory::Memory;
use net64_abi::record::EventRecord;

use super::flows::Slot;
use super::{InboxWriter, Ingress, record_of};
use crate::Nanos;
use crate::sessions::Table;
use crate::wire::Packet;

impl Ingress<'_> {
    /// Delivers packets from the front, and returns the rest.
    #[inline(always)]
    pub(super) fn deliver_steady<'p>(&mut self, packets: &'p [Packet], now: Nanos) -> &'p [Packet] {
        let Some((frames, _large_buffers)) = self.memory.split_at(self.stock.first_large_buffer) else {
            return packets;
        };
        let steady = Steady { sessions: self.sessions.table(), frames, price: self.packet_price, now };
        let (slots, inboxes) = (self.flows.slots(), &mut self.inboxes[..]);
        match steady.deliver_ipv4(slots, inboxes, packets) {
            rest @ [first, ..] if first.key.is_v6() => steady.deliver_either(slots, inboxes, rest),
            rest => rest,
        }
    }
}

struct Steady<'a> {
    sessions: Table<'a>,
    frames: Memory<'a>,
    price: Nanos,
    now: Nanos,
}

impl Steady<'_> {
    /// It is a loop apart for the reason that [`Breadth`](crate::wire::Breadth) gives.
    #[inline(never)]
    fn deliver_ipv4<'p>(
        &self,
        slots: &mut [Slot],
        inboxes: &mut [Option<InboxWriter>],
        packets: &'p [Packet],
    ) -> &'p [Packet] {
        skip_while(packets, |packet| !packet.key.is_v6() && self.deliver::<false>(slots, inboxes, packet).is_some())
    }

    #[inline(never)]
    fn deliver_either<'p>(
        &self,
        slots: &mut [Slot],
        inboxes: &mut [Option<InboxWriter>],
        packets: &'p [Packet],
    ) -> &'p [Packet] {
        skip_while(packets, |packet| match packet.key.is_v6() {
            false => self.deliver::<false>(slots, inboxes, packet).is_some(),
            true => self.deliver::<true>(slots, inboxes, packet).is_some(),
        })
    }

    #[inline(always)]
    fn deliver<const V6: bool>(
        &self,
        slots: &mut [Slot],
        inboxes: &mut [Option<InboxWriter>],
        packet: &Packet,
    ) -> Option<()> {
        let slot = slots.get_mut(packet.position as usize)?;
        let (index, key) = (slot.index, packet.key.known_as(V6));
        let entry = self.sessions.entry(index)?;
        let identity = entry.identity();
        if !identity.is_accepted_on(V6) || !entry.has_ends_of(&key) || entry.way() != packet.way {
            return None;
        }
        let paid_until = slot.paid_after(self.price, self.now)?;
        let (at, inbox) = (record_of(packet), inboxes.get_mut(usize::from(identity.node()))?.as_mut()?);
        let record = self.frames.slice(at, size_of::<EventRecord>() as u32)?;
        inbox.try_lend_frame(at)?;
        slot.paid_until = paid_until;
        let session = self.sessions.address(index, identity);
        record.write(0, key.event(session, EventRecord::PACKET, packet.payload.len as u16, self.now))
    }
}

#[inline(always)]
fn skip_while(mut packets: &[Packet], mut done: impl FnMut(&Packet) -> bool) -> &[Packet] {
    while let [first, rest @ ..] = packets
        && done(first)
    {
        packets = rest;
    }
    packets
}

//! Delivers the packets that need no decision: an accepted session's, within every limit, come the way of its last.
//!
//! Nearly all are such, so they have a loop of their own, which calls nothing. It stops before any other packet, having
//! changed nothing for it, and [`Ingress::deliver`](super::Ingress::deliver) gives the same outcome for every packet.

use net64_abi::memory::Memory;
use net64_abi::record::EventRecord;

use super::flows::Slot;
use super::{Inbox, Ingress, event, record_of};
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
        steady.deliver_all(self.flows.slots(), &mut self.inboxes, packets)
    }
}

struct Steady<'a> {
    sessions: Table<'a>,
    frames: Memory<'a>,
    price: Nanos,
    now: Nanos,
}

impl Steady<'_> {
    #[inline(never)]
    fn deliver_all<'p>(
        &self,
        slots: &mut [Slot],
        inboxes: &mut [Option<Inbox>],
        packets: &'p [Packet],
    ) -> &'p [Packet] {
        let mut rest = packets.iter();
        while let Some(packet) = rest.as_slice().first() {
            let delivered = match packet.key.is_v6() {
                false => self.deliver::<false>(slots, inboxes, packet),
                true => self.deliver::<true>(slots, inboxes, packet),
            };
            if delivered.is_none() {
                break;
            }
            rest.next();
        }
        rest.as_slice()
    }

    #[inline(always)]
    fn deliver<const V6: bool>(
        &self,
        slots: &mut [Slot],
        inboxes: &mut [Option<Inbox>],
        packet: &Packet,
    ) -> Option<()> {
        let slot = slots.get_mut(packet.position as usize)?;
        let (index, key) = (slot.index(), packet.key.known_as(V6));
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
        record.write(
            0,
            event(self.sessions.address(index, identity), &key, EventRecord::PACKET, packet.payload.len as u16),
        )
    }
}

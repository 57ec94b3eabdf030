//! Makes frames of the sends that need no decision: to an accepted session, by the route of its last reply.
//!
//! Nearly all are such, so they have a loop of their own. It stops before any other entry, having changed nothing for
//! it, and [`Writer::serve`](super::Writer::serve) gives the same outcome for every entry.

use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;
use net64_abi::record::SendRecord;

use crate::key::Key;
use crate::routes::Hints;
use crate::sessions::{Entry, Identity, Owner, Table};
use crate::wire::{Framer, SEND_HEADROOM};

pub(super) struct Steady<'a> {
    pub(super) sessions: Table<'a>,
    pub(super) owner: Owner,
    pub(super) routes: Hints<'a>,
    /// The node's send area. No frame can be made outside it.
    pub(super) area: Memory<'a>,
    /// Where it starts, which is at the start of a frame.
    pub(super) area_offset: u32,
}

impl Steady<'_> {
    /// Makes a frame of each record from the front, and returns how many.
    #[inline(never)]
    pub(super) fn frame_all(&self, framer: &mut Framer, records: &[SendRecord], frames: &mut [Span]) -> usize {
        let framed = |(record, frame): (_, &mut Span)| self.frame(framer, record).map(|made| *frame = made);
        records.iter().zip(frames).map_while(framed).count()
    }

    #[inline(always)]
    fn frame(&self, framer: &mut Framer, record: &SendRecord) -> Option<Span> {
        if record.kind != SendRecord::SEND || record.payload < SEND_HEADROOM {
            return None;
        }
        let address = Address::from_bits(record.session);
        let entry = self.sessions.entry(address.index())?;
        let identity = entry.identity();
        if self.owner.has_accepted(address, identity, false) {
            self.wrap(framer, record, (entry, identity), entry.key(false))
        } else if self.owner.has_accepted(address, identity, true) {
            self.wrap(framer, record, (entry, identity), entry.key(true))
        } else {
            None
        }
    }

    #[inline(always)]
    fn wrap(
        &self,
        framer: &mut Framer,
        record: &SendRecord,
        (entry, seen): (&Entry, Identity),
        key: Key,
    ) -> Option<Span> {
        let hop = self.routes.follow(&key, &entry.route_hint)?;
        let next_hop = hop.or_back(|| entry.way())?;
        if !entry.confirm(seen) {
            return None;
        }
        let frame = framer.wrap(self.area, Span { offset: record.payload, len: record.len.into() }, &key, next_hop)?;
        Some(Span { offset: self.area_offset + frame.offset, ..frame })
    }
}

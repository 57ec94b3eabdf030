//! Turns what a backend has received into [`Packet`]s, a stage at a time.
//!
//! Each pass over a stage starts fetching the memory that the next pass will need, so that the cache misses of all its
//! packets overlap.

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span};
use net64_abi::record::PacketInfo;

use super::filter::Filter;
use super::flows::SlotHasher;
use super::leases::Leases;
use super::tables::Tables;
use crate::counters::DropReason;
use crate::flow_key::FlowKey;
use crate::policy::Policy;
use crate::time::Nanos;
use crate::wire::{self, Origin, Packet, Shape};

/// How many packets go through each pass before the next begins. Fewer is slower when caches are cold, and many more
/// would push the first frames out of the cache again.
pub(super) const STAGE: usize = 64;

pub(super) struct Stage {
    /// It is kept from turn to turn, so that none has to clear it.
    packets: Box<[Packet]>,
    accepts_partial_checksums: bool,
}

impl Stage {
    pub(super) fn new(policy: &Policy) -> Self {
        Self { packets: bytemuck::zeroed_slice_box(STAGE), accepts_partial_checksums: policy.accept_partial_checksums }
    }

    pub(super) fn set_accepts_partial_checksums(&mut self, accepts: bool) {
        self.accepts_partial_checksums = accepts;
    }

    /// Parses up to [`STAGE`] Ethernet frames. Returns the packets of the sound ones, and drops the rest.
    ///
    /// The copy of the parser for `shape` takes frames for as long as they fit it, and the general one takes the rest.
    pub(super) fn parse_frames(
        &mut self,
        tables: &mut Tables<'_>,
        mut frames: &[Span],
        mut shape: Shape,
    ) -> &mut [Packet] {
        let memory = tables.frame_pool.memory();
        for frame in frames {
            // The packet's info will be written in the line before its headers.
            memory.prefetch_lines(frame.offset.wrapping_sub(size_of::<PacketInfo>() as u32), 3);
        }

        let mut partial = PartialChecksums { are_accepted: self.accepts_partial_checksums, count: 0 };
        let mut staged = 0;
        while !frames.is_empty() {
            let parse_run = match shape {
                Shape::ShortIpv4 => parse_run::<true>,
                Shape::Any => parse_run::<false>,
            };
            let run = parse_run(memory, &tables.flows.hasher(), &mut partial, frames, &mut self.packets[staged..]);
            staged += run.parsed;
            frames = &frames[run.parsed..];
            if let Some(reason) = run.fault
                && let Some(&faulty) = frames.split_off_first()
            {
                tables.discard_frame(faulty, reason);
            } else {
                shape = Shape::Any;
            }
        }
        tables.counters.partial_checksums += partial.count;
        &mut self.packets[..staged]
    }

    /// Filters up to [`STAGE`] datagrams from a kernel socket. Returns the packets of those that pass, and drops the rest.
    pub(super) fn take_datagrams(
        &mut self,
        tables: &mut Tables<'_>,
        filter: &Filter<'_>,
        leases: &Leases<'_>,
        datagrams: &[Datagram],
        now: Nanos,
    ) -> &mut [Packet] {
        let mut staged = 0;
        for datagram in datagrams {
            let earns_lease = leases.note_datagram(datagram, now);
            let origin = Origin::socket(datagram.scope, datagram.options, earns_lease);
            let key = FlowKey::of(&datagram.flow);
            fill(&mut self.packets[staged], &tables.flows.hasher(), origin, datagram.payload, &key);
            match filter.check_datagram(datagram) {
                Ok(()) => staged += 1,
                Err(reason) => tables.discard_packet(&self.packets[staged], reason),
            }
        }
        &mut self.packets[..staged]
    }
}

/// Whether to accept the UDP checksums that their sender left for a NIC to finish, and how many there have been.
struct PartialChecksums {
    are_accepted: bool,
    count: u64,
}

/// How far [`parse_run`] got.
struct ParsedRun {
    parsed: usize,
    /// What is wrong with the next frame, if that is why the run ended.
    fault: Option<DropReason>,
}

/// Parses frames up to the first that is not sound or, with `SHORT_IPV4`, does not have that shape.
#[inline(never)]
fn parse_run<const SHORT_IPV4: bool>(
    memory: Memory<'_>,
    hasher: &SlotHasher<'_>,
    partial: &mut PartialChecksums,
    frames: &[Span],
    packets: &mut [Packet],
) -> ParsedRun {
    let shape = if SHORT_IPV4 { Shape::ShortIpv4 } else { Shape::Any };
    for (parsed, (&frame, packet)) in frames.iter().zip(packets).enumerate() {
        if SHORT_IPV4 && !wire::is_short_ipv4(memory, frame) {
            return ParsedRun { parsed, fault: None };
        }
        if let Err(reason) = wire::parse(shape, memory, frame, PacketSink { hasher, partial, packet }) {
            return ParsedRun { parsed, fault: Some(reason) };
        }
    }
    ParsedRun { parsed: frames.len(), fault: None }
}

struct PacketSink<'a> {
    hasher: &'a SlotHasher<'a>,
    partial: &'a mut PartialChecksums,
    packet: &'a mut Packet,
}

impl wire::Sink for PacketSink<'_> {
    #[inline(always)]
    fn accept_partial_checksum(&mut self) -> bool {
        if self.partial.are_accepted {
            self.partial.count += 1;
        }
        self.partial.are_accepted
    }

    #[inline(always)]
    fn take(self, origin: Origin, payload: Span, key: &FlowKey) {
        fill(self.packet, self.hasher, origin, payload, key);
    }
}

#[inline(always)]
fn fill(packet: &mut Packet, hasher: &SlotHasher<'_>, origin: Origin, payload: Span, key: &FlowKey) {
    packet.origin = origin;
    packet.payload = payload;
    packet.key.set(key);
    packet.hash = hasher.hash(key);
}

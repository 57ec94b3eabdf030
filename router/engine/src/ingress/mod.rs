//! From a received packet to a node's inbox. [`Ingress::receive_frames`] and what it calls read in that order.
//!
//! [`Ingress::deliver`] says what becomes of any packet, and [`steady`] is a quicker way to the same for the usual ones.

mod admission;
mod chain;
mod commands;
mod crossings;
mod expiry;
mod finding;
mod flows;
mod hand_offs;
mod inbox;
mod leaving;
mod mail;
mod nodes;
mod opening;
mod operating;
mod placement;
mod pressure;
mod restoring;
mod roaming;
mod sending_first;
mod staging;
mod steady;
mod stock;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub(crate) use commands::Commands;
pub use commands::Kernel;
pub(crate) use crossings::Crossings;
use crossings::FORWARDED_BATCH;
use flows::Flows;
pub use inbox::InboxWriter;
pub(crate) use mail::Mail;
use net64_abi::guard::HANDSHAKES;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span};
use net64_abi::record::EventRecord;
pub use nodes::Wake;
pub use placement::seed_of;
pub use restoring::{Restored, UnplacedSession};
use shm_ring::{Consumer, Producer};
use staging::{guess_all, parse_sound, stage_packet};
use stock::Stock;

use crate::key::Key;
use crate::policy::price;
use crate::sessions::{FreeIndices, Identity, Sessions, State};
use crate::wire::{Packet, Way, check_source};
use crate::{Counters, DropReason, Engine, Nanos, NodeSlot, Rules};

/// How many packets go through each stage before the next begins, so that their cache misses overlap. Fewer is slower
/// when caches are cold, and many more would push the first frames out again.
const STAGE: usize = 64;

/// The receiving side of one loop.
///
/// A turn of the loop calls [`reclaim`](Self::reclaim), [`run_commands`](Self::run_commands), the `receive` methods,
/// [`expire`](Self::expire) and [`publish`](Self::publish).
pub struct Ingress<'a> {
    engine: &'a Engine,
    sessions: &'a Sessions,
    memory: Memory<'a>,
    index: u8,
    /// What each packet adds to its session's `paid_until`.
    packet_price: Nanos,
    lengths: RangeInclusive<u16>,
    accepts_partial_checksums: bool,
    flows: Flows,
    free_indices: FreeIndices,
    stock: Stock,
    /// By node slot.
    inboxes: Vec<Option<InboxWriter>>,
    /// Packets from other loops.
    forwarded: Consumer,
    to_loops: Vec<Producer>,
    /// A bit for each loop that has been passed packets since the last `publish`.
    loops_to_wake: u64,
    sweep: expiry::Sweep,
    has_untold_heirs: bool,
    has_stalled_nodes: bool,
    /// Oldest first. It never grows.
    newcomers: VecDeque<opening::Newcomer>,
    /// Whether a command or a letter waits, or a message has yet to be read.
    has_unfinished_business: bool,
    /// The nodes whose rings of commands are looked at in every turn.
    polled: Vec<NodeSlot>,
    hand_offs: hand_offs::HandOffs,
    /// Nodes' first datagrams that other loops have passed to this one. It never grows.
    outward: VecDeque<Packet>,
    /// Empty unless a pool routes by token.
    candidates: Box<[roaming::Candidate]>,
    rules: Arc<Rules>,
    /// In order.
    own_addresses: Vec<u128>,
    /// Room for a stage's packets. It is kept so that no turn has to clear it.
    stage: Box<[Packet]>,
    /// What this loop has counted. The daemon adds what the kernel reports.
    pub counters: Counters,
}

impl<'a> Ingress<'a> {
    pub(crate) fn new(engine: &'a Engine, index: u8, memory: Memory<'a>) -> Result<Self, shm_ring::Error> {
        let Engine { layout, policy, sessions, crossings, .. } = engine;
        Ok(Self {
            engine,
            sessions,
            memory,
            index,
            packet_price: price(policy.session_rate),
            lengths: policy.lengths.clone(),
            accepts_partial_checksums: policy.accept_partial_checksums,
            flows: Flows::new(layout.loop_sessions(), policy),
            free_indices: sessions.free_indices()?,
            stock: Stock::new(engine, index)?,
            inboxes: (0..layout.max_nodes).map(|_| None).collect(),
            forwarded: crossings.forwarded[usize::from(index)].consumer()?,
            to_loops: crossings.forwarded.iter().map(|ring| ring.producer()).collect::<Result<_, _>>()?,
            loops_to_wake: 0,
            sweep: expiry::Sweep::default(),
            has_untold_heirs: false,
            has_stalled_nodes: false,
            newcomers: VecDeque::with_capacity(2 * policy.max_pending.clamp(1, layout.loop_sessions()) as usize),
            has_unfinished_business: false,
            polled: Vec::with_capacity(layout.max_nodes.into()),
            hand_offs: hand_offs::HandOffs::new(layout),
            outward: VecDeque::with_capacity(FORWARDED_BATCH),
            candidates: bytemuck::zeroed_slice_box(if engine.tokens.is_unused() { 0 } else { roaming::CANDIDATES }),
            rules: Arc::default(),
            own_addresses: Vec::new(),
            stage: bytemuck::zeroed_slice_box(STAGE),
            counters: Counters::default(),
        })
    }

    /// The empty frames and the empty large buffers. A backend takes from their ends, and gives each one back by way
    /// of a `receive` method.
    #[inline]
    pub fn free_places(&mut self) -> (&mut Vec<u32>, &mut Vec<u32>) {
        (&mut self.stock.frames.free, &mut self.stock.large_buffers.free)
    }

    /// Takes Ethernet frames from AF_XDP.
    pub fn receive_frames(&mut self, frames: &[Span], now: Nanos) {
        self.counters.received_xdp += frames.len() as u64;
        let mut stage = std::mem::take(&mut self.stage);
        for frames in frames.chunks(STAGE) {
            for frame in frames {
                self.memory.prefetch_lines(frame.offset, 2);
            }
            let parsed = self.parse_all(frames, &mut stage);
            self.deliver_all(&mut stage[..parsed], now);
        }
        self.stage = stage;
    }

    /// Takes datagrams from a kernel socket, which has checked them but applied no guard.
    pub fn receive_datagrams(&mut self, datagrams: &[Datagram], now: Nanos) {
        self.counters.received_socket += datagrams.len() as u64;
        let mut stage = std::mem::take(&mut self.stage);
        for datagrams in datagrams.chunks(STAGE) {
            let mut staged = 0;
            for &Datagram { flow, scope, payload } in datagrams {
                if let Err(reason) = self.screen(flow.peer_ip, payload.len) {
                    self.discard(payload.offset, reason);
                    continue;
                }
                stage_packet(&self.flows.hasher(), &mut stage[staged], Way::socket(scope), payload, &Key::of(&flow));
                staged += 1;
            }
            self.deliver_all(&mut stage[..staged], now);
        }
        self.stage = stage;
    }

    /// Puts the packets of the sound frames in `stage`, and returns how many they are.
    fn parse_all(&mut self, mut frames: &[Span], stage: &mut [Packet]) -> usize {
        let mut partial = self.accepts_partial_checksums.then_some(self.counters.partial_checksums);
        let (mut parsed, mut narrow) = (0, true);
        while !frames.is_empty() {
            let parse = if narrow { parse_sound::<true> } else { parse_sound::<false> };
            let (sound, fault) = parse(self.memory, &self.flows.hasher(), &mut partial, frames, &mut stage[parsed..]);
            (frames, parsed) = (&frames[sound..], parsed + sound);
            match fault {
                Some(reason) => {
                    frames.split_off_first().into_iter().for_each(|frame| self.discard(frame.offset, reason))
                }
                None => narrow = false,
            }
        }
        self.counters.partial_checksums = partial.unwrap_or(self.counters.partial_checksums);
        parsed
    }

    fn deliver_all(&mut self, packets: &mut [Packet], now: Nanos) {
        guess_all(&self.flows, self.sessions.table(), packets);
        let mut rest = &*packets;
        while let Some((packet, later)) = self.deliver_steady(rest, now).split_first() {
            self.deliver_or_discard(packet, now);
            rest = later;
        }
    }

    #[inline(never)]
    fn deliver_or_discard(&mut self, packet: &Packet, now: Nanos) {
        if let Err(reason) = self.deliver(packet, now) {
            self.discard(packet.payload.offset, reason);
        }
    }

    /// Checks the packet's source, finds its session, applies its limits, and lends the frame to its node.
    #[inline]
    fn deliver(&mut self, packet: &Packet, now: Nanos) -> Result<(), DropReason> {
        check_source(packet)?;
        let Some((position, index, entry)) = self.find(packet.hash, &packet.key) else { return self.open(packet, now) };
        let identity = entry.identity();
        match identity.state() {
            State::Accepted | State::Held | State::Moving => {}
            State::Pending => self.charge_stranger(packet, HANDSHAKES, now)?,
            State::Inherited => self.tell_heir(index, entry, now)?,
            State::Closed | State::Lapsed | State::Kicked => {
                self.finish(position, index, entry, now)?;
                return self.open(packet, now);
            }
        }
        let (session, mut packet) = (self.sessions.address(index, identity), *packet);
        if let Some(token) = self.engine.tokens.of_session(session) {
            packet.payload = token.strip(self.memory, packet.payload).ok_or(DropReason::BadToken)?;
        }
        let slot = self.flows.slot(position);
        slot.paid_until = slot.paid_after(self.packet_price, now).ok_or(DropReason::SessionRate)?;
        entry.learn_way(packet.way);
        let large = self.stock.is_large(packet.payload.offset);
        match identity.state() {
            State::Pending => self.admit_stranger(identity.node(), large, now)?,
            State::Held => return self.hold(&packet, session, now),
            _ => self.admit_accepted(identity.node(), position, large, now)?,
        }
        self.lend(&packet, index, identity, EventRecord::PACKET, now)
    }

    /// For a packet that has been admitted.
    #[inline]
    fn lend(&mut self, packet: &Packet, index: u32, who: Identity, kind: u16, now: Nanos) -> Result<(), DropReason> {
        let inbox = self.inboxes[usize::from(who.node())].as_mut().ok_or(DropReason::NodeLeft)?;
        let len = packet.payload.len as u16;
        if who.state() == State::Pending {
            self.sessions.credit(index, len);
        }
        self.memory.write(record_of(packet), packet.key.event(self.sessions.address(index, who), kind, len, now));
        inbox.lend_packet(record_of(packet), self.stock.is_large(packet.payload.offset));
        Ok(())
    }

    #[cold]
    fn discard(&mut self, offset: u32, reason: DropReason) {
        self.counters.count_drops(reason, 1);
        self.stock.put(offset);
    }
}

/// Where a packet's record goes. Every backend leaves at least that much of headers or headroom before the payload.
#[inline(always)]
fn record_of(packet: &Packet) -> u32 {
    packet.payload.offset - size_of::<EventRecord>() as u32
}

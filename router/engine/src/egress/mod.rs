//! From a node's outbox to the network. [`Egress::send`] and what it calls read in that order.
//!
//! [`Dispatcher::serve`] says what becomes of any entry, and [`steady`] is a quicker way to the same for the usual ones.

mod copies;
mod on_wire;
mod outbox;
mod steady;
mod vouching;

use std::sync::atomic::{AtomicU64, Ordering};

use copies::Copies;
use net64_abi::address::Address;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Span, Written};
use net64_abi::record::SendRecord;
use on_wire::OnWire;
pub use outbox::OutboxReader;
use outbox::read_record;
use steady::Steady;
pub use vouching::VouchBudget;

use crate::sessions::{Entry, Identity, Owner, Sessions, State, Table};
use crate::wire::Breadth;
use crate::{Counters, DropReason, Engine, Ethernet, NodeSlot};

/// The most entries taken from one node in a turn. More would let a busy node delay the others; fewer would make more
/// system calls.
const BATCH: usize = 256;

/// How many entries go through each stage before the next begins, so that their cache misses overlap.
const STAGE: usize = 64;

/// Where a TX worker's packets go.
pub trait Transmit {
    /// How many more Ethernet frames [`submit`](Self::submit) can take.
    fn room(&self) -> usize;

    /// Sends Ethernet frames. Each must be reported to [`Egress::complete`] when nothing will read it again.
    fn submit(&mut self, frames: &[Span]);

    /// Sends datagrams through the kernel sockets of a node's port. Those that it leaves are offered again.
    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written;

    /// This node's lane is corrupt. It is read no more, and the node should be detached.
    fn corrupt(&mut self, node: NodeSlot);

    /// A command may have been waiting for what has just been sent, so the receive loop should look.
    fn wake_loop(&mut self) {}
}

/// The node wrote something to its lane that no correct node writes.
struct Corrupt;

/// The sending side of one loop: what its TX worker decides.
pub struct Egress<'a> {
    /// By node slot.
    outboxes: Vec<Option<OutboxReader>>,
    /// Where the next turn starts, so that no node is always last when the link is short of room.
    first_served: usize,
    dispatcher: Dispatcher<'a>,
    scratch: Box<Scratch>,
}

/// For one batch on its way through. It is kept so that no turn has to clear it.
#[derive(bytemuck::Zeroable)]
struct Scratch {
    entries: [u32; BATCH],
    records: [SendRecord; STAGE],
    frames: [Span; BATCH],
}

/// All of [`Egress`] that is not a node's.
struct Dispatcher<'a> {
    sessions: &'a Sessions,
    rough_time: &'a AtomicU64,
    memory: Memory<'a>,
    index: u8,
    ethernet: Option<Ethernet>,
    on_wire: OnWire,
    copies: Copies,
    counters: Counters,
}

impl<'a> Egress<'a> {
    pub(crate) fn new(engine: &'a Engine, index: u8, memory: Memory<'a>, ethernet: Option<Ethernet>) -> Self {
        let dispatcher = Dispatcher {
            sessions: &engine.sessions,
            rough_time: &engine.rough_time,
            memory,
            index,
            ethernet,
            on_wire: OnWire::new(),
            copies: Copies::new(engine.layout.copies(index)),
            counters: Counters::default(),
        };
        let outboxes = (0..engine.layout.max_nodes).map(|_| None).collect();
        Self { outboxes, first_served: 0, dispatcher, scratch: bytemuck::zeroed_box() }
    }

    /// Serves a batch from each node, and returns whether anything was done.
    pub fn send(&mut self, link: &mut impl Transmit) -> bool {
        let mut busy = false;
        let (late, early) = self.outboxes.split_at_mut(self.first_served);
        let mut first_starved = None;
        for outbox in early.iter_mut().chain(late).flatten().filter(|outbox| outbox.open) {
            if outbox.unsent.is_empty() && !outbox.ring.is_empty() {
                match self.dispatcher.room(link) {
                    0 => first_starved = first_starved.or(Some(outbox.node)),
                    most => {
                        busy = true;
                        let (frames, outcome) = self.dispatcher.take_batch(outbox, most, &mut self.scratch);
                        if let Err(Corrupt) = outcome {
                            outbox.open = false;
                            link.corrupt(outbox.node);
                        }
                        link.submit(frames);
                    }
                }
            }
            if !outbox.unsent.is_empty() {
                busy |= self.dispatcher.write_unsent(outbox, link);
            }
            if outbox.pass_barriers() {
                link.wake_loop();
            }
        }
        self.first_served = first_starved.map_or(self.first_served, usize::from);
        busy
    }

    /// Notes that AF_XDP has finished with the packet at `offset`.
    #[inline]
    pub fn complete(&mut self, offset: u32) {
        self.dispatcher.on_wire.complete(offset);
    }

    /// Notes that AF_XDP will read none of its packets again, though it has not said so, and returns how many they were.
    pub fn complete_all(&mut self) -> usize {
        self.dispatcher.on_wire.complete_all()
    }

    /// Changes how frames are addressed, and returns the old way. Without one, everything leaves through kernel sockets.
    pub fn set_ethernet(&mut self, mut ethernet: Option<Ethernet>) -> Option<Ethernet> {
        if let (Some(new), Some(old)) = (&mut ethernet, &self.dispatcher.ethernet) {
            new.succeed(old);
        }
        std::mem::replace(&mut self.dispatcher.ethernet, ethernet)
    }

    /// Gives nodes back the bytes of all that has been sent.
    #[inline]
    pub fn report_completed(&mut self) {
        self.settle();
        self.outboxes.iter_mut().flatten().for_each(|outbox| outbox.report_completed(&self.dispatcher.on_wire));
    }

    #[inline]
    fn settle(&mut self) {
        self.dispatcher.on_wire.settle(|node, first_on_wire| {
            if let Some(outbox) = &mut self.outboxes[usize::from(node)] {
                outbox.first_on_wire = outbox.first_on_wire.max(first_on_wire);
            }
        });
        self.dispatcher.copies.reclaim(&self.dispatcher.on_wire);
    }

    /// Whether [`send`](Self::send) would take anything from a node.
    #[inline]
    pub fn has_work(&self, link: &impl Transmit) -> bool {
        self.open_outboxes().any(|outbox| outbox.unsent.is_empty() && !outbox.ring.is_empty())
            && self.dispatcher.room(link) > 0
    }

    /// Whether datagrams are waiting for room in a kernel socket.
    pub fn has_unsent(&self) -> bool {
        self.open_outboxes().any(|outbox| !outbox.unsent.is_empty())
    }

    /// Asks every node to ring its doorbell when it next sends. Look at [`has_work`](Self::has_work) after this and
    /// before sleeping.
    pub fn arm_doorbells(&self) {
        for outbox in self.open_outboxes() {
            outbox.doorbell.arm();
        }
    }

    fn open_outboxes(&self) -> impl Iterator<Item = &OutboxReader> {
        self.outboxes.iter().flatten().filter(|outbox| outbox.open)
    }

    /// What this worker has counted. The daemon adds what the kernel reports.
    #[inline]
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.dispatcher.counters
    }

    /// Starts serving a node.
    pub fn attach(&mut self, outbox: OutboxReader) {
        let node = usize::from(outbox.node);
        self.outboxes[node] = Some(outbox);
    }

    /// Changes how many bytes a second a node may vouch for.
    pub fn set_vouch_budget(&mut self, node: NodeSlot, rate: u32) {
        self.outboxes[usize::from(node)].iter_mut().for_each(|outbox| outbox.vouch_rate = rate);
    }

    /// How many entries of a node's outbox have yet to go to the kernel.
    pub fn backlog_of(&self, node: NodeSlot) -> u32 {
        self.outboxes[usize::from(node)].as_ref().map_or(0, |outbox| (outbox.ring.len() + outbox.unsent.len()) as u32)
    }

    /// Whether all that a node has asked to send has gone to the kernel, or never will.
    pub fn is_drained(&self, node: NodeSlot) -> bool {
        !self.open_outboxes().any(|outbox| outbox.node == node && !(outbox.unsent.is_empty() && outbox.ring.is_empty()))
    }

    /// Stops serving a node, and drops what it has not yet sent.
    pub fn withdraw(&mut self, node: NodeSlot) {
        let Some(outbox) = &mut self.outboxes[usize::from(node)] else { return };
        let mut left = std::mem::take(&mut outbox.unsent).len();
        if std::mem::replace(&mut outbox.open, false) {
            let (mut entries, area) = ([0; BATCH], outbox.area(self.dispatcher.memory));
            let is_send = |&&entry: &&u32| {
                let record = area.and_then(|area| read_record(area, entry));
                record.is_some_and(|record| {
                    matches!(record.kind, SendRecord::SEND | SendRecord::VOUCH | SendRecord::SHARE)
                })
            };
            for _ in 0..outbox.capacity.div_ceil(BATCH) {
                let count = outbox.ring.pop_batch(&mut entries).unwrap_or(0);
                left += entries[..count].iter().filter(is_send).count();
            }
        }
        self.dispatcher.counters.count_drops(DropReason::NodeLeft, left as u64);
    }

    /// Whether the NIC may still read from a node's send area.
    pub fn is_on_wire(&self, node: NodeSlot) -> bool {
        self.outboxes[usize::from(node)]
            .as_ref()
            .is_some_and(|outbox| self.dispatcher.on_wire.still_has_any_before(outbox.wire_end))
    }

    /// Empties the slot of a node that has been withdrawn and has nothing [on the wire](Self::is_on_wire).
    pub fn detach(&mut self, node: NodeSlot) -> Option<OutboxReader> {
        // Its last batches must not be put down to the slot's next node.
        self.settle();
        self.outboxes[usize::from(node)].take()
    }
}

impl<'a> Dispatcher<'a> {
    #[inline]
    fn room(&self, link: &impl Transmit) -> usize {
        link.room().min(self.on_wire.room()).min(self.copies.room()).min(BATCH)
    }

    /// Serves up to `most` entries, and returns the frames that they make for AF_XDP.
    fn take_batch<'r>(
        &mut self,
        outbox: &mut OutboxReader,
        most: usize,
        scratch: &'r mut Scratch,
    ) -> (&'r [Span], Result<(), Corrupt>) {
        let Scratch { entries, records, frames } = scratch;
        let (Some(area), Ok(count)) = (outbox.area(self.memory), outbox.ring.pop_batch(&mut entries[..most])) else {
            return (&[], Err(Corrupt));
        };
        let (first, mut made) = (outbox.taken, 0);
        let outcome = entries[..count].chunks(STAGE).try_for_each(|entries| {
            let records = read_records(area, self.sessions.table(), entries, records).ok_or(Corrupt)?;
            self.serve_all(outbox, area, records, frames, &mut made)
        });
        // What a corrupt entry kept from being served.
        self.counters.count_drops(DropReason::NodeLeft, first + count as u64 - outbox.taken);
        outbox.first_unsent = first;
        if made > 0 {
            if !self.on_wire.has_any_before(outbox.wire_end) {
                outbox.first_on_wire = first;
            }
            outbox.wire_end = self.on_wire.add(outbox.node, first, &frames[..made]);
            self.copies.submit(outbox.wire_end);
            self.counters.sent_xdp += made as u64;
        }
        (&frames[..made], outcome)
    }

    /// Adds to the first `made` of `frames`.
    fn serve_all(
        &mut self,
        outbox: &mut OutboxReader,
        area: Memory<'_>,
        mut records: &[SendRecord],
        frames: &mut [Span],
        made: &mut usize,
    ) -> Result<(), Corrupt> {
        let (sessions, owner) = (self.sessions.table(), Owner::new(self.index, outbox.node));
        loop {
            if let Some(Ethernet { routes, framer }) = &mut self.ethernet {
                let steady =
                    Steady { sessions, owner, routes: routes.hints(), area, area_offset: outbox.area_offset() };
                let count = steady.frame_all(framer, records, &mut frames[*made..]);
                records = &records[count..];
                *made += count;
                outbox.taken += count as u64;
            }
            let Some(record) = records.split_off_first() else { return Ok(()) };
            if let Some(frame) = self.serve(outbox, record)? {
                frames[*made] = frame;
                *made += 1;
            }
            outbox.taken += 1;
        }
    }

    /// Does what an entry asks, and returns the frame for AF_XDP if it makes one.
    #[inline(never)]
    fn serve(&mut self, outbox: &mut OutboxReader, record: &SendRecord) -> Result<Option<Span>, Corrupt> {
        let address = Address::from_bits(record.session);
        let to = match record.kind {
            SendRecord::SEND | SendRecord::VOUCH | SendRecord::SHARE => {
                let payload = outbox.payload_of(record).ok_or(Corrupt)?;
                let frame = self.address_packet(outbox, address, payload, record.kind);
                return Ok(frame.inspect_err(|&reason| self.counters.count_drops(reason, 1)).unwrap_or(None));
            }
            SendRecord::ACCEPT => State::Accepted,
            SendRecord::CLOSE => State::Closed,
            SendRecord::BARRIER => {
                outbox.new_barriers += 1;
                return Ok(None);
            }
            _ => return Err(Corrupt),
        };
        // A session that has just expired stays closed, and the notice is on its way to the node.
        while let Ok((entry, identity)) = self.session_of(outbox.node, address)
            && (to == State::Closed || identity.state() == State::Pending)
            && !self.sessions.advance(address.index(), entry, identity, to)
        {}
        Ok(None)
    }

    /// The session with this address, provided that it is open and that the request came by its own lane.
    #[inline(always)]
    fn session_of(&self, node: NodeSlot, address: Address) -> Result<(&'a Entry, Identity), DropReason> {
        let (entry, identity) = self.sessions.find(address).ok_or(DropReason::SessionClosed)?;
        if identity.node() != node || identity.home() != self.index || identity.state() == State::Inherited {
            return Err(DropReason::ForeignSession);
        }
        Ok((entry, identity))
    }

    /// Checks a send, and makes a frame of it for AF_XDP or queues it for a kernel socket.
    #[inline(always)]
    fn address_packet(
        &mut self,
        outbox: &mut OutboxReader,
        address: Address,
        payload: Span,
        kind: u16,
    ) -> Result<Option<Span>, DropReason> {
        let (entry, identity, key, ends, way) = loop {
            let (entry, identity) = self.session_of(outbox.node, address)?;
            let (key, ends, way) = (entry.key(identity.is_v6()), entry.ends(identity.is_v6()), entry.way());
            if entry.confirm(identity) {
                break (entry, identity, key, ends, way);
            }
        };
        if identity.state() == State::Pending && !self.sessions.charge(address.index(), payload.len as u16) {
            if kind != SendRecord::VOUCH {
                return Err(DropReason::Allowance);
            }
            if !outbox.vouch(payload.len, self.rough_time.load(Ordering::Relaxed)) {
                return Err(DropReason::VouchBudget);
            }
        }
        if let Some(Ethernet { routes, framer }) = &mut self.ethernet
            && let Some(next_hop) = routes.find(ends.addresses, &entry.route_hint, way)
        {
            let mut wrap = |payload| framer.wrap(Breadth::Full, self.memory, payload, ends, next_hop);
            let frame =
                if kind == SendRecord::SHARE { self.copies.wrap(self.memory, payload, wrap) } else { wrap(payload) };
            if frame.is_some() {
                return Ok(frame);
            }
        }
        outbox.unsent.push(Datagram { flow: key.flow(), scope: way.scope(), payload });
        Ok(None)
    }

    fn write_unsent(&mut self, outbox: &mut OutboxReader, link: &mut impl Transmit) -> bool {
        let Written { sent, failed } = link.write(outbox.node, &outbox.unsent);
        outbox.unsent.drain(..sent + failed);
        self.counters.sent_socket += sent as u64;
        self.counters.count_drops(DropReason::SendFailed, failed as u64);
        sent + failed > 0
    }
}

/// Copies out the entries' records, and starts fetching what those name.
#[inline(never)]
fn read_records<'r>(
    area: Memory<'_>,
    sessions: Table<'_>,
    entries: &[u32],
    records: &'r mut [SendRecord],
) -> Option<&'r [SendRecord]> {
    for &entry in entries {
        // The SDK puts a record in its payload's headroom.
        area.prefetch_lines(entry, 3);
    }
    for (record, &entry) in records.iter_mut().zip(entries) {
        *record = read_record(area, entry)?;
        sessions.prefetch_of(Address::from_bits(record.session));
    }
    records.get(..entries.len())
}

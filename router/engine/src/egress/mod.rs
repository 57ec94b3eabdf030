//! From a node's outbox to the network. [`Egress::send`] and what it calls read in that order.

mod outbox;

use std::collections::VecDeque;

use net64_abi::address::Address;
use net64_abi::memory::{Memory, prefetch};
use net64_abi::packet::{Datagram, Span};
use net64_abi::record::SendRecord;
pub use outbox::Outbox;
use outbox::read_record;

use crate::sessions::{Entry, Identity, Sessions, State};
use crate::{Counters, DropReason, Engine, Ethernet, NodeSlot};

/// The most entries taken from one node in a turn. More would let a busy node delay the others; fewer would make more
/// system calls.
const BATCH: usize = 256;

/// How many entries go through each stage before the next begins, so that their cache misses overlap.
const STAGE: usize = 32;

/// The most packets that AF_XDP may have from one TX worker.
const MAX_ON_WIRE: usize = 4096;

/// Where a TX worker's packets go.
pub trait Link {
    /// How many more Ethernet frames [`submit`](Self::submit) can take.
    fn room(&self) -> usize;

    /// Sends Ethernet frames. Each must be reported to [`Egress::complete`] when nothing will read it again.
    fn submit(&mut self, frames: &[Span]);

    /// Sends datagrams through the kernel sockets of a node's port. Returns how many at the front were sent or refused
    /// for good, and how many of those were refused. The rest are offered again.
    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> (usize, usize);

    /// This node's lane is corrupt. It is read no more, and the node should be detached.
    fn corrupt(&mut self, node: NodeSlot);
}

/// The node wrote something to its lane that no correct node writes.
struct Corrupt;

/// A packet that AF_XDP has.
struct OnWire {
    /// The number of its outbox entry.
    number: u64,
    offset: u32,
    node: NodeSlot,
    /// It was completed ahead of an earlier one.
    done: bool,
}

/// The sending side of one loop: what its TX worker decides.
pub struct Egress<'a> {
    /// By node slot.
    outboxes: Vec<Option<Outbox>>,
    /// Where the next turn starts, so that no node is always last when the link is short of room.
    first_served: usize,
    writer: Writer<'a>,
}

/// All of [`Egress`] that is not a node's.
struct Writer<'a> {
    sessions: &'a Sessions,
    memory: Memory<'a>,
    index: u8,
    ethernet: Option<Ethernet>,
    /// Ready to submit.
    frames: Vec<Span>,
    /// Oldest first.
    on_wire: VecDeque<OnWire>,
    counters: Counters,
}

impl<'a> Egress<'a> {
    pub(crate) fn new(engine: &'a Engine, index: u8, memory: Memory<'a>, ethernet: Option<Ethernet>) -> Self {
        let writer = Writer {
            sessions: &engine.sessions,
            memory,
            index,
            ethernet,
            frames: Vec::with_capacity(BATCH),
            on_wire: VecDeque::with_capacity(MAX_ON_WIRE),
            counters: Counters::default(),
        };
        Self { outboxes: (0..engine.layout.max_nodes).map(|_| None).collect(), first_served: 0, writer }
    }

    /// Serves a batch from each node, and returns whether anything was done.
    pub fn send(&mut self, link: &mut impl Link) -> bool {
        let mut busy = false;
        let (late, early) = self.outboxes.split_at_mut(self.first_served);
        let mut first_starved = None;
        for outbox in early.iter_mut().chain(late).flatten().filter(|outbox| outbox.open) {
            if outbox.unsent.is_empty() && !outbox.ring.is_empty() {
                match self.writer.room(link) {
                    0 => first_starved = first_starved.or(Some(outbox.node)),
                    room => {
                        busy = true;
                        if let Err(Corrupt) = self.writer.take_batch(outbox, room) {
                            outbox.open = false;
                            link.corrupt(outbox.node);
                        }
                        link.submit(&self.writer.frames);
                        self.writer.counters.sent_xdp += self.writer.frames.len() as u64;
                        self.writer.frames.clear();
                    }
                }
            }
            if !outbox.unsent.is_empty() {
                busy |= self.writer.write_unsent(outbox, link);
            }
        }
        self.first_served = first_starved.map_or(self.first_served, usize::from);
        busy
    }

    /// Notes that AF_XDP has finished with the packet at `offset`.
    #[inline]
    pub fn complete(&mut self, offset: u32) {
        let on_wire = &mut self.writer.on_wire;
        // In copy mode a dropped packet can overtake one that the device is still reading.
        if let Some(packet) = on_wire.iter_mut().find(|packet| packet.offset == offset && !packet.done) {
            packet.done = true;
        }
        while let Some(packet) = on_wire.pop_front_if(|packet| packet.done) {
            if let Some(outbox) = &mut self.outboxes[usize::from(packet.node)] {
                outbox.on_wire -= 1;
                outbox.first_on_wire = packet.number + 1;
            }
        }
    }

    /// Notes that AF_XDP will read none of its packets again, though it has not said so, and returns how many they were.
    pub fn complete_all(&mut self) -> usize {
        self.outboxes.iter_mut().flatten().for_each(|outbox| outbox.on_wire = 0);
        self.writer.on_wire.drain(..).filter(|packet| !packet.done).count()
    }

    /// Changes how frames are addressed, and returns the old way. Without one, everything leaves through kernel sockets.
    pub fn set_ethernet(&mut self, mut ethernet: Option<Ethernet>) -> Option<Ethernet> {
        if let (Some(new), Some(old)) = (&mut ethernet, &self.writer.ethernet) {
            new.succeed(old);
        }
        std::mem::replace(&mut self.writer.ethernet, ethernet)
    }

    /// Gives nodes back the bytes of all that has been sent.
    #[inline]
    pub fn report_completed(&mut self) {
        self.outboxes.iter_mut().flatten().for_each(Outbox::report_completed);
    }

    /// Whether [`send`](Self::send) would take anything from a node.
    #[inline]
    pub fn has_work(&self, link: &impl Link) -> bool {
        self.open_outboxes().any(|outbox| outbox.unsent.is_empty() && !outbox.ring.is_empty())
            && self.writer.room(link) > 0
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

    fn open_outboxes(&self) -> impl Iterator<Item = &Outbox> {
        self.outboxes.iter().flatten().filter(|outbox| outbox.open)
    }

    /// What this worker has counted. The daemon adds what the kernel reports.
    #[inline]
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.writer.counters
    }

    /// Starts serving a node.
    pub fn attach(&mut self, outbox: Outbox) {
        let node = usize::from(outbox.node);
        self.outboxes[node] = Some(outbox);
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
            let (mut entries, area) = ([0; BATCH], outbox.area(self.writer.memory));
            let is_send = |&&entry: &&u32| {
                area.and_then(|area| read_record(area, entry)).is_some_and(|record| record.kind == SendRecord::SEND)
            };
            for _ in 0..outbox.capacity.div_ceil(BATCH) {
                let count = outbox.ring.pop_batch(&mut entries).unwrap_or(0);
                left += entries[..count].iter().filter(is_send).count();
            }
        }
        self.writer.counters.count_drops(DropReason::NodeLeft, left as u64);
    }

    /// Whether the NIC may still read from a node's send area.
    pub fn is_on_wire(&self, node: NodeSlot) -> bool {
        self.outboxes[usize::from(node)].as_ref().is_some_and(|outbox| outbox.on_wire > 0)
    }

    /// Empties the slot of a node that has been withdrawn and has nothing [on the wire](Self::is_on_wire).
    pub fn detach(&mut self, node: NodeSlot) -> Option<Outbox> {
        self.outboxes[usize::from(node)].take()
    }
}

impl<'a> Writer<'a> {
    #[inline]
    fn room(&self, link: &impl Link) -> usize {
        link.room().min(MAX_ON_WIRE - self.on_wire.len()).min(BATCH)
    }

    fn take_batch(&mut self, outbox: &mut Outbox, room: usize) -> Result<(), Corrupt> {
        let area = outbox.area(self.memory).ok_or(Corrupt)?;
        let mut entries = [0; BATCH];
        let count = outbox.ring.pop_batch(&mut entries[..room]).map_err(|_| Corrupt)?;
        outbox.first_unsent = outbox.taken;
        let end = outbox.taken + count as u64;
        let outcome = self.serve_all(outbox, area, &entries[..count]);
        // What a corrupt entry kept from being served.
        self.counters.count_drops(DropReason::NodeLeft, end - outbox.taken);
        outcome
    }

    fn serve_all(&mut self, outbox: &mut Outbox, area: Memory<'_>, entries: &[u32]) -> Result<(), Corrupt> {
        let mut records = [bytemuck::Zeroable::zeroed(); STAGE];
        for entries in entries.chunks(STAGE) {
            for &entry in entries {
                area.prefetch(entry);
            }
            for (record, &entry) in records.iter_mut().zip(entries) {
                *record = read_record(area, entry).ok_or(Corrupt)?;
                area.prefetch(record.payload);
                if let Some(session) = self.sessions.entry(Address::from_bits(record.session).index()) {
                    prefetch(session);
                }
            }
            for record in &records[..entries.len()] {
                self.serve(outbox, record)?;
                outbox.taken += 1;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn serve(&mut self, outbox: &mut Outbox, record: &SendRecord) -> Result<(), Corrupt> {
        let address = Address::from_bits(record.session);
        let to = match record.kind {
            SendRecord::SEND => {
                let payload = outbox.payload_of(record).ok_or(Corrupt)?;
                if let Err(reason) = self.address_packet(outbox, address, payload) {
                    self.counters.count_drops(reason, 1);
                }
                return Ok(());
            }
            SendRecord::ACCEPT => State::Accepted,
            SendRecord::CLOSE => State::Closed,
            _ => return Err(Corrupt),
        };
        // A session that has just expired stays closed, and the notice is on its way to the node.
        if let Ok((entry, identity)) = self.session_of(outbox.node, address) {
            self.sessions.advance(entry, identity, to);
        }
        Ok(())
    }

    /// The session with this address, provided that it is open and that the request came by its own lane.
    #[inline(always)]
    fn session_of(&self, node: NodeSlot, address: Address) -> Result<(&'a Entry, Identity), DropReason> {
        let entry = self.sessions.entry(address.index()).ok_or(DropReason::SessionClosed)?;
        let identity = entry.identity();
        if !identity.is_open() || self.sessions.address(address.index(), identity) != address {
            return Err(DropReason::SessionClosed);
        }
        if identity.node() != node || identity.home() != self.index {
            return Err(DropReason::ForeignSession);
        }
        Ok((entry, identity))
    }

    /// Checks a send, and queues it for AF_XDP or for a kernel socket.
    #[inline(always)]
    fn address_packet(&mut self, outbox: &mut Outbox, address: Address, payload: Span) -> Result<(), DropReason> {
        let (entry, identity) = self.session_of(outbox.node, address)?;
        let (flow, way) = (entry.flow(), entry.way());
        if !entry.confirm(identity) {
            return Err(DropReason::SessionClosed);
        }
        if identity.state() == State::Pending && !self.sessions.charge(address.index(), payload.len as u16) {
            return Err(DropReason::Allowance);
        }
        if let Some(ethernet) = &mut self.ethernet
            && let Some(next_hop) = ethernet.hop(&flow, way, &entry.route_hint)
            && let Some(frame) = ethernet.wrap(self.memory, payload, &flow, next_hop)
        {
            if outbox.on_wire == 0 {
                outbox.first_on_wire = outbox.taken;
            }
            outbox.on_wire += 1;
            self.frames.push(frame);
            self.on_wire.push_back(OnWire {
                number: outbox.taken,
                offset: frame.offset,
                node: outbox.node,
                done: false,
            });
        } else {
            outbox.unsent.push(Datagram { flow, scope: way.scope(), payload });
        }
        Ok(())
    }

    fn write_unsent(&mut self, outbox: &mut Outbox, link: &mut impl Link) -> bool {
        let (done, refused) = link.write(outbox.node, &outbox.unsent);
        outbox.unsent.drain(..done);
        self.counters.sent_socket += (done - refused) as u64;
        self.counters.count_drops(DropReason::SendFailed, refused as u64);
        done > 0
    }
}

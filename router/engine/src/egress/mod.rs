//! The sending side of one loop: from a node's outbox to the network.
//!
//! [`Egress::send`] takes a batch from each node in turn, and [`path`] decides what becomes of each entry.

mod copies;
mod in_flight;
mod outbox;
mod outboxes;
mod path;
mod transmit;
mod wires;

use copies::Copies;
use in_flight::InFlight;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;
use net64_abi::record::SendRecord;
use outbox::BATCH;
pub(crate) use outbox::OutboxParts;
pub use outbox::OutboxReader;
use outboxes::Outboxes;
use path::{STAGE, SendPath};
pub use transmit::Transmit;
use wires::Wires;

use crate::counters::{Counters, DropReason};
use crate::ethernet::Ethernet;
use crate::layout::NodeSlot;
use crate::port_counts::{PortCount, PortCounts};
use crate::shared_state::SharedState;
use crate::shared_words::Corrupt;
use crate::wire::Framer;

/// The sending side of one loop: all that its TX worker decides.
pub struct Egress<'a> {
    outboxes: Outboxes,
    sender: Sender<'a>,
}

/// The part of a TX worker that all its nodes share.
struct Sender<'a> {
    shared: &'a SharedState,
    memory: Memory<'a>,
    loop_index: u8,
    takes_shortcuts: bool,
    wires: Wires,
    framer: Framer,
    in_flight: InFlight,
    copies: Copies,
    counters: Counters,
    sent: PortCounts,
    // Room for one batch on its way through. It is kept from turn to turn, so that none has to clear it.
    entries: Box<[u32; BATCH]>,
    records: Box<[SendRecord; STAGE]>,
    frames: Box<[Span; BATCH]>,
}

impl Sender<'_> {
    /// How many entries can be served now, whatever each turns out to need.
    #[inline]
    fn room(&self, transmit: &impl Transmit) -> usize {
        transmit.room().min(self.in_flight.room()).min(self.copies.room()).min(BATCH)
    }

    /// Has the devices take the frames before a position, and returns whether they have.
    fn flush_before(&self, position: u64, transmit: &mut impl Transmit) -> bool {
        let later_frames = if self.wires.keep_order() { self.in_flight.next_position() - position } else { 0 };
        !self.in_flight.has_any_before(position) || transmit.flush(later_frames)
    }

    /// Serves up to `limit` of a node's entries, and submits the frames that they make.
    fn serve_batch(
        &mut self,
        outbox: &mut OutboxReader,
        limit: usize,
        transmit: &mut impl Transmit,
    ) -> Result<(), Corrupt> {
        let Span { offset: area_offset, len } = outbox.send_area();
        let area = self.memory.slice(area_offset, len).expect("the frame memory holds every send area");
        let entries = outbox.take_batch(&mut self.entries[..limit])?;
        let mut path = SendPath {
            shared: self.shared,
            memory: self.memory,
            area,
            area_offset,
            loop_index: self.loop_index,
            takes_shortcuts: self.takes_shortcuts && self.wires.are_any(),
            wires: self.wires,
            outbox,
            framer: self.framer.clone(),
            in_flight: &mut self.in_flight,
            copies: &mut self.copies,
            counters: &mut self.counters,
            sent: &mut self.sent,
        };
        let served = path.serve_batch(entries, &mut self.records, &mut self.frames[..]);
        self.framer = path.framer;

        let frames = &mut self.frames[..served.frames];
        self.wires.tag(self.memory, frames);
        let end_position = outbox.end_batch(served.entries, frames, &mut self.in_flight);
        self.copies.submit(end_position);
        self.counters.sent_xdp += frames.len() as u64;
        self.wires.submit(frames, transmit);
        if served.entries < entries.len() {
            self.counters.count_drops(DropReason::NodeLeft, (entries.len() - served.entries) as u64);
            return Err(Corrupt);
        }
        Ok(())
    }
}

impl<'a> Egress<'a> {
    pub(crate) fn new(shared: &'a SharedState, loop_index: u8, memory: Memory<'a>) -> Self {
        assert!(memory.len() >= shared.layout.frame_memory_bytes(), "the frame memory is smaller than its layout");
        let sender = Sender {
            shared,
            memory,
            loop_index,
            takes_shortcuts: true,
            wires: Wires::default(),
            framer: Framer::default(),
            in_flight: InFlight::new(),
            copies: Copies::new(shared.layout.copy_frames(loop_index)),
            counters: Counters::default(),
            sent: PortCounts::new(),
            entries: bytemuck::zeroed_box(),
            records: bytemuck::zeroed_box(),
            frames: bytemuck::zeroed_box(),
        };
        Self { outboxes: Outboxes::new(shared.layout.max_nodes), sender }
    }

    /// Serves a batch from each node that is [watched](Self::arm_doorbells), and returns whether anything was done.
    pub fn send(&mut self, transmit: &mut impl Transmit) -> bool {
        let mut is_busy = false;
        let mut first_starved = None;
        self.outboxes.visit_watched(|outbox| {
            if !outbox.is_open() {
                return;
            }
            if outbox.has_entries() {
                let room = self.sender.room(transmit);
                if room > 0 {
                    is_busy = true;
                    if self.sender.serve_batch(outbox, room, transmit).is_err() {
                        outbox.close();
                        transmit.corrupt(outbox.node());
                    }
                } else if first_starved.is_none() {
                    first_starved = Some(outbox.node());
                }
            }
            // A datagram must not overtake its session's frames.
            if outbox.has_unsent() && self.sender.flush_before(outbox.unsent_follow(), transmit) {
                let written = outbox.write_unsent(transmit);
                self.sender.counters.sent_socket += written.sent as u64;
                if written.failed > 0 {
                    let Sender { counters, sent, .. } = &mut self.sender;
                    outbox.count_losses(counters, sent, DropReason::SendFailed, written.failed as u64);
                }
                is_busy |= written.sent + written.failed > 0;
            }
            if outbox.pass_barriers() {
                transmit.wake_loop();
            }
        });
        // No node is always last when the NIC is short of room.
        if let Some(node) = first_starved {
            self.outboxes.start_at(node);
        }
        is_busy
    }

    /// Notes that AF_XDP has finished with the packet at `offset`.
    #[inline]
    pub fn complete(&mut self, offset: u32) {
        self.sender.in_flight.complete(offset);
    }

    /// Notes that AF_XDP will send none of a wire's packets, though it has not said so. Returns how many it had.
    pub fn abandon(&mut self, wire: u8) -> usize {
        self.sender.in_flight.complete_all_on(wire)
    }

    /// Gives nodes back the bytes of all that has been sent.
    #[inline]
    pub fn report_completed(&mut self) {
        self.sender.in_flight.settle(|node, entry| {
            if let Some(outbox) = self.outboxes.watch(node) {
                outbox.note_sent_before(entry);
            }
        });
        self.sender.copies.reclaim(&self.sender.in_flight);
        self.outboxes.visit_watched(|outbox| outbox.report_completed(&self.sender.in_flight));
    }

    /// Whether [`send`](Self::send) would take anything from a node.
    #[inline]
    pub fn has_work(&self, transmit: &impl Transmit) -> bool {
        self.open_outboxes().any(OutboxReader::has_entries) && self.sender.room(transmit) > 0
    }

    /// Whether datagrams are waiting for room in a kernel socket.
    pub fn has_unsent(&self) -> bool {
        self.open_outboxes().any(OutboxReader::has_unsent)
    }

    /// Asks every node to ring its doorbell when it next sends, and stops watching those that have nothing to send. Look at
    /// [`has_work`](Self::has_work) after this and before sleeping, and [`watch`](Self::watch) each node that rings.
    #[inline]
    pub fn arm_doorbells(&mut self) {
        self.outboxes.retain_watched(OutboxReader::arm_doorbell);
    }

    /// Does what [`arm_doorbells`](Self::arm_doorbells) does, for a sleep so short that preloaded nodes can wait for its end.
    /// Such a node flushes each datagram, and would otherwise wake the worker for every one. It rings unasked before it sleeps.
    #[inline]
    pub fn arm_urgent_doorbells(&mut self) {
        self.outboxes.retain_watched(|outbox| outbox.is_preloaded() || outbox.arm_doorbell());
    }

    /// Looks at a node's outbox again, because it has rung its doorbell.
    #[inline]
    pub fn watch(&mut self, node: NodeSlot) {
        self.outboxes.watch(node);
    }

    /// Looks at every outbox again, for a caller that does not know who has rung.
    #[inline]
    pub fn watch_all(&mut self) {
        self.outboxes.watch_all();
    }

    /// Starts serving a node.
    pub fn attach(&mut self, outbox: OutboxReader) {
        self.outboxes.insert(outbox);
    }

    /// How many entries of a node's outbox have yet to go to the kernel.
    pub fn backlog_of(&self, node: NodeSlot) -> u32 {
        self.outboxes.get(node).map_or(0, |outbox| outbox.backlog() as u32)
    }

    /// Whether all that a node has asked to send has gone to the kernel, or never will.
    pub fn is_drained(&self, node: NodeSlot) -> bool {
        self.outboxes.get(node).is_none_or(|outbox| !outbox.is_open() || !(outbox.has_entries() || outbox.has_unsent()))
    }

    /// Stops serving a node, and drops what it has not yet sent.
    pub fn withdraw(&mut self, node: NodeSlot) {
        if let Some(outbox) = self.outboxes.get_mut(node) {
            let dropped = outbox.withdraw(self.sender.memory);
            self.sender.counters.count_drops(DropReason::NodeLeft, dropped as u64);
        }
    }

    /// Whether the NIC may still read from a node's send area.
    pub fn has_in_flight(&self, node: NodeSlot) -> bool {
        self.outboxes.get(node).is_some_and(|outbox| outbox.has_in_flight(&self.sender.in_flight))
    }

    /// Empties the slot of a node that has been withdrawn and has nothing [in flight](Self::has_in_flight).
    pub fn detach(&mut self, node: NodeSlot) -> Option<OutboxReader> {
        // The node's last batches must not be put down to the slot's next node.
        self.report_completed();
        self.outboxes.remove(node)
    }

    /// Names the interface for which frames are sent. With `None`, everything leaves through kernel sockets.
    pub fn set_ethernet(&mut self, ethernet: Option<Ethernet>) {
        self.sender.wires = ethernet.as_ref().map(Wires::of).unwrap_or_default();
        if let Some(ethernet) = ethernet {
            self.sender.framer.set_device(ethernet);
        }
    }

    /// Changes how many bytes a second a node may vouch for.
    pub fn set_vouch_budget(&mut self, node: NodeSlot, bytes_per_second: u32) {
        if let Some(outbox) = self.outboxes.get_mut(node) {
            outbox.set_vouch_budget(bytes_per_second);
        }
    }

    /// Sends every reply the general way, for the test and the benchmark that compare the shortcuts with it.
    pub fn disable_shortcuts(&mut self) {
        self.sender.takes_shortcuts = false;
    }

    /// What this worker has counted.
    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.sender.counters
    }

    /// What this worker has sent from a port.
    pub fn count_at(&self, port: u16) -> PortCount {
        self.sender.sent.of(port)
    }

    /// Changes the port to which a node's lost replies are put down.
    pub fn set_port(&mut self, node: NodeSlot, port: u16) {
        if let Some(outbox) = self.outboxes.get_mut(node) {
            outbox.set_port(port);
        }
    }

    /// Counts packets as dropped that were counted as sent when they were given to AF_XDP.
    #[inline]
    pub fn count_failed(&mut self, packets: u64) {
        let counters = &mut self.sender.counters;
        counters.sent_xdp = counters.sent_xdp.saturating_sub(packets);
        counters.failed_xdp += packets;
        counters.count_drops(DropReason::SendFailed, packets);
    }

    fn open_outboxes(&self) -> impl Iterator<Item = &OutboxReader> {
        self.outboxes.watched().filter(|outbox| outbox.is_open())
    }
}

//! Messages and hand-offs reserve buffers against a node's quota. Whatever the nodes do, every reservation ends.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bytemuck::Zeroable;
use fastrand::Rng;
use net64_abi::command::Command;
use net64_abi::packet::MAX_PAYLOAD;
use net64_abi::record::{EventRecord, MessageHeader};
use net64_engine::NodeSlot;

use crate::harness::{Client, Event, NOTICE_QUOTA, Node, QUOTA, Router, SWEEP, for_seeds};

const NODES: NodeSlot = 3;
const CLIENTS: u32 = 12;

/// How many hand-offs a node with this quota may have begun on one lane.
const MAX_HAND_OFFS: usize = 2;
/// A node pushes this many commands and then waits until all have been run, so that its send area never wraps onto one.
const COMMAND_BATCH: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Reading,
    Stalled,
    /// The node has been withdrawn, and its slot is not free yet.
    Leaving,
}

/// A node that keeps to the protocol, but may stall or leave at any point of it.
struct Participant {
    node: Node,
    phase: Phase,
    /// The commands that the node has yet to push, with their lanes.
    unsent: VecDeque<(usize, Command)>,
    commands_pushed: u64,
    /// How many of the hand-offs that the node has begun it has not seen end.
    hand_offs: usize,
}

impl Participant {
    fn attach(router: &mut Router, slot: NodeSlot) -> Self {
        Self {
            node: router.attach(slot),
            phase: Phase::Reading,
            unsent: VecDeque::new(),
            commands_pushed: 0,
            hand_offs: 0,
        }
    }

    fn push_commands(&mut self) {
        if self.node.commands_completed() < self.commands_pushed {
            return;
        }
        for (lane, command) in self.unsent.drain(..self.unsent.len().min(COMMAND_BATCH)) {
            self.node.try_push_command(lane, command);
            self.commands_pushed += 1;
        }
    }

    /// Takes the node's next step in a session's life or in a hand-off.
    fn answer(&mut self, event: &Event, random: &mut Rng) {
        let command = Command { session: event.session.to_bits(), ..Zeroable::zeroed() };
        match event.kind {
            EventRecord::OPENED => self.node.accept(event),
            EventRecord::FENCED => {
                let kind = match random.u8(..10) {
                    0 => Command::RESUME,
                    1 => Command::CLOSE,
                    _ => Command::OFFER,
                };
                self.unsent.push_back((event.lane, Command { kind, len: random_len(random), ..command }));
            }
            EventRecord::OFFERED => {
                let header: MessageHeader = bytemuck::pod_read_unaligned(&event.payload[..size_of::<MessageHeader>()]);
                let kind = if random.bool() { Command::TAKE } else { Command::REFUSE };
                self.unsent.push_back((event.lane, Command { kind, number: header.number, ..command }));
            }
            EventRecord::HANDED_OFF | EventRecord::STAYED => self.hand_offs -= 1,
            _ => {}
        }
    }

    /// Begins to hand an event's session off, unless the node has too many hand-offs under way.
    fn begin_hand_off(&mut self, event: &Event, taker: u64) {
        if self.hand_offs < MAX_HAND_OFFS {
            self.hand_offs += 1;
            let session = event.session.to_bits();
            self.unsent
                .push_back((event.lane, Command { kind: Command::FENCE, session, node: taker, ..Zeroable::zeroed() }));
        }
    }
}

/// The length of a payload, which now and then needs a large buffer.
fn random_len(random: &mut Rng) -> u16 {
    if random.u8(..8) == 0 { random.u16(..=MAX_PAYLOAD) } else { random.u16(..100) }
}

struct Simulation {
    router: Router,
    /// By slot.
    participants: Vec<Participant>,
    /// The kind and the detail of every event that a node has read.
    seen: BTreeSet<(u16, u16)>,
    /// How often a node could not be detached yet, because buffers were reserved for it.
    delayed_detaches: u32,
}

impl Simulation {
    fn new(random: &mut Rng) -> Self {
        let mut router = Router::with(|settings| {
            settings.sizes.loops = random.u32(1..=2);
            settings.pool.inherit = random.bool();
        });
        let participants = (0..NODES).map(|slot| Participant::attach(&mut router, slot)).collect();
        Self { router, participants, seen: BTreeSet::new(), delayed_detaches: 0 }
    }

    fn step(&mut self, random: &mut Rng) {
        let slot = random.u16(..NODES);
        match random.u8(..100) {
            0..25 => self.receive_packets(random),
            25..40 => self.send_messages(slot, random),
            40..85 => self.read(slot, true, random),
            85..93 => self.router.pass(Duration::from_millis(random.u64(..1500))),
            _ => self.change_phase(slot, random),
        }
        self.turn();
    }

    fn turn(&mut self) {
        for participant in &mut self.participants {
            if participant.phase == Phase::Reading {
                participant.push_commands();
            }
        }
        self.router.transmit();
        self.router.turn();

        for receive_loop in &self.router.loops {
            assert!(receive_loop.corrupt.is_empty(), "every node keeps to the protocol");
            for slot in 0..NODES {
                assert!(receive_loop.ingress.usage_of(slot).buffers <= QUOTA + NOTICE_QUOTA);
            }
        }
    }

    fn receive_packets(&mut self, random: &mut Rng) {
        let receive_loop = random.choice(&mut self.router.loops).unwrap();
        for _ in 0..random.u8(..12) {
            let flow = Client::v4(random.u32(..CLIENTS)).flow();
            receive_loop.receive_datagram(flow, 0, &vec![0; random_len(random).into()]);
        }
    }

    fn send_messages(&mut self, slot: NodeSlot, random: &mut Rng) {
        let recipient = random.usize(..self.participants.len());
        let node = self.participants[recipient].node.welcome.address;
        let lane = recipient % self.router.loops.len();
        let sender = &mut self.participants[usize::from(slot)];
        if !sender.unsent.is_empty() {
            return;
        }
        for _ in 0..random.u8(..30) {
            let kind = if random.u8(..5) == 0 { Command::UNRELIABLE_MESSAGE } else { Command::MESSAGE };
            sender.unsent.push_back((lane, Command { kind, node, len: random_len(random), ..Zeroable::zeroed() }));
        }
    }

    fn read(&mut self, slot: NodeSlot, begins_hand_offs: bool, random: &mut Rng) {
        let taker = random.choice(&self.participants).unwrap().node.welcome.address;
        let reader = &mut self.participants[usize::from(slot)];
        if reader.phase != Phase::Reading {
            return;
        }
        for event in reader.node.take() {
            self.seen.insert((event.kind, event.detail));
            reader.answer(&event, random);
            if begins_hand_offs && event.kind == EventRecord::PACKET && random.bool() {
                reader.begin_hand_off(&event, taker);
            }
        }
    }

    fn change_phase(&mut self, slot: NodeSlot, random: &mut Rng) {
        let participant = &mut self.participants[usize::from(slot)];
        match participant.phase {
            Phase::Leaving => self.try_replace(slot),
            _ if random.u8(..4) == 0 => {
                participant.phase = Phase::Leaving;
                self.router.withdraw(slot);
            }
            Phase::Reading => participant.phase = Phase::Stalled,
            Phase::Stalled => participant.phase = Phase::Reading,
        }
    }

    /// Gives a leaving node's slot to a new node, unless something of the old one's is still on its way.
    fn try_replace(&mut self, slot: NodeSlot) {
        if self.router.loops.iter_mut().any(|receive_loop| receive_loop.ingress.has_in_transit(slot)) {
            self.delayed_detaches += 1;
            return;
        }
        self.router.detach(slot);
        self.participants[usize::from(slot)] = Participant::attach(&mut self.router, slot);
    }

    /// Has every node read on and begin nothing new, for long enough to finish all that is under way.
    fn settle(&mut self, random: &mut Rng) {
        for _ in 0..100 {
            for slot in 0..NODES {
                let participant = &mut self.participants[usize::from(slot)];
                match participant.phase {
                    Phase::Reading => self.read(slot, false, random),
                    Phase::Stalled => participant.phase = Phase::Reading,
                    Phase::Leaving => self.try_replace(slot),
                }
            }
            self.turn();
            self.router.pass(SWEEP / 2);
        }
    }
}

#[test]
fn messages_and_hand_offs_among_nodes_that_stall_and_leave_lose_no_buffer() {
    let mut seen = BTreeSet::new();
    let mut delayed_detaches = 0;
    for_seeds(12, |random| {
        let mut simulation = Simulation::new(random);
        for _ in 0..1500 {
            simulation.step(random);
        }
        simulation.settle(random);

        // The nodes are still attached, since detaching one would forget what its quota had counted.
        for (slot, participant) in (0..).zip(&simulation.participants) {
            assert!(participant.phase == Phase::Reading, "node {slot} never finished leaving");
            assert_eq!(participant.hand_offs, 0, "a hand-off of node {slot} never ended");
            assert_eq!(participant.node.commands_completed(), participant.commands_pushed);
            for receive_loop in &simulation.router.loops {
                assert_eq!(receive_loop.ingress.usage_of(slot).buffers, 0, "buffers of node {slot}");
            }
        }
        simulation.router.assert_all_buffers_are_free();
        seen.append(&mut simulation.seen);
        delayed_detaches += simulation.delayed_detaches;
    });

    assert!(delayed_detaches > 0, "no node ever left with buffers reserved");
    for event in [
        (EventRecord::MESSAGE, 0),
        (EventRecord::HANDED_OFF, 0),
        (EventRecord::PACKET, EventRecord::HELD),
        (EventRecord::CLOSED, EventRecord::RECALLED),
        (EventRecord::STAYED, EventRecord::REFUSED),
        (EventRecord::STAYED, EventRecord::TARGET_LEFT),
        (EventRecord::STAYED, EventRecord::TIMED_OUT),
        (EventRecord::STAYED, EventRecord::INTERRUPTED),
        (EventRecord::STAYED, EventRecord::GONE),
    ] {
        assert!(seen.contains(&event), "the runs never came to the kind and detail {event:?}");
    }
}

//! Every buffer has one holder and every packet one fate, whatever happens in whatever order.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::Ordering;

use fastrand::Rng;
use net64_abi::address::Address;
use net64_abi::packet::FRAME_BYTES;
use net64_abi::record::EventRecord;
use net64_engine::{DropReason, Limit, NodeSlot};

use crate::harness::{
    Client, Event, NOTICE_QUOTA, Node, PENDING_TIMEOUT, QUOTA, Router, SWEEP, Standing, bytes_at, for_seeds,
};

const KERNEL_FRAMES: usize = 1024;
const SLOTS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Stalled,
    Withdrawn,
    SessionsClosed,
}

struct AttachedNode {
    node: Node,
    phase: Phase,
    /// By lane: the events that the node has read and not released.
    held: Vec<VecDeque<Event>>,
    /// The sessions that the node was told had opened, and not yet that they had closed.
    known: HashSet<Address>,
}

struct Simulation {
    router: Router,
    slots: [Option<AttachedNode>; SLOTS],
    /// By loop: the frames that the kernel holds.
    fill_rings: Vec<VecDeque<u32>>,
    /// How many packets have been made. Every payload starts with its packet's number.
    packets: u64,
    /// The numbers of the packets that nodes have read.
    seen: HashSet<u64>,
    /// The packets lent to nodes that have since left, less those that were counted as dropped when they did.
    taken_by_departed: u64,
}

impl Simulation {
    fn new(loops: usize) -> Self {
        let router = Router::with(|settings| {
            settings.sizes.loops = loops as u32;
            settings.sizes.kernel_frames = KERNEL_FRAMES as u32;
            settings.sizes.max_sessions = 100;
            settings.policy.max_pending = 80;
            settings.policy.session_rate = Limit::Hard(40);
        });
        let fill_rings = vec![VecDeque::new(); loops];
        Self { router, slots: Default::default(), fill_rings, packets: 0, seen: HashSet::new(), taken_by_departed: 0 }
    }

    fn step(&mut self, random: &mut Rng) {
        let index = random.usize(..self.fill_rings.len());
        let slot = random.usize(..SLOTS);
        match random.u8(..100) {
            0..25 => self.receive_frames(index, random),
            25..35 => self.receive_datagrams(index, random),
            35..55 => self.router.loops[index].turn(),
            55..70 => self.read(slot, random),
            70..85 => self.release(slot, index, random),
            85..90 => _ = self.router.transmit(),
            90..95 => self.router.pass(SWEEP * random.u32(..4)),
            _ => self.advance_slot(slot),
        }
    }

    fn packet(&mut self, len: usize, random: &mut Rng) -> (Client, Vec<u8>) {
        self.packets += 1;
        let clients = if random.bool() { 4 } else { 100 };
        let family = if random.usize(..2) == 0 { Client::v4 } else { Client::v6 };
        let client = family(random.u32(..clients));
        let payload = self.packets.to_le_bytes().into_iter().cycle().take(len).collect();
        (client, payload)
    }

    fn receive_frames(&mut self, index: usize, random: &mut Rng) {
        while self.fill_rings[index].len() < KERNEL_FRAMES {
            let frame = self.router.loops[index].ingress.free_buffers().frames.pop();
            self.fill_rings[index].push_back(frame.expect("the kernel is never short of frames"));
        }

        let mut batch = Vec::new();
        for _ in 0..random.usize(..80) {
            let (client, payload) = self.packet(random.usize(8..100), random);
            // A few frames come for flows that have no session, as when one has just ended.
            if self.router.program.standing(client.flow()) == Standing::Unknown && random.u8(..8) > 0 {
                self.router.loops[index].receive(client, &payload);
                continue;
            }
            let mut frame = client.frame(&payload);
            if random.u8(..20) == 0 {
                frame.pop();
            }
            let buffer = self.fill_rings[index].pop_front().unwrap();
            batch.push(self.router.loops[index].fill(buffer, &frame));
        }
        let receive_loop = &mut self.router.loops[index];
        receive_loop.ingress.receive_frames(&batch, receive_loop.now);
    }

    fn receive_datagrams(&mut self, index: usize, random: &mut Rng) {
        // A long burst has more large datagrams than a loop may forward.
        let count = if random.u8(..50) == 0 { 600 } else { random.usize(..30) };
        for _ in 0..count {
            let (client, payload) = self.packet(random.usize(8..5000), random);
            self.router.loops[index].receive_datagram(client.flow(), 0, &payload);
        }
    }

    fn read(&mut self, slot: usize, random: &mut Rng) {
        let Some(attached) = &mut self.slots[slot] else { return };
        if attached.phase == Phase::Stalled {
            return;
        }

        for event in attached.node.read() {
            match event.kind {
                EventRecord::OPENED => assert!(attached.known.insert(event.session), "opened twice"),
                EventRecord::PACKET => assert!(attached.known.contains(&event.session), "a packet out of its session"),
                _ => assert!(attached.known.remove(&event.session), "a notice out of its session"),
            }
            if event.kind != EventRecord::CLOSED {
                let number = u64::from_le_bytes(event.payload[..8].try_into().unwrap());
                assert!(event.payload.chunks(8).all(|part| number.to_le_bytes().starts_with(part)));
                assert!(self.seen.insert(number), "packet {number} came twice");
            }
            match random.u8(..20) {
                _ if attached.phase != Phase::Running => {}
                0..3 => attached.node.accept(&event),
                3 => attached.node.close(&event),
                _ => {}
            }
            attached.held[event.lane].push_back(event);
        }
    }

    fn release(&mut self, slot: usize, lane: usize, random: &mut Rng) {
        let Some(attached) = &mut self.slots[slot] else { return };
        if attached.phase == Phase::Stalled {
            return;
        }

        let held = &mut attached.held[lane];
        let count = random.usize(..=2 * held.len()).min(held.len());
        for event in held.drain(..count) {
            assert_eq!(bytes_at(self.router.memory, event.span), event.payload, "a lent frame changed");
        }
        attached.node.released(lane).fetch_add(count as u64, Ordering::Release);
    }

    /// Takes a slot to the next phase of its cycle.
    fn advance_slot(&mut self, slot: usize) {
        let number = slot as NodeSlot;
        let loops = &mut self.router.loops;
        let Some(attached) = &mut self.slots[slot] else {
            let held = vec![VecDeque::new(); loops.len()];
            let node = self.router.attach(number);
            self.slots[slot] = Some(AttachedNode { node, phase: Phase::Running, held, known: HashSet::new() });
            return;
        };
        match attached.phase {
            Phase::Running => attached.phase = Phase::Stalled,
            Phase::Stalled if !self.packets.is_multiple_of(3) => attached.phase = Phase::Running,
            Phase::Stalled => {
                for receive_loop in loops.iter_mut() {
                    receive_loop.ingress.withdraw(number, &mut (), 0);
                }
                attached.phase = Phase::Withdrawn;
            }
            Phase::Withdrawn => {
                for receive_loop in loops.iter_mut() {
                    receive_loop.egress.withdraw(number);
                }
                for receive_loop in loops.iter_mut() {
                    receive_loop.ingress.end_sessions(number, 0);
                }
                assert_eq!(self.router.engine.sessions_of(number), 0);
                attached.phase = Phase::SessionsClosed;
            }
            Phase::SessionsClosed => {
                for receive_loop in loops {
                    let before = receive_loop.ingress.usage_of(number).packets
                        + receive_loop.ingress.counters().drops(DropReason::NodeLeft);
                    assert!(receive_loop.egress.detach(number).is_some());
                    assert!(receive_loop.ingress.detach(number).is_some());
                    self.taken_by_departed += before - receive_loop.ingress.counters().drops(DropReason::NodeLeft);
                }
                self.slots[slot] = None;
            }
        }
    }

    fn check_buffers(&mut self) {
        let layout = self.router.engine.layout();
        let mut buffers: Vec<u32> =
            self.router.loops.iter_mut().flat_map(|receive_loop| receive_loop.free_buffers()).collect();
        buffers.extend(self.fill_rings.iter().flatten());
        for attached in self.slots.iter().flatten() {
            buffers.extend(attached.held.iter().flatten().map(|event| event.span.offset));
        }

        let mut taken = vec![false; (layout.receive_bytes / FRAME_BYTES) as usize];
        for frame in buffers.into_iter().map(|offset| (offset / FRAME_BYTES) as usize) {
            assert!(!taken[frame], "frame {frame} has two holders");
            taken[frame] = true;
        }

        let mut sum = 0;
        for (receive_loop, fill_ring) in self.router.loops.iter().zip(&self.fill_rings) {
            let held = (0..SLOTS as NodeSlot).map(|node| receive_loop.ingress.usage_of(node).buffers);
            assert!(held.clone().all(|held| held <= QUOTA + NOTICE_QUOTA));
            sum += held.sum::<u32>() + receive_loop.ingress.unused_buffers() + fill_ring.len() as u32;
        }
        assert_eq!(sum, layout.receive_buffers());
    }

    fn check_counts(&mut self) {
        let (pending, accepted) = self.router.sessions();
        let loads: u32 = (0..SLOTS as NodeSlot).map(|node| self.router.engine.sessions_of(node)).sum();
        assert!(pending <= 80 && pending + accepted <= 100 && pending + accepted == loads);

        let mut received = 0;
        let mut settled = self.taken_by_departed;
        let mut in_transit = false;
        for ingress in self.router.loops.iter().map(|receive_loop| &receive_loop.ingress) {
            received += ingress.counters().received_xdp + ingress.counters().received_socket;
            settled += DropReason::ALL.iter().map(|&reason| ingress.counters().drops(reason)).sum::<u64>();
            settled += (0..SLOTS as NodeSlot).map(|node| ingress.usage_of(node).packets).sum::<u64>();
            in_transit |= ingress.has_forwarded();
        }
        assert_eq!(received, self.packets);
        if in_transit {
            assert!(settled < received, "{settled} of {received}");
        } else {
            assert_eq!(settled, received);
        }
    }

    /// Removes every node and takes the kernel's frames back, after which nothing may be missing.
    fn shut_down(&mut self) {
        for slot in 0..SLOTS {
            while let Some(attached) = &mut self.slots[slot] {
                if matches!(attached.phase, Phase::Running | Phase::Stalled) {
                    for receive_loop in &mut self.router.loops {
                        receive_loop.ingress.withdraw(slot as NodeSlot, &mut (), 0);
                    }
                    attached.phase = Phase::Withdrawn;
                }
                self.advance_slot(slot);
            }
        }
        self.router.pass(SWEEP);
        self.check_counts();
        for (receive_loop, fill_ring) in self.router.loops.iter_mut().zip(&mut self.fill_rings) {
            assert!(receive_loop.corrupt.is_empty() && receive_loop.backend.corrupt.is_empty());
            assert!(!receive_loop.ingress.has_forwarded());
            receive_loop.ingress.free_buffers().frames.extend(fill_ring.drain(..));
        }
        self.router.assert_all_buffers_are_free();

        let mut node = self.router.attach(0);
        for n in 0..100 {
            self.router.connect(&mut node, Client::v4(n));
        }
        assert_eq!(self.router.sessions(), (0, 100), "no index or budget has leaked");
    }
}

#[test]
fn random_interleavings_keep_the_ledger_whole() {
    let mut counters = net64_engine::Counters::default();
    let mut loops = [1, 2, 3].into_iter().cycle();
    for_seeds(9, |random| {
        let mut simulation = Simulation::new(loops.next().unwrap());
        for slot in 0..SLOTS {
            simulation.advance_slot(slot);
        }
        for _ in 0..1500 {
            simulation.step(random);
            simulation.check_buffers();
            simulation.check_counts();
        }
        assert!(simulation.seen.len() > 1000);
        simulation.shut_down();
        counters.add(&simulation.router.counters());
    });

    use DropReason::*;
    for reason in
        [Malformed, BadSource, NoLargeBuffer, LoopFull, PendingFull, SessionsFull, SessionRate, NodeFull, NodeLeft]
    {
        assert!(counters.drops(reason) > 0, "the runs never came to {reason:?}");
    }
}

#[test]
fn with_every_node_and_the_other_loop_stalled_the_kernel_still_gets_its_frames() {
    const NODES: u16 = 16;
    let mut router = Router::with(|settings| {
        settings.sizes.loops = 2;
        settings.sizes.max_nodes = NODES;
        settings.sizes.kernel_frames = KERNEL_FRAMES as u32;
        settings.sizes.max_sessions = 4000;
        settings.policy.max_pending = 4000;
    });
    let mut stalled: Vec<_> = (0..NODES).map(|slot| router.attach(slot)).collect();
    let players = || (1..=NODES.into()).map(Client::v6);
    for (player, node) in players().zip(&mut stalled) {
        router.connect(node, player);
    }
    router.turn();

    let elsewhere = Client::v6(0);
    router.loops[1].receive(elsewhere, b"");
    for n in 0..2000 {
        router.loops[0].receive(Client::v4(n), b"");
    }
    for _ in 0..2000 {
        router.loops[0].receive(elsewhere, b"");
    }
    let receive_loop = &mut router.loops[0];
    for player in players().cycle().take(2000) {
        receive_loop.receive(player, b"");
    }

    while let Some(due) = receive_loop.ingress.timer_due()
        && u128::from(due) < (2 * PENDING_TIMEOUT).as_nanos()
    {
        receive_loop.now = due;
        receive_loop.turn();
    }
    assert!((0..NODES).all(|slot| receive_loop.ingress.usage_of(slot).buffers == QUOTA + NOTICE_QUOTA));
    assert!(receive_loop.ingress.counters().drops(DropReason::LoopFull) > 0);
    assert!(receive_loop.ingress.free_buffers().frames.len() >= KERNEL_FRAMES);
}

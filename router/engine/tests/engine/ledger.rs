//! Every frame has one holder and every packet one fate, whatever happens in whatever order.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::Ordering;

use fastrand::Rng;
use net64_abi::address::Address;
use net64_abi::packet::FRAME_BYTES;
use net64_abi::record::EventRecord;
use net64_engine::{DropReason, NodeSlot};

use crate::harness::{Client, Event, NOTICES, Node, PENDING_TIMEOUT, QUOTA, Router, SWEEP, bytes_at, for_seeds};

const KERNEL_FRAMES: usize = 1024;
const SLOTS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Stalled,
    Withdrawn,
    SessionsClosed,
}

struct Occupant {
    node: Node,
    stage: Stage,
    /// By lane: the events that it has read and not released.
    held: Vec<VecDeque<Event>>,
    /// The sessions that it was told had opened, and not yet that they had closed.
    known: HashSet<Address>,
}

struct World {
    router: Router,
    slots: [Option<Occupant>; SLOTS],
    /// By loop: the fill ring.
    kernel: Vec<VecDeque<u32>>,
    /// Every payload starts with its number.
    packets: u64,
    seen: HashSet<u64>,
    /// The packets lent to nodes that have since left, less those that were counted as dropped when they did.
    taken_by_departed: u64,
}

impl World {
    fn new(loops: usize) -> Self {
        let router = Router::with(|it| {
            (it.sizes.loops, it.sizes.kernel_frames, it.sizes.max_sessions) = (loops as u32, KERNEL_FRAMES as u32, 100);
            (it.policy.max_pending, it.policy.session_rate) = (80, 40);
        });
        let kernel = vec![VecDeque::new(); loops];
        Self { router, slots: Default::default(), kernel, packets: 0, seen: HashSet::new(), taken_by_departed: 0 }
    }

    fn step(&mut self, random: &mut Rng) {
        let (index, slot) = (random.usize(..self.kernel.len()), random.usize(..SLOTS));
        match random.u8(..100) {
            0..25 => self.receive_frames(index, random),
            25..35 => self.receive_datagrams(index, random),
            35..55 => self.router.loops[index].turn(),
            55..70 => self.read(slot, random),
            70..85 => self.release(slot, index, random),
            85..90 => _ = self.router.transmit(),
            90..95 => self.router.pass(SWEEP * random.u32(..4)),
            _ => self.move_on(slot),
        }
    }

    fn packet(&mut self, len: usize, random: &mut Rng) -> (Client, Vec<u8>) {
        self.packets += 1;
        let clients = if random.bool() { 4 } else { 100 };
        let client = [Client::v4, Client::v6][random.usize(..2)](random.u32(..clients));
        (client, self.packets.to_le_bytes().into_iter().cycle().take(len).collect())
    }

    fn receive_frames(&mut self, index: usize, random: &mut Rng) {
        while self.kernel[index].len() < KERNEL_FRAMES {
            let frame = self.router.loops[index].ingress.free_buffers().frames.pop();
            self.kernel[index].push_back(frame.expect("the kernel is never short of frames"));
        }
        let mut batch = Vec::new();
        for _ in 0..random.usize(..80) {
            let (client, payload) = self.packet(random.usize(8..100), random);
            let mut frame = client.frame(&payload);
            if random.u8(..20) == 0 {
                frame.pop();
            }
            batch.push(self.router.loops[index].fill(self.kernel[index].pop_front().unwrap(), &frame));
        }
        let each = &mut self.router.loops[index];
        each.ingress.receive_frames(&batch, each.now);
    }

    fn receive_datagrams(&mut self, index: usize, random: &mut Rng) {
        for _ in 0..random.usize(..30) {
            let (client, payload) = self.packet(random.usize(8..5000), random);
            self.router.loops[index].receive_datagram(client.flow(), 0, &payload);
        }
    }

    fn read(&mut self, slot: usize, random: &mut Rng) {
        let Some(occupant) = self.slots[slot].as_mut().filter(|it| it.stage != Stage::Stalled) else { return };
        for event in occupant.node.read() {
            match event.kind {
                EventRecord::OPENED => assert!(occupant.known.insert(event.session), "opened twice"),
                EventRecord::PACKET => assert!(occupant.known.contains(&event.session), "a packet out of its session"),
                _ => assert!(occupant.known.remove(&event.session), "a notice out of its session"),
            }
            if event.kind != EventRecord::CLOSED {
                let number = u64::from_le_bytes(event.payload[..8].try_into().unwrap());
                assert!(event.payload.chunks(8).all(|part| number.to_le_bytes().starts_with(part)));
                assert!(self.seen.insert(number), "packet {number} came twice");
            }
            match random.u8(..20) {
                _ if occupant.stage != Stage::Running => {}
                0..3 => occupant.node.accept(&event),
                3 => occupant.node.close(&event),
                _ => {}
            }
            occupant.held[event.lane].push_back(event);
        }
    }

    fn release(&mut self, slot: usize, lane: usize, random: &mut Rng) {
        let Some(occupant) = self.slots[slot].as_mut().filter(|it| it.stage != Stage::Stalled) else { return };
        let held = &mut occupant.held[lane];
        let count = random.usize(..=2 * held.len()).min(held.len());
        for event in held.drain(..count) {
            assert_eq!(bytes_at(self.router.memory, event.span), event.payload, "a lent frame changed");
        }
        occupant.node.released(lane).fetch_add(count as u64, Ordering::Release);
    }

    /// Takes a slot to the next stage of its cycle.
    fn move_on(&mut self, slot: usize) {
        let (number, loops) = (slot as NodeSlot, &mut self.router.loops);
        let Some(occupant) = &mut self.slots[slot] else {
            let (held, node) = (vec![VecDeque::new(); loops.len()], self.router.attach(number));
            self.slots[slot] = Some(Occupant { node, stage: Stage::Running, held, known: HashSet::new() });
            return;
        };
        match occupant.stage {
            Stage::Running => occupant.stage = Stage::Stalled,
            Stage::Stalled if !self.packets.is_multiple_of(3) => occupant.stage = Stage::Running,
            Stage::Stalled => {
                loops.iter_mut().for_each(|each| each.ingress.withdraw(number, &mut (), 0));
                occupant.stage = Stage::Withdrawn;
            }
            Stage::Withdrawn => {
                loops.iter_mut().for_each(|each| each.egress.withdraw(number));
                loops.iter_mut().for_each(|each| each.ingress.end_sessions(number, 0));
                assert_eq!(self.router.engine.sessions_of(number), 0);
                occupant.stage = Stage::SessionsClosed;
            }
            Stage::SessionsClosed => {
                for each in loops {
                    let before =
                        each.ingress.usage_of(number).packets + each.ingress.counters().drops(DropReason::NodeLeft);
                    assert!(each.egress.detach(number).is_some() && each.ingress.detach(number).is_some());
                    self.taken_by_departed += before - each.ingress.counters().drops(DropReason::NodeLeft);
                }
                self.slots[slot] = None;
            }
        }
    }

    fn check_places(&mut self) {
        let layout = self.router.engine.layout();
        let mut places: Vec<u32> = self.router.loops.iter_mut().flat_map(|each| each.free_buffers()).collect();
        places.extend(self.kernel.iter().flatten());
        places.extend(self.slots.iter().flatten().flat_map(|it| it.held.iter().flatten()).map(|it| it.span.offset));
        let mut taken = vec![false; (layout.receive_bytes / FRAME_BYTES) as usize];
        for frame in places.into_iter().map(|offset| (offset / FRAME_BYTES) as usize) {
            assert!(!std::mem::replace(&mut taken[frame], true), "frame {frame} is in two hands");
        }

        let mut sum = 0;
        for (each, kernel) in self.router.loops.iter().zip(&self.kernel) {
            let held = (0..SLOTS as NodeSlot).map(|node| each.ingress.usage_of(node).buffers);
            assert!(held.clone().all(|held| held <= QUOTA + NOTICES));
            sum += held.sum::<u32>() + each.ingress.unused_buffers() + kernel.len() as u32;
        }
        assert_eq!(sum, layout.receive_buffers());
    }

    fn check_counts(&mut self) {
        let (pending, accepted) = self.router.sessions();
        let loads: u32 = (0..SLOTS as NodeSlot).map(|node| self.router.engine.sessions_of(node)).sum();
        assert!(pending <= 80 && pending + accepted <= 100 && pending + accepted == loads);

        let (mut received, mut settled, mut in_transit) = (0, self.taken_by_departed, false);
        for ingress in self.router.loops.iter().map(|each| &each.ingress) {
            received += ingress.counters().received_xdp + ingress.counters().received_socket;
            settled += DropReason::ALL.iter().map(|&reason| ingress.counters().drops(reason)).sum::<u64>();
            settled += (0..SLOTS as NodeSlot).map(|node| ingress.usage_of(node).packets).sum::<u64>();
            in_transit |= ingress.has_forwarded();
        }
        assert_eq!(received, self.packets);
        assert!(if in_transit { settled < received } else { settled == received }, "{settled} of {received}");
    }

    /// Sees every node off and takes the kernel's frames back, after which nothing may be missing.
    fn wind_up(&mut self) {
        for slot in 0..SLOTS {
            while let Some(occupant) = &mut self.slots[slot] {
                if matches!(occupant.stage, Stage::Running | Stage::Stalled) {
                    self.router.loops.iter_mut().for_each(|each| each.ingress.withdraw(slot as NodeSlot, &mut (), 0));
                    occupant.stage = Stage::Withdrawn;
                }
                self.move_on(slot);
            }
        }
        self.router.pass(SWEEP);
        self.check_counts();
        for (each, kernel) in self.router.loops.iter_mut().zip(&mut self.kernel) {
            assert!(each.corrupt.is_empty() && each.link.corrupt.is_empty() && !each.ingress.has_forwarded());
            each.ingress.free_buffers().frames.extend(kernel.drain(..));
        }
        self.router.assert_all_buffers_are_free();

        let mut node = self.router.attach(0);
        (0..100).for_each(|n| _ = self.router.connect(&mut node, Client::v4(n)));
        assert_eq!(self.router.sessions(), (0, 100), "no index or budget has leaked");
    }
}

#[test]
fn random_interleavings_keep_the_ledger_whole() {
    let mut counters = net64_engine::Counters::default();
    let mut loops = [1, 2, 3].into_iter().cycle();
    for_seeds(9, |random| {
        let mut world = World::new(loops.next().unwrap());
        (0..SLOTS).for_each(|slot| world.move_on(slot));
        for _ in 0..1500 {
            world.step(random);
            world.check_places();
            world.check_counts();
        }
        assert!(world.seen.len() > 1000);
        world.wind_up();
        counters.add(&world.router.counters());
    });
    use DropReason::*;
    for reason in [Malformed, NoLargeBuffer, LoopFull, PendingFull, SessionsFull, SessionRate, NodeFull, NodeLeft] {
        assert!(counters.drops(reason) > 0, "the runs never came to {reason:?}");
    }
}

#[test]
fn with_every_node_and_the_other_loop_stalled_the_kernel_still_gets_its_frames() {
    const NODES: u16 = 16;
    let mut router = Router::with(|it| {
        (it.sizes.loops, it.sizes.max_nodes, it.sizes.kernel_frames) = (2, NODES, KERNEL_FRAMES as u32);
        (it.sizes.max_sessions, it.policy.max_pending) = (4000, 4000);
    });
    let mut stalled: Vec<_> = (0..NODES).map(|slot| router.attach(slot)).collect();
    let players = || (1..=NODES.into()).map(Client::v6);
    players().zip(&mut stalled).for_each(|(player, node)| _ = router.connect(node, player));
    router.turn();
    let elsewhere = Client::v6(0).frame(b"");
    router.loops[1].receive_frame(&elsewhere);
    (0..2000).for_each(|n| _ = router.loops[0].receive_frame(&Client::v4(n).frame(b"")));
    (0..2000).for_each(|_| _ = router.loops[0].receive_frame(&elsewhere));
    let each = &mut router.loops[0];
    players().cycle().take(2000).for_each(|player| _ = each.receive_frame(&player.frame(b"")));
    while let Some(due) = each.ingress.expiry_due().filter(|&due| u128::from(due) < (2 * PENDING_TIMEOUT).as_nanos()) {
        each.now = due;
        each.turn();
    }
    assert!((0..NODES).all(|slot| each.ingress.usage_of(slot).buffers == QUOTA + NOTICES));
    assert!(each.ingress.counters().drops(DropReason::LoopFull) > 0);
    assert!(each.ingress.free_buffers().frames.len() >= KERNEL_FRAMES);
}

//! The usual packet takes shortcuts: a guessed session, and copies of the parser and the framer that are compiled for
//! short IPv4. A router that takes them must decide exactly as one that does not.

use std::collections::BTreeSet;
use std::time::Duration;

use bytemuck::Zeroable;
use fastrand::Rng;
use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::packet::{Ip, MAX_WIRE_BYTES};
use net64_abi::record::{EventRecord, IpOptions, MessageHeader, SendRecord};
use net64_engine::{Affected, Counters, DropReason, Grant, Limit, NodeSlot, Placement, TokenPlace};

use crate::harness::{
    Client, Event, INTERFACE, Node, PORT, Reply, Route, Router, fix_checksums, for_seeds, random_bytes,
};
use net64_engine::LastFrame;

const NODES: NodeSlot = 3;
const CLIENTS: u32 = 24;
const TOKEN: TokenPlace = TokenPlace { bytes: 4, is_suffix: false };

/// All that can be seen of a router from outside, after one step.
#[derive(Debug, PartialEq)]
struct Observation {
    events: Vec<Event>,
    replies: Vec<Reply>,
    counters: Counters,
    pending_and_accepted: (u32, u32),
    /// For each client, whether XDP steers it.
    steered: Vec<bool>,
}

/// A router under seeded traffic, with nodes that do seeded things to their sessions.
struct Trial {
    random: Rng,
    router: Router,
    nodes: Vec<Node>,
    uses_tokens: bool,
    /// The last event of every session that any node has heard of, whether or not it is still that node's.
    sessions: Vec<Event>,
    /// For how many more steps each node reads nothing.
    pauses: Vec<u32>,
}

fn client(number: u32) -> Client {
    if number % 4 == 2 { Client::v6(number) } else { Client::v4(number) }
}

impl Trial {
    fn new(seed: u64, takes_shortcuts: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let uses_tokens = random.u8(..3) == 0;
        let mut router = Router::with(|settings| {
            settings.sizes.loops = random.u32(1..=2);
            settings.sizes.node_frames = Some(if random.bool() { 256 } else { 64 });
            settings.sizes.kernel_frames = 256;
            settings.policy.session_rate = Limit::Hard(200);
            settings.policy.max_pending = CLIENTS / 2;
            settings.policy.accept_partial_checksums = random.bool();
            settings.pool.inherit = true;
            settings.pool.vouch_budget = 200;
            settings.pool.idle_timeout = Some(Limit::Hard(Duration::from_secs(3)));
            settings.ethernet.last_frame = if random.bool() { LastFrame::AtDriver } else { LastFrame::AtDevice };
            settings.ethernet.mtu = if random.bool() { 1500 } else { 140 };
            if uses_tokens {
                settings.policy.max_tokens = 2 * CLIENTS;
                settings.pool.placement = Placement::Token(TOKEN);
            }
        });
        if !takes_shortcuts {
            for each in &mut router.loops {
                each.ingress.disable_shortcuts();
                each.egress.disable_shortcuts();
            }
        }
        let nodes: Vec<Node> = (0..NODES).map(|slot| router.attach(slot)).collect();
        if uses_tokens {
            for client in 0..CLIENTS {
                let node = Address::from_bits(nodes[client as usize % nodes.len()].welcome.address);
                let grant = Grant { node, expires: u64::MAX, single_use: false };
                router.engine.grant(PORT, TOKEN, &client.to_le_bytes(), grant, |_| false, 0).unwrap();
            }
        }
        Self { random, router, nodes, uses_tokens, sessions: Vec::new(), pauses: vec![0; NODES.into()] }
    }

    fn step(&mut self) -> Observation {
        match self.random.u8(..100) {
            0..66 => self.receive_packets(),
            66..68 => self.change_a_route(),
            68..70 => self.end_some_leases(),
            70..85 => self.receive_datagrams(),
            85..97 => self.router.pass(Duration::from_millis(self.random.u64(..400))),
            97 => self.kick_a_session(),
            98 => self.pauses[self.random.usize(..self.nodes.len())] = self.random.u32(..30),
            _ => self.replace_a_node(),
        }
        self.router.turn();

        let mut events = Vec::new();
        let mut replies = Vec::new();
        for slot in 0..self.nodes.len() {
            if self.pauses[slot] > 0 {
                self.pauses[slot] -= 1;
                continue;
            }
            // An outbox does not hold the answers to a whole inbox.
            for some in self.nodes[slot].take().chunks(32) {
                for event in some {
                    self.answer(slot, event);
                }
                replies.append(&mut self.router.transmit());
                events.extend_from_slice(some);
            }
        }
        let steered = (0..CLIENTS).map(|number| self.router.program.steers(client(number).flow())).collect();
        Observation {
            events,
            replies,
            counters: self.router.counters(),
            pending_and_accepted: self.router.sessions(),
            steered,
        }
    }

    /// Lengths crowd around the one at which the shapes part.
    fn payload(&mut self) -> Vec<u8> {
        let len = match self.random.u8(..10) {
            0..5 => self.random.usize(..120),
            5..9 => self.random.usize(120..136),
            _ => self.random.usize(136..1400),
        };
        random_bytes(&mut self.random, len)
    }

    /// A few clients are much louder than the rest. Now and then one has another gateway, port or token than before.
    fn client_and_payload(&mut self) -> (Client, Vec<u8>) {
        let number = if self.random.bool() { self.random.u32(..3) } else { self.random.u32(..CLIENTS) };
        let mut client = Client { tos: self.random.u8(..), ..client(number) };
        let mut token = number;
        match self.random.u8(..100) {
            0 => client.mac[5] ^= 1,
            1 => client.address.set_port(40_001),
            2 => token = self.random.u32(..2 * CLIENTS),
            _ => {}
        }
        let mut payload = if self.uses_tokens { token.to_le_bytes().to_vec() } else { Vec::new() };
        payload.append(&mut self.payload());
        (client, payload)
    }

    /// The client's frame, which now and then is damaged.
    fn frame(&mut self, client: Client, payload: &[u8]) -> Vec<u8> {
        let mut frame = client.frame(payload);
        let anywhere = self.random.usize(..frame.len());
        match self.random.u8(..60) {
            0 => frame[anywhere] ^= 1 << self.random.u8(..8),
            1 => {
                frame[self.random.usize(..client.header_len())] ^= 1 << self.random.u8(..8);
                fix_checksums(&mut frame);
            }
            2 => frame.truncate(anywhere),
            3 => frame.resize((frame.len() + self.random.usize(..100)).min(MAX_WIRE_BYTES as usize), 0),
            4 => frame[client.header_len() - 2..client.header_len()].fill(0),
            _ => {}
        }
        frame
    }

    /// Most packets come the way that their flow has. A few are steered without a lease, as when one has just ended.
    fn receive_packets(&mut self) {
        let loop_index = self.random.usize(..self.router.loops.len());
        let mut batch = Vec::new();
        for _ in 0..self.random.usize(..150) {
            let (client, payload) = self.client_and_payload();
            if !self.router.program.steers(client.flow()) && self.random.u8(..8) > 0 {
                self.router.loops[loop_index].receive(client, &payload);
                continue;
            }
            let frame = self.frame(client, &payload);
            let each = &mut self.router.loops[loop_index];
            let buffer = each.ingress.free_buffers().frames.pop().unwrap();
            batch.push(each.fill(buffer, &frame));
        }
        let each = &mut self.router.loops[loop_index];
        each.ingress.receive_frames(&batch, each.now);
    }

    fn receive_datagrams(&mut self) {
        let loop_index = self.random.usize(..self.router.loops.len());
        let are_large = self.random.bool();
        for _ in 0..self.random.usize(..40) {
            let (client, mut payload) = self.client_and_payload();
            if are_large {
                payload.resize(3000, 0);
            }
            let interface = INTERFACE + self.random.u32(..2);
            self.router.loops[loop_index].receive_datagram_with(client.flow(), &payload, |datagram| {
                datagram.interface = interface;
                datagram.options.tos = client.tos;
            });
        }
    }

    fn change_a_route(&mut self) {
        let route = &mut self.random.choice(&mut self.router.loops).unwrap().backend.route;
        *route = Route { is_shown_by_driver: true, ttl: self.random.u8(1..), ..Route::default() };
        match self.random.u8(..10) {
            0 => route.translated_port = Some(PORT + 1),
            1 => route.devices = vec![INTERFACE + 1],
            2 => route.mtu = 1280,
            3 => route.dscp = Some(46),
            _ => {}
        }
    }

    fn end_some_leases(&mut self) {
        let address = client(self.random.u32(..CLIENTS)).flow().peer_ip.to_bits();
        let each = self.random.choice(&mut self.router.loops).unwrap();
        if self.random.bool() {
            each.ingress.hurry_leases();
        } else {
            each.ingress.end_leases_of(&Affected::new(vec![0..=address], Vec::new()), each.now);
        }
    }

    fn kick_a_session(&mut self) {
        if let Some(event) = self.random.choice(&self.sessions) {
            let each = &mut self.router.loops[event.lane];
            each.ingress.kick(event.session, each.now);
        }
    }

    fn replace_a_node(&mut self) {
        // Nothing of the leaver's may be waiting for a node that is not reading.
        for each in &mut self.router.loops {
            each.ingress.interrupt_hand_offs(each.now);
        }
        if (0..NODES).all(|slot| self.router.loops.iter_mut().all(|each| !each.ingress.has_in_transit(slot))) {
            let slot = self.random.u16(..NODES);
            self.router.remove(slot);
            self.nodes[usize::from(slot)] = self.router.attach(slot);
        }
    }

    fn answer(&mut self, slot: usize, event: &Event) {
        if event.session.is_session() {
            self.sessions.retain(|known| known.session != event.session);
            self.sessions.push(event.clone());
        }
        let payload = self.payload();
        let node = &mut self.nodes[slot];
        let command = Command { session: event.session.to_bits(), ..Zeroable::zeroed() };
        match event.kind {
            EventRecord::OPENED if self.random.bool() => node.accept(event),
            EventRecord::FENCED => node.try_push_command(event.lane, Command { kind: Command::OFFER, ..command }),
            EventRecord::OFFERED => {
                let header: MessageHeader = bytemuck::pod_read_unaligned(&event.payload[..size_of::<MessageHeader>()]);
                let kind = if self.random.bool() { Command::TAKE } else { Command::REFUSE };
                node.try_push_command(event.lane, Command { kind, number: header.number, ..command });
            }
            EventRecord::ROAMED => {
                let kind = if self.random.bool() { Command::CHALLENGE } else { Command::CONFIRM };
                let peer_ip = Ip::from(event.peer.ip()).0;
                node.try_push_command(event.lane, Command { kind, peer_ip, peer_port: event.peer.port(), ..command });
            }
            EventRecord::OPENED | EventRecord::PACKET => self.answer_packet(slot, event, &payload),
            _ => {}
        }
    }

    fn answer_packet(&mut self, slot: usize, event: &Event, payload: &[u8]) {
        let other_node = self.nodes[self.random.usize(..self.nodes.len())].welcome.address;
        let command = Command { session: event.session.to_bits(), node: other_node, ..Zeroable::zeroed() };
        let node = &mut self.nodes[slot];
        // Most replies have the usual TOS, or few would be covered by a lease.
        let dscp = if self.random.u8(..100) == 0 { 10 } else { 0 };
        let ecn = if self.random.u8(..10) == 0 { self.random.u8(..4) } else { 0 };
        node.options = IpOptions { tos: dscp << 2 | ecn, dont_fragment: self.random.bool() };
        match self.random.u16(..1000) {
            0..2 => node.close(event),
            2..4 => node.try_push_command(event.lane, Command { kind: Command::FENCE, ..command }),
            4..14 => node.try_push_command(event.lane, Command { kind: Command::MESSAGE, ..command }),
            14..24 => node.try_push_command(event.lane, Command { kind: Command::UNRELIABLE_MESSAGE, ..command }),
            24..28 => {
                let peer = Client::v4(self.random.u32(..2 * CLIENTS)).flow();
                let kind = Command::SEND_FIRST;
                let command = Command { kind, peer_ip: peer.peer_ip.0, peer_port: peer.peer_port, ..command };
                // The router does not serve the peer's own address.
                let source = if self.random.u8(..4) == 0 { peer.peer_ip.0 } else { [0; 16] };
                node.try_push_command(event.lane, command.with_source(source));
            }
            28..60 => node.vouch(event, payload),
            60..90 => _ = node.send(self.random.choice(&self.sessions).unwrap(), payload),
            90..120 => {
                let record = SendRecord {
                    session: command.session,
                    payload: 0,
                    len: payload.len() as u16,
                    kind: SendRecord::SHARE | node.options.to_bits(),
                };
                node.push_record(event.lane, record);
            }
            _ => _ = node.send(event, payload),
        }
    }
}

#[test]
fn a_router_decides_alike_with_and_without_its_shortcuts() {
    let mut totals = Counters::default();
    let mut kinds = BTreeSet::new();
    for_seeds(12, |random| {
        let seed = random.u64(..);
        let mut quick = Trial::new(seed, true);
        let mut general = Trial::new(seed, false);
        for step in 0..400 {
            let observed = quick.step();
            assert_eq!(observed, general.step(), "at step {step}");
            kinds.extend(observed.events.iter().map(|event| event.kind));
        }
        totals.add(&quick.router.counters());
    });

    // The comparison says little unless the trials met every rule on the way.
    assert_eq!(kinds, (EventRecord::PACKET..=EventRecord::STAYED).collect());
    assert!(totals.received_xdp > 10_000 && totals.received_socket > 10_000, "{totals:?}");
    assert!(totals.sent_xdp > 10_000 && totals.sent_socket > 1000 && totals.forwarded > 1000, "{totals:?}");
    use DropReason::*;
    let on_receiving = [Malformed, BadChecksum, BadSource, BadToken, SessionRate, NodeFull, NoLargeBuffer, OverShare];
    let on_sending = [SessionClosed, ForeignSession, Allowance, VouchBudget];
    for reason in on_receiving.into_iter().chain(on_sending) {
        assert!(totals.drops(reason) > 0, "the trials never came to {reason:?}");
    }
}

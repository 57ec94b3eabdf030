//! The client's side of a session: logging in, reading snapshots and sending controls.

use std::collections::VecDeque;

use glam::DVec3;

use super::replica::{Replica, Updates};
use crate::sim::{Body, EntityId, Input, Sample, Tick};
use crate::space::MAX_SHARDS;
use crate::wire::seal::{self, Key, PacketHeader, kind};
use crate::wire::{
    Channel, Command, Controls, DisconnectReason, Echo, InputRun, Inventory, MAX_DATAGRAM, Notice, REPEATED_INPUTS,
    Refusal, SILENCE_TIMEOUT, SnapshotHeader, TICKS_PER_PACKET, Ticket, Welcome,
};

/// A step of the handshake is repeated once in this many ticks.
const RETRY_TICKS: u32 = 15;

/// What a snapshot has said.
pub struct Snapshot {
    pub tick: Tick,
    /// The number of the last input that the shard has applied.
    pub applied: u32,
    /// The player's body after that input.
    pub body: Body,
    pub(super) updates: Updates,
}

/// One session with the world. The public fields are what the shard has said so far, and are there to be read.
pub struct Connection {
    /// The datagram to send next. During the handshake it is sent again and again.
    datagram: Vec<u8>,
    ticket: Ticket,
    /// The session's key, once the challenge has come.
    key: Option<Key>,
    /// The ticks since the last step of the handshake.
    handshake_ticks: u32,
    /// The ticks since the shard last said anything new.
    silent_ticks: u32,
    /// The tick of the last packet that told the client to wait for its login.
    last_wait: Option<Tick>,
    /// The ticks since controls were last sent.
    ticks_since_send: i32,
    /// The counter of the last packet of controls.
    counter: u32,
    /// The tick of the last snapshot.
    last_tick: Option<Tick>,
    /// The latest inputs, oldest first.
    inputs: VecDeque<Input>,
    /// The number of the last input.
    newest: u32,
    commands: Channel<Command>,
    replica: Replica,
    is_leaving: bool,

    /// The character and the world, once the client is in.
    pub welcome: Option<Welcome>,
    /// The player's body as of the last snapshot.
    pub body: Body,
    pub inventory: Inventory,
    /// Whether the shard has stopped play until it can save. Inputs are ignored meanwhile, and commands wait.
    pub is_paused: bool,
    /// The answer to the last command, if that was refused.
    pub refusal: Option<Refusal>,
    /// How many commands have yet to be answered.
    pub unanswered: u32,
    /// Why the shard has turned the client away, if it has.
    pub disconnect_reason: Option<DisconnectReason>,
    /// A running mean of the round trip, in ticks.
    pub round_trip: f64,
    /// The share of the time that each shard is busy, in per cent.
    pub loads: [u8; MAX_SHARDS as usize],
    /// The shard that sent the last snapshot.
    pub shard: u8,
    /// How many snapshots have come.
    pub snapshots: u64,
    /// How many snapshots could not be read for want of a baseline.
    pub unreadable: u64,
}

impl Connection {
    pub fn new(ticket: Ticket) -> Self {
        Self {
            datagram: ticket.hello().to_vec(),
            ticket,
            key: None,
            handshake_ticks: 0,
            silent_ticks: 0,
            last_wait: None,
            ticks_since_send: 0,
            counter: 0,
            last_tick: None,
            inputs: VecDeque::new(),
            newest: 0,
            commands: Channel::default(),
            replica: Replica::default(),
            is_leaving: false,
            welcome: None,
            body: Body::default(),
            inventory: Inventory::new(),
            is_paused: false,
            refusal: None,
            unanswered: 0,
            disconnect_reason: None,
            round_trip: 0.0,
            loads: [0; _],
            shard: 0,
            snapshots: 0,
            unreadable: 0,
        }
    }

    /// Whether the shard has been silent for too long. If so, start again with a new ticket and a new socket, and the
    /// character resumes.
    pub fn has_timed_out(&self) -> bool {
        self.silent_ticks > SILENCE_TIMEOUT
    }

    /// Queues a command. Returns false if the client is not in yet, or if too many commands are unanswered.
    pub fn command(&mut self, command: Command) -> bool {
        let is_sent = self.welcome.is_some() && self.commands.send(command);
        self.unanswered += u32::from(is_sent);
        is_sent
    }

    /// Returns a datagram that logs the player out. If that is lost, the session ends when the router finds it silent.
    pub fn leave(&mut self) -> Option<&[u8]> {
        self.welcome?;
        self.is_leaving = true;
        self.seal_controls()
    }

    /// Returns the entities in view, each with its latest sample.
    pub fn entities(&self) -> impl Iterator<Item = (EntityId, &Sample)> {
        self.replica.entities()
    }

    /// Deals with a datagram from the server, and returns what it says if it is a new snapshot.
    pub fn receive(&mut self, datagram: &[u8]) -> Option<Snapshot> {
        let Some(key) = &self.key else {
            self.receive_challenge(datagram);
            return None;
        };
        let packet = PacketHeader::of(datagram)?;
        let mut scratch = [0; MAX_DATAGRAM];
        let text = key.open(datagram, &mut scratch)?;

        match packet.kind {
            kind::SNAPSHOT | kind::PAUSED_SNAPSHOT => self.receive_snapshot(packet, text),
            kind::WAIT => {
                self.receive_wait(Tick(packet.counter));
                None
            }
            kind::DISCONNECT => {
                self.disconnect_reason = postcard::from_bytes(text).ok();
                None
            }
            _ => None,
        }
    }

    fn receive_challenge(&mut self, datagram: &[u8]) {
        if let Some((proof, key)) = self.ticket.answer(datagram) {
            self.datagram = proof.to_vec();
            self.key = Some(key);
            self.round_trip = self.handshake_ticks.into();
            self.handshake_ticks = 0;
            self.silent_ticks = 0;
        }
    }

    /// Notes that the login is still under way. Starting again would only put it at the back of the store's queue.
    fn receive_wait(&mut self, tick: Tick) {
        if self.last_wait.is_none_or(|last| tick.since(last) > 0) {
            self.last_wait = Some(tick);
            self.silent_ticks = 0;
        }
    }

    fn receive_snapshot(&mut self, packet: PacketHeader, text: &[u8]) -> Option<Snapshot> {
        let tick = Tick(packet.counter);
        // A snapshot that comes after a later one is of no use, so the tick alone keeps replays out.
        if self.last_tick.is_some_and(|last| tick.since(last) <= 0) {
            return None;
        }
        let (header, rest): (SnapshotHeader, _) = postcard::take_from_bytes(text).ok()?;

        self.last_tick = Some(tick);
        self.silent_ticks = 0;
        self.shard = packet.shard;
        self.is_paused = packet.kind == kind::PAUSED_SNAPSHOT;
        self.snapshots += 1;
        self.welcome = self.welcome.or(header.welcome);
        self.body = header.body;
        self.loads[usize::from(header.load.shard % MAX_SHARDS)] = header.load.per_cent;
        self.time_round_trip(header.echo);
        while let Some(notice) = self.commands.peek(&header.notices) {
            self.commands.advance();
            self.apply_notice(notice);
        }

        let viewer = Sample::point(tick, header.body.position(), DVec3::ZERO);
        let updates = self.replica.read(&header, &viewer, rest);
        self.unreadable += u64::from(updates.is_none());
        Some(Snapshot { tick, applied: header.applied, body: header.body, updates: updates.unwrap_or_default() })
    }

    fn time_round_trip(&mut self, echo: Echo) {
        let packets_since = (self.counter as u8).wrapping_sub(echo.counter);
        // Until the shard has had a packet, its echo is of none.
        if u32::from(packets_since) < self.counter {
            let ticks_since = i32::from(packets_since) * TICKS_PER_PACKET + self.ticks_since_send + 1;
            let trip = (ticks_since - i32::from(echo.held_ticks)).max(0);
            self.round_trip += 0.1 * (f64::from(trip) - self.round_trip);
        }
    }

    fn apply_notice(&mut self, notice: Notice) {
        self.unanswered = self.unanswered.saturating_sub(1);
        self.refusal = None;
        match notice {
            Notice::Gained(item) => _ = self.inventory.try_push(item),
            Notice::Lost(item) => self.inventory.retain(|other| *other != item),
            Notice::Refused(refusal) => self.refusal = Some(refusal),
        }
    }

    /// Records one input, and returns a datagram to send if it is time for one. Call it sixty times a second.
    pub fn tick(&mut self, input: Input) -> Option<&[u8]> {
        self.silent_ticks += 1;
        if self.welcome.is_none() {
            self.handshake_ticks += 1;
            let is_due = self.handshake_ticks % RETRY_TICKS == 1 && self.disconnect_reason.is_none();
            return is_due.then_some(&self.datagram);
        }

        if !self.is_paused {
            if self.inputs.len() == REPEATED_INPUTS {
                self.inputs.pop_front();
            }
            self.inputs.push_back(input);
            self.newest = self.newest.wrapping_add(1);
        }

        self.ticks_since_send = (self.ticks_since_send + 1) % TICKS_PER_PACKET;
        if self.ticks_since_send == 0 { self.seal_controls() } else { None }
    }

    fn seal_controls(&mut self) -> Option<&[u8]> {
        let runs = self.inputs.make_contiguous().chunk_by(|a, b| a == b);
        let controls = Controls {
            newest: self.newest,
            inputs: runs.map(|run| InputRun { count: run.len() as u8, input: run[0] }).collect(),
            ack: self.replica.ack(),
            needs_whole_samples: self.replica.needs_whole_samples(),
            is_leaving: self.is_leaving,
            commands: self.commands.segment(),
        };

        // The counter runs out after six years of play. The client then falls silent, and logs in again with a new key.
        self.counter = self.counter.checked_add(1)?;
        self.datagram.resize(MAX_DATAGRAM, 0);
        let header = PacketHeader { kind: kind::CONTROLS, shard: 0, counter: self.counter };
        let len = self.key.as_ref()?.seal(header, &mut self.datagram, |text| seal::encode(&controls, text));
        Some(&self.datagram[..len])
    }
}

//! The game server's node. A shard simulates the players who are in its regions, and tells each what it can see.
//!
//! [`Shard::tick`] lists the steps of a tick, and [`Shard::handle`] passes each of the SDK's events to the part that
//! deals with it. The parts are in three layers, and none uses a layer above its own:
//!
//! | layer | modules |
//! |---|---|
//! | The steps of a tick, and reactions to events | `hand_offs`, `logins`, `items`, `shots`, `snapshots`, `streaming`, `succession` |
//! | Talking to other nodes | `neighbours` for other shards; `persistence` and its `store_connection` for the store |
//! | The game's state | `world`, which is made of `clock`, `simulation`, `players`, `scene` and `chunks` |
//!
//! A `player` has `inputs`, a `rate_control` and a `view`. `changes` tracks what has yet to be saved, and
//! `unsaved_play` pauses the shard when that is too much.

mod changes;
mod chunks;
mod clock;
mod hand_offs;
mod inputs;
mod items;
mod logins;
mod neighbours;
mod persistence;
mod player;
mod players;
mod rate_control;
mod scene;
mod settings;
mod shots;
mod simulation;
mod snapshots;
mod stats;
mod store_connection;
mod streaming;
mod succession;
mod unsaved_play;
mod view;
mod world;

use std::fs::File;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use hand_offs::HandOffs;
use logins::Logins;
use neighbours::Neighbours;
use net64_node::{CloseReason, Event, NodeId, Outbox, Session};
use persistence::Persistence;
pub use persistence::SaveProblem;
use player::Phase;
pub use settings::Settings;
use snapshots::SnapshotOptions;
pub use stats::Stats;
use succession::Succession;
pub use view::{MAX_VISIBLE, VIEW_RANGE};
pub use world::Character;
use world::World;

use crate::messages::{self, FromStore, PeerMessage, SHARD_PREFIX};
use crate::sim::{ItemId, Sample, Tick};

/// The memory that a shard needs for each player in order to send deltas: a view, and two seconds of samples.
pub const BASELINE_BYTES: usize = size_of::<view::View>() + scene::HISTORY_TICKS * size_of::<Sample>();

/// One node's share of the world. It reads no clock, and does its networking only through the outbox that it is given.
pub struct Shard {
    settings: Settings,
    world: World,
    neighbours: Neighbours,
    persistence: Persistence,
    logins: Logins,
    hand_offs: HandOffs,
    succession: Succession,
    stats: Stats,
}

impl Shard {
    /// Makes a shard, which opens once the store has welcomed it. With `journal`, it records its simulation there.
    pub fn new(settings: Settings, journal: Option<File>) -> Self {
        Self {
            settings,
            world: World::new(&settings, journal),
            neighbours: Neighbours::new(&settings),
            persistence: Persistence::new(&settings),
            logins: Logins::new(),
            hand_offs: HandOffs::new(),
            succession: Succession::default(),
            stats: Stats::default(),
        }
    }

    /// Has the shard take over from any other node of this host that runs it. Call it once, after attaching as a takeover.
    pub fn find_predecessor(&mut self, out: &mut Outbox) {
        let name = format!("{SHARD_PREFIX}{}", self.settings.index);
        let own = out.id();
        let predecessor =
            out.nodes().into_iter().find(|node| node.name == name && node.id != own && node.id.host() == own.host());
        if let Some(node) = predecessor.filter(|node| out.watch_node(node.id).is_ok()) {
            self.succession.follow(node.id);
        }
    }

    /// Runs one tick. `now` must be later than in the last call. Flush the outbox afterwards.
    pub fn tick(&mut self, now: Tick, date: SystemTime, out: &mut Outbox) {
        let Self { settings, world, neighbours, persistence, logins, succession, stats, .. } = self;
        world.clock.advance(now, date);
        succession.advance();
        neighbours.set_twin(succession.predecessor().or(succession.heir()));

        if let Some(secret) = logins.secret() {
            if succession.heir().is_some() {
                let seed = world.simulation.terrain().seed;
                neighbours.queue(0, &PeerMessage::Introduce { secret: secret.clone(), seed });
            }
            // An heir that has no player yet has no play to lose, however long it waits.
            if succession.predecessor().is_none() || world.players.len() > 0 {
                persistence.begin_tick(world);
            }
            let is_paused = persistence.is_paused();
            if is_paused {
                world.hold_players();
            } else {
                world.move_players();
            }
            shots::update_scene(world);
            world.scene.refresh(now);
            if !is_paused {
                stats.hits += shots::resolve_hits(world, neighbours);
                persistence.save_due(world);
            }

            neighbours.send_ghosts(world, out);
            snapshots::send_due(world, neighbours, SnapshotOptions { near: settings.near, is_paused }, stats, out);
            if succession.is_moving() {
                succession.move_players(world, persistence, out);
            } else {
                hand_offs::begin_due(world, neighbours, persistence, out);
            }

            streaming::load_chunks_near_players(world, persistence);
            streaming::unload_unwanted_chunks(world, persistence);
            logins.abandon_silent(world, persistence, out);
        }

        if succession.predecessor().is_none() {
            persistence.flush(world, out);
        }
        if world.clock.is_due(Tick::RATE, 0) {
            world.simulation.checkpoint_journal();
        }
    }

    /// Deals with one of the SDK's events. After an error, the shard must end.
    pub fn handle(&mut self, event: Event<'_>, out: &mut Outbox) -> Result<()> {
        let Self { world, persistence, logins, hand_offs, succession, .. } = self;
        match event {
            Event::Packet { session, payload, .. } => match world.players.seat_of(session) {
                Some(seat) => self.handle_player_packet(seat, payload, out),
                None => logins.handle_handshake(session, payload, world, persistence, out),
            },
            // An offer that was recalled leaves the player with the shard that made it.
            Event::Closed { session, reason: CloseReason::Recalled, .. } => {
                logins.abandon(session, persistence);
                hand_offs::complete(session, world, persistence, logins, out);
            }
            Event::Closed { session, .. } => logins.handle_closed(session, world, persistence, out),
            Event::Inherited { session, .. } => out.close(session),

            Event::Fenced { session, .. } => hand_offs::offer(session, world, persistence, out),
            Event::Offered { session, from, .. } if !succession.takes_from(from) => out.refuse(session),
            Event::Offered { session, state, .. } => {
                let is_accepted = hand_offs.answer_offer(session, state, world, persistence, logins, out);
                self.stats.hand_offs += u64::from(is_accepted);
            }
            Event::HandedOff { session, .. } => hand_offs::complete(session, world, persistence, logins, out),
            Event::Stayed { session, .. } => hand_offs::cancel(session, world, persistence, logins, out),

            Event::Message { from, payload, .. } if persistence.is_store(from) => {
                for message in messages::decode(payload) {
                    self.handle_store_message(message, out)?;
                }
            }
            Event::Message { from, payload, .. } => {
                succession.note_heard(from);
                for message in messages::decode(payload) {
                    self.handle_peer_message(from, message, out);
                }
            }
            Event::NodeLeft { node, .. } if persistence.is_store(node) => {
                persistence.handle_store_lost(world);
                logins.handle_store_lost(world, out);
            }
            Event::NodeLeft { node, .. } => {
                self.neighbours.forget(node);
                for (character, login) in succession.forget(node) {
                    logins.end_login(character, login, world, persistence, out);
                }
            }
            Event::Draining { successor, .. } => succession.set_successor(successor),
            Event::Serving { .. } => succession.set_successor(None),
            _ => {}
        }
        Ok(())
    }

    fn handle_player_packet(&mut self, seat: u32, datagram: &[u8], out: &mut Outbox) {
        let Self { world, persistence, logins, stats, .. } = self;
        let Some((player, view)) = world.players.with_view(seat) else { return };
        let Some(controls) = player.receive_controls(datagram, view, world.clock.now(), stats) else { return };

        items::run_commands(seat, &controls.commands, world, persistence);
        if controls.is_leaving && world.players[seat].phase() == Phase::Playing {
            logins.log_out(seat, world, persistence, out);
        }
    }

    fn handle_store_message(&mut self, message: FromStore, out: &mut Outbox) -> Result<()> {
        let Self { settings, world, persistence, logins, hand_offs, succession, .. } = self;
        match message {
            FromStore::Welcome { secret, seed, fence, mark } => {
                if !logins.is_open() {
                    world.simulation.start(seed, settings.seats as usize);
                }
                let is_same_world = seed == world.simulation.terrain().seed && mark >= persistence.saved_mark();
                ensure!(is_same_world, "the store has been replaced by another, or by an older copy");
                persistence.handle_welcome(fence, mark);
                logins.open(secret);
            }
            FromStore::Fence { shard, fence } => hand_offs.set_fence(shard, fence),
            FromStore::Superseded => bail!("shard {} has passed to a node with a higher fence", settings.index),
            FromStore::WrongShardCount(count) => {
                bail!("this world has {count} shards: give every host the same --shards")
            }

            FromStore::Evict { character, login } => {
                logins.block(character, login);
                if !succession.puts_off_eviction(character, login) {
                    logins.end_login(character, login, world, persistence, out);
                }
            }
            FromStore::Unblock { character } => logins.unblock(character),
            FromStore::Admit { session, profile, items } => {
                logins.admit(Session::from_bits(session), profile, items, world, persistence, out);
            }
            FromStore::Refuse { session, reason } => logins.refuse(Session::from_bits(session), reason, world, out),

            FromStore::Loaded { chunk, items } => world.add_chunk(chunk, &items),
            FromStore::Saved(mark) => persistence.handle_saved(mark),
            FromStore::Failing => persistence.handle_database_failing(),
        }
        Ok(())
    }

    fn handle_peer_message(&mut self, from: NodeId, message: PeerMessage, out: &mut Outbox) {
        let Self { settings, world, neighbours, persistence, logins, succession, .. } = self;
        match message {
            PeerMessage::Introduce { secret, seed } if !logins.is_open() && succession.predecessor() == Some(from) => {
                world.simulation.start(seed, settings.seats as usize);
                logins.open_without_store(secret);
            }
            PeerMessage::Introduce { .. } => {}
            _ if !logins.is_open() => {}
            PeerMessage::Ghost(id, sample) => world.scene.put_ghost(id, sample, world.clock.now()),
            PeerMessage::Gone(id) => world.scene.remove_ghost(id),
            PeerMessage::Knockback(..) if persistence.is_paused() => {}
            PeerMessage::Knockback(id, push) => _ = world.knock_back(id, push),
            PeerMessage::Status(status) if status.shard == settings.index => {}
            PeerMessage::Status(status) => {
                neighbours.set_load(status.shard, status.load);
                neighbours.note_sender(status.shard, from);
            }
            PeerMessage::Query { centre, radius } => neighbours.answer_query(from, centre.into(), radius, world, out),
        }
    }

    /// Saves everything for a clean exit, and returns whether it is all on disk. Call this in place of
    /// [`tick`](Self::tick), flush the outbox and pass on the store's messages, until it returns true.
    pub fn save_all(&mut self, out: &mut Outbox) -> bool {
        // Greeting the store now would cut the predecessor off from it, which is making its own last save.
        if self.has_predecessor() {
            self.succession.advance();
            return self.is_empty();
        }
        self.persistence.save_all(&mut self.world, out)
    }

    /// Whether an earlier build still runs the shard too.
    pub fn has_predecessor(&self) -> bool {
        self.succession.predecessor().is_some()
    }

    /// Whether a later build is taking the shard over.
    pub fn has_heir(&self) -> bool {
        self.succession.heir().is_some()
    }

    /// Whether that build has all of the players, so that this one should save and end.
    pub fn is_replaced(&self) -> bool {
        self.succession.is_moving() && self.is_empty()
    }

    /// Ends the journal, if there is one, and waits until it is written.
    pub fn finish(self) -> std::io::Result<()> {
        self.world.simulation.finish_journal()
    }

    /// Whether any store has ever welcomed the shard. Until then it has no players.
    pub fn is_open(&self) -> bool {
        self.logins.is_open()
    }

    /// Why the shard's changes are not being saved, if they are not.
    pub fn save_problem(&self) -> Option<SaveProblem> {
        self.persistence.problem().filter(|&problem| problem != SaveProblem::NoStore || !self.succession.is_settling())
    }

    /// Whether play has stopped, because a crash would otherwise lose more of it than the save interval.
    pub fn is_paused(&self) -> bool {
        self.persistence.is_paused()
    }

    /// Why the journal was given up, if it was.
    pub fn journal_error(&self) -> Option<&std::io::Error> {
        self.world.simulation.journal_error()
    }

    /// Whether the shard has neither players nor logins under way, so that it could end unnoticed.
    pub fn is_empty(&self) -> bool {
        self.world.players.len() == 0 && !self.logins.has_pending()
    }

    /// Whether the router is about to fence a player who is being handed off. Waiting for that event before the next
    /// tick saves the player a tick.
    pub fn expects_fence(&self) -> bool {
        self.world.players.any_leaving()
    }

    /// Tells the shard what share of the time it is busy, in per cent. It has no clock to measure that with.
    pub fn set_load(&mut self, load: u8) {
        self.neighbours.set_load(self.settings.index, load);
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Returns the characters that the shard simulates.
    pub fn characters(&self) -> impl Iterator<Item = Character<'_>> {
        self.world.characters()
    }

    /// Returns the items that lie in the shard's loaded chunks.
    pub fn items_on_ground(&self) -> impl Iterator<Item = ItemId> {
        self.world.chunks.items()
    }

    /// How many chunks are loaded or being loaded.
    pub fn loaded_chunks(&self) -> usize {
        self.world.chunks.len()
    }
}

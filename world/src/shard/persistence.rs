//! Deciding what to save and when, and making a shard's other requests of the store.
//!
//! Everything here is a message, so a tick never waits for the disk.

use std::fmt;

use net64_node::{NodeId, Outbox, Session};

use super::changes::{ChangeTracker, Holder, Tracked};
use super::inputs::MAX_CATCH_UP;
use super::player::Player;
use super::settings::Settings;
use super::store_connection::{Mark, StoreConnection};
use super::unsaved_play::UnsavedPlay;
use super::world::World;
use crate::bit_set;
use crate::messages::{ChunkItems, PlacedItem, Profile, ToStore};
use crate::sim::{EntityId, Tick};
use crate::space::ChunkId;
use crate::wire::Token;

/// A shard sends at least this many marks in each save interval.
const MARKS_PER_INTERVAL: u32 = 10;

/// A shard sends a mark at least once in this many ticks, even if nothing has changed, to learn whether saving works.
const MAX_MARK_PERIOD: u32 = Tick::RATE;

/// The store counts as slow once a mark has been unconfirmed for this many ticks.
const SLOW_TICKS: i32 = 2 * Tick::RATE as i32;

/// Why a shard's changes are not being saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveProblem {
    NoStore,
    DatabaseFails,
    StoreIsSlow,
}

impl fmt::Display for SaveProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoStore => "there is no store",
            Self::DatabaseFails => "the database takes no writes",
            Self::StoreIsSlow => "the store does not answer in time",
        })
    }
}

/// A shard's only way to the store.
pub struct Persistence {
    store: StoreConnection,
    changes: ChangeTracker,
    play: UnsavedPlay,
    /// The ticks of one cycle, in which every profile is saved once. It is half of the save interval, which leaves the
    /// other half for the store to write it.
    cycle_ticks: u32,
    /// How far the current cycle has got.
    cycle_step: u32,
    /// When the last tick began.
    now: Tick,
    /// How many ticks have begun since the last one that the shard ran. An overloaded shard skips some.
    elapsed: u32,
    mark_period: u32,
    /// The ticks of play since the last mark.
    ticks_since_mark: u32,
    /// Whether the next flush must send a mark.
    is_mark_due: bool,
    /// Whether the store has said that the database takes no writes.
    is_database_failing: bool,
}

impl Persistence {
    pub fn new(settings: &Settings) -> Self {
        Self {
            store: StoreConnection::new(settings),
            changes: ChangeTracker::new(),
            play: UnsavedPlay::new(settings.save_interval),
            cycle_ticks: (settings.save_interval / 2).max(1),
            cycle_step: 0,
            now: Tick::default(),
            elapsed: 0,
            mark_period: (settings.save_interval / MARKS_PER_INTERVAL).min(MAX_MARK_PERIOD),
            ticks_since_mark: 0,
            is_mark_due: false,
            is_database_failing: false,
        }
    }

    /// Decides whether this tick is played. If a crash could then lose more than the save interval, the shard pauses.
    pub fn begin_tick(&mut self, world: &mut World) {
        self.elapsed = world.clock.now().since(self.now).clamp(1, self.cycle_ticks as i32) as u32;
        self.now = world.clock.now();

        let was_paused = self.is_paused();
        self.play.play_or_pause(self.elapsed.min(MAX_CATCH_UP as u32));
        if self.is_paused() && !was_paused {
            for seat in world.players.seats() {
                self.save_profile(seat, world);
            }
            self.play.note_queued_but_for(0);
            self.is_mark_due = true;
        }
    }

    /// Whether play has stopped until the store has caught up.
    pub fn is_paused(&self) -> bool {
        self.play.is_paused()
    }

    /// Whether a change that is made now can be expected to be kept. If not, no player should be told of one.
    pub fn can_keep_changes(&self) -> bool {
        self.store.is_connected() && !self.is_database_failing && !self.is_paused()
    }

    pub fn problem(&self) -> Option<SaveProblem> {
        let is_overdue = |mark: Mark| self.now.since(mark.sent_at) > SLOW_TICKS;
        if !self.store.is_connected() {
            Some(SaveProblem::NoStore)
        } else if self.is_database_failing {
            Some(SaveProblem::DatabaseFails)
        } else if self.is_paused() || self.store.oldest_unconfirmed_mark().is_some_and(is_overdue) {
            Some(SaveProblem::StoreIsSlow)
        } else {
            None
        }
    }

    /// Saves the share of the profiles that falls to a tick which has been played.
    pub fn save_due(&mut self, world: &mut World) {
        for _ in 0..self.elapsed {
            self.cycle_step = (self.cycle_step + 1) % self.cycle_ticks;
            for seat in world.players.seats().skip(self.cycle_step as usize).step_by(self.cycle_ticks as usize) {
                self.save_profile(seat, world);
            }
        }
        self.play.note_queued_but_for(self.cycle_ticks);

        self.ticks_since_mark += self.elapsed;
        self.is_mark_due |= self.ticks_since_mark >= self.mark_period;
    }

    /// Saves the profile of the player in a seat, if this shard simulates one there and it has moved.
    pub fn save_profile(&mut self, seat: u32, world: &mut World) {
        if let Some(player) = world.players.get_mut(seat)
            && player.has_moved
            && player.is_simulated()
        {
            player.has_moved = false;
            self.store.send_change(&save_message(Holder::Profile(seat), world));
        }
    }

    /// Saves a player for the last time in this login. Once that is on disk, its next login needs nothing of this shard,
    /// which has the index `here`.
    pub fn save_logout(&mut self, seat: u32, player: &mut Player, here: u8) {
        // Only a packet proves that this shard did not accept the player too late, which would leave it with the giver.
        let others = if player.has_sent_here { 0 } else { *player.shards & !(1 << here) };
        *self.edit(Holder::Profile(seat), &mut player.shards) = others;
        self.is_mark_due = true;
    }

    /// Logs out a character that the store has granted, and that this shard has no use for.
    pub fn give_back(&mut self, profile: Profile) {
        self.store.send_change(&ToStore::Profile(Profile { shards: 0, ..profile }));
        self.is_mark_due = true;
    }

    /// Saves what must be on disk before a player goes to the shard `taker`, and returns whether it is there yet.
    ///
    /// Without the player's items, a crash of this shard could put an item back on the ground while the player has it
    /// elsewhere. Without `taker` in the player's set of shards, a login could miss the player there.
    pub fn prepare_hand_off(&mut self, seat: u32, player: &mut Player, taker: u8) -> bool {
        if !bit_set::contains(*player.shards, taker.into()) {
            *self.edit(Holder::Profile(seat), &mut player.shards) |= 1 << taker;
        }
        self.is_mark_due |= self.is_dirty(player);
        self.is_saved(&player.inventory) && self.is_saved(&player.shards)
    }

    /// Saves every player as logged out, sends everything, and returns whether the store has confirmed it all.
    pub fn save_all(&mut self, world: &mut World, out: &mut Outbox) -> bool {
        for (seat, player) in world.players.simulated_mut() {
            if bit_set::contains(*player.shards, world.shard.into()) {
                self.save_logout(seat, player, world.shard);
            }
        }
        self.queue_dirty(world);
        self.is_mark_due |= self.store.has_unmarked_changes();
        self.flush(world, out);
        !self.store.has_unconfirmed_changes()
    }

    /// Takes a player out of the world, after queuing any changes to it.
    pub fn release_player(&mut self, seat: u32, world: &mut World) -> Player {
        if self.is_dirty(&world.players[seat]) {
            self.queue_dirty(world);
            self.is_mark_due = true;
        }
        world.remove_player(seat)
    }

    /// Returns a value of `holder` for the caller to change, and sees to it that the change is saved.
    pub fn edit<'a, T>(&mut self, holder: Holder, value: &'a mut Tracked<T>) -> &'a mut T {
        self.changes.edit(holder, value)
    }

    /// Whether every change to a value is on disk.
    pub fn is_saved<T>(&self, value: &Tracked<T>) -> bool {
        self.changes.is_saved(value)
    }

    /// The last mark that a store has confirmed.
    pub fn saved_mark(&self) -> u64 {
        self.changes.saved_mark()
    }

    fn is_dirty(&self, player: &Player) -> bool {
        self.changes.is_dirty(&player.inventory) || self.changes.is_dirty(&player.shards)
    }

    fn queue_dirty(&mut self, world: &World) {
        self.changes.drain_dirty(|holder| self.store.send_change(&save_message(holder, world)));
    }

    /// Queues all that is dirty, and a mark. So both ends of each move of an item are written together.
    fn send_mark(&mut self, world: &World) {
        self.queue_dirty(world);
        self.store.send_mark(Mark { number: self.changes.next_mark(), play: self.play.queued(), sent_at: self.now });
        self.is_mark_due = false;
        self.ticks_since_mark = 0;
    }

    pub fn request_chunk(&mut self, chunk: ChunkId) {
        self.store.send_request(&ToStore::Load(chunk));
    }

    pub fn request_login(&mut self, session: Session, token: Token) {
        self.store.send_request(&ToStore::Login { session: session.to_bits(), token });
    }

    pub fn cancel_login(&mut self, session: Session) {
        self.store.send_request(&ToStore::CancelLogin { session: session.to_bits() });
    }

    /// Tells the store that this shard does not have a character under this login, or has it no longer.
    pub fn report_evicted(&mut self, character: u32, login: u32, world: &World) {
        self.send_mark(world);
        self.store.send_request(&ToStore::Evicted { character, login });
    }

    /// Sends what is queued, with a mark if one is due. Looks for a store if there is none.
    pub fn flush(&mut self, world: &World, out: &mut Outbox) {
        if self.is_mark_due {
            self.send_mark(world);
        }
        self.store.flush(out);
    }

    pub fn is_store(&self, node: NodeId) -> bool {
        self.store.is_store(node)
    }

    /// The fence under which this shard runs, or zero until it has one.
    pub fn fence(&self) -> u64 {
        self.store.fence()
    }

    /// Starts using a store, which has this shard's changes up to `mark`.
    pub fn handle_welcome(&mut self, fence: u64, mark: u64) {
        self.handle_saved(mark);
        self.store.handle_welcome(fence);
    }

    /// Notes that the store has written this shard's changes up to `mark`.
    pub fn handle_saved(&mut self, mark: u64) {
        self.is_database_failing = false;
        self.changes.set_saved_mark(mark);
        if let Some(confirmed) = self.store.confirm(mark) {
            self.play.note_saved(confirmed.play);
        }
    }

    pub fn handle_database_failing(&mut self) {
        self.is_database_failing = true;
    }

    /// Prepares to ask the next store for the chunks that the last did not deliver.
    pub fn handle_store_lost(&mut self, world: &World) {
        self.store.disconnect();
        for chunk in world.chunks.loading() {
            self.request_chunk(chunk);
        }
    }
}

/// Returns the message that saves `holder` as it is now.
fn save_message(holder: Holder, world: &World) -> ToStore {
    match holder {
        Holder::Profile(seat) => {
            let Player { character, epoch, ref shards, .. } = world.players[seat];
            ToStore::Profile(Profile { character, epoch, shards: **shards, body: world.simulation.body(seat) })
        }
        Holder::Inventory(seat) => {
            let player = &world.players[seat];
            ToStore::Inventory { character: player.character, items: player.inventory.clone() }
        }
        Holder::Chunk(chunk) => ToStore::Chunk { chunk, items: items_in(chunk, world) },
    }
}

fn items_in(chunk: ChunkId, world: &World) -> ChunkItems {
    let Some(ground) = world.chunks.ground(chunk) else { return ChunkItems::new() };
    let locate = |&item| {
        let entity = world.scene.get(EntityId::item(item))?;
        Some(PlacedItem { item, position: entity.latest.position().into() })
    };
    ground.iter().filter_map(locate).collect()
}

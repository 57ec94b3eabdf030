//! Deciding what to save and when, and making a shard's other requests of the store.
//!
//! Everything here is a message, so a tick never waits for the disk.

use net64_node::{NodeId, Outbox, Session};

use super::changes::{ChangeTracker, Holder, Tracked};
use super::player::Player;
use super::settings::Settings;
use super::store_connection::StoreConnection;
use super::world::World;
use crate::messages::{ChunkItems, PlacedItem, ToStore};
use crate::sim::{EntityId, Tick};
use crate::space::ChunkId;
use crate::wire::Token;

/// A shard's only way to the store.
pub struct Persistence {
    store: StoreConnection,
    changes: ChangeTracker,
    /// The ticks of one cycle, in which everything is saved once. It is half of the save interval, which leaves the
    /// other half for the store to write it.
    cycle_ticks: u32,
    /// How far the current cycle has got.
    cycle_step: u32,
    /// When the cycle last moved on.
    last_stepped: Tick,
}

impl Persistence {
    pub fn new(settings: &Settings) -> Self {
        Self {
            store: StoreConnection::new(settings),
            changes: ChangeTracker::new(),
            cycle_ticks: (settings.save_interval / 2).max(1),
            cycle_step: 0,
            last_stepped: Tick::default(),
        }
    }

    /// Saves this tick's share of the profiles, and all changed items once in each cycle.
    pub fn save_due(&mut self, world: &mut World) {
        // While the store is behind, changes wait where they are, and take no more room however many there are.
        if !self.store.is_keeping_up() {
            return;
        }

        // The cycle goes by the clock, because an overloaded shard skips ticks.
        let now = world.clock.now();
        let steps = now.since(self.last_stepped).clamp(1, self.cycle_ticks as i32);
        self.last_stepped = now;

        for _ in 0..steps {
            self.cycle_step = (self.cycle_step + 1) % self.cycle_ticks;
            for seat in world.players.seats().skip(self.cycle_step as usize).step_by(self.cycle_ticks as usize) {
                self.save_profile(seat, world);
            }
            if self.cycle_step == 0 {
                self.save_items(world);
            }
        }
    }

    /// Saves the body of the player in a seat, if this shard simulates one there and it has moved.
    pub fn save_profile(&mut self, seat: u32, world: &mut World) {
        if let Some(player) = world.players.get_mut(seat)
            && player.has_moved
            && player.is_simulated()
        {
            player.has_moved = false;
            self.store.send(&ToStore::Profile { character: player.character, body: world.simulation.body(seat) });
        }
    }

    /// Saves every inventory and chunk that has changed. They go together so that both ends of each move do.
    pub fn save_items(&mut self, world: &World) {
        let mark = self.changes.drain_dirty(|holder| self.store.send_reliably(save_message(holder, world)));
        if let Some(mark) = mark {
            self.store.send_reliably(ToStore::Mark(mark));
        }
    }

    /// Saves and sends everything, and returns whether the store has confirmed it all.
    pub fn save_all(&mut self, world: &mut World, out: &mut Outbox) -> bool {
        if world.players.simulated().any(|(_, player)| player.has_moved) {
            for seat in world.players.seats() {
                self.save_profile(seat, world);
            }
            // The store confirms only marks, so one must follow the profiles.
            self.changes.force_mark();
        }
        self.save_items(world);
        self.flush(out);
        self.store.is_idle()
    }

    /// Takes a player out of the world, after saving any changes to its inventory.
    pub fn release_player(&mut self, seat: u32, world: &mut World) -> Player {
        if self.is_dirty(&world.players[seat].inventory) {
            self.save_items(world);
        }
        world.remove_player(seat)
    }

    /// Returns the items of `holder` for the caller to change, and sees to it that the change is saved.
    pub fn edit<'a, T>(&mut self, holder: Holder, items: &'a mut Tracked<T>) -> &'a mut T {
        self.changes.edit(holder, items)
    }

    /// Whether these items have a change that has not been queued for the store.
    pub fn is_dirty<T>(&self, items: &Tracked<T>) -> bool {
        self.changes.is_dirty(items)
    }

    /// Whether every change to these items is on disk.
    pub fn is_saved<T>(&self, items: &Tracked<T>) -> bool {
        self.changes.is_saved(items)
    }

    /// The last mark that a store has confirmed.
    pub fn saved_mark(&self) -> u64 {
        self.changes.saved_mark()
    }

    pub fn request_chunk(&mut self, chunk: ChunkId) {
        self.store.send(&ToStore::Load(chunk));
    }

    pub fn request_login(&mut self, session: Session, token: Token) {
        self.store.send(&ToStore::Login { session: session.to_bits(), token });
    }

    /// Tells the store that this shard does not have a character, or has it no longer.
    pub fn report_evicted(&mut self, character: u32) {
        self.store.send(&ToStore::Evicted { character });
    }

    /// Sends what is queued, or looks for a store if there is none.
    pub fn flush(&mut self, out: &mut Outbox) {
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
        self.changes.set_saved_mark(mark);
        self.store.handle_welcome(fence, mark);
    }

    /// Notes that the store has written this shard's changes up to `mark`.
    pub fn handle_saved(&mut self, mark: u64) {
        self.changes.set_saved_mark(mark);
        self.store.confirm(mark);
    }

    /// Prepares to ask the next store for the chunks that the last did not deliver, and to send it every profile.
    pub fn handle_store_lost(&mut self, world: &mut World) {
        self.store.disconnect();
        for chunk in world.chunks.loading() {
            self.request_chunk(chunk);
        }
        for player in world.players.all_mut() {
            player.has_moved = true;
        }
    }
}

/// Returns the message that saves the items that `holder` has now.
fn save_message(holder: Holder, world: &World) -> ToStore {
    match holder {
        Holder::Seat(seat) => {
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

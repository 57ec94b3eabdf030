//! The game's state on one shard.
//!
//! A player is in three places: `players` has its connection and inventory, `simulation` its body, and `scene` what
//! others see of it. The methods here are the changes that must keep those in step.

use std::fs::File;

use glam::DVec3;
use net64_node::Session;

use super::chunks::Chunks;
use super::clock::Clock;
use super::player::{Phase, Player};
use super::players::Players;
use super::scene::Scene;
use super::settings::Settings;
use super::simulation::RecordedSimulation;
use super::view::View;
use crate::messages::PlacedItem;
use crate::sim::{Body, Change, EntityId, ItemId, Sample, Tick};
use crate::space::{ChunkId, Owners};

/// What lasts of a player from one login to the next.
#[derive(Clone, Copy, Debug)]
pub struct Character<'a> {
    pub id: u32,
    pub body: Body,
    pub items: &'a [ItemId],
}

/// The part of the world that one shard has. It knows nothing of other nodes.
pub struct World {
    /// The index of the shard that this is on.
    pub shard: u8,
    pub owners: Owners,
    pub clock: Clock,
    pub simulation: RecordedSimulation,
    pub players: Players,
    pub scene: Scene,
    pub chunks: Chunks,
}

impl World {
    pub fn new(settings: &Settings, journal: Option<File>) -> Self {
        let seats = settings.seats as usize;
        Self {
            shard: settings.index,
            owners: Owners::new(settings.shards),
            clock: Clock::default(),
            simulation: RecordedSimulation::new(journal),
            players: Players::new(seats),
            scene: Scene::new(seats),
            chunks: Chunks::default(),
        }
    }

    /// Gives a player a seat. `body` is its state as of `tick`.
    pub fn add_player(&mut self, session: Session, mut player: Player, view: View, body: Body, tick: Tick) {
        let character = player.character;
        player.entity = self.scene.put_own(EntityId::player(character), Sample::of(tick, &body));
        let seat = self.players.insert(session, player, view);
        self.simulation.apply(Change::Join { seat, character, body });
    }

    /// Frees a player's seat. Its entity stays in the scene as a ghost, in case another shard has the player now.
    ///
    /// This saves nothing, so go through
    /// [`Persistence::release_player`](super::persistence::Persistence::release_player).
    pub fn remove_player(&mut self, seat: u32) -> Player {
        self.set_phase(seat, Phase::Offered);
        self.simulation.apply(Change::Leave { seat });
        self.players.remove(seat)
    }

    /// Moves a player to another phase of a hand-off. While the player is on offer, its entity is a ghost.
    pub fn set_phase(&mut self, seat: u32, phase: Phase) {
        let now = self.clock.now();
        let was_simulated = self.players[seat].is_simulated();
        self.players.set_phase(seat, phase);

        let player = &mut self.players[seat];
        if was_simulated && !player.is_simulated() {
            self.scene.turn_into_ghost(player.entity, now);
        } else if !was_simulated && player.is_simulated() {
            // The ghost may have timed out meanwhile, so the entity can get a new index.
            let sample = Sample::of(now, &self.simulation.body(seat));
            player.entity = self.scene.put_own(EntityId::player(player.character), sample);
        }
    }

    /// Applies the inputs that are due, runs one tick of the simulation, and copies the new bodies to the scene.
    pub fn move_players(&mut self) {
        let now = self.clock.now();
        for (seat, player) in self.players.simulated_mut() {
            player.inputs.take_due(now, |number, input| self.simulation.apply(Change::Move { seat, number, input }));
        }

        self.simulation.apply(Change::Tick(now));

        for (seat, player) in self.players.simulated_mut() {
            player.has_moved |= self.simulation.has_moved(seat);
            self.scene.update(player.entity, Sample::of(now, &self.simulation.body(seat)));
        }
    }

    /// Runs a tick of a pause. No input is applied, and every player is shown at rest. Shots fly on.
    pub fn hold_players(&mut self) {
        let now = self.clock.now();
        self.simulation.apply(Change::Tick(now));

        for (seat, player) in self.players.simulated() {
            let body = self.simulation.body(seat);
            let at_rest = Body::new(body.position(), DVec3::ZERO, body.orientation(), body.mode());
            self.scene.update(player.entity, Sample::of(now, &at_rest));
        }
    }

    /// Adds `push` to a player's velocity. Returns false if this shard does not simulate the player.
    pub fn knock_back(&mut self, player: EntityId, push: [f32; 3]) -> bool {
        match self.players.seat_of_character(player.number()) {
            Some(seat) if self.players[seat].is_simulated() => {
                self.simulation.apply(Change::Knockback { seat, push });
                true
            }
            _ => false,
        }
    }

    /// Adds the items of a chunk that the store has loaded, unless the shard is not waiting for that chunk.
    pub fn add_chunk(&mut self, chunk: ChunkId, items: &[PlacedItem]) {
        if !self.chunks.finish_loading(chunk, items.iter().map(|placed| placed.item)) {
            return;
        }
        for placed in items {
            let sample = Sample::point(self.clock.now(), placed.position.into(), DVec3::ZERO);
            self.scene.put_own(EntityId::item(placed.item), sample);
        }
    }

    /// Returns the characters that this shard simulates.
    pub fn characters(&self) -> impl Iterator<Item = Character<'_>> {
        self.players.simulated().map(|(seat, player)| Character {
            id: player.character,
            body: self.simulation.body(seat),
            items: &player.inventory,
        })
    }
}

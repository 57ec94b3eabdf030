//! Loading the chunks that players are near or heading for, and unloading the rest.

use glam::DVec3;

use super::persistence::Persistence;
use super::view::VIEW_RANGE;
use super::world::World;
use crate::sim::{EntityId, Kind, Tick};
use crate::space::{ChunkId, Vertical};

/// The chunks around a player are asked for once in this many ticks.
const LOAD_PERIOD: u32 = 30;

/// The chunks around the place where a player will be in this many seconds are asked for too.
const LOOK_AHEAD_SECONDS: f64 = 3.0;

/// Asks for this shard's chunks near the players whose turn it is. Ghosts count too, so that players see items across a
/// border, and find the far side ready when they cross it.
pub fn load_chunks_near_players(world: &mut World, persistence: &mut Persistence) {
    let World { shard, owners, clock, scene, chunks, .. } = world;
    let mut load_around = |centre: DVec3| {
        for point in Vertical::grid(centre, VIEW_RANGE / 2.0, 2) {
            if owners.at(point) == *shard {
                chunks.want(ChunkId::of(point), clock.now(), |chunk| persistence.request_chunk(chunk));
            }
        }
    };

    for (index, entity) in scene.iter() {
        if entity.id.kind() != Kind::Player || !clock.is_due(LOAD_PERIOD, index) {
            continue;
        }
        let position = entity.latest.position();
        load_around(position);

        let travel = entity.latest.velocity() * LOOK_AHEAD_SECONDS;
        if travel.length() > VIEW_RANGE / 4.0 {
            load_around(position + travel);
        }
    }
}

/// Once a second, unloads the chunks that nobody wants. A chunk that has changed stays until the change is on disk.
pub fn unload_unwanted_chunks(world: &mut World, persistence: &Persistence) {
    if world.clock.is_due(Tick::RATE, 0) {
        world.chunks.unload_unwanted(
            world.clock.now(),
            |ground| persistence.is_saved(ground),
            |item| world.scene.despawn(EntityId::item(item)),
        );
    }
}

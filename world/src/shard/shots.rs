//! Showing shots in the scene, and finding what they hit. A shot stays with the shard on which it was fired.

use std::ops::ControlFlow;

use glam::DVec3;

use super::neighbours::{BORDER_MARGIN, Neighbours};
use super::scene::Scene;
use super::world::World;
use crate::messages::PeerMessage;
use crate::sim::{Change, EntityId, Kind, Shot};

/// A shot hits a player within this many metres. No shot is fast enough to cross that between two ticks.
const HIT_RADIUS: f64 = 1.6;

/// The share of its velocity that a shot gives to the player whom it hits.
const KNOCKBACK_SHARE: f64 = 0.1;

/// The upward speed that a hit adds besides, in metres a second.
const KNOCKBACK_LIFT: f64 = 3.0;

/// Removes the shots that landed in this tick from the scene, and adds those that were fired in it.
pub fn update_scene(world: &mut World) {
    for &id in world.simulation.landed() {
        world.scene.despawn(id);
    }
    let now = world.clock.now();
    for shot in world.simulation.shots().iter().rev().take_while(|shot| shot.launch.tick == now) {
        world.scene.put_own(shot.id, shot.launch);
    }
}

/// Ends each shot that is touching a player, and knocks that player back. Returns the number of hits.
pub fn resolve_hits(world: &mut World, neighbours: &mut Neighbours) -> u64 {
    let mut hits = 0;
    // The loop runs backwards because a hit takes its shot off the list.
    for index in (0..world.simulation.shots().len()).rev() {
        let Some(&Shot { id, launch }) = world.simulation.shots().get(index) else { continue };
        let position = Shot::position(&launch, world.clock.now().since(launch.tick).into());
        let Some(victim) = find_victim(id, position, &world.scene) else { continue };

        let push = launch.velocity() * KNOCKBACK_SHARE + position.normalize_or(DVec3::Z) * KNOCKBACK_LIFT;
        let push = push.as_vec3().to_array();
        if !world.knock_back(victim, push) {
            // The victim is a ghost, and any shard with a region near here may have it.
            let shards = world.owners.near(position, 4.0 * BORDER_MARGIN);
            neighbours.queue(shards, &PeerMessage::Knockback(victim, push));
        }

        world.simulation.apply(Change::EndShot(id));
        world.scene.despawn(id);
        hits += 1;
    }
    hits
}

/// Returns a player whom a shot is touching, other than the one who fired it.
fn find_victim(shot: EntityId, position: DVec3, scene: &Scene) -> Option<EntityId> {
    let mut victim = None;
    scene.visit_near(position, HIT_RADIUS, |entity| {
        if entity.id.kind() == Kind::Player && entity.id.number() != shot.number() {
            victim = Some(entity.id);
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    });
    victim
}

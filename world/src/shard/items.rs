//! Picking items up and placing them.
//!
//! An item only ever moves between a player and a chunk that are on the same shard, so no move needs two shards to
//! agree. A player who reaches across a border is handed off first.

use glam::DVec3;

use super::changes::Holder;
use super::persistence::Persistence;
use super::player::Phase;
use super::world::World;
use crate::sim::{EntityId, Sample};
use crate::space::ChunkId;
use crate::wire::{Command, Notice, REACH, Refusal, Segment};

/// Carries out a player's new commands in order, and answers each with a notice. A command that has to wait is not
/// acknowledged, so the client sends it again, to this shard or to the next. All commands wait while saving fails.
pub fn run_commands(seat: u32, commands: &Segment<Command>, world: &mut World, persistence: &mut Persistence) {
    while let Some(command) = world.players[seat].notices.peek(commands) {
        let player = &world.players[seat];
        if !player.notices.has_room() || player.phase() != Phase::Playing || !persistence.can_keep_changes() {
            return;
        }
        let Some(notice) = run_command(seat, command, world, persistence) else { return };

        let notices = &mut world.players[seat].notices;
        notices.send(notice);
        notices.advance();
    }
}

/// Returns the answer to a command, or `None` if it has to wait for a hand-off or for a chunk to load.
fn run_command(seat: u32, command: Command, world: &mut World, persistence: &mut Persistence) -> Option<Notice> {
    let Some(spot) = spot_of(seat, command, world) else { return Some(Notice::Refused(Refusal::NotThere)) };
    let player = &mut world.players[seat];

    let owner = world.owners.at(spot.position());
    if owner != world.shard {
        player.requested_shard = Some(owner);
        return None;
    }

    let chunk = ChunkId::of(spot.position());
    let ground = world.chunks.want(chunk, world.clock.now(), |chunk| persistence.request_chunk(chunk))?;
    let notice = match command {
        Command::PickUp(item) if !ground.contains(&item) => Notice::Refused(Refusal::NotThere),
        Command::PickUp(_) if player.inventory.is_full() => Notice::Refused(Refusal::HandsFull),
        Command::PickUp(item) => {
            persistence.edit(Holder::Chunk(chunk), ground).retain(|other| *other != item);
            persistence.edit(Holder::Inventory(seat), &mut player.inventory).push(item);
            world.scene.despawn(EntityId::item(item));
            Notice::Gained(item)
        }
        Command::Place(_) if ground.is_full() => Notice::Refused(Refusal::GroundFull),
        Command::Place(item) => {
            persistence.edit(Holder::Inventory(seat), &mut player.inventory).retain(|other| *other != item);
            persistence.edit(Holder::Chunk(chunk), ground).push(item);
            world.scene.put_own(EntityId::item(item), spot);
            Notice::Lost(item)
        }
    };
    Some(notice)
}

/// Returns where a command's item lies or would lie, or `None` if the player cannot get at the item.
fn spot_of(seat: u32, command: Command, world: &World) -> Option<Sample> {
    let position = world.simulation.body(seat).position();
    match command {
        Command::PickUp(item) => {
            let spot = world.scene.get(EntityId::item(item))?.latest;
            (spot.position().distance(position) <= REACH).then_some(spot)
        }
        Command::Place(item) if world.players[seat].inventory.contains(&item) => {
            let ground = world.simulation.terrain().ground(position);
            Some(Sample::point(world.clock.now(), ground, DVec3::ZERO))
        }
        Command::Place(_) => None,
    }
}

//! Sending each player its snapshots: its own body, and what has changed in its view.

use glam::DVec3;
use net64_node::Outbox;

use super::neighbours::Neighbours;
use super::player::Player;
use super::stats::Stats;
use super::view::Viewer;
use super::world::World;
use crate::sim::Sample;
use crate::wire::bits::Writer;
use crate::wire::seal::{self, OVERHEAD, PacketHeader, kind};
use crate::wire::{IP_AND_UDP_BYTES, MAX_DATAGRAM, ShardLoad, SnapshotHeader, Welcome};

/// What all of a tick's snapshots have in common.
#[derive(Clone, Copy)]
pub struct SnapshotOptions {
    /// The value of [`Settings::near`](super::Settings::near).
    pub near: f64,
    pub is_paused: bool,
}

/// Sends a snapshot to each player who is due one.
pub fn send_due(
    world: &mut World,
    neighbours: &Neighbours,
    options: SnapshotOptions,
    stats: &mut Stats,
    out: &mut Outbox,
) {
    let now = world.clock.now();
    let is_due = |player: &mut Player| {
        !std::mem::take(&mut player.skips_tick) && player.is_simulated() && player.rate.is_snapshot_due(now)
    };

    // Each tick starts at another seat, so that a full outbox does not always leave out the same players.
    let end = world.players.seats().end;
    let first = world.clock.ticks_run().wrapping_mul(0x9e37_79b1).checked_rem(end).unwrap_or(0);
    for seat in (first..end).chain(0..first) {
        if world.players.get_mut(seat).is_some_and(is_due) {
            send(seat, world, neighbours, options, stats, out);
        }
    }
}

fn send(
    seat: u32,
    world: &mut World,
    neighbours: &Neighbours,
    options: SnapshotOptions,
    stats: &mut Stats,
    out: &mut Outbox,
) {
    let now = world.clock.now();
    let Some((player, view)) = world.players.with_view(seat) else { return };
    player.rate.schedule_next_snapshot(now, view.is_window_full());
    let Some(allowance) = player.rate.allowance() else { return };

    let body = world.simulation.body(seat);
    let shards = world.owners.count();
    let welcome = Welcome { character: player.character, seed: world.simulation.terrain().seed, shards };
    // Each snapshot has the load of one shard, and they take turns.
    let reported_shard = (view.next_number() % u16::from(shards)) as u8;
    let header = SnapshotHeader {
        checksum: 0,
        number: view.next_number(),
        unacknowledged: view.unacknowledged(),
        welcome: (!view.was_ever_acknowledged()).then_some(welcome),
        applied: player.inputs.last_applied(),
        body,
        echo: player.echo(now),
        load: ShardLoad { shard: reported_shard, per_cent: neighbours.load(reported_shard) },
        notices: player.notices.segment(),
    };
    let sample = Sample::point(now, body.position(), DVec3::ZERO);
    let viewer = Viewer { character: player.character, entity: player.entity, sample, near: options.near };

    let write_text = |text: &mut [u8]| {
        let header_len = seal::encode(&header, text);
        let budget = allowance.saturating_sub(IP_AND_UDP_BYTES + OVERHEAD + header_len);
        let mut bits = Writer::new(&mut text[header_len..]);
        let written = view.write(&mut world.scene, &viewer, budget, &mut bits);
        let updates_len = bits.bytes_used();
        // The checksum is the header's first byte, and is known only now.
        text[0] = written.checksum;

        stats.in_view += written.in_view as u64;
        stats.updates += written.samples as u64;
        stats.update_bytes += updates_len as u64;
        header_len + updates_len
    };

    // The snapshot is written and sealed in the frame that the NIC will read. If no frame is free, it is not made.
    let kind = if options.is_paused { kind::PAUSED_SNAPSHOT } else { kind::SNAPSHOT };
    let packet_header = PacketHeader { kind, shard: world.shard, counter: now.0 };
    let mut len = 0;
    let outcome = out.send_with(player.session, MAX_DATAGRAM, |frame| {
        len = player.key().seal(packet_header, frame, write_text);
        len
    });
    if outcome.is_err() {
        return;
    }

    view.record_sent(IP_AND_UDP_BYTES + len);
    player.rate.spend(IP_AND_UDP_BYTES + len);
    stats.snapshots += 1;
    stats.bytes += len as u64;
}

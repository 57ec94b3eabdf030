//! What a shard tells the other shards: ghosts of its entities that are near their regions, and its load. It answers
//! the queries of `net64-world watch` with the same messages.

use std::num::NonZeroU64;
use std::ops::ControlFlow;

use glam::DVec3;
use net64_node::{NodeId, Outbox};

use super::settings::Settings;
use super::view::{RANGE_HYSTERESIS, VIEW_RANGE};
use super::world::World;
use crate::bit_set;
use crate::messages::{PeerMessage, SHARD_PREFIX, SendQueue, ShardStatus};
use crate::sim::Kind;
use crate::space::MAX_SHARDS;

/// A player stays with its shard until it is this many metres into another's region, so that one who walks along a
/// border is not handed to and fro.
pub const BORDER_MARGIN: f64 = 10.0;

/// How far beyond its regions a shard needs ghosts, in metres: as far as a player in its margin can see, and what a
/// flyer covers in one [`REFRESH_PERIOD`].
const GHOST_RANGE: f64 = BORDER_MARGIN + VIEW_RANGE * RANGE_HYSTERESIS + 25.0;

/// Once in this many ticks, a shard works out which shards an entity is near, repeats the ghost of an entity that never
/// changes, and sends its status.
const REFRESH_PERIOD: u32 = 15;

/// The most entities in the answer to a query.
const MAX_QUERY_ENTITIES: usize = 4000;

/// A query with this radius or more, in metres, gets no entities.
const MAX_QUERY_RADIUS: f64 = 1e8;

struct Neighbour {
    name: String,
    /// The node that runs the shard, once it has been found.
    node: Option<NodeId>,
    /// The other node that runs the shard, while one build is passing it to the next.
    twin: Option<NodeId>,
    queue: SendQueue,
}

pub struct Neighbours {
    /// Every shard, by index. The queue at this shard's own index is used for answers to queries.
    shards: Vec<Neighbour>,
    here: u8,
    /// This shard's own heir or predecessor, which is sent all that any neighbour is.
    twin: Option<NodeId>,
    for_twin: SendQueue,
    /// The share of the time that each shard is busy, in per cent.
    loads: [u8; MAX_SHARDS as usize],
}

impl Neighbours {
    pub fn new(settings: &Settings) -> Self {
        let neighbour = |index| Neighbour {
            name: format!("{SHARD_PREFIX}{index}"),
            node: None,
            twin: None,
            queue: SendQueue::default(),
        };
        Self {
            shards: (0..settings.shards).map(neighbour).collect(),
            here: settings.index,
            twin: None,
            for_twin: SendQueue::default(),
            loads: [0; _],
        }
    }

    /// Returns the node that runs a shard, if it is known.
    pub fn node(&self, shard: u8) -> Option<NodeId> {
        self.shards.get(usize::from(shard))?.node
    }

    /// Forgets a node that has left, so that its shard is looked up again.
    pub fn forget(&mut self, node: NodeId) {
        for neighbour in &mut self.shards {
            neighbour.twin.take_if(|twin| *twin == node);
            if neighbour.node == Some(node) {
                neighbour.node = neighbour.twin.take();
            }
        }
    }

    /// Notes that `node` runs a shard. If another is known to do so, both get this shard's ghosts.
    pub fn note_sender(&mut self, shard: u8, node: NodeId) {
        if let Some(neighbour) = self.shards.get_mut(usize::from(shard))
            && neighbour.node.is_some_and(|known| known != node)
        {
            neighbour.twin = Some(node);
        }
    }

    pub fn set_twin(&mut self, twin: Option<NodeId>) {
        self.twin = twin;
    }

    /// The share of the time that a shard is busy, in per cent.
    pub fn load(&self, shard: u8) -> u8 {
        self.loads[usize::from(shard)]
    }

    pub fn set_load(&mut self, shard: u8, load: u8) {
        if let Some(known) = self.loads.get_mut(usize::from(shard)) {
            *known = load;
        }
    }

    /// Queues a message for each shard in a set, other than this one, and for this one's twin.
    #[inline]
    pub fn queue(&mut self, shards: u64, message: &PeerMessage) {
        for shard in bit_set::members(shards & !(1 << self.here)) {
            if let Some(neighbour) = self.shards.get_mut(shard) {
                neighbour.queue.push(message);
            }
        }
        if self.twin.is_some() {
            self.for_twin.push(message);
        }
    }

    /// Sends each neighbour this tick's ghosts, and whatever else is queued for it.
    pub fn send_ghosts(&mut self, world: &mut World, out: &mut Outbox) {
        if world.owners.count() == 1 && self.twin.is_none() {
            return;
        }
        for despawned in world.scene.drain_despawned() {
            self.queue(despawned.nearby_shards, &PeerMessage::Gone(despawned.id));
        }

        let clock = world.clock;
        for (index, entity) in world.scene.own_mut() {
            let is_refreshed = entity.nearby_shards.is_none() || clock.is_due(REFRESH_PERIOD, index);
            if is_refreshed {
                entity.nearby_shards = NonZeroU64::new(world.owners.near(entity.position(clock.now()), GHOST_RANGE));
            }
            if is_refreshed || entity.id.kind() == Kind::Player {
                self.queue(entity.nearby_shards.map_or(0, u64::from), &PeerMessage::Ghost(entity.id, entity.latest));
            }
        }
        if clock.ticks_run() % REFRESH_PERIOD == 1 {
            self.queue(u64::MAX, &PeerMessage::Status(self.status(world)));
        }

        self.send_queued(out);
        // This lets the neighbours have the ghosts while this shard is still writing its snapshots.
        out.flush();
    }

    /// Sends what is queued. What a neighbour has no room for is dropped, because the next tick outdates it.
    fn send_queued(&mut self, out: &mut Outbox) {
        for neighbour in self.shards.iter_mut().filter(|neighbour| !neighbour.queue.is_empty()) {
            if neighbour.node.is_none()
                && let Some(node) = out.find(&neighbour.name)
                && out.watch_node(node).is_ok()
            {
                neighbour.node = Some(node);
            }
            for node in neighbour.node.into_iter().chain(neighbour.twin) {
                neighbour.queue.send_copy(node, out);
            }
            neighbour.queue.clear();
        }
        if let Some(twin) = self.twin {
            self.for_twin.send(twin, out);
        }
        self.for_twin.clear();
    }

    /// Sends `asker` this shard's status, and its own entities within `radius` metres of `centre`.
    pub fn answer_query(&mut self, asker: NodeId, centre: DVec3, radius: f64, world: &World, out: &mut Outbox) {
        let status = self.status(world);
        let queue = &mut self.shards[usize::from(self.here)].queue;
        queue.push(&PeerMessage::Status(status));

        if centre.is_finite() && radius < MAX_QUERY_RADIUS {
            let mut count = 0;
            world.scene.visit_near(centre, radius, |entity| {
                if entity.is_own() {
                    queue.push(&PeerMessage::Ghost(entity.id, entity.latest));
                    count += 1;
                }
                if count < MAX_QUERY_ENTITIES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
        }

        queue.send(asker, out);
        queue.clear();
    }

    fn status(&self, world: &World) -> ShardStatus {
        ShardStatus {
            shard: self.here,
            shards: world.owners.count(),
            seed: world.simulation.terrain().seed,
            now: world.clock.now(),
            players: world.players.len() as u32,
            chunks: world.chunks.len() as u32,
            load: self.load(self.here),
            player_position: world.characters().next().map(|character| character.body.position().into()),
        }
    }
}

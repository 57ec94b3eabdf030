//! The store's connections to the shards: which node runs each, under which fence, and what waits to go to it.

use net64_node::{NodeId, Outbox};

use super::changes::Changes;
use super::database::{ShardFence, ShardMark};
use crate::bit_set;
use crate::messages::{self, FromStore, SendQueue};
use crate::wire::Secret;

#[derive(Default)]
struct ShardConnection {
    node: Option<NodeId>,
    /// The highest fence that the shard has had.
    fence: u64,
    /// Whether the node has had its welcome. Until then it is sent nothing.
    is_welcomed: bool,
    queue: SendQueue,
    /// The changes that the node has sent since its last mark.
    unmarked: Changes,
}

/// A last message for a node that cannot run the shard that it wants to.
struct Rejection {
    node: NodeId,
    message: FromStore,
}

pub struct Shards {
    /// The connections, by shard.
    connections: Vec<ShardConnection>,
    rejections: Vec<Rejection>,
}

impl Shards {
    /// Makes the table for `count` shards, with the fences that the database has for them.
    pub fn new(count: u8, fences: &[ShardFence]) -> Self {
        let mut connections: Vec<_> = (0..count).map(|_| ShardConnection::default()).collect();
        for saved in fences {
            if let Some(connection) = connections.get_mut(usize::from(saved.shard)) {
                connection.fence = saved.fence;
            }
        }
        Self { connections, rejections: Vec::new() }
    }

    /// Returns the shard that a node runs, if it runs one.
    pub fn index_of(&self, node: NodeId) -> Option<u8> {
        self.connections.iter().position(|connection| connection.node == Some(node)).map(|index| index as u8)
    }

    /// Returns the set of all shards.
    pub fn all(&self) -> u64 {
        u64::MAX >> (64 - self.connections.len())
    }

    /// Returns the changes that a shard has sent since its last mark. They must not be written without the next.
    pub fn unmarked(&mut self, shard: u8) -> &mut Changes {
        &mut self.connections[usize::from(shard)].unmarked
    }

    /// Returns a mark that a shard has just sent, with its fence.
    pub fn mark_of(&self, shard: u8, mark: u64) -> ShardMark {
        ShardMark { shard, fence: self.connections[usize::from(shard)].fence, mark }
    }

    fn connection_of(&mut self, node: NodeId) -> Option<&mut ShardConnection> {
        self.connections.iter_mut().find(|connection| connection.node == Some(node))
    }

    /// Lets a node that has said hello run a shard, in place of any other. Returns the fence under which it does, or
    /// `None` if it may not: its fence is out of date, or it is wrong about the `count` of shards.
    pub fn connect(&mut self, node: NodeId, shard: u8, count: u8, fence: Option<u64>) -> Option<u64> {
        let true_count = self.connections.len() as u8;
        if count != true_count {
            self.rejections.push(Rejection { node, message: FromStore::WrongShardCount(true_count) });
            return None;
        }
        let connection = self.connections.get_mut(usize::from(shard))?;
        let fence = fence.unwrap_or(connection.fence.saturating_add(1));
        if fence < connection.fence {
            self.rejections.push(Rejection { node, message: FromStore::Superseded });
            return None;
        }

        if let Some(previous) = connection.node.replace(node)
            && previous != node
        {
            self.rejections.push(Rejection { node: previous, message: FromStore::Superseded });
        }
        connection.fence = fence;
        connection.is_welcomed = false;
        connection.queue.clear();
        connection.unmarked = Changes::default();

        self.broadcast(&FromStore::Fence { shard, fence });
        Some(fence)
    }

    /// Sends a node every shard's fence, and then its welcome. Returns its shard, or `None` if it awaits no welcome.
    pub fn welcome(&mut self, node: NodeId, secret: &Secret, seed: u64, mark: u64) -> Option<u8> {
        let awaits_welcome = |connection: &ShardConnection| connection.node == Some(node) && !connection.is_welcomed;
        let index = self.connections.iter().position(awaits_welcome)?;
        let fences: Vec<_> = self.connections.iter().map(|connection| connection.fence).collect();

        let connection = &mut self.connections[index];
        connection.is_welcomed = true;
        for (shard, fence) in (0..).zip(fences) {
            connection.queue.push(&FromStore::Fence { shard, fence });
        }
        connection.queue.push(&FromStore::Welcome { secret: secret.clone(), seed, fence: connection.fence, mark });
        Some(index as u8)
    }

    /// Forgets a node that has left.
    pub fn disconnect(&mut self, node: NodeId) {
        if let Some(connection) = self.connection_of(node) {
            connection.node = None;
            connection.is_welcomed = false;
        }
    }

    /// Queues a message for a node, if it runs a shard and has been welcomed.
    pub fn send(&mut self, node: NodeId, message: &FromStore) {
        if let Some(connection) = self.connection_of(node)
            && connection.is_welcomed
        {
            connection.queue.push(message);
        }
    }

    /// Queues a message for each shard in a set that has been welcomed.
    pub fn send_to_each(&mut self, shards: u64, message: &FromStore) {
        for shard in bit_set::members(shards) {
            if let Some(connection) = self.connections.get_mut(shard)
                && connection.is_welcomed
            {
                connection.queue.push(message);
            }
        }
    }

    /// Queues a message for every shard that has been welcomed.
    pub fn broadcast(&mut self, message: &FromStore) {
        self.send_to_each(self.all(), message);
    }

    /// Sends as much of what is queued as the shards have room for.
    pub fn flush(&mut self, out: &mut Outbox) {
        for rejection in self.rejections.drain(..) {
            messages::send_one(rejection.node, &rejection.message, out);
        }
        for connection in &mut self.connections {
            if let Some(node) = connection.node {
                connection.queue.send(node, out);
            }
        }
    }

    pub fn has_queued_messages(&self) -> bool {
        self.connections.iter().any(|connection| connection.node.is_some() && !connection.queue.is_empty())
    }
}

//! A shard's connection to the store, which outlasts any one store.
//!
//! While there is no store, play goes on. Logins and chunk loads wait for the next one, and so does the hand-off of a
//! player whose items have changed.

use net64_node::{NodeId, Outbox};

use super::settings::Settings;
use crate::messages::{self, STORE_NAME, SendQueue, ToStore};

#[derive(Clone, Copy)]
enum State {
    /// The shard knows of no store.
    Searching,
    /// The shard has said hello to this store, and waits for its welcome.
    Greeting(NodeId),
    /// This store has welcomed the shard, so messages flow.
    Connected(NodeId),
}

pub struct StoreConnection {
    shard: u8,
    shards: u8,
    fence: Option<u64>,
    state: State,
    queue: SendQueue,
    /// The saves of items that may not be on disk yet, with their marks. They are sent again to the next store.
    unconfirmed: Vec<ToStore>,
}

impl StoreConnection {
    pub fn new(settings: &Settings) -> Self {
        Self {
            shard: settings.index,
            shards: settings.shards,
            fence: settings.fence,
            state: State::Searching,
            queue: SendQueue::default(),
            unconfirmed: Vec::with_capacity(1024),
        }
    }

    /// The fence under which this shard runs, or zero until it has one.
    pub fn fence(&self) -> u64 {
        self.fence.unwrap_or(0)
    }

    pub fn is_store(&self, node: NodeId) -> bool {
        matches!(self.state, State::Greeting(store) | State::Connected(store) if store == node)
    }

    fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected(_))
    }

    /// Whether there is a store, and it has taken everything that the last flush had for it.
    pub fn is_keeping_up(&self) -> bool {
        self.is_connected() && !self.queue.is_backed_up()
    }

    /// Whether every reliable message is confirmed, and nothing waits to go to a store that could take it.
    pub fn is_idle(&self) -> bool {
        self.unconfirmed.is_empty() && (self.queue.is_empty() || !self.is_connected())
    }

    /// Queues a message, which is lost if the store dies before it has dealt with it.
    pub fn send(&mut self, message: &ToStore) {
        self.queue.push(message);
    }

    /// Queues a message, and keeps it until a store has confirmed a mark that was sent this way after it.
    pub fn send_reliably(&mut self, message: ToStore) {
        if self.is_connected() {
            self.queue.push(&message);
        }
        self.unconfirmed.push(message);
    }

    /// Forgets the reliable messages up to `mark`, which the store has written.
    pub fn confirm(&mut self, mark: u64) {
        let is_confirmed = |message: &ToStore| matches!(*message, ToStore::Mark(other) if other <= mark);
        if let Some(last) = self.unconfirmed.iter().rposition(is_confirmed) {
            self.unconfirmed.drain(..=last);
        }
    }

    /// Sends what is queued, or looks for a store if there is none.
    pub fn flush(&mut self, out: &mut Outbox) {
        match self.state {
            State::Searching => {
                let hello = ToStore::Hello { shard: self.shard, shards: self.shards, fence: self.fence };
                if let Some(store) = out.find(STORE_NAME)
                    && messages::send_one(store, &hello, out)
                {
                    self.state = State::Greeting(store);
                }
            }
            State::Greeting(_) => {}
            State::Connected(store) => self.queue.send(store, out),
        }
    }

    /// Completes the connection, and queues the reliable messages after `mark` again. Those before it must not be
    /// repeated, because their items may since have moved on under another shard.
    pub fn handle_welcome(&mut self, fence: u64, mark: u64) {
        if let State::Greeting(store) = self.state {
            self.state = State::Connected(store);
        }
        self.fence = Some(fence);

        self.confirm(mark);
        for message in &self.unconfirmed {
            self.queue.push(message);
        }
    }

    /// Drops what was queued for a store that has gone, and starts looking for the next.
    pub fn disconnect(&mut self) {
        self.state = State::Searching;
        self.queue.clear();
    }
}

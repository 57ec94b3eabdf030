//! A shard's connection to the store, which outlasts any one store.
//!
//! Every change is kept until a store has confirmed a mark that follows it, and is sent again to the next store.

use std::collections::VecDeque;

use net64_node::{NodeId, Outbox};

use super::settings::Settings;
use crate::messages::{self, STORE_NAME, SendQueue, ToStore};
use crate::sim::Tick;

#[derive(Clone, Copy)]
enum State {
    /// The shard knows of no store.
    Searching,
    /// The shard has said hello to this store, and waits for its welcome.
    Greeting(NodeId),
    /// This store has welcomed the shard, so messages flow.
    Connected(NodeId),
}

/// A mark that the store has yet to confirm.
#[derive(Clone, Copy)]
pub struct Mark {
    pub number: u64,
    /// How far the shard's play is on disk once this is confirmed.
    pub play: u64,
    pub sent_at: Tick,
}

/// A mark, with the changes since the mark before.
struct Unconfirmed {
    mark: Mark,
    /// How many bytes those changes take.
    len: usize,
}

pub struct StoreConnection {
    shard: u8,
    shards: u8,
    fence: Option<u64>,
    state: State,
    queue: SendQueue,
    /// The changes that may not be on disk, encoded, oldest first.
    changes: Vec<u8>,
    /// How many bytes at the end of `changes` no mark follows yet.
    unmarked_len: usize,
    unconfirmed: VecDeque<Unconfirmed>,
}

impl StoreConnection {
    pub fn new(settings: &Settings) -> Self {
        Self {
            shard: settings.index,
            shards: settings.shards,
            fence: settings.fence,
            state: State::Searching,
            queue: SendQueue::default(),
            changes: Vec::with_capacity(64 << 10),
            unmarked_len: 0,
            unconfirmed: VecDeque::with_capacity(256),
        }
    }

    /// The fence under which this shard runs, or zero until it has one.
    pub fn fence(&self) -> u64 {
        self.fence.unwrap_or(0)
    }

    pub fn is_store(&self, node: NodeId) -> bool {
        matches!(self.state, State::Greeting(store) | State::Connected(store) if store == node)
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected(_))
    }

    /// Whether any change that has been sent may not be on disk.
    pub fn has_unconfirmed_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Whether any change has been sent since the last mark.
    pub fn has_unmarked_changes(&self) -> bool {
        self.unmarked_len > 0
    }

    pub fn oldest_unconfirmed_mark(&self) -> Option<Mark> {
        self.unconfirmed.front().map(|oldest| oldest.mark)
    }

    /// Queues a request, which is lost if the store dies before it has answered.
    pub fn send_request(&mut self, request: &ToStore) {
        self.queue.push(request);
    }

    /// Queues a change, which the store writes when the next mark comes.
    pub fn send_change(&mut self, change: &ToStore) {
        let start = self.changes.len();
        // Writing to a vector cannot fail.
        _ = postcard::to_io(change, &mut self.changes);
        self.unmarked_len += self.changes.len() - start;
        if self.is_connected() {
            self.queue.push(change);
        }
    }

    pub fn send_mark(&mut self, mark: Mark) {
        self.unconfirmed.push_back(Unconfirmed { mark, len: std::mem::take(&mut self.unmarked_len) });
        if self.is_connected() {
            self.queue.push(&ToStore::Mark(mark.number));
        }
    }

    /// Forgets all up to the mark with this number, which the store has written. Returns the last mark that is news.
    pub fn confirm(&mut self, number: u64) -> Option<Mark> {
        let mut last = None;
        let mut len = 0;
        while let Some(confirmed) = self.unconfirmed.pop_front_if(|oldest| oldest.mark.number <= number) {
            len += confirmed.len;
            last = Some(confirmed.mark);
        }
        self.changes.drain(..len);
        last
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

    /// Completes the connection, and queues again all that is unconfirmed. [Confirm](Self::confirm) the welcome's mark
    /// first. What came before that must not be repeated, because its items may since have moved on under another shard.
    pub fn handle_welcome(&mut self, fence: u64) {
        let State::Greeting(store) = self.state else { return };
        self.state = State::Connected(store);
        self.fence = Some(fence);

        let mut rest = &self.changes[..];
        let marked = self.unconfirmed.iter().map(|unconfirmed| (unconfirmed.len, Some(unconfirmed.mark)));
        for (len, mark) in marked.chain([(self.unmarked_len, None)]) {
            for change in messages::decode::<ToStore>(&rest[..len]) {
                self.queue.push(&change);
            }
            if let Some(mark) = mark {
                self.queue.push(&ToStore::Mark(mark.number));
            }
            rest = &rest[len..];
        }
    }

    /// Drops what was queued for a store that has gone, and starts looking for the next.
    pub fn disconnect(&mut self) {
        self.state = State::Searching;
        self.queue.clear();
    }
}

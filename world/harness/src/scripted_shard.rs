//! A node that says to the store whatever a test tells it to, as if it were a shard.

use net64_node::{Event, Inbox, Outbox};
use net64_world::messages::{self, FromStore, Profile, STORE_NAME, SendQueue, ToStore};

use crate::world::TestWorld;

pub struct ScriptedShard {
    inbox: Inbox,
    out: Outbox,
    queue: SendQueue,
    last_mark: u64,
}

impl ScriptedShard {
    /// Says hello to a world's store. Returns the node with the store's welcome or refusal.
    pub fn greet(world: &mut TestWorld, shard: u8, fence: Option<u64>) -> (Self, FromStore) {
        let (inbox, out) = world.network.attach(|node| node.draining().attach());
        let mut node = Self { inbox, out, queue: SendQueue::default(), last_mark: 0 };
        node.send(&ToStore::Hello { shard, shards: world.shards.len() as u8, fence });
        let mut answers = node.collect(world, 1, |message| match message {
            FromStore::Fence { .. } => None,
            answer => Some(answer),
        });
        (node, answers.remove(0))
    }

    /// Queues a message, which goes in the next [`collect`](Self::collect).
    pub fn send(&mut self, message: &ToStore) {
        self.queue.push(message);
    }

    /// Runs the world until `pick` has returned something for `count` of the store's messages, and returns all that.
    ///
    /// # Panics
    ///
    /// Panics if that takes more than a thousand ticks.
    pub fn collect<T>(&mut self, world: &mut TestWorld, count: usize, pick: impl Fn(FromStore) -> Option<T>) -> Vec<T> {
        let mut picked = Vec::new();
        for _ in 0..1000 {
            if let Some(store) = self.out.find(STORE_NAME) {
                self.queue.send(store, &mut self.out);
            }
            self.out.flush();
            world.tick();

            for event in &self.inbox.try_recv().unwrap() {
                if let Event::Message { payload, .. } = event {
                    picked.extend(messages::decode(payload).filter_map(&pick));
                }
            }
            if picked.len() >= count {
                return picked;
            }
        }
        panic!("the store has given {} of {count} answers", picked.len());
    }

    /// Logs in the characters with these names, and returns their profiles.
    pub fn log_in(&mut self, world: &mut TestWorld, names: &[String]) -> Vec<Profile> {
        for (session, name) in (0..).zip(names) {
            self.send(&ToStore::Login { session, token: world.ticket(name).token });
        }
        self.collect(world, names.len(), |message| match message {
            FromStore::Admit { profile, .. } => Some(profile),
            _ => None,
        })
    }

    /// Saves these profiles, and waits until the store has confirmed them.
    pub fn save(&mut self, world: &mut TestWorld, profiles: &[Profile]) {
        for &profile in profiles {
            self.send(&ToStore::Profile(profile));
        }
        self.last_mark += 1;
        self.send(&ToStore::Mark(self.last_mark));
        self.collect(world, 1, |message| matches!(message, FromStore::Saved(_)).then_some(()));
    }
}

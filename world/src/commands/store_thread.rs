//! The store's loop, on a thread of the first shard's process. It is a node of its own, which gets no players.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use net64_node::Node;
use net64_world::messages::STORE_NAME;
use net64_world::store::Store;

use super::options::{OpenStore, Options};

/// The store runs at a lower priority, because it shares a core with the shard, whose ticks come first.
const NICENESS: i32 = 5;

/// How long the store may take at the end to write what it has received.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

/// The longest that the store sleeps while it has answers to wait for or messages to send.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The longest that the store sleeps otherwise.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct StoreThread {
    /// Asks the thread to end when the last shard has left, or at the time that is sent if that is sooner.
    end_by: Sender<Instant>,
    outcome: Receiver<Result<()>>,
}

impl StoreThread {
    pub fn start(options: &Options, fence: u64, shards: u8) -> Result<Self> {
        let OpenStore { lock, database, secret } = options.open_store()?;
        let (end_by, end_receiver) = mpsc::channel();
        let (outcome_sender, outcome) = mpsc::channel();
        std::thread::spawn(move || {
            // On Linux this applies to the calling thread and to those that it starts.
            _ = rustix::process::nice(NICENESS);
            let outcome = Store::new(database, fence, secret, shards).and_then(|store| run(store, &end_receiver));
            drop(lock);
            outcome_sender.send(outcome)
        });
        Ok(Self { end_by, outcome })
    }

    /// Fails if the store has failed.
    pub fn check(&self) -> Result<()> {
        match self.outcome.try_recv() {
            Err(TryRecvError::Empty) => Ok(()),
            outcome => outcome.context("the store's thread has ended")?,
        }
    }

    /// Ends the store, after giving the other shards up to `grace` to send their last changes.
    pub fn close(self, grace: Duration) -> Result<()> {
        _ = self.end_by.send(Instant::now() + grace);
        self.outcome.recv_timeout(grace + CLOSE_TIMEOUT).ok().context("the database did not take the last changes")?
    }
}

fn run(mut store: Store, end_by: &Receiver<Instant>) -> Result<()> {
    let (mut inbox, mut out) = Node::builder().name(STORE_NAME).draining().attach()?;
    let mut deadline = None;
    while deadline.is_none_or(|deadline| store.has_shards() && Instant::now() < deadline) {
        let pause = if store.is_busy() { BUSY_POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
        for event in &inbox.recv_until(Instant::now() + pause)? {
            store.handle(event);
        }
        store.poll(&mut out)?;
        out.flush();

        if let Ok(time) = end_by.try_recv() {
            deadline = Some(time);
        }
    }
    store.close()
}

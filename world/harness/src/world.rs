//! A whole world in simulated time.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use net64_node::{Inbox, Outbox};
use net64_testkit::Network;
use net64_world::client::Habits;
use net64_world::messages::{SHARD_PREFIX, STORE_NAME};
use net64_world::shard::{Character, Settings, Shard, Stats};
use net64_world::sim::{Body, Tick};
use net64_world::store::{Database, Spawn, Store};
use net64_world::wire::{Secret, Ticket};
use tempfile::TempDir;

use crate::client::{PORT, TestClient};
use crate::link::LinkProfile;

/// The seed of a test world's terrain.
pub const SEED: u64 = 64;

/// The tick at which a test world starts, so that every run crosses the point where ticks wrap.
const FIRST_TICK: Tick = Tick(u32::MAX - 500);

/// A shard or the store, with its attachment to the router.
pub struct TestNode<T> {
    pub inner: T,
    pub inbox: Inbox,
    pub out: Outbox,
    /// While this is set, the node reads nothing and runs no tick.
    pub is_frozen: bool,
}

pub struct TestWorld {
    pub now: Tick,
    /// The shards, by index, and behind them any that are being replaced. A dead one is `None`.
    pub shards: Vec<Option<TestNode<Shard>>>,
    pub store: Option<TestNode<Store>>,
    /// Why the last store that failed did so.
    pub store_error: Option<anyhow::Error>,
    pub clients: Vec<TestClient>,
    pub secret: Secret,
    /// The time that each shard took for the last tick, with its events.
    pub busy: Vec<Duration>,
    /// A hook that is called with `true` before each piece of a shard's work, and with `false` after it.
    pub around_shards: fn(bool),
    settings: Settings,
    spawn: Spawn,
    random: fastrand::Rng,
    /// This is dropped after the nodes, which would otherwise log that their router has gone.
    pub network: Network,
    folder: TempDir,
}

impl TestWorld {
    /// Makes a world, and starts its store and its shards.
    pub fn new(seed: u64, settings: Settings, spawn: Spawn) -> Self {
        let mut world = Self::before_start(seed, settings, spawn);
        world.start(None);
        world
    }

    /// Makes a world in which no node runs yet.
    pub fn before_start(seed: u64, settings: Settings, spawn: Spawn) -> Self {
        // The database is kept in memory where that can be had, since every login waits for a flush.
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        Self {
            network: Network::new(seed),
            now: FIRST_TICK,
            shards: (0..settings.shards).map(|_| None).collect(),
            store: None,
            store_error: None,
            clients: Vec::new(),
            secret: Secret::random(),
            busy: vec![Duration::ZERO; settings.shards.into()],
            around_shards: |_| {},
            settings,
            spawn,
            random: fastrand::Rng::with_seed(seed),
            folder,
        }
    }

    /// Returns the path of a file in the world's temporary folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts every node that is not running. With `journal`, each new shard records to that name plus its index.
    pub fn start(&mut self, journal: Option<&str>) {
        if self.store.is_none() {
            assert!(self.store_error.is_none(), "the store has failed: {:?}", self.store_error);
            self.start_store(Database::open(&self.path("world.db"), SEED, self.spawn).unwrap(), 0);
        }
        for index in 0..self.settings.shards {
            if self.shards[usize::from(index)].is_none() {
                let journal = journal.map(|name| File::create(self.path(&format!("{name}{index}"))).unwrap());
                let (inbox, out) = self.network.attach(|node| node.name(format!("{SHARD_PREFIX}{index}")).attach());
                let inner = Shard::new(Settings { index, ..self.settings }, journal);
                self.shards[usize::from(index)] = Some(TestNode { inner, inbox, out, is_frozen: false });
            }
        }
    }

    /// Starts an heir for a shard. Returns where in `shards` the predecessor is from now on, until it has been replaced.
    pub fn replace_shard(&mut self, index: u8) -> usize {
        let (inbox, mut out) =
            self.network.attach(|node| node.name(format!("{SHARD_PREFIX}{index}")).takeover().attach());
        let mut inner = Shard::new(Settings { index, ..self.settings }, None);
        inner.find_predecessor(&mut out);
        let predecessor = self.shards[usize::from(index)].replace(TestNode { inner, inbox, out, is_frozen: false });
        self.shards.push(predecessor);
        self.busy.push(Duration::ZERO);
        self.shards.len() - 1
    }

    /// Starts a store on this database, under this fence.
    pub fn start_store(&mut self, database: Database, fence: u64) {
        let (inbox, out) = self.network.attach(|node| node.name(STORE_NAME).draining().attach());
        let inner = Store::new(database, fence, self.secret.clone(), self.settings.shards).unwrap();
        self.store = Some(TestNode { inner, inbox, out, is_frozen: false });
    }

    /// Ends the store, if it runs. The messages that it has not read are lost, and so are the answers it has not sent.
    pub fn kill_store(&mut self) {
        if let Some(store) = self.store.take() {
            store.inner.close();
        }
    }

    /// Freezes or thaws the store, if it runs.
    pub fn set_store_frozen(&mut self, is_frozen: bool) {
        if let Some(store) = &mut self.store {
            store.is_frozen = is_frozen;
        }
    }

    /// Freezes or thaws a shard, if it runs.
    pub fn set_shard_frozen(&mut self, shard: usize, is_frozen: bool) {
        if let Some(node) = &mut self.shards[shard] {
            node.is_frozen = is_frozen;
        }
    }

    pub fn ticket(&self, name: &str) -> Ticket {
        self.secret.issue(name.parse().unwrap(), SystemTime::now() + Duration::from_secs(3600))
    }

    /// Adds a client that logs in as `name`, and returns its index. With `habits`, a bot plays it.
    pub fn join(&mut self, name: &str, habits: Option<Habits>, predicts: bool, link: LinkProfile) -> usize {
        self.add_client(self.ticket(name), habits, predicts, link)
    }

    /// Adds an idle client on a perfect link that logs in with this ticket, and returns its index.
    pub fn join_with_ticket(&mut self, ticket: Ticket) -> usize {
        self.add_client(ticket, None, false, LinkProfile::PERFECT)
    }

    fn add_client(&mut self, ticket: Ticket, habits: Option<Habits>, predicts: bool, link: LinkProfile) -> usize {
        self.clients.push(TestClient::new(ticket, self.network.client(), habits, predicts, link, self.random.u64(..)));
        self.clients.len() - 1
    }

    /// Adds bots, a few in each tick, and waits until all clients play.
    pub fn fill(&mut self, count: usize, link: LinkProfile, habits: impl Fn(usize) -> Habits) {
        for number in 0..count {
            self.join(&format!("bot{}", self.clients.len()), Some(habits(number)), false, link);
            if number % 50 == 49 || count < 200 {
                self.tick();
            }
        }
        self.until_all_play();
    }

    /// Gives a client a new session, as after a time-out.
    pub fn reconnect(&mut self, index: usize) {
        let ticket = self.ticket(&self.clients[index].name);
        self.clients[index].reconnect(ticket, self.network.client());
    }

    /// Has a client say goodbye, and removes it.
    pub fn log_out(&mut self, index: usize) {
        let mut client = self.clients.remove(index);
        let address = client.address;
        self.network.send(address, PORT, client.connection_mut().leave().expect("the client is in"));
    }

    /// Gives every client a new session, and waits until all play.
    pub fn reconnect_all(&mut self) {
        for index in 0..self.clients.len() {
            self.reconnect(index);
        }
        self.until_all_play();
    }

    /// Runs one tick of the clients, then of the shards, and then of the store.
    pub fn tick(&mut self) {
        self.now = self.now.plus(1);
        self.busy.fill(Duration::ZERO);
        self.tick_clients();
        self.network.advance(Tick::PERIOD);
        self.tick_shards();
        self.poll_store();
        self.network.advance(Duration::ZERO);
    }

    fn tick_clients(&mut self) {
        for index in 0..self.clients.len() {
            self.clients[index].tick(&mut self.network);
            if self.clients[index].should_reconnect() {
                self.reconnect(index);
            }

            // One tick's packets from a large crowd would fill an inbox, so the shards read some on the way.
            if index % 1024 == 1023 {
                self.network.advance(Duration::ZERO);
                for shard in 0..self.shards.len() {
                    self.run_shard(shard, None);
                }
            }
        }
    }

    fn tick_shards(&mut self) {
        // The shards go in another order each time, as they would on their own cores.
        let first = self.random.usize(..self.shards.len());
        for shard in (first..self.shards.len()).chain(0..first) {
            self.run_shard(shard, Some(self.now));

            // A real shard waits a moment for a fence, and that usually comes in time.
            let expects_fence = self.shards[shard].as_ref().is_some_and(|node| node.inner.expects_fence());
            if expects_fence && self.random.u32(..10) > 0 {
                self.run_shard(shard, None);
            }
        }
    }

    /// Has a shard handle its events, and then run `tick` if there is one. A shard that fails is dead.
    fn run_shard(&mut self, shard: usize, tick: Option<Tick>) {
        let Some(TestNode { inner, inbox, out, is_frozen: false }) = &mut self.shards[shard] else { return };
        (self.around_shards)(true);
        let start = Instant::now();

        let outcome = inbox.try_recv().unwrap().iter().try_for_each(|event| inner.handle(event, out));
        let has_ended = inner.is_replaced() && inner.save_all(out);
        if outcome.is_ok()
            && !inner.is_replaced()
            && let Some(now) = tick
        {
            inner.tick(now, SystemTime::now(), out);
        }
        out.flush();

        self.busy[shard] += start.elapsed();
        (self.around_shards)(false);
        if outcome.is_err() || has_ended {
            self.shards[shard] = None;
        }
        self.network.advance(Duration::ZERO);
    }

    fn poll_store(&mut self) {
        let Some(TestNode { inner, inbox, out, is_frozen: false }) = &mut self.store else { return };
        for event in &inbox.try_recv().unwrap() {
            inner.handle(event);
        }
        inner.wait_for_database();
        let outcome = inner.poll(out);
        out.flush();
        if let Err(error) = outcome {
            self.store_error = Some(error);
            self.kill_store();
        }
    }

    /// Runs the world for so many seconds of simulated time.
    pub fn run(&mut self, seconds: f64) {
        self.run_ticks((seconds * f64::from(Tick::RATE)) as u32);
    }

    pub fn run_ticks(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.tick();
        }
    }

    /// Runs the world for so many seconds, and returns how much the shards' counters have grown in all.
    pub fn measure(&mut self, seconds: f64) -> Stats {
        let before = self.stats();
        self.run(seconds);
        self.stats().since(&before)
    }

    /// Runs the world until a condition holds.
    ///
    /// # Panics
    ///
    /// Panics if that takes more than a minute of simulated time.
    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        for _ in 0..60 * Tick::RATE {
            if holds(self) {
                return;
            }
            self.tick();
        }
        panic!("waited in vain for {what}; the store's error is {:?}", self.store_error);
    }

    #[track_caller]
    pub fn until_all_play(&mut self) {
        self.until("all to play", |world| world.clients.iter().all(|client| client.character().is_some()));
    }

    pub fn living_shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().flatten().map(|node| &node.inner)
    }

    /// Returns the characters that any shard simulates. One that is in the middle of a hand-off is left out.
    pub fn characters(&self) -> impl Iterator<Item = Character<'_>> {
        self.living_shards().flat_map(Shard::characters)
    }

    /// Returns a character's body as its shard has it.
    pub fn true_body(&self, character: u32) -> Option<Body> {
        self.characters().find(|other| other.id == character).map(|found| found.body)
    }

    /// Returns the counters of the living shards, added up.
    pub fn stats(&self) -> Stats {
        let mut total = Stats::default();
        for stats in self.living_shards().map(Shard::stats) {
            total.snapshots += stats.snapshots;
            total.bytes += stats.bytes;
            total.in_view += stats.in_view;
            total.updates += stats.updates;
            total.update_bytes += stats.update_bytes;
            total.hand_offs += stats.hand_offs;
            total.hits += stats.hits;
            total.lost_inputs += stats.lost_inputs;
        }
        total
    }
}

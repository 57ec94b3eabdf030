//! What an earlier release stored must open whole. Each folder in `../fixtures/` says how its files were made.

use std::fs;
use std::path::{Path, PathBuf};

use glam::{DQuat, DVec3};
use net64_node::Event;
use net64_world::messages::{self, FromStore, STORE_NAME, ToStore};
use net64_world::sim::journal::{self, Replay};
use net64_world::sim::{Kind, Mode, Terrain};
use net64_world::store::{Database, Store};
use net64_world::wire::{DisconnectReason, Secret, Ticket};
use net64_world_harness::TestWorld;

use crate::postgres::PostgresServer;
use crate::{settings, spawn};

const SEED: u64 = 16_045_690_984_503_098_046;

/// The seed that is proposed when the world is opened. It applies only to a new world, so it must be ignored.
const OTHER_SEED: u64 = 1;

struct SavedCharacter {
    id: u32,
    name: &'static str,
    position: [f64; 3],
    velocity: [f64; 3],
    orientation: [f64; 4],
    is_flying: bool,
    items: &'static [u32],
}

const ADA: SavedCharacter = SavedCharacter {
    id: 1,
    name: "ada",
    position: [6378169.7138671875, -0.086669921875, 0.100341796875],
    velocity: [0.0; 3],
    orientation: [0.30759, 0.63670, 0.30759, 0.63670],
    is_flying: false,
    items: &[3],
};

const GRACE: SavedCharacter = SavedCharacter {
    id: 2,
    name: "grace",
    position: [6378194.66796875, -25.13623046875, 8.64599609375],
    velocity: [17.982177734375, -19.92919921875, 4.92578125],
    orientation: [0.49458, -0.39235, 0.41728, -0.65371],
    is_flying: true,
    items: &[1, 4, 5, 6],
};

const LINUS: SavedCharacter = SavedCharacter {
    id: 3,
    name: "Linus_2-b",
    position: [6378169.545166016, 17.797607421875, -2.923583984375],
    velocity: [0.0; 3],
    orientation: [0.50212, 0.49787, 0.50212, 0.49787],
    is_flying: false,
    items: &[7, 9],
};

/// The items on the ground, by number, with their positions in centimetres.
const PLACED_ITEMS: [(u32, [i64; 3]); 2] = [(2, [637_816_971, -9, 10]), (8, [637_816_955, 1780, -292])];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/schema-1").join(name)
}

fn read_fixture(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

#[test]
fn a_world_of_schema_1_opens_whole_from_sqlite() {
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("world.db");
    fs::copy(fixture("world.db"), &path).unwrap();

    let database = Database::open(&path, OTHER_SEED, spawn(1.0)).unwrap();
    assert_is_whole(database, 0, Secret::from_hex(&read_fixture("secret")).unwrap());
}

#[test]
fn a_world_of_schema_1_opens_whole_from_postgresql() {
    let server = PostgresServer::restore(&read_fixture("postgres.sql"));
    let warn = |error: &anyhow::Error| panic!("{error:#}");
    let connect = || Database::connect(&server.url(), OTHER_SEED, spawn(1.0), &Secret::random(), warn).unwrap();

    let (database, secret) = connect();
    assert_eq!(secret.to_hex(), read_fixture("secret").trim());
    let error = Store::new(database, 6, secret, 2).err().expect("the saved fence, 7, keeps a store with 6 out");
    assert!(format!("{error:#}").contains("a higher fence"), "{error:#}");

    let (database, secret) = connect();
    assert_is_whole(database, 7, secret);
}

#[test]
fn journals_of_version_1_replay_to_their_recorded_states() {
    let replay = |name| journal::replay(&fs::read(fixture(name)).unwrap()[..]).unwrap();
    let whole = |inputs, last_hash| Replay { ticks: 458, inputs, hashes: 8, last_hash, is_cut_off: false };
    assert_eq!(replay("shard-0.journal"), whole(260, 0x7828_be08_423c_85cc));
    assert_eq!(replay("shard-1.journal"), whole(1023, 0x72bd_4c43_2dc4_f93f));
}

/// Runs the saved world under the store's `fence`, and checks all that it holds as shards and players see it.
fn assert_is_whole(database: Database, fence: u64, secret: Secret) {
    let mut world = TestWorld::before_start(1, settings(2), spawn(1.0));
    world.secret = secret;
    world.start_store(database, fence);

    for (shard, saved_mark) in [(0, 0), (1, 9)] {
        assert!(matches!(answer_to_hello(&mut world, shard, 4), FromStore::Superseded));
        let answer = answer_to_hello(&mut world, shard, 5);
        assert!(matches!(answer, FromStore::Welcome { seed: SEED, mark, .. } if mark == saved_mark));
    }
    world.start(None);

    let spent = log_in(&mut world, read_fixture("ada.ticket").parse().unwrap());
    assert_eq!(world.clients[spent].connection().disconnect_reason, Some(DisconnectReason::Spent));

    assert_resumes(&mut world, &GRACE, read_fixture("grace.ticket").parse().unwrap());
    for saved in [ADA, LINUS] {
        let ticket = world.ticket(saved.name);
        assert_resumes(&mut world, &saved, ticket);
        // The terrain is not stored, so it is whole only if the seed still gives the same hills.
        assert!(Terrain { seed: SEED }.footing(saved.position.into()).clearance.abs() < 0.001);
    }

    // A new character and its items get the next numbers.
    let ticket = world.ticket("new");
    let new = log_in(&mut world, ticket);
    assert_eq!(world.clients[new].character(), Some(4));
    assert_eq!(inventory(&world, new), [10, 11, 12]);

    world.run(2.0);
    let mut placed = Vec::new();
    for (id, sample) in world.clients[new].connection().entities().filter(|(id, _)| id.kind() == Kind::Item) {
        placed.push((id.number(), (sample.position() * 100.0).round().as_i64vec3().to_array()));
    }
    placed.sort();
    assert_eq!(placed, PLACED_ITEMS);
}

/// Says hello to the store as a shard would, and returns the store's last word in answer.
fn answer_to_hello(world: &mut TestWorld, shard: u8, fence: u64) -> FromStore {
    let (mut inbox, mut out) = world.network.attach(|node| node.draining().attach());
    let store = out.find(STORE_NAME).unwrap();
    assert!(messages::send_one(store, &ToStore::Hello { shard, shards: 2, fence: Some(fence) }, &mut out));
    out.flush();
    world.run(0.1);

    let mut answers = Vec::new();
    for event in &inbox.try_recv().unwrap() {
        if let Event::Message { payload, .. } = event {
            answers.extend(messages::decode::<FromStore>(payload));
        }
    }
    answers.pop().expect("the store answers")
}

/// Presents a ticket, and returns the client's index as soon as it has its first snapshot or has been turned away.
fn log_in(world: &mut TestWorld, ticket: Ticket) -> usize {
    let client = world.join_with_ticket(ticket);
    world.until("an answer to the login", |world| {
        let connection = world.clients[client].connection();
        connection.welcome.is_some() || connection.disconnect_reason.is_some()
    });
    client
}

fn inventory(world: &TestWorld, client: usize) -> Vec<u32> {
    world.clients[client].connection().inventory.iter().map(|item| item.0).collect()
}

fn assert_resumes(world: &mut TestWorld, saved: &SavedCharacter, ticket: Ticket) {
    let client = log_in(world, ticket);
    let welcome = world.clients[client].connection().welcome.expect("the ticket is good");
    assert_eq!(welcome.character, saved.id);
    assert_eq!(welcome.seed, SEED);

    let body = world.clients[client].body();
    assert_eq!(body.position(), DVec3::from(saved.position));
    assert_eq!(body.velocity(), DVec3::from(saved.velocity));
    assert!(body.orientation().abs_diff_eq(DQuat::from_array(saved.orientation), 1e-4), "{body:?}");
    assert_eq!(body.mode() == Mode::Flying, saved.is_flying);
    assert_eq!(inventory(world, client), saved.items);
}

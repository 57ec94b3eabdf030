//! What an earlier release stored must open whole. Each folder in `../fixtures/` says how its files were made.

use std::fs;
use std::path::{Path, PathBuf};

use glam::{DQuat, DVec3};
use net64_world::messages::{Epoch, FromStore, Profile, ToStore};
use net64_world::sim::journal::{self, Replay};
use net64_world::sim::{Body, Kind, Mode, Terrain};
use net64_world::store::{Database, Fault, Store};
use net64_world::wire::{DisconnectReason, Secret, Ticket};
use net64_world_harness::{PostgresServer, ScriptedShard, TestWorld};

use crate::{settings, spawn};

const VERSIONS: [u8; 2] = [1, 2];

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

fn fixture(version: u8, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/schema-{version}/{name}"))
}

/// Reads a secret or a ticket. Every version of the world has the same ones.
fn read_fixture(name: &str) -> String {
    fs::read_to_string(fixture(1, name)).unwrap()
}

#[test]
fn a_world_of_each_schema_opens_whole_from_sqlite() {
    for version in VERSIONS {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("world.db");
        fs::copy(fixture(version, "world.db"), &path).unwrap();
        let open = || Database::open(&path, OTHER_SEED, spawn(1.0)).unwrap();

        // The first opening migrates the world, and the second must find nothing to do.
        drop(open());
        assert_is_whole(version, open(), 0, Secret::from_hex(&read_fixture("secret")).unwrap());
    }
}

#[test]
fn a_world_of_each_schema_opens_whole_from_postgresql() {
    let server = PostgresServer::start();
    for version in VERSIONS {
        let dump = fs::read_to_string(fixture(version, "postgres.sql")).unwrap();
        server.client().batch_execute(&format!("DROP SCHEMA IF EXISTS net64_world CASCADE; {dump}")).unwrap();
        let connect = || Database::connect(&server.url(), OTHER_SEED, spawn(1.0), &Secret::random()).unwrap();

        let (database, secret) = connect();
        assert_eq!(secret.to_hex(), read_fixture("secret").trim());
        let error = Store::new(database, 6, secret, 2).err().expect("the saved fence, 7, keeps a store with 6 out");
        assert_eq!(Fault::of(&error), Fault::Superseded, "{error:#}");

        let (database, secret) = connect();
        assert_is_whole(version, database, 7, secret);
    }
}

#[test]
fn journals_of_version_1_replay_to_their_recorded_states() {
    let replay = |name| journal::replay(&fs::read(fixture(1, name)).unwrap()[..]).unwrap();
    let whole = |inputs, last_hash| Replay { ticks: 458, inputs, hashes: 8, last_hash, is_cut_off: false };
    assert_eq!(replay("shard-0.journal"), whole(260, 0x7828_be08_423c_85cc));
    assert_eq!(replay("shard-1.journal"), whole(1023, 0x72bd_4c43_2dc4_f93f));
}

/// Runs the saved world under the store's `fence`, and checks all that it holds as shards and players see it.
fn assert_is_whole(version: u8, database: Database, fence: u64, secret: Secret) {
    let mut world = TestWorld::before_start(1, settings(2), spawn(1.0));
    world.secret = secret;
    world.start_store(database, fence);

    for (shard, saved_mark) in [(0, u64::from(version == 2)), (1, 9)] {
        assert!(matches!(ScriptedShard::greet(&mut world, shard, Some(4)).1, FromStore::Superseded));
        let (_, answer) = ScriptedShard::greet(&mut world, shard, Some(5));
        assert!(matches!(answer, FromStore::Welcome { seed: SEED, mark, .. } if mark == saved_mark));
    }
    if version == 2 {
        assert_grace_is_still_in_play(&mut world);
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

/// Checks that `grace` has kept her epoch, and the shards that may have her.
fn assert_grace_is_still_in_play(world: &mut TestWorld) {
    let mut shards = [0, 1].map(|shard| ScriptedShard::greet(world, shard, Some(5)).0);
    let before_hand_off = Epoch { logins: 1, hand_offs: 0 };
    shards[0].save(world, &[Profile { character: GRACE.id, epoch: before_hand_off, shards: 0, body: Body::default() }]);

    shards[0].send(&ToStore::Login { session: 1, token: world.ticket(GRACE.name).token });
    for shard in &mut shards {
        shard.collect(world, 1, |message| matches!(message, FromStore::Evict { character: 2, login: 1 }).then_some(()));
    }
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

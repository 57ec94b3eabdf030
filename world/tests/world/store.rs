//! The store on its own, in both databases, with scripted shards.

use std::io::Read;
use std::net::TcpListener;
use std::time::Duration;

use glam::DVec3;
use net64_world::messages::{Epoch, FromStore, Profile, ToStore};
use net64_world::sim::Body;
use net64_world::space::ChunkId;
use net64_world::store::{Database, Fault};
use net64_world::wire::Secret;
use net64_world_harness::{DelayingProxy, PostgresServer, SEED, ScriptedShard, TestWorld};

use crate::{settings, spawn};

fn connect(world: &TestWorld, url: &str) -> Database {
    Database::connect(url, SEED, spawn(100.0), &world.secret).unwrap().0
}

/// Makes a world of two shards in which only the store runs, on PostgreSQL.
fn store_on(url: &str) -> TestWorld {
    let mut world = TestWorld::before_start(1, settings(2), spawn(100.0));
    world.start_store(connect(&world, url), 0);
    world
}

fn moved(profile: Profile, metres: f64) -> Profile {
    let Profile { body, .. } = profile;
    let position = body.position() + DVec3::Y * metres;
    Profile { body: Body::new(position, body.velocity(), body.orientation(), body.mode()), ..profile }
}

#[test]
fn an_older_profile_never_overwrites_a_newer_one_in_sqlite() {
    check_that_older_profiles_lose(|world| Database::open(&world.path("world.db"), SEED, spawn(100.0)).unwrap());
}

#[test]
fn an_older_profile_never_overwrites_a_newer_one_in_postgresql() {
    let server = PostgresServer::start();
    check_that_older_profiles_lose(|world| connect(world, &server.url()));
}

fn check_that_older_profiles_lose(open: impl Fn(&TestWorld) -> Database) {
    let mut world = TestWorld::before_start(1, settings(2), spawn(100.0));
    let restart = |world: &mut TestWorld| {
        world.kill_store();
        world.run(0.1);
        world.start_store(open(world), 0);
        [0, 1].map(|shard| ScriptedShard::greet(world, shard, None).0)
    };
    let [mut giver, mut taker] = restart(&mut world);
    let first = giver.log_in(&mut world, &["ada".to_owned()])[0];
    let logout = |epoch: Epoch, metres| Profile { epoch, shards: 0, ..moved(first, metres) };

    // The giver's last save comes late: with the taker's, after it, and to the next store.
    let newer = logout(first.epoch.when_taken(), 20.0);
    let older = moved(first, 10.0);
    taker.save(&mut world, &[newer, older]);
    giver.save(&mut world, &[older]);
    let [mut giver, mut taker] = restart(&mut world);
    giver.save(&mut world, &[older]);
    let second = taker.log_in(&mut world, &["ada".to_owned()])[0];
    assert_eq!(second.body.position(), newer.body.position());

    // No save of the first login counts during the second, however many hand-offs it had.
    let newest = logout(second.epoch, 30.0);
    taker.save(&mut world, &[logout(second.epoch, 25.0), newest]);
    giver.save(&mut world, &[logout(first.epoch.when_stayed(), 40.0)]);
    assert_eq!(taker.log_in(&mut world, &["ada".to_owned()])[0].body.position(), newest.body.position());
}

#[test]
fn five_thousand_players_take_few_round_trips_to_log_in_to_be_saved_and_to_load_their_chunks() {
    const PLAYERS: usize = 5000;
    let server = PostgresServer::start();
    let proxy = DelayingProxy::start(server.port, Duration::from_millis(2));
    let mut world = store_on(&PostgresServer::url_at(proxy.port));
    let (mut shard, _) = ScriptedShard::greet(&mut world, 0, None);
    let mut counted = proxy.round_trips();
    let mut round_trips = || proxy.round_trips() - std::mem::replace(&mut counted, proxy.round_trips());

    let names: Vec<_> = (0..PLAYERS).map(|number| format!("p{number}")).collect();
    let profiles = shard.log_in(&mut world, &names);
    let for_logins = round_trips();

    // The first save prepares a statement.
    shard.save(&mut world, &profiles[..1]);
    round_trips();
    let profiles: Vec<_> = profiles.into_iter().map(|profile| moved(profile, 1000.0)).collect();
    shard.save(&mut world, &profiles);
    let for_saves = round_trips();

    for chunk in 0..PLAYERS as u64 {
        shard.send(&ToStore::Load(ChunkId(chunk)));
    }
    shard.collect(&mut world, PLAYERS, |message| matches!(message, FromStore::Loaded { .. }).then_some(()));
    let for_chunks = round_trips();

    // A long request can overlap the start of its answer, and then counts more than once.
    assert!(for_logins < 200 && for_saves < 10 && for_chunks < 20, "{for_logins}, {for_saves}, {for_chunks}");
    assert_eq!(server.count("SELECT count(*) FROM net64_world.characters WHERE y > 800"), PLAYERS as i64);
    assert_eq!(server.count("SELECT count(*) FROM net64_world.items"), 3 * PLAYERS as i64);
}

#[test]
fn a_login_gets_in_though_the_answer_to_its_commit_was_lost() {
    let server = PostgresServer::start();
    let proxy = DelayingProxy::start(server.port, Duration::ZERO);
    let mut world = store_on(&PostgresServer::url_at(proxy.port));
    let (mut shard, _) = ScriptedShard::greet(&mut world, 0, None);

    // The second try finds the token spent, and the character on the shard that never heard of it.
    proxy.lose_next_commit();
    shard.send(&ToStore::Login { session: 1, token: world.ticket("ada").token });
    let answer = shard.collect(&mut world, 1, |message| (!matches!(message, FromStore::Failing)).then_some(message));
    assert!(matches!(answer[..], [FromStore::Evict { character: 1, login: 1 }]));

    shard.send(&ToStore::Evicted { character: 1, login: 1 });
    let answers = shard.collect(&mut world, 2, Some);
    assert!(matches!(&answers[1], FromStore::Admit { session: 1, items, .. } if items.len() == 3));
    assert_eq!(server.count("SELECT count(*) FROM net64_world.items"), 3);
}

#[test]
fn a_server_that_accepts_and_never_answers_is_given_up_after_connect_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("{} connect_timeout=1", PostgresServer::url_at(listener.local_addr().unwrap().port()));
    let error = Database::connect(&url, SEED, spawn(1.0), &Secret::random()).err().unwrap();
    assert_eq!(Fault::of(&error), Fault::Temporary);
    assert!(format!("{error:#}").contains("the server has not answered in 1s"), "{error:#}");

    // The connection has been closed, so a store that keeps trying uses up nothing.
    let (mut connection, _) = listener.accept().unwrap();
    connection.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    connection.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_fault_that_may_pass_is_waited_out_and_one_that_cannot_ends_the_store() {
    let server = PostgresServer::start();
    let mut world = store_on(&server.url());
    world.start(None);
    world.join_with_ticket(world.ticket("ada"));
    world.until_all_play();
    let failure = |world: &TestWorld| world.store.as_ref().unwrap().inner.failure().map(str::to_owned);

    let end_others = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                      WHERE pid != pg_backend_pid() AND backend_type = 'client backend'";
    let read_only = format!("ALTER DATABASE postgres SET default_transaction_read_only = on; {end_others}");
    let mut admin = server.client();
    for (break_it, reason, mend_it) in [
        ("BEGIN; LOCK TABLE net64_world.shards", "lock timeout", "ROLLBACK"),
        (&read_only, "read-only", "ALTER DATABASE postgres RESET ALL"),
    ] {
        admin.batch_execute(break_it).unwrap();
        world.until(reason, |world| failure(world).is_some_and(|failure| failure.contains(reason)));
        world.run_ticks(2);
        assert!(world.living_shards().all(|shard| shard.save_problem().is_some()));

        admin.batch_execute(mend_it).unwrap();
        world.until("saving to work", |world| world.living_shards().all(|shard| shard.save_problem().is_none()));
        assert_eq!(failure(&world), None);
    }

    admin.batch_execute("DROP TABLE net64_world.shards").unwrap();
    world.until("the store to give up", |world| world.store.is_none());
    let error = world.store_error.take().unwrap();
    assert_eq!(Fault::of(&error), Fault::Permanent);
    assert!(format!("{error:#}").contains("\"shards\" does not exist"), "{error:#}");

    let fault_of = |url: &str| Fault::of(&Database::connect(url, SEED, spawn(1.0), &world.secret).err().unwrap());
    assert_eq!(fault_of(&format!("{} dbname=missing", server.url())), Fault::Permanent);
    assert_eq!(fault_of(&format!("{} user=missing", server.url())), Fault::Permanent);
    server.stop();
    assert_eq!(fault_of(&server.url()), Fault::Temporary);
}

//! The world while it cannot save: with its database locked, its disk full, and its processes stopped or dead.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use net64_e2e::{succeed, until};
use net64_testbed::{Process, privileged};
use net64_world::wire::Command as PlayerCommand;
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;

use crate::folder::WorldFolder;
use crate::party::Party;

const FLAGS: &str = "--shards 2 --spread 5 --save-interval 2s";

/// Takes the database's write lock, until the connection is dropped.
fn lock_database(folder: &WorldFolder) -> rusqlite::Connection {
    let database = folder.database();
    // The store takes the lock many times a second, and may win it for a while.
    until("the lock", || database.execute_batch("BEGIN IMMEDIATE").is_ok());
    database
}

/// Starts a world with a party that is walking about and moving items.
fn start<'a>(folder: &'a WorldFolder, flags: &str) -> (Process, Party<'a>) {
    let world = folder.serve(flags);
    let mut party = Party::new(folder);
    party.wait_until_each_item_is_in_one_place();
    party.play_until("the world to be ready", |_| folder.is_ready());
    party.set_busy(Some(1));
    let before = party.places();
    party.play_until("items to move", |party| party.places() != before);
    (world, party)
}

/// Plays through an outage that has begun, until `end_outage` ends it. The log must have said `reason`.
fn play_through_outage(world: &Process, party: &mut Party<'_>, reason: &str, end_outage: impl FnOnce()) {
    let folder = party.folder;
    let reconnections = |party: &Party<'_>| Vec::from_iter(party.players.iter().map(|player| player.reconnections));
    let reconnections_before = reconnections(party);
    party.play_until("the log to say why", |_| world.output().contains(reason));
    party.wait_for_lasting_pause();
    party.play_until("the world not to be ready", |_| !folder.is_ready());
    assert!(world.output().contains("shard 1 cannot save, and is not ready"), "{}", world.output());

    // Nothing more is confirmed, and a player who logs out now is saved all the same.
    party.set_busy(None);
    let places = party.places();
    let bodies = party.bodies();
    for player in &mut party.players {
        if let Some(&item) = player.connection.inventory.first() {
            player.connection.command(PlayerCommand::Place(item));
        }
    }
    party.wait_for_lasting_pause();
    assert_eq!(party.places(), places);
    assert_eq!(party.bodies(), bodies);
    let leaver = party.log_out_last();
    party.play_until("the player to be gone", |_| folder.status().sessions.accepted < Party::SIZE as u32);

    end_outage();
    party.play_until("the world to be ready", |_| folder.is_ready());
    party.play_until("the player who left to be saved", |_| {
        let [x, y, z] = leaver.body.position().to_array();
        let character = leaver.welcome.unwrap().character;
        let is_there = format!("abs(x - {x}) + abs(y - {y}) + abs(z - {z}) < 1e-6");
        folder.query_number(&format!("SELECT {is_there} FROM characters WHERE id = {character}")) == 1
    });
    assert!(reconnections_before.starts_with(&reconnections(party)), "{}", world.output());

    party.add_player();
    party.wait_until_each_item_is_in_one_place();
    let mut kept = leaver.inventory.to_vec();
    kept.sort();
    assert_eq!(party.places()[Party::SIZE - 1], kept);
}

/// Stops the world, and returns its exit code.
fn stop(world: &Process) -> Option<i32> {
    world.signal(Signal::TERM);
    world.wait_for_exit().unwrap().code()
}

#[test]
fn a_locked_database_pauses_play_and_loses_none() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    let lock = lock_database(&folder);
    play_through_outage(&world, &mut party, "cannot save, and keeps trying: database is locked", || drop(lock));
    assert!(world.output().contains("the store saves again"), "{}", world.output());
    assert_eq!(stop(&world), Some(0), "{}", world.output());
}

#[test]
fn a_stopped_store_pauses_play_and_loses_none() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    folder.signal_node("world-store", Signal::STOP);
    play_through_outage(&world, &mut party, "does not answer", || folder.signal_node("world-store", Signal::CONT));
    assert_eq!(stop(&world), Some(0), "{}", world.output());
}

#[test]
fn a_dead_store_pauses_play_and_the_next_loses_none() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    // The lock keeps the next store from taking over.
    let lock = lock_database(&folder);
    folder.signal_node("world-store", Signal::KILL);
    play_through_outage(&world, &mut party, "there is no store", || drop(lock));
    assert_eq!(stop(&world), Some(0), "{}", world.output());
}

#[test]
fn a_full_disk_pauses_play_and_loses_only_the_journals() {
    if !privileged("a file system of its own") {
        return;
    }
    let folder = WorldFolder::new();
    with_private_mounts(|| {
        let disk = folder.path("world-data");
        fs::create_dir(&disk).unwrap();
        succeed(Command::new("mount").args(["-t", "tmpfs", "-o", "size=8m", "none"]).arg(&disk));
        let (world, mut party) = start(&folder, &format!("{FLAGS} --record world-data/journals"));

        // SQLite needs no new room while it can reuse that of its log.
        party.play_until("the log to be emptied", |_| folder.query_number("PRAGMA wal_checkpoint(TRUNCATE)") == 0);
        let mut filler = File::create(disk.join("filler")).unwrap();
        while filler.write_all(&[1; 4096]).is_ok() {}

        party.play_until("a journal to fail", |_| world.output().contains("cannot write its journal"));
        play_through_outage(&world, &mut party, "disk is full", || filler.set_len(0).unwrap());
        assert_eq!(stop(&world), Some(1), "{}", world.output());
        assert!(!world.output().contains("lost its last play"), "{}", world.output());
    });
}

/// Runs `work` on a thread whose mounts only it and its children see.
#[allow(unsafe_code)]
fn with_private_mounts(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: only unsharing the descriptor table is hazardous, and this leaves it shared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
            succeed(Command::new("mount").args(["--make-rprivate", "/"]));
            work();
        });
    });
}

#[test]
fn a_world_that_is_stopped_while_it_cannot_save_says_so_and_fails() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    let _lock = lock_database(&folder);
    party.wait_for_lasting_pause();
    assert_eq!(stop(&world), Some(1), "{}", world.output());
    assert!(world.output().contains("has lost its last play: the database takes no writes"), "{}", world.output());
}

#[test]
fn a_world_that_is_stopping_waits_for_its_database_and_loses_nothing() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    let lock = lock_database(&folder);
    party.wait_for_lasting_pause();
    world.signal(Signal::TERM);
    world.wait_for_output("waits for the store").unwrap();
    drop(lock);
    assert!(world.wait_for_exit().unwrap().success(), "{}", world.output());

    let places = party.places();
    let _world = folder.serve(FLAGS);
    let mut party = Party::new(&folder);
    party.wait_until_each_item_is_in_one_place();
    assert_eq!(party.places(), places);
}

#[test]
fn a_world_whose_shard_lost_play_fails_though_that_shard_was_started_again() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    folder.signal_node("world-shard-1", Signal::KILL);
    party.play_until("the death", |_| world.output().contains("starting it again"));
    party.play_until("both shards to be ready", |_| folder.answers("/ready?nodes=2"));
    assert_eq!(stop(&world), Some(128 + 9), "{}", world.output());
    assert!(world.output().contains("node 1 has failed during this run"), "{}", world.output());
}

#[test]
fn sigterm_to_every_process_at_once_loses_nothing() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, FLAGS);
    // The lock makes sure that the last saves come after the router has had its signal.
    let lock = lock_database(&folder);
    party.wait_for_lasting_pause();
    for pid in folder.pids().into_iter().chain([world.pid()]) {
        _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::TERM);
    }
    world.wait_for_output("waits for the store").unwrap();
    drop(lock);
    assert_stops_with_all_logged_out(&world, &folder);
}

#[test]
fn a_first_shard_without_players_keeps_a_store_running_for_the_last_saves_of_the_others() {
    let folder = WorldFolder::new();
    let (world, mut party) = start(&folder, &format!("{FLAGS} --spawn -0.003,0.003"));
    assert_eq!(folder.query_number("SELECT count(*) FROM characters WHERE shards & 2"), Party::SIZE as i64);
    let lock = lock_database(&folder);
    folder.signal_node("world-store", Signal::KILL);
    party.wait_for_lasting_pause();
    world.signal(Signal::TERM);
    until("the first shard to end", || folder.status().nodes.iter().all(|node| node.name != "world-shard-0"));
    drop(lock);
    assert_stops_with_all_logged_out(&world, &folder);
}

/// Checks that a world exits with 0 and has made its last save, which logs every player out.
#[track_caller]
fn assert_stops_with_all_logged_out(world: &Process, folder: &WorldFolder) {
    assert_eq!(world.wait_for_exit().unwrap().code(), Some(0), "{}", world.output());
    assert_eq!(folder.query_number("SELECT count(*) FROM characters WHERE shards = 0"), Party::SIZE as i64);
}

#[test]
fn a_database_that_is_deleted_ends_the_world() {
    std::thread::scope(|scope| {
        for name in ["world-data/world.db", "world-data/world.db-wal"] {
            scope.spawn(move || {
                let folder = WorldFolder::new();
                let world = folder.serve("--shards 1");
                until("the shard to be ready", || folder.answers("/ready?nodes=1"));
                fs::remove_file(folder.path(name)).unwrap();
                assert_eq!(world.wait_for_exit().unwrap().code(), Some(78), "{}", world.output());
                assert!(world.output().contains(&format!("{name} has been deleted")), "{}", world.output());
            });
        }
    });
}

#[test]
fn a_fault_that_cannot_pass_ends_the_world_with_a_status_of_its_own() {
    let folder = WorldFolder::new();
    let world = folder.serve("--shards 1");
    until("the shard to be ready", || folder.answers("/ready?nodes=1"));
    lock_database(&folder).execute_batch("DROP TABLE shards; COMMIT").unwrap();
    assert_eq!(world.wait_for_exit().unwrap().code(), Some(78), "{}", world.output());
    assert!(world.output().contains("trying again cannot help"), "{}", world.output());
    assert!(world.output().contains("no such table: shards"), "{}", world.output());
}

#[test]
fn players_log_in_and_are_saved_while_the_first_shard_is_stopped() {
    let folder = WorldFolder::new();
    let world = folder.serve_with(FLAGS, "--stall-timeout 500ms");
    until("both shards to be ready", || folder.answers("/ready?nodes=2"));
    folder.signal_node("world-shard-0", Signal::STOP);

    let mut party = Party::new(&folder);
    party.play_until("all to be in", |party| party.players.iter().all(|player| player.connection.welcome.is_some()));
    let spawned_at = folder.query_number("SELECT CAST(1000 * sum(y) AS INTEGER) FROM characters");
    party.set_busy(Some(1));
    party.play_until("a save", |_| {
        folder.query_number("SELECT CAST(1000 * sum(y) AS INTEGER) FROM characters") != spawned_at
    });
    assert_eq!(stop(&world), Some(0), "{}", world.output());
}

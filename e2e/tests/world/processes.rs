//! The commands, with the real router, real sockets and SQLite on a real disk.

use std::time::Duration;

use net64_e2e::{assert_fails_saying, until};
use net64_testbed::wait_until;
use net64_world::sim::ItemId;
use rustix::process::{Pid, Signal};

use crate::folder::WorldFolder;
use crate::party::{Party, Player};

#[test]
fn bots_fill_a_world_whose_journals_replay_and_which_stops_with_all_saved() {
    let folder = WorldFolder::new();
    let world = folder.serve("--shards 2 --spread 20 --save-interval 1h --record journals --report 500ms");
    let bots = folder.bots("20 --roam 60 --actions 120");
    let has_crossings =
        |line: &str| line.contains("in_view=") && !line.contains("in_view=0") && !line.ends_with("hand_offs=0");

    until("some play", || world.output().lines().filter(|line| has_crossings(line)).count() > 5);
    world.signal(Signal::TERM);
    assert!(world.wait_for_exit().unwrap().success());
    bots.signal(Signal::INT);
    assert!(bots.wait_for_exit().unwrap().success(), "{}", bots.output());
    assert!(bots.output().contains("unreadable=0"), "{}", bots.output());

    assert_eq!(["PRAGMA user_version", "SELECT count(*) FROM items"].map(|query| folder.query_number(query)), [2, 60]);
    assert!(folder.query_number("SELECT count(*) FROM characters WHERE is_flying") == 10);
    assert!(folder.query_number("SELECT count(chunk) FROM items") > 0);
    let journals: Vec<_> = folder.path("journals").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(journals.len(), 2, "{}", world.output());

    for journal in journals {
        folder.spawn(&format!("replay {}", journal.display())).wait_for_output("hashes are the same").unwrap();
    }
}

#[test]
fn a_deploy_and_a_sigterm_replace_shards_and_log_nobody_out() {
    let folder = WorldFolder::new();
    let world = folder.serve("--shards 2 --spread 20");
    let bots = folder.bots("30 --roam 60");
    until("all to play", || folder.status().sessions.accepted == 30);

    let old = folder.pids();
    let deploy = net64_testbed::Process::spawn(folder.command(net64_e2e::programs::net64(), "deploy")).unwrap();
    assert!(deploy.wait_for_exit().unwrap().success(), "{}\n{}", deploy.output(), world.output());
    let deployed = folder.pids();
    assert_eq!(deployed.iter().filter(|pid| old.contains(pid)).count(), 1, "only the router stays");

    let replaced = world.output().matches("has been replaced").count();
    folder.signal_node("world-shard-0", Signal::TERM);
    until("the shard to be replaced", || world.output().matches("has been replaced").count() > replaced);
    bots.signal(Signal::INT);
    assert!(bots.wait_for_exit().unwrap().success(), "{}", bots.output());
    assert!(bots.output().contains("playing=30 logins=30 "), "{}\n{}", bots.output(), world.output());
}

#[test]
fn a_second_world_a_newer_schema_and_another_programs_file_are_refused_and_left_alone() {
    let folder = WorldFolder::new();
    assert_fails_saying(&folder.bots("1"), &["start `net64-world serve` here"]);
    let world = folder.serve("--shards 1");
    let second = folder.spawn("serve");
    let stray = folder.spawn("node --index 0 --shards 1");
    for process in [second, stray].iter() {
        assert_fails_saying(process, &["a world is already running in world-data"]);
    }
    std::fs::create_dir(folder.path("alias")).unwrap();
    std::os::unix::fs::symlink(folder.path("world-data/world.db"), folder.path("alias/world.db")).unwrap();
    assert_fails_saying(&folder.spawn("serve --world alias"), &["a world is already running in"]);
    world.signal(Signal::TERM);
    world.wait_for_exit().unwrap();

    let path = folder.path("world-data/world.db");
    for (change, reason) in [
        ("PRAGMA user_version = 3", "version 3"),
        ("PRAGMA application_id = 7", "another program's"),
        ("", "not a database"),
    ] {
        match change {
            "" => std::fs::write(&path, "just some plain text, and long enough to be taken for a header").unwrap(),
            _ => rusqlite::Connection::open(&path).unwrap().execute_batch(change).unwrap(),
        }
        let before = std::fs::read(&path).unwrap();
        let world = folder.spawn("serve");
        assert_eq!(world.wait_for_exit().unwrap().code(), Some(78), "{}", world.output());
        assert!(world.output().contains(reason), "{}", world.output());
        assert!(std::fs::read(&path).unwrap() == before);
    }

    for (words, reason) in [
        ("serve --spawn 91,0", "within 90"),
        ("serve --world other --record world-data/secret", "cannot record in"),
        ("ticket a;b", "letters, digits"),
        ("play", "needs a terminal"),
        ("replay world-data/secret", "no journal"),
    ] {
        assert_fails_saying(&folder.spawn(words), &[reason]);
    }
}

#[test]
fn kill_9_of_any_process_or_of_all_duplicates_no_item_and_loses_only_the_last_interval() {
    const FLAGS: &str = "--shards 4 --spread 5 --save-interval 1s";
    let folder = WorldFolder::new();
    let mut random = fastrand::Rng::with_seed(9);
    let mut world = folder.serve(FLAGS);
    let mut party = Party::new(&folder);
    let kill = |pid| _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);

    let running = || {
        let all_pids = || {
            let pids = folder.pids();
            (pids.len() == 6).then_some(pids)
        };
        wait_until("every node", all_pids).unwrap()
    };

    // The victims are the router and each node. The first shard takes the store with it.
    for victim in 0..6 {
        party.wait_until_each_item_is_in_one_place();
        let pid = running()[victim];
        party.set_busy(Some(victim as u64));
        party.play_for(Duration::from_millis(random.u64(500..1500)));
        kill(pid);
        party.set_busy(None);
        for number in 0..Party::SIZE {
            party.reconnect(number);
        }
    }

    party.wait_until_each_item_is_in_one_place();
    let before = party.places();
    party.set_busy(Some(7));
    party.play_until("items to move", |party| party.places() != before);
    party.set_busy(None);
    party.wait_until_each_item_is_in_one_place();

    let is_saved = |party: &Party<'_>| {
        let held = |(player, items): (&Player, &Vec<ItemId>)| {
            let character = player.connection.welcome.unwrap().character;
            let sum = folder
                .query_number(&format!("SELECT coalesce(sum(1 << id), 0) FROM items WHERE character = {character}"));
            sum == items.iter().map(|item| 1 << item.0).sum::<i64>()
        };
        party.players.iter().zip(&party.places()).all(held)
    };

    party.play_until("a save in the background", is_saved);
    let saved = party.places();
    let pids = running();
    world.signal(Signal::KILL);
    for pid in pids {
        kill(pid);
    }
    world = folder.serve(FLAGS);
    for number in 0..Party::SIZE {
        party.reconnect(number);
    }
    party.wait_until_each_item_is_in_one_place();
    assert_eq!(party.places(), saved, "{}", world.output());
}

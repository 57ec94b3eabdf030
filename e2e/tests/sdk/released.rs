//! Nodes that were built from each released commit, with that commit's SDK and lock file, behind today's router.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use net64_e2e::{Client, Setup, TestRouter, kill, on_every_backend, succeed};
use net64_testbed::{Process, wait_until};

on_every_backend!(
    released_nodes_are_served_through_an_upgrade_and_a_crash,
    a_released_socket_keeps_its_port_and_its_descriptor,
    a_released_node_follows_a_client_by_its_token,
);

static VETERANS: LazyLock<Vec<PathBuf>> =
    LazyLock::new(|| net64_surface::releases().unwrap().iter().map(|commit| build(commit)).collect());

fn build(commit: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("releases").join(commit);
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("source.tar"), net64_surface::git(&["archive", commit]).unwrap()).unwrap();
    succeed(Command::new("tar").args(["-xf", "source.tar"]).current_dir(&folder));
    // In a target folder that it shared, cargo would take another commit's build for this one's.
    let build = "build --locked --package net64-veteran --target-dir target";
    succeed(Command::new(env!("CARGO")).args(build.split(' ')).current_dir(&folder));
    folder.join("target/debug/net64-veteran")
}

fn start(router: &TestRouter, program: &Path, words: &str) -> Process {
    let mut command = Command::new(program);
    command.args(words.split(' ')).env("NET64_CONTROL", &router.control);
    let node = Process::spawn(command).unwrap();
    node.wait_for_output("attached").unwrap();
    node
}

fn ask(client: &Client, order: &str) -> String {
    client.send(order.as_bytes());
    String::from_utf8(client.recv()).unwrap()
}

fn released_nodes_are_served_through_an_upgrade_and_a_crash(setup: Setup) {
    assert!(!VETERANS.is_empty());
    // The oldest shares a pool with each of them.
    VETERANS.iter().for_each(|newer| serve(setup, &VETERANS[0], newer));
}

fn serve(setup: Setup, older: &Path, newer: &Path) {
    let mut router = TestRouter::start(setup, "--inherit --idle-timeout off");
    let flags = setup.flags("--inherit --idle-timeout off");
    let (east, [player, other]) = (start(&router, older, "east"), [router.client(), router.client()]);
    assert_eq!([ask(&player, "who"), ask(&other, "who")], ["east", "east"]);
    let west = start(&router, newer, "west");

    let play = |round: &str, from: &str, to: &str, taker: &Process| {
        [0, 64, 1200, 16_000].into_iter().for_each(|len| player.assert_echo(len));
        player.send(format!("tell {to} {round}").as_bytes());
        taker.wait_for_output(&format!("told {round}")).unwrap();
        let takings = taker.output().matches(&format!("taken from {from}")).count();
        player.send(format!("move {to}").as_bytes());
        let is_taken = || taker.output().matches(&format!("taken from {from}")).count() > takings;
        wait_until("the hand-off", || is_taken().then_some(())).unwrap();
        assert_eq!(ask(&player, "who"), to);
    };
    play("at-first", "east", "west", &west);
    router.take_over(&flags);
    play("upgraded", "west", "east", &east);
    assert_eq!((ask(&player, "shout hello"), other.recv()), ("hello".into(), b"hello".into()));
    router.crash_and_restart(&flags);
    let is_back = |node: &net64_router::status::Node| node.state == net64_router::status::NodeState::Serving;
    router.wait_for("both to be back", |status| status.nodes.iter().filter(|node| is_back(node)).count() == 2);
    play("restarted", "east", "west", &west);

    let closed = start(&router, newer, "closed");
    player.send(b"move closed");
    west.wait_for_output("stayed: Refused").unwrap();
    drop(closed);
    router.wait_for("it to leave", |status| status.nodes.len() == 2);
    assert_eq!(ask(&router.client(), "?").len(), 100);

    let stranger = router.client();
    player.send(format!("call {}", stranger.address()).as_bytes());
    assert_eq!(stranger.recv(), b"west");
    west.wait_for_output("connected").unwrap();
    stranger.send(b"close");
    router.wait_for("its session to close", |status| status.sessions.accepted == 2);

    kill(&east);
    ["left with", "inherited"].into_iter().for_each(|words| west.wait_for_output(words).unwrap());
    assert_eq!(ask(&other, "who"), "west");
    succeed(&mut router.net64(["kick", &other.address().to_string()]));
    west.wait_for_output("closed: Kicked").unwrap();
}

fn a_released_socket_keeps_its_port_and_its_descriptor(setup: Setup) {
    for veteran in &*VETERANS {
        let mut router = TestRouter::start(setup, "");
        let (_node, client) = (start(&router, veteran, &format!("match {}", router.port)), router.client());
        client.assert_echo(1);
        for restart in [TestRouter::take_over, TestRouter::crash_and_restart] {
            restart(&mut router, &setup.flags(""));
            [64, 16_000].into_iter().for_each(|len| client.assert_echo(len));
        }
        assert!(!router.status().nodes[0].pool);
    }
}

fn a_released_node_follows_a_client_by_its_token(setup: Setup) {
    for veteran in &*VETERANS {
        let router = TestRouter::start(setup, "--placement prefix:4");
        let (_node, [old, new]) = (start(&router, veteran, "shard"), [router.client(), router.client()]);
        let token = hex::decode(succeed(&mut router.net64(["token", "add", "shard"])).trim()).unwrap();
        old.send(&[&token[..], b"who"].concat());
        assert_eq!(old.recv(), b"shard");
        new.send(&[&token[..], b"hello"].concat());
        while new.recv() != b"moved" {}
        new.send(&[&token[..], b"who"].concat());
        while new.recv() != b"shard" {}
        assert_eq!(router.status().sessions.accepted, 1);
    }
}

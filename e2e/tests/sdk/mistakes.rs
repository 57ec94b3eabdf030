//! What a node is told when it asks for something that cannot work, or has to wait.

use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying, kill, succeed};
use net64_node::{Builder, Error, SendError};
use net64_router::status::NodeState;
use net64_testbed::Process;

use crate::child::spawn_test;

#[track_caller]
fn assert_bad_setting(node: Builder, words: &str) {
    let error = node.attach().unwrap_err();
    assert!(matches!(&error, Error::Setting(text) if text.contains(words)), "{error}");
}

#[test]
fn a_ninth_port_a_mix_of_owning_and_sharing_and_a_name_that_would_be_cut_are_refused() {
    let router = TestRouter::start(Setup::Socket, "");
    let port = router.port;
    assert_bad_setting((1..=9).fold(router.node(), Builder::port), "8");
    assert_bad_setting(router.node().port(port).pool(9), &format!("`.port({port})` and `.pool(9)`"));
    assert_bad_setting(router.node().name("é".repeat(31)), "60 bytes, and this one has 62");
    assert_bad_setting(router.node().name("east\0west"), "NUL");

    let longest = "é".repeat(30);
    let (_inbox, mut out) = router.node().port(port).port(port).name(&longest).attach().unwrap();
    assert_eq!(out.find(&longest), Some(out.id()));
}

#[test]
fn a_key_is_refused_only_to_an_unlisted_node() {
    let alone = TestRouter::start(Setup::Socket, "");
    let numbered = TestRouter::start(Setup::Socket, "--host-number 1");
    for (node, expected) in
        [(alone.node(), Ok(())), (numbered.node().unlisted(), Err(SendError::NoCluster)), (numbered.node(), Ok(()))]
    {
        let (_inbox, mut out) = node.attach().unwrap();
        assert_eq!([out.claim_key("harbour"), out.watch_keys("")], [expected; 2]);
    }
}

#[test]
fn a_node_says_that_it_waits_for_a_router_even_to_a_pipe() {
    let sandbox = Sandbox::new(None);
    let node = spawn_test(&sandbox, "child::run_as_an_idle_node", "early");
    node.wait_for_output(&format!("waiting for `net64 router` at {}", sandbox.control.display())).unwrap();
    let router = sandbox.start_router("");
    node.wait_for_output("attached").unwrap();

    let echo = router.echo(&format!("--pool {}", router.port));
    kill(&router.process);
    echo.wait_for_output("the router has gone: waiting for").unwrap();
    let _next = router.spawn_router("");
    echo.wait_for_output("attached to a router again").unwrap();
    assert_eq!(echo.output().matches("waiting").count(), 1);
}

#[test]
fn an_echo_joins_other_echoes_but_a_games_pool_only_when_told_to() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let pool = format!("--pool {}", router.port);
    let _echoes = [router.echo(&pool), router.echo("--name east")];
    router.take_over(&Setup::Socket.flags(""));
    let _third = router.echo("");

    let _game = router.node().name("game").socket().unwrap();
    assert_fails_saying(&Process::spawn(router.net64(["echo"])).unwrap(), &["(game, pid", "new players", &pool]);
    let _on_purpose = router.echo(&pool);

    // Those that came first and did not name the pool have made way.
    let mut states = Vec::from_iter(router.status().nodes.iter().map(|node| node.state == NodeState::Draining));
    states.sort_unstable();
    assert_eq!(states, [false, false, false, true, true]);

    succeed(&mut router.net64(["drain", "game"]));
    assert_fails_saying(&Process::spawn(router.net64(["echo"])).unwrap(), &["(game, pid"]);
}

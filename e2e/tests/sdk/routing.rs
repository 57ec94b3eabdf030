//! Which node gets a session: tokens, hashes, and clients that change their address.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use net64_e2e::{Client, NodeEvent, Setup, TestNode, TestRouter, assert_fails_saying, on_every_backend, succeed};
use net64_testbed::{Process, wait_until};

on_every_backend!(
    a_token_leads_to_its_node_and_nothing_else_opens_a_session,
    a_session_follows_its_client_once_the_node_confirms_the_new_address,
);

fn add_tokens(router: &TestRouter, arguments: &str) -> Vec<Vec<u8>> {
    let printed = succeed(&mut router.net64(["token", "add"].into_iter().chain(arguments.split(' '))));
    printed.lines().map(|line| hex::decode(line).unwrap()).collect()
}

/// Sends a packet, and waits until it has been dropped for its token.
fn assert_turned_away(router: &TestRouter, client: &Client, payload: &[u8]) {
    let before = router.status().drops["bad_token"];
    client.send(payload);
    router.wait_for("a bad token", |status| status.drops["bad_token"] == before + 1);
}

fn a_token_leads_to_its_node_and_nothing_else_opens_a_session(setup: Setup) {
    let router = TestRouter::start(setup, "--placement suffix:16");
    let mut nodes = ["red", "blue"].map(|name| TestNode::named(&router, name));
    for (node, name) in nodes.iter_mut().zip(["red", "blue"]) {
        let tokens = add_tokens(&router, &format!("{name} --count 5"));
        assert!(tokens.len() == 5);
        assert!(tokens.iter().all(|token| token.len() == 16));
        assert!(tokens[0] != tokens[1]);
        for token in &tokens {
            _ = node.admit(&router.client(), token);
        }
    }

    let [red, _] = &mut nodes;
    for payload in [&b""[..], b"short", &[0; 30]] {
        assert_turned_away(&router, &router.client(), payload);
    }

    let client = router.client();
    let single_use = add_tokens(&router, "red --single-use").remove(0);
    let reusable = add_tokens(&router, "red").remove(0);
    let session = red.admit(&client, &single_use);
    assert_turned_away(&router, &client, &reusable);

    client.send(&single_use);
    red.expect_packet(b"");
    let close = |red: &mut TestNode, session| {
        red.out.close(session);
        red.out.flush();
        router.wait_for("the session to close", |status| status.sessions.accepted == 10);
    };

    close(red, session);
    assert_turned_away(&router, &client, &single_use);
    for _ in 0..2 {
        let session = red.admit(&client, &reusable);
        close(red, session);
    }

    succeed(&mut router.net64(["token", "revoke", &hex::encode(&reusable)]));
    assert_turned_away(&router, &client, &reusable);
    assert_turned_away(&router, &client, &add_tokens(&router, "red --ttl 1ns")[0]);
}

fn a_session_follows_its_client_once_the_node_confirms_the_new_address(setup: Setup) {
    let flags = setup.flags("--placement suffix:8");
    let mut router = TestRouter::start(setup, "--placement suffix:8");
    let mut node = TestNode::named(&router, "shard");
    let token = add_tokens(&router, "shard --single-use").remove(0);
    let mut old = router.client();
    let session = node.admit(&old, &token);

    for number in 0..12 {
        match number {
            4 => router.crash_and_restart(&flags),
            8 => router.take_over(&flags),
            _ => {}
        }
        let new = router.client_over(number % 3 == 1);
        new.send(&[b"moved", &token[..]].concat());
        node.expect(&["NewAddress", &session.to_string(), &new.address().to_string()]);
        assert_eq!(node.expect_packet(b"moved"), (session, new.address()));
        node.reply(session, b"to the old");
        assert_eq!(old.recv(), b"to the old");
        // Only the second is within three times five bytes.
        node.out.challenge_address(session, new.address(), &[0; 16]).unwrap();
        node.out.challenge_address(session, new.address(), b"prove it").unwrap();
        node.out.flush();
        assert_eq!(new.recv(), b"prove it");

        node.out.confirm_address(session, new.address()).unwrap();
        // Commands are run in order, so this comes after the move.
        node.out.challenge_address(session, new.address(), b"ok").unwrap();
        node.out.flush();
        assert_eq!(new.recv(), b"ok");
        new.send(&[b"settled", &token[..]].concat());
        assert_eq!(node.expect_packet(b"settled"), (session, new.address()));
        node.reply(session, &[1; 1000]);
        assert_eq!(new.recv(), [1; 1000]);
        old = new;
    }

    let status = router.status();
    assert_eq!(status.sessions.accepted, 1);
    assert_eq!(status.sessions.pending, 0);
}

#[test]
fn a_matchmaker_registers_its_own_prefixes_over_the_admin_socket() {
    let router = TestRouter::start(Setup::Socket, "--placement prefix:3");
    let mut node = TestNode::named(&router, "match-1");
    let ask = |request: &str| {
        let mut socket = UnixStream::connect(router.control.with_added_extension("admin")).unwrap();
        writeln!(socket, "{request}").unwrap();
        serde_json::from_str::<serde_json::Value>(&BufReader::new(socket).lines().next().unwrap().unwrap()).unwrap()
    };

    let request =
        r#"{"request": "add-tokens", "node": "match-1", "tokens": ["616263"], "seconds": 30, "single_use": true}"#;
    assert_eq!(
        ask(request),
        serde_json::json!({ "node": node.out.id().to_string(), "port": router.port, "tokens": ["616263"] })
    );
    assert!(ask(request)["error"].as_str().unwrap().contains("in use"));
    assert!(ask(&request.replace("single_use", "singleuse"))["error"].as_str().unwrap().contains("singleuse"));

    router.client().send(b"abcgame data");
    node.expect(&["Opened"]);
    node.expect_packet(b"game data");

    for (arguments, advice) in [
        ("match-1 646566 00", "have 3 bytes"),
        ("match-1 xyz", "hexadecimal"),
        ("match-2", "no node"),
        ("match-1 --ttl 2d", "a day"),
        ("match-1 --count 4000000000", "10000"),
    ] {
        let command = router.net64(["token", "add"].into_iter().chain(arguments.split(' ')));
        assert_fails_saying(&Process::spawn(command).unwrap(), &[advice]);
    }
    // This token was in a request that failed.
    assert_turned_away(&router, &router.client(), b"def");
}

#[test]
fn a_consistent_hash_moves_only_the_clients_of_the_node_that_came_or_went() {
    let router = TestRouter::start(Setup::Socket, "--placement hash");
    let clients: Vec<_> = (0..150).map(|_| router.client()).collect();
    let place = |names: &[&'static str]| {
        router.wait_for("the last nodes to leave", |status| status.nodes.is_empty());
        let mut nodes: Vec<_> = names.iter().map(|name| TestNode::named(&router, name)).collect();
        let mut has_packet = |number: &usize| {
            std::iter::from_fn(|| nodes[*number].poll(Duration::ZERO)).any(|seen| matches!(seen, NodeEvent::Packet(..)))
        };
        let place_one = |client: &Client| {
            client.send(b"hello");
            names[wait_until("a node to have it", || (0..names.len()).find(&mut has_packet)).unwrap()]
        };
        clients.iter().map(place_one).collect::<Vec<_>>()
    };

    let all = place(&["a", "b", "c"]);
    assert!(["a", "b", "c"].iter().all(|name| all.iter().filter(|placed| *placed == name).count() > 20), "{all:?}");
    assert!(place(&["c", "a"]).iter().zip(&all).all(|(now, before)| now == before || *before == "b"));
    assert_eq!(place(&["b", "c", "a"]), all);
}

#[test]
fn a_stolen_token_takes_no_replies_from_a_socket_until_its_program_confirms_the_address() {
    let router = TestRouter::start(Setup::Socket, "--placement suffix:8");
    let socket = router.node().name("shard").socket().unwrap();
    socket.set_read_timeout(Some(net64_e2e::TEST_TIMEOUT)).unwrap();
    let token = add_tokens(&router, "shard").remove(0);
    let (player, thief) = (router.client(), router.client());
    let echo = |client: &Client| {
        client.send(&[b"hello", &token[..]].concat());
        let (_, peer) = socket.recv_from(&mut [0; 16]).unwrap();
        socket.send_to(b"echo", peer).unwrap();
        assert_eq!(client.recv(), b"echo");
    };

    echo(&player);
    for _ in 0..3 {
        echo(&thief);
        assert!(socket.accept(thief.address()).is_err());
        socket.send_to(&[7; 1000], player.address()).unwrap();
        assert_eq!(player.recv(), [7; 1000]);
    }

    let moved = router.client();
    echo(&moved);
    socket.confirm_address(moved.address()).unwrap();
    let is_at = |client: &Client| succeed(&mut router.net64(["sessions"])).contains(&client.address().to_string());
    net64_e2e::until("the session to move", || is_at(&moved));
    socket.send_to(&[8; 1000], moved.address()).unwrap();
    assert_eq!(moved.recv(), [8; 1000]);
}

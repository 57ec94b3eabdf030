//! The simulated wire and clock, and cases of the SDK that need an exact order of events.

use std::time::Duration;

use net64_node::{CloseReason, Event};
use net64_testkit::{Conditions, Network};

const MS: Duration = Duration::from_millis(1);

#[derive(PartialEq, PartialOrd)]
struct Heard {
    number: u64,
    delay_ms: u64,
}

/// Sends 1,000 numbers a millisecond apart, and returns those that a node gets.
fn heard(seed: u64, conditions: Conditions) -> Vec<Heard> {
    let mut network = Network::new(seed);
    network.set_conditions(conditions);
    let socket = network.attach(|node| node.socket());
    let client = network.client();
    socket.set_nonblocking(true).unwrap();

    let mut heard = Vec::new();
    let mut buffer = [0; 8];
    for now in 0..1200_u64 {
        if now < 1000 {
            network.send(client, 7777, &now.to_le_bytes());
        }
        network.advance(MS);
        while let Ok((_, _, arrived)) = socket.recv_with_arrival(&mut buffer) {
            let number = u64::from_le_bytes(buffer);
            heard.push(Heard { number, delay_ms: arrived.as_nanos() / 1_000_000 - number });
        }
    }
    heard
}

#[test]
fn each_condition_does_what_it_says_and_nothing_else() {
    let perfect = Conditions::new();
    assert!(heard(1, perfect.delay(40 * MS)).into_iter().eq((0..1000).map(|number| Heard { number, delay_ms: 40 })));

    let lossy = heard(1, perfect.loss(0.25));
    assert!(lossy.is_sorted() && (700..800).contains(&lossy.len()), "{}", lossy.len());

    assert!((1050..1150).contains(&heard(1, perfect.duplicate(0.1)).len()));

    let reordered = heard(1, perfect.reorder(0.1));
    assert!(!reordered.is_sorted() && reordered.len() == 1000);
    assert!((60..140).contains(&reordered.iter().filter(|heard| heard.delay_ms > 0).count()));

    let jittered = heard(1, perfect.delay(10 * MS).jitter(5 * MS));
    assert!(jittered.iter().all(|heard| (10..=15).contains(&heard.delay_ms)));
}

#[test]
fn a_seed_decides_the_whole_run() {
    let bad = Conditions::new().loss(0.1).reorder(0.2).jitter(20 * MS).duplicate(0.05);
    assert!(heard(5, bad) == heard(5, bad));
    assert!(heard(5, bad) != heard(6, bad));
}

#[test]
fn the_routers_limits_hold_in_simulated_time() {
    let mut network = Network::new(1);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    let player = network.client();
    let pending = network.client();
    network.send(player, 7777, b"hello");
    network.send(pending, 7777, b"hello");
    network.send(player, 9, b"wrong port");
    network.advance(Duration::ZERO);
    let [Event::Opened { session, .. }, ..] = Vec::from_iter(&inbox.try_recv().unwrap())[..] else {
        panic!("no session")
    };
    out.accept(session).unwrap();
    out.flush();

    for (seconds, client, why) in [(7, pending, CloseReason::NotAccepted), (25, player, CloseReason::Idle)] {
        network.advance(Duration::from_secs(seconds));
        let batch = inbox.try_recv().unwrap();
        assert!(
            matches!(Vec::from_iter(&batch)[..], [Event::Closed { peer, reason, .. }] if (peer, reason) == (client, why))
        );
    }
    assert_eq!(Vec::from_iter(network.drops()), [("no_node", 1)]);
}

#[test]
fn a_socket_follows_a_token_to_a_new_address_only_once_it_accepts_that() {
    let mut network = Network::new(1);
    network.route_by_prefix(2);
    let socket = network.attach(|node| node.socket());
    network.add_single_use_token(network.nodes()[0], b"ab", Duration::from_secs(1));
    let first = network.client();
    let second = network.client();
    for client in [first, second] {
        network.send(client, 7777, b"abhello");
        network.advance(MS);
        assert_eq!(socket.try_recv_from(&mut [0; 16]).unwrap(), (5, client));
    }
    let gets = |network: &mut Network, client, len| {
        _ = socket.send_to(&vec![1; len], client);
        network.advance(MS);
        network.recv(client).is_some()
    };

    assert_eq!([socket.moved_from(first), socket.moved_from(second)], [None, Some(first)]);
    for outcome in [socket.admit(second), socket.accept(second)] {
        assert_eq!(outcome.unwrap_err().kind(), std::io::ErrorKind::NotConnected);
    }
    assert!(gets(&mut network, second, 5));
    assert!(!gets(&mut network, second, 100));
    assert!(gets(&mut network, first, 100));

    socket.confirm_address(second).unwrap();
    assert!(gets(&mut network, second, 100));
    assert!(!gets(&mut network, first, 100));
    assert_eq!(network.accepted_sessions(), 1);
}

#[test]
#[should_panic(expected = "another node has port 7777")]
fn a_port_has_one_owner() {
    let mut network = Network::new(1);
    let _first = network.attach(|node| node.port(7777).attach());
    network.attach(|node| node.port(7777).attach());
}

#[test]
fn a_socket_with_tokens_lets_nobody_in_by_a_late_reply_and_confirms_again_if_it_must() {
    let mut network = Network::new(1);
    network.route_by_prefix(2);
    let socket = network.attach(|node| node.socket());
    let first = network.client();
    let second = network.client();
    let forged = network.client();
    network.add_single_use_token(network.nodes()[0], b"ab", Duration::from_secs(1));
    let hear = |network: &mut Network, client| {
        network.send(client, 7777, b"abhello");
        network.advance(MS);
        assert_eq!(socket.try_recv_from(&mut [0; 16]).unwrap(), (5, client));
    };
    hear(&mut network, first);
    socket.accept(first).unwrap();
    network.advance(MS);
    hear(&mut network, second);

    // The forged address takes the place of the second in the router, before the second is confirmed.
    network.send(forged, 7777, b"abjunk");
    network.advance(MS);
    socket.confirm_address(second).unwrap();
    socket.try_recv_from(&mut []).unwrap();
    hear(&mut network, second);
    socket.send_to(b"found you", second).unwrap();
    network.advance(MS);
    assert_eq!(network.recv(second).unwrap(), b"found you");

    socket.close(second);
    assert_eq!(socket.send_to(b"goodbye", second).unwrap_err().kind(), std::io::ErrorKind::NotConnected);
}

#[test]
fn a_session_that_is_closed_after_sending_first_stays_closed() {
    let mut network = Network::new(1);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    let client = network.client();
    network.send(client, 7777, b"hello");
    network.advance(MS);
    let Some(Event::Opened { session, .. }) = inbox.try_recv().unwrap().iter().next() else { panic!("no session") };
    out.send_first(client, b"punch").unwrap();
    out.flush();
    network.advance(MS);
    out.close(session);
    assert_eq!(inbox.try_recv().unwrap().iter().next(), None);
    assert_eq!(out.send(session, b""), Err(net64_node::SendError::Closed));
}

#[test]
fn the_token_of_a_node_that_has_left_can_be_given_to_another() {
    let mut network = Network::new(1);
    network.route_by_suffix(2);
    let client = network.client();
    let mut start = || {
        let socket = network.attach(|node| node.socket());
        network.add_token(network.nodes()[0], b"ab", Duration::from_secs(60));
        socket
    };
    drop(start());
    let socket = start();
    network.send(client, 7777, b"helloab");
    network.advance(MS);
    assert_eq!(socket.try_recv_from(&mut [0; 16]).unwrap(), (5, client));
}

#[test]
fn a_node_whose_inbox_is_never_empty_hears_at_once_that_another_has_left() {
    let mut network = Network::new(1);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    let client = network.client();
    let (other_inbox, other_out) = network.attach(|node| node.draining().attach());
    out.watch_node(other_out.id()).unwrap();
    drop(other_inbox);
    drop(other_out);

    let tick = |_| {
        network.send(client, 7777, b"input");
        network.advance(MS);
        inbox.try_recv().unwrap().iter().any(|event| matches!(event, Event::NodeLeft { .. }))
    };
    assert!((0..5).any(tick));
}

//! Which sessions are established, and which make way when room is short.

use std::time::Duration;

use net64_abi::record::EventRecord;
use net64_engine::DropReason::{NodeFull, SessionRate, SessionsFull};
use net64_engine::Limit;

use crate::harness::{Client, Node, PENDING_QUOTA, PENDING_TIMEOUT, PORT, QUOTA, Router, SWEEP, TICK, for_seeds};

const SECOND: Duration = Duration::from_secs(1);

/// Has a client send a packet each tick for so long. The node answers each if `is_answered`.
fn play(router: &mut Router, node: &mut Node, client: Client, time: Duration, is_answered: bool) {
    for _ in 0..time.div_duration_f64(TICK) as u32 {
        let packet = router.open(node, client);
        if is_answered {
            router.reply(node, &packet, b"state");
        }
        router.pass(TICK);
    }
}

fn is_established(router: &Router, client: Client) -> bool {
    let view = router.engine.sessions_from(0).find(|view| view.flow == client.flow()).unwrap();
    assert_eq!(router.program.is_established(client.flow()), view.is_established);
    view.is_established
}

#[test]
fn only_accepting_a_client_that_has_answered_establishes_at_once() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let [vouched, first_packet, unanswered, admitted] = [0, 1, 2, 3].map(Client::v4);
    router.connect_vouched(&mut node, vouched);
    router.connect(&mut node, first_packet);
    router.open(&mut node, unanswered);
    router.connect(&mut node, unanswered);
    let session = router.handshake(&mut node, admitted);
    node.admit(&session);
    router.transmit();

    assert_eq!(router.sessions(), (0, 4));
    assert!(is_established(&router, vouched));
    assert!([first_packet, unanswered, admitted].iter().all(|&client| !is_established(&router, client)));
    router.pass(20 * SECOND);
    assert!(is_established(&router, vouched), "silence does not undo that");
}

#[test]
fn a_token_is_proof_enough() {
    let (mut router, mut node) = Router::with_token();
    router.connect(&mut node, Client::v4(0));
    assert!(is_established(&router, Client::v4(0)));
}

#[test]
fn lasting_traffic_in_both_directions_establishes_and_long_silence_undoes_it() {
    let mut router = Router::with(|settings| settings.pool.idle_timeout = None);
    let mut node = router.attach(0);
    for client in Client::of_each_family() {
        router.connect_leased(&mut node, client);
        play(&mut router, &mut node, client, SECOND, true);
        assert!(!is_established(&router, client));
        play(&mut router, &mut node, client, 3 * SECOND, true);
        assert!(is_established(&router, client));

        play(&mut router, &mut node, client, 60 * SECOND, true);
        router.pass(40 * SECOND);
        assert!(is_established(&router, client), "its link was only out");
        router.pass(25 * SECOND);
        assert!(!is_established(&router, client));
    }
}

#[test]
fn one_answer_earns_nothing_however_long_the_client_goes_on() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let client = Client::v4(0);
    router.connect_leased(&mut node, client);
    for _ in 0..15 {
        play(&mut router, &mut node, client, SECOND, false);
        assert!(!is_established(&router, client));
    }
}

#[test]
fn the_next_router_knows_which_sessions_were_established() {
    let mut old = Router::new();
    let mut node = old.attach(0);
    old.connect_vouched(&mut node, Client::v4(0));
    old.connect(&mut node, Client::v4(1));
    old.connect(&mut node, Client::v4(3));
    play(&mut old, &mut node, Client::v4(3), 4 * SECOND, true);
    old.open(&mut node, Client::v4(2));

    let new = Router::new();
    new.engine.restore(&old.session_file(), |_, port| port == PORT, 0).unwrap();
    assert_eq!([0, 1, 2, 3].map(|number| is_established(&new, Client::v4(number))), [true, false, false, true]);
}

#[test]
fn a_flood_of_accepted_flows_refuses_no_newcomer_and_evicts_no_player() {
    for_seeds(3, |random| {
        let mut router = Router::with(|settings| {
            settings.sizes.max_sessions = 200;
            settings.sizes.node_frames = Some(1024);
        });
        let mut node = router.attach(0);
        let silent = router.connect_vouched(&mut node, Client::v6(0));
        let spectator = router.connect(&mut node, Client::v6(1000));
        for _ in 0..12 {
            router.reply(&mut node, &spectator, b"state");
            router.pass(SECOND);
        }
        let mut players = Vec::new();
        let mut evicted = 0;

        for tick in 0..400 {
            if tick % 20 == 0 {
                players.push(Client::v6(1 + tick));
            }
            node.send(&spectator, b"state");
            for &player in &players {
                router.receive(player, b"input");
            }
            for number in 0..random.u32(5..10) {
                router.receive(Client::v4(10 * tick + number), b"query");
            }
            for event in node.take() {
                if event.kind == EventRecord::CLOSED {
                    assert!(event.detail == EventRecord::EVICTED && event.peer.is_ipv4(), "{event:?}");
                    evicted += 1;
                } else {
                    node.accept(&event);
                    node.send(&event, b"answer");
                }
            }
            router.transmit();
            router.pass(TICK);
            assert!(router.sessions().1 <= 200);
        }

        assert!(evicted > 2000);
        assert_eq!(router.drops(), []);
        router.reply(&mut node, &silent, b"still here");
    });
}

/// With the key of seed 49, the guard's buckets fill unevenly. With that of 284, long stretches of the flow table stay empty.
#[test]
fn a_table_that_one_address_has_filled_makes_room_whatever_the_hash_key() {
    for seed in (0..10).chain([49, 284]) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut router = Router::with(|settings| {
            settings.sizes.max_sessions = 2048;
            settings.policy.hash_key = std::array::from_fn(|_| random.u64(..));
        });
        let mut node = router.attach(0);
        for number in 0..2048 + 400 {
            if number == 2048 {
                router.pass(SECOND / 2);
            }
            let mut client = Client::v4(0);
            client.address.set_port(20_000 + number);
            router.receive(client, b"query");
            let opened =
                node.take().pop().unwrap_or_else(|| panic!("seed {seed}, flow {number}: {:?}", router.drops()));
            node.accept(&opened);
            router.transmit();
        }
    }
}

#[test]
fn a_table_full_of_established_sessions_refuses_newcomers() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 4);
    let mut node = router.attach(0);
    for number in 0..4 {
        router.connect_vouched(&mut node, Client::v4(number));
    }
    router.pass(5 * SECOND);
    router.receive(Client::v4(4), b"hello");
    assert_eq!((node.take(), router.drops()), (vec![], vec![(SessionsFull, 1)]));
}

#[test]
fn an_isolated_user_at_its_share_evicts_only_its_own() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 32);
    let mut neighbour = router.attach_to(0, PORT + 1);
    let mut flooded = router.attach_isolated(1, PORT, 1000);
    router.connect(&mut neighbour, Client::v6(0).on_port(PORT + 1));

    for number in 0..200 {
        router.receive(Client::v4(number), b"query");
        let opened = flooded.take().pop().unwrap();
        flooded.accept(&opened);
        router.transmit();
        router.pass(TICK);
    }
    assert_eq!((neighbour.take(), router.drops()), (vec![], vec![]));
    assert!(router.sessions().1 < 32);
}

#[test]
fn an_isolated_users_newcomer_gets_into_a_table_that_others_have_filled() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 32);
    let mut flooded = router.attach_to(0, PORT + 1);
    let mut isolated = router.attach_isolated(1, PORT, 1000);
    for number in 0..32 {
        router.connect(&mut flooded, Client::v4(number).on_port(PORT + 1));
    }
    router.pass(SECOND);

    // The flooded node reads none of its notices.
    for number in 0..4 {
        router.connect(&mut isolated, Client::v6(number));
    }
    assert_eq!((router.sessions(), router.drops()), ((0, 32), vec![]));
}

#[test]
fn the_last_of_a_quota_is_kept_for_established_sessions() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let [player, stranger] = [0, 1].map(Client::v4);
    router.connect_vouched(&mut node, player);
    router.connect(&mut node, stranger);
    router.pass(2 * SWEEP);

    for client in [stranger, player] {
        for _ in 0..QUOTA {
            router.receive(client, b"input");
        }
    }
    let events = node.take();
    let from_player = events.iter().filter(|event| event.peer == player.address).count();
    assert_eq!((events.len() as u32, from_player as u32), (QUOTA, QUOTA - PENDING_QUOTA));
    assert_eq!(router.drops(), [(NodeFull, QUOTA.into())]);
}

#[test]
fn a_soft_rate_bites_only_when_the_node_is_short_of_room() {
    let mut router = Router::with(|settings| settings.policy.session_rate = Limit::Soft(10));
    let mut node = router.attach(0);
    let [loud, quiet] = [0, 1].map(Client::v4);
    router.connect(&mut node, loud);
    router.connect(&mut node, quiet);
    for _ in 0..1000 {
        router.open(&mut node, loud);
    }
    assert_eq!(router.drops(), []);

    for _ in 0..QUOTA {
        router.receive(loud, b"noise");
    }
    for client in [quiet, Client::v4(2)] {
        router.receive(client, b"input");
        assert_eq!(node.read().last().unwrap().peer, client.address);
    }
    assert_eq!(router.drops(), [(SessionRate, (QUOTA / 2).into())]);
}

#[test]
fn a_soft_pending_timeout_waits_for_a_node_that_has_paused() {
    let mut router = Router::with(|settings| settings.pool.pending_timeout = Some(Limit::Soft(PENDING_TIMEOUT)));
    let mut node = router.attach(0);
    router.receive(Client::v4(0), b"hello");
    router.pass(4 * PENDING_TIMEOUT);
    assert_eq!(node.take_one().kind, EventRecord::OPENED);

    router.pass(PENDING_TIMEOUT - SECOND);
    assert_eq!(router.sessions(), (1, 0));
    router.pass(SECOND + SWEEP);
    assert_eq!(node.take_one().detail, EventRecord::NOT_ACCEPTED);
}

#[test]
fn replies_keep_a_session_only_from_a_soft_timeout_and_only_if_its_node_asks() {
    let timeout = 30 * SECOND;
    let cases = [(Limit::Soft(timeout), true, 1), (Limit::Soft(timeout), false, 0), (Limit::Hard(timeout), true, 0)];
    for (idle_timeout, keeps_while_sending, kept) in cases {
        let mut router = Router::with(|settings| settings.pool.idle_timeout = Some(idle_timeout));
        let mut node = router.attach_with(0, |config| config.keeps_while_sending = keeps_while_sending);
        let session = router.connect_leased(&mut node, Client::v4(0));
        for _ in 0..100 {
            node.send(&session, b"state");
            router.transmit();
            router.pass(SECOND);
        }
        assert_eq!(router.sessions(), (0, kept));

        router.pass(timeout + SWEEP);
        assert_eq!(node.take_one().detail, EventRecord::IDLE);
    }
}

//! A session's life, who may use its address, and the limits on it.

use std::collections::HashSet;
use std::time::Duration;

use net64_abi::address::Address;
use net64_abi::record::EventRecord;
use net64_engine::DropReason::{Allowance, ForeignSession, PendingFull, SessionClosed, SessionRate, SessionsFull};
use net64_engine::Limit;

use crate::harness::{Client, Event, Node, PENDING_TIMEOUT, Router, SWEEP, for_seeds};

/// How many freed indices always wait their turn.
const RESTING_INDICES: u32 = 1024;

/// Closes a session and has its index freed at once, which its client's next packet does by opening another.
fn reopen(router: &mut Router, node: &mut Node, session: &Event, client: Client) -> Event {
    node.close(session);
    router.transmit();
    router.open(node, client)
}

#[test]
fn counts_follow_opening_accepting_and_closing() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let first = router.open(&mut node, Client::v4(0));
    let second = router.open(&mut node, Client::v6(0));
    assert_eq!((router.sessions(), router.engine.sessions_of(0)), ((2, 0), 2));
    for (request, session, (pending, accepted)) in [
        (Node::accept as fn(&mut Node, &Event), &first, (1, 1)),
        (Node::accept, &first, (1, 1)),
        (Node::close, &second, (0, 1)),
        (Node::accept, &second, (0, 1)),
        (Node::close, &first, (0, 0)),
        (Node::close, &first, (0, 0)),
    ] {
        request(&mut node, session);
        router.transmit();
        assert_eq!((router.sessions(), router.engine.sessions_of(0)), ((pending, accepted), pending + accepted));
    }
    router.pass(PENDING_TIMEOUT + SWEEP);
    assert_eq!(node.take(), [], "a node gets no notice of what it closed itself");
    assert_eq!(router.drops(), []);
}

#[test]
fn every_part_of_a_flow_tells_sessions_apart() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let mut clients = [Client::v4(0); 4];
    clients[1] = Client::v4(1);
    clients[2].address.set_port(1);
    clients[3].server.set_ip([192, 0, 2, 2].into());
    let sessions = clients.map(|client| router.connect(&mut node, client));
    assert_eq!(router.sessions(), (0, 4));
    for (client, session) in clients.into_iter().zip(&sessions) {
        assert!(session.session.to_string().starts_with("s3."), "the address names the host");
        assert_eq!(router.open(&mut node, client).session, session.session);
        node.send(session, b"yours");
        assert_eq!(router.transmit()[0].payload_for(client), b"yours");
    }
}

#[test]
fn a_packet_after_a_close_opens_a_new_session() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let old = router.connect(&mut node, Client::v4(0));
    let new = reopen(&mut router, &mut node, &old, Client::v4(0));
    assert_eq!(new.kind, EventRecord::OPENED);
    assert_ne!(new.session, old.session);
    assert_eq!(router.sessions(), (1, 0));
}

#[test]
fn indices_are_reused_first_in_first_out_and_addresses_never() {
    for_seeds(2, |random| {
        let mut router = Router::with(|settings| settings.sizes.max_sessions = 8);
        let mut node = router.attach(0);
        let mut open: Vec<_> = (0..8).map(|n| router.open(&mut node, Client::v4(n))).collect();
        let mut given: Vec<_> = open.iter().map(|event| event.session).collect();
        let mut freed = Vec::new();
        for _ in 0..4000 {
            let n = random.usize(..8);
            freed.push(open[n].session.index());
            open[n] = reopen(&mut router, &mut node, &open[n], Client::v4(n as u32));
            given.push(open[n].session);
        }

        let indices: Vec<_> = given.iter().map(|address| address.index()).collect();
        let (fresh, reused) = indices.split_at(8 + 1024);
        assert!(fresh.iter().copied().eq(0..8 + 1024));
        assert_eq!(reused, &freed[..reused.len()]);
        assert_eq!(given.iter().collect::<HashSet<_>>().len(), given.len());
    });
}

#[test]
fn churn_does_not_spread_a_few_sessions_over_the_table() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 10_000);
    let mut node = router.attach(0);
    let mut session = router.open(&mut node, Client::v4(0));
    for _ in 0..4000 {
        session = reopen(&mut router, &mut node, &session, Client::v4(0));
        assert!(session.session.index() <= RESTING_INDICES);
    }
}

#[test]
fn a_stale_address_never_reaches_the_next_holder_of_its_index() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 2);
    let mut node = router.attach(0);
    let stale = router.connect(&mut node, Client::v4(0));
    node.close(&stale);
    router.transmit();
    router.pass(SWEEP);
    let mut holder = router.open(&mut node, Client::v4(1));
    for _ in 0..RESTING_INDICES {
        assert_ne!(holder.session.index(), stale.session.index());
        holder = reopen(&mut router, &mut node, &holder, Client::v4(1));
    }
    assert_eq!(holder.session.index(), stale.session.index());

    node.send(&stale, b"");
    node.accept(&stale);
    node.close(&stale);
    assert_eq!(router.transmit(), []);
    assert_eq!((router.sessions(), router.drops()), ((1, 0), vec![(SessionClosed, 1)]));
}

#[test]
fn an_address_that_differs_in_any_bit_names_nobody() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    for bit in 0..64 {
        let address = Address::from_bits(session.session.to_bits() ^ 1 << bit);
        node.send(&Event { session: address, ..session.clone() }, b"");
    }
    assert_eq!(router.transmit(), []);
    assert_eq!(router.drops(), [(SessionClosed, 64)]);
}

#[test]
fn a_node_cannot_send_to_accept_or_close_the_session_of_another() {
    let mut router = Router::new();
    let mut owner = router.attach(0);
    let mut other = router.attach(1);
    let session = router.open(&mut owner, Client::v4(0));
    other.send(&session, b"");
    other.accept(&session);
    other.close(&session);
    assert_eq!(router.transmit(), []);
    assert_eq!((router.sessions(), router.drops()), ((1, 0), vec![(ForeignSession, 1)]));
}

#[test]
fn a_session_is_served_only_by_its_own_lane() {
    let mut router = Router::with(|settings| settings.sizes.loops = 2);
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    node.send(&Event { lane: 1, ..session }, b"");
    assert_eq!(router.transmit(), []);
    assert_eq!(router.drops(), [(ForeignSession, 1)]);
}

#[test]
fn a_pending_session_is_sent_three_times_what_it_sent_until_it_is_accepted() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let lengths_sent = |router: &mut Router, node: &mut Node, session: &Event, lengths: &[usize]| {
        for &len in lengths {
            node.send(session, &vec![0; len]);
        }
        router.transmit().iter().map(|reply| reply.payload_for(Client::v4(0)).len()).collect::<Vec<_>>()
    };
    router.receive(Client::v4(0), &[0; 100]);
    let session = node.take_one();
    assert_eq!(lengths_sent(&mut router, &mut node, &session, &[301, 2000, 200, 101, 100, 1]), [200, 100]);
    router.receive(Client::v4(0), &[0; 10]);
    assert_eq!(lengths_sent(&mut router, &mut node, &session, &[31, 30, 1]), [30]);
    node.accept(&session);
    assert_eq!(lengths_sent(&mut router, &mut node, &session, &[1400; 5]), [1400; 5]);
    assert_eq!(router.drops(), [(Allowance, 6)]);
}

#[test]
fn an_allowance_is_not_inherited_with_an_index() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 1);
    let mut node = router.attach(0);
    let mut session = router.open(&mut node, Client::v4(0));
    for _ in 0..node.welcome.session_indices + 2 {
        node.send(&session, &[0; 16]);
        node.send(&session, &[0; 15]);
        let [sent] = router.transmit().try_into().unwrap();
        assert_eq!(sent.payload_for(Client::v4(0)).len(), 3 * session.payload.len());
        session = reopen(&mut router, &mut node, &session, Client::v4(0));
    }
}

#[test]
fn a_session_gets_its_rate_with_a_burst_of_one_second() {
    let mut router = Router::with(|settings| settings.policy.session_rate = Limit::Hard(20));
    let mut node = router.attach(0);
    let mut burst = |router: &mut Router, client| {
        for _ in 0..50 {
            router.receive(client, b"");
        }
        let events = node.take();
        node.accept(&events[0]);
        router.transmit();
        events.len()
    };
    assert_eq!(burst(&mut router, Client::v4(0)), 20);
    assert_eq!(burst(&mut router, Client::v4(1)), 20, "each session has its own limit");
    router.pass(Duration::from_millis(250));
    assert_eq!(burst(&mut router, Client::v4(0)), 5);
    router.pass(Duration::from_secs(10));
    assert_eq!(burst(&mut router, Client::v4(0)), 20, "silence saves up no more than a second");
    assert_eq!(router.drops(), [(SessionRate, 200 - 65)]);
}

#[test]
fn a_full_pending_budget_keeps_out_only_new_flows() {
    let mut router = Router::with(|settings| settings.policy.max_pending = 4);
    let mut node = router.attach(0);
    let player = router.connect(&mut node, Client::v6(0));
    for n in 0..10 {
        router.receive(Client::v4(n), b"");
    }
    let pending = node.take();
    assert_eq!((router.sessions(), router.drops()), ((4, 1), vec![(PendingFull, 6)]));
    assert_eq!(router.open(&mut node, Client::v6(0)).session, player.session);
    assert_eq!(router.open(&mut node, Client::v4(3)).session, pending[3].session);

    node.accept(&pending[0]);
    node.close(&pending[1]);
    router.transmit();
    for n in 10..20 {
        router.receive(Client::v4(n), b"");
    }
    assert_eq!((node.take().len(), router.sessions()), (2, (4, 2)));
}

#[test]
fn a_full_table_takes_a_new_flow_once_a_session_has_gone() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 4);
    let mut node = router.attach(0);
    let sessions: Vec<_> = (0..4).map(|n| router.connect(&mut node, Client::v4(n))).collect();
    router.receive(Client::v4(4), b"");
    assert_eq!((router.sessions(), router.drops()), ((0, 4), vec![(SessionsFull, 1)]));
    node.close(&sessions[2]);
    router.transmit();
    router.pass(SWEEP);
    assert_eq!(router.open(&mut node, Client::v4(4)).kind, EventRecord::OPENED);
}

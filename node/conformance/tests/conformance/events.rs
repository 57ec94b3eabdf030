//! The inbox and the outbox.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use net64_node::{Builder, CloseReason, Event, Inbox, NodeId, NodeState, Outbox, SendError, Session, answer_challenge};

use crate::place::{Place, TIMEOUT, bind, client_of, recv, recv_from, until};

everywhere!(
    datagrams_of_any_size_are_echoed_over_both_families,
    a_burst_comes_whole_and_in_order,
    a_pending_session_is_limited_and_expires,
    a_closed_session_names_nobody_and_its_client_opens_another,
    a_client_that_has_gone_disturbs_no_other,
    sending_first_opens_a_session_from_either_port,
    a_broadcast_reaches_every_session,
    each_port_has_its_own_sessions_and_answers,
    only_a_client_that_returns_its_own_cookie_is_heard,
    a_key_that_nobody_else_wants_is_owned_until_it_is_released,
    a_lone_node_sees_itself_and_finds_no_other,
    a_node_drains_itself_and_serves_again,
    a_port_is_refused_while_a_node_has_it_and_free_afterwards,
    a_wait_ends_at_its_deadline,
);

/// An event that owns its data.
#[derive(Debug, PartialEq)]
enum Heard {
    Opened(Session, SocketAddr),
    /// Also has the port to which the packet came.
    Packet(Session, Vec<u8>, u16),
    Closed(Session, CloseReason),
    Connected(Session, SocketAddr),
    Owner(String, Option<NodeId>),
    Draining,
    Serving,
}

struct Server {
    inbox: Inbox,
    out: Outbox,
    heard: VecDeque<Heard>,
}

impl Server {
    fn new(node: Builder) -> Self {
        let (inbox, out) = node.attach().unwrap();
        Self { inbox, out, heard: VecDeque::new() }
    }

    #[track_caller]
    fn next(&mut self) -> Heard {
        let deadline = Instant::now() + TIMEOUT;
        while self.heard.is_empty() {
            assert!(Instant::now() < deadline, "no event came");
            self.out.flush();
            self.heard.extend(self.inbox.recv_until(deadline).unwrap().iter().map(|event| match event {
                Event::Opened { session, peer, .. } => Heard::Opened(session, peer),
                Event::Packet { session, payload, info, .. } => {
                    Heard::Packet(session, payload.to_vec(), info.local_addr().port())
                }
                Event::Closed { session, reason, .. } => Heard::Closed(session, reason),
                Event::Connected { session, peer, .. } => Heard::Connected(session, peer),
                Event::Owner { key, owner, .. } => Heard::Owner(key.to_owned(), owner),
                Event::Draining { .. } => Heard::Draining,
                Event::Serving { .. } => Heard::Serving,
                other => panic!("{other:?}"),
            }));
        }
        self.heard.pop_front().unwrap()
    }

    /// Has a client send its first datagram, and returns its session, which is pending.
    #[track_caller]
    fn open(&mut self, client: &UdpSocket, payload: &[u8]) -> Session {
        client.send(payload).unwrap();
        let session = self.expect_opened(client);
        assert_eq!(self.next(), Heard::Packet(session, payload.to_vec(), client.peer_addr().unwrap().port()));
        session
    }

    #[track_caller]
    fn expect_opened(&mut self, client: &UdpSocket) -> Session {
        match self.next() {
            Heard::Opened(session, peer) if peer == client.local_addr().unwrap() => session,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn accept(&mut self, client: &UdpSocket) -> Session {
        let session = self.open(client, b"hello");
        self.out.accept(session).unwrap();
        self.assert_echo(client, session, b"accepted");
        session
    }

    #[track_caller]
    fn assert_echo(&mut self, client: &UdpSocket, session: Session, payload: &[u8]) {
        client.send(payload).unwrap();
        assert_eq!(self.next(), Heard::Packet(session, payload.to_vec(), client.peer_addr().unwrap().port()));
        self.out.send(session, payload).unwrap();
        self.out.flush();
        assert_eq!(recv(client), payload);
    }
}

fn datagrams_of_any_size_are_echoed_over_both_families(place: &Place) {
    let mut server = Server::new(place.node());
    for ip in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        let client = client_of((ip, place.ports[0]).into());
        let session = server.accept(&client);
        // By default macOS sends no longer datagram than 9,216 bytes.
        for len in [0, 1, 1200, 1472, 4000, 9000] {
            server.assert_echo(&client, session, &Vec::from_iter((0..len).map(|index| (index % 251) as u8)));
        }
        let too_long = vec![0; server.out.max_payload() + 1];
        assert!(matches!(server.out.send(session, &too_long), Err(SendError::TooLarge { .. })));
    }
}

fn a_burst_comes_whole_and_in_order(place: &Place) {
    let (mut server, client) = (Server::new(place.node()), place.client());
    let session = server.accept(&client);
    (0..50).for_each(|number| _ = client.send(&[number]).unwrap());
    for number in 0..50 {
        assert_eq!(server.next(), Heard::Packet(session, vec![number], place.ports[0]));
        server.out.send(session, &[number]).unwrap();
    }
    server.out.flush();
    (0..50).for_each(|number| assert_eq!(recv(&client), [number]));
}

fn a_pending_session_is_limited_and_expires(place: &Place) {
    let (mut server, client) = (Server::new(place.node()), place.client());
    let session = server.open(&client, &[0; 100]);
    assert_eq!(server.out.send(session, &[1; 1000]), Err(SendError::NotAccepted));
    server.out.send(session, &[2; 200]).unwrap();
    assert_eq!(server.next(), Heard::Closed(session, CloseReason::NotAccepted));
    assert_eq!(recv(&client), [2; 200]);
}

fn a_closed_session_names_nobody_and_its_client_opens_another(place: &Place) {
    let (mut server, client) = (Server::new(place.node()), place.client());
    let first = server.accept(&client);
    server.out.send(first, b"goodbye").unwrap();
    server.out.close(first);
    assert_eq!(server.out.send(first, b"too late"), Err(SendError::Closed));
    server.out.flush();
    assert_eq!(recv(&client), b"goodbye");

    let second = until("a new session", || {
        client.send(b"again").unwrap();
        let batch = server.inbox.try_recv().unwrap();
        batch.iter().find_map(|event| if let Event::Opened { session, .. } = event { Some(session) } else { None })
    });
    assert_ne!(second, first);
}

/// Windows reports such a client's ICMP errors as failures of the server's next receive.
fn a_client_that_has_gone_disturbs_no_other(place: &Place) {
    let mut server = Server::new(place.node());
    let staying = place.client();
    let (stays, gone) = (server.accept(&staying), server.accept(&place.client()));
    for _ in 0..10 {
        server.out.send(gone, b"anybody?").unwrap();
        server.assert_echo(&staying, stays, b"here");
    }
}

fn sending_first_opens_a_session_from_either_port(place: &Place) {
    let mut server = Server::new(place.node().port(place.ports[1]));
    let master = bind(Ipv4Addr::LOCALHOST);
    let address = master.local_addr().unwrap();
    server.out.send_first(address, b"heartbeat").unwrap();
    for port in place.ports {
        let Heard::Connected(session, peer) = server.next() else { panic!("not connected") };
        let (payload, from) = recv_from(&master);
        assert_eq!((&payload[..], from.port(), peer), (&b"heartbeat"[..], port, address));
        master.send_to(b"listed", from).unwrap();
        assert_eq!(server.next(), Heard::Packet(session, b"listed".to_vec(), port));
        server.out.send_first_from_port(place.ports[1], address, b"heartbeat").unwrap();
    }
    assert!(server.out.send_first_from_port(1, address, b"").is_err());
}

fn a_broadcast_reaches_every_session(place: &Place) {
    let mut server = Server::new(place.node());
    let clients = [(); 20].map(|()| place.client());
    let sessions = clients.each_ref().map(|client| server.accept(client));
    assert_eq!(server.out.broadcast(&sessions, &[7; 1000]), Ok(20));
    server.out.flush();
    clients.iter().for_each(|client| assert_eq!(recv(client), [7; 1000]));
}

fn each_port_has_its_own_sessions_and_answers(place: &Place) {
    let mut server = Server::new(place.builder().pool(place.ports[0]).pool(place.ports[1]));
    let client = bind(Ipv4Addr::LOCALHOST);
    // A connected socket hears only the port that it is connected to.
    let [first, second] = place.ports.map(|port| {
        client.connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        server.accept(&client)
    });
    assert_ne!(first, second);
    assert_eq!(server.out.nodes().len(), 1);
}

fn only_a_client_that_returns_its_own_cookie_is_heard(place: &Place) {
    let mut server = Server::new(place.node().port(place.ports[1]).cookies());
    let (client, thief) = (place.client(), place.client());
    client.send(b"a first datagram").unwrap();
    let answer = answer_challenge(&recv(&client)).unwrap();
    thief.send(&answer).unwrap();
    thief.send(b"a first datagram").unwrap();
    assert_ne!(answer_challenge(&recv(&thief)).unwrap(), answer);

    client.send(&answer).unwrap();
    let session = server.expect_opened(&client);
    server.out.accept(session).unwrap();
    server.assert_echo(&client, session, b"a first datagram");
    server.open(&client_of((Ipv4Addr::LOCALHOST, place.ports[1]).into()), b"a query needs no cookie");
}

fn a_key_that_nobody_else_wants_is_owned_until_it_is_released(place: &Place) {
    let mut server = Server::new(place.node());
    server.out.watch_keys("room/").unwrap();
    server.out.claim_key("room/1").unwrap();
    assert_eq!(server.next(), Heard::Owner("room/1".to_owned(), Some(server.out.id())));
    server.out.release_key("room/1");
    assert_eq!(server.next(), Heard::Owner("room/1".to_owned(), None));
}

fn a_lone_node_sees_itself_and_finds_no_other(place: &Place) {
    let mut server = Server::new(place.node().name("alone"));
    let session = server.accept(&place.client());
    let own = until("the session to be counted", || server.out.nodes().pop().filter(|own| own.sessions == Some(1)));
    assert_eq!((own.id, &own.name[..], own.state), (server.out.id(), "alone", NodeState::Serving));

    assert_eq!(server.out.send_message_to("other", b"hello"), Err(SendError::NoSuchNode));
    assert_eq!(server.out.begin_hand_off(session, NodeId::from_bits(own.id.to_bits() + 1)), Err(SendError::NoSuchNode));
}

fn a_node_drains_itself_and_serves_again(place: &Place) {
    let (mut server, player) = (Server::new(place.node()), place.client());
    let session = server.accept(&player);
    server.out.set_draining(true);
    assert_eq!(server.next(), Heard::Draining);
    let turned_away = place.client();
    turned_away.send(b"hello").unwrap();
    server.assert_echo(&player, session, b"still here");

    server.out.set_draining(false);
    assert_eq!(server.next(), Heard::Serving);
    server.accept(&place.client());
}

fn a_port_is_refused_while_a_node_has_it_and_free_afterwards(place: &Place) {
    let first = Server::new(place.node());
    let refusal = place.node().attach().unwrap_err().to_string();
    assert!(refusal.contains(&place.ports[0].to_string()), "{refusal}");
    drop(first);
    drop(until("the port to be free", || place.node().attach().ok()));

    let mut anywhere = Server::new(place.builder().port(0));
    anywhere.accept(&client_of((Ipv4Addr::LOCALHOST, anywhere.inbox.port()).into()));
}

fn a_wait_ends_at_its_deadline(place: &Place) {
    let mut server = Server::new(place.node());
    let deadline = Instant::now() + Duration::from_millis(50);
    assert!(server.inbox.recv_until(deadline).unwrap().is_empty());
    assert!(Instant::now() >= deadline);
}

//! What a node is told of a packet's IP header, and what the IP headers of its replies hold.

use bytemuck::Zeroable;
use net64_abi::command::Command;
use net64_abi::packet::{Datagram, Span};
use net64_abi::record::{EventRecord, IpOptions, PacketInfo};
use net64_engine::Affected;

use crate::harness::{Client, Event, Headers, Node, Reply, Route, Router, for_seeds, random_bytes};

const OPTIONS: IpOptions = IpOptions { tos: 0xb9, dont_fragment: true };
const SCOPE: u32 = 7;

/// A client of each family with the scope that a socket would report, of which one is link-local.
fn clients_and_scopes() -> [(Client, u32); 3] {
    let [address, server] = ["[fe80::9]:40000", "[fe80::1]:7777"].map(|text| text.parse().unwrap());
    [(Client::v4(0), 0), (Client::v6(0), 0), (Client { address, server, ..Client::v6(0) }, SCOPE)]
}

fn info(client: Client, scope: u32, tos: u8) -> Option<PacketInfo> {
    Some(PacketInfo { local_ip: client.flow().local_ip.0, scope, tos, unused: 0, local_port: client.flow().local_port })
}

/// Has a datagram arrive at a loop through the kernel, and turns the loops until it has been lent.
fn receive_datagram(router: &mut Router, at: usize, (client, scope): (Client, u32), tos: u8, payload: &[u8]) {
    router.loops[at].receive_datagram_with(client.flow(), payload, |datagram| {
        datagram.scope = scope;
        datagram.options.tos = tos;
    });
    router.turn();
    router.turn();
}

fn command(kind: u16, session: &Event, peer: Client) -> Command {
    Command {
        kind,
        session: session.session.to_bits(),
        peer_ip: peer.flow().peer_ip.0,
        peer_port: peer.address.port(),
        options: OPTIONS.to_bits(),
        ..Zeroable::zeroed()
    }
}

/// The one datagram that has left since the last look.
#[track_caller]
fn sent_datagram(router: &mut Router) -> Datagram {
    match router.transmit()[..] {
        [Reply::Datagram { datagram, .. }] => datagram,
        ref replies => panic!("{replies:?}"),
    }
}

#[test]
fn every_packet_has_its_tos_local_address_and_scope_whichever_way_it_came() {
    for (client, scope) in clients_and_scopes() {
        let mut router = Router::with(|settings| settings.sizes.loops = 2);
        let mut node = router.attach(0);
        receive_datagram(&mut router, 0, (client, scope), 0xb9, b"hello");
        let opened = node.take_one();
        assert_eq!((opened.kind, opened.info), (EventRecord::OPENED, info(client, scope, 0xb9)));

        for tos in 0..=u8::MAX {
            // The session is pending for the first few.
            if tos == 8 {
                node.accept(&opened);
                router.transmit();
            }
            // The second loop forwards what it gets.
            for at in 0..2 {
                for payload in [&[1; 10][..], &[2; 300]] {
                    router.loops[at].receive_frame(&Client { tos, ..client }.frame(payload));
                    receive_datagram(&mut router, at, (client, scope), tos, payload);
                }
                receive_datagram(&mut router, at, (client, scope), tos, &[3; 5000]);
                let infos: Vec<_> = node.take().iter().map(|event| event.info).collect();
                assert_eq!(infos, [info(client, scope, tos); 5]);
            }
        }
    }
}

#[test]
fn packets_that_are_held_for_a_hand_off_keep_their_info() {
    for (client, scope) in clients_and_scopes() {
        let mut router = Router::new();
        let mut node = router.attach(0);
        receive_datagram(&mut router, 0, (client, scope), 0, b"hello");
        let session = node.take_one();
        node.accept(&session);
        router.transmit();
        let taker = router.attach(1);
        node.try_push_command(0, Command { node: taker.welcome.address, ..command(Command::FENCE, &session, client) });
        router.turn();
        assert_eq!(node.take_one().kind, EventRecord::FENCED);

        router.receive_frame(&Client { tos: 1, ..client }.frame(b"frame"));
        receive_datagram(&mut router, 0, (client, scope), 2, b"datagram");
        assert_eq!(node.take(), []);
        node.try_push_command(0, command(Command::RESUME, &session, client));
        router.turn();
        let held = node.take().into_iter().filter(|event| event.kind == EventRecord::PACKET);
        let expected = [1, 2].map(|tos| (EventRecord::HELD, info(client, scope, tos)));
        assert_eq!(held.map(|event| (event.detail, event.info)).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_roaming_client_is_described_challenged_and_then_answered_at_its_new_address() {
    for (client, scope) in clients_and_scopes() {
        let (mut router, mut node) = Router::with_token();
        let session = router.connect(&mut node, Client::v6(1));
        receive_datagram(&mut router, 0, (client, scope), 0x29, b"hello again");
        let roamed = node.take_one();
        assert_eq!((roamed.kind, roamed.info), (EventRecord::ROAMED, info(client, scope, 0x29)));

        node.try_push_command(0, command(Command::CHALLENGE, &session, client));
        node.try_push_command(0, command(Command::CONFIRM, &session, client));
        router.turn();
        let challenge = sent_datagram(&mut router);
        assert_eq!((challenge.flow, challenge.scope, challenge.options), (client.flow(), scope, OPTIONS));

        router.receive_frame(&Client { tos: 3, ..client }.frame(b"hello"));
        assert_eq!(node.take_one().info, info(client, scope, 3));
        node.send(&session, b"welcome");
        let reply = sent_datagram(&mut router);
        assert_eq!((reply.flow, reply.scope), (client.flow(), scope));
    }
}

#[test]
fn every_kind_of_reply_takes_its_options_and_its_sessions_scope_to_the_kernel() {
    let kinds: [fn(&mut Node, &Event, &[u8]); 3] =
        [|node, to, payload| _ = node.send(to, payload), Node::vouch, Node::share];
    for (client, scope) in clients_and_scopes() {
        let mut router = Router::new();
        let mut node = router.attach(0);
        receive_datagram(&mut router, 0, (client, scope), 0xff, &[0; 100]);
        let session = node.take_one();
        for _pending_and_accepted in 0..2 {
            for options in [OPTIONS, IpOptions::default(), IpOptions { tos: 0xff, dont_fragment: false }] {
                node.options = options;
                for send in kinds {
                    send(&mut node, &session, b"reply");
                    let datagram = sent_datagram(&mut router);
                    assert_eq!((datagram.options, datagram.scope), (options, scope));
                }
            }
            node.accept(&session);
        }
    }
}

#[test]
fn a_first_datagram_has_its_options_and_scope_even_if_another_loop_sends_it() {
    for (client, scope) in [(Client::v4(1), 0), (Client::v6(1), SCOPE)] {
        let mut router = Router::with(|settings| settings.sizes.loops = 2);
        let mut node = router.attach(0);
        let other = router.connect(&mut node, Client::v4(0));
        // The first makes loop 0 the flow's home.
        for lane in [0, 1] {
            let send_first = command(Command::SEND_FIRST, &other, client).with_source([0; 16]);
            node.try_push_command(lane, Command { scope, ..send_first });
            for _ in 0..3 {
                router.turn();
            }
            let datagram = sent_datagram(&mut router);
            assert_eq!((datagram.flow, datagram.options, datagram.scope), (client.flow(), OPTIONS, scope));
        }
        assert_eq!(router.counters().forwarded, 1);
    }
}

fn random_route(random: &mut fastrand::Rng) -> Route {
    let mut next_hop = [0; 6];
    random.fill(&mut next_hop);
    next_hop[0] &= !1;
    Route {
        next_hop,
        ttl: random.u8(1..),
        dont_fragment: random.bool(),
        flow_label: random.u32(..1 << 20),
        dscp: random.bool().then(|| random.u8(..64)),
        ..Route::default()
    }
}

#[test]
fn a_frame_is_the_one_that_the_kernel_would_have_sent_but_for_its_id() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let sessions = Client::of_each_family().map(|client| (client, router.connect(&mut node, client)));
    for_seeds(500, |random| {
        let (client, session) = random.choice(&sessions).unwrap();
        let route = random_route(random);
        router.loops[0].backend.route = route.clone();
        router.loops[0].ingress.end_leases_of(&Affected::all(), 0);
        router.turn();
        node.options.tos = random.u8(..);
        let longest = router.longest_payload(*client);
        assert!(router.reply(&mut node, session, &vec![0; longest]).wants_frame());

        for _ in 0..20 {
            let len = if random.bool() { random.usize(..140) } else { random.usize(..=longest) };
            let payload = random_bytes(random, len);
            node.options = IpOptions { tos: node.options.tos & !3 | random.u8(..4), dont_fragment: random.bool() };
            match random.u8(..3) {
                0 => _ = node.send(session, &payload),
                1 => node.vouch(session, &payload),
                _ => node.share(session, &payload),
            }
            let [Reply::Frame { bytes, .. }] = &router.transmit()[..] else { panic!("no frame for {route:?}") };

            let span = Span { offset: 0, len: len as u32 };
            let headers = route.headers(&Datagram { options: node.options, ..Datagram::new(client.flow(), span) });
            let id = u16::from_be_bytes([bytes[18], bytes[19]]);
            assert_eq!(*bytes, Headers { id, ..headers }.frame(&payload), "{headers:?}");
        }
    });
}

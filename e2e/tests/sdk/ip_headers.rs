//! What a node learns of a packet's IP header, and what it chooses of the headers that it sends.

use std::net::{SocketAddr, SocketAddrV6, UdpSocket};
use std::time::Instant;

use net64_e2e::{
    Client, Sandbox, Setup, TEST_TIMEOUT, TestNode, TestRouter, on_every_backend, recv_with_tos, run_on, set_tos, until,
};
use net64_node::{Event, Inbox, Session, Socket};

on_every_backend!(
    each_packet_has_its_local_address_and_its_own_tos,
    every_way_of_sending_has_the_tos_that_was_set_when_it_was_queued,
    a_datagram_that_may_not_be_fragmented_is_dropped_if_it_is_too_long,
    a_link_local_client_has_its_scope_and_is_answered_with_or_without_it,
);

/// Enough packets for a session to move from the kernel's path to XDP.
const ROUNDS: u8 = 20;

/// Starts a router that has two addresses of each family on a veth pair, or returns `None` if the test is to be
/// skipped.
fn router_on_a_link(setup: Setup, flags: &str) -> Option<TestRouter> {
    if !Setup::Xdp.can_run() {
        return None;
    }
    let sandbox = Sandbox::new(setup.network().or_else(|| Setup::Xdp.network()));
    // An address that is not preferred is served, but is never the source when a node sends first.
    run_on(
        sandbox.server(),
        "ip address add 192.0.2.9/24 dev server0; ip address add 2001:db8::9/64 dev server0 nodad preferred_lft 0
         ip address add fe80::1/64 dev server0 nodad",
    );
    run_on(sandbox.client_host(), "ip address add fe80::2/64 dev client0 nodad");
    let iface = if setup.is_xdp() { "" } else { "--iface server0" };
    Some(sandbox.start_router(&setup.flags(&format!("{iface} {flags}"))))
}

fn open_socket(router: &TestRouter) -> Socket {
    let socket = router.node().socket().unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket
}

/// Waits for one batch, and returns the local address and the TOS in each of its events.
fn infos(inbox: &mut Inbox, mut on_event: impl FnMut(Event<'_>)) -> Vec<(SocketAddr, u8)> {
    let batch = inbox.recv_until(Instant::now() + TEST_TIMEOUT).unwrap();
    let info_of = |event| match event {
        Event::Opened { info, .. } | Event::Packet { info, .. } => (info.local_addr(), info.tos()),
        other => panic!("unexpected {other:?}"),
    };
    batch.iter().inspect(|&event| on_event(event)).map(info_of).collect()
}

fn each_packet_has_its_local_address_and_its_own_tos(setup: Setup) {
    let Some(router) = router_on_a_link(setup, "") else { return };
    let (mut inbox, mut out) = router.attach();

    for server in ["192.0.2.1:7777", "192.0.2.9:7777", "[2001:db8::1]:7777", "[2001:db8::9]:7777"] {
        let server = server.parse().unwrap();
        let client = router.client_of(server, 0);
        let before = router.status().packets.received_by.xdp;
        let mut round = 0_u8;
        until("ten packets on the backend's own path", || {
            let tos = !round.wrapping_mul(13);
            set_tos(&client.0, tos);
            // Every fifth packet is in fragments, and needs a large buffer.
            client.send(&vec![round; if round % 5 == 4 { 5000 } else { 100 }]);
            let seen = infos(&mut inbox, |event| {
                if let Event::Packet { session, .. } = event {
                    out.accept(session).unwrap();
                    out.send(session, b"heard").unwrap();
                }
            });
            assert_eq!(seen, vec![(server, tos); if round == 0 { 2 } else { 1 }]);
            out.flush();
            assert_eq!(recv_with_tos(&client.0), (b"heard".to_vec(), 0));
            round = round % u8::MAX + 1;
            if setup.is_xdp() { router.status().packets.received_by.xdp >= before + 10 } else { round == 10 }
        });
    }
}

/// Sends in each way that needs a session, with the outbox's own TOS and with `other`, and checks what the client sees.
#[track_caller]
fn assert_marks(node: &mut TestNode, session: Session, client: &Client, other: u8) {
    // These have one length, so the router would join them in one message if they had one TOS.
    node.out.send(session, b"reply").unwrap();
    node.out.with_tos(other).send(session, b"other").unwrap();
    node.out.send_vouched(session, b"vouch").unwrap();
    node.out.broadcast(&[session], b"share").unwrap();
    node.out.with_tos(other).broadcast(&[session], b"other").unwrap();
    node.out.flush();
    let usual = node.out.tos();
    for (payload, tos) in [("reply", usual), ("other", other), ("vouch", usual), ("share", usual), ("other", other)] {
        assert_eq!(recv_with_tos(&client.0), (payload.into(), tos));
    }
}

fn every_way_of_sending_has_the_tos_that_was_set_when_it_was_queued(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let mut node = TestNode::named(&router, "marker");

    for ipv6 in [false, true] {
        let client = router.client_over(ipv6);
        let session = node.admit(&client, b"");
        // The ECN changes in every round. Replies leave by XDP once the kernel has been seen to send their DSCP.
        let mut ecn = 0;
        let mut rounds = 0;
        until("four rounds on the backend's own path", || {
            let before = router.status().packets.sent_by.xdp;
            ecn = (ecn + 1) % 4;
            node.out.set_tos(0xb8 | ecn);
            assert_marks(&mut node, session, &client, 0xb8 | (3 - ecn));
            if !setup.is_xdp() || router.status().packets.sent_by.xdp > before {
                rounds += 1;
            }
            rounds == 4
        });
        for other in [0, 0x04, 0xff] {
            assert_marks(&mut node, session, &client, other);
        }
        node.reply(session, &[7; 5000]);
        assert_eq!(recv_with_tos(&client.0), (vec![7; 5000], node.out.tos()));

        let master = router.unconnected_socket(ipv6);
        node.out.with_tos(0xb9).send_first(master.local_addr().unwrap(), b"first").unwrap();
        node.expect(&["Connected"]);
        assert_eq!(recv_with_tos(&master), (b"first".to_vec(), 0xb9));
    }

    node.out.set_tos(0x2a);
    router.take_over(&setup.flags(""));
    let client = router.client();
    client.send(b"hello");
    node.expect(&["Opened"]);
    let (session, _) = node.expect_packet(b"hello");
    node.reply(session, b"still");
    assert_eq!(recv_with_tos(&client.0), (b"still".to_vec(), 0x2a));
}

fn a_datagram_that_may_not_be_fragmented_is_dropped_if_it_is_too_long(setup: Setup) {
    let Some(router) = router_on_a_link(setup, "") else { return };
    let mut node = TestNode::named(&router, "prober");

    for (ipv6, longest) in [(false, 1472), (true, 1452)] {
        let client = router.client_over(ipv6);
        let session = node.admit(&client, b"");
        node.out.set_dont_fragment(true);
        for _ in 0..ROUNDS {
            node.out.send(session, &vec![1; longest + 1]).unwrap();
            node.reply(session, &vec![2; longest]);
            assert!(client.recv() == vec![2; longest]);
        }
        node.out.send_first(client.address(), &vec![3; longest + 1]).unwrap();
        node.out.set_dont_fragment(false);
        node.out.send_first(client.address(), &vec![4; longest + 1]).unwrap();
        node.out.flush();
        assert!(client.recv() == vec![4; longest + 1]);
        node.reply(session, &vec![5; longest + 1]);
        assert!(client.recv() == vec![5; longest + 1]);
    }
    let refused = 2 * (u64::from(ROUNDS) + 1);
    router.wait_for("each drop to be counted", |status| status.drops.values().sum::<u64>() == refused);
}

/// The address of this port at `fe80::HOST`, on an interface of the calling thread's host.
fn link_local(host: u16, port: u16, interface: &str) -> SocketAddr {
    let scope = nix::net::if_::if_nametoindex(interface).unwrap();
    SocketAddrV6::new([0xfe80, 0, 0, 0, 0, 0, 0, host].into(), port, 0, scope).into()
}

fn link_local_client(router: &TestRouter) -> Client {
    Client(router.on_client(|| {
        let socket = UdpSocket::bind(link_local(2, 4000, "client0")).unwrap();
        socket.connect(link_local(1, 7777, "client0")).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket
    }))
}

fn a_link_local_client_has_its_scope_and_is_answered_with_or_without_it(setup: Setup) {
    let Some(router) = router_on_a_link(setup, "") else { return };
    let socket = open_socket(&router);
    // A send that did not find the client's session would now fail, instead of opening another.
    socket.set_manual_accept(true);
    let client = link_local_client(&router);
    let (peer, local) = router.on_server(|| (link_local(2, 4000, "server0"), link_local(1, 7777, "server0")));

    // The session is first opened by the client, and then by the node.
    for node_sends_first in [false, true] {
        if node_sends_first {
            socket.send_first(b"first", SocketAddr::new(peer.ip(), peer.port())).unwrap();
            assert_eq!(client.recv(), b"first");
        }
        for _ in 0..ROUNDS {
            client.send(b"hello");
            let received = socket.recv_with_info(&mut [0; 16]).unwrap();
            assert_eq!((received.peer, received.local_addr), (peer, local));
            socket.accept(peer).unwrap();
            for address in [peer, SocketAddr::new(peer.ip(), peer.port())] {
                socket.send_to(b"reply", address).unwrap();
                assert_eq!(client.recv(), b"reply");
            }
        }
        assert_eq!(router.status().sessions.accepted, 1);
        socket.close(peer);
    }
}

#[test]
fn a_tokio_socket_reads_and_sets_the_tos() {
    let router = TestRouter::start(Setup::Socket, "");
    let client = router.client();
    set_tos(&client.0, 0x29);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let socket = net64_tokio::Socket::new(open_socket(&router)).unwrap();
        socket.get_ref().set_tos(0x20);
        client.send(b"hello");
        let received = tokio::time::timeout(TEST_TIMEOUT, socket.recv_with_info(&mut [0; 16])).await.unwrap().unwrap();
        assert_eq!((received.len, received.peer), (5, client.address()));
        assert_eq!((received.local_addr, received.tos), (router.address(), 0x29));

        socket.send_with_tos(b"one", received.peer, 0xba).await.unwrap();
        socket.send_to(b"two", received.peer).await.unwrap();
        assert_eq!(recv_with_tos(&client.0), (b"one".to_vec(), 0xba));
        assert_eq!(recv_with_tos(&client.0), (b"two".to_vec(), 0x20));
    });
}

#[test]
fn an_inherited_link_local_client_keeps_its_scope() {
    let Some(router) = router_on_a_link(Setup::Socket, "--inherit") else { return };
    let client = link_local_client(&router);
    let mut first = TestNode::named(&router, "first");
    first.admit(&client, b"");
    let mut heir = TestNode::named(&router, "heir");
    drop(first);
    heir.expect(&["Inherited", &router.on_server(|| link_local(2, 4000, "server0")).to_string()]);
}

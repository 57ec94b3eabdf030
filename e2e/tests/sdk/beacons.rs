//! A node sends to a broadcast or multicast address, and hears who answers.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use net64_e2e::{Sandbox, Setup, TEST_TIMEOUT, TestNode, TestRouter, on_every_backend, recv_from, run_on};
use net64_testbed::wait_until;

on_every_backend!(a_beacon_is_heard_and_its_answer_opens_a_session, a_socket_sends_beacons_however_it_accepts_clients);

const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, 7);

/// Starts a router on a veth pair, whose host has the routes that a kernel socket would need for beacons. Returns
/// `None` if the test is to be skipped.
fn router_on_a_lan(setup: Setup) -> Option<TestRouter> {
    if !Setup::Xdp.can_run() {
        return None;
    }
    let sandbox = Sandbox::new(setup.network().or_else(|| Setup::Xdp.network()));
    run_on(sandbox.server(), "ip route add 224.0.0.0/4 dev server0; ip route add 255.255.255.255 dev server0");
    Some(sandbox.start_router(&setup.flags(if setup.is_xdp() { "" } else { "--iface server0" })))
}

/// Returns a listener on the clients' host for each kind of group, with the address at which the server reaches it.
fn listeners(router: &TestRouter) -> Vec<(UdpSocket, SocketAddr)> {
    let link = router.on_server(|| nix::net::if_::if_nametoindex("server0")).unwrap();
    let groups = ["255.255.255.255", "192.0.2.255", &GROUP_V4.to_string(), "[ff02::1]"].map(str::to_owned);
    let groups = groups.into_iter().chain([format!("[ff02::1%{link}]"), format!("[{GROUP_V6}]")]);
    let listen = |group: String| {
        let is_ipv6 = group.starts_with('[');
        let socket = UdpSocket::bind(if is_ipv6 { "[::]:0" } else { "0.0.0.0:0" }).unwrap();
        if is_ipv6 {
            socket.join_multicast_v6(&GROUP_V6, nix::net::if_::if_nametoindex("client0").unwrap()).unwrap();
        } else {
            socket.join_multicast_v4(&GROUP_V4, &router.client_host().ipv4).unwrap();
        }
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let address = format!("{group}:{}", socket.local_addr().unwrap().port()).parse().unwrap();
        (socket, address)
    };
    router.on_client(|| groups.map(listen).collect())
}

fn a_beacon_is_heard_and_its_answer_opens_a_session(setup: Setup) {
    let Some(router) = router_on_a_lan(setup) else { return };
    let mut node = TestNode::named(&router, "lighthouse");

    for (listener, group) in &listeners(&router) {
        node.out.send_first(*group, b"beacon").unwrap();
        node.expect(&["Connected"]);
        let (payload, server) = recv_from(listener);
        assert_eq!((&payload[..], server.port()), (&b"beacon"[..], router.port), "{group}");

        listener.send_to(b"here", server).unwrap();
        node.expect(&["Opened"]);
        let (session, peer) = node.expect_packet(b"here");
        assert!(peer.port() == group.port() && peer.ip() != group.ip(), "{peer} answered {group}");
        node.reply(session, b"hello");
        assert_eq!(recv_from(listener), (b"hello".to_vec(), server));
    }
}

fn a_socket_sends_beacons_however_it_accepts_clients(setup: Setup) {
    let Some(router) = router_on_a_lan(setup) else { return };
    let socket = router.node().socket().unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let listeners = [listeners(&router), listeners(&router)];

    router.on_server(|| {
        for (accepts_manually, listeners) in [false, true].into_iter().zip(&listeners) {
            socket.set_manual_accept(accepts_manually);
            // The second beacon to each group finds what the first has left behind.
            for (listener, group) in listeners.iter().chain(listeners) {
                socket.send_to(b"beacon", group).unwrap();
                let (payload, server) = recv_from(listener);
                assert_eq!(payload, b"beacon", "{group}");

                listener.send_to(b"here", server).unwrap();
                let (_, peer) = socket.recv_from(&mut [0; 16]).unwrap();
                socket.send_to(b"hello", peer).unwrap();
                assert_eq!(recv_from(listener), (b"hello".to_vec(), server));
            }
        }
        assert_eq!(socket.send_to(b"late", "192.0.2.3:9").unwrap_err().kind(), ErrorKind::NotConnected);
    });
    assert!(socket.take_error().unwrap().is_none());
}

#[test]
fn a_socket_tells_of_a_send_that_had_no_route() {
    let Some(router) = router_on_a_lan(Setup::Socket) else { return };
    let socket = router.node().socket().unwrap();
    socket.send_to(b"heartbeat", "198.51.100.1:9").unwrap();

    let error = wait_until("an error", || {
        socket.try_recv_from(&mut []).unwrap_err();
        socket.take_error().unwrap()
    });
    let error = error.unwrap();
    assert!(error.kind() == ErrorKind::NetworkUnreachable && error.to_string().contains("198.51.100.1:9"), "{error}");
    assert!(socket.take_error().unwrap().is_none());
}

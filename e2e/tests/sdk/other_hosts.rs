//! A socket sends to other hosts, or fails at the call, as a kernel socket does. Each test has a network of its own.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};

use net64_e2e::{Sandbox, Setup, TEST_TIMEOUT, TestNode, TestRouter, freeze, recv_from, run_on};
use net64_node::Socket;
use rustix::process::Signal;

fn start(flags: &str) -> Option<TestRouter> {
    Setup::Xdp.can_run().then(|| Sandbox::new(Setup::Xdp.network()).start_router(flags))
}

/// Opens a socket in the router's network namespace.
fn socket_beside(router: &TestRouter) -> Socket {
    let socket = router.on_server(|| router.node().socket()).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket
}

fn assert_hears(socket: &Socket, payload: &[u8]) {
    let mut buffer = [0; 64];
    let (len, _) = socket.recv_from(&mut buffer).unwrap();
    assert_eq!(&buffer[..len], payload);
}

#[test]
fn the_default_router_reaches_other_hosts_and_lets_in_only_their_answers() {
    for backend in ["--backend socket", "--backend auto"] {
        let Some(mut router) = start(backend) else { return };
        let socket = socket_beside(&router);
        let mut masters = Vec::new();
        for ipv6 in [false, true] {
            let master = router.unconnected_socket(ipv6);
            socket.send_to(b"heartbeat", master.local_addr().unwrap()).unwrap();
            let (payload, from) = recv_from(&master);
            assert_eq!((&payload[..], from), (&b"heartbeat"[..], (router.server_ip(ipv6), router.port).into()));
            masters.push((master, from));
        }

        for round in 0..3 {
            match round {
                1 => router.take_over(backend),
                2 => router.crash_and_restart(backend),
                _ => {}
            }
            for (master, server) in &masters {
                router.unconnected_socket(server.is_ipv6()).send_to(b"stranger", server).unwrap();
                master.send_to(b"listed", server).unwrap();
                assert_hears(&socket, b"listed");
                socket.send_to(b"thanks", master.local_addr().unwrap()).unwrap();
                assert_eq!(recv_from(master), (b"thanks".to_vec(), *server));
            }
            assert_eq!(router.status().drops["no_node"], 2);
        }

        // The host's address is given back with the port.
        drop(socket);
        router.wait_for("the node to leave", |status| status.nodes.len() + status.nodes_leaving == 0);
        router.on_server(|| UdpSocket::bind(router.address())).unwrap();
    }
}

#[test]
fn the_default_router_lets_in_the_answers_to_a_beacon() {
    let Some(router) = start("") else { return };
    let socket = socket_beside(&router);
    let listener = router.client_host().namespace.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    listener.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.send_to(b"beacon", ("192.0.2.255", listener.local_addr().unwrap().port())).unwrap();
    let (_, server) = recv_from(&listener);
    listener.send_to(b"here", server).unwrap();
    assert_hears(&socket, b"here");
}

#[test]
fn a_node_is_told_if_another_program_has_the_port_on_the_hosts_address() {
    let Some(router) = start("--backend socket") else { return };
    let mut node = TestNode::named(&router, "caller");
    let _other = router.on_server(|| UdpSocket::bind(router.address())).unwrap();
    node.out.send_first(router.unconnected_socket(false).local_addr().unwrap(), b"heartbeat").unwrap();
    node.expect(&["Unreachable", "NoRoute"]);
    router.process.wait_for_output("another program has").unwrap();
}

fn kind_of(outcome: io::Result<usize>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[test]
fn a_send_with_no_route_fails_as_on_a_kernel_socket() {
    for flags in ["", "--listen ::", "--iface server0"] {
        let Some(router) = start(flags) else { return };
        let socket = socket_beside(&router);
        let kernel = router.on_server(|| UdpSocket::bind("[::]:0")).unwrap();
        for (kind, peer) in [("blackhole", "203.0.113.1"), ("prohibit", "203.0.113.2"), ("unreachable", "203.0.113.3")]
        {
            run_on(router.server(), &format!("ip route add {kind} {peer}"));
            assert!(socket.send_to(b"x", (peer, 9)).is_err() && kernel.send_to(b"x", (peer, 9)).is_err(), "{kind}");
        }
        for peer in ["198.51.100.1:9", "[2001:db8:1::1]:9", "192.0.2.2:9", "[2001:db8::2]:9"] {
            assert_eq!(kind_of(socket.send_to(b"x", peer)), kind_of(kernel.send_to(b"x", peer)), "{flags}: {peer}");
        }
        assert_eq!(kind_of(socket.send_to(b"x", "198.51.100.1:9")), Some(ErrorKind::NetworkUnreachable));
    }
}

#[test]
fn a_router_that_was_told_to_keep_to_loopback_has_sends_to_other_hosts_fail() {
    let Some(router) = start("--listen 127.0.0.1") else { return };
    let socket = socket_beside(&router);
    for peer in ["192.0.2.2:9", "[2001:db8::2]:9", "[::1]:9"] {
        assert_eq!(kind_of(socket.send_to(b"x", peer)), Some(ErrorKind::NetworkUnreachable), "{peer}");
    }
    socket.send_to(b"x", "127.0.0.1:9").unwrap();
}

#[test]
fn a_send_that_must_not_be_fragmented_fails_from_the_length_at_which_a_kernel_sockets_does() {
    use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};

    let Some(router) = start("--iface server0") else { return };
    run_on(
        router.server(),
        "ip route add 192.0.2.2 dev server0 mtu 1400; ip route add 2001:db8::2 dev server0 mtu 1400",
    );
    let socket = socket_beside(&router);
    socket.set_dont_fragment(true);
    let kernel = router.on_server(|| UdpSocket::bind("[::]:0")).unwrap();
    sockopt::set_ip_mtu_discover(&kernel, Ipv4PathMtuDiscovery::DO).unwrap();
    sockopt::set_ipv6_mtu_discover(&kernel, Ipv6PathMtuDiscovery::DO).unwrap();

    for peer in ["192.0.2.2:9", "[2001:db8::2]:9"] {
        let peer: SocketAddr = peer.parse().unwrap();
        for len in [100, 1352, 1353, 1372, 1373, 5000] {
            let payload = vec![0; len];
            assert_eq!(socket.send_to(&payload, peer).is_ok(), kernel.send_to(&payload, peer).is_ok(), "{peer}: {len}");
        }
        assert!(socket.send_to(&[0; 1400], peer).unwrap_err().to_string().contains("over the limit of 13"));
    }
}

#[test]
fn the_datagrams_of_a_node_that_leaves_at_once_reach_other_hosts() {
    let Some(router) = start("--backend socket") else { return };
    let masters = [false, true].map(|is_v6| router.unconnected_socket(is_v6));
    let (inbox, mut out) = router.attach();

    freeze(&router.process);
    for master in &masters {
        out.send_first(master.local_addr().unwrap(), b"goodbye").unwrap();
    }
    out.flush();
    drop((inbox, out));
    router.process.signal(Signal::CONT);
    for master in &masters {
        assert_eq!(recv_from(master).0, b"goodbye");
    }
}

//! How the router finds the address from which a node sends first.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::Path;

use net64_e2e::{Sandbox, Setup, TestNode, TestRouter, recv_from, run_on};
use net64_node::SendError;
use net64_testbed::Process;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

/// Has the node send first to `peer`, and returns the address that the datagram came from.
fn source_seen_by(peer: &UdpSocket, node: &mut TestNode) -> IpAddr {
    node.out.send_first(peer.local_addr().unwrap(), b"heartbeat").unwrap();
    node.expect(&["Connected"]);
    recv_from(peer).1.ip()
}

/// Lowers a process's limit so that it can open no further descriptor.
fn forbid_new_descriptors(process: &Process) {
    let is_open = |descriptor: &u64| Path::new(&format!("/proc/{}/fd/{descriptor}", process.pid())).exists();
    let lowest_free = (0..).find(|descriptor| !is_open(descriptor));
    let pid = Pid::from_raw(process.pid() as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: lowest_free, maximum: lowest_free }).unwrap();
}

#[test]
fn sending_first_makes_no_socket() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut node = TestNode::named(&router, "caller");
    // Once this is answered, the router has closed the descriptors that it needed only to attach the node.
    router.status();
    forbid_new_descriptors(&router.process);

    for ipv6 in [false, true] {
        assert_eq!(source_seen_by(&router.unconnected_socket(ipv6), &mut node), router.server_ip(ipv6));
    }
}

#[test]
fn the_source_follows_a_change_of_routes() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = Sandbox::new(Setup::Xdp.network()).start_router("--backend socket --listen ::");
    let mut node = TestNode::named(&router, "caller");
    run_on(router.server(), "ip address add 192.0.2.9/24 dev server0; ip address add 2001:db8::9/64 dev server0 nodad");

    for (ipv6, sources) in [(false, ["192.0.2.9", "192.0.2.1"]), (true, ["2001:db8::9", "2001:db8::1"])] {
        let peer = router.unconnected_socket(ipv6);
        let peer_address = peer.local_addr().unwrap();
        for source in sources {
            run_on(router.server(), &format!("ip route replace {} dev server0 src {source}", peer_address.ip()));
            assert_eq!(source_seen_by(&peer, &mut node).to_string(), source);
        }

        run_on(router.server(), &format!("ip route replace unreachable {}", peer_address.ip()));
        node.out.send_first(peer_address, b"heartbeat").unwrap();
        node.expect(&["Unreachable", "NoRoute"]);
    }
}

#[test]
fn a_link_local_peer_does_not_tie_the_next_one_to_its_link() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = Sandbox::new(Setup::Xdp.network()).start_router("--backend socket --iface server0");
    let mut node = TestNode::named(&router, "caller");
    run_on(
        router.server(),
        "ip link add spare0 type veth peer name spare1; ip link set spare0 up; ip link set spare1 up
         ip route add 2001:db8:7::/64 dev spare0",
    );

    for peer in ["[fe80::2]:9", "[2001:db8:7::2]:9"] {
        let peer: SocketAddr = peer.parse().unwrap();
        node.out.send_first(peer, b"heartbeat").unwrap();
        node.expect(&["Connected"]);
    }
}

#[test]
fn a_node_may_name_any_served_source_and_no_other() {
    if !Setup::Xdp.can_run() {
        return;
    }
    for flags in ["--backend socket --listen ::", "--backend xdp --iface server0"] {
        let sandbox = Sandbox::new(Setup::Xdp.network());
        run_on(
            sandbox.server(),
            "ip address add 192.0.2.9/24 dev server0; ip address add 2001:db8::9/64 dev server0 nodad",
        );
        let router = sandbox.start_router(flags);
        let mut node = TestNode::named(&router, "caller");

        for (ipv6, served, unserved) in [
            (false, ["192.0.2.9", "192.0.2.1"], ["192.0.2.77", "127.0.0.1"]),
            (true, ["2001:db8::9", "2001:db8::1"], ["2001:db8::77", "::1"]),
        ] {
            let peer = router.unconnected_socket(ipv6);
            let address = peer.local_addr().unwrap();
            for source in served {
                node.out.send_first_from(source.parse().ok(), address, b"late").unwrap();
                node.expect(&["Connected"]);
                let (_, from) = recv_from(&peer);
                assert_eq!(from.ip().to_string(), source);
                peer.send_to(b"answer", from).unwrap();
                node.expect_packet(b"answer");
            }
            for source in unserved {
                node.out.send_first_from(source.parse().ok(), address, b"forged").unwrap();
                node.expect(&["Unreachable", "NoRoute"]);
            }
            let other_family = Some(router.server_ip(!ipv6));
            assert_eq!(node.out.send_first_from(other_family, address, b""), Err(SendError::BadAddress));
        }
    }
}

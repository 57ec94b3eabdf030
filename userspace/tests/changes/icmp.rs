//! What a real gateway says about a path.

use std::net::{IpAddr, UdpSocket};

use net64_testbed::{Namespace, Network, privileged, wait_until};

use crate::kit::{Watched, client, nothing, sh};

/// Makes the client the server's gateway to 198.51.100.0/24 and 2001:db8:1::/64, over a narrow link of its own.
fn behind_a_gateway() -> Network {
    let network = Network::new(1).unwrap();
    let gateway = "
        echo 1 > /proc/sys/net/ipv4/ip_forward
        echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
        echo 1 > /proc/sys/net/ipv4/conf/all/send_redirects
        echo 0 > /proc/sys/net/ipv4/icmp_ratelimit
        echo 0 > /proc/sys/net/ipv6/icmp/ratelimit
        ip link add near mtu 1300 type veth peer name far
        ip link set near up
        ip link set far up
        ip route add 198.51.100.0/24 dev near
        ip route add 2001:db8:1::/64 dev near";
    sh(&network.client.namespace, gateway);
    sh(&network.server.namespace, "ip route add default via 192.0.2.2; ip route add default via 2001:db8::2");
    network
}

fn send(namespace: &Namespace, to: &str, bytes: usize) {
    let socket = namespace.run(|| UdpSocket::bind("[::]:0")).unwrap();
    socket.send_to(&vec![0; bytes], (to.parse::<IpAddr>().unwrap(), 7777)).unwrap();
}

#[test]
fn a_narrow_path_or_a_redirect_concerns_the_quoted_destination() {
    if !privileged("raw sockets on a veth pair") {
        return;
    }
    let network = behind_a_gateway();
    let (server, gateway) = (&network.server.namespace, &network.client.namespace);
    let mut host = Watched::new(server, "");

    // Redirects come first, because the gateway sends none soon after another message.
    sh(gateway, "ip route add 198.51.100.8 via 192.0.2.3; ip route add 2001:db8:1::8 via fe80::3 dev client0");
    for destination in ["198.51.100.8", "2001:db8:1::8"] {
        send(server, destination, 10);
        assert_eq!(host.next_changes(), client(destination));
    }

    // "Port unreachable" is of no interest.
    send(server, "192.0.2.2", 10);
    send(server, "2001:db8::2", 10);
    for destination in ["198.51.100.7", "2001:db8:1::7"] {
        send(server, destination, 1400);
        assert_eq!(host.next_changes(), client(destination));
    }
}

#[test]
fn many_messages_are_read_a_few_at_a_time() {
    if !privileged("raw sockets on a veth pair") {
        return;
    }
    let network = behind_a_gateway();
    let server = &network.server.namespace;
    let mut host = Watched::new(server, "");
    send(server, "198.51.100.255", 1400);
    assert_eq!(host.next_changes(), client("198.51.100.255"));

    for number in 0..100 {
        send(server, &format!("198.51.100.{}", 2 * number), 1400);
    }
    let mut reported = 0;
    wait_until("every message to be reported", || {
        if host.is_readable() {
            let count = host.drain_once().clients.len();
            assert!(count <= 64, "{count}");
            reported += count;
        }
        (reported == 100).then_some(())
    })
    .unwrap();
    assert_eq!(host.drain(), nothing());
}

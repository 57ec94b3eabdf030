//! XDP beside the kernel's own traffic, and across queues.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use rustix::process::Signal;

use crate::kit::{Client, PATIENCE, Rig, Seen, Setup, Site, drops, events, open_session, run_on, succeed};

/// Pings the server over both families, and echoes a megabyte over TCP on the very port that the router serves.
fn assert_ping_and_tcp_work(site: &Site) {
    let client = &site.network.as_ref().unwrap().client.namespace;
    for ip in [false, true].map(|ipv6| site.server_ip(ipv6)) {
        let ping = succeed(client.command("ping").args(["-c", "3", "-A", "-W", "60", &ip.to_string()]));
        assert!(ping.contains("3 received"), "{ping}");

        let listener = site.on_server(|| TcpListener::bind((ip, site.port))).unwrap();
        let mut sender = client.run(|| TcpStream::connect((ip, site.port))).unwrap();
        let sent: Vec<u8> = (0..1_000_000).map(|n| (n % 251) as u8).collect();
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| listener.accept().unwrap().0.read_to_end(&mut received).unwrap());
            sender.write_all(&sent).unwrap();
            drop(sender);
        });
        assert!(received == sent);
    }
}

#[test]
fn ping_and_tcp_are_undisturbed_while_udp_is_steered_and_after_the_router_is_killed() {
    if !Setup::XdpThreads.can_run() {
        return;
    }
    let rig = Rig::start(Setup::XdpThreads, "--session-rate 1000000");
    let _echo = rig.echo("");
    let (client, mut echoes) = (rig.client(), 0);
    std::thread::scope(|scope| {
        let kernel_traffic = scope.spawn(|| assert_ping_and_tcp_work(&rig));
        while echoes == 0 || !kernel_traffic.is_finished() {
            client.assert_echo(echoes as usize % 1472);
            echoes += 1;
        }
    });
    let status = rig.status();
    assert_eq!((status.packets.received_by.xdp, status.packets.received_by.socket), (echoes, 0));
    assert_eq!(drops(&status), []);

    rig.router.signal(Signal::KILL);
    rig.router.wait_for_exit().unwrap();
    let server = &rig.network.as_ref().unwrap().server;
    assert!(!succeed(server.namespace.command("ip").args(["link", "show", &server.iface])).contains("xdp"));
    assert_ping_and_tcp_work(&rig);
}

#[test]
fn a_flow_over_every_queue_and_the_companion_socket_is_one_session() {
    if !Setup::XdpThreads.can_run() {
        return;
    }
    let rig = Rig::start(Setup::XdpThreads, "--pending-timeout off");
    let (mut inbox, mut out) = rig.attach();
    let client = rig.client();
    let (peer, server) = (client.address(), client.0.peer_addr().unwrap());
    let session = open_session(&client, &mut inbox, b"first");
    let mut exchange = |payload: &[u8]| {
        client.send(payload);
        assert!(events(&mut inbox, 1) == [Seen::Packet(session, peer, payload.to_vec())]);
        out.send(session, payload).unwrap();
        out.flush();
        assert!(client.recv() == payload);
    };

    // Each `connect` draws a new hash, by which the client's kernel picks the queue.
    for _ in 0..1000 {
        client.0.connect(server).unwrap();
        exchange(b"by whichever queue");
        if rig.status().queues.iter().all(|queue| queue.received > 0) {
            break;
        }
    }
    exchange(&[7; 3000]);

    let status = rig.status();
    assert_eq!(status.queues.iter().filter(|queue| queue.received > 0).count(), 4, "{status:?}");
    assert_eq!(status.packets.received_by.socket, 1, "the fragmented datagram");
    assert!(status.packets.forwarded > 0);
    assert_eq!((status.sessions.pending, drops(&status)), (1, vec![]));
}

#[test]
fn a_client_on_the_servers_own_host_is_served_by_the_companion_socket() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let rig = Rig::start(Setup::Xdp, "");
    let _echo = rig.echo("");
    let socket = rig.on_server(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.connect((rig.server_ip(false), rig.port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    Client(socket).assert_echo(100);
    assert_eq!(rig.status().packets.received_by.socket, 1);
}

#[test]
fn a_packet_that_claims_to_come_from_a_served_address_opens_no_session() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let rig = Rig::start(Setup::Xdp, "");
    let _echo = rig.echo("");
    run_on(rig.server(), "ip address add 2001:db8::3/64 dev server0 nodad");
    rig.wait_for("the address", |status| status.addresses.iter().any(|ip| ip.to_string() == "2001:db8::3"));
    let host = rig.client_host();
    run_on(
        host,
        "ip address add 2001:db8::3/128 dev lo; ip neighbour replace 2001:db8::1 lladdr 02:00:00:00:64:01 dev client0",
    );
    let forger = host.namespace.run(|| UdpSocket::bind(("2001:db8::3", rig.port))).unwrap();
    forger.send_to(b"talk to yourself", (rig.server_ip(true), rig.port)).unwrap();
    rig.wait_for("the drop", |status| drops(status) == [("bad_source", 1)]);
}

#[test]
fn strict_checksums_drop_what_a_virtual_sender_left_unfinished() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let rig = Rig::start(Setup::Xdp, "--strict-checksums");
    let _echo = rig.echo("");
    let client = rig.client();
    client.send(b"left for the NIC");
    rig.wait_for("the drop", |status| drops(status) == [("bad_checksum", 1)]);

    let host = &rig.network.as_ref().unwrap().client;
    succeed(host.namespace.command("ethtool").args(["-K", &host.iface, "tx", "off"]));
    (0..=1472).for_each(|len| client.assert_echo(len));
}

//! XDP beside the kernel's own traffic, and across queues.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use net64_e2e::{Client, Sandbox, SessionEvent, Setup, TEST_TIMEOUT, TestRouter, drops, events, kill, succeed};

/// Pings the server over both families, and echoes a megabyte over TCP on the very port that the router serves.
fn assert_ping_and_tcp_work(sandbox: &Sandbox) {
    let client = &sandbox.client_host().namespace;
    for ip in [false, true].map(|ipv6| sandbox.server_ip(ipv6)) {
        let ping = succeed(client.command("ping").args(["-c", "3", "-A", "-W", "60", &ip.to_string()]));
        assert!(ping.contains("3 received"), "{ping}");

        let listener = sandbox.on_server(|| TcpListener::bind((ip, sandbox.port))).unwrap();
        let mut sender = client.run(|| TcpStream::connect((ip, sandbox.port))).unwrap();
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
    let router = TestRouter::start(Setup::XdpThreads, "--session-rate 1000000");
    let _echo = router.echo("");
    let client = router.client();
    router.assert_echoes_by_xdp(&client);
    let before = router.status().packets.received_by.xdp;
    let mut echoes = 0;

    std::thread::scope(|scope| {
        let kernel_traffic = scope.spawn(|| assert_ping_and_tcp_work(&router));
        while echoes < 1000 || !kernel_traffic.is_finished() {
            client.assert_echo(echoes as usize % 1472);
            echoes += 1;
        }
    });

    let status = router.status();
    assert!(status.packets.received_by.xdp - before >= echoes * 9 / 10, "of {echoes}: {status:?}");
    assert_eq!(drops(&status), []);

    kill(&router.process);
    let server = router.server();
    assert!(!succeed(server.namespace.command("ip").args(["link", "show", &server.iface])).contains("xdp"));
    assert_ping_and_tcp_work(&router);
}

#[test]
fn a_flow_over_every_queue_and_the_companion_socket_is_one_session() {
    if !Setup::XdpThreads.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::XdpThreads, "");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let peer = client.address();
    let server = client.0.peer_addr().unwrap();
    let session = router.open_on_xdp(&client, &mut inbox, &mut out);

    let mut exchange = |payload: &[u8]| {
        client.send(payload);
        assert!(events(&mut inbox, 1) == [SessionEvent::Packet(session, peer, payload.to_vec())]);
        out.send(session, payload).unwrap();
        out.flush();
        assert!(client.recv() == payload);
    };

    // Each `connect` draws a new hash, by which the client's kernel picks the queue.
    for _ in 0..1000 {
        client.0.connect(server).unwrap();
        exchange(b"by whichever queue");
        if router.status().queues.iter().all(|queue| queue.received > 0) {
            break;
        }
    }
    exchange(&[7; 3000]);

    let status = router.status();
    assert_eq!(status.queues.iter().filter(|queue| queue.received > 0).count(), 4, "{status:?}");
    assert!(status.packets.forwarded > 0);
    assert_eq!(status.sessions.opened, 1);
    assert_eq!(drops(&status), []);
}

#[test]
fn a_client_on_the_servers_own_host_is_served_by_the_companion_socket() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "");
    let _echo = router.echo("");
    let socket = router.on_server(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.connect((router.server_ip(false), router.port)).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    Client(socket).assert_echoes([100; 50]);
    let packets = router.status().packets;
    assert_eq!((packets.received_by.socket, packets.sent_by.socket), (50, 50));
}

#[test]
fn strict_checksums_drop_what_a_virtual_sender_left_unfinished() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "--strict-checksums");
    let _echo = router.echo("");
    let client = router.client();
    // The kernel knows which checksums were left unfinished, so it delivers the packets that it sees.
    router.wait_for("a drop", |status| {
        client.send(b"left for the NIC");
        matches!(drops(status)[..], [("bad_checksum", _)])
    });

    let host = router.client_host();
    succeed(host.namespace.command("ethtool").args(["-K", &host.iface, "tx", "off"]));
    let client = router.client();
    router.assert_echoes_by_xdp(&client);
    client.assert_echoes((0..=1472).rev());
}

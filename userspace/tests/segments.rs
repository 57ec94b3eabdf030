//! Datagrams for one client leave as one message, and arrive as they were written.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, Span, Written};
use net64_testbed::{Namespace, privileged};
use net64_userspace::udp::{Socket, Writer};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Sends a datagram for each `(client, length)`, through every kind of socket and writer, and checks what arrives.
fn assert_delivers(sends: &[(usize, u32)]) {
    let mut words = vec![0; sends.len() * FRAME_BYTES as usize / 8];
    fastrand::Rng::with_seed(1).fill(bytemuck::cast_slice_mut(&mut words));
    let bytes: Vec<u8> = bytemuck::cast_slice(&words).to_vec();
    let memory = Memory::from_words(&mut words);

    let any = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()];
    for (ip, bound) in LOOPBACK.into_iter().zip(LOOPBACK).chain(LOOPBACK.into_iter().zip(any)) {
        let server = [Arc::new(Socket::bind((bound, 0).into()).unwrap())];
        let from = SocketAddr::new(ip, server[0].address().port());
        let clients = [UdpSocket::bind((ip, 0)).unwrap(), UdpSocket::bind((ip, 0)).unwrap()];
        let datagram = |(n, &(client, len)): (u32, &(usize, u32))| {
            let peer_port = clients[client].local_addr().unwrap().port();
            let flow = Flow { peer_ip: ip.into(), local_ip: ip.into(), peer_port, local_port: from.port() };
            Datagram::new(flow, Span { offset: n * FRAME_BYTES, len })
        };
        let datagrams: Vec<_> = (0..).zip(sends).map(datagram).collect();

        for mut writer in [Writer::new(memory), Writer::with_uring(memory).unwrap()] {
            assert_eq!(writer.write(&server, &datagrams), Written { sent: sends.len(), failed: 0 });
            for (&(client, _), Datagram { payload, .. }) in sends.iter().zip(&datagrams) {
                let mut buffer = [0; 1 << 16];
                clients[client].set_read_timeout(Some(Duration::from_secs(60))).unwrap();
                let (len, source) = clients[client].recv_from(&mut buffer).unwrap();
                assert_eq!((&buffer[..len], source), (&bytes[payload.offset as usize..][..payload.len as usize], from));
            }
        }
    }
}

#[test]
fn any_mix_of_clients_and_lengths_arrives_whole_and_in_order() {
    let mut rng = fastrand::Rng::with_seed(64);
    for _ in 0..50 {
        let mut sends = Vec::new();
        for _ in 0..40 {
            let client = usize::from(rng.u8(..8) == 0);
            sends.push((client, rng.choice([0, 1, 700, 700, 700, 1452, 1452, 1453]).unwrap()));
        }
        assert_delivers(&sends);
    }
    assert_delivers(&[(0, 1452); 50]);
    assert_delivers(&[(0, 8); 100]);
}

#[test]
fn consecutive_datagrams_are_joined_and_a_narrow_route_gets_them_apart() {
    if !privileged("a network namespace") {
        return;
    }
    let host = Namespace::new().unwrap();
    // The kernel counts a message once, whatever its segments.
    let messages = || {
        let table = std::fs::read_to_string("/proc/thread-self/net/snmp").unwrap();
        let counts = table.lines().rfind(|line| line.starts_with("Udp:")).unwrap();
        counts.split(' ').nth(4).unwrap().parse::<u32>().unwrap()
    };
    for (mtu, each) in [("1500", 1), ("1280", 4)] {
        assert!(host.command("ip").args(["link", "set", "lo", "up", "mtu", mtu]).status().unwrap().success());
        host.run(|| {
            let before = messages();
            assert_delivers(&[(0, 1400), (0, 1400), (0, 1400), (0, 90)]);
            // Over IPv4, there are two sockets and two writers.
            assert_eq!(messages() - before, 4 * each, "at an MTU of {mtu}");
        });
    }
}

//! What a kernel socket keeps for a server that is not reading, a node is kept too.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use net64_e2e::{TEST_TIMEOUT, until};

use crate::harness::{Client, Family, Lab, PORT, Payload, Server, compare, compare_over};

/// More datagrams than a socket's default buffer holds, of any size.
const MORE_THAN_FIT: u32 = 300;

/// Reads `count` datagrams, and returns each one's source port and payload.
#[track_caller]
fn read(server: &mut Server, count: u32) -> Vec<(u16, Payload)> {
    let mut heard = Vec::new();
    for number in 0..count {
        let datagram = server.endpoint.recv(TEST_TIMEOUT / 10);
        let datagram = datagram.unwrap_or_else(|| panic!("only {number} of {count} came: {}", server.counters()));
        heard.push((datagram.peer.port(), datagram.payload));
    }
    heard
}

/// The pause is longer than each of a pool's default time-outs, but for the idle one.
#[test]
fn a_server_that_pauses_to_load_a_level_loses_nothing() {
    compare(|lab| {
        let mut server = lab.serve();
        let player = server.player();
        let newcomer = lab.client();
        for number in 0..100 {
            player.send(number);
            if number == 75 {
                newcomer.send(0);
            }
            sleep(Duration::from_millis(20));
        }
        sleep(Duration::from_secs(5));

        let mut heard = read(&mut server, 101);
        heard.sort_by_key(|&(port, _)| port);
        heard
    });
}

/// Returns how many datagrams of this length a kernel socket with the default buffer holds.
fn socket_capacity(lab: &Lab, len: usize) -> u32 {
    let address = SocketAddr::new(lab.near(1), PORT + 1);
    let socket = lab.server().namespace.run(|| UdpSocket::bind(address)).unwrap();
    // The host's own default may have been raised. The kernel doubles what it is given.
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 212_992 / 2).unwrap();
    let client = lab.client().to(address).with_len(len);
    for number in 0..MORE_THAN_FIT {
        client.send(number);
    }
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.peek(&mut []).unwrap();
    socket.set_nonblocking(true).unwrap();
    let held = std::iter::from_fn(|| socket.recv(&mut []).ok()).count() as u32;
    assert!(held >= 5, "a socket held only {held} datagrams of {len} bytes");
    held
}

/// Has a client send `count` datagrams while the server does not read, and checks that the server then gets each intact.
#[track_caller]
fn assert_all_are_kept(server: &mut Server, client: &Client, count: u32) {
    let received = |server: &Server| server.status().map(|status| status.packets.received);
    let before = received(server);
    for number in 0..count {
        client.send(number);
    }
    until("the router to have them all", || received(server) >= before.map(|before| before + u64::from(count)));

    let mut heard = read(server, count);
    // veth may reorder the packets of a thread that changes cores.
    heard.sort_by_key(|(_, payload)| payload.number());
    let sent = (0..count).map(|number| (client.port(), Payload::numbered(number, client.request_len)));
    assert!(heard.into_iter().eq(sent), "{count} datagrams of {} bytes differ", client.request_len);
}

/// With four loops, each lane has as few frames as a lane can have by default.
#[test]
fn a_backlog_that_fits_a_socket_arrives_whatever_its_datagrams_size() {
    compare_over(&[Family::Ipv4], |lab| {
        lab.set_queues(4);
        let mut server = lab.serve();
        let mut player = server.player();
        for len in [8, 1200, 1937, 2100, 3850, 8200, 16_000] {
            let count = socket_capacity(lab, len).min(256);
            player.request_len = len;
            assert_all_are_kept(&mut server, &player, count);
            // A node cannot accept a session before it reads.
            assert_all_are_kept(&mut server, &lab.client().with_len(len), count);
        }
    });
}

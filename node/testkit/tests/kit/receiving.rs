//! Batches that are read in part, and sockets whose clients do not fit the pattern of request and reply.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use net64_node::{Event, Socket};
use net64_testkit::Network;

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

fn server(host: u8) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, host), 7777).into()
}

/// Has the socket receive all that has come, and returns how many datagrams that was.
fn drain(socket: &Socket) -> usize {
    std::iter::from_fn(|| socket.try_recv_from(&mut []).ok()).count()
}

/// Has the socket send a datagram, and returns the address that the client gets it from.
fn source_of_send(network: &mut Network, socket: &Socket, client: SocketAddr) -> SocketAddr {
    socket.send_to(&[0; 1000], client).unwrap();
    network.advance(MS);
    network.recv_with_info(client).expect("the datagram was lost").from
}

#[test]
fn however_a_node_breaks_off_its_batches_it_sees_each_event_once_and_in_order() {
    let events_read = |seed, most_at_once: usize| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut network = Network::new(1);
        let (mut inbox, _out) = network.attach(|node| node.attach());
        let clients = [(); 20].map(|()| network.client());
        for number in 0..100_u8 {
            network.send(clients[usize::from(number) % clients.len()], 7777, &[number]);
        }
        network.advance(10 * SECOND);

        let mut seen = Vec::new();
        loop {
            let batch = inbox.try_recv().unwrap();
            if batch.is_empty() {
                return seen;
            }
            let count = random.usize(..=most_at_once);
            seen.extend(batch.iter().take(count).map(|event| format!("{event:?}")));
            // A second look at the batch, which stops sooner, takes nothing back.
            batch.iter().take(count / 2).for_each(drop);
        }
    };

    let whole = events_read(0, usize::MAX);
    assert_eq!(whole.len(), 20 + 100 + 20);
    for seed in 0..8 {
        assert_eq!(events_read(seed, 1 + seed as usize * 3), whole, "seed {seed}");
    }
}

#[test]
fn a_batch_that_is_never_iterated_over_is_discarded() {
    let mut network = Network::new(1);
    let (mut inbox, _out) = network.attach(|node| node.attach());
    let client = network.client();
    for payload in [b"old", b"new"] {
        _ = inbox.try_recv().unwrap();
        network.send(client, 7777, payload);
        network.advance(MS);
    }
    let batch = inbox.try_recv().unwrap();
    assert!(matches!(Vec::from_iter(&batch)[..], [Event::Packet { payload: b"new", .. }]));
}

#[test]
fn a_socket_answers_each_datagram_from_the_address_that_it_came_to() {
    let mut network = Network::new(1);
    let socket = network.attach(|node| node.socket());
    let client = network.client();
    let hosts = [1, 2, 1, 3, 3, 2, 1];
    for host in hosts {
        network.send_with_tos(client, server(host), b"hello", 0);
    }
    network.advance(MS);

    for host in hosts {
        socket.try_recv_from(&mut []).unwrap();
        assert_eq!(source_of_send(&mut network, &socket, client), server(host));
    }
    socket.close(client);
    network.advance(SECOND);
    assert_eq!(network.accepted_sessions(), 0);
}

#[test]
fn a_socket_that_only_listens_hears_all_from_fifty_clients_behind_one_address() {
    let mut network = Network::new(1);
    let socket = network.attach(|node| node.socket());
    let address = network.client().ip();
    for _tick in 0..8 * 60 {
        for port in 1000..1050 {
            network.send((address, port).into(), 7777, &[0; 100]);
        }
        network.advance(SECOND / 60);
        assert_eq!(drain(&socket), 50, "{:?}", network.drops());
    }
}

#[test]
fn a_silent_client_keeps_getting_datagrams_from_the_address_that_it_used() {
    for accepts_manually in [false, true] {
        let mut network = Network::new(1);
        let socket = network.attach(|node| node.socket());
        socket.set_manual_accept(accepts_manually);
        let spectator = network.client();
        network.send_with_tos(spectator, server(2), b"watch", 0);
        network.advance(MS);
        assert_eq!(drain(&socket), 1);
        if accepts_manually {
            socket.accept(spectator).unwrap();
        }

        for _ in 0..70 {
            assert_eq!(source_of_send(&mut network, &socket, spectator), server(2));
            network.advance(SECOND);
            assert_eq!(network.accepted_sessions(), 1);
        }

        // The session ends once the server is silent too.
        for _ in 0..2 {
            network.advance(70 * SECOND);
            assert_eq!(network.accepted_sessions(), 0);
            drain(&socket);
            assert_eq!(source_of_send(&mut network, &socket, spectator), server(2));
        }
    }
}

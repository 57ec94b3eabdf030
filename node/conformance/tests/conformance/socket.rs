//! The socket layer, blocking and on tokio.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::time::Duration;

use net64_node::Event;

use crate::place::{Place, TIMEOUT, bind, recv, recv_from};

everywhere!(
    a_socket_peeks_receives_and_sends_through_any_clone,
    a_socket_sends_first_and_hears_the_answer,
    an_empty_socket_would_block_or_times_out,
    tokio_wakes_a_socket,
    tokio_wakes_an_inbox,
);

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await }).unwrap()
}

fn a_socket_peeks_receives_and_sends_through_any_clone(place: &Place) {
    let (first, client) = (place.node().socket().unwrap(), place.client());
    assert_eq!(first.local_addr().unwrap().port(), place.ports[0]);
    first.set_read_timeout(Some(TIMEOUT)).unwrap();
    let second = first.try_clone().unwrap();
    let (mut buffer, peer) = ([0; 8], client.local_addr().unwrap());

    client.send(b"one").unwrap();
    client.send(b"second").unwrap();
    assert_eq!(first.peek_from(&mut buffer[..2]).unwrap(), (2, peer));
    assert_eq!(second.peek_from(&mut buffer).unwrap(), (3, peer));
    assert_eq!(second.recv_from(&mut buffer).unwrap(), (3, peer));
    assert_eq!(&buffer[..3], b"one");
    drop(first);
    assert_eq!(second.recv_from(&mut buffer).unwrap(), (6, peer));
    second.send_to(&[9; 1000], peer).unwrap();
    assert_eq!(recv(&client), [9; 1000]);
}

fn a_socket_sends_first_and_hears_the_answer(place: &Place) {
    let (socket, master) = (place.node().socket().unwrap(), bind(Ipv4Addr::LOCALHOST));
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.send_to(b"heartbeat", master.local_addr().unwrap()).unwrap();
    assert_eq!(recv_from(&master), (b"heartbeat".to_vec(), place.address()));
    master.send_to(b"listed", place.address()).unwrap();
    assert_eq!(socket.recv_from(&mut [0; 100]).unwrap(), (6, master.local_addr().unwrap()));
}

fn an_empty_socket_would_block_or_times_out(place: &Place) {
    let socket = place.node().socket().unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    assert_eq!(socket.recv_from(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
    socket.set_read_timeout(None).unwrap();
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.peek_from(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// Has a client on another thread wait for 200 echoes in turn, so that the server must be woken for each.
fn with_pings(place: &Place, server: impl Future<Output = ()>) {
    let client = place.client();
    let pings = std::thread::spawn(move || {
        for number in 0..200 {
            client.send(&[number]).unwrap();
            assert_eq!(recv(&client), [number]);
        }
    });
    block_on(server);
    pings.join().unwrap();
}

fn tokio_wakes_a_socket(place: &Place) {
    let socket = place.node().socket().unwrap();
    with_pings(place, async {
        let (socket, mut buffer) = (net64_tokio::Socket::new(socket).unwrap(), [0]);
        for _ in 0..200 {
            let (_, peer) = socket.recv_from(&mut buffer).await.unwrap();
            socket.send_to(&buffer, peer).await.unwrap();
        }
    });
}

fn tokio_wakes_an_inbox(place: &Place) {
    let (inbox, mut out) = place.node().attach().unwrap();
    with_pings(place, async {
        let (mut inbox, mut echoes) = (net64_tokio::Inbox::new(inbox).unwrap(), 0);
        while echoes < 200 {
            for event in &inbox.recv().await.unwrap() {
                if let Event::Packet { session, payload, .. } = event {
                    out.accept(session).unwrap();
                    out.send(session, payload).unwrap();
                    echoes += 1;
                }
            }
            out.flush();
        }
    });
}

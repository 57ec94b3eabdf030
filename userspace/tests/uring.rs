//! Receiving and sending through io_uring, on loopback.

#![allow(clippy::disallowed_types, reason = "the lock is between tests, not on the packet path")]

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use net64_abi::drops::DropReason;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, LARGE_BYTES, SOCKET_HEADROOM, Span, Written};
use net64_attach::umem::Umem;
use net64_testbed::{Network, privileged, wait_until};
use net64_userspace::udp::{Discarded, Socket, Writer};
use net64_userspace::uring::{self, KERNEL_FRAMES, Receiver};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

const FRAMES: u32 = 2 * KERNEL_FRAMES;
const LARGE_BUFFERS: u32 = 8;
const MEMORY_BYTES: u32 = FRAMES * FRAME_BYTES + LARGE_BUFFERS * LARGE_BYTES;

/// The tests that start processes hold this lock. A child has a copy of every socket for a moment, which keeps its port
/// taken.
static CHILDREN: Mutex<()> = Mutex::new(());

/// A receiver, with the free lists that a receive loop would keep for it.
struct ReceiverFixture {
    umem: Arc<Umem>,
    receiver: Receiver,
    frames: Vec<u32>,
    large_buffers: Vec<u32>,
}

impl ReceiverFixture {
    fn new() -> Self {
        uring::probe().unwrap();
        #[expect(clippy::arc_with_non_send_sync, reason = "the receiver takes an `Arc`")]
        let umem = Arc::new(Umem::new(MEMORY_BYTES, 0, 0).unwrap());
        let mut frames = (0..FRAMES).rev().map(|n| n * FRAME_BYTES).collect();
        let large_buffers = (0..LARGE_BUFFERS).map(|n| FRAMES * FRAME_BYTES + n * LARGE_BYTES).collect();
        let receiver = Receiver::new(Arc::clone(&umem), &mut frames).unwrap();
        Self { umem, receiver, frames, large_buffers }
    }

    /// Adds a socket to the receiver, and returns it with a client that is connected to it.
    fn listen(&mut self, address: &str) -> (Arc<Socket>, UdpSocket) {
        let socket = Arc::new(Socket::bind(address.parse().unwrap()).unwrap());
        self.receiver.add(socket.clone());
        let client = UdpSocket::bind((socket.address().ip(), 0)).unwrap();
        client.connect(socket.address()).unwrap();
        (socket, client)
    }

    fn turn(&mut self) -> Vec<Datagram> {
        let mut datagrams = Vec::new();
        self.receiver.receive(&mut self.frames, &mut self.large_buffers, &mut datagrams);
        datagrams
    }

    fn receive(&mut self, count: usize) -> Vec<Datagram> {
        let mut all = Vec::new();
        wait_until("datagrams", || {
            all.extend(self.turn());
            (all.len() >= count).then_some(())
        })
        .unwrap();
        assert_eq!(all.len(), count);
        all
    }

    fn payload(&self, datagram: &Datagram) -> Vec<u8> {
        let mut bytes = vec![0; datagram.payload.len as usize];
        self.umem.memory().read_bytes(datagram.payload.offset, &mut bytes).unwrap();
        bytes
    }

    fn release(&mut self, datagram: &Datagram) {
        let buffer = datagram.payload.offset - SOCKET_HEADROOM;
        if buffer < FRAMES * FRAME_BYTES {
            self.frames.push(buffer);
        } else {
            self.large_buffers.push(buffer);
        }
    }
}

fn memory() -> Memory<'static> {
    Memory::from_words(vec![0; MEMORY_BYTES as usize / 8].leak())
}

fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

#[test]
fn datagrams_of_every_size_arrive_whole_and_in_order_and_a_longer_one_is_counted() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let mut fixture = ReceiverFixture::new();
        let (socket, client) = fixture.listen(address);
        let lens = [0, 16_000, 1, 1936, 1937, 16_001, 9000, 64];
        for len in lens {
            client.send(&noise(len, len)).unwrap();
        }
        for (datagram, &len) in fixture.receive(7).iter().zip(lens.iter().filter(|&&len| len <= 16_000)) {
            assert!(fixture.payload(datagram) == noise(len, len), "{len} bytes");
            assert_eq!(datagram.flow, Flow::new(client.local_addr().unwrap(), socket.address()));
        }
        assert!(matches!(fixture.receiver.discarded[..], [Discarded { reason: DropReason::TooLarge, .. }]));
        assert_eq!(fixture.large_buffers.len(), 5);
    }
}

#[test]
fn large_datagrams_wait_in_order_for_the_buffers_of_those_before_them() {
    let mut fixture = ReceiverFixture::new();
    let (_socket, client) = fixture.listen("127.0.0.1:0");
    let lens: Vec<_> = (2000..2000 + 3 * LARGE_BUFFERS as usize).flat_map(|len| [len, 10]).collect();
    for &len in &lens {
        client.send(&noise(len, len)).unwrap();
    }

    let mut payloads = Vec::new();
    wait_until("every datagram", || {
        for datagram in fixture.turn() {
            payloads.push(fixture.payload(&datagram));
            fixture.release(&datagram);
        }
        (payloads.len() + fixture.receiver.discarded.len() == lens.len()).then_some(())
    })
    .unwrap();
    assert!(payloads.into_iter().eq(lens.iter().map(|&len| noise(len, len))), "{:?}", fixture.receiver.discarded);
}

#[test]
fn a_large_datagram_with_no_buffer_free_is_counted() {
    let mut fixture = ReceiverFixture::new();
    let (_socket, client) = fixture.listen("127.0.0.1:0");
    fixture.large_buffers.clear();
    client.send(&[1; 3000]).unwrap();
    client.send(b"next").unwrap();
    assert_eq!(fixture.receive(1)[0].payload.len, 4);
    assert!(matches!(fixture.receiver.discarded[..], [Discarded { reason: DropReason::NoLargeBuffer, .. }]));
}

#[test]
fn while_frames_come_back_nearly_every_datagram_stays_where_the_kernel_put_it() {
    let mut fixture = ReceiverFixture::new();
    let (_socket, client) = fixture.listen("127.0.0.1:0");
    let mut copied = 0;
    for _ in 0..100 {
        for _ in 0..64 {
            client.send(b"small").unwrap();
        }
        for datagram in fixture.receive(64) {
            copied += u32::from(datagram.payload.offset >= KERNEL_FRAMES * FRAME_BYTES);
            fixture.release(&datagram);
        }
    }
    assert_eq!(copied, 6400 / 25);
    fixture.turn();
    assert_eq!((fixture.receiver.frames_with_kernel(), fixture.frames.len() as u32), (KERNEL_FRAMES, KERNEL_FRAMES));
}

#[test]
fn frames_that_are_never_given_back_stay_intact_and_stop_nothing() {
    let mut fixture = ReceiverFixture::new();
    let (_socket, client) = fixture.listen("127.0.0.1:0");
    let mut held = Vec::new();
    for round in 0..120 {
        for n in 0..50 {
            client.send(&noise(round * 50 + n, 200)).unwrap();
        }
        client.send(&[0xff; 16_000]).unwrap();
        held.extend(fixture.receive(51));
        fixture.release(&held.pop().unwrap());
    }
    assert!(held.iter().enumerate().all(|(n, datagram)| fixture.payload(datagram) == noise(n, 200)));
    assert_eq!(fixture.receiver.frames_with_kernel() + (fixture.frames.len() + held.len()) as u32, FRAMES);
}

#[test]
fn sockets_take_turns_when_the_buffers_run_out_and_lose_nothing() {
    const EACH: usize = 2 * Receiver::BATCH;
    let mut fixture = ReceiverFixture::new();
    let pairs: Vec<_> = (0..3).map(|_| fixture.listen("127.0.0.1:0")).collect();
    let (quiet, late_client) = fixture.listen("127.0.0.1:0");
    for (_, client) in &pairs {
        for n in 0..EACH {
            client.send(&[n as u8]).unwrap();
        }
    }

    let all = fixture.receive(3 * EACH);
    for (socket, _) in &pairs {
        let is_for_socket = |datagram: &&Datagram| datagram.flow.local_port == socket.address().port();
        assert!(
            all.iter()
                .filter(is_for_socket)
                .map(|datagram| fixture.payload(datagram)[0])
                .eq((0..EACH).map(|n| n as u8))
        );
        assert!(all[..3 * Receiver::BATCH].iter().any(|datagram| is_for_socket(&datagram)));
    }

    late_client.send(b"late").unwrap();
    assert_eq!(fixture.receive(1)[0].flow.local_port, quiet.address().port());
    fixture.turn();
    assert!(!fixture.receiver.has_work());
}

#[test]
fn more_sockets_than_the_rings_have_entries_are_all_read() {
    let mut fixture = ReceiverFixture::new();
    let sockets: Vec<_> = (0..300).map(|_| fixture.listen("127.0.0.1:0").0).collect();
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    for _ in 0..3 {
        for socket in &sockets {
            client.send_to(b"each", socket.address()).unwrap();
        }
        assert_eq!(fixture.receive(sockets.len()).len(), sockets.len());
    }
}

#[test]
fn a_port_is_free_as_soon_as_its_socket_is_removed_or_the_receiver_dropped() {
    if !privileged("a network namespace") {
        return;
    }
    let _no_children = CHILDREN.lock();
    Network::new(1).unwrap().server.namespace.run(|| {
        let mut fixture = ReceiverFixture::new();
        let (_other, bystander) = fixture.listen("127.0.0.1:0");
        for _ in 0..100 {
            let (socket, client) = fixture.listen("127.0.0.1:7777");
            client.send(b"mine").unwrap();
            fixture.receive(1);
            bystander.send(b"kept").unwrap();
            fixture.receiver.remove(&socket);
            let kept = fixture.receive(1)[0];
            assert_eq!(fixture.payload(&kept), b"kept");
        }
        drop(fixture.listen("127.0.0.1:7777"));
        fixture.turn();
        drop(fixture);
        UdpSocket::bind("127.0.0.1:7777").unwrap();
    });
}

#[test]
fn a_leaked_receiver_keeps_alive_the_frames_that_the_kernel_still_writes() {
    let mut fixture = ReceiverFixture::new();
    let (_socket, client) = fixture.listen("127.0.0.1:0");
    fixture.turn();

    let frames = Arc::downgrade(&fixture.umem);
    std::mem::forget(fixture.receiver);
    drop(fixture.umem);
    client.send(b"late").unwrap();

    let umem = frames.upgrade().expect("the frames were freed while a receive was running");
    let has_arrived = || umem.memory().read(SOCKET_HEADROOM) == Some(*b"late");
    wait_until("the kernel to write the datagram", || has_arrived().then_some(())).unwrap();
}

#[test]
fn a_dropped_receiver_lets_go_of_the_frames() {
    let mut fixture = ReceiverFixture::new();
    fixture.listen("127.0.0.1:0");
    fixture.turn();

    drop(fixture.receiver);
    assert_eq!(Arc::strong_count(&fixture.umem), 1);
}

#[test]
fn a_batch_is_sent_in_order_past_a_datagram_that_the_kernel_refuses() {
    let memory = memory();
    let socket = Socket::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut datagrams = numbered(memory, 150, 4, Flow::new(client.local_addr().unwrap(), socket.address()));
    datagrams[70].flow.peer_port = 0;
    assert_eq!(
        Writer::with_uring(memory).unwrap().write(&[socket.into()], &datagrams),
        Written { sent: 149, failed: 1 }
    );
    for n in (0..150).filter(|&n| n != 70) {
        assert_eq!(next_number(&client), n);
    }
}

#[test]
fn when_the_kernel_stops_taking_requests_every_datagram_still_goes_once_and_in_order() {
    let socket = Socket::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let flow = Flow::new(client.local_addr().unwrap(), socket.address());

    let refuse = SeccompAction::Errno(libc::EAGAIN as u32);
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let calls = [(libc::SYS_io_uring_enter, Vec::new())].into();
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refuse, arch).unwrap();
    // The filter ends with its thread.
    let send = || {
        let memory = memory();
        let datagrams = numbered(memory, 150, 4, flow);
        let mut writer = Writer::with_uring(memory).unwrap();
        let sockets = [socket.into()];
        let mut write = |batch| assert_eq!(writer.write(&sockets, batch), Written { sent: 50, failed: 0 });
        write(&datagrams[..50]);
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        for batch in datagrams[50..].chunks(50) {
            write(batch);
        }
    };
    std::thread::scope(|scope| _ = scope.spawn(send));
    for n in 0..150 {
        assert_eq!(next_number(&client), n);
    }
}

#[test]
fn a_full_socket_buffer_holds_datagrams_back_and_loses_none() {
    if !privileged("a veth pair") {
        return;
    }
    let _children = CHILDREN.lock();
    let Network { server, client, .. } = &Network::new(1).unwrap();
    // A slow queue keeps sent datagrams charged to their socket.
    let shaping = format!("qdisc add dev {} root tbf rate 1mbit burst 2kb limit 1mb", server.iface);
    assert!(server.namespace.command("tc").args(shaping.split(' ')).status().unwrap().success());
    let address = |ip: Ipv4Addr| SocketAddr::new(IpAddr::V4(ip), 7777);
    let sockets = [Arc::new(server.namespace.run(|| Socket::bind(address(server.ipv4))).unwrap())];
    rustix::net::sockopt::set_socket_send_buffer_size(&sockets[0], 8192).unwrap();
    let peer = client.namespace.run(|| UdpSocket::bind(address(client.ipv4))).unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(60))).unwrap();

    let memory = memory();
    // Too long to be joined into one message.
    let datagrams = numbered(memory, 40, 1460, Flow::new(address(client.ipv4), address(server.ipv4)));
    let mut writer = Writer::with_uring(memory).unwrap();
    let mut done = 0;
    let mut calls = 0;
    wait_until("room for all", || {
        let Written { sent, failed } = writer.write(&sockets, &datagrams[done..]);
        assert_eq!(failed, 0);
        done += sent;
        calls += 1;
        (done == datagrams.len()).then_some(())
    })
    .unwrap();
    assert!(calls > 1, "the buffer never filled");

    // veth hands each to the core that sent it, so they may arrive in any order.
    let mut numbers: Vec<_> = (0..40).map(|_| next_number(&peer)).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..40));
}

/// Makes `count` datagrams of `len` bytes, each of which starts with its number.
fn numbered(memory: Memory<'_>, count: u32, len: u32, flow: Flow) -> Vec<Datagram> {
    let datagram = |n| {
        memory.write(n * FRAME_BYTES, n).unwrap();
        Datagram::new(flow, Span { offset: n * FRAME_BYTES, len })
    };
    (0..count).map(datagram).collect()
}

fn next_number(socket: &UdpSocket) -> u32 {
    let mut number = [0; 4];
    socket.recv(&mut number).unwrap();
    u32::from_ne_bytes(number)
}

//! What a socket tells of a datagram's IP header and lets a sender choose of it, and how sockets share an address.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, FRAME_BYTES, Flow, Ip, SENT_FRAME_BYTES, Span, Written};
use net64_abi::record::IpOptions;
use net64_attach::umem::Umem;
use net64_testbed::{Host, Network, privileged, wait_until};
use net64_userspace::interface::Interface;
use net64_userspace::udp::{BATCH, Reader, SentFrames, Socket, Spread, Writer};
use net64_userspace::uring::{KERNEL_FRAMES, Receiver};
use net64_userspace::xdp::program::{AttachMode, Program};
use rustix::net::sockopt;

const NETWORK: &str = "a network namespace";
const PORT: u16 = 7777;
const FRAMES: u32 = 2 * KERNEL_FRAMES;

/// Reads some sockets, by one of the two means.
struct Listener {
    umem: Arc<Umem>,
    sockets: Vec<Arc<Socket>>,
    /// Without it, the sockets are read with `recvmmsg`.
    ring: Option<Receiver>,
    frames: Vec<u32>,
}

impl Listener {
    fn new(uses_uring: bool, sockets: &[Arc<Socket>]) -> Self {
        #[expect(clippy::arc_with_non_send_sync, reason = "the receiver takes an `Arc`")]
        let umem = Arc::new(Umem::new(FRAMES * FRAME_BYTES, 0, 0).unwrap());
        let mut frames = (0..FRAMES).rev().map(|n| n * FRAME_BYTES).collect();
        let mut ring = uses_uring.then(|| Receiver::new(Arc::clone(&umem), &mut frames).unwrap());
        if let Some(ring) = &mut ring {
            for socket in sockets {
                ring.add(Arc::clone(socket));
            }
        }
        Self { umem, sockets: sockets.to_vec(), ring, frames }
    }

    /// Returns the datagrams that are waiting.
    fn read(&mut self) -> Vec<Datagram> {
        let mut datagrams = Vec::new();
        if let Some(ring) = &mut self.ring {
            ring.receive(&mut self.frames, &mut Vec::new(), &mut datagrams);
        } else {
            for socket in &self.sockets {
                Reader::new(self.umem.memory()).read(socket, &mut self.frames, &mut Vec::new(), &mut datagrams);
            }
        }
        datagrams
    }

    /// Waits until at least `count` datagrams have come, and returns all that have.
    fn receive(&mut self, count: usize) -> Vec<Datagram> {
        let mut all = Vec::new();
        wait_until("datagrams", || {
            all.extend(self.read());
            (all.len() >= count).then_some(())
        })
        .unwrap();
        all
    }
}

fn writers() -> [Writer<'static>; 2] {
    let memory = Memory::from_words(vec![0; FRAME_BYTES as usize / 8].leak());
    [Writer::new(memory), Writer::with_uring(memory).unwrap()]
}

fn datagram(from: SocketAddr, to: SocketAddr, len: u32) -> Datagram {
    Datagram::new(Flow::new(to, from), Span { offset: 0, len })
}

fn bind(ip: impl Into<IpAddr>, port: u16) -> Arc<Socket> {
    Arc::new(Socket::bind((ip.into(), port).into()).unwrap())
}

fn wildcard_for(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Each loopback address, with each address that a socket can be bound to in order to serve it.
fn loopback_bindings() -> impl Iterator<Item = (IpAddr, IpAddr)> {
    let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    loopback.into_iter().flat_map(|ip| [(ip, ip), (ip, wildcard_for(ip))])
}

/// The server's and the client's address, in each family.
fn address_pairs(Network { server, client }: &Network) -> [(IpAddr, IpAddr); 2] {
    [(server.ipv4.into(), client.ipv4.into()), (server.ipv6.into(), client.ipv6.into())]
}

fn index_of(host: &Host) -> u32 {
    host.namespace.run(|| Interface::by_name(&host.iface)).unwrap().index
}

fn client_socket(host: &Host, ip: IpAddr) -> UdpSocket {
    let socket = host.namespace.run(|| UdpSocket::bind((ip, 0))).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket
}

#[test]
fn both_readers_report_a_datagrams_tos_local_address_and_interface() {
    const TOS_VALUES: [u8; 5] = [0, 1, 0xb8, 0xff, 0];
    for (ip, bound) in loopback_bindings() {
        for uses_uring in [false, true] {
            let server = bind(bound, 0);
            let to = SocketAddr::new(ip, server.address().port());
            let mut listener = Listener::new(uses_uring, &[server]);
            let client = UdpSocket::bind((ip, 0)).unwrap();
            for tos in TOS_VALUES {
                match ip {
                    IpAddr::V4(_) => sockopt::set_ip_tos(&client, tos).unwrap(),
                    IpAddr::V6(_) => sockopt::set_ipv6_tclass(&client, tos.into()).unwrap(),
                }
                client.send_to(b"", to).unwrap();
            }

            let received = listener.receive(TOS_VALUES.len());
            let seen: Vec<_> = received.iter().map(|it| (it.options.tos, it.flow, it.interface)).collect();
            let flow = Flow::new(client.local_addr().unwrap(), to);
            assert_eq!(seen, TOS_VALUES.map(|tos| (tos, flow, 1)), "on {bound}, with io_uring: {uses_uring}");
        }
    }
}

#[test]
fn both_writers_give_each_datagram_its_own_tos_even_among_those_that_are_joined() {
    const TOS_VALUES: [u8; 8] = [0, 0, 0xb8, 0xb8, 0xb9, 2, 0xff, 0];
    for (ip, bound) in loopback_bindings() {
        let server = [bind(bound, 0)];
        let client = bind(ip, 0);
        let plain = datagram((ip, server[0].address().port()).into(), client.address(), 100);
        let mut listener = Listener::new(false, &[client]);
        for mut writer in writers() {
            for dont_fragment in [false, true] {
                let datagrams = TOS_VALUES.map(|tos| Datagram { options: IpOptions { tos, dont_fragment }, ..plain });
                assert_eq!(writer.write(&server, &datagrams), Written { sent: datagrams.len(), failed: 0 });
                let received = listener.receive(datagrams.len());
                let seen: Vec<_> = received.iter().map(|it| (it.options.tos, it.payload.len)).collect();
                assert_eq!(seen, TOS_VALUES.map(|tos| (tos, 100)), "on {bound}");
            }
        }
    }
}

#[test]
fn a_datagram_that_must_not_be_fragmented_is_sent_whole_or_not_at_all() {
    if !privileged(NETWORK) {
        return;
    }
    let network = Network::new(1).unwrap();
    for (server_ip, client_ip) in address_pairs(&network) {
        let server = [network.server.namespace.run(|| bind(server_ip, 0))];
        let client = client_socket(&network.client, client_ip);
        let longest = if server_ip.is_ipv4() { 1472 } else { 1452 };
        let sends = [(longest + 1, true), (longest, true), (0, true), (longest + 1, false), (2000, true), (1, true)];
        let datagrams = sends.map(|(len, dont_fragment)| Datagram {
            options: IpOptions { tos: 0, dont_fragment },
            ..datagram(server[0].address(), client.local_addr().unwrap(), len)
        });
        for mut writer in writers() {
            assert_eq!(writer.write(&server, &datagrams), Written { sent: 4, failed: 2 }, "from {server_ip}");
            let lengths = [(); 4].map(|()| client.recv(&mut [0; 4000]).unwrap() as u32);
            assert_eq!(lengths, [longest, 0, longest + 1, 1]);
        }
    }
}

/// A frame that the kernel has shown: its first bytes, its interface, and whether the driver had it.
type Shown = (Vec<u8>, u32, bool);

fn shown_frames(socket: &Socket, count: usize) -> Vec<Shown> {
    let mut reader = SentFrames::default();
    let mut shown = Vec::new();
    wait_until("frames", || {
        while reader.read(socket, |frame| shown.push((frame.start.to_vec(), frame.interface, frame.was_with_driver))) {}
        (shown.len() >= count).then_some(())
    })
    .unwrap();
    shown
}

#[test]
fn the_kernel_shows_the_frames_that_are_asked_for_before_and_in_the_driver() {
    if !privileged(NETWORK) {
        return;
    }
    let network = Network::new(1).unwrap();
    let interface = index_of(&network.server);
    for (server_ip, client_ip) in address_pairs(&network) {
        let server = [network.server.namespace.run(|| bind(wildcard_for(server_ip), PORT))];
        let client = client_socket(&network.client, client_ip);
        let to = client.local_addr().unwrap();
        let udp = if server_ip.is_ipv4() { 34 } else { 54 };
        // The longest that asks has every control message at once.
        let sends = [(700, false), (700, true), (700, false), (700, false), (0, true), (1400, true)];
        let datagrams = sends.map(|(len, wants_frame)| Datagram {
            options: IpOptions { tos: 0xb9, dont_fragment: len == 1400 },
            wants_frame,
            ..datagram((server_ip, PORT).into(), to, len)
        });

        for mut writer in writers() {
            assert_eq!(writer.write(&server, &datagrams).sent, datagrams.len());
            assert_eq!(sends.map(|_| client.recv(&mut [0; 2000]).unwrap() as u32), sends.map(|(len, _)| len));

            let mut seen = Vec::new();
            for (start, shown_on, was_with_driver) in shown_frames(&server[0], 6) {
                let field = |at: usize| u16::from_be_bytes([start[at], start[at + 1]]);
                let tos = if server_ip.is_ipv4() { field(14) } else { field(14) >> 4 } as u8;
                assert_eq!(start[..12], [network.client.mac, network.server.mac].concat());
                assert_eq!((shown_on, tos, field(udp), field(udp + 2)), (interface, 0xb9, PORT, to.port()));
                assert_eq!(start.len(), SENT_FRAME_BYTES.min(udp + usize::from(field(udp + 4))));
                seen.push((field(udp + 4) - 8, was_with_driver));
            }
            assert_eq!(seen, [700, 0, 1400].map(|len| [(len, false), (len, true)]).concat());
        }
    }
}

#[test]
fn more_frames_than_a_batch_are_all_read_and_are_not_taken_for_datagrams() {
    for uses_uring in [false, true] {
        let server = [bind(Ipv4Addr::LOCALHOST, 0)];
        let client = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let mut listener = Listener::new(uses_uring, &server);
        assert_eq!(listener.read(), []);

        let [mut writer, _] = writers();
        let asking = Datagram { wants_frame: true, ..datagram(server[0].address(), client.local_addr().unwrap(), 9) };
        assert_eq!(writer.write(&server, &[asking; BATCH]).sent, BATCH);
        client.send_to(b"abc", server[0].address()).unwrap();
        let lengths: Vec<_> = listener.receive(1).iter().map(|datagram| datagram.payload.len).collect();
        assert_eq!((lengths, shown_frames(&server[0], 2 * BATCH).len()), (vec![3], 2 * BATCH));
    }
}

/// Binds three sockets to one address of the server's.
fn three_sockets(server: &Host, ip: IpAddr) -> [Arc<Socket>; 3] {
    server.namespace.run(|| {
        let first = bind(ip, 0);
        let [second, third] = [(); 2].map(|()| Arc::new(first.bind_beside().unwrap()));
        [first, second, third]
    })
}

/// How many packets each of a veth's three queues has received, as its driver counts them while it has a program.
fn packets_by_queue(host: &Host) -> [u64; 3] {
    let output = host.namespace.command("ethtool").args(["-S", &host.iface]).output().unwrap();
    let statistics = String::from_utf8(output.stdout).unwrap();
    [0, 1, 2].map(|queue| {
        let (_, rest) = statistics.split_once(&format!("rx_queue_{queue}_xdp_packets: ")).unwrap();
        rest.lines().next().unwrap().parse().unwrap()
    })
}

#[test]
fn sockets_that_share_an_address_divide_its_datagrams_by_queue() {
    // This is far more than the hosts send of their own accord meanwhile.
    const BURST: usize = 16;
    if !privileged("a network namespace and an XDP program") {
        return;
    }
    let network = Network::new(3).unwrap();
    let Network { server, client } = &network;
    let mut program = Program::load(3, 1514, 1).unwrap();
    let interface = index_of(server);
    server.namespace.run(|| program.attach(interface, AttachMode::Native)).unwrap();

    let mut queues = BTreeSet::new();
    for (server_ip, client_ip) in address_pairs(&network) {
        let sockets = three_sockets(server, server_ip);
        let mut listeners = sockets.clone().map(|socket| Listener::new(false, &[socket]));
        let mut socket_for = |sender: &UdpSocket, spread| {
            sockets[0].spread(spread).unwrap();
            sender.send_to(b"", sockets[0].address()).unwrap();
            wait_until("a datagram", || listeners.iter_mut().position(|it| !it.read().is_empty())).unwrap()
        };

        for _ in 0..12 {
            let sender = client_socket(client, client_ip);
            let before = packets_by_queue(server);
            let by_hash = |sockets| Spread { sockets, hashed_queues: Some(3) };
            let chosen: BTreeSet<_> = (0..BURST).map(|_| socket_for(&sender, by_hash(3))).collect();
            let after = packets_by_queue(server);
            let queue = (0..3).max_by_key(|&queue| after[queue] - before[queue]).unwrap();
            assert_eq!((chosen, socket_for(&sender, by_hash(2))), ([queue].into(), queue % 2));
            queues.insert(queue);
        }
    }
    assert!(queues.len() > 1, "every flow took the same queue");
}

#[test]
fn a_datagram_with_no_queue_recorded_goes_to_the_first_socket() {
    let first = bind(Ipv4Addr::LOCALHOST, 0);
    let _second = first.bind_beside().unwrap();
    first.spread(Spread { sockets: 2, hashed_queues: None }).unwrap();
    for _ in 0..40 {
        UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().send_to(b"", first.address()).unwrap();
    }
    assert_eq!(Listener::new(false, &[first]).receive(40).len(), 40);
}

#[test]
fn sockets_that_share_an_address_deliver_a_broadcast_once_and_say_where_to_answer_from() {
    if !privileged(NETWORK) {
        return;
    }
    let network = Network::new(1).unwrap();
    let Network { server, client } = &network;
    let all_nodes = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, index_of(client));
    let [ipv4, ipv6] = address_pairs(&network);
    for (mut group, (server_ip, client_ip), answer_from) in [
        (SocketAddr::from((Ipv4Addr::BROADCAST, 0)), ipv4, Ip::v4(server.ipv4.octets())),
        (SocketAddr::from(([192, 0, 2, 255], 0)), ipv4, Ip::v4(server.ipv4.octets())),
        (all_nodes.into(), ipv6, Ip::from_bits(0)),
    ] {
        for uses_uring in [false, true] {
            let sockets = three_sockets(server, wildcard_for(server_ip));
            group.set_port(sockets[0].address().port());
            let mut listener = Listener::new(uses_uring, &sockets);
            let sender = client_socket(client, client_ip);
            sender.set_broadcast(true).unwrap();
            sender.send_to(b"?", group).unwrap();
            let mut received = listener.receive(1);

            // Any other copy is in its socket by the time that a later datagram has come.
            sender.send_to(b"end", (server_ip, group.port())).unwrap();
            received.extend(listener.receive(1));
            received.extend(listener.read());
            let seen: Vec<_> = received.iter().map(|it| (it.payload.len, it.flow.local_ip, it.interface)).collect();
            assert_eq!(seen, [(1, answer_from, 0), (3, server_ip.into(), index_of(server))], "to {group}");
        }
    }
}

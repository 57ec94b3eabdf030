//! A session's replies reach the wire in order, though some are frames and some go through the kernel.

use net64_abi::packet::{Datagram, Span, Written};
use net64_engine::{Affected, Ethernet, NodeSlot, Transmit};

use crate::harness::{Client, Event, INTERFACE, Loop, ROUTER_MAC, RecordingBackend, Reply, Router, for_seeds};

/// A device that takes only so many frames, and a kernel that sends datagrams at once.
struct SlowDevice<'a> {
    backend: &'a mut RecordingBackend,
    frames_left: usize,
    /// The offsets of the frames that it has taken.
    taken: Vec<u32>,
}

impl Transmit for SlowDevice<'_> {
    fn room(&self) -> usize {
        self.backend.room()
    }

    fn submit(&mut self, _: u8, frames: &[Span]) {
        self.backend.submit(0, frames);
    }

    fn flush(&mut self, except: u64) -> bool {
        while self.frames_left > 0 && !self.backend.in_flight.is_empty() {
            self.taken.push(self.backend.finish(0));
            self.frames_left -= 1;
        }
        self.backend.in_flight.len() as u64 <= except
    }

    fn write(&mut self, node: NodeSlot, datagrams: &[Datagram]) -> Written {
        self.backend.write(node, datagrams)
    }

    fn corrupt(&mut self, node: NodeSlot) {
        self.backend.corrupt(node);
    }
}

/// Takes a turn of the TX worker, in which the device takes at most so many frames. Returns what reached the wire.
fn send(receive_loop: &mut Loop, frames: usize) -> Vec<Reply> {
    let mut device = SlowDevice { backend: &mut receive_loop.backend, frames_left: frames, taken: Vec::new() };
    receive_loop.egress.send(&mut device);
    device.flush(0);
    for offset in device.taken {
        receive_loop.egress.complete(offset);
    }
    receive_loop.egress.report_completed();
    std::mem::take(&mut receive_loop.backend.sent)
}

#[test]
fn a_datagram_waits_for_its_sessions_earlier_frames_and_keeps_only_its_own_session_off_the_fast_path() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let [first, second] = Client::of_each_family().map(|client| router.connect_leased(&mut node, client));
    for (to, len) in [(&first, 1), (&first, 2000), (&first, 2), (&second, 3)] {
        node.send(to, &vec![0; len]);
    }
    let mut ways = |frames| send(&mut router.loops[0], frames).iter().map(Reply::is_frame).collect::<Vec<_>>();
    assert_eq!(ways(0), []);
    assert_eq!(ways(1), [true]);
    assert_eq!(ways(1), [true, false, false]);

    node.send(&first, b"in the next batch");
    assert_eq!(ways(1), [true]);
}

#[test]
fn a_datagram_waits_for_no_other_sessions_frames() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let [first, second] = Client::of_each_family().map(|client| router.connect_leased(&mut node, client));
    let mut ways = |frames| send(&mut router.loops[0], frames).iter().map(Reply::is_frame).collect::<Vec<_>>();
    node.send(&first, b"a frame");
    assert_eq!(ways(1), [true]);

    node.send(&second, b"a frame");
    node.send(&first, &[0; 2000]);
    assert_eq!(ways(0), [false]);
    node.send(&second, &[0; 2000]);
    assert_eq!(ways(0), []);
    assert_eq!(ways(1), [true, false]);
}

#[test]
fn a_datagram_waits_for_its_sessions_frame_though_another_wire_has_taken_later_ones() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let [first, second] = Client::of_each_family().map(|client| router.connect_leased(&mut node, client));
    let receive_loop = &mut router.loops[0];
    let mut bond = Ethernet::plain(INTERFACE, ROUTER_MAC, 1500);
    bond.wires[1] = bond.wires[0] + 1;
    receive_loop.egress.set_ethernet(Some(bond));
    node.send(&first, b"held up");
    assert!(send(receive_loop, 0).is_empty());
    node.send(&second, b"on the other wire");
    node.send(&first, &[0; 2000]);
    assert!(send(receive_loop, 0).is_empty());

    let overtaker = receive_loop.backend.finish(1);
    receive_loop.egress.complete(overtaker);
    let mut ways = |frames| send(receive_loop, frames).iter().map(Reply::is_frame).collect::<Vec<_>>();
    assert_eq!(ways(0), [true]);
    assert_eq!(ways(1), [true, false]);
}

/// One session. Each of its replies starts with its number, and is padded with the number of the stream.
struct Stream {
    slot: usize,
    client: Client,
    session: Event,
    sent: u32,
    arrived: u32,
}

#[test]
fn replies_keep_their_order_whatever_their_ways() {
    for_seeds(20, |random| {
        let mut router = Router::new();
        let mut nodes = [router.attach_to(0, 8000), router.attach_to(1, 8001)];
        let mut streams = Vec::new();
        for number in 0..4 {
            let slot = number % 2;
            let client = Client::of_any_family(number as u32, random).on_port(8000 + slot as u16);
            let session = router.connect(&mut nodes[slot], client);
            streams.push(Stream { slot, client, session, sent: 0, arrived: 0 });
        }
        let receive_loop = &mut router.loops[0];
        receive_loop.backend.capacity = random.usize(4..40);

        let mut waiting = 0;
        while waiting > 0 || streams[0].sent < 300 {
            for _ in 0..random.usize(..12) {
                if waiting < 50 && streams[0].sent < 300 {
                    let number = random.usize(..streams.len());
                    let stream = &mut streams[number];
                    let mut payload = stream.sent.to_le_bytes().to_vec();
                    payload.resize(if random.u8(..4) == 0 { random.usize(8..1700) } else { 8 }, number as u8);
                    nodes[stream.slot].options.tos = if random.u8(..40) == 0 { 46 << 2 } else { 0 };
                    nodes[stream.slot].send(&stream.session, &payload);
                    stream.sent += 1;
                    waiting += 1;
                }
            }
            if random.u8(..30) == 0 {
                receive_loop.ingress.end_leases_of(&Affected::all(), 0);
            }
            if random.bool() {
                receive_loop.turn();
            }

            receive_loop.backend.socket_room = random.usize(..10);
            for reply in send(receive_loop, random.usize(..10)) {
                let (Reply::Frame { bytes, .. } | Reply::Datagram { payload: bytes, .. }) = &reply;
                let stream = &mut streams[usize::from(bytes[bytes.len() - 1])];
                assert_eq!(reply.payload_for(stream.client)[..4], stream.arrived.to_le_bytes());
                stream.arrived += 1;
                waiting -= 1;
            }
        }
        let counters = router.counters();
        assert!(counters.sent_xdp > 100 && counters.sent_socket > 100, "{counters:?}");
    });
}

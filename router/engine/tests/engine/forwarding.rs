//! One flow is one session, whichever loop or socket its packets arrive on.

use std::collections::HashMap;
use std::sync::Barrier;

use net64_abi::record::EventRecord;
use net64_engine::DropReason::LoopFull;

use crate::harness::{Client, Event, Loop, PENDING_TIMEOUT, Router, SWEEP};

#[test]
fn a_flow_on_several_loops_and_a_socket_is_one_session() {
    let mut router = Router::with(|settings| settings.sizes.loops = 3);
    let mut node = router.attach(0);
    let client = Client::v6(0);
    router.loops[1].receive(client, b"first");
    router.loops[0].receive_frame(&client.frame(b"second"));
    router.loops[2].receive_datagram(client.flow(), 0, b"third");
    router.loops[2].receive_datagram(client.flow(), 0, &[4; 9000]);
    router.turn();

    let events = node.take();
    let payloads: Vec<_> = events.iter().map(|event| &event.payload[..]).collect();
    assert_eq!(payloads, [&b"first"[..], b"second", b"third", &[4; 9000]]);
    assert!(events.iter().all(|event| (event.lane, event.session) == (1, events[0].session)));
    assert_eq!((router.sessions(), router.counters().forwarded), ((1, 0), 3));
    let woken: Vec<_> = router.loops.iter().map(|receive_loop| &receive_loop.woken[..]).collect();
    assert_eq!(woken, [&[1][..], &[], &[1]]);
    router.assert_all_buffers_are_free();
}

#[test]
fn one_loop_can_be_home_to_every_session() {
    let mut router = Router::with(|settings| {
        (settings.sizes.loops, settings.sizes.max_sessions) = (8, 3000);
    });
    let mut node = router.attach(0);
    for number in 0..3000 {
        assert_eq!(router.connect(&mut node, Client::v4(number)).lane, 0);
    }
    assert_eq!((router.sessions(), router.drops()), ((0, 3000), vec![]));
}

#[test]
fn the_last_of_the_most_loops_can_be_a_home() {
    let mut router = Router::with(|settings| {
        settings.sizes.loops = 64;
        settings.sizes.max_nodes = 1;
        settings.sizes.node_frames = Some(128);
    });
    let mut node = router.attach(0);
    for receive_loop in router.loops.iter_mut().rev() {
        receive_loop.receive(Client::v4(0), b"");
    }
    router.turn();
    assert_eq!(node.take().iter().map(|event| event.lane).collect::<Vec<_>>(), [63; 64]);
    assert_eq!((router.sessions(), &router.loops[0].woken[..]), ((1, 0), &[63][..]));
}

#[test]
fn a_flow_that_has_no_session_can_settle_on_any_loop() {
    let mut router = Router::with(|settings| {
        settings.sizes.loops = 2;
        settings.pool.stall_timeout = None;
    });
    let client = Client::v4(0);
    // With no node yet, this one is refused.
    router.loops[0].receive(client, b"");
    let mut node = router.attach(0);
    for lane in [1, 0, 1] {
        router.loops[lane].receive(client, b"");
        router.pass(PENDING_TIMEOUT + SWEEP);
        let events: Vec<_> = node.take().iter().map(|event| (event.lane, event.kind)).collect();
        assert_eq!(events, [(lane, EventRecord::OPENED), (lane, EventRecord::CLOSED)]);
    }
    assert_eq!(router.counters().forwarded, 0);
}

#[test]
fn a_stalled_loop_cannot_drain_the_frames_of_another() {
    let mut router = Router::with(|settings| settings.sizes.loops = 2);
    let mut node = router.attach(0);
    let client = Client::v4(0);
    router.connect_leased(&mut node, client);
    let other = &mut router.loops[1];
    for _ in 0..5000 {
        other.receive_frame(&client.frame(b""));
    }
    for _ in 0..500 {
        other.receive_datagram(client.flow(), 0, &[0; 3000]);
    }
    assert!(other.ingress.free_buffers().frames.len() >= 128, "enough are left for the kernel");
    let forwarded = router.counters().forwarded;
    assert_eq!(router.drops(), [(LoopFull, 5500 - forwarded)]);

    while router.loops[0].ingress.has_forwarded() {
        router.turn();
        node.take();
    }
    router.assert_all_buffers_are_free();
    router.loops[1].receive_frame(&client.frame(b"again"));
    router.turn();
    assert_eq!(node.take_one().payload, b"again");
}

/// A loop that is lent to a thread of its own, as the daemon's loops are.
struct LentLoop<'a>(&'a mut Loop);

#[allow(unsafe_code)]
// SAFETY: each loop touches only the buffers of its own pool, and nothing else touches the frames until all have ended.
unsafe impl Send for LentLoop<'_> {}

impl<'a> LentLoop<'a> {
    fn into_loop(self) -> &'a mut Loop {
        self.0
    }
}

#[test]
fn loops_that_race_for_a_flow_open_one_session() {
    const LOOPS: u32 = 3;
    const FLOWS: u32 = 250;
    for _ in 0..20 {
        // Nothing is dropped however the threads are scheduled: one lane could hold every packet.
        let mut router = Router::with(|settings| {
            settings.sizes.loops = LOOPS;
            settings.sizes.max_nodes = 1;
            settings.sizes.node_frames = Some(2 * LOOPS * LOOPS * FLOWS);
        });
        let mut node = router.attach(0);

        let start = &Barrier::new(LOOPS as usize);
        std::thread::scope(|scope| {
            for (number, receive_loop) in (0..).zip(&mut router.loops) {
                let lent = LentLoop(receive_loop);
                scope.spawn(move || {
                    let receive_loop = lent.into_loop();
                    start.wait();
                    for client in (0..FLOWS).map(Client::v4) {
                        receive_loop.receive(client, &[number]);
                        receive_loop.turn();
                        std::thread::yield_now();
                    }
                });
            }
        });
        while router.loops.iter().any(|receive_loop| receive_loop.ingress.has_forwarded()) {
            router.turn();
        }

        let mut by_peer: HashMap<_, Vec<Event>> = HashMap::new();
        for event in node.take() {
            by_peer.entry(event.peer).or_default().push(event);
        }
        assert_eq!((by_peer.len(), router.sessions(), router.drops()), (FLOWS as usize, (FLOWS, 0), vec![]));
        for events in by_peer.values() {
            let kinds: Vec<_> = events.iter().map(|event| event.kind).collect();
            assert_eq!(kinds, [EventRecord::OPENED, EventRecord::PACKET, EventRecord::PACKET]);
            assert!(events.iter().all(|event| (event.lane, event.session) == (events[0].lane, events[0].session)));
            assert!((0..3).all(|number| events.iter().any(|event| event.payload == [number])));
        }
        router.assert_all_buffers_are_free();
    }
}

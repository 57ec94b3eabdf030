//! Datagrams through a real driver, both ways.

use std::collections::BTreeSet;
use std::iter::repeat_with;

use net64_e2e::{drops, freeze, open_session};
use net64_testbed::wait_until;
use rustix::process::Signal;

use crate::guest::{self, assert_backend, run};
use crate::load::{Load, number_of, numbered};

#[test]
fn every_size_comes_back_intact_and_none_takes_the_companion_socket() {
    let router = guest::start("");
    let _echo = router.echo("");
    let (mut count, mut random) = (0, fastrand::Rng::with_seed(64));
    for (ipv6, largest) in [(false, 1472), (true, 1452)] {
        let client = router.client_over(ipv6);
        let payloads: Vec<Vec<u8>> =
            (0..=largest).map(|len| repeat_with(|| random.u8(..)).take(len).collect()).collect();
        // Several at a time, because a NIC delays the interrupt for a lone packet.
        for sent in payloads.chunks(64) {
            sent.iter().for_each(|payload| client.send(payload));
            let mut echoed: Vec<_> = sent.iter().map(|_| client.recv()).collect();
            echoed.sort_by_key(Vec::len);
            assert!(echoed == sent, "an echo of {} bytes or a little more differs", sent[0].len());
        }
        count += largest as u64 + 1;
    }
    let status = router.status();
    assert_backend(&status);
    assert_eq!((status.packets.received_by.xdp, status.packets.sent_by.xdp), (count, count));
    assert_eq!(drops(&status), []);
}

#[test]
fn the_nic_sends_the_routers_copies_of_a_broadcast() {
    let router = guest::start("");
    let (mut inbox, mut out) = router.attach();
    let clients: Vec<_> =
        (0..16).map(|n| router.client_of((router.server_ip(n % 2 == 1), router.port).into(), 0)).collect();
    let sessions: Vec<_> = clients.iter().map(|client| open_session(client, &mut inbox, b"join")).collect();
    sessions.iter().for_each(|&session| out.accept(session).unwrap());
    // More than once round the frames for copies.
    for round in 0..80 {
        let payload = vec![round as u8; round * 18];
        assert_eq!(out.broadcast(&sessions, &payload), Ok(16));
        out.flush();
        assert!(clients.iter().all(|client| client.recv() == payload), "round {round}");
    }
    assert_backend(&router.status());
}

#[test]
fn a_fragmented_datagram_reaches_the_same_session_through_the_kernel() {
    let router = guest::start("");
    let _echo = router.echo("");
    let client = router.client();
    client.assert_echo(100);
    client.assert_echo(9000);
    let status = router.status();
    assert_eq!((status.packets.received_by.xdp, status.packets.received_by.socket), (1, 1));
    assert_eq!(status.sessions.accepted, 1);
}

#[test]
fn ping_is_undisturbed_under_load() {
    let router = guest::start("");
    let _echo = router.echo("");
    Load::during(&router.client(), |load| {
        load.assert_served();
        let client = &router.network.as_ref().unwrap().client;
        for ip in [false, true].map(|ipv6| router.server_ip(ipv6)) {
            // With a deadline, ping sends until it has its replies, so the numbers show whether one was lost.
            let ping = run(client, &format!("ping -n -c 10 -i 0.02 -s 1400 -w 60 {ip}"));
            assert!((1..=10).all(|n| ping.contains(&format!("icmp_seq={n} "))) && !ping.contains("wrong"), "{ping}");
        }
        load.assert_served();
    });
    assert_backend(&router.status());
}

/// A stopped process makes each burst arrive whole at the next stage. Together the bursts wrap every AF_XDP ring.
#[test]
fn bursts_come_back_whole() {
    const BURST: u64 = 1000;
    const BURSTS: u64 = 6;
    let router = guest::start("");
    let echo = router.echo("");
    let client = router.client();
    client.assert_echo(1);
    for (burst, stopped) in (0..BURSTS).zip([&router.process, &echo].into_iter().cycle()) {
        let sent: BTreeSet<u64> = (burst * BURST..(burst + 1) * BURST).collect();
        freeze(stopped);
        sent.iter().for_each(|&number| client.send(&numbered(number)));
        stopped.signal(Signal::CONT);
        let echoed: BTreeSet<u64> = sent.iter().map(|_| number_of(&client.recv())).collect();
        assert!(echoed == sent, "burst {burst} came back with other datagrams");
    }
    let status = router.status();
    assert_backend(&status);
    assert_eq!((status.packets.sent, drops(&status)), (1 + BURSTS * BURST, vec![]));
}

/// With every frame full, a zero-copy driver stops, and must be started again.
#[test]
fn service_resumes_after_a_stalled_router_has_run_out_of_frames() {
    const FILL_RING: usize = 4096;
    let router = guest::start("");
    let _echo = router.echo("");
    let flood = router.client();
    flood.assert_echo(1);
    freeze(&router.process);
    // The hub may push back, and a send must not wait for the router.
    flood.0.set_nonblocking(true).unwrap();
    let mut sent = 0;
    let send_more = || {
        sent += (0..2 * FILL_RING).filter(|_| flood.0.send(b"flood").is_ok()).count();
        (sent > FILL_RING + 100).then_some(())
    };
    wait_until("more datagrams to leave than the fill ring holds", send_more).unwrap();
    router.process.signal(Signal::CONT);

    Load::during(&router.client(), Load::assert_served);
    guest::wait_for_link(router.network.as_ref().unwrap());
    assert_backend(&router.status());
}

#[test]
fn io_uring_carries_small_and_large_datagrams() {
    let router = guest::sandbox().start_router("--iface server0 --backend io-uring --max-nodes 1");
    let _echo = router.echo("");
    let client = router.client();
    (0..=16_000).step_by(400).for_each(|len| client.assert_echo(len));
    let status = router.status();
    assert_eq!((status.backend.to_string().as_str(), drops(&status)), ("io-uring", vec![]));
}

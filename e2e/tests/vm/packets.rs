//! Datagrams through a real driver, both ways.

use std::collections::BTreeSet;
use std::iter::repeat_with;

use net64_e2e::{drops, freeze, open_session, until};
use rustix::process::Signal;

use crate::guest::{self, assert_backend, assert_mostly_by_xdp, by_socket, run};
use crate::load::{Load, number_of, numbered};

#[test]
fn every_size_comes_back_intact_by_xdp() {
    let router = guest::start("");
    let _echo = router.echo("");
    let mut random = fastrand::Rng::with_seed(64);

    for (ipv6, largest) in [(false, 1472), (true, 1452)] {
        let client = router.client_over(ipv6);
        let payloads: Vec<Vec<u8>> =
            (0..=largest).map(|len| repeat_with(|| random.u8(..)).take(len).collect()).collect();
        // Several are sent at a time, because a NIC delays the interrupt for a lone packet.
        for sent in payloads.chunks(64) {
            // A lease can end at any moment, and covers only lengths that the kernel has sent.
            until("a batch of echoes to stay off the companion socket", || {
                let before = by_socket(&router.status());
                for payload in sent {
                    client.send(payload);
                }
                let mut echoed: Vec<_> = sent.iter().map(|_| client.recv()).collect();
                echoed.sort_by_key(Vec::len);
                assert!(echoed == sent, "an echo of {} bytes or a little more differs", sent[0].len());
                let has_stayed_off = by_socket(&router.status()) == before;
                if !has_stayed_off {
                    client.assert_echo(largest);
                }
                has_stayed_off
            });
        }
    }

    let status = router.status();
    assert_backend(&status);
    assert_eq!(drops(&status), []);
}

#[test]
fn the_nic_sends_the_routers_copies_of_a_broadcast() {
    let router = guest::start("");
    let (mut inbox, mut out) = router.attach();
    let clients: Vec<_> = (0..16).map(|n| router.client_over(n % 2 == 1)).collect();
    let sessions: Vec<_> = clients.iter().map(|client| open_session(client, &mut inbox, b"join")).collect();

    for &session in &sessions {
        out.accept(session).unwrap();
    }
    // There are enough rounds to reuse the router's frames for copies.
    for round in 0..80 {
        // The longest comes first, so that its lease covers the others.
        let payload = vec![round as u8; (79 - round) * 18];
        assert_eq!(out.broadcast(&sessions, &payload), Ok(16));
        out.flush();
        assert!(clients.iter().all(|client| client.recv() == payload), "round {round}");
    }
    let status = router.status();
    assert_backend(&status);
    assert!(status.packets.sent_by.xdp > status.packets.sent_by.socket, "{status:#?}");
}

#[test]
fn a_fragmented_datagram_reaches_the_same_session_through_the_kernel() {
    let router = guest::start("");
    let _echo = router.echo("");
    let client = router.client();
    router.assert_echoes_by_xdp(&client);
    let before = router.status().packets.received_by.socket;
    client.assert_echo(9000);
    let status = router.status();
    assert_eq!(status.packets.received_by.socket, before + 1);
    assert_eq!(status.sessions.accepted, 1);
}

#[test]
fn ping_is_undisturbed_under_load() {
    let router = guest::start("");
    let _echo = router.echo("");
    Load::during(&router.client(), |load| {
        load.assert_served();
        let client = router.client_host();
        for ip in [false, true].map(|ipv6| router.server_ip(ipv6)) {
            // With a deadline, ping sends until it has its replies, so the numbers show whether one was lost.
            let ping = run(client, &format!("ping -n -c 10 -i 0.02 -s 1400 -w 60 {ip}"));
            assert!((1..=10).all(|n| ping.contains(&format!("icmp_seq={n} "))), "{ping}");
            assert!(!ping.contains("wrong"), "{ping}");
        }
        load.assert_served();
    });
    assert_mostly_by_xdp(&router.status());
}

/// A stopped process makes each burst arrive whole at the next stage. Together the bursts wrap every AF_XDP ring.
#[test]
fn bursts_come_back_whole() {
    const BURST: u64 = 1000;
    const BURSTS: u64 = 6;
    let router = guest::start("");
    let echo = router.echo("");
    let client = router.client();

    router.assert_echoes_by_xdp(&client);
    for (burst, stopped) in (0..BURSTS).zip([&router.process, &echo].into_iter().cycle()) {
        let sent: BTreeSet<u64> = (burst * BURST..(burst + 1) * BURST).collect();
        freeze(stopped);
        for &number in &sent {
            client.send(&numbered(number));
        }
        stopped.signal(Signal::CONT);
        let echoed: BTreeSet<u64> = sent.iter().map(|_| number_of(&client.recv())).collect();
        assert!(echoed == sent, "burst {burst} came back with other datagrams");
    }

    let status = router.status();
    assert_backend(&status);
    assert_mostly_by_xdp(&status);
    assert_eq!(drops(&status), []);
}

/// A zero-copy driver that had no frames left would drop the host's other packets too, and count none.
#[test]
fn a_stalled_routers_overload_is_counted_and_spares_the_host() {
    const FILL_RING: usize = 4096;
    let router = guest::start("");
    let _echo = router.echo("");
    let flood = router.client();

    router.assert_echoes_by_xdp(&flood);
    freeze(&router.process);
    // The hub may push back, and a send must not wait for the router.
    flood.0.set_nonblocking(true).unwrap();
    let mut sent = 0;

    until("more datagrams to leave than the fill ring holds", || {
        for _ in 0..2 * FILL_RING {
            if flood.0.send(b"flood").is_ok() {
                sent += 1;
            }
        }
        sent > FILL_RING + 100
    });
    guest::wait_for_link(router.network.as_ref().unwrap());
    router.process.signal(Signal::CONT);
    router.wait_for("the overload to be counted", |status| status.drops["queue_full"] > 0);

    Load::during(&router.client(), Load::assert_served);
    router.assert_echoes_by_xdp(&router.client());
    assert_backend(&router.status());
}

#[test]
fn io_uring_carries_small_and_large_datagrams() {
    let router = guest::sandbox().start_router("--iface server0 --backend io-uring --max-nodes 1");
    let _echo = router.echo("");
    let client = router.client();
    client.assert_echoes((0..=16_000).step_by(400));
    let status = router.status();
    assert_eq!(status.backend.to_string().as_str(), "io-uring");
    assert_eq!(drops(&status), []);
}

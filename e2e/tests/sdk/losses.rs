//! What cannot be delivered is counted for the node that lost it, and named in the log.

use std::time::{Duration, Instant};

use net64_e2e::{Sandbox, Setup, TEST_TIMEOUT, TestRouter, events, freeze, on_every_backend, open_session, until};
use net64_node::{Drops, Event, Losses, SendError};
use net64_testbed::{Process, free_udp_port};
use rustix::process::Signal;

on_every_backend!(a_node_is_told_of_its_own_losses_and_not_of_another_ports);

fn listed(drops: &Drops) -> Vec<(&'static str, u64)> {
    drops.iter().collect()
}

fn a_node_is_told_of_its_own_losses_and_not_of_another_ports(setup: Setup) {
    let other_port = free_udp_port();
    let flags = format!("--port {other_port} --node-frames 64 --pending-timeout off --vouch-budget 0");
    let router = TestRouter::start(setup, &flags);
    let (mut inbox, mut out) = router.attach();
    let (_other_inbox, other_out) = router.node().port(other_port).attach().unwrap();
    let player = router.client();
    let session = open_session(&player, &mut inbox, b"hello");

    out.send_vouched(session, &[0; 1000]).unwrap();
    out.accept(session).unwrap();
    out.flush();
    router.wait_for("the accept", |status| status.sessions.accepted == 1 && status.frames.with_nodes == 0);
    player.send(&[0; 16_001]);
    router.client().send(&[0; 16_001]);
    router.wait_for("both drops", |status| status.drops["too_large"] == 2);
    router.deliver(&player, 100);

    let losses = out.losses();
    assert_eq!(listed(&losses.received), [("too_large", 1), ("node_full", 36)]);
    assert_eq!(listed(&losses.sent), [("vouch_budget", 1)]);
    assert_eq!(listed(&losses.port), [("too_large", 1)]);
    assert_eq!((losses.received.total(), losses.refused, losses.router.total()), (37, 0, 0));
    assert_eq!(other_out.losses(), Losses::default());
    router.process.wait_for_output("as node_full: a node's inbox was full").unwrap();
}

#[test]
fn what_the_kernel_drops_at_a_ports_socket_is_counted_for_its_node() {
    let router = TestRouter::start(Setup::Socket, "");
    let (_inbox, out) = router.attach();
    let client = router.client();
    freeze(&router.process);
    for _ in 0..1000 {
        client.send(&[0; 16_000]);
    }
    router.process.signal(Signal::CONT);

    let dropped = router.status().drops["socket_full"];
    assert!(dropped > 0);
    until("the node to be told", || out.losses().port.iter().any(|drops| drops == ("socket_full", dropped)));
    router.process.wait_for_output(&format!("dropped {dropped} packets as socket_full")).unwrap();
}

#[test]
fn what_xdp_drops_is_counted_for_a_trusted_node() {
    if !net64_testbed::privileged("XDP") {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "--length 0-1 --pending-timeout off");
    let (mut inbox, out) = router.attach();
    let client = router.client();
    open_session(&client, &mut inbox, b"1");
    router.deliver(&client, 10);
    until("the node to be told", || listed(&out.losses().router) == [("length", 10)]);
}

#[test]
fn a_stopped_router_makes_sends_fail_and_the_count_outlasts_it() {
    let flags = "--backend socket --node-frames 64 --pending-timeout off";
    let mut router = TestRouter::start(Setup::Socket, "--node-frames 64 --pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    out.accept(session).unwrap();

    freeze(&router.process);
    let mut queued = 0;
    while out.send(session, b"early").is_ok() {
        queued += 1;
    }
    // If each of these waited for the router, they would take hours.
    for _ in 0..50_000 {
        assert_eq!(out.send(session, b"refused"), Err(SendError::Full));
    }
    assert_eq!(out.broadcast(&[session; 9], b"refused"), Ok(0));
    assert_eq!(out.losses().refused, 50_010);

    router.process.signal(Signal::CONT);
    for _ in 0..queued {
        assert_eq!(client.recv(), b"early");
    }
    router.process.wait_for_output("found no room in its outbox for 50010 packets").unwrap();
    // Now that the router moves, sends wait for it again.
    for _ in 0..200 {
        out.send(session, b"late").unwrap();
    }
    out.flush();
    for _ in 0..200 {
        assert_eq!(client.recv(), b"late");
    }

    router.crash_and_restart(flags);
    client.send(b"again");
    events(&mut inbox, 1);
    out.flush();
    assert_eq!(out.losses().refused, 50_010);
}

#[test]
fn by_default_a_node_that_stays_overloaded_skips_stale_packets() {
    let sandbox = Sandbox::new(None);
    let process = Process::spawn(sandbox.net64(["router", "--port", &sandbox.port.to_string()])).unwrap();
    process.wait_for_output("serving").unwrap();
    let router = TestRouter { process, sandbox };
    let (mut inbox, mut out) = router.attach();
    let client = router.client();

    // Each packet that is handled brings two more, however fast this machine is.
    client.send(b"first");
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !out.losses().received.iter().any(|(reason, _)| reason == "stale") {
        assert!(Instant::now() < deadline, "{:?}", out.losses());
        for event in &inbox.recv_until(deadline).unwrap() {
            if let Event::Packet { session, .. } = event {
                out.accept(session).unwrap();
                out.flush();
                client.send(b"more");
                client.send(b"more");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
    router.process.wait_for_output("as stale: a node was overloaded").unwrap();
}

//! Interfaces with many queues, or with fewer for sending than for receiving.

use std::fs;

use net64_e2e::{Sandbox, SessionEvent, Setup, TestRouter, assert_fails_saying, drops, events, run_on, until};
use net64_testbed::{Network, Process};

fn sandbox_of(queues: u32) -> Option<Sandbox> {
    Setup::Xdp.can_run().then(|| Sandbox::new(Some(Network::new(queues).unwrap())))
}

/// Has new clients echo until every queue has steered a packet. veth picks a queue by a hash that is random for each socket.
fn assert_every_queue_serves(router: &TestRouter) {
    router.wait_for("every queue to serve", |status| {
        for _ in 0..8 {
            router.client().assert_echoes([1400; 8]);
        }
        !status.queues.is_empty() && status.queues.iter().all(|queue| queue.received > 0)
    });
    let status = router.status();
    assert!(status.packets.sent_by.xdp > 0, "{status:#?}");
    assert_eq!(drops(&status), []);
}

#[test]
fn sixty_four_queues_and_nodes_fit_in_a_gibibyte_and_all_serve() {
    let Some(sandbox) = sandbox_of(64) else { return };
    let router = sandbox.start_router("--iface server0 --max-nodes 64 --loops 4");
    let _echo = router.echo("");
    let status = router.status();
    assert_eq!(status.queues.len(), 64);
    assert!(status.memory_bytes < 1 << 30, "{}", status.memory_bytes);
    assert_every_queue_serves(&router);
}

#[test]
fn a_node_may_hold_more_packets_than_their_queue_has_frames() {
    let Some(sandbox) = sandbox_of(64) else { return };
    let router = sandbox.start_router("--iface server0 --max-nodes 1 --loops 1 --session-rate 1000000");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = router.open_on_xdp(&client, &mut inbox, &mut out);
    let payloads = Vec::from_iter((0..3000_u32).map(|number| number.to_le_bytes().repeat(100)));

    for burst in payloads.chunks(100) {
        let before = router.status().packets.received;
        burst.iter().for_each(|payload| client.send(payload));
        router.wait_for("a burst to arrive", |status| status.packets.received >= before + 100);
    }
    let status = router.status();
    assert!(status.packets.copied > 0 && drops(&status).is_empty(), "{status:#?}");
    let sent = payloads.into_iter().map(|payload| SessionEvent::Packet(session, client.address(), payload));
    assert!(events(&mut inbox, 3000).into_iter().eq(sent));
    router.wait_for("every frame to be back", |status| status.frames.with_nodes == 0);
}

#[test]
fn no_reply_is_lost_where_fewer_queues_send_than_receive() {
    for is_known_at_start in [true, false] {
        let Some(sandbox) = sandbox_of(4) else { return };
        let shrink = |sandbox: &Sandbox| {
            sandbox.server_command("ethtool").args(["-L", "server0", "tx", "1"]).output().unwrap().status.success()
        };
        if is_known_at_start {
            assert!(shrink(&sandbox));
        }
        let router = sandbox.start_router("--iface server0 --loops 4");
        let _echo = router.echo("");
        if !is_known_at_start {
            // The kernel refuses to remove queues that AF_XDP is using.
            run_on(router.server(), "ip link set server0 down");
            router.wait_for("the queues to be free", |status| status.queues.is_empty());
            until("the queues to shrink", || shrink(&router));
            run_on(router.server(), "ip link set server0 up");
            until("the link", || router.client().try_echo());
        }
        assert_every_queue_serves(&router);
    }
}

#[test]
fn a_router_that_gains_far_more_queues_than_it_has_frames_for_uses_sockets_and_says_so() {
    let Some(sandbox) = sandbox_of(64) else { return };
    run_on(sandbox.client_host(), "ethtool -L client0 tx 1");
    run_on(sandbox.server(), "ethtool -L server0 rx 1");
    let mut router = sandbox.start_router("--iface server0 --max-nodes 1");
    let _echo = router.echo("");
    run_on(router.server(), "ethtool -L server0 rx 64");
    router.wait_for("the advice", |status| status.queues.is_empty() && status.backend_reason.contains("--takeover"));
    router.client().assert_echoes([100; 10]);

    router.take_over("--iface server0 --max-nodes 1");
    router.wait_for("XDP on every queue", |status| status.queues.len() == 64);
}

#[test]
fn a_router_that_cannot_fit_says_so_and_auto_picks_a_backend_that_does() {
    let Some(sandbox) = sandbox_of(64) else { return };
    let meminfo = sandbox.path("meminfo");
    fs::write(&meminfo, "MemAvailable: 256000 kB\n").unwrap();
    let spawn = |backend: &str| {
        let mut command = sandbox.server_command("unshare");
        command.args(["--mount", "sh", "-ec", r#"mount --bind "$0" /proc/meminfo; exec "$@""#]).arg(&meminfo);
        command.arg(sandbox.shared_net64()).args(["router", "--iface", "server0", "--backend", backend]);
        Process::spawn(command).unwrap()
    };

    assert_fails_saying(&spawn("xdp"), &["MiB of memory, and 250 MiB are available", "ethtool -L"]);
    let process = spawn("auto");
    process.wait_for_output("serving").unwrap();
    let status = TestRouter { process, sandbox }.status();
    assert!(status.backend_reason.contains("250 MiB are available"), "{status:#?}");
    assert!(status.memory_bytes < 250 << 20);
}

//! Routers crash, stop and take over from each other, and nodes and sessions go on.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use net64_e2e::{
    Players, Sandbox, ScriptedNode, SessionEvent, Setup, TestRouter, assert_fails_saying, events, freeze, kill,
    on_every_backend, on_every_setup, open_session, run_on, succeed, until,
};
use net64_node::{CloseReason, SendError};
use net64_router::status::NodeState;
use net64_testbed::{Process, free_udp_port};
use rustix::process::Signal;

on_every_setup!(sessions_keep_their_node_and_address_through_crashes, takeovers_lose_no_packet);
on_every_backend!(the_old_router_goes_on_whenever_the_new_one_fails, lists_and_drains_outlive_the_router);

fn sessions_keep_their_node_and_address_through_crashes(setup: Setup) {
    let owned = free_udp_port();
    let flags = format!("--port {owned}");
    let mut router = TestRouter::start(setup, &flags);

    let _nodes = [
        ScriptedNode::in_pool(&router, router.port),
        ScriptedNode::in_pool(&router, router.port),
        ScriptedNode::owning(&router, owned),
    ];

    let pool = Players::join(&router, router.port, 10);
    let game = Players::join(&router, owned, 2);
    let addresses =
        |router: &TestRouter| Vec::from_iter(router.status().nodes.into_iter().map(|node| (node.address, node.pid)));
    let before = addresses(&router);

    for _ in 0..3 {
        pool.keep_their_sessions_during(|| {
            game.keep_their_sessions_during(|| router.crash_and_restart(&setup.flags(&flags)))
        });
    }
    assert_eq!(addresses(&router), before);
    assert_eq!(router.status().sessions.accepted, 12);
    let new_client = router.client().ask();
    assert!(pool.answers.iter().all(|answer| answer.session != new_client.session));
}

fn takeovers_lose_no_packet(setup: Setup) {
    let mut router = TestRouter::start(setup, "--takeover");
    let _nodes = [(); 2].map(|()| ScriptedNode::in_pool(&router, router.port));
    let players = Players::join(&router, router.port, 20);

    let link = |router: &TestRouter| {
        let script = "ip -s -s -j link show server0 | grep -o 'carrier_changes.:[0-9]*'";
        router.network.as_ref().map(|network| run_on(&network.server, script))
    };

    let before = link(&router);
    players.lose_nothing_during(|| {
        for _ in 0..2 {
            router.take_over(&setup.flags(""));
        }
    });

    let status = router.status();
    assert_eq!(status.backend, setup.backend());
    assert_eq!(status.pid, router.process.pid());
    assert_eq!(status.sessions.accepted, 20);
    assert_eq!(link(&router), before);
    players.lose_nothing_during(|| ());
    assert_eq!(router.status().packets.received_by.xdp > status.packets.received_by.xdp, setup.is_xdp());

    router.process.signal(Signal::TERM);
    assert!(router.process.wait_for_exit().unwrap().success());
    assert_eq!(std::fs::read_dir(router.control.parent().unwrap()).unwrap().count(), 0);
    assert!(router.network.iter().all(|network| !run_on(&network.server, "ip link show server0").contains("xdp")));
}

#[test]
fn a_takeover_can_change_the_backend_the_threads_and_the_sizes() {
    if !Setup::XdpThreads.can_run() {
        return;
    }
    let mut router = TestRouter::start(Setup::XdpThreads, "");
    let _nodes = [(); 2].map(|()| ScriptedNode::in_pool(&router, router.port));

    Players::join(&router, router.port, 20).lose_nothing_during(|| {
        for (flags, words) in [("", "--iface"), ("--backend socket", "does not serve")] {
            assert_fails_saying(&router.spawn_router(&format!("--takeover {flags}")), &[words]);
        }
        for (flags, backend) in [
            ("--loops 1 --max-sessions 20 --max-nodes 2", "xdp-copy"),
            ("--backend io-uring --loops 3 --max-sessions 200000", "io-uring"),
            ("--loops 4 --node-frames 64", "xdp-copy"),
        ] {
            router.take_over(&format!("--iface server0 {flags}"));
            assert_eq!(router.status().backend.to_string(), backend);
        }
    });
}

fn the_old_router_goes_on_whenever_the_new_one_fails(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let _nodes = [(); 2].map(|()| ScriptedNode::in_pool(&router, router.port));
    let players = Players::join(&router, router.port, 10);

    let has_recovered = |router: &TestRouter, failures: usize| {
        until("the old router to notice", || router.process.output().matches("going on, because").count() == failures);
        router
            .wait_for("its backend", |status| status.backend == setup.backend() && status.pid == router.process.pid());
    };

    players.lose_nothing_during(|| {
        assert_fails_saying(&router.spawn_router(&setup.flags("")), &["already running", "--takeover"]);
        // This router fails before it has disturbed the old router.
        assert_fails_saying(&router.spawn_router(&setup.flags("--takeover --node-frames 1")), &["--node-frames is 1"]);
        let unfit = [("--max-nodes 1", "--max-nodes"), ("--max-sessions 9", "1 sessions")];
        for (failures, (flags, words)) in (1..).zip(unfit) {
            assert_fails_saying(&router.spawn_router(&setup.flags(&format!("--takeover {flags}"))), &[words]);
            has_recovered(&router, failures);
        }
        // The test plays a new router that hangs up after each step, or falls silent after the last.
        let steps = [r#"{"request":"takeover"}"#, r#""lists""#, r#""release""#, r#""pause""#];
        for (failures, (count, is_silent)) in (3..).zip([(1, false), (3, false), (4, false), (4, true)]) {
            let mut caller = BufReader::new(UnixStream::connect(router.control.with_added_extension("admin")).unwrap());
            for step in &steps[..count] {
                writeln!(caller.get_mut(), "{step}").unwrap();
                caller.read_line(&mut String::new()).unwrap();
            }
            if count == 1 {
                assert_fails_saying(&router.spawn_router(&setup.flags("--takeover")), &["taking over already"]);
            }
            if !is_silent {
                drop(caller);
            }
            has_recovered(&router, failures);
        }
    });
    players.keep_their_sessions_during(|| router.crash_and_restart(&setup.flags("")));
}

fn lists_and_drains_outlive_the_router(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let drained = ScriptedNode::in_pool(&router, router.port);
    let other = ScriptedNode::in_pool(&router, router.port);
    succeed(&mut router.net64(["drain", &drained.process.pid().to_string()]));
    succeed(&mut router.net64(["deny", "::/0"]));
    for replace in [TestRouter::take_over, TestRouter::crash_and_restart] {
        replace(&mut router, &setup.flags("--deny 198.51.100.0/24"));
        assert_eq!(succeed(&mut router.net64(["deny"])), "198.51.100.0/24\n::/0\n");
        router.client_over(true).send(b"denied");
        router.wait_for("the denial", |status| status.drops["denied"] == 1);
        assert!((0..3).all(|_| router.client().ask().node == other.id));
    }
}

#[test]
fn a_stopped_node_is_waited_for_and_one_that_died_meanwhile_is_not() {
    let setup = Setup::Socket;
    let owned = free_udp_port();
    let flags = format!("--port {owned} --inherit");
    let mut router = TestRouter::start(setup, &flags);
    let stopped = ScriptedNode::in_pool(&router, router.port);
    let dead = ScriptedNode::in_pool(&router, router.port);
    let late = ScriptedNode::in_pool(&router, router.port);
    let owner = ScriptedNode::owning(&router, owned);
    let players = Players::join(&router, router.port, 6);

    for node in [&stopped, &late] {
        freeze(&node.process);
    }
    for process in [&router.process, &dead.process, &owner.process] {
        kill(process);
    }
    router.crash_and_restart(&setup.flags(&flags));
    let _next_owner = ScriptedNode::owning(&router, owned);
    router.take_over(&setup.flags(&flags));
    kill(&late.process);
    let status = router.wait_for("two nodes to be left", |status| status.nodes.len() == 2);
    assert_eq!(status.nodes[0].state, NodeState::Awaited);
    assert_eq!(status.nodes[0].sessions, 6);

    stopped.process.signal(Signal::CONT);
    for (client, before) in players.clients.iter().zip(&players.answers) {
        let now = client.ask();
        assert_eq!(now.node, stopped.id);
        assert_eq!(now.session, before.session);
        assert_eq!(now.inherited, before.node != stopped.id);
    }
}

#[test]
fn accepts_and_closes_that_no_router_heard_are_made_good() {
    let flags = "--pending-timeout off";
    let mut router = TestRouter::start(Setup::Socket, flags);
    let (mut inbox, mut out) = router.attach();
    let clients = [(); 3].map(|()| router.client());
    let [accepted, closed, pending] = clients.each_ref().map(|client| open_session(client, &mut inbox, b"hello"));

    kill(&router.process);
    let mut wait_until_attached_is = |wanted: bool| {
        until("the node to notice", || {
            assert!(inbox.recv_until(Instant::now() + Duration::from_millis(5)).unwrap().is_empty());
            inbox.is_attached() == wanted
        });
    };

    wait_until_attached_is(false);
    out.accept(accepted).unwrap();
    out.close(closed);
    assert_eq!(out.send(accepted, b"lost"), Err(SendError::Detached));
    router.crash_and_restart(&Setup::Socket.flags(flags));
    wait_until_attached_is(true);

    // An outbox may be used on another thread.
    std::thread::spawn(move || {
        assert_eq!(out.send(closed, b""), Err(SendError::Closed));
        assert_eq!(out.send(pending, &[0; 99]), Err(SendError::NotAccepted));
        out.send(accepted, &[1; 1000]).unwrap();
    })
    .join()
    .unwrap();
    assert_eq!(clients[0].recv(), [1; 1000]);
    let sessions = router.status().sessions;
    assert_eq!(sessions.accepted, 1);
    assert_eq!(sessions.pending, 1);
    assert_ne!(open_session(&clients[1], &mut inbox, b"anew"), closed);
}

#[test]
fn after_a_clean_exit_or_with_damaged_files_a_node_starts_afresh_and_is_told() {
    let damage: [fn(&TestRouter); 4] = [
        |router| router.process.signal(Signal::TERM),
        |router| std::fs::write(router.control.with_added_extension("state"), "{").unwrap(),
        |router| std::fs::remove_file(router.control.with_added_extension("sessions")).unwrap(),
        |router| {
            _ = succeed(
                std::process::Command::new("chmod").arg("666").arg(router.control.with_added_extension("state")),
            )
        },
    ];

    let mut router = TestRouter::start(Setup::Socket, "");
    let (mut inbox, mut out) = router.node().port(0).attach().unwrap();
    let client = router.client();
    for (number, damage) in damage.into_iter().enumerate() {
        let session = open_session(&client, &mut inbox, b"hello");
        out.accept(session).unwrap();
        damage(&router);
        if number == 0 {
            router.process.wait_for_exit().unwrap();
        }
        router.crash_and_restart("");
        assert_eq!(router.process.output().contains("starting afresh"), number > 0);
        assert_eq!(events(&mut inbox, 1), [SessionEvent::Closed(session, client.address(), CloseReason::RouterGone)]);
        assert_eq!(out.send(session, b""), Err(SendError::Closed));
    }
}

#[test]
fn a_node_with_no_traffic_keeps_no_frames_of_earlier_routers() {
    let mut router = Sandbox::new(None).start_router("");
    let node = ScriptedNode::in_pool(&router, router.port);
    for _ in 0..3 {
        router.take_over("");
    }
    let areas =
        || std::fs::read_to_string(format!("/proc/{}/maps", node.process.pid())).unwrap().matches("net64-send").count();
    until("one send area to be left", || areas() == 1);
}

#[test]
fn a_restart_that_fails_leaves_the_sessions_for_the_next() {
    let mut router = Sandbox::new(None).start_router("");
    let _node = ScriptedNode::in_pool(&router, router.port);
    Players::join(&router, router.port, 2).keep_their_sessions_during(|| {
        kill(&router.process);
        assert_fails_saying(&router.spawn_router("--node-frames 1"), &["--node-frames"]);
        assert_fails_saying(&Process::spawn(router.net64(["status"])).unwrap(), &["no router answers"]);
        router.crash_and_restart("");
    });
}

//! Nodes die, stop, leak and scribble, and the other nodes' players do not notice.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use net64_e2e::{
    Answer, Fault, Players, ScriptedNode, SessionEvent, Setup, TestRouter, assert_fails_saying, events, freeze, kill,
    on_every_backend, on_setups, open_session, succeed,
};
use net64_node::{CloseReason, Event};
use net64_router::status::{NodeState, Status};
use net64_testbed::{Process, free_udp_port, wait_until};
use rustix::process::Signal;

use crate::usage::Usage;

on_every_backend!(
    no_fault_of_one_node_costs_the_others_players_a_packet,
    a_pool_that_inherits_keeps_a_dead_nodes_sessions,
    a_stalled_node_gets_no_new_sessions_and_resumes_without_its_stale_packets,
    a_drained_node_keeps_its_sessions_and_gets_no_new_ones,
    each_of_forty_ports_turns_over_under_traffic_and_its_next_owner_starts_afresh,
);

on_setups!(a_thousand_kills_leave_the_ledger_the_memory_and_the_descriptors_level: xdp Xdp, socket Socket);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    Kill,
    Stop,
    Leak,
    Scribble,
}

/// Returns the state of a node, or `None` if it is not attached.
fn state_of(status: &Status, node: &ScriptedNode) -> Option<NodeState> {
    status.nodes.iter().find(|it| it.pid == node.process.pid()).map(|it| it.state)
}

fn no_fault_of_one_node_costs_the_others_players_a_packet(setup: Setup) {
    let router = TestRouter::start(setup, "--node-frames 256 --idle-timeout off");
    let healthy = ScriptedNode::in_pool(&router, router.port);
    let mut players = Players::join(&router, router.port, 8);

    for failure in [Failure::Kill, Failure::Stop, Failure::Leak, Failure::Scribble] {
        let victim = ScriptedNode::in_pool(&router, router.port);
        let theirs = Players::join(&router, router.port, 4).keep_those_of(&healthy);
        assert_eq!(theirs.clients.len(), 4);
        players.lose_nothing_during(|| {
            match failure {
                Failure::Kill => kill(&victim.process),
                Failure::Stop => freeze(&victim.process),
                Failure::Leak => theirs.clients[0].send(&Fault::Leak.command_for(victim.id)),
                Failure::Scribble => theirs.clients[0].send(&Fault::Scribble.command_for(victim.id)),
            }
            if matches!(failure, Failure::Stop | Failure::Leak) {
                let full = router.status().drops["node_full"];
                for client in &theirs.clients {
                    router.deliver(client, 300);
                }
                router.wait_for("its inbox to overflow", |status| status.drops["node_full"] > full);
            } else {
                router.wait_for("it to be detached", |status| state_of(status, &victim).is_none());
            }
        });
        assert_eq!(
            failure == Failure::Scribble,
            victim.process.exit_status().is_none() && state_of(&router.status(), &victim).is_none()
        );
        Usage::assert_goes_idle(&router.process);
        drop(victim);
        let status =
            router.wait_for("its frames", |it| it.nodes.len() + it.nodes_leaving == 1 && it.frames.with_nodes == 0);
        assert_eq!(status.sessions.accepted, 8, "after {failure:?}");
    }
    assert!(players.keep_those_of(&healthy).clients.is_empty());
}

fn a_pool_that_inherits_keeps_a_dead_nodes_sessions(setup: Setup) {
    let inheriting = free_udp_port();
    let other = free_udp_port();
    let router = TestRouter::start(setup, &format!("--port {inheriting},{other} --pool {inheriting}:inherit"));

    for port in [inheriting, other] {
        let survivor = ScriptedNode::in_pool(&router, port);
        let victim = ScriptedNode::in_pool(&router, port);
        let mut players = Players::join(&router, port, 20);
        let orphans = players.keep_those_of(&survivor);
        assert_eq!(orphans.clients.len(), 10);
        players.lose_nothing_during(|| {
            kill(&victim.process);
            router.wait_for("it to leave", |status| state_of(status, &victim).is_none());
        });
        for (client, before) in orphans.clients.iter().zip(&orphans.answers) {
            let Answer { node, session, inherited } = client.ask();
            assert_eq!(node, survivor.id);
            assert_eq!(session == before.session, port == inheriting);
            assert_eq!(inherited, port == inheriting);
        }
    }
}

fn a_stalled_node_gets_no_new_sessions_and_resumes_without_its_stale_packets(setup: Setup) {
    // A node is found stalled only after the packets that it holds have gone stale.
    let router = TestRouter::start(setup, "--stall-timeout 1100ms --stale-after 1s");
    let healthy = ScriptedNode::in_pool(&router, router.port);
    let _players = Players::join(&router, router.port, 5);
    let stalled = ScriptedNode::in_pool(&router, router.port);
    let client = router.client();
    let start = Instant::now();
    let first = client.ask();

    router.wait_for("the first packet's frame", |status| status.frames.with_nodes == 0);
    freeze(&stalled.process);
    router.deliver(&client, 10);
    let delivered = start.elapsed();

    router.wait_for("the stall", |status| {
        state_of(status, &stalled) == Some(NodeState::Stalled)
            && start.elapsed() > delivered + Duration::from_millis(1100)
    });
    assert!(Players::join(&router, router.port, 3).keep_those_of(&healthy).clients.is_empty());

    stalled.process.signal(Signal::CONT);
    router.wait_for("it to resume", |status| state_of(status, &stalled) == Some(NodeState::Serving));
    // A report reads the counters before the nodes' states, so only the next is sure to have counted them.
    assert_eq!(router.status().drops["stale"], 10);
    assert_eq!(client.ask(), first);
    assert_eq!(router.client().ask().node, stalled.id);
}

#[test]
fn one_pool_can_be_left_to_a_debugger() {
    let debugged = free_udp_port();
    let limits = "--stall-timeout 50ms --stale-after 50ms --pending-timeout 200ms --idle-timeout 200ms";
    let router = TestRouter::start(Setup::Socket, &format!("{limits} --port {debugged} --pool {debugged}:debugger"));
    let (mut debugged_node, _) = router.node().pool(debugged).attach().unwrap();
    let (mut usual_node, _) = router.node().pool(router.port).attach().unwrap();
    let first = router.client_of_port(debugged);
    let second = router.client_of_port(debugged);

    first.send(b"waits");
    router.client().send(b"goes stale");
    router.wait_for("the other pool's session to expire", |status| status.nodes[1].inbox_frames == 2);
    assert!(matches!(
        events(&mut usual_node, 2)[..],
        [SessionEvent::Opened(..), SessionEvent::Closed(_, _, CloseReason::NotAccepted)]
    ));
    assert!(matches!(&events(&mut debugged_node, 2)[1], SessionEvent::Packet(_, _, payload) if payload == b"waits"));
    open_session(&second, &mut debugged_node, b"is let in");
}

#[test]
fn a_packet_that_goes_stale_while_its_batch_is_handled_is_skipped() {
    let router = TestRouter::start(Setup::Socket, "--stale-after 1s --pending-timeout off");
    let (mut inbox, _out) = router.attach();
    let client = router.client();
    open_session(&client, &mut inbox, b"hello");
    router.deliver(&client, 100);
    let batch = inbox.recv().unwrap();
    let mut remaining = batch.iter();
    let early = remaining.next().is_some();
    std::thread::sleep(Duration::from_millis(1100));
    let handled = usize::from(early) + remaining.filter(|event| matches!(event, Event::Packet { .. })).count();
    assert!(handled <= 16, "{handled}");
    assert!(batch.iter().count() == handled, "{handled}");
    drop(batch);
    assert_eq!(router.status().drops["stale"], 100 - handled as u64);
}

fn a_drained_node_keeps_its_sessions_and_gets_no_new_ones(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let drained = ScriptedNode::in_pool(&router, router.port);
    let players = Players::join(&router, router.port, 2);
    let other = ScriptedNode::in_pool(&router, router.port);
    let pid = drained.process.pid().to_string();
    let address = router.status().nodes[0].address.clone();

    players.lose_nothing_during(|| {
        succeed(&mut router.net64(["drain", &pid]));
        assert_eq!(state_of(&router.status(), &drained), Some(NodeState::Draining));
        assert!(Players::join(&router, router.port, 6).keep_those_of(&other).clients.is_empty());
        succeed(&mut router.net64(["drain", "--undo", &address]));
        assert_eq!(router.client().ask().node, drained.id);
    });

    for (node, words) in [("scripted", "several nodes"), ("nobody", "no node has")] {
        assert_fails_saying(&Process::spawn(router.net64(["drain", node])).unwrap(), &[words, "net64 status"]);
    }
    let waiting = Process::spawn(router.net64(["drain", "--until-empty", &address])).unwrap();
    waiting.wait_for_output("no new sessions").unwrap();
    assert_eq!(waiting.exit_status(), None);
    drop(drained);
    assert!(waiting.wait_for_exit().unwrap().success());
}

fn each_of_forty_ports_turns_over_under_traffic_and_its_next_owner_starts_afresh(setup: Setup) {
    let ports = [(); 40].map(|()| free_udp_port());
    let allowed = ports.map(|port| port.to_string()).join(",");
    let router = TestRouter::start(setup, &format!("--port {allowed} --max-nodes 41 --node-frames 128"));
    let _bystander = ScriptedNode::in_pool(&router, router.port);
    let mut matches = ports.map(|port| (ScriptedNode::owning(&router, port), Players::join(&router, port, 2)));
    let mut sessions = BTreeSet::from_iter(matches.iter().flat_map(|(_, it)| &it.answers).map(|it| it.session));

    Players::join(&router, router.port, 8).lose_nothing_during(|| {
        for number in (0..40).cycle().take(120) {
            // Every match has packets under way as this one ends.
            // A scripted node fails if it gets a packet of an unknown session.
            for client in matches.iter().flat_map(|(_, it)| &it.clients) {
                _ = client.0.send(&[0; 8]);
            }
            let (owner, players) = &mut matches[number];
            kill(&owner.process);
            *owner = ScriptedNode::owning(&router, ports[number]);
            for answer in players.clients.iter().map(|client| client.ask_until_answered()) {
                assert!(answer.node == owner.id, "{answer:?}");
                assert!(!answer.inherited, "{answer:?}");
                assert!(sessions.insert(answer.session), "{answer:?}");
            }
        }
    });
    let status = router.status();
    assert!(status.nodes.iter().all(|node| node.pool || node.sessions == 2), "{status:#?}");
}

fn a_thousand_kills_leave_the_ledger_the_memory_and_the_descriptors_level(setup: Setup) {
    let port = free_udp_port();
    let router =
        TestRouter::start(setup, &format!("--port {port} --pool {port}:inherit --node-frames 256 --idle-timeout off"));
    let _bystander = ScriptedNode::in_pool(&router, router.port);
    let players = Players::join(&router, router.port, 4);
    let mut random = fastrand::Rng::with_seed(1000);
    let clients = [(); 16].map(|()| router.client_of_port(port));

    let mut kill_some = |count: usize| {
        let mut nodes = [(); 3].map(|()| ScriptedNode::in_pool(&router, port));
        for _ in 0..count {
            let victim = &mut nodes[random.usize(..3)];
            // The node dies at work, asleep or stopped, and with any number of frames.
            if random.u8(..4) == 0 {
                victim.process.signal(Signal::STOP);
            }
            for client in clients.iter().cycle().take(random.usize(..64)) {
                _ = client.0.send(&[0; 8]);
            }
            victim.process.signal(Signal::KILL);
            *victim = ScriptedNode::in_pool(&router, port);
        }
        drop(nodes);
        let status = router.wait_for("all but the bystander to be gone", |it| it.nodes.len() + it.nodes_leaving == 1);
        assert_eq!(status.sessions.accepted, 4);
        assert_eq!(status.sessions.pending, 0);
    };

    players.lose_nothing_during(|| kill_some(50));
    let before = Usage::of(&router.process);
    players.lose_nothing_during(|| kill_some(1000));
    router.wait_for("every frame", |status| status.frames.with_nodes == 0);
    wait_until("the router to be as it was", || Usage::of(&router.process).is_level_with(&before).then_some(()))
        .unwrap_or_else(|_| panic!("{:?} is over {before:?}", Usage::of(&router.process)));
}

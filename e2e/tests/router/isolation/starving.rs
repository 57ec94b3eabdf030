//! An isolated node tries to block the router, or to use up what the other nodes need.

use net64_e2e::{Players, ScriptedNode, Setup, freeze, kill, on_every_backend, on_setups, until};
use net64_router::status::NodeState;

use super::{ALICE, Host, MALLORY};

on_every_backend!(no_use_of_its_eventfds_costs_the_others_a_packet);
// Only on a network of its own may a node send to any port that it likes.
on_setups!(a_node_cannot_fill_the_session_table: xdp Xdp);

fn no_use_of_its_eventfds_costs_the_others_a_packet(setup: Setup) {
    let Some(host) = Host::start(setup, "") else { return };
    let _neighbour = ScriptedNode::in_pool(&host.router, host.router.port);
    let hostile = host.hostile(MALLORY, host.ports[0]);

    Players::join(&host.router, host.router.port, 4).lose_nothing_during(|| {
        assert_eq!(hostile.ask("ring"), "done");

        hostile.client.send(b"block");
        let rounds = || hostile.process.output().matches("blocking").count();
        for _ in 0..5 {
            let before = rounds();
            until("the node to ask to be woken", || rounds() > before + 1);
            let received = host.node(&hostile.process).unwrap().packets_received;
            hostile.client.send(b"wake up");
            until("its packet", || host.node(&hostile.process).unwrap().packets_received > received);
        }
    });
}

#[test]
fn a_node_that_frees_its_pages_is_detached() {
    let Some(host) = Host::start(Setup::Socket, "") else { return };
    for (mapping, port) in ["receive", "send", "lanes"].into_iter().zip(host.ports) {
        let hostile = host.hostile(MALLORY, port);
        hostile.client.send(format!("free {mapping}").as_bytes());

        let is_writable = mapping != "receive";
        hostile.process.wait_for_output(&format!("freed: {is_writable}")).unwrap();
        if is_writable {
            host.router
                .process
                .wait_for_output(&format!("pid {}) was detached: it freed", hostile.process.pid()))
                .unwrap();
        }
        assert_eq!(host.node(&hostile.process).is_none(), is_writable);
    }
}

fn a_node_cannot_fill_the_session_table(setup: Setup) {
    let Some(host) = Host::start(setup, "--max-sessions 256 --idle-timeout off") else { return };
    let hostile = host.hostile(MALLORY, host.ports[0]);
    // Its client has one session too.
    assert_eq!(hostile.ask("call 300"), (256 / 8 * 7 - 1).to_string());

    let _echo = host.echo(ALICE, "");
    for client in [(); 20].map(|()| host.router.client()) {
        client.assert_echo(10);
    }
}

#[test]
fn silent_callers_of_one_user_keep_no_other_user_waiting() {
    let Some(host) = Host::start(Setup::Socket, "") else { return };
    let hostile = host.hostile(MALLORY, host.ports[0]);
    assert_eq!(hostile.ask("crowd"), "done");

    let _echo = host.echo(ALICE, "");
    // The router has hung up on the oldest of the 200.
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", host.router.process.pid())).unwrap().flatten();
    let files = descriptors.filter_map(|descriptor| std::fs::read_link(descriptor.path()).ok());
    assert!(files.filter(|file| file.to_string_lossy().starts_with("socket")).count() < 200);
}

#[test]
fn a_node_cannot_make_a_dead_one_seem_alive_or_come_back_in_place_of_another() {
    let Some(mut host) = Host::start(Setup::Socket, "") else { return };
    let [hostile_port, dead_port, stopped_port] = host.ports;
    let hostile = host.hostile(MALLORY, hostile_port);
    let dead = host.echo(0, &format!("--port {dead_port}"));
    let stopped = host.echo(ALICE, &format!("--port {stopped_port}"));
    let state: serde_json::Value =
        serde_json::from_slice(&std::fs::read(host.router.path("control.state")).unwrap()).unwrap();
    let ticket: Vec<u8> = serde_json::from_value(state["nodes"][2]["ticket"].clone()).unwrap();

    assert_eq!(hostile.ask("lock"), "done");
    // While it is stopped, the hostile node keeps its lock.
    freeze(&hostile.process);
    freeze(&stopped);
    kill(&host.router.process);
    kill(&dead);
    host.router.crash_and_restart(&host.flags);
    let ports: Vec<_> = host.router.status().nodes.iter().map(|node| node.port).collect();
    assert_eq!(ports, [hostile_port, stopped_port]);

    hostile.process.signal(rustix::process::Signal::CONT);
    assert_eq!(hostile.ask(&format!("return {}", hex::encode(ticket))), host.router.port.to_string());
    assert_eq!(host.node(&stopped).unwrap().state, NodeState::Awaited);
    stopped.signal(rustix::process::Signal::CONT);
    host.router.client_of_port(stopped_port).assert_echo(10);
}

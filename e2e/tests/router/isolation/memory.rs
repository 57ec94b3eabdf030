//! What an isolated node can read and write. A trusted node does the same, to show that the search would find it.

use net64_e2e::{Client, Setup, TestNode, on_every_backend, on_setups, run_on, until};
use net64_router::status::NodeState;

use super::{ALICE, Host, MALLORY, TRUSTED};

on_every_backend!(a_node_finds_nothing_of_the_others, a_node_finds_nothing_of_an_earlier_one_under_any_router);
on_setups!(no_header_lies_where_an_isolated_node_can_write: xdp Xdp, xdp_generic XdpGeneric);
on_setups!(a_node_that_keeps_its_mappings_keeps_no_slot_and_reaches_no_later_node: xdp Xdp, socket Socket);

fn assert_echoes(client: &Client, payload: &[u8]) {
    client.send(payload);
    assert_eq!(client.recv(), payload);
}

fn a_node_finds_nothing_of_the_others(setup: Setup) {
    let Some(host) = Host::start(setup, "--idle-timeout off") else { return };
    let spy = host.hostile(MALLORY, host.ports[0]);
    let trusted_spy = host.hostile(TRUSTED, host.ports[1]);
    let mut east = TestNode::named(&host.router, "east");
    let player = host.router.client();
    let session = east.admit(&player, b"");
    let west = TestNode::named(&host.router, "west");

    // Each secret is looked for while its frame is lent, and so cannot have been used again.
    let assert_hidden = |secret: &[u8]| {
        until("the trusted node to find the secret", || trusted_spy.finds(secret));
        assert!(!spy.finds(secret));
    };
    player.send(b"a secret packet");
    assert_hidden(b"a secret packet");
    east.expect_packet(b"a secret packet");

    east.out.send_message(west.out.id(), b"a secret message").unwrap();
    east.out.begin_hand_off(session, west.out.id()).unwrap();
    east.expect(&["Fenced"]);
    east.out.hand_off(session, b"a secret state").unwrap();
    east.out.flush();
    assert_hidden(b"a secret message");
    assert_hidden(b"a secret state");

    // The spy's own packets come in frames that have held the secrets.
    spy.client.assert_echoes([0, 1, 64, 1200, 5000, 16_000]);
    assert!(!spy.finds(b"a secret"));
    assert_echoes(&spy.client, b"its own packet");
    assert!(spy.finds(b"its own packet"));

    let _sibling = host.hostile(MALLORY, host.ports[2]);
    assert_eq!(spy.ask("peers"), format!("hostile-{} hostile-{}", host.ports[0], host.ports[2]));
    assert_eq!(trusted_spy.ask("peers"), format!("hostile-{} east west", host.ports[1]));
    assert!(!spy.finds(b"east"));
}

fn a_node_finds_nothing_of_an_earlier_one_under_any_router(setup: Setup) {
    let Some(mut host) = Host::start(setup, "--max-nodes 1") else { return };
    let port = host.ports[0];
    for earlier_user in [0, ALICE] {
        let earlier = host.hostile(earlier_user, port);
        assert_echoes(&earlier.client, b"an earlier secret");
        assert!(earlier.finds(b"an earlier secret"));
        drop(earlier);
        host.router.wait_for("its slot", |status| status.nodes.len() + status.nodes_leaving == 0);
        assert!(!host.hostile(MALLORY, port).finds(b"secret"));
        host.router.wait_for("its slot", |status| status.nodes.len() + status.nodes_leaving == 0);
    }

    let spy = host.hostile(MALLORY, port);
    for crashes in [false, true] {
        assert_echoes(&spy.client, b"the last router's secret");
        if crashes {
            host.router.crash_and_restart(&host.flags);
        } else {
            host.router.take_over(&host.flags);
        }
        until("the node to be back", || host.node(&spy.process).is_some_and(|node| node.state == NodeState::Serving));
        assert!(host.node(&spy.process).unwrap().isolated);
        until("the node to leave the last router's memory", || !spy.finds(b"secret"));
    }
}

fn no_header_lies_where_an_isolated_node_can_write(setup: Setup) {
    let Some(host) = Host::start(setup, "") else { return };
    let network = host.router.network.as_ref().unwrap();
    let addresses_of_a_reply = [network.server.ipv4.octets(), network.client.ipv4.octets()].concat();

    for (user, port) in [(TRUSTED, host.ports[0]), (MALLORY, host.ports[1])] {
        let node = host.hostile(user, port);
        host.router.assert_echoes_by_xdp(&node.client);
        node.client.assert_echoes([0, 1, 47, 48, 49, 255, 256, 1400]);
        assert_eq!(node.finds(&addresses_of_a_reply), user == TRUSTED);
    }
}

fn a_node_that_keeps_its_mappings_keeps_no_slot_and_reaches_no_later_node(setup: Setup) {
    let Some(host) = Host::start(setup, "--max-nodes 1") else { return };
    let port = host.ports[0];
    let lingerer = host.hostile(MALLORY, port);
    lingerer.client.assert_echo(100);
    if setup.is_xdp() {
        // AF_XDP pins the frames again, while the isolated node's send area is among them.
        run_on(host.router.server(), "ip link set server0 down");
        host.router.wait_for("the link to be down", |status| status.backend != setup.backend());
        run_on(host.router.server(), "ip link set server0 up");
        host.router.assert_echoes_by_xdp(&lingerer.client);
    }
    lingerer.client.send(format!("linger {}", hex::encode("a later secret")).as_bytes());
    lingerer.process.wait_for_output("hung up").unwrap();

    for user in [ALICE, TRUSTED] {
        host.router.wait_for("the slot", |status| status.nodes.len() + status.nodes_leaving == 0);
        let _later = host.echo(user, &format!("--port {port}"));
        let client = host.router.client_of_port(port);
        if setup.is_xdp() {
            host.router.assert_echoes_by_xdp(&client);
        }
        let searches = || lingerer.process.output().matches("found").count();
        let before = searches();
        until("the lingering node to search twice", || {
            assert_echoes(&client, b"a later secret");
            searches() >= before + 2
        });
    }
    assert!(!lingerer.process.output().contains("found: true"));
}

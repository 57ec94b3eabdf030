//! A new build takes over from an old one, and nodes see each other come and go.

use net64_e2e::{NodeEvent, Setup, TestNode, TestRouter, drops, freeze, kill, on_every_backend, succeed};
use net64_node::NodeId;
use net64_router::status::NodeState;

on_every_backend!(newcomers_go_to_the_new_build_and_the_old_one_keeps_or_hands_over_its_players);

/// Attaches a build that takes the router's port over, if any other has it.
fn build(router: &TestRouter, name: &str) -> TestNode {
    TestNode::new(router.node().port(router.port).takeover().name(name))
}

#[track_caller]
fn expect_successor(node: &mut TestNode, successor: NodeId) {
    node.expect(&["Draining", &format!("{:?}", Some(successor))]);
}

fn newcomers_go_to_the_new_build_and_the_old_one_keeps_or_hands_over_its_players(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let mut old = build(&router, "old");
    let [staying, moving] = [(); 2].map(|()| router.client());
    let [stays, moves] = [&staying, &moving].map(|client| old.admit(client, b""));

    let mut new = build(&router, "new");
    expect_successor(&mut old, new.out.id());
    new.admit(&router.client(), b"");
    staying.send(b"still here");
    assert_eq!(old.expect_packet(b"still here").0, stays);

    old.out.begin_hand_off(moves, new.out.id()).unwrap();
    old.expect(&["Fenced"]);
    old.out.hand_off(moves, b"score 7").unwrap();
    old.out.flush();
    assert_eq!(new.next_event(), NodeEvent::Offered(moves, old.out.id(), b"score 7".to_vec()));
    new.out.accept(moves).unwrap();
    new.out.flush();
    old.expect(&["HandedOff"]);

    drop(old);
    router.wait_for("the old build to leave", |status| status.nodes.len() == 1);
    moving.send(b"moved");
    assert_eq!(new.expect_packet(b"moved").0, moves);
    assert_eq!(drops(&router.status()), []);
}

#[test]
fn the_old_build_goes_on_if_the_new_one_dies_hangs_is_not_ready_or_is_drained() {
    let router = TestRouter::start(Setup::Socket, "--stall-timeout 200ms");
    let mut old = TestNode::new(router.node().port(router.port));
    // The clients stay, so that no later one has the port of an earlier one.
    let mut clients = Vec::new();
    let mut serves_again = |old: &mut TestNode| {
        old.expect(&["Serving"]);
        clients.push(router.client());
        old.admit(clients.last().unwrap(), b"");
    };

    let take_over = |old: &mut TestNode| {
        let new = router.echo(&format!("--port {} --takeover", router.port));
        old.expect(&["Draining", "None"]);
        let player = router.client();
        player.assert_echo(10);
        (new, player)
    };
    kill(&take_over(&mut old).0);
    serves_again(&mut old);

    let (hung, player) = take_over(&mut old);
    freeze(&hung);
    player.send(b"anybody?");
    serves_again(&mut old);
    kill(&hung);

    let mut new = build(&router, "new");
    expect_successor(&mut old, new.out.id());
    new.out.set_ready(false);
    serves_again(&mut old);
    new.out.set_ready(true);
    expect_successor(&mut old, new.out.id());

    succeed(&mut router.net64(["drain", "new"]));
    new.expect(&["Draining", "None"]);
    serves_again(&mut old);
}

#[test]
fn the_order_of_builds_outlasts_a_router() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let flags = Setup::Socket.flags("");
    let [mut old, mut new] = ["old", "new"].map(|name| build(&router, name));
    expect_successor(&mut old, new.out.id());

    for replace in [TestRouter::take_over as fn(&mut TestRouter, &str), TestRouter::crash_and_restart] {
        replace(&mut router, &flags);
        net64_e2e::until("both builds to be back", || {
            assert_eq!([old.poll(Default::default()), new.poll(Default::default())], [None, None]);
            Vec::from_iter(router.status().nodes.iter().map(|node| node.state))
                == [NodeState::Draining, NodeState::Serving]
        });
        new.admit(&router.client(), b"");
    }
}

#[test]
fn draining_until_empty_waits_for_a_player_whom_the_node_has_sent_first_to() {
    let router = TestRouter::start(Setup::Socket, "");
    let (mut node, player) = (TestNode::named(&router, "host"), router.client());
    net64_e2e::until("their traffic to count as play", || {
        node.out.send_first(player.address(), b"state").unwrap();
        node.out.flush();
        player.send(&player.recv());
        while node.poll(Default::default()).is_some() {}
        net64_router::admin::Session::fetch_all(Some(&router.control)).unwrap()[0].busy
    });
    let drain = net64_testbed::Process::spawn(router.net64(["drain", "--until-empty", "host"])).unwrap();
    net64_e2e::until("the drain to name the player", || {
        node.out.send_first(player.address(), b"state").unwrap();
        player.send(b"input");
        while node.poll(Default::default()).is_some() {}
        drain.output().contains(&format!("waiting for 1 client: {}", player.address()))
    });
    assert!(drain.wait_for_exit().unwrap().success());
}

/// `net64 deploy` relies on this to tell a build that hangs before its loop.
#[test]
fn the_status_shows_when_a_node_has_begun_to_receive() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut node = TestNode::named(&router, "loading");
    assert!(!router.status().nodes[0].receives);
    net64_e2e::until("the status to show it", || {
        node.poll(Default::default()).is_none() && router.status().nodes[0].receives
    });
}

#[test]
fn in_a_pool_a_build_takes_over_only_from_its_namesake() {
    let router = TestRouter::start(Setup::Socket, "");
    let [mut old, mut other] = ["north", "south"].map(|name| TestNode::named(&router, name));
    let mut new = TestNode::new(router.node().name("north").takeover());
    expect_successor(&mut old, new.out.id());
    assert_eq!(other.out.find("north"), Some(new.out.id()));

    other.out.set_draining(true);
    other.expect(&["Draining", "None"]);
    new.admit(&router.client(), b"");
    drop(new);
    old.expect(&["Serving"]);
}

#[test]
fn a_node_hears_of_its_peers_and_sees_their_state_and_load_across_routers() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let mut early = TestNode::named(&router, "early");
    let client = router.client();
    early.admit(&client, b"");
    let mut watcher = TestNode::new(router.node().watch_nodes());
    watcher.expect(&["NodeJoined", &format!("{:?}", early.out.id())]);
    let late = TestNode::named(&router, "late");
    let late_id = format!("{:?}", late.out.id());
    watcher.expect(&["NodeJoined", &late_id]);
    drop(late);
    watcher.expect(&["NodeLeft", &late_id]);

    early.out.set_draining(true);
    early.expect(&["Draining"]);
    router.crash_and_restart(&Setup::Socket.flags(""));
    net64_e2e::until("the watcher to see it all", || {
        assert_eq!([early.poll(Default::default()), watcher.poll(Default::default())], [None, None]);
        let shows = |it: &net64_node::NodeInfo| (it.state, it.sessions) == (net64_node::NodeState::Draining, Some(1));
        router.status().nodes.len() == 2 && watcher.out.nodes().iter().any(shows)
    });
}

#[test]
fn a_takeover_needs_a_port_or_a_name_and_is_never_by_accident() {
    let router = TestRouter::start(Setup::Socket, "");
    let refusal = |node: net64_node::Builder| node.attach().unwrap_err().to_string();
    let owner = build(&router, "owner");
    assert!(refusal(router.node().port(router.port)).contains("take it over"));
    assert!(refusal(router.node().pool(router.port).takeover()).contains("`.takeover()` needs"));
    assert!(refusal(router.node().port(0).takeover()).contains("`.takeover()` needs"));

    drop(owner);
    router.wait_for("the owner to leave", |status| status.nodes.is_empty());
    let _member = TestNode::named(&router, "member");
    assert!(refusal(router.node().port(router.port).takeover()).contains("is shared by a pool"));
}

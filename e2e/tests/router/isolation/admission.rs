//! Which users are isolated, and which ports, pools and slots their nodes get.

use net64_e2e::{Setup, assert_fails_saying, kill, succeed};
use rustix::process::Signal;

use super::{ALICE, Host, MALLORY, TRUSTED};

#[test]
fn the_status_says_which_nodes_are_isolated_and_a_takeover_applies_new_settings() {
    let Some(mut host) = Host::start(Setup::Socket, &format!("--allow-admin {ALICE}")) else { return };
    let users = [MALLORY, ALICE, TRUSTED, 0];
    let echoes = users.map(|user| host.echo(user, "--port 0"));
    let isolated = |host: &Host| echoes.each_ref().map(|echo| host.node(echo).unwrap().isolated);
    assert_eq!(isolated(&host), [true, false, false, false]);
    assert_eq!(echoes.each_ref().map(|echo| host.node(echo).unwrap().user), users.map(Some));

    let text = succeed(&mut host.router.net64(["status"]));
    assert_eq!((text.matches(" isolated ").count(), text.matches(" trusted ").count()), (1, 3), "{text}");

    for (flags, expected) in [("--isolate-all".to_owned(), true), (format!("--trust-user {MALLORY}"), false)] {
        host.router.take_over(&format!("{} {flags}", host.flags));
        assert_eq!(isolated(&host), [expected; 4]);
        for port in host.ports {
            host.router.client_of_port(port).assert_echo(100);
        }
    }
}

#[test]
fn a_confined_user_has_its_ports_and_no_others() {
    let Some(host) = Host::start(Setup::Socket, &format!("--confine {MALLORY}:port={{1}},pools=no")) else { return };
    let [other, given, _] = host.ports;
    let refused = |user, flags: &str, words: &str| assert_fails_saying(&host.spawn_echo(user, flags), &[words]);

    refused(MALLORY, &format!("--port {other}"), &format!("confined to port {given}, and asks for {other}"));
    refused(MALLORY, &format!("--pool {given}"), "out of pools");
    refused(MALLORY, "", "out of pools");
    refused(ALICE, &format!("--port {given}"), "kept for another user");

    let echo = host.echo(MALLORY, "--port 0");
    assert_eq!(host.node(&echo).unwrap().port, given);
    refused(MALLORY, "--port 0", &format!("confined to port {given}"));
}

#[test]
fn a_pool_is_one_users_unless_its_port_is_given_to_another() {
    let Some(host) = Host::start(Setup::Socket, &format!("--confine {ALICE}:port={{1}}")) else { return };
    let [own, shared, owned] = host.ports;
    let refused = |flags: &str, words: &str| assert_fails_saying(&host.spawn_echo(MALLORY, flags), &[words]);

    let _roots =
        [host.echo(0, ""), host.echo(0, &format!("--pool {shared}")), host.echo(0, &format!("--port {owned}"))];
    refused("", "another user's pool");
    refused(&format!("--port {owned}"), "owned by another user's node:");

    let _own_pool = [MALLORY, MALLORY].map(|user| host.echo(user, &format!("--pool {own}")));
    for user in [0, TRUSTED] {
        let words = format!("has a pool of user {MALLORY}, who is isolated");
        assert_fails_saying(&host.spawn_echo(user, &format!("--pool {own}")), &[&words]);
    }

    let guest = host.echo(ALICE, "");
    assert_eq!(host.node(&guest).unwrap().port, shared);
    let _after_the_guest = host.echo(TRUSTED, &format!("--pool {shared}"));
}

#[test]
fn nodes_of_a_state_that_names_no_users_get_their_own_users_back() {
    for shows_processes in [true, false] {
        let Some(mut host) = Host::start(Setup::Socket, "") else { return };
        let [first, second, third] = host.ports;
        let nodes = [(MALLORY, first), (MALLORY, second), (0, third)].map(|(user, port)| host.hostile(user, port));

        kill(&host.router.process);
        let path = host.router.path("control.state");
        let mut state: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        for node in state["nodes"].as_array_mut().unwrap() {
            node.as_object_mut().unwrap().remove("user").unwrap();
            if !shows_processes {
                node["pid"] = 0.into();
            }
        }
        std::fs::write(&path, state.to_string()).unwrap();
        host.router.crash_and_restart(&host.flags);
        host.router.wait_for("the nodes to be back", |status| status.nodes.iter().all(|node| node.user.is_some()));

        let _newcomer = host.echo(ALICE, "");
        let mallorys = format!("hostile-{first} hostile-{second}");
        let peers = nodes.each_ref().map(|node| node.ask("peers"));
        assert_eq!(peers, [mallorys.clone(), mallorys, format!("hostile-{third}")]);
        let isolated = nodes.each_ref().map(|node| host.node(&node.process).unwrap().isolated);
        assert_eq!(isolated, [true, true, !shows_processes]);
    }
}

#[test]
fn one_user_cannot_take_every_slot() {
    let Some(host) = Host::start(Setup::Socket, &format!("--max-nodes 5 --confine {ALICE}:max-nodes=1")) else {
        return;
    };
    let _greedy = [(); 3].map(|()| host.echo(MALLORY, ""));
    assert_fails_saying(&host.spawn_echo(MALLORY, ""), &["keeps its last 2 nodes for users who have none"]);

    let first = host.echo(ALICE, "--port 0");
    assert_fails_saying(&host.spawn_echo(ALICE, "--port 0"), &["may have 1 nodes"]);
    drop(first);
    let _in_its_place = host.echo(ALICE, "--port 0");
    let _last = host.echo(TRUSTED, "--port 0");
}

#[test]
fn a_file_confines_users_and_a_reload_applies_to_new_nodes() {
    let Some(mut host) = Host::start(Setup::Socket, "") else { return };
    let [first, second, third] = host.ports;
    let file = host.router.write_settings(format!("[confine.{MALLORY}]\nport = [{first}, '{second}']\npools = false"));
    host.router.take_over(&format!("{} --config {}", host.flags, file.display()));
    let _echo = host.echo(MALLORY, &format!("--port {second}"));
    assert_fails_saying(&host.spawn_echo(MALLORY, &format!("--port {third}")), &[&format!("{first}, {second}")]);
    assert_fails_saying(&host.spawn_echo(MALLORY, ""), &["out of pools"]);

    host.router.write_settings(format!("[confine.{MALLORY}]\nport = {third}"));
    host.router.process.signal(Signal::HUP);
    host.router.process.wait_for_output("changed confine").unwrap();
    let _in_pool = host.echo(MALLORY, &format!("--pool {third}"));
    host.router.client_of_port(second).assert_echo(10);
}

//! The router reads its settings file again.

use std::time::Duration;

use net64_e2e::{
    Sandbox, SessionEvent, Setup, TestRouter, assert_fails_saying, events, on_every_backend, open_session, succeed,
    until,
};
use net64_node::CloseReason;
use net64_testbed::{Process, free_udp_port, privileged};
use rustix::process::Signal;

on_every_backend!(the_guard_and_the_lists_change_under_a_session_that_stays, a_running_node_gets_its_pools_new_limits);

/// Starts a router with a settings file. Only the backend is a flag, because flags would overrule the file.
fn start(setup: Setup, settings: &str) -> TestRouter {
    let sandbox = Sandbox::new(setup.network());
    let mut command = sandbox.net64(["router", "--config"]);
    command.arg(sandbox.write_settings(format!("port = {}\n{settings}", sandbox.port)));
    command.args(setup.flags("").split_whitespace());
    let process = Process::spawn(command).unwrap();
    process.wait_for_output("serving").unwrap();
    TestRouter { process, sandbox }
}

/// Replaces the whole settings file, has the router reload it, and returns what the router logged about that.
fn reload_with(router: &TestRouter, text: &str) -> String {
    router.write_settings(text);
    let before = router.process.output().len();
    router.process.signal(Signal::HUP);
    let new_log = || router.process.output().split_off(before);
    until("a reload", || {
        let log = new_log();
        log.ends_with('\n') && (log.contains("reloaded") || log.contains("old settings"))
    });
    new_log()
}

/// Reloads a file that has the router's port and these settings, and returns what the router logged.
fn reload(router: &TestRouter, settings: &str) -> String {
    reload_with(router, &format!("port = {}\n{settings}", router.port))
}

fn denied(router: &TestRouter) -> String {
    succeed(&mut router.net64(["deny"]))
}

fn the_guard_and_the_lists_change_under_a_session_that_stays(setup: Setup) {
    let router = start(setup, "deny = '198.51.100.0/24'");
    let _echo = router.echo("");
    let client = router.client();
    client.assert_echo(200);
    succeed(&mut router.net64(["deny", "203.0.113.9"]));

    assert!(reload(&router, "length = '0-100'").contains("changed length, deny"));
    assert_eq!(denied(&router), "203.0.113.9/32\n");
    client.send(&[0; 101]);
    client.assert_echo(100);
    assert_eq!(router.status().drops["length"], 1);

    reload(&router, &format!("deny = ['{}']", client.address().ip()));
    client.send(b"denied");
    router.wait_for("a denial", |status| status.drops["denied"] == 1);
    reload(&router, "");
    client.assert_echo(200);

    reload(&router, "session-rate = 2");
    router.deliver(&client, 50);
    let status = router.wait_for("the lower rate", |status| status.drops["session_rate"] > 0);
    assert_eq!(status.sessions.opened, 1);
    assert_eq!(status.sessions.accepted, 1);
}

fn a_running_node_gets_its_pools_new_limits(setup: Setup) {
    let router = start(setup, "debugger = true");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    out.accept(session).unwrap();
    out.flush();

    reload(&router, "debugger = true\nstale-after = '20ms'");
    until("a stale packet", || {
        router.deliver(&client, 1);
        // This is the wait that is being tested.
        std::thread::sleep(Duration::from_millis(50));
        inbox.try_recv().unwrap().iter().count() == 0 && router.status().drops["stale"] > 0
    });

    reload(&router, &format!("debugger = true\n[pool.{}]\nidle-timeout = '50ms'\nstale-after = '20ms'", router.port));
    assert_eq!(events(&mut inbox, 1), [SessionEvent::Closed(session, client.address(), CloseReason::Idle)]);
}

#[test]
fn a_bad_file_changes_nothing() {
    let router = start(Setup::Socket, "deny = '198.51.100.1'");
    let _echo = router.echo("");
    let client = router.client();

    for (mistake, reason) in
        [("prot = 1", "line 3"), ("allow-user = 'no-such-user'", "no such user"), ("max-nodes = 0", "line 3")]
    {
        let log = reload(&router, &format!("length = '0-1'\n{mistake}"));
        assert!(log.contains("keeping the old settings"), "{log}");
        assert!(log.contains(reason), "{log}");
        client.assert_echo(100);
        assert!(!router.status().config_reload_ok);
        assert_eq!(&*denied(&router), "198.51.100.1/32\n");
    }
    assert!(succeed(&mut router.net64(["status"])).contains("the last reload failed"));
    reload(&router, "");
    assert!(router.status().config_reload_ok);
}

#[test]
fn ports_can_be_added_and_what_cannot_change_is_named() {
    let router = start(Setup::Socket, "");
    let port = free_udp_port();
    let echo = || Process::spawn(router.net64(["echo", "--port", &port.to_string()])).unwrap();
    assert_fails_saying(&echo(), &["allows port"]);
    let log = reload_with(&router, &format!("port = [{}, {port}]\nmax-nodes = 3\nplacement = 'prefix:8'", router.port));
    assert!(log.contains("or a restart: max-nodes"), "{log}");
    assert!(log.contains("the placement of port"), "{log}");
    let echo = echo();
    echo.wait_for_output("echoing").unwrap();
    router.client_of_port(port).assert_echo(3);
    assert_eq!(router.status().max_nodes, 8);
}

#[test]
fn users_can_be_let_in_and_shut_out() {
    if !privileged("other users") {
        return;
    }
    let router = start(Setup::Socket, "");
    let status_as_guest = || router.net64_as(44_000, &["status"]).output().unwrap().status.success();
    assert!(!status_as_guest());
    reload(&router, "allow-admin = '44000'");
    assert!(status_as_guest());
    reload(&router, "");
    assert!(!status_as_guest());
}

#[test]
fn the_next_router_keeps_what_an_operator_listed_and_reads_the_rest_from_its_own_settings() {
    let mut router = TestRouter::start(Setup::Socket, "--deny 198.51.100.1");
    succeed(&mut router.net64(["deny", "198.51.100.2"]));
    router.take_over("--deny 198.51.100.3");
    assert_eq!(denied(&router), "198.51.100.2/32\n198.51.100.3/32\n");
    router.crash_and_restart("");
    assert_eq!(denied(&router), "198.51.100.2/32\n");
}

#[test]
fn a_reload_restores_the_files_ranges_and_keeps_an_operators_even_if_the_file_had_them_too() {
    let router = start(Setup::Socket, "deny = ['198.51.100.1', '198.51.100.2']");
    succeed(&mut router.net64(["deny", "198.51.100.1"]));
    succeed(&mut router.net64(["deny", "--remove", "198.51.100.2"]));
    reload(&router, "deny = '198.51.100.2'");
    assert_eq!(denied(&router), "198.51.100.1/32\n198.51.100.2/32\n");
}

#[test]
fn without_a_file_a_reload_does_no_harm() {
    let router = TestRouter::start(Setup::Socket, "");
    router.process.signal(Signal::HUP);
    router.process.wait_for_output("nothing to reload").unwrap();
    assert!(router.status().config_reload_ok);
}

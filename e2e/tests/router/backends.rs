//! Starting and stopping a router: which backend it picks, where it listens, and what it refuses.

use std::net::{Ipv4Addr, SocketAddr};

use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying, programs, succeed};
use net64_router::status::Backend;
use net64_testbed::{Network, Process, privileged};
use rustix::process::Signal;

fn veth_sandbox() -> Option<Sandbox> {
    privileged("a veth pair").then(|| Sandbox::new(Some(Network::new(2).unwrap())))
}

/// Checks that the router has this backend, that it gives this reason, and that it serves.
fn assert_picked(router: &TestRouter, backend: Backend, why: &str) {
    let status = router.status();
    assert!(status.backend == backend, "{status:?}");
    assert!(status.backend_reason.contains(why), "{status:?}");
    assert!(router.process.output().contains(&format!("backend {backend}: {}", status.backend_reason)));
    let _echo = router.echo("");
    router.client().assert_echo(100);
}

#[test]
fn auto_without_an_interface_picks_sockets_and_says_why() {
    assert_picked(&Sandbox::new(None).start_router(""), Backend::Socket, "--iface");
}

#[test]
fn auto_on_veth_picks_copy_mode_and_says_why() {
    let Some(sandbox) = veth_sandbox() else { return };
    assert_picked(&sandbox.start_router("--iface server0"), Backend::XdpCopy, "refused zero-copy");
}

#[test]
fn auto_picks_generic_mode_where_the_driver_has_no_xdp() {
    let Some(sandbox) = veth_sandbox() else { return };
    let server = &sandbox.server().namespace;
    for step in [
        "link add bridge0 type bridge",
        "address flush server0",
        "link set server0 master bridge0",
        "address add 192.0.2.1/24 dev bridge0",
        "link set bridge0 up",
    ] {
        succeed(server.command("ip").args(step.split(' ')));
    }
    assert_picked(&sandbox.start_router("--iface bridge0"), Backend::XdpGeneric, "is a bridge");
}

#[test]
fn without_capabilities_auto_falls_back_and_xdp_by_name_does_not() {
    let Some(sandbox) = veth_sandbox() else { return };
    let spawn_without_capabilities = |backend| {
        let mut command = sandbox.server_command("setpriv");
        command.args(["--bounding-set=-all", programs::net64(), "router", "--iface", "server0", "--backend", backend]);
        Process::spawn(command).unwrap()
    };
    assert_fails_saying(&spawn_without_capabilities("xdp"), &["cannot use the xdp backend", "CAP_BPF"]);
    let process = spawn_without_capabilities("auto");
    process.wait_for_output("serving").unwrap();
    assert_picked(&TestRouter { process, sandbox }, Backend::Socket, "CAP_BPF");
}

#[test]
fn xdp_by_name_fails_beside_another_program_and_leaves_it_serving() {
    let Some(sandbox) = veth_sandbox() else { return };
    let router = sandbox.start_router("--iface server0");
    let other_control = router.path("other");
    let second = router.spawn_router(&format!("--iface server0 --backend xdp --control {}", other_control.display()));
    assert_fails_saying(&second, &["cannot use the xdp backend", "another XDP program"]);
    assert_picked(&router, Backend::XdpCopy, "");
}

#[test]
fn a_killed_router_can_be_started_again_at_once() {
    let Some(mut sandbox) = veth_sandbox() else { return };
    for _ in 0..3 {
        let router = sandbox.start_router("--iface server0");
        assert_picked(&router, Backend::XdpCopy, "");
        sandbox = router.sandbox;
    }
}

#[test]
fn a_wildcard_listener_answers_from_the_address_that_the_client_used() {
    assert_wildcard_answers("io-uring");
    assert_wildcard_answers("socket");
}

fn assert_wildcard_answers(backend: &str) {
    let Some(sandbox) = veth_sandbox() else { return };
    let router = sandbox.start_router(&format!("--listen :: --backend {backend}"));
    let server = &router.server().namespace;
    for address in ["192.0.2.9/24", "2001:db8::9/64 nodad"] {
        succeed(server.command("ip").args(["address", "add", "dev", "server0"]).args(address.split(' ')));
    }
    let _echo = router.echo("");
    for ip in ["192.0.2.1", "192.0.2.9", "2001:db8::1", "2001:db8::9"] {
        router.client_of(SocketAddr::new(ip.parse().unwrap(), router.port), 0).assert_echo(100);
    }
}

#[test]
fn by_default_only_loopback_is_served() {
    let addresses = Sandbox::new(None).start_router("").status().addresses;
    assert!(addresses.contains(&Ipv4Addr::LOCALHOST.into()));
    assert!(addresses.iter().all(|ip| ip.is_loopback()));
}

#[test]
fn a_second_router_is_refused_and_the_first_goes_on() {
    let router = TestRouter::start(Setup::Socket, "");
    assert_fails_saying(&router.spawn_router(""), &["already running"]);
    assert_picked(&router, Backend::Socket, "asked for");
}

#[test]
fn a_signal_ends_the_router_cleanly() {
    for signal in [Signal::TERM, Signal::INT] {
        let router = TestRouter::start(Setup::SocketThreads, "");
        let _echo = router.echo("");
        router.process.signal(signal);
        assert!(router.process.wait_for_exit().unwrap().success());
        assert_eq!(std::fs::read_dir(router.control.parent().unwrap()).unwrap().count(), 0);
        assert_fails_saying(&Process::spawn(router.net64(["status"])).unwrap(), &["no router answers", "net64 router"]);
    }
}

#[test]
fn bad_settings_are_refused_with_their_cure() {
    let sandbox = Sandbox::new(None);
    for (flags, words) in [
        ("--backend xdp", &["--iface"][..]),
        ("--backend xdp --iface lo", &["Ethernet"]),
        ("--iface nosuch0", &["nosuch0", "lo"]),
        ("--iface lo --listen 192.0.2.77", &["cannot listen on 192.0.2.77", "ip address"]),
        ("--listen 127.0.0.1:7777", &["--port"]),
        ("--listen 127.255.255.255", &["group address"]),
        ("--port 0", &["1 to 65535"]),
        ("--port 9-7", &["7-9"]),
        ("--max-nodes 0", &["--max-nodes", "1 to 256"]),
        ("--max-nodes 256 --node-frames 200000", &["lower --max-nodes, --node-frames or --loops"]),
        ("--max-sessions 0", &["--max-sessions"]),
        ("--loops 0", &["--loops"]),
        ("--idle-timeout 30", &["30s"]),
        ("--allow-user no-such-user", &["no-such-user"]),
    ] {
        assert_fails_saying(&sandbox.spawn_router(flags), words);
        assert_eq!(std::fs::read_dir(sandbox.control.parent().unwrap()).unwrap().count(), 0, "after {flags}");
    }
}

#[test]
fn a_router_that_polls_its_sockets_while_spinning_misses_no_request() {
    // Each fresh router starts out spinning, and a poll must not swallow the wake-up that announces a job.
    for _ in 0..10 {
        let router = TestRouter::start(Setup::Socket, "--max-nodes 1 --node-frames 64 --max-sessions 1");
        for _ in 0..50 {
            assert_eq!(router.status().pid, router.process.pid());
        }
    }
}

#[test]
fn a_file_at_the_control_path_is_left_alone() {
    let sandbox = Sandbox::new(None);
    std::fs::write(&sandbox.control, "precious").unwrap();
    assert_fails_saying(&sandbox.spawn_router(""), &["is not a socket"]);
    assert_eq!(std::fs::read_to_string(&sandbox.control).unwrap(), "precious");
}

#[test]
fn status_has_the_fields_that_scripts_rely_on() {
    let router = TestRouter::start(Setup::Socket, "--pending-timeout off --idle-timeout off");
    let echo = router.echo("--accept-prefix JOIN");
    let player = router.client();
    let unaccepted = router.client();

    for (client, payload) in [(&player, "hello"), (&player, "JOIN me"), (&unaccepted, "no JOIN")] {
        client.send(payload.as_bytes());
        assert_eq!(client.recv(), payload.as_bytes());
    }
    router.wait_for("the counts to settle", |status| status.packets.sent == 3 && status.frames.with_nodes == 0);

    let json: serde_json::Value = serde_json::from_str(&succeed(&mut router.net64(["status", "--json"]))).unwrap();
    assert_eq!(json["backend"], "socket");
    assert!(json["sessions"]["accepted"] == 1, "{json}");
    assert!(json["sessions"]["pending"] == 1, "{json}");
    let numbers = ["/nodes/0/pid", "/nodes/0/sessions", "/nodes/0/inbox_frames", "/packets/received", "/packets/sent"];
    assert_eq!(numbers.map(|field| json.pointer(field).unwrap().as_u64().unwrap()), [echo.pid().into(), 2, 0, 3, 3]);
    assert!(json["frame_memory_bytes"].as_u64().unwrap() > 0);
    assert!(json["drops"]["node_full"] == 0);

    let text = succeed(&mut router.net64(["status"]));
    assert!(text.contains("1 accepted, 1 pending"), "{text}");
    assert!(text.contains(&echo.pid().to_string()), "{text}");
}

//! A program is never worse off, whatever its router does.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use net64_e2e::{
    Client, Sandbox, SetOnDrop, Setup, TestRouter, freeze, kill, on_every_backend, programs, succeed, until,
};
use net64_router::status::PortState;
use net64_testbed::{Process, privileged};
use rustix::process::Signal;

use crate::kit::{FLAGS, compile, exec, port_of, start, wait_for_port, xdp_router};

on_every_backend!(a_program_becomes_a_node_in_its_own_place_and_loses_nothing_in_a_takeover);

fn echo_command(sandbox: &Sandbox) -> Command {
    exec(sandbox, &[&compile(sandbox, "echo", &[]), &sandbox.port.to_string()])
}

/// Echoes until the client's packets go through the router both ways.
#[track_caller]
fn assert_echoes_by_router(router: &TestRouter, client: &Client) {
    until("an echo through the router", || {
        let before = router.status().packets;
        let is_echoed = client.try_echo();
        router.status();
        let after = router.status().packets;
        is_echoed && after.received > before.received && after.sent > before.sent
    });
}

/// Has some players exchange packets all through `work`. A player who loses one fails the test.
fn lose_nothing_during<T>(players: [Client; 3], work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for player in &players {
            player.assert_echo(100);
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    player.assert_echo(100);
                    thread::sleep(std::time::Duration::from_millis(1));
                }
            });
        }
        let _stop = SetOnDrop(&is_done);
        work()
    })
}

fn a_program_becomes_a_node_in_its_own_place_and_loses_nothing_in_a_takeover(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let server = start(echo_command(&router));
    assert_eq!(server.output(), format!("listening as {}\n", server.pid()));
    let node = &wait_for_port(&router, router.port, PortState::Standby).nodes[0];
    assert_eq!((node.name.as_str(), node.pid, node.port, node.preloaded), ("echo", server.pid(), router.port, true));

    for ipv6 in [false, true] {
        let client = router.client_over(ipv6);
        assert_echoes_by_router(&router, &client);
        client.assert_echoes([0, 1, 1400, 16_000]);
    }
    lose_nothing_during([(); _].map(|()| router.client()), || router.take_over(&setup.flags("")));
    assert_echoes_by_router(&router, &router.client());
    assert_eq!(router.status().nodes[0].address, node.address);
    assert!(!server.output().contains("not accelerated"), "{}", server.output());
}

#[test]
fn a_program_serves_without_a_router_and_moves_to_each_that_comes() {
    if !Setup::Xdp.can_run() {
        return;
    }
    for variable in ["SELECTING", "BLOCKING"] {
        let sandbox = Sandbox::new(Setup::Xdp.network());
        let mut command = echo_command(&sandbox);
        command.env(variable, "1");
        let server = start(command);
        server.wait_for_output("port 7777 is not accelerated or guarded: no router answers").unwrap();

        let client = sandbox.client();
        let mut router = lose_nothing_during([(); _].map(|()| sandbox.client()), || {
            let router = sandbox.start_router(&Setup::Xdp.flags(""));
            router.assert_echoes_by_xdp(&client);
            wait_for_port(&router, router.port, PortState::Serving);
            router
        });
        server.wait_for_output("port 7777 is now accelerated and guarded").unwrap();

        for signal in [Signal::KILL, Signal::TERM, Signal::USR2] {
            router.process.signal(signal);
            router.process.wait_for_exit().unwrap();
            until("an echo without a router", || client.try_echo());
            client.assert_echoes([1, 1400, 30_000]);

            router.crash_and_restart(&Setup::Xdp.flags(""));
            assert_echoes_by_router(&router, &client);
            router.assert_echoes_by_xdp(&client);
        }
    }
}

#[test]
fn a_program_that_is_stopped_during_a_takeover_gets_what_came_meanwhile() {
    let Some(mut router) = xdp_router() else { return };
    let server = start(echo_command(&router));
    let client = router.client();
    assert_echoes_by_router(&router, &client);

    freeze(&server);
    client.send(b"before");
    router.take_over(&Setup::Xdp.flags(FLAGS));
    client.send(b"after");
    server.signal(Signal::CONT);
    assert_eq!([client.recv(), client.recv()], [&b"before"[..], b"after"]);
}

#[test]
fn a_program_that_is_restarted_at_once_gets_its_port_and_a_second_copy_does_not() {
    let router = TestRouter::start(Setup::Socket, "");
    let program = compile(&router, "echo", &[]);
    let client = router.client();
    let command = || exec(&router, &[&program, &router.port.to_string()]);
    for _ in 0..3 {
        let server = start(command());
        assert_echoes_by_router(&router, &client);

        let second = Process::spawn(command()).unwrap();
        assert!(!second.wait_for_exit().unwrap().success() && second.output().contains("Address already in use"));
        kill(&server);
    }
}

#[test]
fn a_router_that_listens_everywhere_serves_the_program_and_leaves_it_its_broadcasts() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::XdpThreads, "--listen ::");
    let _server = start(echo_command(&router));
    for ipv6 in [false, true] {
        let client = router.client_over(ipv6);
        assert_echoes_by_router(&router, &client);
        router.assert_echoes_by_xdp(&client);
    }

    let searcher = router.unconnected_socket(false);
    searcher.set_broadcast(true).unwrap();
    for (payload, address) in [(b"search", ([192, 0, 2, 255], router.port).into()), (b"direct", router.address())] {
        searcher.send_to(payload, address).unwrap();
        assert_eq!(net64_e2e::recv_from(&searcher).0, payload);
    }
}

#[test]
fn another_users_program_is_isolated_and_keeps_its_port_from_strangers() {
    if !privileged("running as other users") {
        return;
    }
    let router = TestRouter::start(Setup::Socket, "--allow-user 1234 --allow-user 1235");
    let program = compile(&router, "echo", &[]);
    let as_user = |user| {
        let mut command = router.net64_as(user, &["exec", "--name", "arena", "--", &program, &router.port.to_string()]);
        command.env_remove("TMPDIR");
        command
    };
    let _server = start(as_user(1234));
    assert_echoes_by_router(&router, &router.client());
    let node = &router.status().nodes[0];
    assert_eq!((node.name.as_str(), node.user, node.isolated), ("arena", Some(1234), true));

    let stranger = Process::spawn(as_user(1235)).unwrap();
    assert!(!stranger.wait_for_exit().unwrap().success());
    let sharing = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None).unwrap();
    rustix::net::sockopt::set_socket_reuseaddr(&sharing, true).unwrap();
    assert_eq!(rustix::net::bind(&sharing, &router.address()), Err(rustix::io::Errno::ADDRINUSE));
}

#[test]
fn the_user_is_told_of_each_port_that_is_not_accelerated() {
    let Some(router) = xdp_router() else { return };
    let server = start(exec(&router, &[&compile(&router, "echo", &[]), "9999"]));
    server.wait_for_output("port 9999 is not accelerated or guarded: the router allows port").unwrap();
    router.client_of_port(9999).assert_echo(100);

    let script =
        "import socket\nfor port in range(10000, 10100): socket.socket(type=socket.SOCK_DGRAM).bind(('', port))";
    let complaints = String::from_utf8(exec(&router, &["python3", "-c", script]).output().unwrap().stderr).unwrap();
    assert!(complaints.lines().count() == 17 && complaints.ends_with("will not be named\n"), "{complaints}");

    // A wrapper script hides that the server is static.
    let program = compile(&router, "echo", &["-static"]);
    let server = start(exec(&router, &["sh", "-c", &format!("{program} 7777; true")]));
    server.wait_for_output("port 7777 is not accelerated or guarded: echo does not bind it through").unwrap();
    router.client().assert_echo(100);
    assert!(port_of(&router.status(), 7777).is_none());
    let pid = server.output().split_whitespace().nth(2).unwrap().to_owned();
    succeed(Command::new("kill").arg(pid));

    // This script starts one server that is reached, and leaves one behind that is not.
    let reached =
        "python3 -c 'import socket; s = socket.socket(2, 2); s.bind((\"\", 7778)); s.settimeout(1); s.recv(1)'";
    let server =
        Process::spawn(exec(&router, &["sh", "-c", &format!("{reached}; timeout 20 {program} 7779 &")])).unwrap();
    until("the report", || server.output().contains("port 7779 is not accelerated"));
    let pid = server.output().split("listening").nth(1).unwrap().split_whitespace().nth(1).unwrap().to_owned();
    succeed(Command::new("kill").arg(pid));
}

#[test]
fn a_server_whose_threads_block_moves_to_a_router_that_comes_later() {
    let sandbox = Sandbox::new(None);
    let script = format!(
        "import socket, threading\n\
         def serve(s):\n    while True: s.sendto(*s.recvfrom(2000))\n\
         for family, ip in (socket.AF_INET, '127.0.0.1'), (socket.AF_INET6, '::1'):\n    \
             s = socket.socket(family, socket.SOCK_DGRAM); s.bind((ip, {})); threading.Thread(target=serve, args=[s]).start()\n\
         print('listening', flush=True)",
        sandbox.port
    );
    let _server = start(exec(&sandbox, &["python3", "-c", &script]));
    sandbox.client().assert_echo(100);
    let router = sandbox.start_router("");
    wait_for_port(&router, router.port, PortState::Serving);
}

#[test]
fn a_program_that_links_the_sdk_and_any_other_work_as_before() {
    let router = TestRouter::start(Setup::Socket, "");
    let node = Process::spawn(exec(&router, &[programs::net64(), "echo"])).unwrap();
    node.wait_for_output("echoing").unwrap();
    router.client().assert_echo(100);
    assert!(!router.status().nodes[0].preloaded);
    assert_eq!(node.output().lines().count(), 1, "{}", node.output());

    let status_of = |words: &[&str]| exec(&router, words).output().unwrap().status.code();
    assert_eq!(status_of(&["sh", "-c", "ls / | sort > /dev/null; wait; exit 42"]), Some(42));
    let mut ignoring = router.server_command("env");
    ignoring.args(["--ignore-signal=PIPE", programs::net64(), "exec", "--", "sh", "-c", "kill -PIPE $$; exit 44"]);
    assert_eq!(ignoring.status().unwrap().code(), Some(44));
    assert_eq!(status_of(&["sh", "-c", "kill -PIPE $$"]), None);
    let [source, program] = ["musl.c", "musl"].map(|name| router.path(name));
    std::fs::write(&source, "int main(void) { return 43; }").unwrap();
    succeed(Command::new("musl-gcc").arg(&source).arg("-o").arg(&program));
    assert_eq!(status_of(&["env", program.to_str().unwrap()]), Some(43));
    let help = succeed(exec(&router, &["openarena-server", "--help"]).env("PATH", "/usr/bin:/bin"));
    assert!(help.contains("Usage"), "{help}");
    assert_eq!(status_of(&["no such program"]), Some(127));
    assert_eq!(status_of(&["/etc/passwd"]), Some(126));
}

#[test]
fn run_starts_a_router_and_an_unmodified_server_from_a_script() {
    let sandbox = Sandbox::new(None);
    let script = format!("{} {}; true", compile(&sandbox, "echo", &[]), sandbox.port);
    let run = start(sandbox.net64(["run", "--port", &sandbox.port.to_string(), "--", "sh", "-c", &script]));
    let router = TestRouter { process: run, sandbox };
    assert_echoes_by_router(&router, &router.client());
    router.process.signal(Signal::TERM);
    assert!(router.process.wait_for_exit().unwrap().success());
    let output = router.process.output();
    assert!(!output.contains("not accelerated") && output.contains("guarded only on loopback"), "{output}");
}

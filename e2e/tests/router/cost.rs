//! What a packet costs in system calls while there is a backlog, and what idling costs. `cargo xtask bench` counts
//! system calls under live load.

use std::process::Command;
use std::time::Duration;

use net64_e2e::{Setup, TestRouter, drops, freeze, on_every_setup, open_session, until};
use net64_testbed::{Process, privileged};
use rustix::process::Signal;

const PACKETS: usize = 2000;

on_every_setup!(a_backlog_is_echoed_with_under_one_system_call_for_ten_packets_and_no_lock, an_idle_router_sleeps);

fn a_backlog_is_echoed_with_under_one_system_call_for_ten_packets_and_no_lock(setup: Setup) {
    if !privileged("strace, and socket buffers past rmem_max") {
        return;
    }
    let router = TestRouter::start(setup, "--session-rate 1000000 --wait sleep");
    let echo = router.echo("--wait sleep");
    let client = router.client();
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&client.0, 16 << 20).unwrap();
    client.assert_echo(64);

    freeze(&router.process);
    freeze(&echo);
    for _ in 0..PACKETS {
        client.send(&[0; 64]);
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut strace = Command::new("strace");
    strace.args(["-f", "-p", &router.process.pid().to_string(), "-p", &echo.pid().to_string(), "-o"]).arg(log.path());
    let strace = Process::spawn(strace).unwrap();
    until("strace to attach", || strace.output().matches("attached").count() >= 2);

    echo.signal(Signal::CONT);
    router.process.signal(Signal::CONT);
    for _ in 0..PACKETS {
        assert_eq!(client.recv(), [0; 64]);
    }
    strace.signal(Signal::INT);
    strace.wait_for_exit().unwrap();

    let log = std::fs::read_to_string(log.path()).unwrap();
    // The control thread looks at the interface from time to time, and the interrupter waits for its work.
    let is_off_the_path = |line: &str| {
        let thread = line.split(' ').next().unwrap();
        let name = std::fs::read_to_string(format!("/proc/{}/task/{thread}/comm", router.process.pid()));
        name.is_ok_and(|name| ["net64\n", "net64-interrupt\n"].contains(&name.as_str()))
    };
    let is_call = |line: &&str| !is_off_the_path(line) && !line.contains("resumed>") && !line.contains("--- ");
    let calls: Vec<_> = log.lines().filter(is_call).collect();
    let log = calls.join("\n");
    let calls = calls.len();

    assert!(
        ["sendto(", "sendmmsg(", "io_uring_enter("].iter().any(|call| log.contains(call)),
        "the trace missed the traffic:\n{log}"
    );
    assert!(calls < PACKETS / 10, "{calls} system calls for {PACKETS} packets:\n{log}");
    // A lock would wait on a private futex. The wake words are shared ones.
    assert!(!log.contains("FUTEX_WAIT_PRIVATE"), "{log}");
    assert!(!log.contains("FUTEX_WAIT_BITSET_PRIVATE"), "{log}");
    assert_eq!(drops(&router.status()), []);
}

fn an_idle_router_sleeps(setup: Setup) {
    let router = TestRouter::start(setup, "--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");

    // More than the kernel can deliver in one turn.
    freeze(&router.process);
    for _ in 0..200 {
        client.send(b"burst");
    }
    router.process.signal(Signal::CONT);
    router.wait_for("the burst", |status| status.packets.received == 201);
    // While there is a session, the search for expired ones wakes its loop.
    out.send(session, b"bye").unwrap();
    out.close(session);
    out.flush();
    assert_eq!(client.recv(), b"bye");

    // A thread that neither runs nor waits to run is in state S, and each time that it wakes counts as a switch.
    let activity = || {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", router.process.pid())).unwrap().flatten();
        let statuses: String = tasks.flat_map(|task| std::fs::read_to_string(task.path().join("status"))).collect();
        let is_relevant = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches");
        statuses.lines().filter(is_relevant).collect::<String>()
    };

    until("a tenth of a second in which no thread runs", || {
        let before = activity();
        std::thread::sleep(Duration::from_millis(100));
        !before.contains("running") && activity() == before
    });
}

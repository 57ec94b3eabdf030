//! What a packet costs in system calls while there is a backlog. `cargo xtask bench` counts them under live load.

use std::process::Command;

use net64_testbed::{Process, privileged, wait_until};
use rustix::process::Signal;

use crate::kit::{Rig, Setup, drops, freeze};

const PACKETS: usize = 2000;

on_every_setup!(a_backlog_is_echoed_with_under_one_system_call_for_ten_packets_and_no_lock);

fn a_backlog_is_echoed_with_under_one_system_call_for_ten_packets_and_no_lock(setup: Setup) {
    if !privileged("strace, and socket buffers past rmem_max") {
        return;
    }
    let rig = Rig::start(setup, "--session-rate 1000000 --wait sleep");
    let (echo, client) = (rig.echo("--wait sleep"), rig.client());
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&client.0, 16 << 20).unwrap();
    client.assert_echo(64);

    freeze(&rig.router);
    freeze(&echo);
    (0..PACKETS).for_each(|_| client.send(&[0; 64]));
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut strace = Command::new("strace");
    strace.args(["-f", "-p", &rig.router.pid().to_string(), "-p", &echo.pid().to_string(), "-o"]).arg(log.path());
    let strace = Process::spawn(strace).unwrap();
    wait_until("strace to attach", || (strace.output().matches("attached").count() >= 2).then_some(())).unwrap();

    echo.signal(Signal::CONT);
    rig.router.signal(Signal::CONT);
    (0..PACKETS).for_each(|_| assert_eq!(client.recv(), [0; 64]));
    strace.signal(Signal::INT);
    strace.wait_for_exit().unwrap();

    let log = std::fs::read_to_string(log.path()).unwrap();
    let is_call = |line: &&str| !line.contains("resumed>") && !line.contains("--- ");
    let calls = log.lines().filter(is_call).count();
    assert!(log.contains("sendto(") || log.contains("sendmmsg("), "the trace missed the traffic:\n{log}");
    assert!(calls < PACKETS / 10, "{calls} system calls for {PACKETS} packets:\n{log}");
    // A lock that had to wait would use a private futex. The wake words are shared ones.
    assert!(!log.contains("_PRIVATE"), "{log}");
    assert_eq!(drops(&rig.status()), []);
}

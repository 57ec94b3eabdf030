//! What is particular to io_uring: being refused it, and the kernel's hold on sockets.

use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying};
use net64_router::status::Backend;
use net64_testbed::Process;
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Starts a router for which one system call fails with EPERM. The filter is on a thread that ends here, and the child
/// inherits it.
fn spawn_without(call: libc::c_long, sandbox: &Sandbox, flags: &str) -> Process {
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new([(call, Vec::new())].into(), SeccompAction::Allow, refuse, arch).unwrap();
    let spawn = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        sandbox.spawn_router(flags)
    };
    std::thread::scope(|scope| scope.spawn(spawn).join().unwrap())
}

#[test]
fn where_it_is_forbidden_auto_does_not_miss_it_and_io_uring_by_name_fails() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_register, libc::SYS_io_uring_enter] {
        let sandbox = Sandbox::new(None);
        let by_name = spawn_without(call, &sandbox, "--backend io-uring");
        assert_fails_saying(&by_name, &["cannot use the io-uring backend", "seccomp", "kernel.io_uring_disabled"]);

        let process = spawn_without(call, &sandbox, "");
        process.wait_for_output("serving").unwrap();
        let router = TestRouter { process, sandbox };
        let status = router.status();
        assert_eq!(status.backend, Backend::Socket);
        let _echo = router.echo("");
        router.client().assert_echo(100);
    }
}

#[test]
fn a_port_passes_straight_from_one_owner_to_the_next() {
    let router = TestRouter::start(Setup::IoUring, "");
    let client = router.client();
    for _ in 0..20 {
        let owner = router.echo(&format!("--port {}", router.port));
        client.assert_echo(8);
        drop(owner);
        router.wait_for("the node to leave", |status| status.nodes.is_empty());
        // Another test's child could hold a copy of a socket that this process binds, so the kernel's list is asked.
        let bound = std::fs::read_to_string("/proc/net/udp").unwrap();
        let local = format!("0100007F:{:04X}", router.port);
        assert!(!bound.lines().any(|line| line.split_whitespace().nth(1) == Some(&local)), "{bound}");
    }
}

#[test]
fn a_router_can_be_started_again_at_once_however_it_ended() {
    let mut sandbox = Sandbox::new(None);
    for signal in [Signal::KILL, Signal::TERM].repeat(5) {
        let router = sandbox.start_router("--backend io-uring --max-nodes 1 --node-frames 64 --max-sessions 1");
        let _echo = router.echo("");
        router.client().assert_echo(8);
        router.process.signal(signal);
        router.process.wait_for_exit().unwrap();
        sandbox = router.sandbox;
    }
}

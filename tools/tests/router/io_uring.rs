//! What is particular to io_uring: being refused it, and the kernel's hold on sockets.

use net64_router::status::Backend;
use net64_testbed::Process;
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::kit::{Rig, Setup, Site, assert_fails_saying};

/// Starts a router for which one system call fails with EPERM. The filter is on a thread that ends here, and the child
/// inherits it.
fn spawn_without(call: libc::c_long, site: &Site, flags: &str) -> Process {
    let (refuse, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new([(call, Vec::new())].into(), SeccompAction::Allow, refuse, arch).unwrap();
    let spawn = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        site.spawn_router(flags)
    };
    std::thread::scope(|scope| scope.spawn(spawn).join().unwrap())
}

#[test]
fn where_it_is_forbidden_auto_falls_back_and_io_uring_by_name_does_not() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_register, libc::SYS_io_uring_enter] {
        let site = Site::new(None);
        let by_name = spawn_without(call, &site, "--backend io-uring");
        assert_fails_saying(&by_name, &["cannot use the io-uring backend", "seccomp", "kernel.io_uring_disabled"]);

        let router = spawn_without(call, &site, "");
        router.wait_for_output("serving").unwrap();
        let rig = Rig { router, site };
        let status = rig.status();
        assert_eq!(status.backend, Backend::Socket);
        assert!(["--iface", "seccomp"].iter().all(|why| status.backend_reason.contains(why)), "{status:?}");
        let _echo = rig.echo("");
        rig.client().assert_echo(100);
    }
}

#[test]
fn a_port_passes_straight_from_one_owner_to_the_next() {
    let rig = Rig::start(Setup::IoUring, "");
    let client = rig.client();
    for _ in 0..20 {
        let owner = rig.echo(&format!("--port {}", rig.port));
        client.assert_echo(8);
        drop(owner);
        rig.wait_for("the node to leave", |status| status.nodes.is_empty());
        // Another test's child could hold a copy of a socket that this process binds, so the kernel's list is asked.
        let bound = std::fs::read_to_string("/proc/net/udp").unwrap();
        let local = format!("0100007F:{:04X}", rig.port);
        assert!(!bound.lines().any(|line| line.split_whitespace().nth(1) == Some(&local)), "{bound}");
    }
}

#[test]
fn a_router_can_be_started_again_at_once_however_it_ended() {
    let mut site = Site::new(None);
    for signal in [Signal::KILL, Signal::TERM].repeat(5) {
        let rig = site.start_router("--backend io-uring --max-nodes 1 --node-frames 64 --max-sessions 1");
        let _echo = rig.echo("");
        rig.client().assert_echo(8);
        rig.router.signal(signal);
        rig.router.wait_for_exit().unwrap();
        site = rig.site;
    }
}

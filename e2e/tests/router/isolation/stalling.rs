//! An isolated user tries to hold up a receive loop, or the control thread.

use std::io::{IoSlice, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use net64_e2e::{Setup, freeze, until};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg, setsockopt};
use nix::{setsockopt_impl, sockopt_impl};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};

use super::{ALICE, Host, MALLORY};

const SO_PASSRIGHTS: libc::c_int = 83;
sockopt_impl!(PassRights, SetOnly, libc::SOL_SOCKET, SO_PASSRIGHTS, bool);

/// Returns the CPU time of each of the router's threads that has this name.
fn cpu_times(host: &Host, name: &str) -> Vec<Duration> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", host.router.process.pid())).unwrap().flatten();
    let time_of = |thread: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(thread.path().join(file)).ok();
        read("comm").filter(|found| found.trim() == name)?;
        Some(Duration::from_nanos(read("schedstat")?.split(' ').next()?.parse().unwrap()))
    };
    threads.filter_map(time_of).collect()
}

#[test]
fn costly_wake_ups_fall_to_the_users_own_thread_and_still_arrive() {
    let Some(host) = Host::start(Setup::Socket, "") else { return };
    let first = host.hostile(MALLORY, host.ports[0]);
    assert_eq!(first.ask("burden"), "done");
    until("the router to notice", || {
        first.client.assert_echo(10);
        host.router.process.output().contains(&format!("user {MALLORY} are costly to wake"))
    });
    drop(first);

    // The user's next node gets no new chance.
    let second = host.hostile(MALLORY, host.ports[1]);
    assert_eq!(second.ask("burden"), "done");
    let cpu_time = |name| cpu_times(&host, name).into_iter().sum::<Duration>();
    let (loop_before, thread_before) = (cpu_time("net64-loop-0"), cpu_time("net64-wake"));
    let rounds = || second.process.output().matches("burdening").count();
    for _ in 0..10 {
        let before = rounds();
        until("the node to ask to be woken", || rounds() > before + 1);
        second.client.assert_echo(10);
    }
    let (on_loop, on_thread) = (cpu_time("net64-loop-0") - loop_before, cpu_time("net64-wake") - thread_before);
    assert!(on_loop < on_thread, "{on_loop:?} on the loop, and {on_thread:?} on the user's thread");
}

/// Connects to a control socket, and sends a byte with a descriptor.
fn send_descriptor(host: &Host, name: &str, descriptor: &impl AsRawFd) -> Result<OwnedFd, Errno> {
    let kind = if name == "control" { SocketType::SEQPACKET } else { SocketType::STREAM };
    let socket = rustix::net::socket(AddressFamily::UNIX, kind, None).unwrap();
    rustix::net::connect(&socket, &SocketAddrUnix::new(host.router.path(name)).unwrap()).unwrap();
    let rights = ControlMessage::ScmRights(&[descriptor.as_raw_fd()]);
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(b"x")], &[rights], MsgFlags::empty(), None)?;
    Ok(socket)
}

/// Returns a socket whose last `close` waits for an hour, because `listener` never reads what it has sent.
fn lingering_socket(listener: &TcpListener) -> TcpStream {
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 1 << 16]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::from_secs(3600))).unwrap();
    stream
}

/// Has the router's sockets take descriptors, as they do before Linux 6.16. Returns whether the kernel can refuse them.
fn allow_descriptors(host: &Host) -> bool {
    let pid = host.router.process.pid();
    let router = rustix::process::pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
    let mut can_refuse = false;
    for entry in std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten() {
        let number = entry.file_name().to_string_lossy().parse().unwrap();
        if let Ok(copy) = rustix::process::pidfd_getfd(&router, number, PidfdGetfdFlags::empty()) {
            can_refuse |= setsockopt(&copy, PassRights, &true).is_ok();
        }
    }
    can_refuse
}

#[test]
fn neither_control_socket_takes_a_descriptor_if_the_kernel_can_refuse_it() {
    let Some(host) = Host::start(Setup::Socket, "") else { return };
    // The router is stopped, because a caller can send before it is accepted.
    freeze(&host.router.process);
    let errors = ["control", "control.admin"].map(|name| send_descriptor(&host, name, &std::io::stderr()).err());
    let expected = allow_descriptors(&host).then_some(Errno::EPERM);
    host.router.process.signal(Signal::CONT);
    assert_eq!(errors, [expected; 2]);
}

#[test]
fn descriptors_that_are_slow_to_close_hold_up_nobody() {
    let Some(host) = Host::start(Setup::Socket, &format!("--allow-admin {}", super::TRUSTED)) else { return };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    allow_descriptors(&host);

    // While the router is stopped, each socket comes to have its last reference in the router's connection.
    freeze(&host.router.process);
    let call_as = |user, name| {
        let call = || {
            // Only this thread becomes the user.
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user)).unwrap();
            send_descriptor(&host, name, &lingering_socket(&listener)).unwrap()
        };
        std::thread::scope(|scope| scope.spawn(call).join().unwrap())
    };
    let stranger = MALLORY + 100;
    let _calls = [call_as(MALLORY, "control"), call_as(stranger, "control"), call_as(stranger, "control.admin")];
    host.router.process.signal(Signal::CONT);

    host.router.process.wait_for_output("must carry no descriptors").unwrap();
    let _echo = host.echo(ALICE, "");
    host.router.client().assert_echo(10);
    until("every closing thread to end", || cpu_times(&host, "net64-close").is_empty());
}

#[test]
fn the_router_answers_while_a_nodes_last_replies_are_leaving() {
    let Some(host) = Host::start(Setup::Socket, "") else { return };
    until("an answer between a node's end and that of its session", || {
        // Each node waits for the last one's port.
        let hostile = host.hostile(MALLORY, host.ports[0]);
        hostile.client.send(b"flee");
        let status = host.router.wait_for("the node to leave", |status| status.nodes.is_empty());
        status.sessions.accepted > 0
    });
    host.router.wait_for("its session to end", |status| status.nodes_leaving == 0 && status.sessions.accepted == 0);
}

//! How nodes get in, and how they are turned away.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use net64_abi::control::{Header, Hello};
use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying, freeze, kill, open_session, until};
use net64_node::{Error, SendError, WaitStrategy};
use net64_testbed::{Process, free_udp_port};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity};

fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    assert!(matches!(&outcome, Err(Error::Refused(reason)) if reason.contains(words)), "{outcome:?}");
}

#[test]
fn a_node_started_first_waits_for_the_router() {
    let sandbox = Sandbox::new(None);
    assert!(matches!(sandbox.node().timeout(Duration::ZERO).attach(), Err(Error::NoRouter { .. })));
    let echo = Process::spawn(sandbox.net64(["echo"])).unwrap();
    echo.wait_for_output("waiting for").unwrap();
    let router = sandbox.start_router("");
    echo.wait_for_output("echoing").unwrap();
    router.client().assert_echo(100);
}

#[test]
fn a_port_has_one_owner_or_one_pool_and_must_be_allowed() {
    let owned = free_udp_port();
    let forbidden = free_udp_port();
    let router = TestRouter::start(Setup::Socket, &format!("--port {owned}"));
    let _owner = router.node().port(owned).name("match-1").attach().unwrap();
    let _in_default_pool = router.attach();
    let _in_named_pool = router.node().pool(router.port).attach().unwrap();

    assert_refused(router.node().port(owned).attach(), "match-1");
    assert_refused(router.node().pool(owned).attach(), "is owned by");
    assert_refused(router.node().port(router.port).attach(), "shared by a pool");
    assert_refused(router.node().port(forbidden).attach(), &format!("--port {forbidden}"));
    assert_refused(router.node().port(0).attach(), "is free");
    assert_eq!(router.status().nodes.len(), 3);
}

#[test]
fn port_zero_takes_the_allowed_ports_in_turn() {
    let second = free_udp_port();
    let router = TestRouter::start(Setup::Socket, &format!("--port {second}"));
    let take = || router.node().port(0).attach().unwrap().0.port();
    assert_eq!([take(), take()], [router.port, second]);
}

#[test]
fn a_port_and_a_slot_can_be_taken_again_the_moment_that_their_node_has_exited() {
    let router = TestRouter::start(Setup::Socket, "--max-nodes 1");
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", router.process.pid())).unwrap().count();
    let at_first = descriptors();
    let client = router.client();
    for _ in 0..50 {
        let _killed_at_the_end = router.echo(&format!("--port {}", router.port));
        client.assert_echo(10);
    }
    until("the router's descriptors to be level", || descriptors() == at_first);
}

#[test]
fn pinning_is_for_the_attaching_thread_alone_and_within_its_cores() {
    let router = TestRouter::start(Setup::Socket, "");
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).unwrap();
    let _unpinned = router.attach();

    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _pinned = router.node().pin(core).attach().unwrap();
            let cores = sched_getaffinity(None).unwrap();
            assert!(cores.count() == 1);
            assert!(cores.is_set(core));
        });
    });

    for outside in [core + 1, usize::MAX] {
        let refusal = router.node().pin(outside).attach().unwrap_err().to_string();
        assert!(refusal.contains("may run only on"), "{refusal}");
    }
    assert_eq!(sched_getaffinity(None).unwrap(), allowed);
}

#[test]
fn every_wait_strategy_ends_at_its_deadline_or_at_a_packet() {
    for wait in [WaitStrategy::Spin, WaitStrategy::Sleep, WaitStrategy::Adaptive] {
        let router = TestRouter::start(Setup::Socket, &format!("--wait {wait}"));
        let (mut inbox, mut out) = router.node().wait(wait).attach().unwrap();
        let tick = Instant::now() + Duration::from_millis(150);
        assert!(inbox.recv_until(tick).unwrap().is_empty());
        assert!(Instant::now() >= tick);

        let client = router.client();
        let session = open_session(&client, &mut inbox, b"hello");
        std::thread::spawn(move || out.send(session, b"by another").unwrap()).join().unwrap();
        assert_eq!(client.recv(), b"by another");
    }
}

#[test]
fn a_node_keeps_its_payloads_and_gets_errors_when_no_router_follows_one_that_was_killed() {
    let router = TestRouter::start(Setup::Socket, "--pending-timeout off");
    let (mut inbox, mut out) = router.node().rejoin_timeout(Duration::from_millis(50)).attach().unwrap();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    client.send(b"borrowed");
    let batch = inbox.recv().unwrap();
    kill(&router.process);
    assert!(format!("{:?}", Vec::from_iter(&batch)).contains(&format!("{:?}", b"borrowed")));
    drop(batch);
    assert!(matches!(inbox.recv(), Err(Error::RouterGone)));
    assert_eq!(out.send(session, b"x"), Err(SendError::Detached));
}

#[test]
fn an_outbox_on_its_own_learns_that_the_router_has_gone() {
    let router = TestRouter::start(Setup::Socket, "--pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let session = open_session(&router.client(), &mut inbox, b"hello");
    out.accept(session).unwrap();
    drop((inbox, router));
    assert_eq!((0..100_000).find_map(|_| out.send(session, b"x").err()), Some(SendError::Detached));
}

#[test]
fn a_node_that_corrupts_its_rings_is_detached_and_keeps_its_frames_until_it_unmaps_them() {
    if !net64_testbed::privileged("writing to another process's memory") {
        return;
    }
    let router = TestRouter::start(Setup::Socket, "--idle-timeout off");
    let victim = router.echo("");
    let client = router.client();
    client.assert_echo(8);
    let _bystander = router.echo("");
    freeze(&victim);
    router.deliver(&client, 5);

    let maps = std::fs::read_to_string(format!("/proc/{}/maps", victim.pid())).unwrap();
    let lanes = maps.lines().find(|line| line.contains("net64-lanes")).unwrap().split(['-', ' ']);
    let lanes: Vec<_> = lanes.take(2).map(|address| u64::from_str_radix(address, 16).unwrap()).collect();
    let mut garbage = vec![0; (lanes[1] - lanes[0]) as usize];
    fastrand::Rng::with_seed(3).fill(&mut garbage);
    let memory = std::fs::File::options().write(true).open(format!("/proc/{}/mem", victim.pid())).unwrap();
    memory.write_all_at(&garbage, lanes[0]).unwrap();

    let status = router.wait_for("the node to be detached", |status| status.nodes.len() == 1);
    assert!(status.nodes_leaving == 1, "{status:?}");
    assert!(status.frames.with_nodes >= 5, "{status:?}");
    client.assert_echo(8);
    victim.signal(Signal::CONT);
    assert_fails_saying(&victim, &["net64: the router"]);
    router.wait_for("its frames", |status| status.nodes_leaving == 0 && status.frames.with_nodes == 0);
}

/// Connects to the control socket, and says nothing.
fn connect(sandbox: &Sandbox) -> OwnedFd {
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::connect(&socket, &SocketAddrUnix::new(&sandbox.control).unwrap()).unwrap();
    socket
}

#[test]
fn callers_that_say_nothing_or_nonsense_hold_nobody_up() {
    let router = TestRouter::start(Setup::Socket, "");
    let _silent = [(); 10].map(|()| connect(&router));
    let answer_to = |message: &[u8]| {
        let socket = connect(&router);
        let mut answer = [0; 1024];
        rustix::net::send(&socket, message, SendFlags::empty()).unwrap();
        let (len, _) = rustix::net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
        let (header, reason) = Header::split(&answer[..len]).unwrap();
        assert_eq!(header.kind, Header::REFUSAL);
        String::from_utf8(reason.to_vec()).unwrap()
    };

    let mut header = Header::new(Header::HELLO);
    assert!(answer_to(b"GET / HTTP/1.1\r\n").contains("not the Net64 node protocol"));
    assert!(answer_to(bytemuck::bytes_of(&header)).contains("no hello"));
    assert!(answer_to(&[bytemuck::bytes_of(&header), &[0xff; size_of::<Hello>()]].concat()).contains("unknown"));
    header.version = 999;
    assert!(answer_to(bytemuck::bytes_of(&header)).contains("version 999 of the protocol, and the router version 1"));

    let _node = router.node().name(format!("\x1b[2J{}", "é".repeat(28))).attach().unwrap();
    let name = &router.status().nodes[0].name;
    assert!(name.ends_with('é'), "{name}");
    assert!(!name.contains('\x1b'), "{name}");
}

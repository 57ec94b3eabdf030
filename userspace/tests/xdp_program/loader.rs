//! What [`Program`] puts in the maps, how it attaches, and what it says when it cannot.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use libbpf_rs::{ErrorKind, Xdp, XdpFlags};
use net64_testbed::{Host, Namespace, Network, kernel_needs_perfmon, privileged};
use net64_userspace::interface::Interface;
use net64_userspace::xdp::program::AttachMode::{self, Generic, Native};
use net64_userspace::xdp::program::{Program, ProgramError};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::frame::{CLIENT_PORT, Edit, IP, MAC, datagram, partial_checksum};
use crate::kernel::Verdict::{Pass, Redirect};
use crate::kernel::{PRIVILEGES, verdict, verdict_on_queue, xdp_socket};
use crate::lease::{GUARD_LINES, lease};

const PORT: u16 = 7777;
/// The server's address in a [`Network`].
const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const LOOPBACK_INDEX: u32 = 1;

/// Loads a program for two queues, which steers the [`datagram`]s for [`ADDRESS`] and [`PORT`] on queue 0 while the
/// socket is open.
fn serving() -> (Program, OwnedFd) {
    let mut program = Program::load(2, 1000, GUARD_LINES).unwrap();
    let socket = xdp_socket();
    program.set_socket(0, socket.as_fd()).unwrap();
    lease(&program.guard().unwrap(), &datagram(ADDRESS, PORT, 0));
    program.set_port(PORT, true).unwrap();
    program.set_mac(MAC).unwrap();
    (program, socket)
}

fn ifindex(host: &Host) -> u32 {
    host.namespace.run(|| Interface::by_name(&host.iface)).unwrap().index
}

fn attach(program: &mut Program, host: &Host, mode: AttachMode) -> Result<(), ProgramError> {
    let ifindex = ifindex(host);
    host.namespace.run(|| program.attach(ifindex, mode))
}

/// Returns the mode in which the kernel says that the host's interface runs a program.
fn attached_mode(host: &Host) -> Option<AttachMode> {
    // The query wants a descriptor, but does not use it.
    let query = Xdp::new(host.namespace.as_fd());
    let ifindex = ifindex(host) as i32;
    let found =
        host.namespace.run(|| query.query(ifindex, XdpFlags::NONE).map(|ids| (ids.drv_prog_id, ids.skb_prog_id)));
    match found.unwrap() {
        (0, 0) => None,
        (_, 0) => Some(Native),
        _ => Some(Generic),
    }
}

/// Runs `work` on a thread that has only these capabilities.
fn with_capabilities<T: Send>(effective: CapabilitySet, work: impl FnOnce() -> T + Send) -> T {
    // aya probes the kernel once for the whole process, and would take a refusal for a missing feature.
    aya::features();
    Namespace::new().unwrap().run(|| {
        let mut sets = capabilities(None).unwrap();
        sets.effective = effective;
        set_capabilities(None, sets).unwrap();
        work()
    })
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, ProgramError>, errno: Option<i32>, words: &str) {
    let error = outcome.err().expect("it should have been refused");
    let message = error.to_string();
    assert_eq!(error.errno(), errno, "{message}");
    assert!(message.contains(words) && !message.contains('\n'), "{message}");
}

#[test]
fn the_frame_limit_is_the_one_given_at_load() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let (program, _socket) = serving();
    assert_eq!(verdict(&program, &datagram(ADDRESS, PORT, 1000 - 42)), Redirect);
    assert_eq!(verdict(&program, &datagram(ADDRESS, PORT, 1001 - 42)), Pass);
}

#[test]
fn a_queue_is_redirected_only_while_it_has_a_socket() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let Network { server, client: _client } = Network::new(3).unwrap();
    let ifindex = ifindex(&server);
    let frame = datagram(ADDRESS, PORT, 0);
    let verdicts = |program: &Program| {
        server.namespace.run(|| [0, 1, 2].map(|queue| verdict_on_queue(program, &frame, ifindex, queue)))
    };

    let (mut program, first) = serving();
    assert_eq!(verdicts(&program), [Redirect, Pass, Pass]);
    let second = xdp_socket();
    program.set_socket(1, second.as_fd()).unwrap();
    assert_eq!(verdicts(&program), [Redirect, Redirect, Pass]);
    drop(first);
    // Another test's child may hold a copy of the socket until it calls exec.
    net64_testbed::wait_until("the socket to close", || (verdicts(&program) == [Pass, Redirect, Pass]).then_some(()))
        .unwrap();
}

#[test]
fn a_port_is_switched_without_touching_its_neighbours() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let (mut program, _socket) = serving();
    for port in [0, 63, 64, PORT + 1, u16::MAX, u16::MAX] {
        program.set_port(port, true).unwrap();
    }
    for port in [63, PORT, PORT, 9] {
        program.set_port(port, false).unwrap();
    }

    let guard = program.guard().unwrap();
    let is_served = |&port: &u16| {
        let frame = datagram(ADDRESS, port, 0);
        lease(&guard, &frame);
        verdict(&program, &frame) == Redirect
    };
    assert_eq!((0..=u16::MAX).filter(is_served).collect::<Vec<_>>(), [0, 64, PORT + 1, u16::MAX]);
}

#[test]
fn served_datagrams_bypass_the_kernel_until_the_program_detaches() {
    if !privileged(PRIVILEGES) {
        return;
    }
    for mode in [Native, Generic] {
        let Network { server, client } = Network::new(1).unwrap();
        let (mut program, _socket) = serving();
        let receiver = server.namespace.run(|| UdpSocket::bind((ADDRESS, PORT))).unwrap();
        receiver.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        // Generic mode leaves unfinished checksums to the kernel.
        let offload_off = client.namespace.command("ethtool").args(["-K", &client.iface, "tx", "off"]).output();
        assert!(offload_off.unwrap().status.success());
        let sender = client.namespace.run(|| UdpSocket::bind((client.ipv4, CLIENT_PORT))).unwrap();
        lease(&program.guard().unwrap(), &datagram(ADDRESS, PORT, 0).with(IP + 12, &client.ipv4.octets()));
        let send = |len: usize| sender.send_to(&vec![0; len], (ADDRESS, PORT)).unwrap();
        let receive = || receiver.recv(&mut [0; 2000]).unwrap();

        attach(&mut program, &server, mode).unwrap();
        // The first is redirected, and lost in the unbound socket. The second is over the frame limit.
        send(10);
        send(1200);
        assert_eq!(receive(), 1200, "{mode:?}");
        program.detach_unless(|_| false);
        send(20);
        assert_eq!(receive(), 20, "{mode:?}");
    }
}

#[test]
fn the_program_attaches_in_the_mode_asked_for_until_it_is_dropped() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let network = Network::new(1).unwrap();
    let mut program = Program::load(1, 1514, 1).unwrap();
    for mode in [Native, Generic, Generic, Native] {
        attach(&mut program, &network.server, mode).unwrap();
        assert_eq!(attached_mode(&network.server), Some(mode));
    }
    drop(program);
    assert_eq!(attached_mode(&network.server), None);
}

/// A link ends with its last descriptor, and so with its process. The kernel tells one by refusing netlink's removal.
#[test]
fn the_attachment_is_a_link() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let network = Network::new(1).unwrap();
    let mut program = Program::load(1, 1514, 1).unwrap();
    let ifindex = ifindex(&network.server) as i32;
    attach(&mut program, &network.server, Native).unwrap();
    let removal = network.server.namespace.run(|| Xdp::new(program.as_fd()).detach(ifindex, XdpFlags::DRV_MODE));
    assert_eq!(removal.unwrap_err().kind(), ErrorKind::Other);
    assert_eq!(attached_mode(&network.server), Some(Native));
}

#[test]
fn another_program_on_the_interface_is_named_and_left_alone() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let network = Network::new(1).unwrap();
    let mut first = Program::load(1, 1514, 1).unwrap();
    let mut second = Program::load(1, 1514, 1).unwrap();
    attach(&mut first, &network.server, Native).unwrap();
    assert_refused(attach(&mut second, &network.server, Native), Some(libc::EBUSY), "another XDP program");
    assert_refused(attach(&mut second, &network.server, Generic), Some(libc::EEXIST), "another XDP program");
    drop(second);
    assert_eq!(attached_mode(&network.server), Some(Native));
}

#[test]
fn a_driver_without_native_xdp_is_explained() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let mut program = Program::load(1, 1514, 1).unwrap();
    let outcome = Namespace::new().unwrap().run(|| program.attach(LOOPBACK_INDEX, Native));
    assert_refused(outcome, Some(libc::EOPNOTSUPP), "no native XDP");
}

#[test]
fn only_a_jumbo_mtu_gets_the_copy_that_passes_frames_of_several_buffers() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let Network { server, client } = Network::new(1).unwrap();
    let mut program = Program::load(1, u32::MAX, GUARD_LINES).unwrap();
    let socket = xdp_socket();
    program.set_socket(0, socket.as_fd()).unwrap();
    lease(&program.guard().unwrap(), &datagram(ADDRESS, PORT, 0));
    program.set_port(PORT, true).unwrap();
    // A test run splits a frame that does not fit a page. This one's datagram is whole in the first buffer.
    let split = datagram(ADDRESS, PORT, 100).resized(rustix::param::page_size());
    for (mtu, verdict_on_split) in [("9000", Pass), ("1500", Redirect)] {
        for host in [&server, &client] {
            let status = host.namespace.command("ip").args(["link", "set", &host.iface, "mtu", mtu]).status();
            assert!(status.unwrap().success());
        }
        attach(&mut program, &server, Native).unwrap();
        assert_eq!(attached_mode(&server), Some(Native));
        assert_eq!(verdict(&program, &datagram(ADDRESS, PORT, 3000)), Redirect);
        assert_eq!(verdict(&program, &split), verdict_on_split, "at an MTU of {mtu}");
    }
}

#[test]
fn attaching_tells_the_program_its_mode_and_a_mac_that_can_be_changed() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let network = Network::new(1).unwrap();
    let (mut program, _socket) = serving();
    let frame = datagram(ADDRESS, PORT, 10);
    let other_mac = [2, 9, 9, 9, 9, 9];
    let (at, sum) = partial_checksum(&frame);
    let verdicts = |program: &Program, mac: &[u8]| {
        // A packet that is left to the kernel takes its session's next ones with it, until the lease is given again.
        lease(&program.guard().unwrap(), &frame);
        [0, sum].map(|checksum| verdict(program, &frame.clone().with(0, mac).with_u16(at, checksum)))
    };
    for (mode, verdict_on_partial) in [(Generic, Pass), (Native, Redirect)] {
        attach(&mut program, &network.server, mode).unwrap();
        assert_eq!(verdicts(&program, &network.server.mac), [Redirect, verdict_on_partial]);
        assert_eq!(verdicts(&program, &other_mac), [Pass, Pass]);
        program.set_mac(other_mac).unwrap();
        assert_eq!(verdicts(&program, &network.server.mac), [Pass, Pass]);
        assert_eq!(verdicts(&program, &other_mac), [Redirect, verdict_on_partial]);
    }
}

#[test]
fn a_missing_interface_is_explained() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let mut program = Program::load(1, 1514, 1).unwrap();
    // Netlink would have said ENODEV, so this also shows that it was not tried.
    let outcome = Namespace::new().unwrap().run(|| program.attach(999, Native));
    assert_refused(outcome, Some(libc::EINVAL), "interface is gone");
}

#[test]
fn a_wrong_queue_or_socket_is_explained() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let (mut program, socket) = serving();
    assert_refused(program.set_socket(2, socket.as_fd()), None, "loaded for 2 queues");
    let udp = Namespace::new().unwrap().run(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    assert_refused(program.set_socket(1, udp.as_fd()), Some(libc::EOPNOTSUPP), "must be an AF_XDP socket");
}

#[test]
fn an_interface_without_queues_is_refused() {
    assert_refused(Program::load(0, 1514, 1), None, "0 queues");
}

#[test]
fn missing_capabilities_are_named() {
    if !privileged(PRIVILEGES) {
        return;
    }
    for held in [CapabilitySet::empty(), CapabilitySet::BPF, CapabilitySet::NET_ADMIN] {
        let outcome = with_capabilities(held, || Program::load(1, 1514, 1));
        assert_refused(outcome, Some(libc::EPERM), "CAP_BPF and CAP_NET_ADMIN");
    }
}

#[test]
fn the_named_capabilities_are_enough() {
    if !privileged(PRIVILEGES) {
        return;
    }
    let socket = xdp_socket();
    let mut named = CapabilitySet::BPF | CapabilitySet::NET_ADMIN;
    named.set(CapabilitySet::PERFMON, kernel_needs_perfmon());
    let program = with_capabilities(named, || {
        let mut program = Program::load(1, 1514, GUARD_LINES)?;
        program.set_socket(0, socket.as_fd())?;
        lease(&program.guard()?, &datagram(ADDRESS, PORT, 0));
        program.set_port(PORT, true)?;
        program.attach(LOOPBACK_INDEX, Generic)?;
        program.set_mac(MAC)?;
        Ok::<_, ProgramError>(program)
    });
    assert_eq!(verdict(program.unwrap(), &datagram(ADDRESS, PORT, 0)), Redirect);
}

//! A router notices when its fast path does not work.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use aya::maps::{Map, MapData, XskMap};
use net64_e2e::{Sandbox, Setup, TestRouter, events, run_on, until};
use net64_router::status::{Backend, Status};
use rustix::net::{AddressFamily, SocketType, sockopt};

/// Has the XDP program steer to a socket that is bound to no queue. The kernel then drops each packet and counts nothing, as
/// it does when a driver gives AF_XDP the packets of another device.
fn lose_steered_packets(router: &TestRouter) -> OwnedFd {
    const XSKMAP: &str = "map_type:\t17\n";
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", router.process.pid())).unwrap().flatten();
    let info = descriptors.flat_map(|entry| fs::read_to_string(entry.path())).find(|info| info.contains(XSKMAP));
    let id = info.unwrap().lines().find_map(|line| line.strip_prefix("map_id:\t")?.parse().ok()).unwrap();
    let mut sockets = XskMap::try_from(Map::XskMap(MapData::from_id(id).unwrap())).unwrap();

    let unbound = rustix::net::socket(AddressFamily::XDP, SocketType::RAW, None).unwrap();
    sockopt::set_xdp_rx_ring_size(&unbound, 64).unwrap();
    for queue in 0..sockets.len() {
        sockets.set(queue, unbound.as_raw_fd(), 0).unwrap();
    }
    unbound
}

fn fault_says(status: &Status, words: &str) -> bool {
    status.fast_path_fault.as_ref().is_some_and(|fault| fault.contains(words))
}

#[test]
fn a_router_whose_steered_packets_go_missing_falls_back_until_they_arrive() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let mut router = Sandbox::new(Setup::Xdp.network()).start_router("--iface server0");
    let _echo = router.echo("");
    let mut client = router.client();

    for next in [Backend::XdpGeneric, Backend::Socket] {
        // Generic XDP leaves a datagram whose checksum is unfinished to the kernel.
        run_on(router.client_host(), "ethtool -K client0 tx off");
        router.assert_echoes_by_xdp(&client);
        let _fault = lose_steered_packets(&router);
        let status = router.wait_for("the router to fall back", |status| {
            client.send(b"lost");
            status.backend == next && status.fast_path_fault.is_some()
        });
        assert!(fault_says(&status, "never reached the router"), "{status:#?}");
        if next == Backend::XdpGeneric {
            router.take_over("--iface server0");
            assert!(fault_says(&router.status(), "never reached the router"));
            client = router.client();
        }
    }
    router.client().assert_echoes([100; 50]);
    router.process.wait_for_output("falling back to socket").unwrap();
}

#[test]
fn a_router_whose_replies_the_device_refuses_says_so() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = router.open_on_xdp(&client, &mut inbox, &mut out);
    // veth refuses a frame that is too long for its other end.
    run_on(router.client_host(), "ip link set client0 mtu 1280");

    until("the router to fall back", || {
        client.send(b"ask");
        events(&mut inbox, 1);
        out.send(session, &[0; 1400]).unwrap();
        out.flush();
        let status = router.status();
        status.backend == Backend::XdpGeneric && fault_says(&status, "sent none of the replies")
    });
}

#[test]
fn a_router_says_so_while_all_packets_take_the_slow_way() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "");
    let _echo = router.echo("");
    let chain = "chain in { type nat hook prerouting priority -100; udp dport 7000 redirect to :PORT; }";
    run_on(router.server(), &format!("nft 'table inet t {{ {}; }}'", chain.replace("PORT", &router.port.to_string())));

    let translated = router.client_of_port(7000);
    let status = router.wait_for("the fault", |status| translated.try_echo() && fault_says(status, "slower way"));
    assert_eq!(status.backend, Backend::XdpCopy);

    let direct = router.client();
    router.wait_for("the fault to end", |status| direct.try_echo() && status.fast_path_fault.is_none());
}

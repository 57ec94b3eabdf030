//! The guest's two NICs as a test network, and a router on one of them.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::{env, fs, process};

use net64_e2e::{Sandbox, TestRouter, succeed, until};
use net64_router::status::Status;
use net64_testbed::{Host, Namespace, Network, wait_until};

/// The size of a NIC's receive ring. A NIC drops what its ring cannot hold, and the host may stop a virtual CPU for the
/// length of a burst.
const RING_ENTRIES: u32 = 2048;

/// Returns the backend that this guest's kernel and driver should give the router.
pub fn backend() -> String {
    env::var("NET64_GUEST_BACKEND").expect("these tests run only in the guests of `cargo xtask vm`")
}

/// Puts each NIC in a namespace of its own, down and with no address.
pub fn bare_network() -> Network {
    // Outside a guest, this stops the test before it touches an interface.
    backend();
    Network { server: take_nic("server0", 1), client: take_nic("client0", 2) }
}

/// Makes a sandbox on the two NICs, which are up and have their addresses.
pub fn sandbox() -> Sandbox {
    let network = bare_network();
    bring_up(&network);
    Sandbox::new(Some(network))
}

/// Gives each host's interface its addresses, and waits until they reach each other.
pub fn bring_up(network: &Network) {
    for host in [&network.server, &network.client] {
        let Host { iface, ipv4, ipv6, .. } = host;
        run(host, &format!("ip address add {ipv4}/24 dev {iface}"));
        run(host, &format!("ip address add {ipv6}/64 dev {iface}"));
        run(host, &format!("ip link set {iface} up"));
    }
    wait_for_link(network);
    // A reply takes the companion socket while its next hop is unknown, and a NIC's reset clears learned entries.
    let Network { server, client } = network;
    for ip in [client.ipv4.to_string(), client.ipv6.to_string()] {
        run(server, &format!("ip neighbour replace {ip} lladdr {} dev {} nud permanent", mac(client), server.iface));
    }
}

fn mac(host: &Host) -> String {
    host.mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// Waits until ping crosses the link. Attaching XDP and binding a queue can each reset a NIC.
pub fn wait_for_link(Network { server, client }: &Network) {
    for ip in [server.ipv4.to_string(), server.ipv6.to_string()] {
        let ping = || client.namespace.command("ping").args(["-n", "-c", "1", "-W", "0.3", &ip]).output().unwrap();
        until(&format!("{ip} to answer ping"), || ping().status.success());
    }
}

/// Runs a command that must succeed on one of the hosts.
pub fn run(host: &Host, line: &str) -> String {
    let mut words = line.split(' ');
    succeed(host.namespace.command(words.next().unwrap()).args(words))
}

fn take_nic(iface: &str, number: u8) -> Host {
    let host = Host {
        namespace: Namespace::new().unwrap(),
        iface: iface.to_owned(),
        mac: [0x02, 0, 0, 0, 0x64, number],
        ipv4: Ipv4Addr::new(192, 0, 2, number),
        ipv6: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()),
    };

    for (name, value) in [("default/accept_dad", "0"), ("default/keep_addr_on_down", "1")] {
        host.namespace.run(|| fs::write(format!("/proc/sys/net/ipv6/conf/{name}"), value)).unwrap();
    }

    // The kernel hands a NIC back some time after the last test's namespace has gone.
    let mac = mac(&host);
    let has_mac = |nic: &fs::DirEntry| fs::read_to_string(nic.path().join("address")).is_ok_and(|it| it.trim() == mac);
    let nic = wait_until(&format!("the NIC {mac}"), || fs::read_dir("/sys/class/net").ok()?.flatten().find(has_mac));
    let namespace = format!("/proc/{}/fd/{}", process::id(), host.namespace.as_fd().as_raw_fd());
    let name = nic.unwrap().file_name();
    succeed(Command::new("ip").args(["link", "set"]).arg(name).args(["netns", &namespace, "name", iface]));

    // virtio-net has one queue here, and drops nothing because the hub holds packets back for it.
    if run(&host, &format!("ethtool --driver {iface}")).contains("driver: igb") {
        run(&host, &format!("ethtool --set-ring {iface} rx {RING_ENTRIES}"));
        run(&host, &format!("ethtool --config-nfc {iface} rx-flow-hash udp4 sdfn"));
        // The driver offers segmentation, and QEMU then sends all the segments as one datagram.
        run(&host, &format!("ethtool --features {iface} tx-udp-segmentation off"));
    }
    host
}

/// Returns a router's flags for the server's interface, and then `others`.
pub fn flags(sandbox: &Sandbox, others: &str) -> String {
    let limits = "--max-nodes 2 --session-rate 1000000 --idle-timeout off --pending-timeout off";
    format!("--iface {} {limits} {others}", sandbox.server().iface)
}

/// Starts a router on the server's interface, in whichever mode it picks.
pub fn serve(sandbox: Sandbox, others: &str) -> TestRouter {
    let flags = flags(&sandbox, others);
    let router = sandbox.start_router(&flags);
    wait_for_link(router.network.as_ref().unwrap());
    router
}

/// Starts a router on the bare NIC, and fails unless it picks this guest's backend.
pub fn start(flags: &str) -> TestRouter {
    let router = serve(sandbox(), flags);
    assert_backend(&router.status());
    router
}

/// Checks that the router has this guest's backend, and that no packet has taken the companion socket.
pub fn assert_backend(status: &Status) {
    assert_eq!(status.backend.to_string(), backend(), "{}", status.backend_reason);
    assert_eq!(status.packets.received_by.socket, 0, "{status:#?}");
    assert_eq!(status.packets.sent_by.socket, 0, "{status:#?}");
}

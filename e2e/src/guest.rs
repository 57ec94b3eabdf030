//! The NICs of a guest of `cargo xtask vm`, as a test network.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::{env, fs, process};

use net64_testbed::{Host, Namespace, Network, wait_until};

use crate::{succeed, until};

/// The size of a NIC's receive ring. A NIC drops what its ring cannot hold, and the host may stop a virtual CPU for the
/// length of a burst.
const RING_ENTRIES: u32 = 2048;

/// Returns whether this process runs in one of the guests.
pub fn is_guest() -> bool {
    env::var_os("NET64_GUEST_BACKEND").is_some()
}

/// Returns the backend that this guest's kernel and driver should give the router.
pub fn backend() -> String {
    env::var("NET64_GUEST_BACKEND").expect("these tests run only in the guests of `cargo xtask vm`")
}

/// Puts each NIC of the first link in a namespace of its own, down and with no address.
pub fn bare_network() -> Network {
    // Outside a guest, this stops the test before it touches an interface.
    backend();
    Network { server: take_nic("server0", 1), client: take_nic("client0", 2) }
}

/// Gives the hosts the NICs of the second link too, as `server1` and `client1`.
pub fn add_second_link(network: &Network) {
    move_nic(&network.server, "server1", 3);
    move_nic(&network.client, "client1", 4);
}

/// Puts each NIC of the first link in a namespace of its own, up and with its addresses.
pub fn network() -> Network {
    let network = bare_network();
    bring_up(&network);
    network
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
    // The kernel holds only a few replies while their next hop is unknown, and a NIC's reset clears learned entries.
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
    move_nic(&host, iface, number);
    host
}

fn move_nic(host: &Host, iface: &str, number: u8) {
    // The kernel hands a NIC back some time after the last test's namespace has gone.
    let mac = format!("02:00:00:00:64:{number:02x}");
    let has_mac = |nic: &fs::DirEntry| fs::read_to_string(nic.path().join("address")).is_ok_and(|it| it.trim() == mac);
    let nic = wait_until(&format!("the NIC {mac}"), || fs::read_dir("/sys/class/net").ok()?.flatten().find(has_mac));
    let namespace = format!("/proc/{}/fd/{}", process::id(), host.namespace.as_fd().as_raw_fd());
    let name = nic.unwrap().file_name();
    succeed(Command::new("ip").args(["link", "set"]).arg(name).args(["netns", &namespace, "name", iface]));

    // virtio-net has one queue here, and drops nothing because the hub holds packets back for it.
    if run(host, &format!("ethtool --driver {iface}")).contains("driver: igb") {
        run(host, &format!("ethtool --set-ring {iface} rx {RING_ENTRIES}"));
        run(host, &format!("ethtool --config-nfc {iface} rx-flow-hash udp4 sdfn"));
        // The driver offers segmentation, and QEMU then sends all the segments as one datagram.
        run(host, &format!("ethtool --features {iface} tx-udp-segmentation off"));
    }
}

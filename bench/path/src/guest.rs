//! The link of `cargo xtask bench guest`: two emulated igb NICs on one hub, in a guest whose one CPU runs an instruction in each
//! nanosecond.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{env, fs, process};

use anyhow::{Context, Result};
use net64_testbed::Namespace;

use crate::clients::Clients;
use crate::link::{Medium, NetworkLink, run_in};

/// A real core runs about this many instructions in a nanosecond. So the games, and all that is timed with them, are slowed by
/// as much. At their own rates, they would be too much for a socket server.
pub const SLOWDOWN: u32 = 4;

/// The default of the router's `--coalesce`.
pub const COALESCE: Duration = Duration::from_micros(500);

/// Puts each NIC in a namespace of its own, and starts the clients on the second.
pub fn link() -> Result<NetworkLink> {
    let (server, client) = (take_nic("server0", 1, 512)?, take_nic("client0", 2, 4096)?);
    // A NIC's reset would clear learned entries.
    run_in(&server, "ip", &format!("neighbour add {} lladdr {} dev server0", address(2), mac(2)))?;
    run_in(&client, "ip", &format!("neighbour add {} lladdr {} dev client0", address(1), mac(1)))?;

    let mut command = client.command(env::current_exe()?);
    command.args(["clients", "client0", "--shared-core"]);
    let clients = Clients::start(command)?.into();
    Ok(NetworkLink {
        clients,
        namespace: server,
        iface: "server0".to_owned(),
        address: address(1),
        medium: Medium::Emulated,
    })
}

fn address(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, number)
}

fn mac(number: u8) -> String {
    format!("02:00:00:00:64:{number:02x}")
}

/// Only a guest has a NIC with this address, so no other machine's is touched.
fn take_nic(iface: &str, number: u8, receive_ring: u32) -> Result<Namespace> {
    let has_mac =
        |nic: &fs::DirEntry| fs::read_to_string(nic.path().join("address")).is_ok_and(|it| it.trim() == mac(number));
    let nic = fs::read_dir("/sys/class/net")?
        .flatten()
        .find(has_mac)
        .context("this runs only in `cargo xtask bench guest`")?;
    let namespace = Namespace::new()?;
    namespace.run(|| fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"))?;

    let path = format!("/proc/{}/fd/{}", process::id(), namespace.as_fd().as_raw_fd());
    run_in(&Namespace::current()?, "ip", &format!("link set {} netns {path} name {iface}", nic.file_name().display()))?;
    run_in(&namespace, "ethtool", &format!("--set-ring {iface} rx {receive_ring} tx 4096"))?;
    // The driver offers segmentation, and QEMU then sends all the segments as one datagram.
    run_in(&namespace, "ethtool", &format!("--features {iface} tx-udp-segmentation off"))?;
    run_in(&namespace, "ip", &format!("address add {}/24 dev {iface}", address(number)))?;
    run_in(&namespace, "ip", &format!("link set {iface} up"))?;
    Ok(namespace)
}

//! Reading the host. Nothing here judges, and nothing writes.

use std::net::IpAddr;
use std::{fs, io, thread};

use anyhow::Context;
use net64_router::status::{Backend, Status};
use net64_router::{Config, PortRange};
use net64_userspace::ethtool;
use net64_userspace::interface::{Interface, Stack};
use net64_userspace::query::{device, filters, probe, traffic_control};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::facts::{Device, Firewall, Host, Probe, Seen, SocketBufferLimits, missing_capabilities};
use super::placement::Sysfs;

pub fn host(max_nodes: u16) -> Host {
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    Host {
        missing_capabilities: missing_capabilities(&kernel, held),
        kernel,
        may_lock: held.contains(CapabilitySet::IPC_LOCK),
        may_force_buffers: held.contains(CapabilitySet::NET_ADMIN),
        xdp: tried(probe::xdp_socket().and_then(|()| probe::xdp_program())),
        io_uring: tried(probe::io_uring()),
        io_uring_disabled: sysctl("kernel/io_uring_disabled").unwrap_or(0),
        memlock_bytes: getrlimit(Resource::Memlock).current,
        open_files: getrlimit(Resource::Nofile).maximum,
        socket_buffer_bytes: socket_buffer_limits(),
        cpus: net64_router::allowed_cores().into_iter().flatten().map(|cpu| cpu as u32).collect(),
        cores: thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        available_bytes: net64_router::available_memory(),
        max_nodes,
        shows_sent_frames: sysctl("net/core/tstamp_allow_data") != Ok(0),
        ipsec_policies: seen(filters::ipsec_policies()),
    }
}

/// Returns the ports of the router that is running, or else those that a router serves by default.
pub fn served_ports(running: Option<&Status>) -> Vec<PortRange> {
    let ports = running.and_then(|status| status.ports.iter().map(|ports| ports.parse().ok()).collect());
    ports.unwrap_or_else(|| Config::default().ports)
}

pub fn firewall(ports: Vec<PortRange>) -> Firewall {
    Firewall { ports, nftables: seen(filters::nftables()), legacy_tables: seen(filters::legacy_tables()) }
}

/// Describes the interface with this name, or else all those that a router might be given.
pub fn devices(name: Option<&str>, running: Option<&Status>) -> anyhow::Result<Vec<Device>> {
    let named = name.map(Interface::by_name).transpose()?;
    let links =
        Interface::all().context("cannot list the network interfaces; let this process open AF_NETLINK sockets")?;
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let is_likely = |interface: &Interface| interface.up && !interface.addresses.iter().all(is_link_local);
    let others = links.iter().filter(|link| !link.loopback).filter_map(|link| Interface::by_name(&link.name).ok());
    let interfaces = named.map_or_else(|| others.filter(is_likely).collect(), |named| vec![named]);

    let describe_stack = |interface| {
        let Stack { top, wires, why_not_native, .. } = Stack::of(interface)?;
        let beneath = wires.iter().filter(|wire| wire.index != top.index).map(|wire| describe(wire, &links)).collect();
        let has_router =
            running.is_some_and(|it| it.iface.as_ref() == Some(&top.name) && it.backend <= Backend::XdpGeneric);
        Ok(Device { beneath, why_not_native, has_router, ..describe(&top, &links) })
    };
    interfaces.into_iter().map(describe_stack).collect()
}

fn describe(interface: &Interface, links: &[Interface]) -> Device {
    let sysfs = Sysfs::of("/".as_ref(), &interface.name, interface.index, interface.mac);
    // A VRF routes for its ports, and leaves them their packets.
    let controller = links.iter().find(|other| Some(other.index) == interface.controller);
    let controller = controller.filter(|controller| controller.kind.as_deref() != Some("vrf"));
    Device {
        name: interface.name.clone(),
        index: interface.index,
        driver: seen(ethtool::driver(&interface.name)),
        kind: interface.kind.clone(),
        controller: controller.map(|controller| controller.name.clone()),
        ethernet: interface.mac.is_some(),
        up: interface.up,
        carrier: interface.running,
        has_address: !interface.addresses.is_empty(),
        mtu: interface.mtu,
        xdp_program: interface.xdp_program,
        has_router: false,
        advertised: device::xdp_features(interface.index).ok(),
        channels: ethtool::channels(&interface.name).ok().or(interface.is_aggregate().then(|| interface.channels())),
        rx_ring: ethtool::rx_ring_entries(&interface.name).ok(),
        hashes_udp_ports: ethtool::hashes_udp_ports(&interface.name).ok(),
        beneath: Vec::new(),
        why_not_native: None,
        offloads: seen(device::offloads(interface.index)),
        traffic_control: seen(traffic_control::of_interface(interface.index)),
        virtio_features: sysfs.as_ref().ok().and_then(Sysfs::virtio_features),
        placement: if interface.kind.is_some() || interface.loopback {
            Ok(None)
        } else {
            sysfs.map(|sysfs| sysfs.placement())
        },
    }
}

fn socket_buffer_limits() -> Seen<SocketBufferLimits> {
    Ok(SocketBufferLimits { read: sysctl("net/core/rmem_max")?, write: sysctl("net/core/wmem_max")? })
}

fn sysctl(name: &str) -> Seen<u64> {
    let path = format!("/proc/sys/{name}");
    let text = fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    text.trim().parse().map_err(|_| format!("{path} is not a number"))
}

fn seen<T>(outcome: io::Result<T>) -> Seen<T> {
    outcome.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => "that takes root".to_owned(),
        _ => error.to_string(),
    })
}

fn tried(outcome: io::Result<()>) -> Probe {
    match outcome {
        Ok(()) => Probe::Works,
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Probe::Denied,
        Err(error) => Probe::Missing(error.to_string()),
    }
}

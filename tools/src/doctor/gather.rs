//! Reading the host. Nothing here judges, and nothing writes.

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io, thread};

use anyhow::Context;
use net64_router::status::Status;
use net64_router::{Config, PortRange};
use net64_userspace::interface::Interface;
use net64_userspace::query::device::{self, LinkSummary};
use net64_userspace::query::{filters, probe, traffic_control};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::facts::{Device, Firewall, Host, Probe, Seen, SocketBufferLimits, missing_capabilities};
use super::placement::Sysfs;

pub fn host() -> Host {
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
        shows_sent_frames: sysctl("net/core/tstamp_allow_data") != Ok(0),
        ipsec_policies: seen(filters::ipsec_policies()),
    }
}

/// Returns the ports of the router that is running, or else those that a router serves by default.
pub fn served_ports(control: Option<&Path>) -> Vec<PortRange> {
    let running = Status::fetch(control).ok();
    let ports = running.and_then(|status| status.ports.iter().map(|ports| ports.parse().ok()).collect());
    ports.unwrap_or_else(|| Config::default().ports)
}

pub fn firewall(ports: Vec<PortRange>) -> Firewall {
    Firewall { ports, nftables: seen(filters::nftables()), legacy_tables: seen(filters::legacy_tables()) }
}

/// Describes the interface with this name, or else all those that a router might be given.
pub fn devices(name: Option<&str>) -> anyhow::Result<Vec<Device>> {
    let named = name.map(Interface::by_name).transpose()?;
    let links =
        device::links().context("cannot list the network interfaces; let this process open AF_NETLINK sockets")?;
    if let Some(interface) = named {
        let link = links.iter().find(|link| link.index == interface.index);
        return Ok(vec![describe(&interface, link.context("the interface has just been removed")?, &links)]);
    }

    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let mut devices = Vec::new();
    for link in links.iter().filter(|link| !link.loopback) {
        let Ok(interface) = Interface::by_name(&link.name) else { continue };
        if interface.up && !interface.addresses.iter().all(is_link_local) {
            devices.push(describe(&interface, link, &links));
        }
    }
    Ok(devices)
}

fn describe(interface: &Interface, link: &LinkSummary, links: &[LinkSummary]) -> Device {
    let sysfs = Sysfs::of("/".as_ref(), &interface.name, interface.index, interface.mac);
    // A VRF routes for its ports, and leaves them their packets.
    let controller = links.iter().find(|other| Some(other.index) == link.controller);
    let controller = controller.filter(|controller| controller.kind.as_deref() != Some("vrf"));
    Device {
        name: interface.name.clone(),
        index: link.index,
        driver: seen(device::driver(&interface.name)),
        kind: link.kind.clone(),
        controller: controller.map(|controller| controller.name.clone()),
        ethernet: interface.mac.is_some(),
        up: interface.up,
        carrier: link.carrier,
        has_address: !interface.addresses.is_empty(),
        mtu: interface.mtu,
        xdp_program: link.xdp_program,
        advertised: device::xdp_features(link.index).ok(),
        channels: device::channels(&interface.name).ok(),
        offloads: seen(device::offloads(link.index)),
        traffic_control: seen(traffic_control::of_interface(link.index)),
        virtio_features: sysfs.as_ref().ok().and_then(Sysfs::virtio_features),
        placement: if link.kind.is_some() || link.loopback { Ok(None) } else { sysfs.map(|sysfs| sysfs.placement()) },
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

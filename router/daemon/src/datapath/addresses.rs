//! Which addresses the router serves.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use anyhow::{Context, Result, ensure};
use net64_userspace::interface::{Interface, InterfaceError};

use crate::config::Config;

/// The addresses to serve, and the device that has them, as they were when they were looked up.
#[derive(Clone)]
pub(crate) struct ServedAddresses {
    /// The addresses of `--listen`.
    wanted: Vec<IpAddr>,
    /// The device that `--iface` names, if one was named and it exists.
    device: Option<Interface>,
    addresses: Vec<SocketAddr>,
}

impl ServedAddresses {
    /// Looks the addresses up at start-up, when an interface or an address that is not there is a mistake.
    pub(crate) fn find(config: &Config) -> Result<Self> {
        let wanted: Vec<_> = config.listen.iter().map(IpAddr::to_canonical).collect();
        let Some(name) = &config.iface else {
            let addresses = socket_addresses(on_host(&wanted)?, 0);
            return Ok(Self { wanted, device: None, addresses });
        };

        let device = Interface::by_name(name)?;
        for ip in &config.listen {
            let is_there = ip.is_unspecified() || device.addresses.contains(&ip.to_canonical());
            ensure!(is_there, "{name} does not have the address {ip}: it has {:?}", device.addresses);
        }
        Ok(Self::on_device(device, wanted))
    }

    /// Returns what there is to serve on the interface `name` as it is now, which is nothing if it is gone.
    pub(super) fn look_up_again(&self, name: &str) -> Result<Self> {
        let wanted = self.wanted.clone();
        match Interface::by_name(name) {
            Ok(device) => Ok(Self::on_device(device, wanted)),
            Err(InterfaceError::NotFound { .. }) => Ok(Self { wanted, device: None, addresses: Vec::new() }),
            Err(error) => Err(error.into()),
        }
    }

    fn on_device(device: Interface, wanted: Vec<IpAddr>) -> Self {
        let mut ips = device.addresses.clone();
        if !wanted.is_empty() {
            ips.retain(|&ip| wanted.iter().any(|&wanted| covers(wanted, ip)));
        }
        Self { wanted, addresses: socket_addresses(ips, device.index), device: Some(device) }
    }

    pub(super) fn device(&self) -> Option<&Interface> {
        self.device.as_ref()
    }

    /// Returns the hardware address that goes with the addresses.
    pub(super) fn mac(&self) -> Option<[u8; 6]> {
        self.device.as_ref()?.mac
    }

    /// Returns the addresses with port zero. A link-local address has its scope.
    pub(super) fn socket_addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(SocketAddr::ip).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// Returns whether there is an address, and its device, if it has one, is up and has a carrier.
    pub(crate) fn are_reachable(&self) -> bool {
        !self.is_empty() && self.device.as_ref().is_none_or(|device| device.running)
    }
}

fn socket_addresses(mut ips: Vec<IpAddr>, scope: u32) -> Vec<SocketAddr> {
    ips.sort();
    ips.dedup();
    let addresses = ips.into_iter().map(|ip| match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, 0, 0, scope).into(),
        ip => SocketAddr::new(ip, 0),
    });
    addresses.collect()
}

/// Returns whether `--listen wanted` asks for `ip`. As on a socket, `::` covers IPv4 too.
fn covers(wanted: IpAddr, ip: IpAddr) -> bool {
    wanted == ip || (wanted.is_unspecified() && (wanted.is_ipv6() || ip.is_ipv4()))
}

/// Returns the addresses to bind when no interface is named.
fn on_host(listen: &[IpAddr]) -> Result<Vec<IpAddr>> {
    if listen.is_empty() {
        return Ok(loopback());
    }
    for &ip in listen {
        check_can_listen(ip)?;
    }

    let mut ips = listen.to_vec();
    if listen.contains(&Ipv6Addr::UNSPECIFIED.into()) {
        ips.push(Ipv4Addr::UNSPECIFIED.into());
    }
    // A socket for one address cannot be bound beside a wildcard socket, and is not needed.
    ips.retain(|&ip| ip.is_unspecified() || !listen.iter().any(|&other| other != ip && covers(other, ip)));
    Ok(ips)
}

/// Returns the loopback address of each family that the host has.
fn loopback() -> Vec<IpAddr> {
    let mut ips = vec![Ipv4Addr::LOCALHOST.into()];
    if try_bind(Ipv6Addr::LOCALHOST.into()).is_ok() {
        ips.push(Ipv6Addr::LOCALHOST.into());
    }
    ips
}

fn check_can_listen(ip: IpAddr) -> Result<()> {
    let socket = try_bind(ip).with_context(|| {
        format!("cannot listen on {ip}; `ip address` lists this host's, and a link-local one needs --iface")
    })?;
    // Connecting sends nothing, and is refused for a broadcast address.
    let is_broadcast = socket.connect((ip, 9)).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    ensure!(!ip.is_multicast() && !is_broadcast, "cannot listen on {ip}: replies cannot come from a group address");
    Ok(())
}

fn try_bind(ip: IpAddr) -> io::Result<UdpSocket> {
    UdpSocket::bind((ip, 0))
}

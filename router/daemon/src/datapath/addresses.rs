//! Which addresses the router serves.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use anyhow::{Context, Result, ensure};
use net64_abi::routing::Sources;
use net64_userspace::interface::{Interface, InterfaceError, Stack};
use net64_userspace::udp::Spread;

use crate::config::Config;
use crate::port::SocketPlan;

/// The multicast groups that every interface is in.
const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The addresses to serve, and the device that `--iface` names, as they were when they were looked up.
#[derive(Clone)]
pub(crate) struct ServedAddresses {
    /// The addresses of `--listen`, or loopback's without `--iface`. If there are none, the device's own are served.
    fixed: Vec<IpAddr>,
    /// Whether neither `--listen` nor `--iface` was given.
    is_default: bool,
    /// Whether `--iface` was given.
    needs_device: bool,
    /// The device that `--iface` names and those beneath it, if one was named and it exists.
    stack: Option<Stack>,
}

impl ServedAddresses {
    /// Looks the addresses up at start-up, when an interface or an address that is not there is a mistake.
    pub(crate) fn find(config: &Config) -> Result<Self> {
        let device = config.iface.as_deref().map(Interface::by_name).transpose()?;
        let listen: Vec<_> = config.listen.iter().map(IpAddr::to_canonical).collect();
        for ip in &listen {
            if !device.as_ref().is_some_and(|device| device.addresses.contains(ip)) {
                check_can_listen(*ip)?;
            }
        }

        let is_default = config.is_loopback_only();
        let fixed = if is_default { loopback() } else { without_overlap(&listen) };
        Ok(Self { fixed, is_default, needs_device: device.is_some(), stack: device.map(Stack::of).transpose()? })
    }

    /// Returns what there is to serve with the interface `name` as it is now.
    pub(super) fn look_up_again(&self, name: &str) -> Result<Self> {
        let stack = match Interface::by_name(name) {
            Ok(device) => Some(Stack::of(device)?),
            Err(InterfaceError::NotFound { .. }) => None,
            Err(error) => return Err(error.into()),
        };
        Ok(Self { stack, ..self.clone() })
    }

    pub(super) fn stack(&self) -> Option<&Stack> {
        self.stack.as_ref()
    }

    fn device(&self) -> Option<&Interface> {
        self.stack().map(|stack| &stack.top)
    }

    /// Returns the sockets that a port needs for these addresses.
    pub(super) fn socket_plan(&self, spread: Option<Spread>) -> SocketPlan {
        let interface = self.device().map_or(0, |device| device.index);
        let with_scope = |ip| match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast() => {
                SocketAddrV6::new(ip, 0, 0, interface).into()
            }
            ip => SocketAddr::new(ip, 0),
        };
        SocketPlan {
            addresses: self.ips().into_iter().map(with_scope).collect(),
            groups: self.groups().into_iter().map(with_scope).collect(),
            interface,
            spread,
            reaches_out: self.is_default,
        }
    }

    /// Returns what a node is told of the addresses of one family. It holds for as long as the router runs.
    pub(crate) fn sources(&self, is_ipv4: bool) -> Sources {
        let of_family = || self.fixed.iter().filter(|ip| ip.is_ipv4() == is_ipv4);
        if self.is_default || self.fixed.is_empty() || of_family().any(IpAddr::is_unspecified) {
            Sources::Any
        } else if of_family().next().is_none() {
            Sources::None
        } else if of_family().all(IpAddr::is_loopback) {
            Sources::Loopback
        } else {
            Sources::Unknown
        }
    }

    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        let mut ips = match self.device() {
            Some(device) if self.fixed.is_empty() => device.addresses.clone(),
            _ => self.fixed.clone(),
        };
        ips.sort();
        ips.dedup();
        ips
    }

    /// Returns the addresses by which a LAN search reaches the device. A wildcard socket hears those by itself, and a
    /// socket for one address of `--listen` never does.
    fn groups(&self) -> Vec<IpAddr> {
        let Some(device) = self.device() else { return Vec::new() };
        let mut groups = Vec::new();
        if self.fixed.is_empty() && device.addresses.iter().any(IpAddr::is_ipv4) {
            groups.extend([Ipv4Addr::BROADCAST, ALL_HOSTS].iter().chain(&device.broadcasts).map(|&ip| IpAddr::V4(ip)));
        }
        if self.fixed.is_empty() && device.addresses.iter().any(IpAddr::is_ipv6) {
            groups.push(ALL_NODES.into());
        }
        groups.sort();
        groups.dedup();
        groups
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ips().is_empty()
    }

    /// Returns whether there is an address, and the device, if one was named, is up and has a carrier.
    pub(crate) fn are_reachable(&self) -> bool {
        !self.is_empty() && self.device().map_or(!self.needs_device, |device| device.running)
    }
}

/// Returns whether `--listen wanted` asks for `ip`. As on a socket, `::` covers IPv4 too.
fn covers(wanted: IpAddr, ip: IpAddr) -> bool {
    wanted == ip || (wanted.is_unspecified() && (wanted.is_ipv6() || ip.is_ipv4()))
}

/// Returns the addresses to bind for those of `--listen`.
fn without_overlap(listen: &[IpAddr]) -> Vec<IpAddr> {
    let mut ips = listen.to_vec();
    if listen.contains(&Ipv6Addr::UNSPECIFIED.into()) {
        ips.push(Ipv4Addr::UNSPECIFIED.into());
    }
    // A socket for one address cannot be bound beside a wildcard socket, and is not needed.
    ips.retain(|&ip| ip.is_unspecified() || !listen.iter().any(|&other| other != ip && covers(other, ip)));
    ips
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

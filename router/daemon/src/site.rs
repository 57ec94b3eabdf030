//! Which addresses the router serves.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use anyhow::{Context, Result, bail, ensure};
use net64_userspace::interface::Interface;

use crate::Config;

/// The interface, if one was named and exists, and the addresses to serve.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) interface: Option<Interface>,
    /// With port zero. A link-local address has its scope.
    pub(crate) addresses: Vec<SocketAddr>,
}

impl Site {
    /// At start-up, when an interface or an address that is not there is a mistake.
    pub(crate) fn find(config: &Config) -> Result<Self> {
        let Some(name) = &config.iface else {
            let listen: Vec<_> = config.listen.iter().map(IpAddr::to_canonical).collect();
            return Ok(Self { interface: None, addresses: socket_addresses(on_host(&listen)?, 0) });
        };
        let interface = Interface::by_name(name)?;
        let is_there =
            |wanted: &&IpAddr| wanted.is_unspecified() || interface.addresses.contains(&wanted.to_canonical());
        if let Some(missing) = config.listen.iter().find(|wanted| !is_there(wanted)) {
            bail!("{name} does not have the address {missing}: it has {:?}", interface.addresses);
        }
        Ok(Self::on(Some(interface), config))
    }

    /// What there is to serve on the interface as it is now.
    pub(crate) fn on(interface: Option<Interface>, config: &Config) -> Self {
        let is_wanted = |&ip: &IpAddr| {
            config.listen.is_empty() || config.listen.iter().any(|wanted| covers(wanted.to_canonical(), ip))
        };
        let addresses = interface.as_ref().map(|interface| {
            socket_addresses(interface.addresses.iter().copied().filter(is_wanted).collect(), interface.index)
        });
        Self { interface, addresses: addresses.unwrap_or_default() }
    }

    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(SocketAddr::ip).collect()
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

/// Whether `--listen wanted` asks for `ip`. As on a socket, `::` covers IPv4 too.
fn covers(wanted: IpAddr, ip: IpAddr) -> bool {
    wanted == ip || (wanted.is_unspecified() && (wanted.is_ipv6() || ip.is_ipv4()))
}

fn on_host(listen: &[IpAddr]) -> Result<Vec<IpAddr>> {
    let try_bind = |ip: IpAddr| UdpSocket::bind((ip, 0));
    if listen.is_empty() {
        let ipv6 = Some(Ipv6Addr::LOCALHOST.into()).filter(|&ip| try_bind(ip).is_ok());
        return Ok([Ipv4Addr::LOCALHOST.into()].into_iter().chain(ipv6).collect());
    }
    let mut ips = listen.to_vec();
    for &ip in listen {
        let socket = try_bind(ip).with_context(|| {
            format!("cannot listen on {ip}; `ip address` lists this host's, and a link-local one needs --iface")
        })?;
        // Connecting sends nothing, and is refused for a broadcast address.
        let is_broadcast = socket.connect((ip, 9)).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        ensure!(!ip.is_multicast() && !is_broadcast, "cannot listen on {ip}: replies cannot come from a group address");
        if ip == Ipv6Addr::UNSPECIFIED {
            ips.push(Ipv4Addr::UNSPECIFIED.into());
        }
    }
    // A socket for one address cannot be bound beside a wildcard socket, and is not needed.
    ips.retain(|&ip| ip.is_unspecified() || !listen.iter().any(|&other| other != ip && covers(other, ip)));
    Ok(ips)
}

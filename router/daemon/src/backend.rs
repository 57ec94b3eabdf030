//! Where the router serves, and bringing AF_XDP up there in the fastest mode that works.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
use net64_abi::packet::MAX_WIRE_BYTES;
use net64_engine::Ethernet;
use net64_userspace::interface::Interface;
use net64_userspace::umem::Umem;
use net64_userspace::xdp::program::{AttachMode, Program};
use net64_userspace::xdp::{BindMode, Receiver, Socket};
use rustix::io::Errno;

use crate::Config;
use crate::status::Backend;

/// The size of the program's map of sockets. Attaching can change the number of queues, so it is not that.
const MAX_QUEUES: u32 = 1024;

/// The interface, if one was named, and the addresses to serve.
pub(crate) struct Site {
    pub(crate) interface: Option<Interface>,
    /// With port zero. A link-local address has its scope.
    pub(crate) addresses: Vec<SocketAddr>,
}

impl Site {
    pub(crate) fn find(config: &Config) -> Result<Self> {
        let interface = config.iface.as_deref().map(Interface::by_name).transpose()?;
        let listen: Vec<_> = config.listen.iter().map(IpAddr::to_canonical).collect();
        let mut ips = match &interface {
            Some(interface) => on_interface(interface, &listen)?,
            None => on_host(&listen)?,
        };
        ips.sort();
        ips.dedup();
        let scope = interface.as_ref().map_or(0, |interface| interface.index);
        let addresses = ips.into_iter().map(|ip| match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, 0, 0, scope).into(),
            ip => SocketAddr::new(ip, 0),
        });
        Ok(Self { addresses: addresses.collect(), interface })
    }

    pub(crate) fn ips(&self) -> Vec<IpAddr> {
        self.addresses.iter().map(SocketAddr::ip).collect()
    }
}

/// Whether `--listen wanted` asks for `ip`. As on a socket, `::` covers IPv4 too.
fn covers(wanted: IpAddr, ip: IpAddr) -> bool {
    wanted == ip || (wanted.is_unspecified() && (wanted.is_ipv6() || ip.is_ipv4()))
}

fn on_interface(Interface { name, addresses, .. }: &Interface, listen: &[IpAddr]) -> Result<Vec<IpAddr>> {
    ensure!(!addresses.is_empty(), "{name} has no address to serve: give it one with `ip address add`");
    if let Some(missing) = listen.iter().find(|&&wanted| !addresses.iter().any(|&ip| covers(wanted, ip))) {
        bail!("{name} does not have the address {missing}: it has {addresses:?}");
    }
    let is_wanted = |&ip: &IpAddr| listen.is_empty() || listen.iter().any(|&wanted| covers(wanted, ip));
    Ok(addresses.iter().copied().filter(is_wanted).collect())
}

fn on_host(listen: &[IpAddr]) -> Result<Vec<IpAddr>> {
    let try_bind = |ip: IpAddr| UdpSocket::bind((ip, 0));
    if listen.is_empty() {
        let ipv6 = Some(Ipv6Addr::LOCALHOST.into()).filter(|&ip| try_bind(ip).is_ok());
        return Ok([Ipv4Addr::LOCALHOST.into()].into_iter().chain(ipv6).collect());
    }
    let mut ips = listen.to_vec();
    for &ip in listen {
        ensure!(!ip.is_multicast(), "cannot listen on {ip}: replies cannot come from a multicast address");
        try_bind(ip).with_context(|| {
            format!("cannot listen on {ip}; `ip address` lists this host's, and a link-local one needs --iface")
        })?;
        if ip == Ipv6Addr::UNSPECIFIED {
            ips.push(Ipv4Addr::UNSPECIFIED.into());
        }
    }
    // A socket for one address cannot be bound beside a wildcard socket, and is not needed.
    ips.retain(|&ip| ip.is_unspecified() || !listen.iter().any(|&other| other != ip && covers(other, ip)));
    Ok(ips)
}

/// The XDP program, attached. Until it is given sockets and ports, it passes everything.
pub(crate) struct Xdp {
    pub(crate) program: Program,
    pub(crate) queues: u32,
    pub(crate) ethernet: Ethernet,
    ifindex: u32,
    /// Why the driver would not run the program, if it runs in generic mode.
    not_native: Option<String>,
}

impl Xdp {
    /// Attaches first, because that can change the number of queues, and some drivers bind no socket before it.
    pub(crate) fn attach(site: &Site) -> Result<Self> {
        let interface = site.interface.as_ref().context("XDP needs an interface: name one with --iface")?;
        let mac = interface.mac.with_context(|| format!("XDP needs Ethernet, which {} is not", interface.name))?;
        let mut program = Program::load(MAX_QUEUES, MAX_WIRE_BYTES)?;
        program.set_addresses(&site.ips())?;
        let not_native = match program.attach(interface.index, AttachMode::Native) {
            Ok(()) => None,
            Err(error) if matches!(error.errno().map(Errno::from_raw_os_error), Some(Errno::BUSY | Errno::EXIST)) => {
                return Err(error.into());
            }
            Err(error) => {
                program.attach(interface.index, AttachMode::Generic)?;
                Some(error.to_string())
            }
        };
        let ethernet = Ethernet::new(mac, interface.mtu);
        Ok(Self { program, queues: interface.rx_queues(), ethernet, ifindex: interface.index, not_native })
    }

    /// Binds a socket to every queue, after `fill` has given it frames. Returns them with their mode and its reason.
    pub(crate) fn bind(
        &mut self,
        umem: &Umem,
        mut fill: impl FnMut(u32, &mut Receiver),
    ) -> Result<(Vec<Socket>, Backend, String)> {
        let mut first = Socket::with_umem(umem)?;
        fill(0, &mut first.receiver);
        let refusal = match self.not_native {
            None => first.bind(self.ifindex, 0, BindMode::ZeroCopy).err(),
            Some(_) => None,
        };
        if let Some(error @ net64_userspace::xdp::SocketError::QueueTaken(_)) = refusal {
            return Err(error.into());
        }
        if refusal.is_some() || self.not_native.is_some() {
            first.bind(self.ifindex, 0, BindMode::Copy)?;
        }
        let (backend, reason) = match (first.mode(), &self.not_native, refusal) {
            (BindMode::ZeroCopy, ..) => (Backend::XdpZerocopy, "the driver supports zero-copy".to_owned()),
            (_, Some(why), _) => (Backend::XdpGeneric, why.clone()),
            (_, None, why) => {
                let why = why.map(|error| format!(" ({error})")).unwrap_or_default();
                (Backend::XdpCopy, format!("the driver runs XDP but refused zero-copy{why}"))
            }
        };

        let mut sockets = vec![first];
        for queue in 1..self.queues {
            let mut socket = Socket::without_umem()?;
            fill(queue, &mut socket.receiver);
            socket.bind_beside(&sockets[0], self.ifindex, queue)?;
            sockets.push(socket);
        }
        for (queue, socket) in (0..).zip(&sockets) {
            self.program.set_socket(queue, socket.as_fd())?;
        }
        Ok((sockets, backend, reason))
    }
}

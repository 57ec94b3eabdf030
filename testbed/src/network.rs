//! Two hosts and a cable.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::{fs, io};

use net64_userspace::interface::Interface;
use net64_userspace::netlink::route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use net64_userspace::netlink::route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo, LinkMessage, State,
};
use net64_userspace::netlink::route::{AddressFamily, RouteNetlinkMessage};
use net64_userspace::netlink::{NLM_F_CREATE, NLM_F_EXCL, Netlink};

use crate::namespace::{Namespace, switch_on};
use crate::wait::wait_until;

const MTU: u32 = 1500;

/// Two namespaces joined by a veth pair. Neither has a route to anywhere else.
#[derive(Debug)]
pub struct Network {
    /// At 192.0.2.1/24 and 2001:db8::1/64.
    pub server: Host,
    /// At 192.0.2.2/24 and 2001:db8::2/64.
    pub client: Host,
}

/// One end of a [`Network`].
#[derive(Debug)]
pub struct Host {
    /// Where its sockets and processes live.
    pub namespace: Namespace,
    /// The name of its end of the veth pair.
    pub iface: String,
    /// That interface's hardware address.
    pub mac: [u8; 6],
    /// Its IPv4 address.
    pub ipv4: Ipv4Addr,
    /// Its global IPv6 address.
    pub ipv6: Ipv6Addr,
}

impl Network {
    /// Makes a network with `queues` queues in each direction, and returns once it carries IPv4 and IPv6.
    pub fn new(queues: u32) -> io::Result<Self> {
        Self::with_names(queues, "server0", "client0")
    }

    /// As [`Network::new`], with other names for the two interfaces.
    pub fn with_names(queues: u32, server_iface: &str, client_iface: &str) -> io::Result<Self> {
        let network = Self { server: Host::new(server_iface, 1)?, client: Host::new(client_iface, 2)? };
        network.connect(queues).map_err(|error| {
            let cause = "which takes CAP_NET_ADMIN and a kernel with veth and IPv6";
            io::Error::new(error.kind(), format!("cannot set up a veth pair of {queues} queues, {cause}: {error}"))
        })?;
        Ok(network)
    }

    fn connect(&self, queues: u32) -> io::Result<()> {
        let peer = InfoData::Veth(InfoVeth::Peer(self.client.veth_end(queues)));
        let mut pair = self.server.veth_end(queues);
        pair.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(peer)]));
        let mut netlink = self.server.namespace.run(Netlink::open)?;
        netlink.request(RouteNetlinkMessage::NewLink(pair), NLM_F_CREATE | NLM_F_EXCL)?;

        let server_index = self.server.namespace.run(|| self.server.configure())?;
        let client_index = self.client.namespace.run(|| self.client.configure())?;
        self.server.wait_until_ready(server_index)?;
        self.client.wait_until_ready(client_index)
    }
}

impl Host {
    fn new(iface: &str, number: u8) -> io::Result<Self> {
        Ok(Self {
            namespace: Namespace::new()?,
            iface: iface.to_owned(),
            mac: [0x02, 0, 0, 0, 0x64, number],
            ipv4: Ipv4Addr::new(192, 0, 2, number),
            ipv6: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()),
        })
    }

    fn veth_end(&self, queues: u32) -> LinkMessage {
        let mut link = LinkMessage::default();
        link.attributes = vec![
            LinkAttribute::IfName(self.iface.clone()),
            LinkAttribute::NetNsFd(self.namespace.as_fd().as_raw_fd()),
            LinkAttribute::Address(self.mac.to_vec()),
            LinkAttribute::Mtu(MTU),
            LinkAttribute::NumRxQueues(queues),
            LinkAttribute::NumTxQueues(queues),
        ];
        link
    }

    /// Switches the interface on, gives it its addresses, and returns its index. Runs inside the namespace.
    fn configure(&self) -> io::Result<u32> {
        // Where /proc/sys is read-only, the link-local address just takes a second or two longer.
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{}/accept_dad", self.iface), "0");
        let index = Interface::by_name(&self.iface).map_err(io::Error::other)?.index;
        let mut netlink = Netlink::open()?;
        switch_on(&mut netlink, index)?;
        add_address(&mut netlink, index, self.ipv4.into())?;
        add_address(&mut netlink, index, self.ipv6.into())?;
        Ok(index)
    }

    /// The kernel starts a link's queues and its IPv6 addresses in the background, and drops packets until then.
    fn wait_until_ready(&self, index: u32) -> io::Result<()> {
        let mut netlink = self.namespace.run(Netlink::open)?;
        let what = format!("{} to come up", self.iface);
        wait_until(&what, || is_ready(&mut netlink, index).map(|ready| ready.then_some(())).transpose())?
    }
}

fn add_address(netlink: &mut Netlink, index: u32, address: IpAddr) -> io::Result<()> {
    let mut message = AddressMessage::default();
    message.header.index = index;
    (message.header.family, message.header.prefix_len, message.header.flags) = match address {
        IpAddr::V4(_) => (AddressFamily::Inet, 24, AddressHeaderFlags::empty()),
        IpAddr::V6(_) => (AddressFamily::Inet6, 64, AddressHeaderFlags::Nodad),
    };
    message.attributes = vec![AddressAttribute::Local(address), AddressAttribute::Address(address)];
    netlink.request(RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE | NLM_F_EXCL).map(drop)
}

fn is_ready(netlink: &mut Netlink, index: u32) -> io::Result<bool> {
    // Asking for one link, unlike a dump, makes recent kernels act on its carrier at once.
    let mut query = LinkMessage::default();
    query.header.index = index;
    let replies = netlink.request(RouteNetlinkMessage::GetLink(query), 0)?;
    let up = LinkAttribute::OperState(State::Up);
    let running = matches!(&replies[..], [RouteNetlinkMessage::NewLink(link)] if link.attributes.contains(&up));
    let addresses = netlink.addresses(index)?;
    Ok(running && !addresses.iter().any(|address| address.header.flags.contains(AddressHeaderFlags::Tentative)))
}

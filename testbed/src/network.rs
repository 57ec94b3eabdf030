//! A private network of two hosts, joined by a veth pair.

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

use crate::namespace::{Namespace, set_link_up};
use crate::wait::wait_until;

const MTU: u32 = 1500;

/// Two namespaces joined by a veth pair. Neither has a route to anywhere else.
#[derive(Debug)]
pub struct Network {
    /// The host at 192.0.2.1/24 and 2001:db8::1/64.
    pub server: Host,
    /// The host at 192.0.2.2/24 and 2001:db8::2/64.
    pub client: Host,
}

/// One end of a [`Network`].
#[derive(Debug)]
pub struct Host {
    /// The namespace in which the host's sockets and processes live.
    pub namespace: Namespace,
    /// The name of the host's end of the veth pair.
    pub iface: String,
    /// The hardware address of the host's interface.
    pub mac: [u8; 6],
    /// The host's IPv4 address.
    pub ipv4: Ipv4Addr,
    /// The host's global IPv6 address.
    pub ipv6: Ipv6Addr,
}

impl Network {
    /// Makes a network with `queues` queues in each direction, and returns once it carries IPv4 and IPv6.
    pub fn new(queues: u32) -> io::Result<Self> {
        Self::with_names(queues, "server0", "client0")
    }

    /// Makes a network whose two interfaces have these names, and returns once it carries IPv4 and IPv6.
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

    /// Brings the interface up, gives it its addresses, and returns its index. Runs inside the namespace.
    fn configure(&self) -> io::Result<u32> {
        // Where /proc/sys is read-only, the link-local address just takes a second or two longer.
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{}/accept_dad", self.iface), "0");
        let index = Interface::by_name(&self.iface).map_err(io::Error::other)?.index;
        let mut netlink = Netlink::open()?;
        set_link_up(&mut netlink, index)?;
        add_address(&mut netlink, index, self.ipv4.into())?;
        add_address(&mut netlink, index, self.ipv6.into())?;
        Ok(index)
    }

    /// Waits until the interface carries packets. The kernel starts a link's queues and its IPv6 addresses in the
    /// background, and drops packets until then.
    fn wait_until_ready(&self, index: u32) -> io::Result<()> {
        let mut netlink = self.namespace.run(Netlink::open)?;
        let what = format!("{} to come up", self.iface);
        wait_until(&what, || match is_ready(&mut netlink, index) {
            Ok(true) => Some(Ok(())),
            Ok(false) => None,
            Err(error) => Some(Err(error)),
        })?
    }
}

fn add_address(netlink: &mut Netlink, index: u32, address: IpAddr) -> io::Result<()> {
    let mut message = AddressMessage::default();
    message.header.index = index;
    if address.is_ipv4() {
        message.header.family = AddressFamily::Inet;
        message.header.prefix_len = 24;
    } else {
        message.header.family = AddressFamily::Inet6;
        message.header.prefix_len = 64;
        message.header.flags = AddressHeaderFlags::Nodad;
    }
    message.attributes = vec![AddressAttribute::Local(address), AddressAttribute::Address(address)];
    netlink.request(RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE | NLM_F_EXCL)?;
    Ok(())
}

fn is_ready(netlink: &mut Netlink, index: u32) -> io::Result<bool> {
    // Asking for one link, unlike a dump, makes recent kernels act on its carrier at once.
    let mut query = LinkMessage::default();
    query.header.index = index;
    let replies = netlink.request(RouteNetlinkMessage::GetLink(query), 0)?;
    let up = LinkAttribute::OperState(State::Up);
    let running = matches!(&replies[..], [RouteNetlinkMessage::NewLink(link)] if link.attributes.contains(&up));

    let addresses = netlink.dump(RouteNetlinkMessage::GetAddress(AddressMessage::default()))?;
    let is_tentative = |message: &RouteNetlinkMessage| {
        matches!(message, RouteNetlinkMessage::NewAddress(address)
            if address.header.index == index && address.header.flags.contains(AddressHeaderFlags::Tentative))
    };
    Ok(running && !addresses.iter().any(is_tentative))
}

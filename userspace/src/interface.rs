//! What the kernel says about a network interface.
//!
//! Every answer is about the calling thread's network namespace. That rules out sysfs, which goes on showing the
//! namespace in which it was mounted.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use crate::ethtool;
use crate::netlink::Netlink;
use crate::netlink::route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use crate::netlink::route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, Prop};

/// A network interface, as it was when it was looked up.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The interface's main name, even if it was found by an alternative one.
    pub name: String,
    /// The kernel's number for the interface.
    pub index: u32,
    /// The hardware address. Loopback, most tunnels and others that do not carry Ethernet have none.
    pub mac: Option<[u8; 6]>,
    /// The size in bytes of the largest IP packet that the interface carries.
    pub mtu: u32,
    /// Whether the interface is switched on. It may still have no carrier.
    pub up: bool,
    /// Whether the interface is switched on and has a carrier.
    pub running: bool,
    /// Whether the interface is a bond or a team, whose packets arrive on other interfaces.
    pub aggregate: bool,
    /// Whether the interface is virtual, like a veth or a VLAN, so that no NIC is behind it.
    pub software: bool,
    /// The kind of a virtual interface, such as `veth` or `bond`.
    pub kind: Option<String>,
    /// How many receive queues the kernel made for the interface, active or not.
    pub max_rx_queues: u32,
    /// The interface's addresses, link-local ones included. A new IPv6 address is listed while it is still being
    /// checked for duplicates, when no socket can bind it; one that failed the check is not.
    pub addresses: Vec<IpAddr>,
    /// The broadcast addresses of the interface's IPv4 subnets.
    pub broadcasts: Vec<Ipv4Addr>,
}

/// Why an interface could not be looked up.
#[derive(Debug, thiserror::Error)]
pub enum InterfaceError {
    /// No interface has the name that was asked for.
    #[error("there is no network interface named {name:?}; choose one of: {}", existing.join(", "))]
    NotFound {
        /// The name that was asked for.
        name: String,
        /// The names of the interfaces that exist.
        existing: Vec<String>,
    },
    /// The kernel could not be asked.
    #[error("cannot list the network interfaces; if this is a sandbox, let it open AF_NETLINK sockets")]
    Netlink(#[from] io::Error),
}

impl Interface {
    /// Looks up an interface by its name, or by one of its alternative names.
    pub fn by_name(name: &str) -> Result<Self, InterfaceError> {
        let mut netlink = Netlink::open()?;
        let links = netlink.links()?;
        let Some(link) = links.iter().find(|link| has_name(link, name)) else {
            let existing = links.iter().map(|link| Self::from_link(link).name).collect();
            return Err(InterfaceError::NotFound { name: name.to_owned(), existing });
        };
        let messages = netlink.addresses(link.header.index)?;
        let addresses = messages.iter().filter_map(own_address).collect();
        let broadcasts = messages.iter().flat_map(broadcasts_of).collect();
        Ok(Self { addresses, broadcasts, ..Self::from_link(link) })
    }

    /// Asks the driver how many receive queues are active now; attaching an XDP program can change that.
    ///
    /// A driver that does not say is taken to have one. A bond's packets keep the queue number that its member gave
    /// them, so it may use any of its queues.
    pub fn rx_queues(&self) -> u32 {
        if self.aggregate {
            return self.max_rx_queues;
        }
        ethtool::channels(&self.name).unwrap_or_default().rx_queues()
    }

    /// Asks the driver whether it tells a socket when it has been given one of that socket's frames.
    pub fn stamps_sent_frames(&self) -> bool {
        ethtool::timestamping(&self.name).is_ok_and(|flags| flags & libc::SOF_TIMESTAMPING_TX_SOFTWARE != 0)
    }

    fn from_link(link: &LinkMessage) -> Self {
        let mut interface = Self {
            name: String::new(),
            index: link.header.index,
            mac: None,
            mtu: 0,
            up: link.header.flags.contains(LinkFlags::Up),
            running: link.header.flags.contains(LinkFlags::Running),
            aggregate: false,
            software: false,
            kind: None,
            max_rx_queues: 1,
            addresses: Vec::new(),
            broadcasts: Vec::new(),
        };
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name.clone_from(name),
                LinkAttribute::LinkInfo(info) => {
                    let kind = kind_of(info);
                    interface.software = kind.is_some();
                    interface.aggregate = matches!(kind.as_deref(), Some("bond" | "team"));
                    interface.kind = kind;
                }
                LinkAttribute::NumRxQueues(queues) => interface.max_rx_queues = *queues,
                LinkAttribute::Mtu(mtu) => interface.mtu = *mtu,
                LinkAttribute::Address(bytes) if link.header.link_layer_type == LinkLayerType::Ether => {
                    interface.mac = bytes.as_slice().try_into().ok();
                }
                _ => {}
            }
        }
        interface
    }
}

/// Returns the kind of a virtual interface, such as `veth` or `bond`.
pub(crate) fn kind_of(info: &[LinkInfo]) -> Option<String> {
    info.iter().find_map(|item| match item {
        LinkInfo::Kind(kind) => Some(kind.to_string()),
        _ => None,
    })
}

fn has_name(link: &LinkMessage, wanted: &str) -> bool {
    link.attributes.iter().any(|attribute| match attribute {
        LinkAttribute::IfName(name) => name == wanted,
        LinkAttribute::PropList(list) => {
            list.iter().any(|item| matches!(item, Prop::AltIfName(name) if name == wanted))
        }
        _ => false,
    })
}

/// Returns this host's address from an address message, unless it turned out to be a duplicate.
fn own_address(message: &AddressMessage) -> Option<IpAddr> {
    if message.header.flags.contains(AddressHeaderFlags::Dadfailed) {
        return None;
    }
    let mut found = None;
    for attribute in &message.attributes {
        match attribute {
            // Where both are given, `Address` may be the far end of a point-to-point link.
            AddressAttribute::Local(address) => return Some(*address),
            AddressAttribute::Address(address) => found = Some(*address),
            _ => {}
        }
    }
    found
}

/// Returns the addresses that the kernel treats as broadcasts for an address: the last of its subnet, and any that was set.
fn broadcasts_of(message: &AddressMessage) -> Vec<Ipv4Addr> {
    let prefix_len = message.header.prefix_len;
    let broadcasts = message.attributes.iter().filter_map(|attribute| match attribute {
        AddressAttribute::Address(IpAddr::V4(ip)) if prefix_len < 31 => {
            Some(*ip | Ipv4Addr::from(u32::MAX >> prefix_len))
        }
        AddressAttribute::Broadcast(ip) => Some(*ip),
        _ => None,
    });
    broadcasts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_has_no_mac_and_one_queue() {
        let loopback = Interface::by_name("lo").unwrap();
        assert_eq!((loopback.index, loopback.mac, loopback.rx_queues()), (1, None, 1));
        assert!(loopback.addresses.contains(&IpAddr::from([127, 0, 0, 1])));
    }

    #[test]
    fn a_missing_interface_is_reported_with_those_that_exist() {
        let message = Interface::by_name("a-name-too-long-for-any-interface").unwrap_err().to_string();
        assert!(message.contains("a-name-too-long-for-any-interface") && message.contains(": lo"), "{message}");
    }
}

//! What the kernel says about a network interface.
//!
//! Every answer is about the calling thread's network namespace. That rules out sysfs, which goes on showing the
//! namespace in which it was mounted.

mod decode;
mod stack;

use std::io;
use std::net::{IpAddr, Ipv4Addr};

pub(crate) use decode::{ADDRESS_HEADER_BYTES, LINK_HEADER_BYTES, member_state};
pub use stack::Stack;

use crate::ethtool::{self, Channels};
use crate::netlink::Netlink;
use crate::netlink::raw::RawMessage;

/// A network interface, as it was when it was looked up.
#[derive(Clone, Debug, Default)]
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
    /// Whether this is the loopback interface.
    pub loopback: bool,
    /// The kind of a virtual interface, such as `veth` or `bond`. Hardware has none.
    pub kind: Option<String>,
    /// The index of the bridge, bond or the like of which the interface is a port.
    pub controller: Option<u32>,
    /// Whether the interface is a member of a bond that does not use it now: a backup, or one whose link has failed.
    pub is_idle_member: bool,
    /// The id of an XDP program that is attached, in any mode.
    pub xdp_program: Option<u32>,
    /// How many receive queues the kernel made for the interface, active or not.
    pub max_rx_queues: u32,
    /// The interface's addresses, link-local ones included. A new IPv6 address is listed while it is still being
    /// checked for duplicates, when no socket can bind it; one that failed the check is not.
    pub addresses: Vec<IpAddr>,
    /// The broadcast addresses of the interface's IPv4 subnets.
    pub broadcasts: Vec<Ipv4Addr>,
    other_names: Vec<String>,
    /// The id and the parent's index, if the interface is an 802.1Q VLAN that adds nothing to a frame but that id.
    plain_vlan: Option<(u16, u32)>,
    /// The kernel's number for a bond's mode.
    bond_mode: Option<u8>,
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
        let mut all = Self::all()?;
        let has_name = |one: &Self| one.name == name || one.other_names.iter().any(|other| other == name);
        let Some(position) = all.iter().position(has_name) else {
            let existing = all.into_iter().map(|interface| interface.name).collect();
            return Err(InterfaceError::NotFound { name: name.to_owned(), existing });
        };

        let mut interface = all.swap_remove(position);
        for message in dump(libc::RTM_GETADDR, ADDRESS_HEADER_BYTES)? {
            decode::add_address(&mut interface, &message.body);
        }
        Ok(interface)
    }

    /// Lists every interface, without its addresses.
    pub fn all() -> io::Result<Vec<Self>> {
        Ok(dump(libc::RTM_GETLINK, LINK_HEADER_BYTES)?.iter().filter_map(|link| decode::link(&link.body)).collect())
    }

    /// Whether the interface is a bond or a team, whose packets arrive on other interfaces.
    pub fn is_aggregate(&self) -> bool {
        matches!(self.kind.as_deref(), Some("bond" | "team"))
    }

    /// Asks the driver how many queues are active now; attaching an XDP program can change that.
    ///
    /// A bond's packets keep the queue number that its member gave them, so it may use any of its queues.
    pub fn channels(&self) -> Channels {
        if self.is_aggregate() {
            return Channels { combined: self.max_rx_queues, ..Channels::default() };
        }
        ethtool::channels(&self.name).unwrap_or_default()
    }

    /// Asks the driver how many receive queues are active now.
    pub fn rx_queues(&self) -> u32 {
        self.channels().rx_queues()
    }

    /// Asks the driver whether it tells a socket when it has been given one of that socket's frames.
    pub fn stamps_sent_frames(&self) -> bool {
        ethtool::timestamping(&self.name).is_ok_and(|flags| flags & libc::SOF_TIMESTAMPING_TX_SOFTWARE != 0)
    }
}

fn dump(kind: u16, header_bytes: usize) -> io::Result<Vec<RawMessage>> {
    Netlink::connect(None)?.dump(RawMessage { kind, body: vec![0; header_bytes] })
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

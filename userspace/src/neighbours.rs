//! The kernel's table of hardware addresses, and keeping it true.
//!
//! The kernel checks an entry only when it sends through it. Packets that bypass it never prompt that, so whoever sends
//! them has to.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use crate::netlink::route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use crate::netlink::route::{AddressFamily, RouteNetlinkMessage};
use crate::netlink::{NLM_F_CREATE, NLM_F_EXCL, Netlink};

/// The neighbours of one interface, as they were when they were read.
pub struct Neighbours {
    netlink: Netlink,
    ifindex: u32,
    entries: BTreeMap<IpAddr, Entry>,
}

struct Entry {
    /// The kernel gives none while it is asking, or after it got no answer.
    mac: Option<[u8; 6]>,
    /// Whether a packet through the kernel would make it ask again.
    doubtful: bool,
}

impl Neighbours {
    /// Reads the table.
    pub fn read(ifindex: u32) -> io::Result<Self> {
        let mut netlink = Netlink::open()?;
        let messages = netlink.dump(RouteNetlinkMessage::GetNeighbour(NeighbourMessage::default()))?;
        let entries = messages.iter().filter_map(|message| match message {
            RouteNetlinkMessage::NewNeighbour(neighbour) if neighbour.header.ifindex == ifindex => entry_of(neighbour),
            _ => None,
        });
        Ok(Self { netlink, ifindex, entries: entries.collect() })
    }

    /// The address to which the kernel would send.
    pub fn mac(&self, ip: IpAddr) -> Option<[u8; 6]> {
        self.entries.get(&ip)?.mac
    }

    /// All that have an address.
    pub fn known(&self) -> impl Iterator<Item = (IpAddr, [u8; 6])> {
        self.entries.iter().filter_map(|(&ip, entry)| Some((ip, entry.mac?)))
    }

    /// Has the kernel do what it would on sending to this neighbour: find its address, or check one that has gone
    /// stale. The result comes as a change to the table. Needs CAP_NET_ADMIN.
    pub fn note_use(&mut self, ip: IpAddr) -> io::Result<()> {
        // The same request would strip an entry of being permanent, so it is made only for those that are not.
        let flags = match self.entries.get(&ip) {
            None => NLM_F_CREATE | NLM_F_EXCL,
            Some(entry) if entry.doubtful => 0,
            Some(_) => return Ok(()),
        };
        let mut message = NeighbourMessage::default();
        let address;
        (message.header.family, address) = match ip {
            IpAddr::V4(ip) => (AddressFamily::Inet, NeighbourAddress::Inet(ip)),
            IpAddr::V6(ip) => (AddressFamily::Inet6, NeighbourAddress::Inet6(ip)),
        };
        (message.header.ifindex, message.header.flags) = (self.ifindex, NeighbourFlags::Use);
        message.attributes = vec![NeighbourAttribute::Destination(address)];
        self.netlink.request(RouteNetlinkMessage::NewNeighbour(message), flags).map(drop)
    }
}

fn entry_of(neighbour: &NeighbourMessage) -> Option<(IpAddr, Entry)> {
    let (mut ip, mut mac, mut managed) = (None, None, neighbour.header.flags.contains(NeighbourFlags::ExtLearned));
    for attribute in &neighbour.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => ip = Some((*address).into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => ip = Some((*address).into()),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.as_slice().try_into().ok(),
            NeighbourAttribute::ExtFlags(_) => managed = true,
            _ => {}
        }
    }
    let unchecked =
        matches!(neighbour.header.state, NeighbourState::Stale | NeighbourState::Failed | NeighbourState::None);
    Some((ip?, Entry { mac, doubtful: unchecked && !managed }))
}

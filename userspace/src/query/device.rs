//! What an interface and its driver can do. No question here needs privileges.

use std::collections::BTreeSet;
use std::io;

use super::wire;
use crate::netlink::Netlink;
use crate::netlink::route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkMessage, LinkXdp};

/// An interface's place among the others.
#[derive(Clone, Debug, Default)]
pub struct Link {
    /// Its main name.
    pub name: String,
    /// The kernel's number for it.
    pub index: u32,
    /// Whether it is the loopback interface.
    pub loopback: bool,
    /// Whether it is up and has a carrier.
    pub carrier: bool,
    /// `veth`, `bridge`, `bond` and so on; `None` for hardware.
    pub kind: Option<String>,
    /// The index of the bridge, bond or the like of which it is a port.
    pub controller: Option<u32>,
    /// The id of an XDP program that is attached, in any mode.
    pub xdp_program: Option<u32>,
}

/// Lists every interface.
pub fn links() -> io::Result<Vec<Link>> {
    Ok(Netlink::open()?.links()?.iter().map(link).collect())
}

fn link(message: &LinkMessage) -> Link {
    let mut link = Link {
        index: message.header.index,
        loopback: message.header.flags.contains(LinkFlags::Loopback),
        carrier: message.header.flags.contains(LinkFlags::LowerUp),
        ..Link::default()
    };
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name.clone_from(name),
            LinkAttribute::Controller(index) => link.controller = Some(*index),
            LinkAttribute::LinkInfo(items) => {
                link.kind = items.iter().find_map(|item| match item {
                    LinkInfo::Kind(kind) => Some(kind.to_string()),
                    _ => None,
                });
            }
            LinkAttribute::Xdp(items) => {
                link.xdp_program = items.iter().find_map(|item| match *item {
                    LinkXdp::ProgId(id) | LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => Some(id),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    link
}

/// What a driver can do with XDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpFeatures {
    /// It runs programs itself, and lets them redirect.
    pub native: bool,
    /// AF_XDP without a copy.
    pub zero_copy: bool,
    /// It runs programs on packets that span several buffers.
    pub multi_buffer: bool,
}

/// Asks what the driver advertises as it is now configured. Fails before Linux 6.3.
pub fn xdp_features(index: u32) -> io::Result<XdpFeatures> {
    const XDP_FEATURES: u16 = 3;
    const BASIC_AND_REDIRECT: u64 = 0b11;
    const XSK_ZEROCOPY: u64 = 1 << 3;
    const RX_SG: u64 = 1 << 5;
    let bits = netdev_bits(index, XDP_FEATURES)?;
    let has = |mask| bits & mask == mask;
    Ok(XdpFeatures { native: has(BASIC_AND_REDIRECT), zero_copy: has(XSK_ZEROCOPY), multi_buffer: has(RX_SG) })
}

/// Whether the driver finishes the checksums of packets that AF_XDP sends without a copy.
pub fn finishes_zero_copy_checksums(index: u32) -> bool {
    const XSK_FEATURES: u16 = 6;
    const TX_CHECKSUM: u64 = 1 << 1;
    netdev_bits(index, XSK_FEATURES).is_ok_and(|bits| bits & TX_CHECKSUM != 0)
}

fn netdev_bits(index: u32, attribute: u16) -> io::Result<u64> {
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    let reply = wire::generic("netdev", DEV_GET, &wire::attribute(IFINDEX, &index.to_ne_bytes()))?;
    Ok(u64::from_ne_bytes(wire::fixed(&reply, attribute).ok_or_else(wire::garbled)?))
}

/// Counts of queues, as `ethtool -l` shows them.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Channels {
    pub rx: u32,
    pub tx: u32,
    pub combined: u32,
    pub max_rx: u32,
    pub max_tx: u32,
    pub max_combined: u32,
}

/// Asks for the active and the greatest numbers of queues. Fails for a driver that does not say.
pub fn channels(index: u32) -> io::Result<Channels> {
    const CHANNELS_GET: u8 = 17;
    let reply = ethtool(CHANNELS_GET, index)?;
    let count = |kind| wire::fixed(&reply, kind).map_or(0, u32::from_ne_bytes);
    let [max_rx, max_tx, _max_other, max_combined, rx, tx, _other, combined] = [2, 3, 4, 5, 6, 7, 8, 9].map(count);
    Ok(Channels { rx, tx, combined, max_rx, max_tx, max_combined })
}

/// The kernel's names of the offloads that are on, such as `rx-lro`.
pub fn offloads(index: u32) -> io::Result<BTreeSet<String>> {
    const FEATURES_GET: u8 = 11;
    const ACTIVE: u16 = 4;
    const BITS: u16 = 3;
    const BIT: u16 = 1;
    const NAME: u16 = 2;
    let reply = ethtool(FEATURES_GET, index)?;
    let bits = wire::find(&reply, ACTIVE).and_then(|active| wire::find(active, BITS)).ok_or_else(wire::garbled)?;
    Ok(wire::all(bits, BIT).filter_map(|bit| wire::text(bit, NAME)).collect())
}

fn ethtool(command: u8, index: u32) -> io::Result<Vec<u8>> {
    const HEADER: u16 = 1;
    const DEV_INDEX: u16 = 1;
    let header = wire::attribute(HEADER | wire::NESTED, &wire::attribute(DEV_INDEX, &index.to_ne_bytes()));
    wire::generic("ethtool", command, &header)
}

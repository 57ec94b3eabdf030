//! What an interface and its driver can do. No question here needs privileges.

use std::collections::BTreeSet;
use std::io;

pub use crate::ethtool::{Channels, channels, driver};
use crate::interface::kind_of;
use crate::netlink::raw::{Attributes, attribute, malformed_reply, nested_attribute};
use crate::netlink::route::link::{LinkAttribute, LinkFlags, LinkMessage, LinkXdp};
use crate::netlink::{Netlink, generic};

/// What kind of interface this is, and what is attached to it.
#[derive(Clone, Debug, Default)]
pub struct LinkSummary {
    /// The interface's main name.
    pub name: String,
    /// The kernel's number for the interface.
    pub index: u32,
    /// Whether this is the loopback interface.
    pub loopback: bool,
    /// Whether the interface is up and has a carrier.
    pub carrier: bool,
    /// The kind of a virtual interface, such as `veth`, `bridge` or `bond`. Hardware has none.
    pub kind: Option<String>,
    /// The index of the bridge, bond or the like of which the interface is a port.
    pub controller: Option<u32>,
    /// The id of an XDP program that is attached, in any mode.
    pub xdp_program: Option<u32>,
}

/// Lists every interface.
pub fn links() -> io::Result<Vec<LinkSummary>> {
    Ok(Netlink::open()?.links()?.iter().map(summarize).collect())
}

fn summarize(message: &LinkMessage) -> LinkSummary {
    let mut link = LinkSummary {
        index: message.header.index,
        loopback: message.header.flags.contains(LinkFlags::Loopback),
        carrier: message.header.flags.contains(LinkFlags::LowerUp),
        ..LinkSummary::default()
    };
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name.clone_from(name),
            LinkAttribute::Controller(index) => link.controller = Some(*index),
            LinkAttribute::LinkInfo(items) => link.kind = kind_of(items),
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
    /// Whether the driver runs programs itself, and lets them redirect.
    pub native: bool,
    /// Whether the driver has AF_XDP without a copy.
    pub zero_copy: bool,
    /// Whether the driver runs programs on packets that span several buffers.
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

/// Reads one set of feature bits of an interface from the `netdev` family.
fn netdev_bits(index: u32, kind: u16) -> io::Result<u64> {
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;

    let reply = generic::request("netdev", DEV_GET, &attribute(IFINDEX, &index.to_ne_bytes()))?;
    let bits = Attributes(&reply).array(kind).ok_or_else(malformed_reply)?;
    Ok(u64::from_ne_bytes(bits))
}

/// Returns the kernel's names of the offloads that are on, such as `rx-lro`.
pub fn offloads(index: u32) -> io::Result<BTreeSet<String>> {
    const FEATURES_GET: u8 = 11;
    const HEADER: u16 = 1;
    const DEV_INDEX: u16 = 1;
    const ACTIVE: u16 = 4;
    const BITS: u16 = 3;
    const BIT: u16 = 1;
    const NAME: u16 = 2;

    let header = nested_attribute(HEADER, &attribute(DEV_INDEX, &index.to_ne_bytes()));
    let reply = generic::request("ethtool", FEATURES_GET, &header)?;
    let bits = Attributes(&reply).nested(ACTIVE).and_then(|active| active.nested(BITS)).ok_or_else(malformed_reply)?;
    Ok(bits.all(BIT).filter_map(|bit| Attributes(bit).text(NAME)).collect())
}

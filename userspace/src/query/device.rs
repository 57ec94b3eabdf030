//! What an interface and its driver can do. No question here needs privileges.

use std::collections::BTreeSet;
use std::io;

use crate::netlink::generic;
use crate::netlink::raw::{Attributes, attribute, malformed_reply, nested_attribute};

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
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const BASIC_AND_REDIRECT: u64 = 0b11;
    const XSK_ZEROCOPY: u64 = 1 << 3;
    const RX_SG: u64 = 1 << 5;

    let reply = generic::request("netdev", DEV_GET, &attribute(IFINDEX, &index.to_ne_bytes()))?;
    let bits = u64::from_ne_bytes(Attributes(&reply).array(XDP_FEATURES).ok_or_else(malformed_reply)?);
    let has = |mask| bits & mask == mask;
    Ok(XdpFeatures { native: has(BASIC_AND_REDIRECT), zero_copy: has(XSK_ZEROCOPY), multi_buffer: has(RX_SG) })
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

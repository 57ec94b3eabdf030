//! The deny and allow lists, as operators write them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::ensure;
use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use net64_abi::guard::Rule;
use net64_abi::packet::Ip;
use net64_abi::xdp::MAX_RULES;
use serde::{Deserialize, Serialize};

/// The most ranges on both lists together. One of the XDP program's rules is spare, because older kernels replace no entry
/// in a full map.
const MAX_RANGES: usize = MAX_RULES - 1;

/// The deny list and the allow list, as the settings give them. A range is on one of them at most.
pub type Lists = BTreeMap<Cidr, Listing>;

/// Fails if so many ranges are more than the XDP program can hold.
pub(crate) fn check_list_size(ranges: usize) -> anyhow::Result<()> {
    ensure!(ranges <= MAX_RANGES, "the lists can have {MAX_RANGES} ranges in all, not {ranges}");
    Ok(())
}

/// Which list a range is on. Where ranges overlap, the narrowest decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Listing {
    /// All of the range's packets are dropped.
    Deny,
    /// The range's packets are charged to no budget.
    Allow,
    /// The range is allowed, and charged like anybody else.
    AllowMetered,
}

impl Listing {
    /// Returns whether both are on the deny list, or both on the allow list.
    pub fn is_on_list_of(self, other: Self) -> bool {
        (self == Self::Deny) == (other == Self::Deny)
    }
}

impl From<Listing> for Rule {
    fn from(listing: Listing) -> Self {
        match listing {
            Listing::Deny => Self::Deny,
            Listing::Allow => Self::Exempt,
            Listing::AllowMetered => Self::Metered,
        }
    }
}

/// A range of addresses: `198.51.100.0/24`, `2001:db8::/32`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cidr(IpNet);

/// How many bits of a mapped IPv4 address come before it.
const MAPPED_BITS: u8 = 96;

impl Cidr {
    /// Returns the fewest ranges that have exactly the addresses from `first` to `last`. There are none if `last` comes
    /// first, or is of the other family.
    pub fn spanning(first: IpAddr, last: IpAddr) -> Vec<Self> {
        match (first.to_canonical(), last.to_canonical()) {
            (IpAddr::V4(first), IpAddr::V4(last)) => {
                Ipv4Subnets::new(first, last, 0).map(IpNet::V4).map(Self).collect()
            }
            (IpAddr::V6(first), IpAddr::V6(last)) => {
                Ipv6Subnets::new(first, last, 0).filter_map(|range| range.to_string().parse().ok()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Returns whether the range is of IPv4 addresses.
    pub fn is_ipv4(self) -> bool {
        matches!(self.0, IpNet::V4(_))
    }

    /// Returns whether an address is in the range.
    pub fn contains(self, ip: IpAddr) -> bool {
        self.0.contains(&ip)
    }

    /// Returns the range's first address. An IPv4 address is mapped into IPv6.
    pub(crate) fn prefix(self) -> Ip {
        self.0.network().into()
    }

    /// Returns the length of the [prefix](Self::prefix), among addresses of 128 bits.
    pub(crate) fn prefix_bits(self) -> u8 {
        match self.0 {
            IpNet::V4(range) => MAPPED_BITS + range.prefix_len(),
            IpNet::V6(range) => range.prefix_len(),
        }
    }
}

impl From<IpAddr> for Cidr {
    fn from(ip: IpAddr) -> Self {
        Self(ip.to_canonical().into())
    }
}

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse::<IpNet>());
        let range = range.map_err(|_| "give an address, or a range such as 198.51.100.0/24 or 2001:db8::/32")?;
        if range != range.trunc() {
            return Err(format!("it has bits past its prefix: give {} or {}", range.trunc(), range.addr()));
        }

        let unmapped = range.addr().to_canonical();
        let bits = range.prefix_len() - if unmapped == range.addr() { 0 } else { MAPPED_BITS };
        IpNet::new(unmapped, bits).map(Self).map_err(|error| error.to_string())
    }
}

impl TryFrom<String> for Cidr {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Cidr> for String {
    fn from(range: Cidr) -> Self {
        range.to_string()
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

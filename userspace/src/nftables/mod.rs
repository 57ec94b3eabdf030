//! Reading nftables: its chains, rules and sets, and the notifications of their changes. The rules of iptables-nft are
//! among them. Reading takes CAP_NET_ADMIN, and is about the calling thread's network namespace.
//!
//! The kernel keeps a rule as a program for a small register machine. Here it is a list of [`Step`]s, which say what
//! is compared with what. Only what Net64 needs to know is decoded, and all else is `Other`.

mod contents;
mod decode;
mod field;
mod message;
mod set;
mod step;
mod xtables;

use std::{fmt, io};

use rustix::net::netlink::NETFILTER;

use crate::netlink::Netlink;
use crate::netlink::raw::RawMessage;
pub(crate) use contents::active_tables;
pub use contents::{Chain, Hook, HookPoint, TableContents};
pub use field::{Field, IpVersion};
pub(crate) use message::Notification;
pub use set::{Element, Entry, Set, entries};
pub use step::{Action, Comparison, Key, Lookup, Operand, Step, Transform, Verdict};

/// The kind of packets that a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Family {
    /// IPv4 and IPv6.
    Inet = libc::NFPROTO_INET as u8,
    /// IPv4.
    Ip = libc::NFPROTO_IPV4 as u8,
    /// IPv6.
    Ip6 = libc::NFPROTO_IPV6 as u8,
    /// ARP.
    Arp = libc::NFPROTO_ARP as u8,
    /// All that passes a bridge.
    Bridge = libc::NFPROTO_BRIDGE as u8,
    /// All that an interface receives or sends.
    Netdev = libc::NFPROTO_NETDEV as u8,
}

impl Family {
    fn from_number(number: u8) -> Option<Self> {
        let all = [Self::Inet, Self::Ip, Self::Ip6, Self::Arp, Self::Bridge, Self::Netdev];
        all.into_iter().find(|&family| family as u8 == number)
    }

    /// Returns the IP version of all of this family's packets, if they have just one.
    pub fn ip_version(self) -> Option<IpVersion> {
        match self {
            Self::Ip => Some(IpVersion::V4),
            Self::Ip6 => Some(IpVersion::V6),
            _ => None,
        }
    }
}

/// Writes the family's name in `nft`.
impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What identifies a table. The names of chains and sets are unique within one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// The kind of packets that the table sees.
    pub family: Family,
    /// The table's name.
    pub name: String,
}

/// One rule of a chain.
#[derive(Clone, Debug)]
pub struct Rule {
    /// The table that the rule is in.
    pub table: Table,
    /// The name of the chain that the rule is in.
    pub chain: String,
    /// The number by which `nft --handle list ruleset` shows the rule.
    pub handle: u64,
    /// What the rule does to a packet, in order. It stops at the first test that fails.
    pub steps: Vec<Step>,
}

impl Table {
    /// Reads the table's rules, each chain's in order. Returns `None` if there are more than `limit`.
    pub fn rules(&self, limit: usize) -> io::Result<Option<Vec<Rule>>> {
        let messages = connect()?.dump_at_most(message::request(libc::NFT_MSG_GETRULE, self), limit)?;
        messages.map(|messages| message::parse_all(&messages, message::rule)).transpose()
    }

    /// Reads the table's sets and maps, without their elements.
    pub fn sets(&self) -> io::Result<Vec<Set>> {
        message::parse_all(&connect()?.dump(message::request(libc::NFT_MSG_GETSET, self))?, message::set)
    }
}

fn connect() -> io::Result<Netlink<RawMessage>> {
    Netlink::connect(Some(NETFILTER))
}

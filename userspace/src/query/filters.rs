//! The kernel's packet filters, which XDP comes before. Reading them takes privileges.

use std::collections::HashSet;
use std::{fs, io};

use rustix::net::{Protocol, netlink};

use crate::netlink::Netlink;
use crate::netlink::raw::{Attributes, RawMessage};

/// A netlink protocol that the kernel may have as a module.
struct Subsystem {
    protocol: Protocol,
    module: &'static str,
    /// A symbol that the kernel has if the module is built in.
    symbol: &'static str,
}

const NFTABLES: Subsystem =
    Subsystem { protocol: netlink::NETFILTER, module: "nf_tables", symbol: "nf_tables_getchain" };
const XFRM: Subsystem = Subsystem { protocol: netlink::XFRM, module: "xfrm_user", symbol: "xfrm_dump_policy" };

/// The message types, attribute kinds and values of nftables.
mod nft {
    pub const GET_CHAIN: u16 = 10 << 8 | 4;
    pub const GET_RULE: u16 = 10 << 8 | 7;

    pub const TABLE: u16 = 1;
    pub const RULE_CHAIN: u16 = 2;
    pub const CHAIN_NAME: u16 = 3;
    pub const CHAIN_HOOK: u16 = 4;
    pub const CHAIN_POLICY: u16 = 5;
    pub const HOOK_NUMBER: u16 = 1;

    pub const HOOK_FORWARD: u32 = 2;
    pub const POLICY_DROP: u32 = 0;
    pub const FAMILY_ARP: u8 = 3;

    /// The size of `struct nfgenmsg`, which comes before the attributes and starts with the protocol family.
    pub const HEADER_BYTES: usize = 4;
}

/// What identifies an nftables chain.
#[derive(PartialEq, Eq, Hash)]
struct ChainId {
    family: u8,
    table: String,
    name: String,
}

/// Lists the nftables chains, as `table/chain`, that see packets to or from this host and have rules or drop by
/// default. Rules made by `iptables-nft` are among them.
pub fn nftables_chains() -> io::Result<Vec<String>> {
    let all_families = [0; nft::HEADER_BYTES];
    let rules = dump_if_loaded(&NFTABLES, nft::GET_RULE, &all_families)?;
    let chains = dump_if_loaded(&NFTABLES, nft::GET_CHAIN, &all_families)?;

    let with_rules = rules.iter().filter_map(|rule| chain_id(rule, nft::RULE_CHAIN)).collect();
    Ok(chains.iter().filter_map(|chain| name_if_filtering(chain, &with_rules)).collect())
}

/// Returns the chain that a message is about. `name_kind` is the attribute that has the chain's name.
fn chain_id(message: &RawMessage, name_kind: u16) -> Option<ChainId> {
    let (header, attributes) = message.body.split_first_chunk::<{ nft::HEADER_BYTES }>()?;
    let attributes = Attributes(attributes);
    Some(ChainId { family: header[0], table: attributes.text(nft::TABLE)?, name: attributes.text(name_kind)? })
}

/// Returns a chain's `table/chain` if it can act on this host's own IP packets.
fn name_if_filtering(chain: &RawMessage, with_rules: &HashSet<ChainId>) -> Option<String> {
    let id = chain_id(chain, nft::CHAIN_NAME)?;
    let attributes = Attributes(chain.body.get(nft::HEADER_BYTES..)?);
    let hook = u32::from_be_bytes(attributes.nested(nft::CHAIN_HOOK)?.array(nft::HOOK_NUMBER)?);

    let sees_our_packets = hook != nft::HOOK_FORWARD && id.family != nft::FAMILY_ARP;
    let drops_by_default = attributes.array(nft::CHAIN_POLICY) == Some(nft::POLICY_DROP.to_be_bytes());
    let can_act = drops_by_default || with_rules.contains(&id);
    (sees_our_packets && can_act).then(|| format!("{}/{}", id.table, id.name))
}

/// Lists the tables of legacy iptables and ip6tables that are in use. They may have no rules.
pub fn legacy_tables() -> io::Result<Vec<String>> {
    let mut tables = Vec::new();
    for file in ["ip_tables_names", "ip6_tables_names"] {
        match fs::read_to_string(format!("/proc/thread-self/net/{file}")) {
            Ok(names) => tables.extend(names.lines().map(str::to_owned)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    tables.sort();
    tables.dedup();
    Ok(tables)
}

/// Counts the IPsec policies that apply to packets to or from this host, leaving out those of single sockets.
pub fn ipsec_policies() -> io::Result<usize> {
    const GET_POLICY: u16 = 0x15;
    /// The offset of the direction in `struct xfrm_userpolicy_info`. In is 0 and out is 1.
    const DIRECTION_AT: usize = 160;

    let policies = dump_if_loaded(&XFRM, GET_POLICY, &[])?;
    Ok(policies.iter().filter(|policy| matches!(policy.body.get(DIRECTION_AT), Some(0 | 1))).count())
}

/// Dumps one of a subsystem's tables. Asking would make the kernel load the module, and until something has, its
/// tables are empty, so a module that is not loaded is not asked.
fn dump_if_loaded(subsystem: &Subsystem, kind: u16, body: &[u8]) -> io::Result<Vec<RawMessage>> {
    let could_load = fs::exists("/proc/modules")? && !fs::exists(format!("/sys/module/{}", subsystem.module))?;
    // A built-in module shows only by its symbols.
    let lacks_symbol = |symbols: String| !symbols.is_empty() && !symbols.contains(subsystem.symbol);
    if could_load && fs::read_to_string("/proc/kallsyms").is_ok_and(lacks_symbol) {
        return Ok(Vec::new());
    }

    let request = RawMessage { kind, body: body.to_vec() };
    match Netlink::connect(Some(subsystem.protocol)).and_then(|mut netlink| netlink.dump(request)) {
        // The kernel was built without the subsystem.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(Vec::new()),
        outcome => outcome,
    }
}

//! The kernel's packet filters, which XDP comes before. Reading them takes privileges.

use std::collections::HashSet;
use std::{fs, io};

use rustix::net::{Protocol, netlink};

use super::wire;

/// The nftables chains, as `table/chain`, that see packets to or from this host and have rules or drop by default.
/// Rules made by `iptables-nft` are among them.
pub fn nftables_chains() -> io::Result<Vec<String>> {
    const GET_CHAIN: u16 = 10 << 8 | 4;
    const GET_RULE: u16 = 10 << 8 | 7;
    const TABLE: u16 = 1;
    const RULE_CHAIN: u16 = 2;
    const NAME: u16 = 3;
    const HOOK: u16 = 4;
    const POLICY: u16 = 5;
    const HOOK_NUMBER: u16 = 1;
    const FORWARD: u32 = 2;
    const DROP: u32 = 0;
    const ARP: u8 = 3;
    // Each message starts with its protocol family, in four bytes.
    let identity = |message: &[u8], chain| {
        let (&[family, ..], attributes) = message.split_first_chunk::<4>()?;
        Some((family, wire::text(attributes, TABLE)?, wire::text(attributes, chain)?))
    };
    let table = |kind| dump_if_loaded("nf_tables", "nf_tables_getchain", netlink::NETFILTER, kind, &[0; 4]);
    let with_rules: HashSet<_> = table(GET_RULE)?.iter().filter_map(|rule| identity(rule, RULE_CHAIN)).collect();
    let filtering = |message: &Vec<u8>| {
        let (chain, attributes) = (identity(message, NAME)?, message.get(4..)?);
        let hook = u32::from_be_bytes(wire::fixed(wire::find(attributes, HOOK)?, HOOK_NUMBER)?);
        let acts = with_rules.contains(&chain) || wire::fixed(attributes, POLICY) == Some(DROP.to_be_bytes());
        (acts && hook != FORWARD && chain.0 != ARP).then(|| format!("{}/{}", chain.1, chain.2))
    };
    Ok(table(GET_CHAIN)?.iter().filter_map(filtering).collect())
}

/// The tables of legacy iptables and ip6tables that are in use. They may have no rules.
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

/// How many IPsec policies apply to packets to or from this host, leaving out those of single sockets.
pub fn ipsec_policies() -> io::Result<usize> {
    const GET_POLICY: u16 = 0x15;
    /// In `struct xfrm_userpolicy_info`. In is 0 and out is 1.
    const DIRECTION_AT: usize = 160;
    let policies = dump_if_loaded("xfrm_user", "xfrm_dump_policy", netlink::XFRM, GET_POLICY, &[])?;
    Ok(policies.iter().filter(|policy| matches!(policy.get(DIRECTION_AT), Some(0 | 1))).count())
}

/// Asking would make the kernel load `module`, and until something has, its tables are empty. A built-in module
/// shows only by its symbols.
fn dump_if_loaded(module: &str, symbol: &str, protocol: Protocol, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let could_load = fs::exists("/proc/modules")? && !fs::exists(format!("/sys/module/{module}"))?;
    let is_absent = |symbols: String| !symbols.is_empty() && !symbols.contains(symbol);
    if could_load && fs::read_to_string("/proc/kallsyms").is_ok_and(is_absent) {
        return Ok(Vec::new());
    }
    match wire::dump(protocol, kind, body) {
        // The kernel was built without it.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(Vec::new()),
        outcome => outcome,
    }
}

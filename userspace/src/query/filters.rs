//! The kernel's packet filters. Reading them takes privileges.

use std::sync::OnceLock;
use std::{fs, io};

use rustix::net::netlink;

use crate::netlink::Netlink;
use crate::netlink::raw::RawMessage;
use crate::nftables::{self, TableContents};

/// A part of the kernel that may be a module.
struct Subsystem {
    module: &'static str,
    /// A symbol that the kernel has if the module is built in.
    symbol: &'static str,
    is_not_built_in: OnceLock<bool>,
}

static NFTABLES: Subsystem =
    Subsystem { module: "nf_tables", symbol: "nf_tables_getchain", is_not_built_in: OnceLock::new() };
static XFRM: Subsystem =
    Subsystem { module: "xfrm_user", symbol: "xfrm_dump_policy", is_not_built_in: OnceLock::new() };

/// Reads the tables of nftables that are in force. Those made by `iptables-nft` are among them.
pub fn nftables() -> io::Result<Vec<TableContents>> {
    read_if_loaded(&NFTABLES, nftables::active_tables)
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

    let request = RawMessage { kind: GET_POLICY, body: Vec::new() };
    let policies = read_if_loaded(&XFRM, || Netlink::connect(Some(netlink::XFRM))?.dump(request))?;
    Ok(policies.iter().filter(|policy| matches!(policy.body.get(DIRECTION_AT), Some(0 | 1))).count())
}

/// Calls `read` to list something of a subsystem's. Asking would make the kernel load the module, and until
/// something has, its tables are empty, so a module that is not loaded is not asked.
fn read_if_loaded<T>(subsystem: &Subsystem, read: impl FnOnce() -> io::Result<Vec<T>>) -> io::Result<Vec<T>> {
    let could_load = fs::exists("/proc/modules")? && !fs::exists(format!("/sys/module/{}", subsystem.module))?;
    // A built-in module shows only by its symbols. Listing those takes the kernel a hundred million instructions.
    let lacks_symbol = |symbols: String| !symbols.is_empty() && !symbols.contains(subsystem.symbol);
    let is_not_built_in = || fs::read_to_string("/proc/kallsyms").is_ok_and(lacks_symbol);
    if could_load && *subsystem.is_not_built_in.get_or_init(is_not_built_in) {
        return Ok(Vec::new());
    }

    match read() {
        // The kernel was built without the subsystem.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(Vec::new()),
        outcome => outcome,
    }
}

//! Findings that hold whatever the interface.

use net64_userspace::udp;

use super::facts::{Host, Probe, Seen, SocketBufferLimits};
use super::report::{Finding, Level, Topic};

/// A limit on open files that serves a large match host. Each node takes a descriptor for each loop, and each port one
/// for each address.
const ENOUGH_FILES: u64 = 4096;

pub fn findings(host: &Host) -> Vec<Finding> {
    let mut findings = vec![kernel(host), privileges(host), io_uring(host), socket_buffers(host), open_files(host)];
    findings.extend(firewall(host));
    findings.push(ipsec(host));
    findings
}

fn kernel(host: &Host) -> Finding {
    let topic = Topic("kernel");
    let kernel = &host.kernel;
    match &host.xdp {
        _ if !host.is_supported() => {
            topic.finding(Level::Warning, format!("Linux {kernel} is too old: install 6.1 or later"), "uname -r")
        }
        Probe::Missing(error) => topic.finding(
            Level::Warning,
            format!(
                "Linux {kernel} has no AF_XDP ({error}): install one with CONFIG_XDP_SOCKETS and CONFIG_BPF_SYSCALL"
            ),
            "grep -E 'XDP_SOCKETS|BPF_SYSCALL' /boot/config-$(uname -r)",
        ),
        _ => topic.finding(Level::Ok, format!("Linux {kernel}"), "uname -r"),
    }
}

fn privileges(host: &Host) -> Finding {
    let topic = Topic("privileges");
    if !host.missing_capabilities.is_empty() {
        let text = format!("XDP needs {}: use sudo, or grant them", host.missing_capabilities.join(", "));
        let grant = "sudo setcap cap_bpf,cap_net_admin,cap_net_raw,cap_ipc_lock,cap_perfmon+ep \"$(command -v net64)\"";
        topic.finding(Level::Warning, text, grant)
    } else if host.xdp == Probe::Denied {
        let text = "the capabilities are there, yet XDP is refused: run outside this user namespace or seccomp filter";
        topic.finding(Level::Warning, text, "grep Seccomp /proc/self/status; cat /proc/self/uid_map")
    } else {
        topic.finding(Level::Ok, "has the capabilities that XDP needs", "grep CapEff /proc/self/status")
    }
}

fn io_uring(host: &Host) -> Finding {
    let topic = Topic("io_uring");
    match &host.io_uring {
        Probe::Works => topic.finding(Level::Ok, "available", "sysctl kernel.io_uring_disabled"),
        Probe::Denied if host.io_uring_disabled > 0 => {
            topic.finding(Level::Note, "switched off by a sysctl", "sudo sysctl -w kernel.io_uring_disabled=0")
        }
        Probe::Denied => {
            let text = "refused, likely by a seccomp filter such as Docker's default: allow the io_uring_* calls";
            topic.finding(Level::Note, text, "grep Seccomp /proc/self/status")
        }
        Probe::Missing(error) => {
            let command = "grep CONFIG_IO_URING /boot/config-$(uname -r)";
            topic.finding(Level::Note, format!("not available: {error}"), command)
        }
    }
}

fn socket_buffers(host: &Host) -> Finding {
    let topic = Topic("buffers");
    let show = "sysctl net.core.rmem_max net.core.wmem_max";
    let wanted = udp::BUFFER_BYTES as u64;
    match &host.socket_buffer_bytes {
        _ if host.may_force_buffers => {
            topic.finding(Level::Ok, "rmem_max and wmem_max do not bind a router with CAP_NET_ADMIN", show)
        }
        Err(why) => topic.finding(Level::Unknown, format!("cannot see rmem_max and wmem_max: {why}"), show),
        Ok(SocketBufferLimits { read, write }) if *read.min(write) >= wanted => {
            topic.finding(Level::Ok, format!("rmem_max is {read} and wmem_max {write}"), show)
        }
        Ok(SocketBufferLimits { read, write }) => topic.finding(
            Level::Warning,
            format!("rmem_max is {read} and wmem_max {write}; under {wanted}, sockets drop bursts"),
            &format!("sudo sysctl -w net.core.rmem_max={} net.core.wmem_max={}", wanted.max(*read), wanted.max(*write)),
        ),
    }
}

fn open_files(host: &Host) -> Finding {
    let topic = Topic("open files");
    match host.open_files {
        Some(limit @ ..ENOUGH_FILES) => topic.finding(
            Level::Warning,
            format!("at most {limit}, which many nodes or ports can use up; under systemd, set LimitNOFILE"),
            "sudo prlimit --pid $$ --nofile=65536",
        ),
        Some(limit) => topic.finding(Level::Ok, format!("at most {limit}"), "ulimit -Hn"),
        None => topic.finding(Level::Ok, "no limit", "ulimit -Hn"),
    }
}

const FIREWALL: Topic = Topic("firewall");

fn firewall(host: &Host) -> Vec<Finding> {
    let nftables = bypassed_rules("nftables chains", &host.nftables_chains, Level::Warning, "sudo nft list ruleset");
    let legacy =
        bypassed_rules("legacy iptables tables", &host.legacy_tables, Level::Note, "sudo iptables-legacy-save");
    if nftables.is_none() && legacy.is_none() {
        return vec![FIREWALL.finding(Level::Ok, "no netfilter rules for XDP to bypass", "sudo nft list ruleset")];
    }
    nftables.into_iter().chain(legacy).collect()
}

/// Reports the chains or tables of one `kind`, unless there are none. `show` is the command that lists them.
fn bypassed_rules(kind: &str, names: &Seen<Vec<String>>, level: Level, show: &str) -> Option<Finding> {
    const NAMES_SHOWN: usize = 4;
    const BYPASS: &str = "which XDP bypasses: on game ports they neither filter nor translate, so filter upstream or \
                          use --backend socket";

    match names {
        Ok(names) if names.is_empty() => None,
        Ok(names) => {
            let (shown, rest) = names.split_at(names.len().min(NAMES_SHOWN));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            Some(FIREWALL.finding(level, format!("{kind} {}{more}, {BYPASS}", shown.join(", ")), show))
        }
        Err(why) => {
            Some(FIREWALL.finding(Level::Unknown, format!("cannot see {kind}, which XDP would bypass: {why}"), show))
        }
    }
}

fn ipsec(host: &Host) -> Finding {
    let (level, text) = match &host.ipsec_policies {
        Ok(0) => (Level::Ok, "no policy for XDP to bypass".to_owned()),
        Ok(count) => (
            Level::Warning,
            format!(
                "XDP bypasses all policies ({count}), in the clear both ways; if one covers a game port, use \
                 --backend socket"
            ),
        ),
        Err(why) => (Level::Unknown, format!("cannot see policies, which XDP would bypass: {why}")),
    };
    Topic("ipsec").finding(level, text, "sudo ip xfrm policy")
}

//! Findings that hold whatever the interface.

use net64_userspace::udp;

use super::facts::{Host, Probe, SocketBufferLimits};
use super::report::{Finding, Level, Topic};

/// A limit on open files that serves a large match host. Each node takes a descriptor for each loop, and each port one
/// for each address.
const ENOUGH_FILES: u64 = 4096;

pub fn findings(host: &Host) -> Vec<Finding> {
    let mut findings = vec![kernel(host), privileges(host), io_uring(host), socket_buffers(host), open_files(host)];
    findings.extend(sent_frames(host));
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
    let (why, command) = match &host.io_uring {
        Probe::Works => return topic.finding(Level::Ok, "available", "sysctl kernel.io_uring_disabled"),
        Probe::Denied if host.io_uring_disabled > 0 => {
            ("switched off by a sysctl".to_owned(), "sysctl kernel.io_uring_disabled")
        }
        Probe::Denied => {
            ("refused, likely by a seccomp filter such as Docker's".to_owned(), "grep Seccomp /proc/self/status")
        }
        Probe::Missing(error) => (format!("not available ({error})"), "grep CONFIG_IO_URING /boot/config-$(uname -r)"),
    };
    topic.finding(Level::Note, format!("{why}: only --backend io-uring needs it"), command)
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

/// The router takes the headers for a flow's replies from a frame that the kernel has sent and then shown it.
fn sent_frames(host: &Host) -> Option<Finding> {
    if host.shows_sent_frames {
        return None;
    }
    let topic = Topic("replies");
    // XDP works only for a process whose capabilities hold outside any user namespace, which is what the sysctl asks.
    Some(if host.xdp == Probe::Works && host.missing_capabilities.is_empty() {
        let text = "tstamp_allow_data is 0, which does not bind a router with CAP_NET_RAW";
        topic.finding(Level::Ok, text, "sysctl net.core.tstamp_allow_data")
    } else {
        let text =
            "tstamp_allow_data is 0, so replies can use XDP only if the router has CAP_NET_RAW on the host itself";
        topic.finding(Level::Note, text, "sudo sysctl -w net.core.tstamp_allow_data=1")
    })
}

fn ipsec(host: &Host) -> Finding {
    let (level, text) = match &host.ipsec_policies {
        Ok(0) => (Level::Ok, "no policy".to_owned()),
        Ok(count) => {
            (Level::Note, format!("flows that a policy encrypts take the kernel's slower path ({count} found)"))
        }
        Err(why) => (Level::Unknown, format!("cannot see policies: {why}")),
    };
    Topic("ipsec").finding(level, text, "sudo ip xfrm policy")
}

//! What can go wrong with the XDP program, and what an operator can do about it.

use std::error::Error;
use std::path::PathBuf;
use std::{io, iter};

use super::bpf_link::AttachMode;

/// Why a [`Program`](super::program::Program) could not do what was asked. Each message is one line, and includes its
/// cause.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say what each variant and field means")]
pub enum ProgramError {
    #[error("cannot load the XDP program: {0}; {advice}", advice = load_advice(.0))]
    Load(io::Error),
    #[error("cannot load the XDP program for 0 queues: an interface has at least one")]
    NoQueues,
    #[error(
        "cannot attach the XDP program to interface {ifindex} in {} mode: {cause}; {}",
        match mode { AttachMode::Native => "native", AttachMode::Generic => "generic" },
        attach_advice(cause, *mode)
    )]
    Attach { ifindex: u32, mode: AttachMode, cause: io::Error },
    #[error(
        "cannot run the XDP filter {path:?}: {cause}; it must be an XDP program of section `xdp`, not `xdp.frags`, that \
         is pinned there, as by `bpftool prog load FILE PATH`"
    )]
    Filter { path: PathBuf, cause: io::Error },
    #[error("at this MTU the running router's XDP program cannot run a filter: stop that router first")]
    FilterWithoutFrags,
    #[error("cannot steer queue {queue}: the XDP program was loaded for {queues} queues; load it again for more")]
    NoSuchQueue { queue: u32, queues: u32 },
    #[error("cannot steer queue {queue} to its socket: {cause}; it must be an AF_XDP socket with a receive ring")]
    Socket { queue: u32, cause: io::Error },
    #[error("cannot update the XDP program's {what}: {cause}; the process may be out of memory")]
    Update { what: &'static str, cause: io::Error },
}

impl ProgramError {
    /// Returns the kernel's error number, if it was the kernel that refused.
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Load(cause)
            | Self::Attach { cause, .. }
            | Self::Filter { cause, .. }
            | Self::Socket { cause, .. }
            | Self::Update { cause, .. } => cause.raw_os_error(),
            Self::NoQueues | Self::FilterWithoutFrags | Self::NoSuchQueue { .. } => None,
        }
    }
}

const PRIVILEGES_ADVICE: &str = "XDP needs CAP_BPF and CAP_NET_ADMIN outside any user namespace: use sudo, or grant \
                                 them, and CAP_PERFMON before Linux 6.12.5, with setcap or the container's --cap-add";

fn load_advice(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM) => PRIVILEGES_ADVICE,
        Some(libc::EACCES) => {
            "the verifier or a security module refused it: grant CAP_PERFMON, which Linux before 6.12.5 may ask for, \
             or look for a denial in `dmesg`"
        }
        Some(libc::ENOMEM) => "BPF maps count against the memory cgroup: raise its limit",
        _ => "it needs Linux 6.1 or later with CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS: check `uname -r`",
    }
}

fn attach_advice(cause: &io::Error, mode: AttachMode) -> &'static str {
    match (cause.raw_os_error(), mode) {
        (Some(libc::EPERM), _) => PRIVILEGES_ADVICE,
        (Some(libc::EBUSY | libc::EEXIST), _) => {
            "another XDP program is attached (`ip link show` names it): stop its owner, or detach it with \
             `bpftool link detach` if `bpftool link` lists it, and otherwise with `ip link set dev NAME xdp off`. \
             A filter can run with the router's program, by --xdp-filter. If `ip link` names none, see \
             `tcp-data-split` in `ethtool -g`"
        }
        (Some(libc::EOPNOTSUPP), AttachMode::Native) => {
            "the driver has no native XDP, or not with this MTU or these offloads"
        }
        (Some(libc::ERANGE), AttachMode::Native) => {
            "the MTU is too large for native XDP: lower it with `ip link set dev NAME mtu 1500`"
        }
        (Some(libc::ENOSPC | libc::ENOMEM), AttachMode::Native) => {
            "the driver lacks queues or memory for XDP: change the queue count with `ethtool -L`"
        }
        (_, AttachMode::Native) => {
            "the interface is gone, or its driver wants a smaller MTU or fewer queues: see `ip link show` and `dmesg`"
        }
        (_, AttachMode::Generic) => "the interface may be gone: see `ip link show`",
    }
}

/// Returns the system call's error beneath one of aya's, or else the first line of aya's message.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> io::Error {
    iter::successors(Some(error), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
        .map(io::Error::from_raw_os_error)
        .unwrap_or_else(|| io::Error::other(error.to_string().lines().next().unwrap_or_default()))
}

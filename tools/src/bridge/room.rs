//! How many sockets to the server the bridge may have.

use std::ops::RangeInclusive;

use rustix::process::{Resource, getrlimit};

/// The descriptors that are left for the SDK, which has those of two routers during a takeover.
const SPARE_DESCRIPTORS: u64 = 320;

/// Linux's default range of ephemeral ports.
const DEFAULT_PORTS: RangeInclusive<u16> = 32_768..=60_999;

/// The limits on a bridge's flows. Each flow takes a descriptor and an ephemeral port.
#[derive(Clone, Copy)]
pub struct Room {
    pub total: usize,
    /// The most flows that are not established. It leaves most of the ports to the host's other programs.
    pub unestablished: usize,
}

impl Room {
    pub fn of_this_process() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let descriptors = descriptors - SPARE_DESCRIPTORS.min(descriptors / 2);
        let ports = ephemeral_ports().len();
        let total = (ports - ports / 8).min(descriptors.try_into().unwrap_or(usize::MAX));
        Self { total, unestablished: ports.div_ceil(4).min(total) }
    }

    /// The most established flows. It leaves room in which newcomers can show what they are.
    pub fn established(self) -> usize {
        self.total - self.total.div_ceil(8)
    }
}

/// Returns the ports from which the kernel picks one for a socket that asks for none.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    match Vec::from_iter(range.split_whitespace().flat_map(str::parse))[..] {
        [first, last] if first <= last => first..=last,
        _ => DEFAULT_PORTS,
    }
}

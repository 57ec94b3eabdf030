//! What was seen of the host, as plain data.

use std::collections::BTreeSet;

use net64_router::{Config, Footprint, Plan, PortRange, Queues, Source};
use net64_userspace::ethtool::Channels;
use net64_userspace::nftables::TableContents;
use net64_userspace::query::device::XdpFeatures;
use net64_userspace::query::traffic_control::TrafficControl;
use rustix::thread::CapabilitySet;

use super::report::shell_word;

/// A fact, or why it could not be seen.
pub type Seen<T> = Result<T, String>;

/// CPUs by number.
pub type Cpus = BTreeSet<u32>;

/// How an attempt to use a kernel facility went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Works,
    Denied,
    /// The attempt failed for another reason, with this error.
    Missing(String),
}

#[derive(Clone, Debug)]
pub struct Host {
    /// The kernel's release, as `uname -r` gives it.
    pub kernel: String,
    /// The capabilities that XDP needs and this process lacks.
    pub missing_capabilities: Vec<&'static str>,
    /// Whether the process has CAP_IPC_LOCK, which lifts the limit on locked memory.
    pub may_lock: bool,
    /// Whether the process has CAP_NET_ADMIN, which lifts the limits on socket buffers.
    pub may_force_buffers: bool,
    /// How loading a program and opening an AF_XDP socket went.
    pub xdp: Probe,
    pub io_uring: Probe,
    /// The sysctl `kernel.io_uring_disabled`.
    pub io_uring_disabled: u64,
    /// The soft limit on locked memory; `None` is unlimited.
    pub memlock_bytes: Option<u64>,
    /// The hard limit on open files, to which the router raises its own.
    pub open_files: Option<u64>,
    pub socket_buffer_bytes: Seen<SocketBufferLimits>,
    /// The CPUs that this process may run on.
    pub cpus: Cpus,
    /// How many CPUs the process can keep busy, which a cgroup's quota may make fewer.
    pub cores: u32,
    /// The memory that the host has available, or that this process's cgroup has left if that is less.
    pub available_bytes: Option<u64>,
    /// The `--max-nodes` of the router that is foreseen. Its other settings are the defaults.
    pub max_nodes: u16,
    /// The sysctl `net.core.tstamp_allow_data`, without which only CAP_NET_RAW gets a sent frame back from the kernel.
    pub shows_sent_frames: bool,
    pub ipsec_policies: Seen<usize>,
}

/// The host's firewall, and the ports whose packets are of interest.
#[derive(Clone, Debug)]
pub struct Firewall {
    pub ports: Vec<PortRange>,
    pub nftables: Seen<Vec<TableContents>>,
    pub legacy_tables: Seen<Vec<String>>,
}

/// The largest socket buffers that a process without CAP_NET_ADMIN gets.
#[derive(Clone, Copy, Debug)]
pub struct SocketBufferLimits {
    /// The sysctl `net.core.rmem_max`.
    pub read: u64,
    /// The sysctl `net.core.wmem_max`.
    pub write: u64,
}

/// Whether a kernel's release is at least the version `least`. A release that cannot be read is taken to be.
fn is_at_least(kernel: &str, least: &[u32]) -> bool {
    let numbers = kernel.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    let version: Option<Vec<u32>> = numbers.take(least.len()).collect();
    version.is_none_or(|version| version.as_slice() >= least)
}

/// Returns the capabilities that XDP needs on this kernel, and that are not among those `held`.
pub fn missing_capabilities(kernel: &str, held: CapabilitySet) -> Vec<&'static str> {
    let mut needed = vec![
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
    ];
    // From 6.12.5 on, the verifier lets any loader store a narrow value over a spilled register.
    if !is_at_least(kernel, &[6, 12, 5]) {
        needed.push(("CAP_PERFMON", CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN));
    }
    needed.into_iter().filter(|(_, any)| !held.intersects(*any)).map(|(name, _)| name).collect()
}

impl Host {
    /// Whether the kernel is one that Net64 supports.
    pub fn is_supported(&self) -> bool {
        is_at_least(&self.kernel, &[6, 1])
    }

    /// Returns how many receive loops the router would run for this many XDP queues, if it has the memory.
    pub fn loops(&self, queues: u32) -> u32 {
        Plan::new(&self.config(), Source::Queues(Queues::of_count(queues.max(1))), self.cores).sizes.loops
    }

    /// Returns the memory of the router with XDP on `device`, or why it would not fit.
    pub fn footprint(&self, device: &Device) -> Result<Footprint, String> {
        let source = Source::Queues(device.all_queues());
        let fitting = Plan::fitting(&self.config(), source, self.cores, self.available_bytes);
        fitting.map(|(plan, layout)| plan.footprint(&layout)).map_err(|error| error.to_string())
    }

    fn config(&self) -> Config {
        Config { max_nodes: self.max_nodes, ..Config::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub index: u32,
    pub driver: Seen<String>,
    /// The kind of a virtual interface, such as `veth` or `bridge`. Hardware has none.
    pub kind: Option<String>,
    /// The bridge or bond of which the interface is a port.
    pub controller: Option<String>,
    pub ethernet: bool,
    pub up: bool,
    pub carrier: bool,
    pub has_address: bool,
    pub mtu: u32,
    pub xdp_program: Option<u32>,
    /// Whether a running router serves the interface with XDP, so that the program is its own.
    pub has_router: bool,
    /// What the driver advertises; `None` before Linux 6.3.
    pub advertised: Option<XdpFeatures>,
    /// The numbers of queues; `None` if the driver does not say.
    pub channels: Option<Channels>,
    /// The length of each of the NIC's own receive rings, if the driver says.
    pub rx_ring: Option<u32>,
    /// Whether a datagram's ports have a part in the choice of its queue, if the driver says.
    pub hashes_udp_ports: Option<bool>,
    /// The devices that get native XDP for a bond or a VLAN.
    pub beneath: Vec<Device>,
    /// Why the interface gets generic XDP whatever its driver can do.
    pub why_not_native: Option<String>,
    /// The offloads that are on.
    pub offloads: Seen<BTreeSet<String>>,
    pub traffic_control: Seen<TrafficControl>,
    /// The feature bits that a virtio device and its driver have agreed on.
    pub virtio_features: Option<u64>,
    /// Where the NIC sits in the machine; `None` if no hardware is behind the interface.
    pub placement: Seen<Option<Placement>>,
}

impl Device {
    /// Returns the interface's name as one word of a shell command.
    pub fn shell_name(&self) -> String {
        shell_word(&self.name)
    }

    /// Returns how many queues receive.
    pub fn queues(&self) -> u32 {
        self.channels.unwrap_or_default().rx_queues()
    }

    /// Returns the devices that would get a native program.
    pub fn wires(&self) -> &[Self] {
        if self.beneath.is_empty() { std::slice::from_ref(self) } else { &self.beneath }
    }

    /// Returns the name of the interface or of a device beneath it that has an XDP program, and that program's id.
    pub fn other_program(&self) -> Option<(&str, u32)> {
        let mut devices = [self].into_iter().chain(&self.beneath).filter(|_| !self.has_router);
        devices.find_map(|device| Some((device.name.as_str(), device.xdp_program?)))
    }

    /// Returns the queues of all of the [`wires`](Self::wires).
    fn all_queues(&self) -> Queues {
        let of_one = |wire: &Self| {
            let channels = wire.channels.unwrap_or_default();
            let nic_ring = wire.kind.is_none().then(|| wire.rx_ring.unwrap_or(0));
            Queues { wires: 1, receiving: channels.rx_queues(), sending: channels.tx_queues(), nic_ring }
        };
        self.wires().iter().map(of_one).reduce(Queues::with).unwrap_or(Queues::of_count(1))
    }

    pub fn driver(&self) -> &str {
        self.driver.as_deref().unwrap_or("the driver")
    }

    pub fn has_offload(&self, name: &str) -> bool {
        self.offloads.as_ref().is_ok_and(|on| on.contains(name))
    }
}

/// Where a NIC sits in the machine.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The NIC's NUMA node; `None` if the machine does not say.
    pub node: Option<NumaNode>,
    /// The interrupts of the NIC's receive queues.
    pub irqs: Vec<Irq>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumaNode {
    pub number: u32,
    pub cpus: Cpus,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Irq {
    pub number: u32,
    /// The CPUs that take the interrupt.
    pub cpus: Cpus,
}

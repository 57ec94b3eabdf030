//! Loads the XDP program and keeps its maps.
//!
//! The program's source is in `ebpf/`, and `cargo xtask ebpf` builds the object that is embedded here.

use std::collections::BTreeMap;
use std::error::Error;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::{fmt, io};

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, Map, MapData, MapError, PerCpuArray, PerCpuHashMap, PerCpuValues, XskMap};
use aya::programs::{ProgramFd, Xdp};
use aya::util::nr_cpus;
use aya::{Ebpf, EbpfLoader};
use net64_abi::guard::{Refusal, Rule};
use net64_abi::packet::Ip;
use net64_abi::xdp::{
    RULE_KEY_BITS, RuleKey, RuleValue, Wiring, address_key, interface_word, name, port_bit, rule_key,
};

pub use super::bpf_link::AttachMode;
use super::bpf_link::{self, BpfLink};
pub use super::error::ProgramError;
use super::error::root_cause;
use crate::interface::Interface;
use crate::words::SharedWords;

static OBJECT: &[u8] = aya::include_bytes_aligned!("program.o");

/// Every driver fits a frame of this MTU in one buffer.
const STANDARD_MTU: u32 = 1500;

const WIRING_WORDS: usize = size_of::<Wiring>() / size_of::<u32>();

/// The XDP program, loaded into the kernel with maps of its own.
///
/// It redirects nothing until it is attached and has a socket, a port and a session with a lease. Dropping it detaches it, and so
/// does the death of the process.
pub struct Program {
    /// The program's attachments, by the index of their device. All are in the same mode.
    links: BTreeMap<u32, (BpfLink, Attachment)>,
    /// The copy of the program that takes frames of one buffer.
    plain: ProgramFd,
    /// The copy of the program that takes frames of several buffers. Both copies use the same maps.
    frags: ProgramFd,
    /// Where `plain` and `frags` find the operator's filter. The kernel empties such a map when it is closed.
    filters: [MapData; 2],
    /// Whether `frags` may be attached, which it may not if it cannot run the operator's filter.
    allows_frags: bool,
    /// The mode of the latest attachment.
    mode: AttachMode,
    wiring: Array<MapData, [u32; WIRING_WORDS]>,
    interface: Array<MapData, u64>,
    sockets: XskMap<MapData>,
    ports: Array<MapData, u64>,
    guard: MapData,
    guard_lines: u32,
    rules: LpmTrie<MapData, RuleKey, RuleValue>,
    drops: PerCpuArray<MapData, u64>,
    port_drops: PerCpuHashMap<MapData, u64, u64>,
    unreadable: PerCpuArray<MapData, u64>,
}

/// How a program is attached, for another process that is to put its own in its place.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs)]
pub struct Attachment {
    pub mode: AttachMode,
    pub uses_frags: bool,
}

impl Program {
    /// Loads the program for an interface with `queues` receive queues. It leaves frames of more than `max_frame_len`
    /// bytes, counted from the Ethernet header, to the kernel. Its guard gets `guard_lines` of memory, and lets
    /// everything pass until that is written.
    ///
    /// Needs Linux 6.1, CAP_BPF and CAP_NET_ADMIN, and may need CAP_PERFMON before Linux 6.12.5.
    pub fn load(queues: u32, max_frame_len: u32, guard_lines: u32) -> Result<Self, ProgramError> {
        if queues == 0 {
            return Err(ProgramError::NoQueues);
        }

        let program = Self::load_object(queues, max_frame_len, guard_lines);
        // aya parses all of the kernel's types, even when it is told to use none.
        crate::sys::return_free_heap();
        program.map_err(|error| ProgramError::Load(root_cause(&*error)))
    }

    fn load_object(queues: u32, max_frame_len: u32, guard_lines: u32) -> Result<Self, Box<dyn Error>> {
        let tick_ns = rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse).tv_nsec as u32;
        let mut object = EbpfLoader::new()
            .btf(None)
            .map_max_entries(name::SOCKETS, queues)
            .map_max_entries(name::GUARD, guard_lines)
            .override_global(name::MAX_FRAME_LEN, &max_frame_len, true)
            .override_global(name::TICK_NS, &tick_ns, true)
            .load(OBJECT)?;

        let plain = load_program(&mut object, name::PROGRAM)?;
        let frags = load_program(&mut object, name::FRAGS_PROGRAM)?;
        let [Some(Map::Array(guard)), Some(Map::ProgramArray(plain_filter)), Some(Map::ProgramArray(frags_filter))] =
            [name::GUARD, name::FILTER, name::FRAGS_FILTER].map(|name| object.take_map(name))
        else {
            return Err("the object lacks its guard or its filters".into());
        };
        Ok(Self {
            links: BTreeMap::new(),
            plain,
            frags,
            filters: [plain_filter, frags_filter],
            allows_frags: true,
            mode: AttachMode::Native,
            wiring: take_map(&mut object, name::WIRING)?,
            interface: take_map(&mut object, name::INTERFACE)?,
            sockets: take_map(&mut object, name::SOCKETS)?,
            ports: take_map(&mut object, name::PORTS)?,
            guard,
            guard_lines,
            rules: take_map(&mut object, name::RULES)?,
            drops: take_map(&mut object, name::DROPS)?,
            port_drops: take_map(&mut object, name::PORT_DROPS)?,
            unreadable: take_map(&mut object, name::UNREADABLE)?,
        })
    }

    /// Has the XDP program that is pinned at `path` decide on every frame that this one leaves to the kernel. Call it
    /// before attaching.
    pub fn chain_to(&mut self, path: &Path) -> Result<(), ProgramError> {
        let refused = |cause| ProgramError::Filter { path: path.to_owned(), cause };
        let filter = bpf_link::open_pinned(path).map_err(refused)?;
        let [plain, frags] = self.filters.each_ref().map(|map| bpf_link::set_program(map.fd().as_fd(), filter.as_fd()));
        // A program can call only one that agrees with it about frags, and generic mode needs the plain copy.
        self.allows_frags = frags.is_ok();
        plain.map_err(refused)
    }

    /// Attaches to a device of the calling thread's network namespace. That ends any earlier attachment to that device,
    /// and any in the other mode. It never displaces another program, and never falls back to the other mode. The first
    /// device gives the program its MAC address.
    ///
    /// If the driver refuses the MTU, it is offered the frags-aware copy of the program. That is never the first offer,
    /// because some drivers refuse such a program at any MTU.
    pub fn attach(&mut self, ifindex: u32, mode: AttachMode) -> Result<(), ProgramError> {
        self.links.retain(|&device, (_, how)| device != ifindex && how.mode == mode);
        self.mode = mode;
        let interface = find_interface(ifindex);
        let (mac, mtu) = interface.as_ref().map_or((None, 0), |interface| (interface.mac, interface.mtu));
        if self.links.is_empty() {
            self.set_mac(mac.unwrap_or_default())?;
        }

        let refused = |cause| ProgramError::Attach { ifindex, mode, cause };
        let link = self.create_link(ifindex, mode, mtu).map_err(refused)?;
        // Without the interface's MAC address, the program would steer nothing.
        interface.map_err(refused)?;
        self.links.insert(ifindex, link);
        Ok(())
    }

    /// Attaches the plain copy of the program, or the frags-aware one if the driver seems to have refused the MTU.
    fn create_link(&self, ifindex: u32, mode: AttachMode, mtu: u32) -> io::Result<(BpfLink, Attachment)> {
        let create = |uses_frags| {
            let how = Attachment { mode, uses_frags };
            BpfLink::create(self.copy_for(how), ifindex, mode).map(|link| (link, how))
        };
        let plain_error = match create(false) {
            Err(error) if mode == AttachMode::Native && self.allows_frags && may_be_the_mtu(&error, mtu) => error,
            outcome => return outcome,
        };
        match create(true) {
            // A driver that knows nothing of frags gave the better reason the first time.
            Err(error) if may_be_the_mtu(&error, mtu) => Err(plain_error),
            outcome => outcome,
        }
    }

    fn copy_for(&self, how: Attachment) -> BorrowedFd<'_> {
        if how.uses_frags { self.frags.as_fd() } else { self.plain.as_fd() }
    }

    /// Returns each device that the program is attached to, and the link by which it is.
    pub fn links(&self) -> impl Iterator<Item = (u32, BorrowedFd<'_>, Attachment)> {
        self.links.iter().map(|(&ifindex, (link, how))| (ifindex, link.as_fd(), *how))
    }

    /// Whether the program is attached to this device.
    pub fn is_on(&self, ifindex: u32) -> bool {
        self.links.contains_key(&ifindex)
    }

    /// Takes a share in another process's link, whose program goes on running until [`replace_program`](Self::replace_program).
    pub fn adopt_link(&mut self, ifindex: u32, link: OwnedFd, how: Attachment) -> Result<(), ProgramError> {
        if how.uses_frags && !self.allows_frags {
            return Err(ProgramError::FilterWithoutFrags);
        }
        self.links.insert(ifindex, (BpfLink::shared(link), how));
        self.mode = how.mode;
        Ok(())
    }

    /// Says whether another process has a share in the links. If so, dropping this program leaves them attached.
    pub fn share_links(&mut self, shared: bool) {
        for (link, _) in self.links.values_mut() {
            link.set_shared(shared);
        }
    }

    /// Makes this the program that its links run. No packet misses both.
    pub fn replace_program(&self) -> Result<(), ProgramError> {
        let outcome = self.links.values().try_for_each(|(link, how)| link.replace_program(self.copy_for(*how)));
        outcome.map_err(|cause| ProgramError::Update { what: "link", cause })
    }

    /// Tells the program which devices carry the interface's frames now.
    pub fn set_wiring(&mut self, Wiring { vlan, queues_per_wire, devices }: Wiring) -> Result<(), ProgramError> {
        let mut words = [vlan; WIRING_WORDS];
        words[1] = queues_per_wire;
        words[2..].copy_from_slice(&devices);
        self.wiring.set(0, words, 0).map_err(|error| ProgramError::Update { what: "wires", cause: root_cause(&error) })
    }

    /// Maps the memory of the program's [guard](net64_abi::guard).
    pub fn guard(&self) -> Result<SharedWords, ProgramError> {
        SharedWords::map(self.guard.fd(), 8 * self.guard_lines as usize)
            .map_err(|cause| ProgramError::Update { what: "guard", cause })
    }

    /// Sets or removes the rule for what the sources that have the first `bits` of `prefix` send to `port`, which may be
    /// [`EVERY_PORT`](net64_abi::xdp::EVERY_PORT).
    pub fn set_rule(&mut self, prefix: Ip, bits: u8, port: u16, rule: Option<Rule>) -> Result<(), ProgramError> {
        let key_bits = RULE_KEY_BITS - u128::BITS + u32::from(bits);
        let key = Key::new(key_bits, rule_key(address_key(prefix.to_bits()), port));
        let outcome = match rule {
            Some(rule) => self.rules.insert(&key, [rule as u8, bits], 0),
            None => self.rules.remove(&key),
        };
        outcome.map_err(|error| ProgramError::Update { what: "lists", cause: root_cause(&error) })
    }

    /// Returns how many packets the guard has dropped for this reason.
    pub fn drops(&self, reason: Refusal) -> u64 {
        self.drops.get(&(reason as u32), 0).map_or(0, |by_cpu| by_cpu.iter().sum())
    }

    /// Returns how many packets for this port the guard has dropped, since the port was last [set](Self::set_port).
    pub fn drops_at(&self, port: u16) -> u64 {
        self.port_drops.get(&port.into(), 0).map_or(0, |by_cpu| by_cpu.iter().sum())
    }

    /// Returns how many frames the driver has presented with their headers outside the first buffer.
    pub fn unreadable_frames(&self) -> u64 {
        self.unreadable.get(&0, 0).map_or(0, |by_cpu| by_cpu.iter().sum())
    }

    /// Redirects only the frames that are sent to `mac`. [`Program::attach`] sets the interface's own address, so this
    /// is for when that changes.
    pub fn set_mac(&mut self, mac: [u8; 6]) -> Result<(), ProgramError> {
        self.interface
            .set(0, interface_word(mac, self.mode == AttachMode::Generic), 0)
            .map_err(|error| ProgramError::Update { what: "MAC address", cause: root_cause(&error) })
    }

    /// Gives all traffic back to the kernel on the devices that are not `wanted`, and forgets those that have been removed,
    /// even if another now has the same index. The maps keep their contents.
    pub fn detach_unless(&mut self, wanted: impl Fn(u32) -> bool) {
        self.links.retain(|&ifindex, (link, _)| wanted(ifindex) && !link.has_lost_device());
    }

    /// Redirects the frames of `queue` to `socket`, an AF_XDP socket bound to that queue. The kernel empties the entry
    /// when the socket is closed.
    pub fn set_socket(&mut self, queue: u32, socket: BorrowedFd<'_>) -> Result<(), ProgramError> {
        let queues = self.sockets.len();
        if queue >= queues {
            return Err(ProgramError::NoSuchQueue { queue, queues });
        }
        self.sockets.set(queue, socket, 0).map_err(|error| ProgramError::Socket { queue, cause: root_cause(&error) })
    }

    /// Leaves the frames of `queue` to the kernel.
    pub fn unset_socket(&mut self, queue: u32) {
        // It fails only for a queue that cannot have a socket.
        _ = self.sockets.unset(queue);
    }

    /// Starts or stops redirecting datagrams for `port`.
    pub fn set_port(&mut self, port: u16, served: bool) -> Result<(), ProgramError> {
        // A port that cannot be counted apart is served all the same.
        _ = self.port_drops.remove(&port.into());
        if served && let Some(zeros) = nr_cpus().ok().and_then(|cpus| PerCpuValues::try_from(vec![0; cpus]).ok()) {
            _ = self.port_drops.insert(u64::from(port), zeros, 0);
        }

        let (index, mask) = port_bit(port);
        self.ports
            .get(&index, 0)
            .and_then(|word| self.ports.set(index, if served { word | mask } else { word & !mask }, 0))
            .map_err(|error| ProgramError::Update { what: "ports", cause: root_cause(&error) })
    }
}

/// The descriptor of the copy in use, by which the kernel can be asked about it or made to run it on a test frame.
impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.links.values().next().map_or(self.plain.as_fd(), |(_, how)| self.copy_for(*how))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("fd", &self.as_fd()).field("links", &self.links).finish_non_exhaustive()
    }
}

fn load_program(object: &mut Ebpf, name: &str) -> Result<ProgramFd, Box<dyn Error>> {
    let program: &mut Xdp =
        object.program_mut(name).ok_or_else(|| format!("the object has no program {name}"))?.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
}

fn find_interface(ifindex: u32) -> io::Result<Interface> {
    let name = rustix::net::netdevice::index_to_name(UnixDatagram::unbound()?, ifindex)?;
    Interface::by_name(&name).map_err(|error| root_cause(&error))
}

/// Whether a driver's refusal may be about too large an MTU, for which drivers do not agree on an error. veth's is
/// ERANGE, and is about its peer's MTU.
fn may_be_the_mtu(refusal: &io::Error, mtu: u32) -> bool {
    match refusal.raw_os_error() {
        Some(libc::ERANGE) => true,
        Some(libc::EINVAL | libc::EOPNOTSUPP) => mtu > STANDARD_MTU,
        _ => false,
    }
}

fn take_map<M: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> Result<M, Box<dyn Error>> {
    Ok(object.take_map(name).ok_or_else(|| format!("the object has no map {name}"))?.try_into()?)
}

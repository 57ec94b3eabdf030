//! Loads the XDP program and keeps its maps.
//!
//! The program's source is in `ebpf/`, and `cargo xtask ebpf` builds the object that is embedded here.

use std::error::Error;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::{fmt, io};

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, Map, MapData, MapError, PerCpuArray, XskMap};
use aya::programs::{ProgramFd, Xdp};
use aya::{Ebpf, EbpfLoader};
use net64_abi::guard::{Refusal, Rule};
use net64_abi::packet::Ip;
use net64_abi::xdp::{RULE_KEY_BITS, RuleKey, RuleValue, address_key, interface_word, name, port_bit, rule_key};

pub use super::bpf_link::AttachMode;
use super::bpf_link::BpfLink;
pub use super::error::ProgramError;
use super::error::root_cause;
use crate::interface::Interface;
use crate::words::SharedWords;

static OBJECT: &[u8] = aya::include_bytes_aligned!("program.o");

/// Every driver fits a frame of this MTU in one buffer.
const STANDARD_MTU: u32 = 1500;

/// The XDP program, loaded into the kernel with maps of its own.
///
/// It redirects nothing until it is attached and has a socket, a port and a session with a lease. Dropping it detaches it, and so
/// does the death of the process.
pub struct Program {
    link: Option<BpfLink>,
    /// The copy of the program that takes frames of one buffer.
    plain: ProgramFd,
    /// The copy of the program that takes frames of several buffers. Both copies use the same maps.
    frags: ProgramFd,
    /// Whether the latest attachment was of `frags`.
    uses_frags: bool,
    /// The mode of the latest attachment.
    mode: AttachMode,
    interface: Array<MapData, u64>,
    sockets: XskMap<MapData>,
    ports: Array<MapData, u64>,
    guard: MapData,
    guard_lines: u32,
    rules: LpmTrie<MapData, RuleKey, RuleValue>,
    drops: PerCpuArray<MapData, u64>,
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
        let mut object = EbpfLoader::new()
            .btf(None)
            .map_max_entries(name::SOCKETS, queues)
            .map_max_entries(name::GUARD, guard_lines)
            .override_global(name::MAX_FRAME_LEN, &max_frame_len, true)
            .load(OBJECT)?;

        let plain = load_program(&mut object, name::PROGRAM)?;
        let frags = load_program(&mut object, name::FRAGS_PROGRAM)?;
        let Some(Map::Array(guard)) = object.take_map(name::GUARD) else {
            return Err("the object has no guard".into());
        };
        Ok(Self {
            link: None,
            plain,
            frags,
            uses_frags: false,
            mode: AttachMode::Native,
            interface: take_map(&mut object, name::INTERFACE)?,
            sockets: take_map(&mut object, name::SOCKETS)?,
            ports: take_map(&mut object, name::PORTS)?,
            guard,
            guard_lines,
            rules: take_map(&mut object, name::RULES)?,
            drops: take_map(&mut object, name::DROPS)?,
        })
    }

    /// Attaches to an interface of the calling thread's network namespace, after ending any earlier attachment of this
    /// program. It never displaces another program, and never falls back to the other mode.
    ///
    /// If the driver refuses the MTU, it is offered the frags-aware copy of the program. That is never the first offer,
    /// because some drivers refuse such a program at any MTU.
    pub fn attach(&mut self, ifindex: u32, mode: AttachMode) -> Result<(), ProgramError> {
        self.detach();
        self.mode = mode;
        let interface = find_interface(ifindex);
        let (mac, mtu) = interface.as_ref().map_or((None, 0), |interface| (interface.mac, interface.mtu));
        self.set_mac(mac.unwrap_or_default())?;

        let refused = |cause| ProgramError::Attach { ifindex, mode, cause };
        let link = self.create_link(ifindex, mode, mtu).map_err(refused)?;
        // Without the interface's MAC address, the program would steer nothing.
        interface.map_err(refused)?;
        self.link = Some(link);
        Ok(())
    }

    /// Attaches the plain copy of the program, or the frags-aware one if the driver seems to have refused the MTU.
    fn create_link(&mut self, ifindex: u32, mode: AttachMode, mtu: u32) -> io::Result<BpfLink> {
        self.uses_frags = false;
        let plain_error = match BpfLink::create(self.plain.as_fd(), ifindex, mode) {
            Err(error) if mode == AttachMode::Native && may_be_the_mtu(&error, mtu) => error,
            outcome => return outcome,
        };

        self.uses_frags = true;
        match BpfLink::create(self.frags.as_fd(), ifindex, mode) {
            // A driver that knows nothing of frags gave the better reason the first time.
            Err(error) if may_be_the_mtu(&error, mtu) => Err(plain_error),
            outcome => outcome,
        }
    }

    /// Returns the link by which the program is attached, if it is.
    pub fn link(&self) -> Option<(BorrowedFd<'_>, Attachment)> {
        Some((self.link.as_ref()?.as_fd(), Attachment { mode: self.mode, uses_frags: self.uses_frags }))
    }

    /// Takes a share in another process's link, whose program goes on running until [`replace_program`](Self::replace_program).
    pub fn adopt_link(&mut self, link: OwnedFd, how: Attachment, mac: [u8; 6]) -> Result<(), ProgramError> {
        self.link = Some(BpfLink::shared(link));
        self.mode = how.mode;
        self.uses_frags = how.uses_frags;
        self.set_mac(mac)
    }

    /// Says whether another process has a share in the link. If so, dropping this program leaves the link attached.
    pub fn share_link(&mut self, shared: bool) {
        if let Some(link) = &mut self.link {
            link.set_shared(shared);
        }
    }

    /// Makes this the program that its link runs. No packet misses both, and the driver does not reset.
    pub fn replace_program(&self) -> Result<(), ProgramError> {
        let Some(link) = &self.link else { return Ok(()) };
        link.replace_program(self.as_fd()).map_err(|cause| ProgramError::Update { what: "link", cause })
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

    /// Redirects only the frames that are sent to `mac`. [`Program::attach`] sets the interface's own address, so this
    /// is for when that changes.
    pub fn set_mac(&mut self, mac: [u8; 6]) -> Result<(), ProgramError> {
        self.interface
            .set(0, interface_word(mac, self.mode == AttachMode::Generic), 0)
            .map_err(|error| ProgramError::Update { what: "MAC address", cause: root_cause(&error) })
    }

    /// Whether the device that the program was attached to has been removed, even if another now has its index.
    pub fn has_lost_device(&self) -> bool {
        self.link.as_ref().is_some_and(BpfLink::has_lost_device)
    }

    /// Gives all of the interface's traffic back to the kernel. The maps keep their contents.
    pub fn detach(&mut self) {
        self.link = None;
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
        if self.uses_frags { self.frags.as_fd() } else { self.plain.as_fd() }
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("fd", &self.as_fd()).field("link", &self.link).finish_non_exhaustive()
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

//! What the loader tells the program. [`crate::abi::name`] describes each symbol.

use aya_ebpf::Global;
use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::btf_maps::{Array, ProgramArray, XskMap};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::XdpContext;

use crate::abi::{GENERIC, MAX_WIRES, PORT_WORDS, Wiring, interface_word, port_bit};

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
static MAX_FRAME_LEN: Global<u32> = Global::new(0);

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
static TICK_NS: Global<u32> = Global::new(0);

// Every frame reads these two. To the loader each section is an array of one value, and the program needs no lookup.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
#[unsafe(link_section = ".data.interface")]
static mut INTERFACE: u64 = 0;

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
#[unsafe(link_section = ".data.wiring")]
static mut WIRING: Wiring = Wiring { vlan: 0, queues_per_wire: 0, devices: [0; MAX_WIRES] };

#[btf_map]
static SOCKETS: XskMap<1> = XskMap::new();

#[btf_map]
static PORTS: Array<u64, PORT_WORDS> = Array::new();

#[btf_map]
pub static FILTER: ProgramArray<1> = ProgramArray::new();

#[btf_map]
pub static FRAGS_FILTER: ProgramArray<1> = ProgramArray::new();

/// How a frame of the interface's has come.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// The number of the receive queue, among those of all wires.
    pub queue: u32,
    /// The id of the VLAN whose tag the frame must have, or zero.
    pub vlan: u32,
}

impl Arrival {
    /// Returns `None` if the frame's device does not carry the interface's frames now, as a bond's backup does not.
    #[inline(always)]
    pub fn of(context: &XdpContext) -> Option<Self> {
        let Wiring { vlan, queues_per_wire, devices } = wiring();
        let mut queue = context.rx_queue_index();
        if *queues_per_wire != 0 {
            let device = context.ingress_ifindex() as u32;
            let wire = (0..MAX_WIRES).find(|&wire| devices[wire] == device)?;
            if queue >= *queues_per_wire {
                return None;
            }
            queue += wire as u32 * *queues_per_wire;
        }
        Some(Self { queue, vlan: *vlan })
    }
}

#[inline(always)]
#[allow(unsafe_code)]
fn wiring() -> &'static Wiring {
    let wiring = &raw const WIRING;
    // SAFETY: the program never writes it, and whatever the loader writes is valid.
    unsafe { &*wiring }
}

/// Has the operator's filter decide on a frame, if there is one. Otherwise this returns.
#[inline(always)]
#[allow(unsafe_code)]
pub fn run_filter(filter: &ProgramArray<1>, context: &XdpContext) {
    // SAFETY: nothing is left to do or to drop when this is called.
    unsafe { filter.tail_call(context, 0) };
}

/// The interface that is served.
#[derive(Clone, Copy)]
pub struct Interface(u64);

impl Interface {
    #[allow(unsafe_code)]
    pub fn get() -> Self {
        let word = &raw const INTERFACE;
        // SAFETY: the word is aligned, so the loader's store cannot tear it.
        Self(unsafe { word.read_volatile() })
    }

    pub fn has_mac(self, mac: [u8; 6]) -> bool {
        self.0 & !GENERIC == interface_word(mac, false)
    }

    pub fn is_generic(self) -> bool {
        self.0 & GENERIC != 0
    }
}

pub fn max_frame_len() -> u64 {
    MAX_FRAME_LEN.load().into()
}

pub fn tick_ns() -> u64 {
    TICK_NS.load().into()
}

pub fn serves_port(port: u16) -> bool {
    let (index, mask) = port_bit(port);
    PORTS.get(index).is_some_and(|word| word & mask != 0)
}

/// The verdict that sends the frame to the socket of `queue`, or to the kernel if that queue has none.
pub fn redirect_or_pass(queue: u32) -> u32 {
    SOCKETS.redirect(queue, XDP_PASS.into()).unwrap_or(XDP_PASS)
}

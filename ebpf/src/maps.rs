//! What the loader tells the program. [`crate::abi::name`] describes each symbol.

use aya_ebpf::Global;
use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::btf_maps::{Array, XskMap};
use aya_ebpf::macros::btf_map;

use crate::abi::{GENERIC, PORT_WORDS, interface_word, port_bit};

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
static MAX_FRAME_LEN: Global<u32> = Global::new(0);

#[btf_map]
static SOCKETS: XskMap<1> = XskMap::new();

#[btf_map]
static PORTS: Array<u64, PORT_WORDS> = Array::new();

#[btf_map]
static INTERFACE: Array<u64, 1> = Array::new();

/// The interface that the program is attached to.
#[derive(Clone, Copy)]
pub struct Interface(u64);

impl Interface {
    pub fn get() -> Self {
        Self(INTERFACE.get(0).copied().unwrap_or_default())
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

pub fn serves_port(port: u16) -> bool {
    let (index, mask) = port_bit(port);
    PORTS.get(index).is_some_and(|word| word & mask != 0)
}

/// The verdict that sends the frame to the socket of `queue`, or to the kernel if that queue has none.
pub fn redirect_or_pass(queue: u32) -> u32 {
    SOCKETS.redirect(queue, XDP_PASS.into()).unwrap_or(XDP_PASS)
}

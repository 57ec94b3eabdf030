//! Gives frames to the devices that carry them: a NIC, or the members of a bond, with or without a VLAN tag.

use net64_abi::memory::Memory;
use net64_abi::packet::Span;

use super::Transmit;
use crate::ethernet::Ethernet;
use crate::wire::insert_tag;

/// Until it is submitted, a frame has the number of its wire in its length, from this bit up. A plain NIC is wire 0, so its
/// frames need no second pass.
const WIRE_SHIFT: u32 = 16;

/// Marks a frame as being for a wire.
#[inline(always)]
pub(super) fn on_wire(frame: Span, wire: u32) -> Span {
    Span { len: frame.len | wire << WIRE_SHIFT, ..frame }
}

#[inline(always)]
pub(super) fn wire_of(frame: &Span) -> u8 {
    (frame.len >> WIRE_SHIFT) as u8
}

/// The wires that a TX worker can send on. By default there are none.
#[derive(Clone, Copy, Default)]
pub(super) struct Wires {
    /// A bit for each wire.
    usable: u32,
    tag: Option<[u8; 4]>,
}

impl Wires {
    pub(super) fn of(ethernet: &Ethernet) -> Self {
        let usable = ethernet.wires.iter().zip(0..).map(|(&device, wire)| u32::from(device != 0) << wire).sum();
        Self { usable, tag: ethernet.tag() }
    }

    #[inline(always)]
    pub(super) fn are_any(self) -> bool {
        self.usable != 0
    }

    /// Whether frames leave in the order in which they were submitted, as they do on a single wire.
    pub(super) fn keep_order(self) -> bool {
        self.usable.is_power_of_two()
    }

    #[inline(always)]
    pub(super) fn has(self, wire: u32) -> bool {
        self.usable >> wire & 1 != 0
    }

    /// Gives frames the VLAN's tag, if there is one.
    #[inline]
    pub(super) fn tag(self, memory: Memory<'_>, frames: &mut [Span]) {
        let Some(tag) = self.tag else { return };
        for frame in frames {
            *frame = insert_tag(memory, *frame, tag).expect("the framer leaves room for a tag");
        }
    }

    /// Submits each frame to [its wire](on_wire).
    #[inline]
    pub(super) fn submit(self, frames: &mut [Span], transmit: &mut impl Transmit) {
        if self.usable <= 1 {
            return transmit.submit(0, frames);
        }
        for run in frames.chunk_by_mut(|first, second| wire_of(first) == wire_of(second)) {
            let wire = wire_of(&run[0]);
            for frame in &mut *run {
                frame.len &= (1 << WIRE_SHIFT) - 1;
            }
            transmit.submit(wire, run);
        }
    }
}

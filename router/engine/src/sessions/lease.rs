//! What the kernel has lately allowed one session, in each direction. [`crate::ingress`] gives and ends leases.
//!
//! ```text
//! inbound:   no lease --a packet comes by the kernel--> admitted --a moment later--> steered
//! outbound:  no lease --a reply asks for its frame----> asked -----the frame shows--> granted
//! ```
//!
//! The session's TX worker only asks. Every other change is made by the session's home loop.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use bytemuck::Zeroable;
use net64_abi::record::SendRecord;

use crate::wire::{ECN_MASK, KernelHeaders, SentReply};

/// A packet has come by the kernel, and the XDP program has yet to be told.
const ADMITTED: u64 = 1 << 0;
/// The XDP program has been told to steer the session's packets.
const STEERED: u64 = 1 << 1;
/// Replies may be framed with the headers that the lease holds.
const GRANTED: u64 = 1 << 2;
/// A reply has asked for its frame. If that never shows, the bit keeps others from asking for a second or two.
const ASKED: u64 = 1 << 3;
/// A reply that is longer than any so far has asked for its frame. It has a bit of its own because the kernel may
/// fragment it, and shorter replies can be granted a lease all the same.
const ASKED_LONGER: u64 = 1 << 4;
/// A frame has shown that only the kernel can send the session's replies.
const REFUSED: u64 = 1 << 5;
/// The last reply that asked has not been seen to leave the host in plain form. The flow may be translated or encrypted,
/// and a packet on the wire that looks like one of its own would then not be. This bit outlasts a lease.
const DOUBTED: u64 = 1 << 6;
/// Some reply has been seen to leave the host in plain form. This bit outlasts a lease too.
const SEEN_PLAIN: u64 = 1 << 7;

/// The TOS that the node gave the last reply that asked, in the place that it has in a [`SendRecord`]'s kind.
const TOS_SHIFT: u32 = 8;
const TOS_MASK: u64 = 0xff << TOS_SHIFT;
const DSCP_MASK: u64 = (!ECN_MASK as u64) << TOS_SHIFT;
/// The longest payload that the kernel has been seen to send whole. The kernel does not say what a path's MTU is.
const LONGEST_SHIFT: u32 = 16;
const LONGEST_MASK: u64 = 0x7ff << LONGEST_SHIFT;
/// The [wire](crate::Ethernet::wires) by which the kernel has sent.
const WIRE_SHIFT: u32 = 27;
const WIRE_MASK: u64 = (net64_abi::xdp::MAX_WIRES as u64 - 1) << WIRE_SHIFT;
const _: () = assert!(WIRE_MASK < OVERDUE);
/// A frame that was asked for had not shown when the loop last looked.
const OVERDUE: u64 = 1 << 30;
/// The served device has shown a frame that was asked for, so the next that another shows is from beneath it.
const SHOWN: u64 = 1 << 31;
/// [`KernelHeaders::word`].
const WORD_SHIFT: u32 = 32;

/// A payload of this length fits any path: the kernel believes no IPv4 path MTU under 552, and IPv6 has none under 1,280.
const fn always_fits(is_v6: bool) -> u16 {
    if is_v6 { 1280 - 48 } else { 552 - 28 }
}

#[derive(Zeroable)]
pub(crate) struct Lease {
    terms: AtomicU64,
    /// [`KernelHeaders::next_hop_and_pair`]. A reply that is framed while the headers change may get some of the old and
    /// some of the new.
    next_hop_and_pair: AtomicU64,
}

/// A lease as it was at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    bits: u64,
    next_hop_and_pair: u64,
}

/// How much is forgotten when a lease ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Forget {
    /// Only what the kernel allowed. Finding the length that fits again would send several more replies through it.
    Verdicts,
    /// The length that fits too, because the path may have changed.
    Path,
}

impl Terms {
    /// Whether a reply may be framed with [`headers`](Self::headers). Rules and routes can depend on the DSCP, so a lease
    /// holds for one only.
    #[inline(always)]
    pub(crate) fn cover(self, reply: &SendRecord) -> bool {
        let wanted = GRANTED | u64::from(reply.kind) & DSCP_MASK;
        self.bits & (GRANTED | DSCP_MASK) == wanted && reply.len <= longest(self.bits)
    }

    #[inline(always)]
    pub(crate) fn headers(self) -> KernelHeaders {
        KernelHeaders { next_hop_and_pair: self.next_hop_and_pair, word: (self.bits >> WORD_SHIFT) as u32 }
    }

    #[inline(always)]
    pub(crate) fn wire(self) -> u32 {
        ((self.bits & WIRE_MASK) >> WIRE_SHIFT) as u32
    }

    /// Whether the served device has shown the frame that is being waited for.
    pub(crate) fn was_shown(self) -> bool {
        self.bits & SHOWN != 0
    }

    /// Whether ending the lease would have the kernel see something that it otherwise would not.
    pub(crate) fn is_in_use(self) -> bool {
        self.bits & (ADMITTED | STEERED | GRANTED | ASKED | ASKED_LONGER | REFUSED) != 0
    }
}

#[inline(always)]
fn longest(bits: u64) -> u16 {
    ((bits & LONGEST_MASK) >> LONGEST_SHIFT) as u16
}

/// The bit by which a reply of this length asks for its frame.
fn asking_bit(bits: u64, len: u16, is_v6: bool) -> u64 {
    if len <= longest(bits).max(always_fits(is_v6)) { ASKED } else { ASKED_LONGER }
}

impl Lease {
    #[inline(always)]
    pub(crate) fn terms(&self) -> Terms {
        Terms { bits: self.terms.load(Acquire), next_hop_and_pair: self.next_hop_and_pair.load(Relaxed) }
    }

    /// Leaves nothing of the entry's last session, or of this session's last address.
    pub(super) fn clear(&self) {
        self.terms.store(0, Relaxed);
    }

    /// Ends the lease in both directions, and returns whether the XDP program must be told.
    pub(crate) fn end(&self, forget: Forget) -> bool {
        let path = if forget == Forget::Path { 0 } else { LONGEST_MASK | u64::MAX << WORD_SHIFT };
        self.terms.fetch_and(DOUBTED | SEEN_PLAIN | path, AcqRel) & STEERED != 0
    }

    /// Has the next reply go through the kernel.
    pub(super) fn end_outbound(&self) {
        self.change(|bits| (bits & GRANTED != 0).then_some(bits & !GRANTED));
    }

    /// Notes that the kernel has let a packet in. Returns whether [`steer`](Self::steer) should follow.
    pub(crate) fn admit(&self) -> bool {
        self.change(|bits| (bits & ADMITTED == 0).then_some(bits | ADMITTED))
    }

    /// Acts on an admission, and returns whether the XDP program must be told to steer the session.
    ///
    /// With `has_ipsec`, that takes a reply in plain form, and the last one that asked must have been one.
    pub(crate) fn steer(&self, has_ipsec: bool) -> bool {
        let before = self.terms.fetch_and(!ADMITTED, AcqRel);
        let is_plain = match (before & SEEN_PLAIN != 0, before & DOUBTED != 0) {
            (true, false) => true,
            (false, true) => false,
            // There has been no reply, or the last one's frame is missing. Only IPsec can wrap a flow that was plain.
            _ => !has_ipsec,
        };
        let may_steer = before & ADMITTED != 0 && is_plain;
        if may_steer {
            self.terms.fetch_or(STEERED, AcqRel);
        }
        may_steer
    }

    /// Returns whether a reply that goes through the kernel should ask for its frame, and notes it if so.
    pub(crate) fn ask(&self, reply: &SendRecord, is_v6: bool) -> bool {
        let tos = u64::from(reply.kind) & TOS_MASK;
        self.change(|bits| {
            let asking = asking_bit(bits, reply.len, is_v6);
            let has_same_dscp = (bits ^ tos) & DSCP_MASK == 0;
            // A frame does not say which TOS its reply had, so all replies that are waiting for one must have the same.
            let in_the_way = if bits & TOS_MASK == tos { asking | REFUSED } else { ASKED | ASKED_LONGER | REFUSED };
            if bits & in_the_way != 0 {
                return None;
            }

            let asked = bits & !(TOS_MASK | OVERDUE) | tos | asking;
            if has_same_dscp && bits & GRANTED != 0 {
                (asking == ASKED_LONGER).then_some(asked)
            } else {
                Some(asked & !GRANTED | DOUBTED)
            }
        })
    }

    /// Gives up on a frame that has not shown since the last call, so that the next reply asks again. The frame may have
    /// found the error queue full, or its neighbour may have been slow to answer.
    pub(crate) fn forget_asking(&self) {
        self.change(|bits| match (bits & (ASKED | ASKED_LONGER) != 0, bits & OVERDUE != 0) {
            (false, _) => None,
            (true, false) => Some(bits | OVERDUE),
            (true, true) => Some(bits & !(ASKED | ASKED_LONGER | OVERDUE | SHOWN)),
        });
    }

    /// Lets the next reply ask for its frame, because the one that has shown earns nothing.
    pub(crate) fn ask_again(&self) {
        self.terms.fetch_and(!(ASKED | ASKED_LONGER | OVERDUE | SHOWN), AcqRel);
    }

    /// Notes that a reply is leaving the host with the addresses of its flow, and not wrapped in anything.
    pub(crate) fn clear_doubt(&self) {
        self.change(|bits| Some(bits & !DOUBTED | SEEN_PLAIN));
    }

    /// Notes that the served device has shown a frame.
    pub(crate) fn note_shown(&self) {
        self.change(|bits| (bits & (ASKED | ASKED_LONGER) != 0).then_some(bits | SHOWN));
    }

    /// Grants the headers and the wire of a reply that has asked for its frame, unless the kernel has changed the reply's ECN.
    pub(crate) fn grant(&self, sent: &SentReply, wire: u8, device_mtu: u32) {
        let is_v6 = sent.key.is_v6();
        // The device itself can be narrower than any path that the kernel would believe in.
        let fits_device = device_mtu.saturating_sub(if is_v6 { 48 } else { 28 });
        let surely_fits = fits_device.min(always_fits(is_v6).into()) as u16;
        let old_headers = self.terms().headers();
        self.change(|bits| {
            let asking = asking_bit(bits, sent.payload_len, is_v6);
            if bits & (asking | REFUSED) != asking {
                return None;
            }
            if (bits >> TOS_SHIFT) as u8 & ECN_MASK != sent.ecn {
                return Some(bits & !GRANTED | REFUSED);
            }

            let known = if old_headers == sent.headers { longest(bits) } else { 0 };
            let longest = known.max(sent.payload_len).max(surely_fits).min(longest(LONGEST_MASK));
            self.next_hop_and_pair.store(sent.headers.next_hop_and_pair, Relaxed);
            let flags_and_tos = u64::from(bits as u16) & !asking | GRANTED;
            // The served device may already have shown the frame of another reply that has asked.
            let shown = if flags_and_tos & (ASKED | ASKED_LONGER) == 0 { 0 } else { bits & SHOWN };
            let path = u64::from(longest) << LONGEST_SHIFT | u64::from(wire) << WIRE_SHIFT;
            Some(flags_and_tos | shown | path | u64::from(sent.headers.word) << WORD_SHIFT)
        });
    }

    /// Leaves the session's replies to the kernel until the lease ends, if one of them has asked for its frame.
    pub(crate) fn refuse(&self) {
        self.change(|bits| (bits & (ASKED | ASKED_LONGER) != 0).then_some(bits & !GRANTED | REFUSED));
    }

    /// Applies a change unless it is `None`, and returns whether it did.
    fn change(&self, change: impl FnMut(u64) -> Option<u64>) -> bool {
        self.terms.fetch_update(AcqRel, Acquire, change).is_ok()
    }
}

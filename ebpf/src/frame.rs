//! Bounds-checked, read-only views of the frame, how it lies in memory, and the removal of a VLAN tag.

#![allow(unsafe_code)]

use aya_ebpf::helpers::generated::{
    bpf_xdp_adjust_head, bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes,
};
use aya_ebpf::programs::XdpContext;

use crate::abi::ETHER_TYPE_VLAN;
use crate::headers::{Ethernet, Headers, Ipv4, Ipv6, Ipv6Fragment};

pub const TAG_BYTES: i32 = 4;

/// Whether the whole frame is in its first buffer. This borrows the context mutably because no view survives it.
///
/// Without CAP_PERFMON a program can neither subtract packet pointers nor add a variable to one. But the kernel moves
/// the start of a frame only as far as leaves an Ethernet header's length in the first buffer, so this tries that move
/// and takes it back.
#[inline(always)]
pub fn is_one_buffer(context: &mut XdpContext) -> bool {
    let distance = Frame::new(context).len() as i32 - size_of::<Ethernet>() as i32;
    move_start(context, distance) && move_start(context, -distance)
}

/// Moves the start of the frame, and returns whether the kernel allowed that. No byte changes.
#[inline(always)]
pub fn move_start(context: &mut XdpContext, distance: i32) -> bool {
    // SAFETY: the pointer is the context that the kernel passed to this run, and no view of the frame is alive.
    unsafe { bpf_xdp_adjust_head(context.ctx, distance) == 0 }
}

/// Makes a plain Ethernet frame of one whose start has been moved on by [`TAG_BYTES`], by moving its addresses too.
#[inline(always)]
pub fn finish_untagging(context: &mut XdpContext) {
    // An array would be cleared by a loop, which the verifier refuses without CAP_PERFMON.
    let mut addresses = 0_u128;
    let (at, len) = ((&raw mut addresses).cast(), core::mem::offset_of!(Ethernet, ether_type) as u32);
    move_start(context, -TAG_BYTES);
    // SAFETY: the pointers are to the context that the kernel passed to this run, and to as many bytes as are named.
    unsafe { bpf_xdp_load_bytes(context.ctx, 0, at, len) };
    move_start(context, TAG_BYTES);
    // SAFETY: the pointers are to the context and to as many bytes as are named, and no view of the frame is alive.
    unsafe { bpf_xdp_store_bytes(context.ctx, 0, at, len) };
}

/// The frame that the program is running on. Each view is `None` when the frame is too short for it.
pub struct Frame<'a> {
    context: &'a XdpContext,
}

impl<'a> Frame<'a> {
    pub fn new(context: &'a XdpContext) -> Self {
        Self { context }
    }

    /// The length of the whole frame, padding included.
    pub fn len(&self) -> u64 {
        // The verifier allows `data_end - data` only to a loader with CAP_PERFMON. The helper needs no capability.
        // SAFETY: the pointer is the context that the kernel passed to this run.
        unsafe { bpf_xdp_get_buff_len(self.context.ctx) }
    }

    /// Whether the frame has the 802.1Q tag of this VLAN.
    #[inline(always)]
    pub fn is_in_vlan(&self, vlan: u32) -> bool {
        // SAFETY: the type is an array of bytes, so its alignment is 1 and any bytes are valid.
        let start: Option<&[u8; 16]> = unsafe { self.view() };
        start.is_some_and(|&[.., first, second, high, low]| {
            [first, second] == ETHER_TYPE_VLAN && u32::from(u16::from_be_bytes([high, low]) & 0xfff) == vlan
        })
    }

    pub fn ethernet(&self) -> Option<&'a Ethernet> {
        // SAFETY: the type has only bytes and byte arrays, so its alignment is 1 and any bytes are valid.
        unsafe { self.view() }
    }

    pub fn udp_over_ipv4(&self) -> Option<&'a Headers<Ipv4>> {
        // SAFETY: the type has only bytes and byte arrays, so its alignment is 1 and any bytes are valid.
        unsafe { self.view() }
    }

    pub fn udp_over_ipv6(&self) -> Option<&'a Headers<Ipv6>> {
        // SAFETY: the type has only bytes and byte arrays, so its alignment is 1 and any bytes are valid.
        unsafe { self.view() }
    }

    pub fn udp_over_ipv6_fragment(&self) -> Option<&'a Headers<Ipv6Fragment>> {
        // SAFETY: the type has only bytes and byte arrays, so its alignment is 1 and any bytes are valid.
        unsafe { self.view() }
    }

    /// Copies eight bytes from anywhere in the frame. Without CAP_PERFMON, no view can be at a variable offset.
    #[inline(always)]
    pub fn eight_bytes_at(&self, offset: u32) -> Option<[u8; 8]> {
        let mut word = 0_u64;
        // SAFETY: the pointers are to the context that the kernel passed to this run, and to as many bytes as are named.
        let status = unsafe { bpf_xdp_load_bytes(self.context.ctx, offset, (&raw mut word).cast(), 8) };
        (status == 0).then_some(word.to_ne_bytes())
    }

    /// The start of the frame as a `T`, unless the frame is too short.
    ///
    /// # Safety
    ///
    /// `T` has an alignment of 1, and any bytes are a valid `T`.
    #[inline(always)]
    unsafe fn view<T>(&self) -> Option<&'a T> {
        let start = self.context.data();
        // SAFETY: no frame lies at address zero. Without CAP_PERFMON, the verifier would refuse a test of that.
        unsafe { core::hint::assert_unchecked(start != 0) };
        if start + size_of::<T>() > self.context.data_end() {
            return None;
        }
        // SAFETY: the bytes lie within the frame, and whatever moves or writes that borrows the context mutably,
        // so no view is alive then.
        Some(unsafe { &*(start as *const T) })
    }
}

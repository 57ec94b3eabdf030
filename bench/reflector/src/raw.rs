//! Safe access to the frame, the maps and the kernel's helpers.

#![allow(unsafe_code)]

use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::btf_maps::{Array, XskMap};
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_redirect};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::XdpContext;

use crate::Packet;
use crate::shared::{BUCKETS, SLOT_COUNT, Slot};

#[btf_map]
static SLOTS: Array<u64, { SLOT_COUNT as usize }> = Array::new();

/// The histogram of round-trip times. It is one entry, so that the harness reads it with one system call.
#[btf_map]
static ROUND_TRIPS: Array<[u32; BUCKETS], 1> = Array::new();

#[btf_map]
static SOCKET: XskMap<1> = XskMap::new();

/// The start of the frame, unless it is too short.
#[inline(always)]
pub fn packet(context: &mut XdpContext) -> Option<&mut Packet> {
    let start = context.data();
    if start + size_of::<Packet>() > context.data_end() {
        return None;
    }
    // SAFETY: the bytes lie within the frame, which belongs to this run. The type is unaligned, and any bytes make one.
    Some(unsafe { &mut *(start as *mut Packet) })
}

#[inline(always)]
pub fn get(slot: Slot) -> u64 {
    SLOTS.get(slot as u32).copied().unwrap_or(0)
}

/// Adds to a counter, and returns its old value.
#[inline(always)]
pub fn add(slot: Slot, amount: u64) -> u64 {
    let old = get(slot);
    if let Some(entry) = SLOTS.get_ptr_mut(slot as u32) {
        // SAFETY: the entry lives as long as the map. Only one program writes it, whose runs never overlap.
        unsafe { *entry = old + amount };
    }
    old
}

#[inline(always)]
pub fn count_round_trip(bucket: usize) {
    // SAFETY: the entry lives as long as the map. Only one program uses it, whose runs never overlap.
    let buckets = ROUND_TRIPS.get_ptr_mut(0).map(|buckets| unsafe { &mut *buckets });
    // The compiler knows that the bucket is in range, and would leave out the check that the verifier needs.
    if let Some(count) = buckets.and_then(|buckets| buckets.get_mut(core::hint::black_box(bucket))) {
        *count += 1;
    }
}

#[inline(always)]
pub fn redirect_to_socket() -> u32 {
    SOCKET.redirect(0, XDP_PASS.into()).unwrap_or(XDP_PASS)
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing and cannot fail.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn redirect_to_interface(index: u32) -> u32 {
    // SAFETY: the helper takes two numbers, and the kernel checks them.
    unsafe { bpf_redirect(index, 0) as u32 }
}

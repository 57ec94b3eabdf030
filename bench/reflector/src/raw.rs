//! Safe access to the frame and to the map.

#![allow(unsafe_code)]

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::XdpContext;

use crate::Headers;
use crate::shared::{SLOT_COUNT, Slot};

#[btf_map]
static SLOTS: Array<u64, { SLOT_COUNT as usize }> = Array::new();

/// The start of the frame, unless it is too short.
#[inline(always)]
pub fn headers(context: &mut XdpContext) -> Option<&mut Headers> {
    let start = context.data();
    if start + size_of::<Headers>() > context.data_end() {
        return None;
    }
    // SAFETY: the bytes lie within the frame, which belongs to this run, and the type is made of bytes alone.
    Some(unsafe { &mut *(start as *mut Headers) })
}

#[inline(always)]
pub fn get(slot: Slot) -> u64 {
    SLOTS.get(slot as u32).copied().unwrap_or(0)
}

/// Adds one to a counter, and returns its new value.
#[inline(always)]
pub fn increment(slot: Slot) -> u64 {
    let Some(counter) = SLOTS.get_ptr_mut(slot as u32) else { return 0 };
    // SAFETY: the entry lives as long as the map. The interface has one queue, so runs never overlap.
    let counter = unsafe { &mut *counter };
    *counter += 1;
    *counter
}

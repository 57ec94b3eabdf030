//! What the program writes: the guard's memory, which the router and other CPUs write too, and the drop counters.

#![allow(unsafe_code)]

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, PerCpuArray, PerCpuHashMap};
use aya_ebpf::helpers::generated::{bpf_jiffies64, bpf_ktime_get_coarse_ns};
use aya_ebpf::macros::btf_map;

use crate::abi::MAX_COUNTED_PORTS;
use crate::guard::{Line, LineTable, Refusal, WAYS};

#[btf_map]
static GUARD: Array<[u64; 8], 1, { BPF_F_MMAPABLE as usize }> = Array::new();

#[btf_map]
static DROPS: PerCpuArray<u64, { Refusal::ALL.len() }> = PerCpuArray::new();

#[btf_map]
static PORT_DROPS: PerCpuHashMap<u64, u64, MAX_COUNTED_PORTS, { BPF_F_NO_PREALLOC as usize }> = PerCpuHashMap::new();

#[btf_map]
static UNREADABLE: PerCpuArray<u64, 1> = PerCpuArray::new();

/// The guard's memory, as the program reaches it.
#[derive(Clone, Copy)]
pub struct GuardMap;

impl LineTable for GuardMap {
    type Line = SharedLine;

    #[inline(always)]
    fn line(self, number: u32) -> Option<SharedLine> {
        GUARD.get_ptr_mut(number).map(SharedLine)
    }
}

/// A line of the map, which lasts as long as the program.
///
/// Other CPUs and the router use it meanwhile. Each access is one aligned BPF load or store, which cannot tear, and any
/// value is valid, so a race can only miscount.
#[derive(Clone, Copy)]
pub struct SharedLine(*mut [u64; 8]);

const _: () = assert!(2 * WAYS * size_of::<u32>() <= size_of::<[u64; 8]>());

impl SharedLine {
    /// The meter of the session in one way of this bucket.
    #[inline(always)]
    pub fn meter(self, way: usize) -> u32 {
        // SAFETY: `meter_at` gives an aligned `u32` within the line.
        unsafe { self.meter_at(way).read_volatile() }
    }

    #[inline(always)]
    pub fn set_meter(self, way: usize, value: u32) {
        // SAFETY: `meter_at` gives an aligned `u32` within the line, and no reference to the line exists.
        unsafe { self.meter_at(way).write_volatile(value) }
    }

    #[inline(always)]
    fn meter_at(self, way: usize) -> *mut u32 {
        self.0.cast::<u32>().wrapping_add(WAYS + way % WAYS)
    }
}

impl Line for SharedLine {
    #[inline(always)]
    fn get(self, word: usize) -> u64 {
        // SAFETY: the word lies within the line.
        unsafe { self.0.cast::<u64>().wrapping_add(word % 8).read_volatile() }
    }

    #[inline(always)]
    fn set(self, word: usize, value: u64) {
        // SAFETY: the word lies within the line, and no reference to the line exists.
        unsafe { self.0.cast::<u64>().wrapping_add(word % 8).write_volatile(value) }
    }

    #[inline(always)]
    fn add(self, word: usize, amount: u64) {
        let word = self.0.cast::<u64>().wrapping_add(word % 8);
        // SAFETY: the word lies within the line, and is aligned. `core` has no atomic addition for this target.
        unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(word, amount) };
    }
}

/// Counts a frame that the driver has presented in a way that the program cannot read.
#[inline(always)]
pub fn count_unreadable() {
    count_one(UNREADABLE.get_ptr_mut(0));
}

/// Counts one dropped packet.
#[inline(always)]
pub fn count_drop(refusal: Refusal) {
    count_one(DROPS.get_ptr_mut(refusal as u32));
}

/// Counts one dropped packet of a port.
#[inline(always)]
pub fn count_drop_at(port: u64) {
    count_one(PORT_DROPS.get_ptr_mut(port));
}

#[inline(always)]
fn count_one(count: Option<*mut u64>) {
    if let Some(count) = count {
        // SAFETY: the value is this CPU's own, and the program is not interrupted by another run of itself.
        unsafe { *count += 1 };
    }
}

/// The monotonic clock as of the last timer tick, which costs a load where the exact one costs a read of the hardware.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// A time that moves as [`now`] does, from another start, so that only the program can compare it. It takes no call.
#[inline(always)]
pub fn ticked_time() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail. The kernel turns it into a load.
    unsafe { bpf_jiffies64() }.wrapping_mul(crate::maps::tick_ns())
}

//! Gives a denied source's later fragments the fate of their first.
//!
//! The kernel has little memory for datagrams that are not yet whole, and keeps each for 30 s or more. A denied source
//! could fill that memory, and no player's large datagram would arrive. But only a first fragment has ports, and the
//! source's traffic for the host's other programs must pass. So the verdict on each first fragment is remembered.
//!
//! A fragment that comes before its first is *early*, and nothing says whose it is. Early fragments share a small
//! budget, and are refunded when their first fragment passes. Reordered traffic thus costs nothing in the end, and
//! fragments that never become a datagram use the budget up.
//!
//! Datagrams for other programs have no budget. Only the kernel knows whether one became whole, so a budget would
//! either be refunded for fragments that the kernel discards, or be used up by honest traffic on a lossy path.

#![allow(unsafe_code)]

use aya_ebpf::btf_maps::{Array, LruHashMap};
use aya_ebpf::macros::btf_map;

use super::packet::Packet;
use crate::abi::AddressKey;
use crate::guard::Refusal;
use crate::lines::{count_drop, now};

/// How long a datagram is remembered. Its fragments come together, and a busy sender soon uses its number again.
const LIFETIME_NS: u64 = 2_000_000_000;

/// The budget of early fragments is 8 a second. Those of a whole minute take under a third of the kernel's 4 MiB.
const EARLY_INTERVAL_NS: u64 = 125_000_000;
/// A burst of early fragments has room for the longest datagram, in reverse order.
const EARLY_BURST_NS: u64 = 64 * EARLY_INTERVAL_NS;

// What is known of a datagram's first fragment.
const AWAITED: u64 = 0;
const PASSED: u64 = 1;
const STOPPED: u64 = 2;

/// What all fragments of a datagram have in common.
#[repr(C)]
struct DatagramId {
    source: AddressKey,
    destination: AddressKey,
    identification: u64,
}

/// Its fields have 64 bits because, without CAP_PERFMON, the verifier refuses to save fewer where a pointer has been.
#[derive(Clone, Copy)]
#[repr(C)]
struct Datagram {
    expires_ns: u64,
    first_fragment: u64,
    /// How many early fragments the budget was charged for.
    early: u64,
}

#[btf_map]
static DATAGRAMS: LruHashMap<DatagramId, Datagram, 16_384> = LruHashMap::new();

/// The budget of early fragments, in the same form as the guard's budgets.
#[btf_map]
static EARLY_BUDGET: Array<u64, 1> = Array::new();

/// Remembers the verdict on a first fragment, if the later ones need it.
#[inline(always)]
pub fn note_first(packet: &Packet, is_stopped: bool, is_denied_on_every_port: bool) {
    let id = id_of(packet);
    if !is_stopped {
        let known = recall(&id);
        // A datagram that was stopped may have had the same number, and its verdict must not hold for this one.
        if !is_denied_on_every_port && known.first_fragment != STOPPED {
            return;
        }
        set_budget(budget().saturating_sub(known.early * EARLY_INTERVAL_NS));
    }
    remember(&id, if is_stopped { STOPPED } else { PASSED }, 0);
}

/// Whether to drop a later fragment. One that follows its first is not counted, because its datagram has been.
#[inline(always)]
pub fn stops_later(packet: &Packet, is_denied_on_every_port: bool) -> bool {
    let id = id_of(packet);
    let datagram = recall(&id);
    if datagram.first_fragment != AWAITED || !is_denied_on_every_port {
        return datagram.first_fragment == STOPPED;
    }

    let now = now();
    let next_allowed_ns = budget().max(now) + EARLY_INTERVAL_NS;
    if next_allowed_ns - now > EARLY_BURST_NS {
        count_drop(Refusal::Denied);
        return true;
    }
    set_budget(next_allowed_ns);
    remember(&id, AWAITED, datagram.early + 1);
    false
}

#[inline(always)]
fn id_of(Packet { flow, identification, .. }: &Packet) -> DatagramId {
    DatagramId { source: flow.source, destination: flow.destination, identification: u64::from(*identification) }
}

#[inline(always)]
fn recall(id: &DatagramId) -> Datagram {
    // SAFETY: the map's memory lasts as long as the program, and any bytes are a valid value. If another CPU reuses the
    // element meanwhile, one fragment is misjudged.
    let found = DATAGRAMS.get_ptr(id).map(|datagram| unsafe { datagram.read_volatile() });
    let unknown = Datagram { expires_ns: 0, first_fragment: AWAITED, early: 0 };
    found.filter(|datagram| datagram.expires_ns > now()).unwrap_or(unknown)
}

#[inline(always)]
fn remember(id: &DatagramId, first_fragment: u64, early: u64) {
    // If this fails, the datagram's other fragments count as early.
    _ = DATAGRAMS.insert(id, Datagram { expires_ns: now() + LIFETIME_NS, first_fragment, early }, 0);
}

#[inline(always)]
fn budget() -> u64 {
    // SAFETY: the pointer is to an aligned word of the map, and any value is valid.
    EARLY_BUDGET.get_ptr(0).map_or(0, |word| unsafe { word.read_volatile() })
}

#[inline(always)]
fn set_budget(next_allowed_ns: u64) {
    if let Some(word) = EARLY_BUDGET.get_ptr_mut(0) {
        // SAFETY: the pointer is to an aligned word of the map, to which no reference exists. A race loses one charge.
        unsafe { word.write_volatile(next_allowed_ns) }
    }
}

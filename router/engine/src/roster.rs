//! Keeps every node's copy of the [roster](net64_abi::roster).

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use net64_abi::lane;
use net64_abi::roster::{ADDRESS, ENTRY_WORDS, NAME, PORT};
use shm_ring::Segment;

use crate::{LaneConfig, NodeSlot, Waker};

/// The nodes that can reach each other. It is for the control thread.
#[derive(Default)]
pub struct Roster(BTreeMap<NodeSlot, Listed>);

struct Listed {
    address: u64,
    port: u16,
    name: [u64; NAME.end - NAME.start],
    /// Its own copy.
    segment: Segment,
    offset: usize,
    waker: Waker,
}

impl Listed {
    fn entry(&self, slot: NodeSlot) -> Option<&[AtomicU64]> {
        self.segment.atomic_u64_slice(self.offset + usize::from(slot) * ENTRY_WORDS * 8, ENTRY_WORDS).ok()
    }

    fn show(&self, slot: NodeSlot, other: &Self) {
        let Some(entry) = self.entry(slot) else { return };
        // A reader that sees any of the stores below also sees that the entry's last node has left.
        fence(Ordering::Release);
        entry[PORT].store(other.port.into(), Ordering::Relaxed);
        entry[NAME].iter().zip(other.name).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        entry[ADDRESS].store(other.address, Ordering::Release);
    }
}

impl Roster {
    /// Lists a node, unless it is unlisted. Its inboxes must be attached. `offset` is where its own copy starts.
    pub fn add(&mut self, lane_config: &LaneConfig, segment: Segment, offset: u32, waker: Waker) {
        let Some(text) = &lane_config.name else { return };
        let mut name = [0; _];
        bytemuck::bytes_of_mut(&mut name).iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        let (address, port, offset) = (lane_config.address.to_bits(), lane_config.port, offset as usize);
        self.0.insert(lane_config.slot(), Listed { address, port, name, segment, offset, waker });
        let new = &self.0[&lane_config.slot()];
        for (&slot, other) in &self.0 {
            new.show(slot, other);
            other.show(lane_config.slot(), new);
        }
    }

    /// Takes a node off, once it [has no business](crate::Ingress::has_business) on any loop, and wakes the others.
    pub fn remove(&mut self, slot: NodeSlot) {
        if self.0.remove(&slot).is_none() {
            return;
        }
        for other in self.0.values() {
            other.entry(slot).into_iter().for_each(|entry| entry[ADDRESS].store(0, Ordering::Release));
            _ = other.segment.atomic_u64(lane::DEPARTURES).map(|word| word.fetch_add(1, Ordering::Release));
            other.waker.notify();
        }
    }
}

//! Keeps every node's copy of the [roster](net64_abi::roster) up to date.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use net64_abi::lane;
use net64_abi::roster::{ADDRESS, ENTRY_WORDS, NAME, PORT};
use shm_ring::Segment;

use crate::lane_config::LaneConfig;
use crate::layout::NodeSlot;
use crate::tenant::Reach;
use crate::waker::Waker;

/// The nodes that take messages. Each is shown only those that it may reach. The control thread keeps it.
#[derive(Default)]
pub struct Roster(BTreeMap<NodeSlot, ListedNode>);

struct ListedNode {
    address: u64,
    reach: Reach,
    name: [u64; NAME.end - NAME.start],
    /// The segment that holds this node's copy of the roster.
    segment: Segment,
    /// Where in the segment that copy starts.
    offset: usize,
    waker: Waker,
}

impl ListedNode {
    /// The entry for a slot, in this node's copy.
    fn entry(&self, slot: NodeSlot) -> Option<&[AtomicU64]> {
        let offset = self.offset + usize::from(slot) * ENTRY_WORDS * size_of::<u64>();
        self.segment.atomic_u64_slice(offset, ENTRY_WORDS).ok()
    }

    /// Writes `other` into this node's copy.
    fn show(&self, slot: NodeSlot, other: &Self) {
        let Some(entry) = self.entry(slot) else { return };
        // A reader that sees any of the stores below also sees that the entry's last node has left.
        fence(Ordering::Release);
        entry[PORT].store(other.reach.port.into(), Ordering::Relaxed);
        for (word, value) in entry[NAME].iter().zip(other.name) {
            word.store(value, Ordering::Relaxed);
        }
        entry[ADDRESS].store(other.address, Ordering::Release);
    }
}

impl Roster {
    /// Lists a node, unless it asked to be unlisted. Its lanes must be attached to every loop.
    ///
    /// The node's own copy of the roster starts at `offset` in `segment`.
    pub fn add(&mut self, config: &LaneConfig, segment: Segment, offset: u32, waker: Waker) {
        let Some(text) = &config.name else { return };
        let mut name = [0; _];
        for (padded, byte) in bytemuck::bytes_of_mut(&mut name).iter_mut().zip(text.bytes()) {
            *padded = byte;
        }
        let address = config.address.to_bits();
        let node = ListedNode { address, reach: config.reach(), name, segment, offset: offset as usize, waker };
        self.0.insert(config.slot(), node);

        let new = &self.0[&config.slot()];
        for (&slot, other) in self.0.iter().filter(|(_, other)| other.reach.includes(new.reach)) {
            new.show(slot, other);
            other.show(config.slot(), new);
        }
    }

    /// Takes a node off the roster, and wakes those that were shown it.
    ///
    /// Call it only once no loop has anything of the node's [in transit](crate::Ingress::has_in_transit).
    pub fn remove(&mut self, slot: NodeSlot) {
        let Some(removed) = self.0.remove(&slot) else { return };
        for other in self.0.values().filter(|other| other.reach.includes(removed.reach)) {
            if let Some(entry) = other.entry(slot) {
                entry[ADDRESS].store(0, Ordering::Release);
            }
            if let Ok(departures) = other.segment.atomic_u64(lane::DEPARTURES) {
                departures.fetch_add(1, Ordering::Release);
            }
            other.waker.notify();
        }
    }
}

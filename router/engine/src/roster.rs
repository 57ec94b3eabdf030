//! Keeps every node's copy of the [roster](net64_abi::roster) up to date.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use net64_abi::roster::{ADDRESS, ENTRY_WORDS, NAME, PORT, SESSIONS, STATE, State};
use shm_ring::Segment;

use crate::lane_config::LaneConfig;
use crate::layout::NodeSlot;
use crate::tenant::{Reach, Tenant};
use crate::waker::Waker;

/// The nodes that take messages. Each is shown only those that it may reach. The control thread keeps it.
#[derive(Default)]
pub struct Roster(BTreeMap<NodeSlot, ListedNode>);

struct ListedNode {
    address: u64,
    port: u16,
    reach: Reach,
    name: [u64; NAME.end - NAME.start],
    state: State,
    sessions: u32,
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
        entry[PORT].store(other.port.into(), Ordering::Relaxed);
        for (word, value) in entry[NAME].iter().zip(other.name) {
            word.store(value, Ordering::Relaxed);
        }
        self.show_state(slot, other);
        entry[ADDRESS].store(other.address, Ordering::Release);
    }

    fn show_state(&self, slot: NodeSlot, other: &Self) {
        if let Some(entry) = self.entry(slot) {
            entry[STATE].store(other.state as u64, Ordering::Relaxed);
            entry[SESSIONS].store(other.sessions.into(), Ordering::Relaxed);
        }
    }

    /// Takes a slot's node out of this node's copy, and wakes this node.
    fn show_departure(&self, slot: NodeSlot) {
        if let Some(entry) = self.entry(slot) {
            entry[ADDRESS].store(0, Ordering::Release);
        }
        self.waker.announce(&self.segment);
    }
}

impl Roster {
    /// Lists a node, unless it asked to be unlisted. Its lanes must be attached to every loop.
    ///
    /// The node's own copy of the roster starts at `offset` in `segment`.
    pub fn add(&mut self, config: &LaneConfig, segment: Segment, offset: u32, waker: Waker, state: State) {
        let Some(text) = &config.name else { return };
        let mut name = [0; _];
        for (padded, byte) in bytemuck::bytes_of_mut(&mut name).iter_mut().zip(text.bytes()) {
            *padded = byte;
        }
        let address = config.address.to_bits();
        let offset = offset as usize;
        let (port, reach) = (config.port, config.reach());
        let node = ListedNode { address, port, reach, name, state, sessions: 0, segment, offset, waker };
        self.insert(config.slot(), node);
    }

    /// Gives a node to another tenant. It must not have been given its copy of the roster yet.
    pub fn set_tenant(&mut self, slot: NodeSlot, tenant: Tenant) {
        let Some(mut node) = self.0.remove(&slot) else { return };
        let old_reach = node.reach;
        node.reach.tenant = tenant;
        for (&other_slot, other) in &self.0 {
            if other.reach.includes(old_reach) && !other.reach.includes(node.reach) {
                other.show_departure(slot);
                for word in node.entry(other_slot).unwrap_or_default() {
                    word.store(0, Ordering::Relaxed);
                }
            }
        }
        self.insert(slot, node);
    }

    fn insert(&mut self, new_slot: NodeSlot, node: ListedNode) {
        self.0.insert(new_slot, node);
        let new = &self.0[&new_slot];
        for (&slot, other) in self.0.iter().filter(|(_, other)| other.reach.includes(new.reach)) {
            new.show(slot, other);
            other.show(new_slot, new);
            other.waker.announce(&other.segment);
        }
    }

    /// Shows how a node is doing to those that are shown it. It wakes nobody.
    pub fn set_state(&mut self, slot: NodeSlot, state: State, sessions: u32) {
        let Some(node) = self.0.get_mut(&slot).filter(|node| (node.state, node.sessions) != (state, sessions)) else {
            return;
        };
        (node.state, node.sessions) = (state, sessions);
        let node = &self.0[&slot];
        for other in self.0.values().filter(|other| other.reach.includes(node.reach)) {
            other.show_state(slot, node);
        }
    }

    /// Takes a node off the roster, and wakes those that were shown it.
    ///
    /// Call it only once no loop has anything of the node's [in transit](crate::Ingress::has_in_transit).
    pub fn remove(&mut self, slot: NodeSlot) {
        let Some(removed) = self.0.remove(&slot) else { return };
        for other in self.0.values().filter(|other| other.reach.includes(removed.reach)) {
            other.show_departure(slot);
        }
    }
}

//! A slot whose node is no longer served, and what must happen before another node can have it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use net64_attach::own_memory::OwnMemory;
use net64_attach::umem::Umem;
use net64_engine::{NodeSlot, Roster};
use rustix::thread::CapabilitySet;
use tracing::warn;

use super::node::Node;
use crate::privileges;
use crate::threads::Threads;

pub(super) struct LeavingNode {
    slot: NodeSlot,
    user: Option<u32>,
    since: Instant,
    /// The node's memory, if it was isolated.
    own_memory: Option<Arc<OwnMemory>>,
    /// The thread that frees that memory, once the packet threads have let go of it.
    freeing: Option<JoinHandle<()>>,
}

impl LeavingNode {
    pub(super) fn new(node: &Node) -> Self {
        let record = node.record();
        let own_memory = node.own_memory().cloned();
        Self { slot: record.slot(), user: record.user, since: Instant::now(), own_memory, freeing: None }
    }

    pub(super) fn slot(&self) -> NodeSlot {
        self.slot
    }

    pub(super) fn user(&self) -> Option<u32> {
        self.user
    }

    pub(super) fn since(&self) -> Instant {
        self.since
    }

    /// Takes the node as far as it can go, and returns whether its slot is now free.
    pub(super) fn try_reclaim(&mut self, threads: &Threads, roster: &mut Roster, umem: &Umem) -> bool {
        if let Some(thread) = &self.freeing {
            return thread.is_finished();
        }
        if threads.has_in_transit(self.slot) {
            return false;
        }
        roster.remove(self.slot);

        // What an isolated node still maps is of no use to it, because no other node will be given that memory.
        let may_reach_frames = self.own_memory.is_none() && umem.is_leased(self.slot.into());
        if may_reach_frames || threads.has_in_flight(self.slot) {
            return false;
        }
        threads.detach_node(self.slot);

        let Some(memory) = &self.own_memory else { return true };
        self.freeing = start_freeing(memory.clone());
        false
    }
}

/// Frees an isolated node's memory on a thread of its own, because the node can make that block. It then only keeps its
/// slot, as it could by staying attached. Returns `None` if no thread can be had now.
fn start_freeing(memory: Arc<OwnMemory>) -> Option<JoinHandle<()>> {
    let free = move || {
        _ = privileges::keep_only(CapabilitySet::empty());
        if let Err(error) = memory.free_pages() {
            warn!("cannot free the memory of a node that has left: {error}");
        }
    };
    std::thread::Builder::new().name("net64-free".to_owned()).spawn(free).ok()
}

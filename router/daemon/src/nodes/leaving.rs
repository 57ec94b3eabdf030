//! A slot whose node is no longer served, and what must happen before another node can have it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use net64_attach::own_memory::OwnMemory;
use net64_attach::umem::Umem;
use net64_engine::{NodeSlot, Roster, Waker};
use rustix::net::Shutdown;
use rustix::thread::CapabilitySet;
use tracing::warn;

use super::node::Node;
use crate::privileges;
use crate::sys::has_unread_messages;
use crate::threads::{Doorbells, Threads};

pub(super) struct LeavingNode {
    slot: NodeSlot,
    user: Option<u32>,
    since: Instant,
    /// The node's memory, if it was isolated.
    own_memory: Option<Arc<OwnMemory>>,
    /// An isolated node's eventfds. Whoever closes one last takes it out of every epoll that the node has put it in, so
    /// that is left to the freeing thread.
    eventfds: Option<(Waker, Doorbells)>,
    /// An isolated node's connection. The descriptors of a welcome that lies unread there count against the router's
    /// limit, so the node keeps its slot until it has read all or has closed its end.
    connection: Option<Arc<OwnedFd>>,
    /// The thread that frees its memory, once the packet threads have let go of it.
    freeing: Option<JoinHandle<()>>,
}

impl LeavingNode {
    pub(super) fn new(node: &Node) -> Self {
        let record = node.record();
        let own_memory = node.own_memory().cloned();
        let eventfds = node.is_isolated().then(|| node.eventfds());
        let connection = node.share_connection().filter(|_| node.is_isolated());
        Self {
            slot: record.slot(),
            user: record.user,
            since: Instant::now(),
            own_memory,
            eventfds,
            connection,
            freeing: None,
        }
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
            return thread.is_finished() && !self.connection.as_ref().is_some_and(has_unread_messages);
        }
        if let Some(connection) = &self.connection {
            // The node must see a hang-up, though this end stays open.
            _ = rustix::net::shutdown(connection, Shutdown::Both);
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
        self.freeing = start_freeing(memory.clone(), self.eventfds.take());
        false
    }
}

/// Frees an isolated node's memory on a thread of its own, because the node can make that block. It then only keeps its
/// slot, as it could by staying attached. Returns `None` if no thread can be had now.
fn start_freeing(memory: Arc<OwnMemory>, eventfds: Option<(Waker, Doorbells)>) -> Option<JoinHandle<()>> {
    let free = move || {
        _ = privileges::keep_only(CapabilitySet::empty());
        if let Err(error) = memory.free_pages() {
            warn!("cannot free the memory of a node that has left: {error}");
        }
        drop(eventfds);
    };
    std::thread::Builder::new().name("net64-free".to_owned()).spawn(free).ok()
}

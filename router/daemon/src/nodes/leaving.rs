//! A slot whose node is no longer served, and what must happen before another node can have it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use net64_attach::own_memory::OwnMemory;
use net64_attach::umem::Umem;
use net64_engine::{NodeSlot, Roster, Waker};

use super::node::Node;
use crate::sys::drop_in_background;
use crate::threads::{Doorbells, Threads};

/// How long a node's last replies get to leave. Only a link or socket that is stuck needs more than a moment.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct LeavingNode {
    slot: NodeSlot,
    user: Option<u32>,
    since: Instant,
    /// The node's ports, for as long as its last replies are being sent. Its sessions are still open until then.
    draining_ports: Option<BTreeSet<u16>>,
    /// The node's memory, if it was isolated.
    own_memory: Option<Arc<OwnMemory>>,
    /// An isolated node's eventfds. Whoever closes one last takes it out of every epoll that the node has put it in, so
    /// that is left to another thread.
    eventfds: Option<(Waker, Doorbells)>,
}

impl LeavingNode {
    pub(super) fn new(node: &Node) -> Self {
        let record = node.record();
        Self {
            slot: record.slot(),
            user: record.user,
            since: Instant::now(),
            draining_ports: Some(record.active_ports()),
            own_memory: node.own_memory().cloned(),
            eventfds: node.is_isolated().then(|| node.eventfds()),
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

    pub(super) fn is_draining_on(&self, port: u16) -> bool {
        self.draining_ports.as_ref().is_some_and(|ports| ports.contains(&port))
    }

    /// Ends the node's sessions, once its last replies have left or their time is up. Returns its ports at that moment.
    pub(super) fn try_finish_draining(&mut self, threads: &Threads) -> Option<BTreeSet<u16>> {
        self.draining_ports.as_ref()?;
        if self.since.elapsed() < DRAIN_TIMEOUT && !threads.is_drained(self.slot) {
            return None;
        }
        threads.stop_sending(self.slot);
        threads.end_sessions(self.slot);
        self.draining_ports.take()
    }

    /// Takes a node that has drained as far as it can go, and returns whether its slot is now free.
    pub(super) fn try_reclaim(&mut self, threads: &Threads, roster: &mut Roster, umem: &Umem) -> bool {
        if self.draining_ports.is_some() || threads.has_in_transit(self.slot) {
            return false;
        }
        roster.remove(self.slot);

        // What an isolated node still maps is of no use to it, because no other node will be given that memory.
        let may_reach_frames = self.own_memory.is_none() && umem.is_leased(self.slot.into());
        if may_reach_frames || threads.has_in_flight(self.slot) || umem.restore_send_area(self.slot.into()).is_err() {
            return false;
        }
        threads.detach_node(self.slot);
        if let Some(eventfds) = self.eventfds.take() {
            drop_in_background(eventfds);
        }
        true
    }
}

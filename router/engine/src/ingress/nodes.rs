//! A loop's dealings with its nodes: their coming, showing them their packets, and taking frames back.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::inbox::{Corrupt, Standing};
use super::{InboxWriter, Ingress};
use crate::{DropReason, Nanos, NodeSlot, Waker};

/// Somebody who needs to be told of work. Telling may take a system call, which is for the daemon to make.
pub enum Wake<'a> {
    /// A node has new events.
    Node(&'a Waker),
    /// Another loop has been passed packets.
    Loop(u8),
    /// This node's lane is corrupt. It gets no more packets, and should be detached.
    Corrupt(NodeSlot),
}

impl Ingress<'_> {
    /// Starts giving a node sessions of its port.
    pub fn attach(&mut self, inbox: InboxWriter) {
        let node = usize::from(inbox.node);
        self.engine.stalls[node].fetch_and(!(1 << self.index), Ordering::Relaxed);
        self.inboxes[node] = Some(inbox);
        self.poll_commands_of(node as NodeSlot);
    }

    /// Takes back the frames that nodes have finished with.
    #[inline]
    pub fn reclaim(&mut self) {
        for inbox in self.inboxes.iter_mut().flatten().filter(|inbox| inbox.standing() == Standing::Serving) {
            let told = |index| self.sessions.free(&mut self.free_indices, index);
            if let Err(Corrupt) = inbox.reclaim(&mut self.stock, told) {
                inbox.stop(Standing::Corrupt);
            }
            if self.has_stalled_nodes && inbox.is_reading() {
                self.engine.stalls[usize::from(inbox.node)].fetch_and(!(1 << self.index), Ordering::Relaxed);
            }
        }
        self.stock.frames.settle();
        self.stock.large_buffers.settle();
    }

    /// Shows nodes all that has been lent to them, and says who must be woken. Returns the least
    /// [patience](net64_abi::lane::MAX_BATCH_DELAY) of those that were shown anything, or zero if another loop was.
    #[inline]
    pub fn publish(&mut self, mut wake: impl FnMut(Wake<'_>)) -> Duration {
        // What crosses to another loop may be for any node.
        let mut patience = if self.loops_to_wake == 0 { u64::MAX } else { 0 };
        for inbox in self.inboxes.iter_mut().flatten() {
            let outcome = match inbox.standing() {
                Standing::Serving => inbox.publish(),
                Standing::Corrupt => Err(Corrupt),
                Standing::Withdrawn => continue,
            };
            match outcome {
                Ok(true) => {
                    wake(Wake::Node(&inbox.waker));
                    patience = patience.min(inbox.patience());
                }
                Ok(false) => {}
                Err(Corrupt) => {
                    inbox.stop(Standing::Withdrawn);
                    wake(Wake::Corrupt(inbox.node));
                }
            }
        }
        while self.loops_to_wake != 0 {
            wake(Wake::Loop(self.loops_to_wake.trailing_zeros() as u8));
            self.loops_to_wake &= self.loops_to_wake - 1;
        }
        Duration::from_nanos(patience)
    }

    /// Sees how every node is keeping up, and tells the other loops of those that have stalled or resumed.
    pub(super) fn review_nodes(&mut self, now: Nanos) {
        self.count_stale();
        let ours = 1 << self.index;
        self.has_stalled_nodes = false;
        for (inbox, stalls) in self.inboxes.iter_mut().zip(&self.engine.stalls) {
            let is_stalled = inbox.as_mut().is_some_and(|inbox| inbox.review(now));
            if is_stalled != (stalls.load(Ordering::Relaxed) & ours != 0) {
                stalls.fetch_xor(ours, Ordering::Relaxed);
            }
            self.has_stalled_nodes |= is_stalled;
        }
    }

    /// Brings the count of stale packets up to date.
    pub fn count_stale(&mut self) {
        let stale = self.inboxes.iter_mut().flatten().map(InboxWriter::count_stale).sum();
        self.counters.count_drops(DropReason::Stale, stale);
    }

    /// How many frames a node holds from this loop, and how many packets it has had from it.
    pub fn lent_to(&self, node: NodeSlot) -> (u32, u64) {
        self.inboxes[usize::from(node)]
            .as_ref()
            .map_or((0, 0), |inbox| (inbox.held() + inbox.withheld(), inbox.packets()))
    }

    /// How many of this loop's share of frames and large buffers are neither with a node nor with the kernel. Over all
    /// loops, the three add up to [`Layout::receive_places`](crate::Layout::receive_places).
    pub fn unused_places(&self) -> u32 {
        (self.stock.frames.unused() + self.stock.large_buffers.unused() + self.outward.len() as i64).max(0) as u32
    }
}

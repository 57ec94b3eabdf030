//! A node's way out, and what becomes of its sessions.

use net64_abi::packet::Flow;
use net64_abi::record::EventRecord;

use super::inbox::Standing;
use super::{InboxWriter, Ingress, Kernel};
use crate::sessions::{Entry, State};
use crate::{DropReason, Nanos, NodeSlot};

impl Ingress<'_> {
    /// Stops or resumes giving a node new sessions.
    pub fn set_draining(&mut self, node: NodeSlot, draining: bool) {
        self.inboxes[usize::from(node)].iter_mut().for_each(|inbox| inbox.draining = draining);
    }

    /// Says whether a node has yet to be given its lanes. If so it is told of no inheritance, because another router could
    /// take over first, and would take it that the node had heard.
    pub fn set_awaited(&mut self, node: NodeSlot, awaited: bool) {
        self.inboxes[usize::from(node)].iter_mut().for_each(|inbox| inbox.awaited = awaited);
    }

    /// The first step of a node's leaving: it gets nothing more. Its sessions stay, so that its last replies can go.
    pub fn withdraw(&mut self, node: NodeSlot, kernel: &mut impl Kernel, now: Nanos) {
        self.reclaim();
        self.run_last_commands(node, kernel, now);
        self.inbox(node).into_iter().for_each(|inbox| inbox.stop(Standing::Withdrawn));
        self.end_hand_offs_of(node, now);
        self.close_mail(node);
    }

    /// Whether letters or offers of a node that has been withdrawn are still on their way. It cannot be detached until they
    /// have arrived, so those for a node that has stalled are dropped.
    pub fn has_business(&mut self, node: NodeSlot) -> bool {
        for reader in (0..self.engine.layout.max_nodes).filter(|&reader| self.engine.is_stalled(reader)) {
            self.drop_letters(reader, |sender| sender == node);
        }
        self.inbox(node).is_some_and(|inbox| inbox.withheld() > 0)
    }

    /// The second step, once its outbox is no longer read. If its pool inherits, each accepted session goes to another
    /// node. The rest close, and their clients' next packets open new ones.
    pub fn end_sessions(&mut self, node: NodeSlot, now: Nanos) {
        let leaver = self.inboxes[usize::from(node)].as_ref();
        let inheriting_port = leaver.filter(|inbox| inbox.pool.inherit).map(|inbox| inbox.port);
        self.visit(0..self.flows.positions(), |this, position, index, entry| {
            let identity = entry.identity();
            if identity.node() != node {
                return;
            }
            let port = inheriting_port.filter(|_| matches!(identity.state(), State::Accepted | State::Inherited));
            match port.and_then(|port| this.choose_heir(port, &entry.key(identity.is_v6()).flow())) {
                Some(heir) => _ = this.sessions.assign(index, entry, identity, heir, State::Inherited),
                None => {
                    this.sessions.advance(index, entry, identity, State::Closed);
                    this.forget_closed(position, index, entry);
                }
            }
        });
        if inheriting_port.is_some() {
            self.tell_heirs(now);
        }
    }

    /// The node that would get a new session or, failing that, one that is draining or has stalled.
    fn choose_heir(&self, port: u16, flow: &Flow) -> Option<NodeSlot> {
        let rank = |inbox: &&InboxWriter| (self.engine.is_stalled(inbox.node), inbox.draining, self.rank(inbox, flow));
        self.inboxes.iter().flatten().filter(|inbox| inbox.serves(port)).min_by_key(rank).map(|inbox| inbox.node)
    }

    /// Tells nodes of the sessions that they have inherited, as far as they have room. Expiry calls it again until all are.
    pub(super) fn tell_heirs(&mut self, now: Nanos) {
        self.has_untold_heirs = false;
        self.visit(0..self.flows.positions(), |this, _, index, entry| {
            if entry.identity().state() == State::Inherited {
                this.has_untold_heirs |= this.tell_heir(index, entry, now).is_err();
            }
        });
    }

    /// Until this succeeds, the session's packets are dropped, so its node hears of it before any of them.
    #[cold]
    pub(super) fn tell_heir(&mut self, index: u32, entry: &Entry, now: Nanos) -> Result<(), DropReason> {
        let identity = entry.identity();
        let inbox = self.inboxes[usize::from(identity.node())].as_mut().filter(|inbox| !inbox.awaited);
        let inbox = inbox.ok_or(DropReason::NodeStalled)?;
        inbox.check_room(false)?;
        let frame = self.stock.frames.free.pop().ok_or(DropReason::NodeFull)?;
        self.sessions.advance(index, entry, identity, State::Accepted);
        self.memory.write(frame, self.sessions.notice(index, entry, EventRecord::INHERITED, now));
        inbox.lend_other(frame, false);
        Ok(())
    }

    /// The last step, once the node is known to have no mapping left: its frames come back, and its slot is empty.
    pub fn detach(&mut self, node: NodeSlot) -> Option<InboxWriter> {
        let mut inbox = self.inboxes[usize::from(node)].take()?;
        _ = inbox.reclaim(&mut self.stock, |index| self.sessions.free(&mut self.free_indices, index));
        self.counters.count_drops(DropReason::Stale, inbox.count_stale());
        self.counters.count_drops(DropReason::NodeLeft, inbox.packets_held().into());
        inbox.reclaim_all(&mut self.stock, |index| self.sessions.free(&mut self.free_indices, index));
        Some(inbox)
    }
}

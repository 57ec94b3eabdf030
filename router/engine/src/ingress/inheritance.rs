//! What becomes of the sessions of a node that has left.
//!
//! If its pool inherits, each accepted session gets a new owner. The session stays in the state [`State::Inherited`],
//! and its packets are dropped, until that node has had room to be told of it.

use net64_abi::address::Address;
use net64_abi::record::EventRecord;

use super::flows::Scan;
use super::frame_pool::BufferSize;
use super::nodes::Node;
use super::placement::choose_new_owner;
use super::tables::{Tables, info_of};
use crate::counters::DropReason;
use crate::layout::{Layout, NodeSlot};
use crate::sessions::{Session, State};
use crate::time::Nanos;

pub(super) struct Inheritance {
    /// The sessions whose new owner may not have been told yet. It never grows, and takes memory only once it is used.
    untold: Vec<Untold>,
    /// By node slot: how many of `untold` are that node's. While none of those nodes has room, the list is not read.
    untold_by_node: Box<[u32]>,
}

#[derive(Clone, Copy)]
struct Untold {
    session: Address,
    new_owner: NodeSlot,
}

impl Inheritance {
    pub(super) fn new(layout: &Layout) -> Self {
        Self {
            untold: Vec::with_capacity(layout.max_sessions as usize),
            untold_by_node: bytemuck::zeroed_slice_box(layout.max_nodes.into()),
        }
    }

    /// Passes on or closes every session of a node that has left. A closed one's next packet opens a new session.
    pub(super) fn end_sessions_of(&mut self, tables: &mut Tables<'_>, node: NodeSlot, now: Nanos) {
        let inherits = tables.nodes.get(node).is_some_and(|node| node.policy().inherit);
        let mut scan = Scan::new(0..tables.flows.positions());
        while let Some(local) = scan.next(&tables.flows) {
            let session = local.session;
            if session.node() != node {
                continue;
            }
            if inherits
                && matches!(session.state(), State::Accepted | State::Inherited)
                && let Some(new_owner) = choose_new_owner(tables, &session.key().flow())
            {
                tables.sessions.assign(session, new_owner, State::Inherited);
            } else {
                tables.sessions.advance(session, State::Closed);
                tables.flows.forget(local);
            }
        }
        if inherits {
            self.find_untold(tables, now);
        }
    }

    /// Lists all of the loop's inherited sessions afresh, and tells their new owners as far as those have room.
    pub(super) fn find_untold(&mut self, tables: &mut Tables<'_>, now: Nanos) {
        self.untold.clear();
        self.untold_by_node.fill(0);
        let mut scan = Scan::new(0..tables.flows.positions());
        while let Some(local) = scan.next(&tables.flows) {
            let session = local.session;
            if session.state() == State::Inherited && tell_new_owner(tables, session, now).is_err() {
                self.untold.push(Untold { session: tables.flows.address(session), new_owner: session.node() });
                self.untold_by_node[usize::from(session.node())] += 1;
            }
        }
    }

    /// Tells more new owners of their sessions, if any of them has got room since the last try.
    pub(super) fn tell_more(&mut self, tables: &mut Tables<'_>, now: Nanos) {
        let is_owed_news = |node: &Node| self.untold_by_node[usize::from(node.slot())] > 0;
        if !tables.nodes.iter().any(|node| is_owed_news(node) && can_be_told(node)) {
            return;
        }
        self.untold.retain(|&Untold { session, new_owner }| {
            if !tables.nodes.get(new_owner).is_some_and(can_be_told) {
                return true;
            }
            // One of its packets may have caused the telling already, or it may have been kicked.
            if let Some(session) = tables.flows.find_open(session)
                && session.state() == State::Inherited
                && tell_new_owner(tables, session, now).is_err()
            {
                return true;
            }
            self.untold_by_node[usize::from(new_owner)] -= 1;
            false
        });
    }
}

fn can_be_told(node: &Node) -> bool {
    !node.is_awaited() && node.inbox.check_room(BufferSize::Frame).is_ok()
}

/// Tells a node of a session that it has inherited, which makes that an ordinary accepted session.
///
/// A node that is awaited is told nothing. Another router could take over before the node came back, and would take it
/// that the node had heard.
#[cold]
pub(super) fn tell_new_owner(tables: &mut Tables<'_>, session: Session<'_>, now: Nanos) -> Result<(), DropReason> {
    let new_owner = tables.nodes.get_mut(session.node()).filter(|node| !node.is_awaited());
    let room = new_owner.ok_or(DropReason::NodeStalled)?.inbox.room(BufferSize::Frame)?;
    let buffer = tables.frame_pool.take(BufferSize::Frame).ok_or(DropReason::NodeFull)?;
    tables.sessions.advance(session, State::Accepted);
    tables.frame_pool.write(buffer.packet_info(), info_of(session));
    tables.frame_pool.write(buffer.record(), tables.sessions.event(session, EventRecord::INHERITED, now));
    room.lend_event(buffer);
    Ok(())
}

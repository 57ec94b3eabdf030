//! Looking up a loop's nodes and sessions.

use net64_abi::address::Address;

use super::inbox::Standing;
use super::{InboxWriter, Ingress};
use crate::NodeSlot;
use crate::key::Key;
use crate::sessions::{Entry, Identity};

impl<'a> Ingress<'a> {
    #[inline]
    pub(super) fn inbox(&mut self, node: NodeSlot) -> Option<&mut InboxWriter> {
        self.inboxes.get_mut(usize::from(node))?.as_mut()
    }

    /// The same, unless the node is on its way out.
    pub(super) fn serving(&mut self, node: NodeSlot) -> Option<&mut InboxWriter> {
        self.inbox(node).filter(|inbox| inbox.standing() == Standing::Serving)
    }

    /// The same by an address, which may be any.
    pub(super) fn listed(&mut self, node: Address) -> Option<&mut InboxWriter> {
        self.serving(node.index() as NodeSlot).filter(|inbox| inbox.address == node)
    }

    /// The position in the flow table, the index and the entry of a flow's session.
    #[inline]
    pub(super) fn find(&self, hash: u32, key: &Key) -> Option<(usize, u32, &'a Entry)> {
        let is_it = |index| self.sessions.entry(index).filter(|entry| entry.has_key(key)).map(|entry| (index, entry));
        self.flows.find(hash, is_it).map(|(position, (index, entry))| (position, index, entry))
    }

    pub(super) fn position_of(&self, index: u32, entry: &Entry) -> Option<usize> {
        let hash = self.flows.hasher().hash(&entry.key(entry.identity().is_v6()));
        self.flows.find(hash, |found| (found == index).then_some(())).map(|(position, ())| position)
    }

    /// An open session of that node's on this loop.
    pub(super) fn own_session(&self, node: NodeSlot, session: Address) -> Option<(&'a Entry, Identity)> {
        self.sessions.find(session).filter(|(_, identity)| (identity.node(), identity.home()) == (node, self.index))
    }
}

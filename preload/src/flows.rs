//! The sessions that each client has. A send to any other address goes through the kernel.

use std::collections::hash_map::Entry;
use std::net::SocketAddr;

use foldhash::HashMap;
use net64_node::Session;

/// The router's limit on sessions bounds this table.
#[derive(Default)]
pub(crate) struct Flows(HashMap<SocketAddr, Vec<Flow>>);

pub(crate) struct Flow {
    pub(crate) session: Session,
    /// The server's address and port that the client used.
    pub(crate) local: SocketAddr,
    /// The longest payload that the kernel has agreed to send there without fragments.
    pub(crate) longest_whole: usize,
}

/// A payload of this length fits the smallest MTU of IPv6.
const ALWAYS_WHOLE: usize = 1232;

impl Flows {
    /// Notes a datagram from a client. Replies then leave from the address that it came to.
    #[inline]
    pub(crate) fn note_datagram(&mut self, session: Session, peer: SocketAddr, local: SocketAddr) {
        let flows = self.0.entry(peer).or_insert_with(|| Vec::with_capacity(1));
        match flows.iter().position(|flow| flow.session == session) {
            Some(position) => flows[..=position].rotate_right(1),
            None => {
                flows.retain(|flow| flow.local != local);
                flows.insert(0, Flow { session, local, longest_whole: ALWAYS_WHOLE });
            }
        }
    }

    /// Returns the client's flow that was last used, among those whose server's address `suits`.
    #[inline]
    pub(crate) fn find(&mut self, peer: SocketAddr, suits: impl Fn(SocketAddr) -> bool) -> Option<&mut Flow> {
        self.0.get_mut(&peer)?.iter_mut().find(|flow| suits(flow.local))
    }

    pub(crate) fn remove(&mut self, session: Session, peer: SocketAddr) {
        if let Entry::Occupied(mut entry) = self.0.entry(peer) {
            entry.get_mut().retain(|flow| flow.session != session);
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }
}

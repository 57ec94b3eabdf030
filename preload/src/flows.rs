//! The sessions that each client has. A send to any other address goes through the kernel.

use std::collections::hash_map::Entry;
use std::net::SocketAddr;

use foldhash::HashMap;
use net64_node::Session;
use smallvec::SmallVec;

/// The router's limit on sessions bounds this table.
#[derive(Default)]
pub(crate) struct Flows {
    /// A client has a flow for each of the server's addresses and ports that it uses, with the last used first.
    by_client: HashMap<SocketAddr, SmallVec<[Flow; 1]>>,
    count: usize,
}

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
    #[cold]
    pub(crate) fn open(&mut self, session: Session, peer: SocketAddr, local: SocketAddr) {
        self.remove_if(peer, |flow| flow.local == local);
        self.by_client.entry(peer).or_default().insert(0, Flow { session, local, longest_whole: ALWAYS_WHOLE });
        self.count += 1;
    }

    /// Notes a datagram from a client. Replies then leave from the address that it came to.
    #[inline]
    pub(crate) fn note_datagram(&mut self, session: Session, peer: SocketAddr) {
        if self.count > self.by_client.len()
            && let Some(flows) = self.by_client.get_mut(&peer)
            && let Some(position) = flows.iter().position(|flow| flow.session == session)
        {
            flows[..=position].rotate_right(1);
        }
    }

    /// Returns the client's flow that was last used, among those whose server's address `suits`.
    #[inline]
    pub(crate) fn find(&mut self, peer: SocketAddr, suits: impl Fn(SocketAddr) -> bool) -> Option<&mut Flow> {
        self.by_client.get_mut(&peer)?.iter_mut().find(|flow| suits(flow.local))
    }

    #[cold]
    pub(crate) fn remove(&mut self, session: Session, peer: SocketAddr) {
        self.remove_if(peer, |flow| flow.session == session);
    }

    fn remove_if(&mut self, peer: SocketAddr, has_ended: impl Fn(&Flow) -> bool) {
        if let Entry::Occupied(mut entry) = self.by_client.entry(peer)
            && let Some(position) = entry.get().iter().position(has_ended)
        {
            entry.get_mut().remove(position);
            self.count -= 1;
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }
}

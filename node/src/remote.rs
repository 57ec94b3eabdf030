//! What the node knows of other hosts: their nodes, the sessions that they relay to it, and the keys that it cares about.
//!
//! The [gateway](net64_abi::gateway)'s notices keep it up to date, in the inbox's order. So a node leaves after its last message.

#![allow(clippy::disallowed_types, reason = "no packet of this host's own sessions comes this way")]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use net64_abi::address::Address;
use net64_abi::gateway::{ASK, CLAIM, GATEWAY_HELLO, HOST_LOST, JOINED, LEFT, OWNER, RECEIPT, WATCH};
use net64_abi::record::{EventRecord, MessageHeader};

use crate::sessions::Phase;
use crate::{CloseReason, Event, NodeId, Session};

#[derive(Default)]
pub(crate) struct Remote {
    state: Mutex<State>,
    /// A new gateway has yet to be told of the keys. It changes only under the lock.
    owes_keys: AtomicBool,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) gateway: Option<Address>,
    pub(crate) nodes: BTreeMap<Address, Peer>,
    pub(crate) sessions: BTreeMap<Address, Relayed>,
    pub(crate) keys: Keys,
}

pub(crate) struct Peer {
    pub(crate) name: String,
    pub(crate) port: u16,
    pub(crate) listing: u64,
    /// Whether its leaving is an event.
    pub(crate) is_watched: bool,
    /// For each message that it has not read, whether that is large.
    pub(crate) unread: VecDeque<bool>,
    pub(crate) unread_large: u32,
}

pub(crate) struct Relayed {
    pub(crate) phase: Phase,
    pub(crate) peer: SocketAddr,
    pub(crate) offer: u64,
}

#[derive(Default)]
pub(crate) struct Keys {
    pub(crate) claimed: BTreeSet<String>,
    pub(crate) prefixes: BTreeSet<String>,
    /// Those that the node believes to have an owner. A new gateway is asked about each, because it may have none by then.
    pub(crate) owned: BTreeSet<String>,
}

impl Keys {
    pub(crate) fn cares_about(&self, key: &str) -> bool {
        self.claimed.contains(key) || self.prefixes.iter().any(|prefix| key.starts_with(prefix))
    }
}

impl Remote {
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn owes_keys(&self) -> bool {
        self.owes_keys.load(Relaxed)
    }

    /// The requests that a new gateway is owed, each with its key.
    pub(crate) fn take_owed(&self) -> Vec<(u16, String)> {
        let State { keys, .. } = &*self.lock();
        self.owes_keys.store(false, Relaxed);
        let all = [(ASK, &keys.owned), (WATCH, &keys.prefixes), (CLAIM, &keys.claimed)];
        all.into_iter().flat_map(|(kind, keys)| keys.iter().map(move |key| (kind, key.clone()))).collect()
    }

    /// Takes a notice in, and returns whether it is an event too.
    pub(crate) fn hear(
        &self,
        from: Address,
        notice: &EventRecord,
        payload: &[u8],
        events: &mut Vec<Event<'static>>,
    ) -> bool {
        let state = &mut *self.lock();
        if notice.kind == GATEWAY_HELLO {
            state.lose_hosts(|_| true, events);
            state.gateway = Some(from);
            self.owes_keys.store(!(state.keys.claimed.is_empty() && state.keys.prefixes.is_empty()), Relaxed);
        }
        state.gateway == Some(from) && state.hear(notice, payload, events).is_some()
    }

    pub(crate) fn lose_gateway(&self, gateway: Address, events: &mut Vec<Event<'static>>) {
        let mut state = self.lock();
        if state.gateway.take_if(|known| *known == gateway).is_some() {
            state.lose_hosts(|_| true, events);
        }
    }
}

impl State {
    /// `None` if it is no event.
    fn hear(&mut self, notice: &EventRecord, payload: &[u8], events: &mut Vec<Event<'static>>) -> Option<()> {
        use EventRecord as E;
        if matches!(notice.kind, E::PACKET | E::ROAMED | E::CLOSED | E::FENCED | E::OFFERED | E::HANDED_OFF | E::STAYED)
        {
            return Some(());
        }
        let (note, rest) = payload.split_at_checked(size_of::<MessageHeader>())?;
        let MessageHeader { node, number } = bytemuck::pod_read_unaligned(note);
        let node = Address::from_bits(node);
        match notice.kind {
            E::MESSAGE => {
                self.nodes.entry(node).and_modify(|peer| peer.is_watched = true);
                return Some(());
            }
            OWNER => {
                let key = str::from_utf8(rest).ok().filter(|key| self.keys.cares_about(key))?;
                _ = if node.to_bits() == 0 {
                    self.keys.owned.remove(key)
                } else {
                    self.keys.owned.insert(key.to_owned())
                };
                return Some(());
            }
            JOINED => {
                let (name, port, unread) =
                    (String::from_utf8_lossy(rest).into_owned(), notice.peer_port, VecDeque::new());
                self.nodes
                    .insert(node, Peer { name, port, listing: number, is_watched: false, unread, unread_large: 0 });
            }
            RECEIPT => {
                let Peer { unread, unread_large, .. } = self.nodes.get_mut(&node)?;
                *unread_large -= unread.drain(..unread.len().min(number as usize)).map(u32::from).sum::<u32>();
            }
            LEFT => events.extend(self.nodes.remove_entry(&node).and_then(farewell)),
            HOST_LOST => self.lose_hosts(|host| u64::from(host) == number, events),
            _ => {}
        }
        None
    }

    fn lose_hosts(&mut self, is_lost: impl Fn(u16) -> bool, events: &mut Vec<Event<'static>>) {
        let closed = |(session, Relayed { peer, .. })| Event::Closed {
            session: Session(session),
            peer,
            reason: CloseReason::HostLost,
        };
        events.extend(self.sessions.extract_if(.., |session, _| is_lost(session.host())).map(closed));
        events.extend(self.nodes.extract_if(.., |node, _| is_lost(node.host())).filter_map(farewell));
    }
}

fn farewell((node, peer): (Address, Peer)) -> Option<Event<'static>> {
    peer.is_watched.then_some(Event::NodeLeft { node: NodeId(node), unread: peer.unread.len() as u64 })
}

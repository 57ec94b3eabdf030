//! A socket's table of client addresses, and of the session that replies to each go to.
//!
//! It has an entry for each of the node's open sessions, so the router's limit on those bounds it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use super::departed::{Departed, DepartedClient, History};
use crate::{Session, addresses};

#[derive(Default)]
pub(super) struct Clients {
    by_address: HashMap<SocketAddr, Client>,
    by_session: HashMap<Session, Flow>,
    /// The sessions that replies do not go to, because their client has since used another of the server's addresses.
    displaced: BTreeSet<(SocketAddr, Session)>,
    /// The server's address that a client last used, if that session has ended before the client's older ones.
    last_used: HashMap<SocketAddr, Option<IpAddr>>,
    departed: Departed,
    /// The scope of every link-local address that has had a session. There is at most one for each of the host's links.
    scopes: BTreeSet<u32>,
}

/// An address that has a session.
pub(super) struct Client {
    /// The session of its last datagram.
    pub(super) session: Session,
    /// Whether the session's token has merely come from this address, while the session's replies go to another.
    pub(super) is_claimed: bool,
    /// Whether datagrams that were sent to it first may still be waiting in the router.
    pub(super) is_connecting: bool,
    pub(super) history: History,
}

/// The addresses of a session.
struct Flow {
    /// The address that replies go to.
    peer: SocketAddr,
    /// Another address that the session's token has come from.
    claimed: Option<SocketAddr>,
    /// The server's address, if it is known.
    local_ip: Option<IpAddr>,
}

impl Clients {
    pub(super) fn get_mut(&mut self, peer: SocketAddr) -> Option<&mut Client> {
        self.by_address.get_mut(&peer)
    }

    /// What is remembered of an address that has no session.
    pub(super) fn departed_mut(&mut self, peer: SocketAddr) -> Option<&mut DepartedClient> {
        self.departed.get_mut(peer)
    }

    /// Adds the scope to a link-local address that has none, if the address has a session on some link.
    #[inline]
    pub(super) fn with_scope(&self, peer: SocketAddr) -> SocketAddr {
        if !matches!(peer, SocketAddr::V6(peer) if peer.ip().is_unicast_link_local() && peer.scope_id() == 0) {
            return peer;
        }
        let mut scoped = self.scopes.iter().map(|&scope| addresses::join(peer.ip(), peer.port(), || scope));
        scoped.find(|scoped| self.by_address.contains_key(scoped)).unwrap_or(peer)
    }

    /// Whether any address has several sessions, or has lost the one that it last used.
    pub(super) fn has_shared_addresses(&self) -> bool {
        !self.displaced.is_empty() || !self.last_used.is_empty()
    }

    /// The address that a session's replies go to.
    pub(super) fn peer_of(&self, session: Session) -> Option<SocketAddr> {
        self.by_session.get(&session).map(|flow| flow.peer)
    }

    /// The server's address that `peer` last used, if that is known.
    pub(super) fn local_ip_for(&mut self, peer: SocketAddr) -> Option<IpAddr> {
        match self.by_address.get(&peer) {
            Some(client) => self.by_session.get(&client.session)?.local_ip,
            None => self.departed.get_mut(peer)?.local_ip,
        }
    }

    /// Every session whose replies go to `peer`, with the one that is in use last.
    pub(super) fn sessions_at(&self, peer: SocketAddr) -> Vec<Session> {
        let in_use = self.by_address.get(&peer).map(|client| client.session);
        self.displaced_at(peer).chain(in_use).filter(|&session| self.peer_of(session) == Some(peer)).collect()
    }

    /// Adds a session, to which the replies to `peer` go from now on. Returns what is known of that address.
    pub(super) fn open(&mut self, session: Session, peer: SocketAddr, local_ip: Option<IpAddr>) -> History {
        if self.by_session.contains_key(&session) {
            return self.link(session, peer);
        }
        self.last_used.remove(&peer);
        // A session that the socket opens for a departed client has the server's address that the last one had.
        let local_ip = local_ip.or_else(|| self.local_ip_for(peer));
        self.by_session.insert(session, Flow { peer, claimed: None, local_ip });
        self.link(session, peer)
    }

    /// Has the replies to `peer` go to this session, if it is still one of that address's.
    pub(super) fn prefer(&mut self, session: Session, peer: SocketAddr) {
        self.last_used.remove(&peer);
        if self.displaced.contains(&(peer, session)) {
            self.link(session, peer);
        }
    }

    /// Records that a session's token has come from another address than its own.
    pub(super) fn claim(&mut self, session: Session, peer: SocketAddr) {
        let Some(flow) = self.by_session.get_mut(&session) else { return };
        if let Some(earlier) = flow.claimed.replace(peer) {
            self.unlink(session, earlier);
        }
        self.link(session, peer);
    }

    /// Moves a session to the address that it has claimed.
    pub(super) fn confirm(&mut self, session: Session) {
        let Some(flow) = self.by_session.get_mut(&session) else { return };
        let Some(peer) = flow.claimed.take() else { return };
        let before = std::mem::replace(&mut flow.peer, peer);
        self.unlink(session, before);
        self.link(session, peer);
    }

    /// Removes a session. If that was its address's last, the address is remembered as departed.
    pub(super) fn end(&mut self, session: Session) {
        let Some(Flow { peer, claimed, local_ip }) = self.by_session.remove(&session) else { return };
        if let Some(claimed) = claimed {
            self.unlink(session, claimed);
        }
        let was_in_use = self.by_address.get(&peer).is_some_and(|client| client.session == session);
        let local_ip = self.last_used.get(&peer).copied().unwrap_or(local_ip);
        if let Some(history) = self.unlink(session, peer) {
            self.departed.insert(peer, DepartedClient { local_ip, history });
        } else if was_in_use {
            self.last_used.insert(peer, local_ip);
        }
    }

    /// Forgets that the socket's user has accepted or admitted an address.
    pub(super) fn withdraw_approval(&mut self, peer: SocketAddr) {
        if let Some(client) = self.by_address.get_mut(&peer) {
            client.history.is_approved = false;
        } else if let Some(client) = self.departed.get_mut(peer) {
            client.history.is_approved = false;
        }
    }

    /// Makes `session` the one that is in use at `peer`, and returns what is known of that address.
    fn link(&mut self, session: Session, peer: SocketAddr) -> History {
        let scope = addresses::scope_of(peer);
        if scope != 0 {
            self.scopes.insert(scope);
        }
        let is_claimed = self.peer_of(session) != Some(peer);
        match self.by_address.entry(peer) {
            Entry::Vacant(entry) => {
                let history = self.departed.remove(peer).map(|departed| departed.history).unwrap_or_default();
                entry.insert(Client { session, is_claimed, is_connecting: false, history }).history
            }
            Entry::Occupied(entry) => {
                let client = entry.into_mut();
                if client.session != session {
                    self.displaced.remove(&(peer, session));
                    self.displaced.insert((peer, client.session));
                }
                client.session = session;
                client.is_claimed = is_claimed;
                client.history
            }
        }
    }

    /// Takes a session away from an address. If it has no other, this returns what was known of the address.
    fn unlink(&mut self, session: Session, peer: SocketAddr) -> Option<History> {
        let successor = self.displaced_at(peer).next();
        match successor {
            None => {
                self.last_used.remove(&peer);
                self.by_address.remove(&peer).map(|client| client.history)
            }
            Some(successor) => {
                if self.by_address.get(&peer).is_some_and(|client| client.session == session) {
                    self.link(successor, peer);
                }
                self.displaced.remove(&(peer, session));
                None
            }
        }
    }

    fn displaced_at(&self, peer: SocketAddr) -> impl Iterator<Item = Session> {
        let all = (peer, Session::from_bits(0))..=(peer, Session::from_bits(u64::MAX));
        self.displaced.range(all).map(|&(_, session)| session)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_that_a_client_last_used_is_kept_whichever_of_its_sessions_ends_first() {
        let peer = SocketAddr::from(([192, 0, 2, 1], 1));
        let local_ip = |number: u8| Some(IpAddr::from([198, 51, 100, number]));
        for order in [[1, 2], [2, 1]] {
            let mut clients = Clients::default();
            for number in [1, 2] {
                clients.open(Session::from_bits(number.into()), peer, local_ip(number));
            }
            for number in order {
                clients.end(Session::from_bits(number));
            }
            assert_eq!(clients.local_ip_for(peer), local_ip(2), "{order:?}");
        }
    }

    #[test]
    fn after_any_changes_each_address_has_one_of_its_own_sessions_and_nothing_is_left_at_the_end() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut clients = Clients::default();
            for _ in 0..200 {
                let session = Session::from_bits(random.u64(1..=8));
                let peer = SocketAddr::from(([192, 0, 2, 1], random.u16(1..=3)));
                match (random.u8(..4), clients.peer_of(session)) {
                    (_, None) => _ = clients.open(session, peer, None),
                    (0, Some(own)) if own != peer => clients.claim(session, peer),
                    (1, Some(_)) => clients.confirm(session),
                    (2, Some(_)) => clients.end(session),
                    (_, Some(own)) => {
                        clients.prefer(session, own);
                        assert_eq!(clients.by_address[&own].session, session, "seed {seed}");
                    }
                }

                let mut expected = BTreeSet::new();
                for (&session, flow) in &clients.by_session {
                    expected.extend([Some(flow.peer), flow.claimed].into_iter().flatten().map(|peer| (peer, session)));
                }
                let mut linked = clients.displaced.clone();
                for (&peer, client) in &clients.by_address {
                    assert!(linked.insert((peer, client.session)), "seed {seed}");
                    assert_eq!(client.is_claimed, clients.peer_of(client.session) != Some(peer), "seed {seed}");
                }
                assert_eq!(linked, expected, "seed {seed}");
            }

            for bits in 1..=8 {
                clients.end(Session::from_bits(bits));
            }
            assert!(clients.by_address.is_empty() && clients.displaced.is_empty(), "seed {seed}");
        }
    }
}

//! A socket's sending half, which knows the session at each address.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use super::groups::is_group;
use crate::{Event, Outbox, SendError, Session, UnreachableReason, addresses};

pub(super) struct Writer {
    out: Outbox,
    by_address: HashMap<SocketAddr, SessionsAtAddress>,
    by_session: HashMap<Session, AddressesOfSession>,
    /// The scope of every link-local address that has had a session. There is at most one for each of the host's links.
    scopes: BTreeSet<u32>,
    /// The last address that could not be sent to first, until the socket's user asks for it.
    unreachable: Option<(SocketAddr, UnreachableReason)>,
}

/// The sessions of one client address. There are two if the client uses two of the server's addresses.
struct SessionsAtAddress {
    /// The session that replies go to.
    first: Session,
    /// This takes the place of `first` only when that ends, so a forged packet cannot turn a player's replies aside.
    second: Option<Session>,
}

struct AddressesOfSession {
    /// The address that replies go to.
    confirmed: SocketAddr,
    /// Another address that the session's token has come from.
    claimed: Option<SocketAddr>,
}

/// What is at an address.
#[derive(Clone, Copy)]
enum Found {
    Confirmed(Session),
    /// The session's token has come from this address, and the address has not been confirmed.
    Claimed(Session, SocketAddr),
}

impl Writer {
    pub(super) fn new(out: Outbox) -> Self {
        Self { out, by_address: HashMap::new(), by_session: HashMap::new(), scopes: BTreeSet::new(), unreachable: None }
    }

    /// The outbox, for its settings. Its sessions must be changed only through this writer.
    pub(super) fn outbox(&mut self) -> &mut Outbox {
        &mut self.out
    }

    pub(super) fn take_unreachable(&mut self) -> Option<(SocketAddr, UnreachableReason)> {
        self.unreachable.take()
    }

    /// Brings the sessions and their addresses up to date with an event.
    pub(super) fn track(&mut self, event: Event<'_>) {
        match event {
            // A group never answers, so its session keeps falling idle, and a send that crossed the notice of that
            // would be lost. Sending first each time cannot be.
            Event::Connected { peer, .. } if is_group(peer.ip()) => {}
            Event::Opened { session, peer, .. }
            | Event::Inherited { session, peer }
            | Event::Connected { session, peer } => {
                self.link(session, peer);
                self.by_session.insert(session, AddressesOfSession { confirmed: peer, claimed: None });
            }
            Event::NewAddress { session, peer, .. } => self.track_new_address(session, peer),
            Event::Closed { session, .. } => self.forget(session),
            Event::Unreachable { peer, reason } => self.unreachable = Some((peer, reason)),
            _ => {}
        }
    }

    fn track_new_address(&mut self, session: Session, peer: SocketAddr) {
        let Some(addresses) = self.by_session.get_mut(&session) else { return };
        if addresses.confirmed == peer {
            // The router has yet to move the session there, or could not, so ask again.
            _ = self.out.confirm_address(session, peer);
            return;
        }
        if let Some(earlier) = addresses.claimed.replace(peer) {
            self.unlink(session, earlier);
        }
        self.link(session, peer);
    }

    fn forget(&mut self, session: Session) {
        let Some(addresses) = self.by_session.remove(&session) else { return };
        if let Some(claimed) = addresses.claimed {
            self.unlink(session, claimed);
        }
        self.unlink(session, addresses.confirmed);
    }

    fn link(&mut self, session: Session, address: SocketAddr) {
        let scope = addresses::scope_of(address);
        if scope != 0 {
            self.scopes.insert(scope);
        }
        let sessions = self.by_address.entry(address).or_insert(SessionsAtAddress { first: session, second: None });
        if sessions.first != session {
            sessions.second = Some(session);
        }
    }

    fn unlink(&mut self, session: Session, address: SocketAddr) {
        let Some(sessions) = self.by_address.get_mut(&address) else { return };
        if sessions.second == Some(session) {
            sessions.second = None;
        } else if sessions.first == session {
            match sessions.second.take() {
                Some(second) => sessions.first = second,
                None => _ = self.by_address.remove(&address),
            }
        }
    }

    fn find(&self, peer: SocketAddr) -> Result<Found, SendError> {
        self.find_exactly(peer).or_else(|| self.find_on_any_link(peer)).ok_or(SendError::Closed)
    }

    fn find_exactly(&self, peer: SocketAddr) -> Option<Found> {
        let session = self.by_address.get(&peer)?.first;
        let is_claimed = self.by_session.get(&session).is_some_and(|addresses| addresses.claimed == Some(peer));
        Some(if is_claimed { Found::Claimed(session, peer) } else { Found::Confirmed(session) })
    }

    /// Finds the session of a link-local address that was given without its scope.
    #[cold]
    fn find_on_any_link(&self, peer: SocketAddr) -> Option<Found> {
        let is_unscoped =
            matches!(peer, SocketAddr::V6(peer) if peer.ip().is_unicast_link_local() && peer.scope_id() == 0);
        if !is_unscoped {
            return None;
        }
        self.scopes.iter().find_map(|&scope| self.find_exactly(addresses::join(peer.ip(), peer.port(), || scope)))
    }

    pub(super) fn flush(&mut self) {
        self.out.flush();
    }

    /// Ends the session at an address. An address that is only claimed cannot end a session.
    pub(super) fn close(&mut self, peer: SocketAddr) -> Result<(), SendError> {
        if let Found::Confirmed(session) = self.find(peer)? {
            self.out.close(session);
            self.forget(session);
        }
        Ok(())
    }

    /// Accepts a session, unless it has closed.
    pub(super) fn accept_session(&mut self, session: Session) {
        _ = self.out.accept(session);
    }

    /// Accepts the session at an address, and confirms the address if it was only claimed.
    pub(super) fn accept(&mut self, peer: SocketAddr) -> Result<(), SendError> {
        match self.find(peer)? {
            Found::Confirmed(session) => self.out.accept(session),
            Found::Claimed(session, peer) => {
                self.out.confirm_address(session, peer)?;
                let moved = AddressesOfSession { confirmed: peer, claimed: None };
                if let Some(before) = self.by_session.insert(session, moved) {
                    self.unlink(session, before.confirmed);
                }
                self.out.accept(session)
            }
        }
    }

    /// Sends to an address. Unless the user accepts clients by hand, it opens a session, accepts it or confirms the
    /// address if the send needs that.
    pub(super) fn send_to(
        &mut self,
        payload: &[u8],
        peer: SocketAddr,
        accepts_manually: bool,
    ) -> Result<(), SendError> {
        let outcome = if accepts_manually { self.send(payload, peer) } else { self.send_and_accept(payload, peer) };
        if outcome != Err(SendError::Closed) {
            return outcome;
        }
        // Where clients need a token or the user's word, a late reply must not let one in without.
        let is_open_to_all = !accepts_manually && !self.out.pool_has_tokens();
        if is_open_to_all || is_group(peer.ip()) { self.out.send_first(peer, payload) } else { outcome }
    }

    /// Sends to the session at an address, and neither opens nor accepts one. A claimed address is only challenged.
    fn send(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        match self.find(peer)? {
            Found::Confirmed(session) => self.out.send(session, payload),
            Found::Claimed(session, peer) => self.out.challenge_address(session, peer, payload),
        }
    }

    /// Sends to the session at an address. It accepts the session or confirms the address if the send needs that.
    fn send_and_accept(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        let outcome = self.find(peer).and_then(|found| match found {
            Found::Confirmed(session) => self.out.send(session, payload),
            Found::Claimed(..) => Err(SendError::NotAccepted),
        });
        match outcome {
            Err(SendError::NotAccepted) => self.accept_then_send(payload, peer),
            _ => outcome,
        }
    }

    /// Sends to a trusted address, whose session is accepted or else opened.
    pub(super) fn send_first(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        match self.accept_then_send(payload, peer) {
            Err(SendError::Closed) => self.out.send_first(peer, payload),
            outcome => outcome,
        }
    }

    fn accept_then_send(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        self.accept(peer)?;
        self.send(payload, peer)
    }
}

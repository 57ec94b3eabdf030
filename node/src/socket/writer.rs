//! A socket's sending half, which knows the session at each address.

use std::collections::HashMap;
use std::net::SocketAddr;

use crate::{Event, Outbox, SendError, Session};

pub(super) struct Writer {
    out: Outbox,
    by_address: HashMap<SocketAddr, SessionsAtAddress>,
    by_session: HashMap<Session, AddressesOfSession>,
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
    Claimed(Session),
}

impl Writer {
    pub(super) fn new(out: Outbox) -> Self {
        Self { out, by_address: HashMap::new(), by_session: HashMap::new() }
    }

    /// Brings the sessions and their addresses up to date with an event.
    pub(super) fn track(&mut self, event: Event<'_>) {
        match event {
            Event::Opened { session, peer }
            | Event::Inherited { session, peer }
            | Event::Connected { session, peer } => {
                self.link(session, peer);
                self.by_session.insert(session, AddressesOfSession { confirmed: peer, claimed: None });
            }
            Event::NewAddress { session, peer } => self.track_new_address(session, peer),
            Event::Closed { session, .. } => self.forget(session),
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
        let session = self.by_address.get(&peer).ok_or(SendError::Closed)?.first;
        let is_claimed = self.by_session.get(&session).is_some_and(|addresses| addresses.claimed == Some(peer));
        Ok(if is_claimed { Found::Claimed(session) } else { Found::Confirmed(session) })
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
            Found::Claimed(session) => {
                self.out.confirm_address(session, peer)?;
                let moved = AddressesOfSession { confirmed: peer, claimed: None };
                if let Some(before) = self.by_session.insert(session, moved) {
                    self.unlink(session, before.confirmed);
                }
                self.out.accept(session)
            }
        }
    }

    /// Sends to the session at an address, and neither opens nor accepts one. A claimed address is only challenged.
    pub(super) fn send(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        match self.find(peer)? {
            Found::Confirmed(session) => self.out.send(session, payload),
            Found::Claimed(session) => self.out.challenge_address(session, peer, payload),
        }
    }

    /// Sends to an address. It opens a session, accepts it or confirms the address if the send needs that.
    pub(super) fn send_and_accept(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        let outcome = self.find(peer).and_then(|found| match found {
            Found::Confirmed(session) => self.out.send(session, payload),
            Found::Claimed(_) => Err(SendError::NotAccepted),
        });
        match outcome {
            // Where clients need a token, a late reply must not let one in without.
            Err(SendError::Closed) if !self.out.pool_has_tokens() => self.out.send_first(peer, payload),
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

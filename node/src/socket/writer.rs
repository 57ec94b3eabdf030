//! A socket's sending half. It turns calls about addresses into calls about sessions.

use std::net::SocketAddr;

use super::clients::Clients;
use super::groups::is_group;
use crate::routes::Routes;
use crate::{CloseReason, Event, Outbox, SendError, Session, UnreachableReason};

pub(super) struct Writer {
    out: Outbox,
    clients: Clients,
    routes: Routes,
    accepts_manually: bool,
    is_buffered: bool,
    /// How many datagrams have been sent first since this was last asked.
    first_sends: u32,
    /// The last address that could not be sent to first, until the socket's user asks for it.
    unreachable: Option<(SocketAddr, UnreachableReason)>,
}

/// What the socket's user says of a client.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Approval {
    /// It may be sent anything.
    Admit,
    /// It has also proved to be at its address.
    Accept,
}

/// Settings.
impl Writer {
    pub(super) fn new(out: Outbox) -> Self {
        Self {
            out,
            clients: Clients::default(),
            routes: Routes::new(),
            accepts_manually: false,
            is_buffered: false,
            first_sends: 0,
            unreachable: None,
        }
    }

    /// The outbox, for its settings. Its sessions must be changed only through this writer.
    pub(super) fn outbox(&mut self) -> &mut Outbox {
        &mut self.out
    }

    pub(super) fn set_manual_accept(&mut self, manual: bool) {
        self.accepts_manually = manual;
    }

    pub(super) fn set_buffered(&mut self, buffered: bool) {
        self.is_buffered = buffered;
    }

    pub(super) fn flush_unless_buffered(&mut self) {
        if !self.is_buffered {
            self.out.flush();
        }
    }
}

/// What the reader finds out.
impl Writer {
    /// Brings the sessions and their addresses up to date with an event.
    pub(super) fn track(&mut self, event: Event<'_>) {
        match event {
            Event::Opened { session, peer, info } => {
                let local_ip = Some(info.local_addr().ip()).filter(|ip| !ip.is_unspecified());
                let history = self.clients.open(session, peer, local_ip);
                if !self.accepts_manually || history.is_approved {
                    _ = self.out.admit(session);
                    self.flush_unless_buffered();
                }
            }
            // A group never answers, so its session keeps falling idle, and a send that crossed the notice of that
            // would be lost. Sending first each time cannot be.
            Event::Connected { peer, .. } if is_group(peer.ip()) => {}
            Event::Connected { session, peer } => {
                self.clients.open(session, peer, None);
                if let Some(client) = self.clients.get_mut(peer) {
                    client.is_connecting = true;
                }
            }
            Event::Inherited { session, peer } => _ = self.clients.open(session, peer, None),
            Event::NewAddress { session, peer, .. } if self.clients.peer_of(session) == Some(peer) => {
                // The router has yet to move the session there, or could not, so ask again.
                _ = self.out.confirm_address(session, peer);
            }
            Event::NewAddress { session, peer, .. } => self.clients.claim(session, peer),
            Event::Closed { session, peer, reason } => {
                if reason == CloseReason::Kicked {
                    self.clients.withdraw_approval(peer);
                }
                self.clients.end(session);
            }
            Event::Unreachable { peer, reason } => {
                self.unreachable = Some((peer, reason));
                // The host may no longer have the address that this client last used.
                if reason == UnreachableReason::NoRoute
                    && let Some(client) = self.clients.departed_mut(peer)
                {
                    client.local_ip = None;
                }
            }
            _ => {}
        }
    }

    pub(super) fn has_shared_addresses(&self) -> bool {
        self.clients.has_shared_addresses()
    }

    /// Has the replies to `peer` leave from the server's address that this session has.
    pub(super) fn prefer(&mut self, session: Session, peer: SocketAddr) {
        self.clients.prefer(session, peer);
    }

    pub(super) fn take_unreachable(&mut self) -> Option<(SocketAddr, UnreachableReason)> {
        self.unreachable.take()
    }

    /// Returns whether `limit` datagrams have been sent first since this last returned true.
    pub(super) fn take_first_sends(&mut self, limit: u32) -> bool {
        let has_reached_limit = self.first_sends >= limit;
        if has_reached_limit {
            self.first_sends = 0;
        }
        has_reached_limit
    }
}

/// The user's calls.
impl Writer {
    /// Sends to an address, and opens a session with it if that is needed and allowed.
    pub(super) fn send_to(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        let peer = self.clients.with_scope(peer);
        self.check_fits(payload, peer)?;
        let outcome = self.send_to_session(payload, peer);
        if outcome != Err(SendError::Closed) {
            return outcome;
        }
        // Where clients need a token or the user's word, a late reply must not let one in without.
        let is_welcome = !self.accepts_manually || self.is_approved(peer);
        if (is_welcome && !self.out.pool_has_tokens()) || is_group(peer.ip()) {
            return self.open_and_send(payload, peer);
        }
        outcome
    }

    /// Sends to a trusted address, whose session is admitted or else opened.
    pub(super) fn send_first(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        let peer = self.clients.with_scope(peer);
        self.check_fits(payload, peer)?;
        match self.approve(peer, Approval::Admit).and_then(|()| self.send_to_session(payload, peer)) {
            Err(SendError::Closed) => self.open_and_send(payload, peer),
            outcome => outcome,
        }
    }

    /// Admits or accepts the session at an address. It fails if the address has only claimed that session.
    pub(super) fn approve(&mut self, peer: SocketAddr, approval: Approval) -> Result<(), SendError> {
        let peer = self.clients.with_scope(peer);
        let client = self.clients.get_mut(peer).filter(|client| !client.is_claimed).ok_or(SendError::Closed)?;
        client.history.is_approved = true;
        match approval {
            Approval::Admit => self.out.admit(client.session),
            Approval::Accept => self.out.accept(client.session),
        }
    }

    /// Moves a session to the address that has claimed it, and accepts it there.
    pub(super) fn confirm_address(&mut self, peer: SocketAddr) -> Result<(), SendError> {
        let peer = self.clients.with_scope(peer);
        let client = self.clients.get_mut(peer).ok_or(SendError::Closed)?;
        let session = client.session;
        client.history.is_approved = true;
        if client.is_claimed {
            self.out.confirm_address(session, peer)?;
            self.clients.confirm(session);
        }
        self.out.accept(session)
    }

    /// The address of the session that `peer` has claimed, if it has claimed one.
    pub(super) fn moved_from(&mut self, peer: SocketAddr) -> Option<SocketAddr> {
        let peer = self.clients.with_scope(peer);
        let session = self.clients.get_mut(peer).filter(|client| client.is_claimed)?.session;
        self.clients.peer_of(session)
    }

    /// Ends the sessions at an address. An address that is only claimed cannot end a session.
    pub(super) fn close(&mut self, peer: SocketAddr) {
        let peer = self.clients.with_scope(peer);
        self.clients.withdraw_approval(peer);
        for session in self.clients.sessions_at(peer) {
            self.out.close(session);
            self.clients.end(session);
        }
    }

    fn is_approved(&mut self, peer: SocketAddr) -> bool {
        self.clients.departed_mut(peer).is_some_and(|client| client.history.is_approved)
    }

    /// Sends to the session at an address, and opens none.
    fn send_to_session(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        let client = self.clients.get_mut(peer).ok_or(SendError::Closed)?;
        client.history.sends = client.history.sends.saturating_add(1);
        let session = client.session;
        if client.is_claimed {
            // Anybody who has seen the session's token can claim it, so a reply must not move the session.
            return self.out.challenge_address(session, peer, payload);
        }
        client.is_connecting = client.is_connecting && self.out.has_unfinished_commands();
        if client.is_connecting {
            // This datagram goes the way of the earlier ones, so that it does not overtake them.
            return self.open_and_send(payload, peer);
        }
        match self.out.send(session, payload) {
            // The session opened while the user accepted clients by hand.
            Err(SendError::NotAccepted) if !self.accepts_manually => {
                self.out.admit(session)?;
                self.out.send(session, payload)
            }
            outcome => outcome,
        }
    }

    /// Opens a session by sending first, from the server's address that `peer` last used.
    fn open_and_send(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        let source = self.clients.local_ip_for(peer);
        if source.is_none() {
            self.routes.check_route(self.out.routing(), peer)?;
        }
        self.first_sends += 1;
        self.out.send_first_from(source, peer, payload)
    }

    /// Fails if a datagram may not be fragmented, and is known to be too long for its path.
    fn check_fits(&mut self, payload: &[u8], peer: SocketAddr) -> Result<(), SendError> {
        if self.out.dont_fragment() { self.routes.check_fits(self.out.routing(), peer, payload.len()) } else { Ok(()) }
    }
}

//! What the outbox asks of the gateway.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::bytes_of;
use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::gateway::{CLAIM, MAX_KEY, RELEASE, STATUS, UNWATCH, WATCH};

use super::keys::{KeyRequest, Keys};
use super::{Relay, RelayedSession};
use crate::phase::{Phase, Step};
use crate::send::{Messages, Payload, SendLanes};
use crate::{SendError, commands};

/// The outbox's calls for a relayed session, a node of another host, or a key. Each does what the method of
/// [`Outbox`](crate::Outbox) with the same name promises, by way of a message to the gateway.
pub(crate) struct Requests<'a> {
    relay: &'a Relay,
    lanes: &'a mut SendLanes,
    messages: &'a mut Messages,
}

impl<'a> Requests<'a> {
    pub(crate) fn new(relay: &'a Relay, lanes: &'a mut SendLanes, messages: &'a mut Messages) -> Self {
        Self { relay, lanes, messages }
    }

    /// Sends a request that never fails for lack of room. If the gateway has gone, so has all that it was about.
    fn request(&mut self, request: Command, payload: &[u8]) {
        if let Some(gateway) = self.relay.gateway() {
            _ = self.messages.send(self.lanes, gateway, Payload::joined(bytes_of(&request), payload));
        }
    }

    /// Sends a request about a session that may be lost, as a datagram may.
    fn request_unreliably(&mut self, request: Command, payload: &[u8]) -> Result<(), SendError> {
        let gateway = self.relay.gateway().ok_or(SendError::Closed)?;
        let message = commands::unreliable_message(gateway);
        match self.messages.send_unreliable(self.lanes, message, Payload::joined(bytes_of(&request), payload)) {
            // The gateway has left, and its sessions close with it.
            Err(SendError::NoSuchNode) => Err(SendError::Closed),
            outcome => outcome,
        }
    }

    fn open_session(&self, session: Address) -> Result<RelayedSession, SendError> {
        self.relay.session(session).ok_or(SendError::Closed)
    }

    /// `scratch` is where `write` puts the reply, before it is copied into the request.
    pub(crate) fn send_with(
        &mut self,
        session: Address,
        scratch: &mut Vec<u8>,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let relayed = self.open_session(session)?;
        self.lanes.check_length(max_len)?;
        relayed.phase.check_can_send()?;

        if scratch.len() < max_len {
            scratch.resize(max_len, 0);
        }
        let len = write(&mut scratch[..max_len]);
        SendError::check_length(len, max_len)?;
        self.request_unreliably(commands::relayed_reply(session, self.lanes.options()), &scratch[..len])
    }

    pub(crate) fn accept(&mut self, session: Address) -> Result<(), SendError> {
        let offer = self.open_session(session)?.offer;
        if self.relay.advance(session, Step::Accept).ok_or(SendError::Closed)? == Phase::Offered {
            self.request(commands::take_offer(session, offer), &[]);
        }
        Ok(())
    }

    pub(crate) fn close(&mut self, session: Address) {
        let Some(relayed) = self.relay.session(session) else { return };
        let request = match relayed.phase {
            Phase::Offered => commands::refuse_offer(session, relayed.offer),
            _ => commands::close(session),
        };
        self.request(request, &[]);
        self.relay.close(session);
    }

    pub(crate) fn refuse(&mut self, session: Address) {
        if self.relay.phase_of(session) == Some(Phase::Offered) {
            self.close(session);
        }
    }

    pub(crate) fn challenge_address(
        &mut self,
        session: Address,
        peer: SocketAddr,
        payload: &[u8],
    ) -> Result<(), SendError> {
        self.open_session(session)?;
        self.lanes.check_length(payload.len())?;
        self.request_unreliably(commands::challenge_address(session, peer, self.lanes.options()), payload)
    }

    pub(crate) fn confirm_address(&mut self, session: Address, peer: SocketAddr) -> Result<(), SendError> {
        self.open_session(session)?;
        self.request_unreliably(commands::confirm_address(session, peer), &[])?;
        if let Some(relayed) = self.relay.lock().sessions.get_mut(&session) {
            relayed.peer = SocketAddr::new(peer.ip(), peer.port());
        }
        Ok(())
    }

    /// The taker may be on any host. There is no limit here on how many hand-offs are under way, because a relayed
    /// session waits for its turn on its own host.
    pub(crate) fn begin_hand_off(&mut self, session: Address, taker: Address) -> Result<(), SendError> {
        self.open_session(session)?.phase.check_can_leave()?;
        let attachment = self.lanes.attachment();
        let can_take = if attachment.is_remote(taker) {
            self.relay.remote_taker(attachment, taker).is_some()
        } else {
            attachment.shares_pool_with(taker)
        };
        if !can_take {
            return Err(SendError::NoSuchNode);
        }
        self.relay.advance(session, Step::BeginLeaving);
        self.request(commands::fence(session, taker), &[]);
        Ok(())
    }

    pub(crate) fn hand_off(&mut self, session: Address, state: &[u8]) -> Result<(), SendError> {
        self.lanes.check_length(state.len())?;
        let before = self.relay.advance(session, Step::Give).ok_or(SendError::Closed)?;
        if before.wants_state()? {
            self.request(commands::offer(session), state);
        }
        Ok(())
    }

    pub(crate) fn watch_node(&mut self, node: Address) -> Result<(), SendError> {
        self.relay.lock().nodes.get_mut(node).ok_or(SendError::NoSuchNode)?.watch();
        Ok(())
    }

    pub(crate) fn send_message(&mut self, to: Address, payload: &[u8]) -> Result<(), SendError> {
        // The lock is held throughout, so that the recipient's leaving either counts this message or forbids it.
        let mut state = self.relay.lock();
        let gateway = state.gateway.ok_or(SendError::NoSuchNode)?;
        let recipient = state.nodes.get_mut(to).ok_or(SendError::NoSuchNode)?;
        let request = commands::message_to_other_host(to, recipient.listing());
        let message = Payload::joined(bytes_of(&request), payload);

        let welcome = self.lanes.attachment().welcome();
        let is_large = Messages::is_large(message.len(), welcome);
        if !recipient.has_room(is_large, welcome) {
            self.lanes.flush();
            return Err(SendError::Full);
        }
        self.messages.try_send(self.lanes, gateway, message)?;
        recipient.count_sent(is_large);
        Ok(())
    }

    pub(crate) fn claim_key(&mut self, key: &str) -> Result<(), SendError> {
        self.check_key(key)?;
        self.change_keys(CLAIM, key, Keys::claim);
        Ok(())
    }

    pub(crate) fn release_key(&mut self, key: &str) {
        self.change_keys(RELEASE, key, Keys::release);
    }

    pub(crate) fn watch_keys(&mut self, prefix: &str) -> Result<(), SendError> {
        self.check_key(prefix)?;
        self.change_keys(WATCH, prefix, Keys::watch);
        Ok(())
    }

    pub(crate) fn unwatch_keys(&mut self, prefix: &str) {
        self.change_keys(UNWATCH, prefix, Keys::unwatch);
    }

    /// Fails if no request about this key, or this prefix of keys, could be answered. The first one settles who is asked.
    fn check_key(&self, key: &str) -> Result<(), SendError> {
        SendError::check_length(key.len(), MAX_KEY)?;
        let attachment = self.lanes.attachment();
        if !attachment.roster().has(attachment.address()) {
            return Err(SendError::NoCluster);
        }
        let expects_gateway = self.relay.expects_gateway(attachment);
        let mut state = self.relay.lock();
        state.has_asked_router |= !expects_gateway;
        if state.has_asked_router && !state.keys.has_room_for(key) { Err(SendError::Full) } else { Ok(()) }
    }

    /// Applies `change`, and makes a request of `kind` if that changed anything.
    fn change_keys(&mut self, kind: u16, key: &str, change: fn(&mut Keys, &str) -> bool) {
        let has_changed = change(&mut self.relay.lock().keys, key);
        if has_changed {
            self.request_about_key(kind, key);
        }
    }

    fn request_about_key(&mut self, kind: u16, key: &str) {
        // The inbox may release a key too. The lock keeps the two in the order of the changes.
        let state = self.relay.lock();
        if state.has_asked_router {
            return self.lanes.attachment().link().request(kind, key);
        }
        drop(state);
        self.request(commands::gateway_request(kind), key.as_bytes());
    }

    /// Tells a new gateway or router of the keys that the node claims and watches. A gateway takes them from the router.
    #[cold]
    pub(crate) fn repeat_keys(&mut self) {
        let mut state = self.relay.lock();
        self.relay.must_repeat_keys.store(false, Relaxed);
        let requests = state.keys.requests_to_repeat();
        if state.has_had_gateway && std::mem::take(&mut state.has_asked_router) {
            for KeyRequest { kind, key } in &requests {
                self.lanes.attachment().link().request(if *kind == WATCH { UNWATCH } else { RELEASE }, key);
            }
        }
        drop(state);
        for KeyRequest { kind, key } in requests {
            self.request_about_key(kind, &key);
        }
    }

    /// Asks the gateway for its status, and returns whether there is a gateway to ask.
    pub(crate) fn ask_for_status(&mut self) -> bool {
        let has_gateway = self.relay.gateway().is_some();
        self.request(commands::gateway_request(STATUS), &[]);
        has_gateway
    }
}

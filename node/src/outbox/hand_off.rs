//! Passing a session to another node.

use std::sync::atomic::Ordering::Relaxed;

use net64_abi::address::Address;
use net64_abi::command::Command;

use super::{Outbox, command};
use crate::sessions::{Open, Phase};
use crate::{NodeId, SendError, Session};

impl Outbox {
    /// Begins to pass an accepted session to another node of the pool, on any host. The client notices nothing.
    ///
    /// Go on serving the session until [`Event::Fenced`](crate::Event::Fenced), and then call [`hand_off`](Self::hand_off).
    /// Keep its state until [`Event::HandedOff`](crate::Event::HandedOff), because [`Event::Stayed`](crate::Event::Stayed) may
    /// come instead, at any step.
    ///
    /// ```no_run
    /// # use std::collections::HashMap;
    /// # use net64_node::{Event, Node, Session};
    /// # let (mut inbox, mut out) = Node::builder().attach()?;
    /// # let mut players = HashMap::<Session, Vec<u8>>::new();
    /// for event in &inbox.recv()? {
    ///     match event {
    ///         Event::Packet { session, payload: b"go east", .. } => {
    ///             // If it cannot begin now, the player stays for another tick.
    ///             _ = out.find("east").map(|east| out.begin_hand_off(session, east));
    ///         }
    ///         Event::Fenced { session, .. } => out.hand_off(session, &players[&session])?,
    ///         Event::Offered { session, state, .. } => {
    ///             players.insert(session, state.to_vec());
    ///             out.accept(session)?;
    ///         }
    ///         Event::HandedOff { session, .. } | Event::Closed { session, .. } => _ = players.remove(&session),
    ///         _ => {}
    ///     }
    /// }
    /// out.flush();
    /// # Ok::<(), net64_node::Error>(())
    /// ```
    ///
    /// It fails with [`SendError::Full`] while too many are under way: by default, 128.
    pub fn begin_hand_off(&mut self, session: Session, to: NodeId) -> Result<(), SendError> {
        let (open, attachment) = (self.look_up(session)?, &self.rings.attachment);
        let port_of = |node| attachment.roster().port_of(node);
        let (port, stand_in) = if attachment.is_remote(to.0) {
            let state = attachment.remote.lock();
            let gateway = state.gateway.filter(|&gateway| port_of(gateway) == Some(attachment.welcome.port));
            (gateway.and(state.nodes.get(&to.0)).map(|peer| peer.port), gateway.filter(|_| !open.is_relayed()))
        } else {
            (port_of(to.0), None)
        };
        check_can_leave(open)?;
        if to == self.id() || port != Some(attachment.welcome.port) {
            return Err(SendError::NoSuchNode);
        }
        let (node, number) = stand_in.map_or((to.to_bits(), 0), |gateway| (gateway.to_bits(), to.to_bits()));
        self.fence(Command { node, number, ..command(Command::FENCE, session) })
    }

    pub(crate) fn fence(&mut self, fence: Command) -> Result<(), SendError> {
        let session = Session::from_bits(fence.session);
        let (open, attachment) = (self.look_up(session)?, &self.rings.attachment);
        check_can_leave(open)?;
        // A relayed session waits for its turn on its own host.
        if let Some(under_way) = attachment.hand_offs.get(open.lane()) {
            if under_way.load(Relaxed) >= attachment.welcome.hand_offs {
                return Err(SendError::Full);
            }
            // Before the command, whose answer the inbox may take at once.
            under_way.fetch_add(1, Relaxed);
        }
        attachment.sessions.set_remote_taker(session.0, Address::from_bits(fence.number));
        attachment.sessions.advance(session.0, |_| true, Phase::Leaving);
        // The router must have had the session's accept.
        self.after_replies(open, fence, [&[], &[]]);
        Ok(())
    }

    /// Gives the state of a session that is [fenced](crate::Event::Fenced). What was sent to it before leaves before anything
    /// that the other node sends, and nothing more can be sent unless it stays.
    ///
    /// It never fails for lack of room or of a router. If the state is longer than [`max_payload`](Self::max_payload), the session
    /// is still fenced.
    pub fn hand_off(&mut self, session: Session, state: &[u8]) -> Result<(), SendError> {
        self.offer(command(Command::OFFER, session), state)
    }

    pub(crate) fn offer(&mut self, offer: Command, state: &[u8]) -> Result<(), SendError> {
        self.follow_inbox();
        self.check_length(state.len())?;
        let (session, sessions) = (Address::from_bits(offer.session), &self.rings.attachment.sessions);
        let was = sessions.advance(session, |phase| phase == Phase::Fenced, Phase::Given).ok_or(SendError::Closed)?;
        match was.phase() {
            Phase::Fenced => {
                let taker = sessions.remote_taker(session).map(Address::to_bits).filter(|&taker| taker != 0);
                self.after_replies(was, offer, [bytemuck::cast_slice(taker.as_slice()), state]);
                Ok(())
            }
            Phase::Stayed => Ok(()),
            _ => Err(SendError::NotFenced),
        }
    }

    /// Turns down a session that has been [offered](crate::Event::Offered), which then stays where it was. For any other it does
    /// nothing.
    pub fn refuse(&mut self, session: Session) {
        self.follow_inbox();
        if self.rings.attachment.sessions.get(session.0).is_some_and(|open| open.is(Phase::Offered)) {
            self.close(session);
        }
    }

    pub(crate) fn answer_offer(&mut self, open: Open, answer: Command) {
        let answer =
            Command { number: self.rings.attachment.sessions.offer(Address::from_bits(answer.session)), ..answer };
        if open.is_relayed() { self.request(answer, &[]) } else { self.rings.command(open.lane(), answer, &[&[], &[]]) }
    }

    /// Queues a command that follows all that has been sent to its session. For a relayed one, the front of the payload is empty.
    pub(crate) fn after_replies(&mut self, open: Open, command: Command, payload: [&[u8]; 2]) {
        if open.is_relayed() {
            return self.request(command, payload[1]);
        }
        let barriers = self.rings.barrier(open.lane());
        self.rings.command(open.lane(), Command { barriers, ..command }, &payload);
    }
}

fn check_can_leave(open: Open) -> Result<(), SendError> {
    match open.phase() {
        Phase::Accepted | Phase::Stayed => Ok(()),
        Phase::Pending => Err(SendError::NotAccepted),
        _ => Err(SendError::InHandOff),
    }
}

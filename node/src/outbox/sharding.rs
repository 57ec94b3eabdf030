//! The outbox's calls that concern other nodes: finding them, sending them messages, and handing sessions to them.

use super::Outbox;
use crate::relay::Relay;
use crate::send::{Payload, Taker};
use crate::{NodeId, NodeInfo, SendError, Session, commands};

impl Outbox {
    /// This node's address. It changes only if the router exits cleanly and another is started.
    pub fn id(&self) -> NodeId {
        NodeId(self.attachment().address())
    }

    /// Lists the nodes on this host, including this one, and then those on the other hosts that can be reached.
    pub fn nodes(&mut self) -> Vec<NodeInfo> {
        self.follow_inbox();
        let mut nodes = self.attachment().roster().all();
        nodes.retain(|node| !Relay::is_hidden(node));
        nodes.extend(self.relay.nodes());
        nodes
    }

    /// Finds a node by its [name](crate::Builder::name). If several have that name, one on this host is preferred, and
    /// of those one that is not draining.
    ///
    /// This makes no system call and does not allocate, so it is cheap enough to call on every tick.
    pub fn find(&mut self, name: &str) -> Option<NodeId> {
        self.follow_inbox();
        self.attachment().roster().find(name).or_else(|| self.relay.find(name))
    }

    /// Asks for an [`Event::NodeLeft`](crate::Event::NodeLeft) when `node` ends. Sending that node a message has the
    /// same effect.
    pub fn watch_node(&mut self, node: NodeId) -> Result<(), SendError> {
        self.follow_inbox();
        if self.is_remote(node.0) {
            return self.requests().watch_node(node.0);
        }
        self.messages.watch(self.lanes.attachment(), node.0)
    }

    /// Queues a message of up to [`max_payload`](Self::max_payload) bytes for another node, which gets it as an
    /// [`Event::Message`](crate::Event::Message).
    ///
    /// The recipient gets this node's messages once each and in order, even across a crash of the router. If it ends
    /// first, [`Event::NodeLeft`](crate::Event::NodeLeft) says how many it had not read.
    ///
    /// By default a node may have 512 messages unread at each recipient. Past that, or while the router is behind, this
    /// returns [`SendError::Full`]. A slow recipient does not hold up datagrams, or messages to other nodes.
    pub fn send_message(&mut self, to: NodeId, payload: &[u8]) -> Result<(), SendError> {
        self.follow_inbox();
        self.lanes.check_length(payload.len())?;
        if self.is_remote(to.0) {
            return self.requests().send_message(to.0, payload);
        }
        self.messages.try_send(&mut self.lanes, to.0, Payload::new(payload))
    }

    /// [Finds](Self::find) the node that has this name, [sends it a message](Self::send_message), and returns its
    /// address.
    pub fn send_message_to(&mut self, name: &str, payload: &[u8]) -> Result<NodeId, SendError> {
        let node = self.find(name).ok_or(SendError::NoSuchNode)?;
        self.send_message(node, payload)?;
        Ok(node)
    }

    /// Begins to pass an accepted session to another node of the pool, on any host. The client notices nothing.
    ///
    /// 1. Go on serving the session until [`Event::Fenced`](crate::Event::Fenced), which follows its last packet.
    /// 2. Call [`hand_off`](Self::hand_off) with the session's state. The other node gets that in
    ///    [`Event::Offered`](crate::Event::Offered), and accepts or refuses the session.
    /// 3. Keep your copy of the state until [`Event::HandedOff`](crate::Event::HandedOff). At any step you may get
    ///    [`Event::Stayed`](crate::Event::Stayed) instead, and the session is then still yours.
    ///
    /// ```no_run
    /// # use std::collections::HashMap;
    /// # use net64_node::{Event, Node, Session};
    /// # let (mut inbox, mut out) = Node::builder().attach()?;
    /// # let mut players = HashMap::<Session, Vec<u8>>::new();
    /// for event in &inbox.recv()? {
    ///     match event {
    ///         Event::Packet { session, payload: b"go east", .. } => {
    ///             if let Some(east) = out.find("east") {
    ///                 // If the hand-off cannot begin now, the player stays for another tick.
    ///                 _ = out.begin_hand_off(session, east);
    ///             }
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
    /// By default a node may have 128 hand-offs under way. Past that, this returns [`SendError::Full`]. It returns
    /// [`SendError::Stalled`] if `to` is on this host and is known to have stopped reading.
    pub fn begin_hand_off(&mut self, session: Session, to: NodeId) -> Result<(), SendError> {
        self.check_attached()?;
        if self.is_remote(session.0) {
            return self.requests().begin_hand_off(session.0, to.0);
        }
        let taker = if self.is_remote(to.0) {
            self.relay.remote_taker(self.attachment(), to.0)
        } else {
            self.attachment().shares_pool_with(to.0).then_some(Taker::Direct(to.0))
        };
        self.hand_offs.begin(&mut self.lanes, session.0, taker)
    }

    /// Gives the state of a [fenced](crate::Event::Fenced) session to the node that is to take it.
    ///
    /// What this node has sent to the session leaves before anything that the other node sends. This node can send it
    /// nothing more, unless the session [stays](crate::Event::Stayed).
    ///
    /// This call never fails for lack of room, or because there is no router at the moment. If the state is longer than
    /// [`max_payload`](Self::max_payload) it fails, and the session remains fenced so that you can try again.
    pub fn hand_off(&mut self, session: Session, state: &[u8]) -> Result<(), SendError> {
        self.follow_inbox();
        if self.is_remote(session.0) {
            return self.requests().hand_off(session.0, state);
        }
        self.hand_offs.give_state(&mut self.lanes, commands::offer(session.0), state)
    }

    /// Turns down a session that another node has [offered](crate::Event::Offered), which then stays with that node.
    /// For any other session this does nothing.
    pub fn refuse(&mut self, session: Session) {
        self.follow_inbox();
        if self.is_remote(session.0) {
            return self.requests().refuse(session.0);
        }
        self.decisions.refuse(&mut self.lanes, session.0);
    }
}

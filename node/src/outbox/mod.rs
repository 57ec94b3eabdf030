//! The [`Outbox`], and its calls that concern clients.
//!
//! Each public call follows the inbox to a new router if there is one, and then passes its work on: to
//! [`send`](crate::send) if it concerns this host, and to the [relay](crate::relay) if it concerns another.

#[doc(hidden)]
pub mod gateway;
mod ip_options;
mod keys;
mod readiness;
mod sharding;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, mpsc};
use std::time::{Duration, Instant};

pub use ip_options::WithTos;
use net64_abi::address::Address;
use net64_abi::lane;
use net64_abi::record::SendRecord;
use net64_abi::routing::Routing;

use crate::attachment::{Attachment, FLUSH_RETRY_INTERVAL};
use crate::inbox::OutboxShare;
use crate::relay::{Relay, Requests};
use crate::send::{self, Decisions, HandOffs, Messages, SendLanes};
use crate::{Losses, SendError, Session, addresses};

/// How long dropping an outbox waits for its backlog to find room.
const DROP_TIMEOUT: Duration = Duration::from_millis(100);

/// How often an outbox looks whether the router has sent everything.
#[cfg(target_os = "linux")]
const SENT_POLL_INTERVAL: Duration = Duration::from_micros(20);

/// The lanes of each router that the inbox has moved to and the outbox has not, in order.
#[allow(clippy::disallowed_types, reason = "it is never locked, and only makes the outbox `Sync`")]
type NextRouters = std::sync::Mutex<mpsc::Receiver<SendLanes>>;

/// The sending half of a node: its replies to clients, its decisions about sessions, and its messages to other nodes.
///
/// Each call is queued, and the router sees it after the next [`flush`](Self::flush). Calls about one session take effect
/// in the order in which they were made.
///
/// A call waits if it sends a datagram and the outbox is full. It then flushes, and waits for the router to catch up,
/// as a send on a socket waits for the kernel's stack. If the router makes no room in a quarter of a second, the call
/// fails with [`SendError::Full`], and so do the next ones, at once, until the router moves again.
///
/// If nobody is reading the inbox, the outbox finds the next router itself. The call that finds it waits up to a second
/// for its answer.
///
/// Dropping the outbox flushes it. What has been flushed is sent even if the process then exits.
pub struct Outbox {
    lanes: SendLanes,
    next_routers: NextRouters,
    /// A socket's outbox has none, because the socket itself sees to its receiver.
    inbox: Option<OutboxShare>,
    /// Whether the last call was a flush. Any time may have passed since then, so the next call checks on the router.
    was_flushed: bool,
    decisions: Decisions,
    hand_offs: HandOffs,
    messages: Messages,
    relay: Arc<Relay>,
    /// Where a reply to a relayed session is written.
    relayed_reply: Vec<u8>,
    is_ready: bool,
    /// Whether the node has drained itself.
    is_draining: bool,
    /// The node's ports but for its first.
    other_ports: Vec<u16>,
}

impl Outbox {
    pub(crate) fn new(
        lanes: SendLanes,
        next_routers: mpsc::Receiver<SendLanes>,
        messages: Messages,
        relay: Arc<Relay>,
        other_ports: Vec<u16>,
    ) -> Self {
        Self {
            lanes,
            next_routers: NextRouters::new(next_routers),
            inbox: None,
            was_flushed: false,
            decisions: Decisions::new(),
            hand_offs: HandOffs::default(),
            messages,
            relay,
            relayed_reply: Vec::new(),
            is_ready: true,
            is_draining: false,
            other_ports,
        }
    }

    /// Has this outbox stand in for its inbox whenever that is not being read.
    pub(crate) fn stand_in_for(&mut self, inbox: OutboxShare) {
        self.inbox = Some(inbox);
        self.was_flushed = true;
    }

    /// The most bytes in a datagram, a message or a session's state.
    ///
    /// A datagram that exceeds the MTU leaves through the kernel, which fragments it unless you have
    /// [forbidden](Self::set_dont_fragment) that.
    pub fn max_payload(&self) -> usize {
        self.lanes.max_payload()
    }

    /// Queues a copy of `payload` as a datagram for the session's client.
    #[inline(always)]
    pub fn send(&mut self, session: Session, payload: &[u8]) -> Result<(), SendError> {
        self.send_with(session, payload.len(), copy_of(payload))
    }

    /// Queues a datagram that `write` puts straight into the frame that the NIC will read, which saves a copy.
    ///
    /// `write` is given a buffer of `max_len` bytes, and returns how many of them it filled. The buffer is not zeroed:
    /// it holds the leftovers of earlier sends.
    ///
    /// Keep `max_len` under about 1,900 where you can. Above that `write` is given one of a few large buffers, and if
    /// the datagram then turns out to be short, it is copied to a frame.
    ///
    /// ```no_run
    /// # let (_, mut out) = net64_node::Node::builder().attach()?;
    /// # let session = net64_node::Session::from_bits(0);
    /// # let positions = [1.0_f32; 3];
    /// out.send_with(session, 1200, |buffer| {
    ///     let mut len = 0;
    ///     for position in positions {
    ///         buffer[len..len + 4].copy_from_slice(&position.to_le_bytes());
    ///         len += 4;
    ///     }
    ///     len
    /// })?;
    /// # Ok::<(), net64_node::Error>(())
    /// ```
    #[inline(always)]
    pub fn send_with(
        &mut self,
        session: Session,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        self.check_attached()?;
        match self.attachment().sessions().get(session.0) {
            Some(status) => self.lanes.send(session.0, status, max_len, write),
            None => self.send_if_relayed(session, max_len, write),
        }
    }

    /// Sends one reply to a pending session, even if it is more than three times what that session has sent. The
    /// session stays pending.
    ///
    /// Use this only when you know that the client really is at its address: for example, when a server browser has
    /// just returned your challenge.
    ///
    /// Each port has a budget for such replies, the router's `--vouch-budget`. The router drops and counts a reply that
    /// exceeds the budget, and this call still succeeds.
    pub fn send_vouched(&mut self, session: Session, payload: &[u8]) -> Result<(), SendError> {
        self.check_attached()?;
        let write = copy_of(payload);
        match self.attachment().sessions().get(session.0) {
            Some(status) => self.lanes.send_in_general(SendRecord::VOUCH, session.0, status, payload.len(), write),
            None => self.send_if_relayed(session, payload.len(), write),
        }
    }

    /// Sends to a session that is not open on this host. Unless another host relays it, it has closed.
    #[cold]
    #[inline(never)]
    fn send_if_relayed(
        &mut self,
        session: Session,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        if !self.is_remote(session.0) {
            return Err(SendError::Closed);
        }
        let mut requests = Requests::new(&self.relay, &mut self.lanes, &mut self.messages);
        requests.send_with(session.0, &mut self.relayed_reply, max_len, write)
    }

    /// Queues the same datagram for each of the sessions, and returns how many it was queued for.
    ///
    /// The node writes the payload once and the router makes the copies, so the node's work for each session does not
    /// grow with the payload's length. A session for which [`send`](Self::send) would fail is left out.
    pub fn broadcast(&mut self, sessions: &[Session], payload: &[u8]) -> Result<usize, SendError> {
        self.check_attached()?;
        self.lanes.check_length(payload.len())?;

        let mut rest = sessions;
        let mut queued = 0;
        while !rest.is_empty() {
            if self.lanes.retry_deferred_records() {
                queued += self.lanes.share(&mut rest, payload, |session| self.relay.phase_of(session.0).is_some());
            }
            // An ordinary send flushes and waits for room. That can free the shared payload, so `share` then starts afresh.
            if let Some(&session) = rest.split_off_first()
                && self.send(session, payload).is_ok()
            {
                queued += 1;
            }
        }
        Ok(queued)
    }

    /// Sends a datagram from this node's first port to any address, such as a master server's, and opens an accepted session
    /// with that address.
    ///
    /// [`Event::Connected`](crate::Event::Connected) then names the session, unless this node had already accepted a
    /// session with that address, and any replies follow as packets. If nothing could be sent,
    /// [`Event::Unreachable`](crate::Event::Unreachable) says why. The datagram takes the kernel's slower path, so use
    /// [`send`](Self::send) once you have the session.
    ///
    /// Several nodes of a pool may send first to one address. Each gets a session, and an answer goes to the one that has
    /// waited longest. Only a node of another user than the first gets neither a session nor an event.
    ///
    /// The address may be a broadcast or multicast one, as for a beacon on a LAN. Whoever answers does so from an
    /// address of their own, which opens a pending session like any other client's. For a link-local or multicast IPv6
    /// address, the scope names the interface, and zero leaves the choice to the router.
    ///
    /// The new session has no limit on what it may be sent, and needs no token. So never pass an address that an
    /// untrusted client has chosen.
    pub fn send_first(&mut self, peer: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        self.send_first_from(None, peer, payload)
    }

    /// Does what [`send_first`](Self::send_first) does, from a chosen address of the router's host. Use it to answer a
    /// client whose session has ended, from [the address that it used](crate::PacketInfo::local_addr).
    ///
    /// With `None` or an unspecified address, the router chooses. If the router does not serve the address, or that has no
    /// route to `peer`, the node gets [`Event::Unreachable`](crate::Event::Unreachable).
    pub fn send_first_from(
        &mut self,
        source: Option<IpAddr>,
        peer: SocketAddr,
        payload: &[u8],
    ) -> Result<(), SendError> {
        self.open_and_send(source, 0, peer, payload)
    }

    /// Does what [`send_first`](Self::send_first) does, from any of this node's ports, such as the one for queries.
    pub fn send_first_from_port(&mut self, port: u16, peer: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        if port != self.attachment().welcome().port && !self.other_ports.contains(&port) {
            return Err(SendError::BadAddress);
        }
        self.open_and_send(None, port, peer, payload)
    }

    /// A `port` of zero means the node's first.
    fn open_and_send(
        &mut self,
        source: Option<IpAddr>,
        port: u16,
        peer: SocketAddr,
        payload: &[u8],
    ) -> Result<(), SendError> {
        let peer = addresses::canonical(peer);
        let source = source.map(|source| source.to_canonical()).filter(|source| !source.is_unspecified());
        let is_bad_source = source.is_some_and(|source| source.is_ipv4() != peer.is_ipv4() || source.is_multicast());
        if peer.ip().is_unspecified() || peer.port() == 0 || is_bad_source {
            return Err(SendError::BadAddress);
        }
        if let Some(inbox) = &mut self.inbox {
            inbox.note_first_send();
        }
        self.check_attached()?;
        self.decisions.send_first(&mut self.lanes, source, port, peer, payload)
    }

    /// Declares that a pending session's client is real, or takes a session that another node has
    /// [offered](crate::Event::Offered).
    ///
    /// From now on the session can be sent any amount, and it stays open until its client falls silent. Accepting a
    /// session twice does nothing. This call never fails for lack of room, or because there is no router at the moment.
    ///
    /// If the client has sent a packet since your first reply, or has brought a token or a cookie, the session is *established* at once:
    /// it is safe from floods, and is never evicted. Otherwise this is like [`admit`](Self::admit).
    pub fn accept(&mut self, session: Session) -> Result<(), SendError> {
        self.accept_as(session, SendRecord::ACCEPT)
    }

    /// Accepts a session without declaring that its client is real. Use this if your handshake can be forged.
    ///
    /// The session can be sent any amount, as on a socket. It is established only after a few seconds of traffic in both
    /// directions, and until then it may be [evicted](crate::CloseReason::Evicted). A later `accept` does nothing.
    pub fn admit(&mut self, session: Session) -> Result<(), SendError> {
        self.accept_as(session, SendRecord::ADMIT)
    }

    fn accept_as(&mut self, session: Session, kind: u16) -> Result<(), SendError> {
        self.follow_inbox();
        if self.is_remote(session.0) {
            return self.requests().accept(session.0);
        }
        self.decisions.accept(&mut self.lanes, session.0, kind)
    }

    /// Ends a session, after the datagrams that are already queued for it.
    ///
    /// The client is told nothing, and its next packet opens a new session. Closing a closed session does nothing. The
    /// close takes effect even if the outbox is full, or there is no router at the moment.
    ///
    /// A session that has only been offered to this node is not ended, but [refused](Self::refuse).
    pub fn close(&mut self, session: Session) {
        self.follow_inbox();
        if self.is_remote(session.0) {
            return self.requests().close(session.0);
        }
        self.decisions.close(&mut self.lanes, session.0);
    }

    /// Sends a datagram to the address in a session's last [`Event::NewAddress`](crate::Event::NewAddress), so that the
    /// client can prove that it is there.
    ///
    /// The router sends at most three times the bytes that came from that address, and drops the rest.
    pub fn challenge_address(&mut self, session: Session, peer: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        self.check_attached()?;
        if self.is_remote(session.0) {
            return self.requests().challenge_address(session.0, peer, payload);
        }
        self.decisions.challenge_address(&mut self.lanes, session.0, peer, payload)
    }

    /// Sends the session's replies, from now on, to the address in its last
    /// [`Event::NewAddress`](crate::Event::NewAddress).
    ///
    /// Anybody who has seen the session's token can send it from their own address. So confirm an address only for a
    /// packet that you have authenticated and that is not a replay, or after a [challenge](Self::challenge_address).
    ///
    /// If the router cannot move the session, the client's next packet brings another `NewAddress`.
    pub fn confirm_address(&mut self, session: Session, peer: SocketAddr) -> Result<(), SendError> {
        self.check_attached()?;
        if self.is_remote(session.0) {
            return self.requests().confirm_address(session.0, peer);
        }
        self.decisions.confirm_address(&mut self.lanes, session.0, peer)
    }

    /// Hands all that is queued to the router. Call it after each batch or tick.
    ///
    /// It makes a system call only if the router is asleep.
    pub fn flush(&mut self) {
        self.follow_inbox();
        if self.relay.must_repeat_keys() {
            self.requests().repeat_keys();
        }
        send::flush(&mut self.lanes, &mut self.messages);
        self.was_flushed = self.inbox.is_some();
    }

    /// Returns the counts of the packets that were lost on their way to or from this node, on this host.
    ///
    /// It makes no system call, and reads 2 KiB for each of the router's receive loops.
    pub fn losses(&self) -> Losses {
        self.lanes.losses()
    }

    /// Counts a datagram whose sender cannot be told that there is no router.
    pub(crate) fn count_unsent(&self) {
        if let Some(refused) = self.attachment().word(lane::REFUSED_SENDS) {
            refused.fetch_add(1, Relaxed);
        }
    }

    /// Whether the router has yet to run any command, such as a first send. An ordinary send could overtake that.
    pub(crate) fn has_unfinished_commands(&self) -> bool {
        self.lanes.has_unfinished_commands()
    }

    /// Waits until the router has finished with all that is queued, or for at most `timeout`.
    #[cfg(target_os = "linux")]
    pub(crate) fn wait_until_sent(&mut self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        self.flush();
        while self.lanes.hurry_router() && !self.attachment().has_ended() && Instant::now() < deadline {
            std::thread::sleep(SENT_POLL_INTERVAL);
        }
    }

    /// Wakes the router if it has not finished with all that has been flushed.
    #[cfg(target_os = "linux")]
    pub(crate) fn hurry_router(&self) {
        self.lanes.hurry_router();
    }

    /// What the router has said of the addresses that it can send from.
    pub(crate) fn routing(&self) -> Routing {
        Routing::from_bits(self.attachment().word(lane::ROUTING).map_or(0, |word| word.load(Relaxed)))
    }

    /// Whether the node's pool places sessions by token.
    #[doc(hidden)]
    pub fn pool_has_tokens(&self) -> bool {
        self.attachment().welcome().token_bytes > 0
    }

    #[inline]
    pub(crate) fn attachment(&self) -> &Attachment {
        self.lanes.attachment()
    }

    /// Whether a call about this session or node is for the relay.
    #[inline]
    fn is_remote(&self, address: Address) -> bool {
        self.attachment().is_remote(address)
    }

    fn requests(&mut self) -> Requests<'_> {
        Requests::new(&self.relay, &mut self.lanes, &mut self.messages)
    }

    /// Follows the inbox, and fails if there is no router at the moment.
    #[inline]
    fn check_attached(&mut self) -> Result<(), SendError> {
        if self.follow_inbox() { Ok(()) } else { Err(SendError::Detached) }
    }

    /// Moves to the router that the inbox has moved to, if it has moved. Returns whether there is a router.
    #[inline]
    fn follow_inbox(&mut self) -> bool {
        (!self.was_flushed && !self.attachment().has_ended()) || self.check_on_router()
    }

    /// Stands in for the inbox if that is not being read, and then follows it. Returns whether there is a router.
    #[inline(never)]
    fn check_on_router(&mut self) -> bool {
        self.was_flushed = false;
        if self.inbox.as_mut().is_some_and(|inbox| inbox.stand_in().is_err()) {
            self.lanes.watch_router();
        }
        !self.attachment().has_ended() || self.change_router()
    }

    /// Leaves a router that has ended for the next, until one has not ended. Returns false if the inbox has yet to find
    /// that one.
    #[cold]
    fn change_router(&mut self) -> bool {
        while self.attachment().has_ended() {
            let next_routers = self.next_routers.get_mut().unwrap_or_else(PoisonError::into_inner);
            let Ok(next) = next_routers.try_recv() else { return false };

            // A router that has been taken over still sends what it is given.
            self.lanes.flush();
            let last = std::mem::replace(&mut self.lanes, next);
            self.lanes.continue_from(&last);
            self.repeat_own_state();
            self.messages.leave_router(last.attachment());
            self.decisions.repeat_to_new_router(&mut self.lanes, last.attachment().sessions());
        }
        true
    }
}

/// A `write` for [`Outbox::send_with`] that copies `payload`.
#[inline]
fn copy_of(payload: &[u8]) -> impl FnOnce(&mut [u8]) -> usize {
    move |buffer| {
        buffer.copy_from_slice(payload);
        payload.len()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let deadline = Instant::now() + DROP_TIMEOUT;
        self.flush();
        while send::has_backlog(&self.lanes, &self.messages) && Instant::now() < deadline {
            std::thread::sleep(FLUSH_RETRY_INTERVAL);
            self.flush();
        }
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("port", &self.attachment().welcome().port).finish_non_exhaustive()
    }
}

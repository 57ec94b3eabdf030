//! The loop between this host's nodes and the links. [`net64_abi::gateway`] has the protocol between it and the nodes.
//!
//! [`Gateway`] only routes what comes from the router, from the links and from etcd. The state is in these modules:
//!
//! | module | has |
//! |---|---|
//! | [`local_nodes`] | This host's nodes, each with a [`node_queue`] of the [`notice`]s that wait for it |
//! | [`remote_hosts`] | The links that are up, and the nodes behind each |
//! | [`relay`] | This host's sessions whose nodes are on other hosts |
//! | [`remote_sessions`] | No state. It translates for other hosts' sessions whose nodes are here |
//! | [`receipt_timer`] | When to look at how much the nodes have read |
//! | [`departure`] | How far the gateway has got with stopping |

mod departure;
mod local_nodes;
mod node_queue;
mod notice;
mod receipt_timer;
mod relay;
mod remote_hosts;
mod remote_sessions;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use departure::Departure;
use local_nodes::LocalNodes;
use net64_abi::command::Command;
use net64_abi::gateway::{ASK, CLAIM, MAX_KEY, RELEASE, STATUS, UNWATCH, WATCH};
use net64_abi::packet::MAX_PAYLOAD;
use net64_node::gateway::Gateway as Router;
use net64_node::{Event, NodeId, Outbox, Session};
use receipt_timer::ReceiptTimer;
use relay::{Relay, RelayedSessions};
use remote_hosts::{RemoteHosts, RemoteNode};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tracing::info;

use crate::etcd::{Etcd, KeyRequest, OwnerNotice};
use crate::link::{self, Channel, HostLink, LinkEvent, LinkId, NodeFrame, SessionFrame};
use crate::status::Status;

/// How often the gateway looks in the router's roster for new nodes.
const ROSTER_INTERVAL: Duration = Duration::from_millis(20);

/// The most events from the links, or from etcd, that one turn of the loop takes.
const MAX_BATCH: usize = 256;

/// The status goes to its reader in messages of this length, each of which fits a frame.
const STATUS_PART_BYTES: usize = 1800;

/// Runs the gateway. It returns `Ok` when the thread for etcd has ended, or when it is time to stop after `terminate`.
pub async fn serve(
    inbox: net64_node::Inbox,
    outbox: Outbox,
    mut links: mpsc::Receiver<LinkEvent>,
    etcd: &mut Etcd,
    mut terminate: Signal,
) -> Result<()> {
    let mut gateway = Gateway::new(outbox, inbox.port(), etcd);
    let mut inbox = net64_tokio::Inbox::new(inbox)?;
    let mut link_events = Vec::new();
    let mut owner_notices = Vec::new();
    let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));

    loop {
        let mut may_have_sent = false;
        tokio::select! {
            batch = inbox.recv() => {
                for event in &batch? {
                    gateway.on_router_event(event);
                    may_have_sent = true;
                }
            }
            1.. = links.recv_many(&mut link_events, MAX_BATCH) => {
                let now = Instant::now();
                for event in link_events.drain(..) {
                    gateway.on_link_event(event, now);
                }
            }
            count = gateway.etcd.recv_owner_notices(&mut owner_notices, MAX_BATCH) => {
                if count == 0 {
                    return Ok(());
                }
                for notice in owner_notices.drain(..) {
                    gateway.on_owner_notice(notice);
                }
            }
            _ = terminate.recv() => {
                info!("stopping when this host's nodes have ended, or within {:?}", departure::TIMEOUT);
                gateway.departure.begin(Instant::now());
            }
            () = &mut timer => {}
        }

        let has_nobody_to_serve = || !gateway.local_nodes.any_public() || !inbox.get_ref().is_attached();
        if gateway.departure.has_begun() && (has_nobody_to_serve() || gateway.departure.is_overdue(Instant::now())) {
            return Ok(());
        }

        let deadline = gateway.end_turn(Instant::now())?.into();
        if deadline != timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        if may_have_sent {
            // The links' tasks share this thread, so they run only while this task waits.
            tokio::task::yield_now().await;
        }
    }
}

struct Gateway<'a> {
    /// The number that this host had when the gateway started.
    host: u16,
    router: Router,
    etcd: &'a mut Etcd,
    local_nodes: LocalNodes,
    remote_hosts: RemoteHosts,
    relayed_sessions: RelayedSessions,
    receipt_timer: ReceiptTimer,
    departure: Departure,
    next_roster_poll: Instant,
}

impl<'a> Gateway<'a> {
    /// `port` is that of the pool whose sessions can be relayed.
    fn new(outbox: Outbox, port: u16, etcd: &'a mut Etcd) -> Self {
        let host = outbox.id().host();
        Self {
            host,
            router: Router::new(outbox),
            etcd,
            local_nodes: LocalNodes::default(),
            remote_hosts: RemoteHosts::default(),
            relayed_sessions: RelayedSessions::new(host, port),
            receipt_timer: ReceiptTimer::default(),
            departure: Departure::default(),
            next_roster_poll: Instant::now(),
        }
    }

    fn relay(&mut self) -> Relay<'_> {
        Relay::new(&mut self.relayed_sessions, &mut self.router, &mut self.remote_hosts)
    }

    // What comes from this host's router.

    fn on_router_event(&mut self, event: Event<'_>) {
        match event {
            Event::Message { from, payload, .. } => {
                if let Some((request, payload)) = payload.split_at_checked(size_of::<Command>()) {
                    self.on_node_request(from, &bytemuck::pod_read_unaligned(request), payload);
                }
            }
            Event::NodeLeft { node, unread, .. } => self.remove_node(node, unread),
            event => self.relay().on_router_event(event),
        }
    }

    fn on_node_request(&mut self, node: NodeId, request: &Command, payload: &[u8]) {
        if !self.local_nodes.contains(node) {
            return;
        }
        match request.kind {
            CLAIM => self.request_key(KeyRequest::Claim, node, payload),
            RELEASE => {
                self.departure.forget_key(node, payload);
                self.request_key(KeyRequest::Release, node, payload);
            }
            WATCH => self.request_key(KeyRequest::Watch, node, payload),
            UNWATCH => self.request_key(KeyRequest::Unwatch, node, payload),
            ASK => self.request_key(KeyRequest::Ask, node, payload),
            STATUS => self.send_status(node),
            Command::MESSAGE => self.send_message(node, request, payload),
            _ => remote_sessions::forward_to_home(&mut self.remote_hosts, node, request, payload),
        }
    }

    /// Passes a request about a key to the thread for etcd, unless `key` cannot be one.
    fn request_key(&self, make_request: fn(NodeId, String) -> KeyRequest, node: NodeId, key: &[u8]) {
        if key.len() <= MAX_KEY
            && let Ok(key) = str::from_utf8(key)
        {
            self.etcd.request(make_request(node, key.to_owned()));
        }
    }

    /// Sends the status in parts, and then an empty message that marks its end.
    fn send_status(&mut self, to: NodeId) {
        let link_status = |host| self.remote_hosts.link_status(host);
        let status = Status::new(self.host, &self.etcd.directory().borrow(), self.relayed_sessions.len(), link_status);
        let text = serde_json::to_vec(&status).unwrap_or_default();

        let own_id = self.router.out.id();
        if let Some(queue) = self.local_nodes.queue(to) {
            for part in text.chunks(STATUS_PART_BYTES) {
                queue.push_gateway_message(own_id, part);
            }
            queue.push_gateway_message(own_id, &[]);
        }
    }

    /// Sends a node's message to a node of another host.
    ///
    /// The request names the link over which its sender learnt of the recipient. If that link is gone, the message is dropped, and
    /// its sender is about to be told that it went unread.
    fn send_message(&mut self, from: NodeId, request: &Command, payload: &[u8]) {
        let id = LinkId { host: NodeId::from_bits(request.node).host(), call: request.number };
        if let Some(link) = self.remote_hosts.link(id) {
            link.send_node_frame(&NodeFrame::Message { from: from.to_bits(), to: request.node }, payload);
        }
    }

    /// Adds the nodes that have attached since the last call.
    fn poll_roster(&mut self) {
        let own_id = self.router.out.id();
        for node in net64_node::gateway::roster(&mut self.router.out) {
            let is_new = node.id != own_id && !self.local_nodes.contains(node.id);
            // Watching fails if the node has left again.
            if is_new && self.router.out.watch_node(node.id).is_ok() {
                self.local_nodes.add(node, &mut self.remote_hosts);
                self.etcd.publish_pools(self.local_nodes.pools());
            }
        }
    }

    /// Forgets a node that has left with `unread` of the gateway's notices unread.
    fn remove_node(&mut self, node: NodeId, unread: u64) {
        if self.local_nodes.remove(node, unread, &mut self.remote_hosts) {
            self.departure.forget_node(node);
            self.etcd.request(KeyRequest::Leave(node));
            self.etcd.publish_pools(self.local_nodes.pools());
        }
    }

    // What comes from etcd.

    fn on_owner_notice(&mut self, notice: OwnerNotice) {
        if let Some(queue) = self.local_nodes.queue(notice.to)
            && self.departure.admit(&notice)
        {
            queue.push_owner(notice.key, notice.owner);
        }
    }

    // What comes from the links.

    fn on_link_event(&mut self, event: LinkEvent, now: Instant) {
        match event {
            LinkEvent::Up(link) => self.add_host(link),
            LinkEvent::Down(id) => {
                if self.remote_hosts.link(id).is_some() {
                    self.remove_host(id.host);
                }
            }
            LinkEvent::Frame(id, channel, encoded) => {
                let Some(link) = self.remote_hosts.link(id) else { return };
                if channel != Channel::NodeStream {
                    link.receive_session_frame(channel, &encoded, now);
                    self.deliver_session_frames(id, now);
                } else if let Some((frame, payload)) = link::decode(&encoded) {
                    self.on_node_frame(id, frame, &payload);
                }
            }
        }
    }

    /// Starts to use a link. If it replaces another, everything that went over that one is lost first.
    fn add_host(&mut self, mut link: Box<HostLink>) {
        self.remove_host(link.id().host);
        self.local_nodes.on_link_up(&mut link);
        self.remote_hosts.insert(link);
    }

    fn remove_host(&mut self, host: u16) {
        if self.remote_hosts.remove(host) {
            for queue in self.local_nodes.queues() {
                queue.push_host_lost(host);
            }
            self.relay().abandon(|node| node.host() == host);
        }
    }

    fn on_node_frame(&mut self, link: LinkId, frame: NodeFrame, payload: &[u8]) {
        // A host may speak only for its own nodes.
        let node = NodeId::from_bits(frame.origin());
        if node.host() != link.host || payload.len() > MAX_PAYLOAD.into() {
            return;
        }

        match frame {
            NodeFrame::Joined { port, .. } => {
                let joined = RemoteNode { id: node, link, port, name: payload.to_vec() };
                if let Some(listed) = self.remote_hosts.add_node(joined) {
                    for queue in self.local_nodes.queues() {
                        queue.push_joined(listed);
                    }
                }
            }
            NodeFrame::Left { .. } => {
                if self.remote_hosts.remove_node(node) {
                    for queue in self.local_nodes.queues() {
                        queue.push_left(node);
                    }
                }
            }
            NodeFrame::Message { to, .. } => {
                if let Some(queue) = self.local_nodes.queue(NodeId::from_bits(to)) {
                    queue.push_remote_message(node, link, payload);
                }
            }
            NodeFrame::Read { from, count, .. } => {
                if let Some(queue) = self.local_nodes.queue(NodeId::from_bits(from)) {
                    queue.push_receipt(node, count);
                }
            }
        }
    }

    /// Handles each session frame of a link whose turn has come.
    fn deliver_session_frames(&mut self, id: LinkId, now: Instant) {
        while let Some((frame, payload)) = self.remote_hosts.link(id).and_then(|link| link.next_session_frame(now)) {
            self.on_session_frame(id.host, frame, &payload);
        }
    }

    /// Handles a frame from the host `sender`, which may speak only for its own sessions and its own nodes.
    fn on_session_frame(&mut self, sender: u16, frame: SessionFrame, payload: &[u8]) {
        match frame {
            SessionFrame::ToNode { node, session, peer, what } => {
                let session = Session::from_bits(session);
                // If the node has left, the session's home is about to hear of that.
                if session.host() == sender
                    && let Some(queue) = self.local_nodes.queue(NodeId::from_bits(node))
                {
                    let event = remote_sessions::HomeEvent { session, peer, what, payload };
                    remote_sessions::forward_to_node(&mut self.router, &mut self.remote_hosts, queue, event);
                }
            }
            SessionFrame::ToHome { node, session, what } => {
                let node = NodeId::from_bits(node);
                if node.host() == sender {
                    self.relay().on_node_request(node, Session::from_bits(session), what, payload);
                }
            }
            SessionFrame::Abandon { node } => {
                let node = NodeId::from_bits(node);
                if node.host() == sender {
                    self.relay().abandon(|other| other == node);
                }
            }
        }
    }

    // What is done at the end of every turn.

    /// Does what is due, and flushes. Returns the time by which it must be called again.
    fn end_turn(&mut self, now: Instant) -> Result<Instant> {
        if now >= self.next_roster_poll {
            self.check_host_number()?;
            self.poll_roster();
            for warning in self.departure.take_warnings(now) {
                self.on_owner_notice(warning);
            }
            self.next_roster_poll = now + ROSTER_INTERVAL;
        }
        while let Some(id) = self.remote_hosts.overdue_link(now) {
            self.deliver_session_frames(id, now);
        }
        self.relay().begin_hand_offs();
        self.serve_local_nodes(now);

        self.router.out.flush();
        self.remote_hosts.flush();

        let deadlines = self.remote_hosts.deadline().into_iter().chain(self.receipt_timer.deadline());
        Ok(deadlines.fold(self.next_roster_poll, Instant::min))
    }

    /// The gateway attaches again to a router that has restarted, and that router may have other settings.
    fn check_host_number(&self) -> Result<()> {
        let host = self.router.out.id().host();
        ensure!(
            host == self.host,
            "the router's --host-number has changed from {} to {host}: start this again",
            self.host
        );
        Ok(())
    }

    fn serve_local_nodes(&mut self, now: Instant) {
        let receipts_are_due = self.receipt_timer.is_due(now);
        let has_progress = self.local_nodes.serve(&mut self.router, &mut self.remote_hosts, receipts_are_due);

        if self.local_nodes.has_work() {
            self.receipt_timer.schedule(now, has_progress);
        } else {
            self.receipt_timer.stop();
        }
    }
}

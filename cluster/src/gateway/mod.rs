//! The loop between this host's nodes and the links. [`net64_abi::gateway`] has what it and the nodes say to each other.

mod desk;
mod guests;
mod mail;
mod notice;
mod relay;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use desk::Desk;
use net64_abi::command::Command;
use net64_abi::gateway::{ASK, CLAIM, MAX_KEY, RELEASE, STATUS, UNWATCH, WATCH};
use net64_abi::record::EventRecord;
use net64_node::{Event, NodeId, Outbox, Session};
use notice::Notice;
use relay::Relayed;
use tokio::sync::mpsc;

use crate::etcd::{Etcd, Wish};
use crate::link::{self, Link, LinkId, News, Way};
use crate::status::{self, Status};

/// How often it looks for new nodes.
const ROLL_CALL: Duration = Duration::from_millis(20);

/// Nodes read without a word, so their receipts are looked for: this soon at first, and up to the roll call's pause while none comes.
const RECEIPTS: Duration = Duration::from_millis(2);

/// A message of this length fits a frame.
const STATUS_PART: usize = 1800;

/// A host that can be reached.
struct Neighbour {
    link: Box<Link>,
    /// Each with its port and its name.
    nodes: BTreeMap<NodeId, (u16, Vec<u8>)>,
}

struct Gateway<'a> {
    router: net64_node::gateway::Gateway,
    host: u16,
    port: u16,
    etcd: &'a mut Etcd,
    desks: BTreeMap<NodeId, Desk>,
    neighbours: BTreeMap<u16, Neighbour>,
    /// This host's sessions whose nodes are elsewhere.
    relayed: HashMap<Session, Relayed>,
    /// Those of them whose hand-off has yet to begin.
    waiting: VecDeque<Session>,
    offers: u64,
    /// Whether the next packet is from a new address.
    has_roamed: bool,
    next_roll_call: Instant,
    /// When to look for receipts, and the pause before that.
    next_receipts: Option<(Instant, Duration)>,
}

/// Returns when etcd's thread has ended, or with an error.
pub async fn serve(
    inbox: net64_node::Inbox,
    out: Outbox,
    mut news: mpsc::Receiver<News>,
    etcd: &mut Etcd,
) -> Result<()> {
    let mut gateway = Gateway {
        host: out.id().host(),
        port: inbox.port(),
        router: net64_node::gateway::Gateway::new(out),
        etcd,
        desks: BTreeMap::new(),
        neighbours: BTreeMap::new(),
        relayed: HashMap::new(),
        waiting: VecDeque::new(),
        offers: 0,
        has_roamed: false,
        next_roll_call: Instant::now(),
        next_receipts: None,
    };
    let (mut inbox, mut all_news, mut ownerships) = (net64_tokio::Inbox::new(inbox)?, Vec::new(), Vec::new());
    let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
    loop {
        let mut has_sent = false;
        tokio::select! {
            batch = inbox.recv() => for event in &batch? {
                gateway.hear_router(event);
                has_sent = true;
            },
            1.. = news.recv_many(&mut all_news, 256) => {
                let now = Instant::now();
                all_news.drain(..).for_each(|news| gateway.hear_link(news, now));
            }
            count = gateway.etcd.ownerships.recv_many(&mut ownerships, 256) => {
                if count == 0 {
                    return Ok(());
                }
                for news in ownerships.drain(..) {
                    gateway.desks.entry(news.to).and_modify(|desk| desk.tell_owner(news.key, news.owner));
                }
            }
            () = &mut timer => {}
        }
        let due = gateway.end_turn(Instant::now())?.into();
        if due != timer.deadline() {
            timer.as_mut().reset(due);
        }
        if has_sent {
            // The links' tasks run only while this one waits.
            tokio::task::yield_now().await;
        }
    }
}

impl Gateway<'_> {
    fn hear_router(&mut self, event: Event<'_>) {
        match event {
            Event::Message { from, payload, .. } => {
                if let Some((request, payload)) = payload.split_at_checked(size_of::<Command>()) {
                    self.hear_node(from, &bytemuck::pod_read_unaligned(request), payload);
                }
            }
            Event::NodeLeft { node, unread, .. } => self.see_off(node, unread),
            event => self.hear_of_session(event),
        }
    }

    fn hear_node(&mut self, node: NodeId, request: &Command, payload: &[u8]) {
        let wish = match request.kind {
            _ if !self.desks.contains_key(&node) => return,
            CLAIM => Wish::Claim,
            RELEASE => Wish::Release,
            WATCH => Wish::Watch,
            UNWATCH => Wish::Unwatch,
            ASK => Wish::Ask,
            STATUS => return self.send_status(node),
            Command::MESSAGE => return self.send_message(node, request, payload),
            _ => return self.ask_home(node, request, payload),
        };
        if let Some(key) = str::from_utf8(payload).ok().filter(|key| key.len() <= MAX_KEY) {
            _ = self.etcd.wishes.send(wish(node, key.to_owned()));
        }
    }

    fn hear_link(&mut self, news: News, now: Instant) {
        match news {
            News::Up(link) => {
                self.lose(link.id.host);
                self.greet(link);
            }
            News::Down(id) if self.link(id).is_some() => self.lose(id.host),
            News::Down(_) => {}
            News::Frame(id, Way::Mail, frame) => {
                if let Some((mail, payload)) = self.link(id).and_then(|_| link::decode(&frame)) {
                    self.hear_mail(id, mail, &payload);
                }
            }
            News::Frame(id, way, frame) => {
                self.link(id).into_iter().for_each(|link| link.receive(way, &frame, now));
                self.take_relays(id, now);
            }
        }
    }

    fn take_relays(&mut self, id: LinkId, now: Instant) {
        use link::Relay::{Abandon, ToHome, ToNode};
        let is_theirs = |bits| NodeId::from_bits(bits).host() == id.host;
        while let Some((relay, payload)) = self.link(id).and_then(|link| link.next_relay(now)) {
            match relay {
                ToNode { node, session, peer, what } if is_theirs(session) => {
                    self.hear_home(NodeId::from_bits(node), Session::from_bits(session), peer, what, &payload);
                }
                ToHome { node, session, what } if is_theirs(node) => {
                    self.hear_holder(NodeId::from_bits(node), Session::from_bits(session), what, &payload);
                }
                Abandon { node } if is_theirs(node) => self.abandon(|other| other.to_bits() == node),
                _ => {}
            }
        }
    }

    /// Unless it has been replaced or lost.
    fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.link_to(id.host).filter(|link| link.id == id)
    }

    fn link_to(&mut self, host: u16) -> Option<&mut Link> {
        self.neighbours.get_mut(&host).map(|neighbour| &mut *neighbour.link)
    }

    fn lose(&mut self, host: u16) {
        if self.neighbours.remove(&host).is_some() {
            self.desks.values_mut().for_each(|desk| desk.lose_host(host));
            self.abandon(|node| node.host() == host);
        }
    }

    /// Does what is due, and flushes. Returns when it must next be called.
    fn end_turn(&mut self, now: Instant) -> Result<Instant> {
        if now >= self.next_roll_call {
            let (host, was) = (self.router.0.id().host(), self.host);
            ensure!(host == was, "the router's --host-number has changed from {was} to {host}: start this again");
            self.call_roll();
            self.next_roll_call = now + ROLL_CALL;
        }
        let is_late = |link: &&Link| link.due().is_some_and(|due| due <= now);
        while let Some(id) = self.neighbours.values().map(|it| &*it.link).find(is_late).map(|link| link.id) {
            self.take_relays(id, now);
        }
        self.begin_hand_offs();

        let is_due = self.next_receipts.is_some_and(|(due, _)| due <= now);
        let has_progress = self.serve_desks(is_due);
        let pause = match self.next_receipts {
            Some((_, pause)) if !has_progress => (2 * pause).min(ROLL_CALL),
            _ => RECEIPTS,
        };
        let next = self.next_receipts.filter(|&(due, _)| !is_due && due <= now + pause).unwrap_or((now + pause, pause));
        self.next_receipts = self.desks.values().any(Desk::awaits_receipts).then_some(next);

        self.router.0.flush();
        self.neighbours.values_mut().for_each(|neighbour| neighbour.link.flush());
        let steps = self.neighbours.values().filter_map(|neighbour| neighbour.link.due());
        Ok(steps.chain(self.next_receipts.map(|(due, _)| due)).fold(self.next_roll_call, Instant::min))
    }

    fn send_status(&mut self, to: NodeId) {
        let directory = self.etcd.directory.borrow();
        let host = |(&host, entry): (&u16, &crate::etcd::Host)| status::Host {
            host,
            address: entry.address.to_string(),
            link: self.neighbours.get(&host).map(|neighbour| neighbour.link.status()),
            pools: directory.pools.get(&host).cloned().unwrap_or_default(),
        };
        let status = Status {
            host: self.host,
            etcd: directory.endpoint.clone(),
            revision: directory.revision,
            keys: directory.owned_keys,
            relayed_sessions: self.relayed.len(),
            hosts: directory.hosts.iter().map(host).collect(),
        };
        let (text, from) = (serde_json::to_vec(&status).unwrap_or_default(), self.router.0.id());
        for part in text.chunks(STATUS_PART).chain([&[][..]]) {
            self.desks.entry(to).and_modify(|desk| desk.tell(Notice::about(EventRecord::MESSAGE, from, 0), part));
        }
    }
}

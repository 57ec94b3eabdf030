//! A node that plays a counting game and does what a test tells it, and that game's client.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use net64_cluster_rig::Host;
use net64_e2e::until;
use net64_node::{Builder, CloseReason, Event, Inbox, Node, NodeId, Outbox, Session, StayReason};
use net64_testbed::wait_until;

/// Only one whose name starts with "door" gets new clients.
pub fn builder(host: &Host<'_>, name: &str) -> Builder {
    let builder = Node::builder().control(host.control()).name(name).timeout(Duration::from_secs(60));
    if name.starts_with("door") { builder } else { builder.draining() }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Heard {
    Message(NodeId, Vec<u8>),
    Left(NodeId, u64),
    Owner(String, Option<NodeId>, u64),
    Offered(Session, SocketAddr, NodeId),
    Stayed(StayReason),
    Closed(CloseReason),
}

type Order = Box<dyn FnOnce(&mut Outbox) + Send>;

/// It leaves when dropped. One named "refuser" takes no session.
pub struct Agent {
    pub id: NodeId,
    orders: Option<Sender<Order>>,
    news: Receiver<Heard>,
    log: RefCell<Vec<Heard>>,
    thread: Option<JoinHandle<()>>,
}

impl Agent {
    pub fn start(host: &Host<'_>, name: &str) -> Self {
        let ((inbox, out), refuses) = (builder(host, name).attach().unwrap(), name == "refuser");
        let ((orders, ordered), (tell, news), id) = (mpsc::channel(), mpsc::channel(), out.id());
        let thread = std::thread::spawn(move || serve(inbox, out, refuses, &ordered, &tell));
        Self { id, orders: Some(orders), news, log: RefCell::default(), thread: Some(thread) }
    }

    pub fn call<T: Send + 'static>(&self, work: impl FnOnce(&mut Outbox) -> T + Send + 'static) -> T {
        let (answer, answered) = mpsc::channel();
        self.orders.as_ref().unwrap().send(Box::new(move |out| _ = answer.send(work(out)))).unwrap();
        answered.recv().unwrap()
    }

    /// Waits until it can find that node, and watches it.
    #[track_caller]
    pub fn meet(&self, other: NodeId) {
        until("a node to be listed", || self.call(move |out| out.watch_node(other).is_ok()));
    }

    pub fn claim(&self, key: &'static str) {
        self.call(move |out| out.claim_key(key)).unwrap();
    }

    pub fn log(&self) -> Vec<Heard> {
        self.log.borrow_mut().extend(self.news.try_iter());
        self.log.borrow().clone()
    }

    #[track_caller]
    pub fn hear(&self, expected: &Heard) {
        let outcome = wait_until("an event", || self.log().contains(expected).then_some(()));
        assert!(outcome.is_ok(), "{expected:?} is not in {:?}", self.log());
    }

    /// Every owner of a key that it has been told of, with the fence.
    pub fn owners(&self, key: &str) -> Vec<(Option<NodeId>, u64)> {
        let of_key = |heard| {
            if let Heard::Owner(it, owner, fence) = heard { (it == key).then_some((owner, fence)) } else { None }
        };
        self.log().into_iter().filter_map(of_key).collect()
    }

    /// Returns the fence.
    #[track_caller]
    pub fn wait_for_owner(&self, key: &str, owner: Option<NodeId>) -> u64 {
        let last = wait_until("an owner", || self.owners(key).pop().filter(|&(last, _)| last == owner));
        last.unwrap_or_else(|_| panic!("{key} did not go to {owner:?}: {:?}", self.log())).1
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.orders = None;
        assert!(self.thread.take().unwrap().join().is_ok() || std::thread::panicking());
    }
}

/// A request is its number and the node that should have the session next. A reply adds the count of requests, which goes with the
/// session, and the node that made it.
fn serve(mut inbox: Inbox, mut out: Outbox, refuses: bool, orders: &Receiver<Order>, tell: &Sender<Heard>) {
    let mut counts = HashMap::<Session, u64>::new();
    let tell = |heard| _ = tell.send(heard);
    loop {
        match orders.try_recv() {
            Ok(order) => order(&mut out),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return,
        }
        out.flush();
        let Ok(batch) = inbox.recv_until(Instant::now() + Duration::from_millis(2)) else { return };
        for event in &batch {
            match event {
                Event::Opened { session, .. } => _ = (out.accept(session), counts.insert(session, 0)),
                Event::Packet { session, payload, .. } => {
                    let ([number, next], count) =
                        (bytemuck::pod_read_unaligned::<[u64; 2]>(&payload[..16]), counts.get_mut(&session).unwrap());
                    *count += 1;
                    _ = out.send(
                        session,
                        &[bytemuck::bytes_of(&[number, *count, out.id().to_bits()]), &payload[16..]].concat(),
                    );
                    if ![0, out.id().to_bits()].contains(&next) {
                        _ = out.begin_hand_off(session, NodeId::from_bits(next));
                    }
                }
                Event::Fenced { session, .. } => _ = out.hand_off(session, &counts[&session].to_ne_bytes()),
                Event::Offered { session, .. } if refuses => out.refuse(session),
                Event::Offered { session, peer, from, state, .. } => {
                    _ = (out.accept(session), counts.insert(session, bytemuck::pod_read_unaligned(state)));
                    tell(Heard::Offered(session, peer, from));
                }
                Event::Stayed { reason, .. } => tell(Heard::Stayed(reason)),
                Event::Closed { reason, .. } => tell(Heard::Closed(reason)),
                Event::Message { from, payload, .. } => tell(Heard::Message(from, payload.to_vec())),
                Event::NodeLeft { node, unread, .. } => tell(Heard::Left(node, unread)),
                Event::Owner { key, owner, fence, .. } => tell(Heard::Owner(key.to_owned(), owner, fence)),
                _ => {}
            }
        }
    }
}

pub struct Reply {
    pub number: u64,
    pub count: u64,
    pub node: NodeId,
    pub rest: Vec<u8>,
}

pub fn ask(socket: &UdpSocket, number: u64, next: Option<NodeId>, rest: &[u8]) {
    _ = socket.send(&[bytemuck::bytes_of(&[number, next.map_or(0, NodeId::to_bits)]), rest].concat());
}

pub fn reply(socket: &UdpSocket, patience: Duration) -> Option<Reply> {
    let mut buffer = [0; 16_384];
    socket.set_read_timeout(Some(patience)).unwrap();
    let len = socket.recv(&mut buffer).ok()?;
    let [number, count, node] = bytemuck::pod_read_unaligned::<[u64; 3]>(&buffer[..24]);
    Some(Reply { number, count, node: NodeId::from_bits(node), rest: buffer[24..len].to_vec() })
}

/// A client that keeps playing in the background, and keeps asking to be with one node.
pub struct Player {
    /// How many replies that node has given, and how often the count has gone back, as it does in a new session.
    tally: Arc<[AtomicU64; 2]>,
}

impl Player {
    pub fn start(socket: UdpSocket, node: NodeId) -> Self {
        let tally = Arc::<[AtomicU64; 2]>::default();
        let weak = Arc::downgrade(&tally);
        std::thread::spawn(move || {
            let mut last = 0;
            while let Some(tally) = weak.upgrade() {
                ask(&socket, 0, Some(node), &[]);
                while let Some(reply) = reply(&socket, Duration::from_millis(2)) {
                    tally[0].fetch_add((reply.node == node).into(), Relaxed);
                    tally[1].fetch_add((reply.count <= std::mem::replace(&mut last, reply.count)).into(), Relaxed);
                }
            }
        });
        let player = Self { tally };
        player.plays_on();
        player
    }

    #[track_caller]
    pub fn plays_on(&self) {
        let before = self.tally[0].load(Relaxed);
        until("more replies", || self.tally[0].load(Relaxed) > before + 20);
    }

    pub fn new_starts(&self) -> u64 {
        self.tally[1].load(Relaxed)
    }
}

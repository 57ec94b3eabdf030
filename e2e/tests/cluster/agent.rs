//! A node that plays a counting game, and does what a test tells it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use net64_cluster_rig::Host;
use net64_e2e::{TEST_TIMEOUT, until};
use net64_node::{Builder, CloseReason, Event, Inbox, Node, NodeId, Outbox, Session, StayReason};
use net64_testbed::wait_until;

/// Returns the settings of a node on a host. Only a node whose name starts with "entry" gets new clients.
pub fn builder(host: &Host<'_>, name: &str) -> Builder {
    let builder = Node::builder().control(host.control()).name(name).timeout(TEST_TIMEOUT);
    if name.starts_with("entry") { builder } else { builder.draining() }
}

/// An event that an [`Agent`] records for the test.
#[derive(Clone, Debug, PartialEq)]
pub enum LoggedEvent {
    Message(NodeId, Vec<u8>),
    Left(NodeId, u64),
    Owner(String, Option<NodeId>, u64),
    Offered(Session, SocketAddr, NodeId),
    /// A packet came to this address with this TOS, which is not zero.
    Marked(SocketAddr, u8),
    Stayed(StayReason),
    Closed(CloseReason),
}

type Command = Box<dyn FnOnce(&mut Outbox) + Send>;

/// A node on a thread, which leaves when this is dropped. An agent named "refuser" refuses every session that is
/// offered.
pub struct Agent {
    pub id: NodeId,
    commands: Option<Sender<Command>>,
    events: Receiver<LoggedEvent>,
    log: RefCell<Vec<LoggedEvent>>,
    thread: Option<JoinHandle<()>>,
}

impl Agent {
    pub fn start(host: &Host<'_>, name: &str) -> Self {
        let (inbox, out) = builder(host, name).attach().unwrap();
        let refuses = name == "refuser";
        let id = out.id();
        let (commands, command_receiver) = mpsc::channel();
        let (event_sender, events) = mpsc::channel();
        let thread = std::thread::spawn(move || serve(inbox, out, refuses, &command_receiver, &event_sender));
        Self { id, commands: Some(commands), events, log: RefCell::default(), thread: Some(thread) }
    }

    /// Runs `work` on the agent's thread, and returns its result.
    pub fn call<T: Send + 'static>(&self, work: impl FnOnce(&mut Outbox) -> T + Send + 'static) -> T {
        let (answer, answered) = mpsc::channel();
        self.commands.as_ref().unwrap().send(Box::new(move |out| _ = answer.send(work(out)))).unwrap();
        answered.recv().unwrap()
    }

    /// Waits until the agent can find another node, and has it watch that node.
    #[track_caller]
    pub fn watch(&self, other: NodeId) {
        until("a node to be listed", || self.call(move |out| out.watch_node(other).is_ok()));
    }

    pub fn claim(&self, key: &'static str) {
        self.call(move |out| out.claim_key(key)).unwrap();
    }

    pub fn log(&self) -> Vec<LoggedEvent> {
        self.log.borrow_mut().extend(self.events.try_iter());
        self.log.borrow().clone()
    }

    #[track_caller]
    pub fn wait_for_event(&self, expected: &LoggedEvent) {
        let outcome = wait_until("an event", || self.log().contains(expected).then_some(()));
        assert!(outcome.is_ok(), "{expected:?} is not in {:?}", self.log());
    }

    /// Returns every owner of a key that the agent has been told of, with the fence.
    pub fn owners(&self, key: &str) -> Vec<(Option<NodeId>, u64)> {
        let of_key = |event| match event {
            LoggedEvent::Owner(name, owner, fence) if name == key => Some((owner, fence)),
            _ => None,
        };
        self.log().into_iter().filter_map(of_key).collect()
    }

    /// Waits until a key's latest owner is this one, and returns the fence.
    #[track_caller]
    pub fn wait_for_owner(&self, key: &str, owner: Option<NodeId>) -> u64 {
        let last = wait_until("an owner", || self.owners(key).pop().filter(|&(last, _)| last == owner));
        last.unwrap_or_else(|_| panic!("{key} did not go to {owner:?}: {:?}", self.log())).1
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.commands = None;
        assert!(self.thread.take().unwrap().join().is_ok() || std::thread::panicking());
    }
}

/// Plays the counting game, until the agent is dropped or the router goes.
///
/// A request is its number and the node that should have the session next. A reply adds the count of requests, which
/// goes with the session, and the node that made it. A request that has a TOS is logged. Its reply has that TOS with
/// the lowest bit flipped, and may not be fragmented.
fn serve(mut inbox: Inbox, mut out: Outbox, refuses: bool, commands: &Receiver<Command>, log: &Sender<LoggedEvent>) {
    let mut counts = HashMap::<Session, u64>::new();
    let record = |event| _ = log.send(event);
    loop {
        match commands.try_recv() {
            Ok(command) => command(&mut out),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return,
        }
        out.flush();
        let Ok(batch) = inbox.recv_until(Instant::now() + Duration::from_millis(2)) else { return };
        for event in &batch {
            match event {
                Event::Opened { session, .. } => {
                    _ = out.accept(session);
                    counts.insert(session, 0);
                }
                Event::Packet { session, payload, info, .. } => {
                    let is_marked = info.tos() != 0;
                    if is_marked {
                        record(LoggedEvent::Marked(info.local_addr(), info.tos()));
                    }
                    out.set_tos(info.tos() ^ u8::from(is_marked));
                    out.set_dont_fragment(is_marked);
                    let [number, next] = bytemuck::pod_read_unaligned::<[u64; 2]>(&payload[..16]);
                    let count = counts.get_mut(&session).unwrap();
                    *count += 1;
                    let header = [number, *count, out.id().to_bits()];
                    _ = out.send(session, &[bytemuck::bytes_of(&header), &payload[16..]].concat());
                    if ![0, out.id().to_bits()].contains(&next) {
                        _ = out.begin_hand_off(session, NodeId::from_bits(next));
                    }
                }
                Event::Fenced { session, .. } => _ = out.hand_off(session, &counts[&session].to_ne_bytes()),
                Event::Offered { session, .. } if refuses => out.refuse(session),
                Event::Offered { session, peer, from, state, .. } => {
                    _ = out.accept(session);
                    counts.insert(session, bytemuck::pod_read_unaligned(state));
                    record(LoggedEvent::Offered(session, peer, from));
                }
                Event::Stayed { reason, .. } => record(LoggedEvent::Stayed(reason)),
                Event::Closed { reason, .. } => record(LoggedEvent::Closed(reason)),
                Event::Message { from, payload, .. } => record(LoggedEvent::Message(from, payload.to_vec())),
                Event::NodeLeft { node, unread, .. } => record(LoggedEvent::Left(node, unread)),
                Event::Owner { key, owner, fence, .. } => record(LoggedEvent::Owner(key.to_owned(), owner, fence)),
                _ => {}
            }
        }
    }
}

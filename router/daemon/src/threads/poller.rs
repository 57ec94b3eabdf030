//! One packet thread's epoll sets.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use net64_engine::{MAX_NODES, NodeSlot};
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

const MAX_EVENTS: usize = 256;

const EDGE_TRIGGERED: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// Names a kernel socket by its port, and its place among the sockets of that port that a loop reads.
#[derive(Clone, Copy)]
pub(super) struct SocketId {
    pub(super) port: u16,
    pub(super) index: u16,
}

/// What a watched descriptor stands for.
#[derive(Clone, Copy)]
enum Token {
    /// The descriptor only wakes the thread, which then finds its work in shared memory.
    Wake,
    /// The descriptor is a node's bell for commands.
    Commands(NodeSlot),
    /// The descriptor is the doorbell of a node's outbox.
    Outbox(NodeSlot),
    Socket(SocketId),
}

impl Token {
    const WAKE: u64 = u64::MAX;
    /// The bits that mark a node's slot. A [`SocketId`] lies below them.
    const COMMANDS: u64 = 1 << 32;
    const OUTBOX: u64 = 1 << 33;

    fn encode(self) -> EventData {
        EventData::new_u64(match self {
            Self::Wake => Self::WAKE,
            Self::Commands(node) => Self::COMMANDS | u64::from(node),
            Self::Outbox(node) => Self::OUTBOX | u64::from(node),
            Self::Socket(SocketId { port, index }) => u64::from(port) << 16 | u64::from(index),
        })
    }

    fn decode(data: EventData) -> Self {
        match data.u64() {
            Self::WAKE => Self::Wake,
            bits if bits >= Self::OUTBOX => Self::Outbox(bits as NodeSlot),
            bits if bits >= Self::COMMANDS => Self::Commands(bits as NodeSlot),
            bits => Self::Socket(SocketId { port: (bits >> 16) as u16, index: bits as u16 }),
        }
    }
}

/// What a poller has found, for its thread to work off.
#[derive(Default)]
pub(super) struct Ready {
    /// The sockets that may have datagrams. The loop removes each as it finds it empty.
    pub(super) sockets: Vec<SocketId>,
    /// The sockets that may have frames on their error queues. The loop removes each as it finds it empty.
    pub(super) sent_frames: Vec<SocketId>,
    /// The nodes that have rung for commands. The loop empties this before it waits again.
    pub(super) commands: Vec<NodeSlot>,
    /// The nodes that have rung for their outboxes, or are likely to. It is emptied in each turn.
    pub(super) outboxes: Vec<NodeSlot>,
}

impl Ready {
    fn add(&mut self, events: &[Event]) {
        for event in events {
            match Token::decode(event.data) {
                Token::Wake => {}
                Token::Commands(node) => self.commands.push(node),
                Token::Outbox(node) => self.outboxes.push(node),
                Token::Socket(socket) => {
                    let flags = event.flags;
                    if flags.contains(EventFlags::IN) {
                        self.sockets.push(socket);
                    }
                    if flags.contains(EventFlags::ERR) {
                        self.sent_frames.push(socket);
                    }
                }
            }
        }
    }

    #[inline]
    pub(super) fn are_sockets_empty(&self) -> bool {
        self.sockets.is_empty() && self.sent_frames.is_empty()
    }
}

pub(super) struct Poller {
    /// The epoll set of all that ends a wait.
    everything: OwnedFd,
    /// The epoll set of the bells alone, which also end a nap.
    bells: OwnedFd,
    ready: Ready,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            everything: epoll::create(CreateFlags::CLOEXEC)?,
            bells: epoll::create(CreateFlags::CLOEXEC)?,
            // There is room for the events of a nap and of a wait, so no list ever grows.
            ready: Ready {
                sockets: Vec::with_capacity(MAX_EVENTS),
                sent_frames: Vec::with_capacity(MAX_EVENTS),
                commands: Vec::with_capacity(2 * MAX_EVENTS),
                outboxes: Vec::with_capacity(2 * MAX_EVENTS + usize::from(MAX_NODES)),
            },
        })
    }

    #[inline]
    pub(super) fn ready(&mut self) -> &mut Ready {
        &mut self.ready
    }

    /// Ends a wait or a nap each time that `bell` rings. The work itself is found in shared memory.
    pub(super) fn wake_on(&self, bell: impl AsFd) -> io::Result<()> {
        self.add_bell(bell, Token::Wake)
    }

    /// Ends a wait or a nap each time that a node's bell for commands rings, and lists the node as [`Ready`].
    pub(super) fn wake_on_commands(&self, bell: impl AsFd, node: NodeSlot) -> io::Result<()> {
        self.add_bell(bell, Token::Commands(node))
    }

    /// Ends a wait or a nap each time that the doorbell of a node's outbox rings, and lists the node as [`Ready`].
    pub(super) fn wake_on_outbox(&self, bell: impl AsFd, node: NodeSlot) -> io::Result<()> {
        self.add_bell(bell, Token::Outbox(node))
    }

    fn add_bell(&self, bell: impl AsFd, token: Token) -> io::Result<()> {
        epoll::add(&self.bells, &bell, token.encode(), EDGE_TRIGGERED)?;
        epoll::add(&self.everything, &bell, token.encode(), EDGE_TRIGGERED)?;
        Ok(())
    }

    /// Ends a wait, but not a nap, each time that packets come to a ring.
    pub(super) fn wake_on_packets(&self, ring: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.everything, ring, Token::Wake.encode(), EDGE_TRIGGERED)?)
    }

    /// Ends a wait, but not a nap, while a socket has datagrams, and lists the socket as [`Ready`].
    pub(super) fn watch_socket(&self, socket: impl AsFd, id: SocketId) -> io::Result<()> {
        Ok(epoll::add(&self.everything, socket, Token::Socket(id).encode(), EventFlags::IN)?)
    }

    /// Stops watching a descriptor. Closing it would not be enough if another process has a copy.
    pub(super) fn forget(&self, source: impl AsFd) {
        _ = epoll::delete(&self.bells, &source);
        _ = epoll::delete(&self.everything, source);
    }

    /// Sleeps for `time`, or until a bell rings. Returns whether one did.
    pub(super) fn nap(&mut self, time: Duration) -> bool {
        // `epoll_wait` counts in milliseconds, and some containers forbid its finer successor.
        let time = Timespec::try_from(time).unwrap_or_default();
        if rustix::event::poll(&mut [PollFd::new(&self.bells, PollFlags::IN)], Some(&time)) != Ok(1) {
            return false;
        }

        let mut events = [MaybeUninit::uninit(); MAX_EVENTS];
        if let Ok((events, _)) = epoll::wait(&self.bells, &mut events, Some(&Timespec::default())) {
            self.ready.add(events);
        }
        true
    }

    /// Waits for any event, lists the readable sockets afresh, and returns whether there was an event. A bell or a ring is
    /// reported only once, so after `true` the caller must look for work everywhere before it sleeps.
    pub(super) fn wait(&mut self, timeout: Option<Duration>) -> bool {
        self.ready.sockets.clear();
        self.ready.sent_frames.clear();
        let mut events = [MaybeUninit::uninit(); MAX_EVENTS];
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // Only a signal, or io_uring having work for this thread, can make this fail, and the next turn waits again.
        let Ok((events, _)) = epoll::wait(&self.everything, &mut events, timeout.as_ref()) else { return false };
        self.ready.add(events);
        !events.is_empty()
    }
}

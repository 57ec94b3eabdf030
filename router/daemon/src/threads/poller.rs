//! One thread's epoll sets.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use net64_engine::NodeSlot;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

const MAX_EVENTS: usize = 256;

/// The mark of a descriptor that only wakes us.
const ALARM: u64 = u64::MAX;
/// With a node's slot, the mark of its bell for commands. Any lower mark is a [`SocketId`].
const COMMANDS: u64 = 1 << 32;

/// A kernel socket: its port, and its place among that port's sockets.
#[derive(Clone, Copy)]
pub(super) struct SocketId {
    pub(super) port: u16,
    pub(super) index: u16,
}

pub(crate) struct Poller {
    epoll: OwnedFd,
    /// The part of that which ends a nap.
    bells: OwnedFd,
    /// The sockets that may have datagrams. A loop removes each as it finds it empty.
    pub(super) readable: Vec<SocketId>,
    /// The nodes that have rung for commands. A loop empties it before it waits again.
    pub(super) rung: Vec<NodeSlot>,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let (epoll, bells) = (epoll::create(CreateFlags::CLOEXEC)?, epoll::create(CreateFlags::CLOEXEC)?);
        Ok(Self { epoll, bells, readable: Vec::with_capacity(MAX_EVENTS), rung: Vec::with_capacity(2 * MAX_EVENTS) })
    }

    /// Ends a wait or a nap each time that `bell` is written to. The work itself is found in shared memory.
    pub(super) fn wake_on(&self, bell: impl AsFd) -> io::Result<()> {
        epoll::add(&self.bells, &bell, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?;
        self.wake_on_packets(bell)
    }

    /// The same for a node's bell for commands, which is noted.
    pub(super) fn wake_on_commands(&self, bell: impl AsFd, node: NodeSlot) -> io::Result<()> {
        let mark = EventData::new_u64(COMMANDS | u64::from(node));
        Ok([&self.bells, &self.epoll]
            .into_iter()
            .try_for_each(|set| epoll::add(set, &bell, mark, EventFlags::IN | EventFlags::ET))?)
    }

    fn note_rung(&mut self, events: &[Event]) {
        let marks = events.iter().map(|event| { event.data }.u64());
        self.rung.extend(marks.filter(|mark| (COMMANDS..ALARM).contains(mark)).map(|mark| mark as NodeSlot));
    }

    /// The same for a ring of packets, which ends no nap.
    pub(super) fn wake_on_packets(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?)
    }

    pub(super) fn watch_socket(&self, socket: impl AsFd, id: SocketId) -> io::Result<()> {
        let mark = EventData::new_u64(u64::from(id.port) << 16 | u64::from(id.index));
        Ok(epoll::add(&self.epoll, socket, mark, EventFlags::IN)?)
    }

    /// Closing is not enough for a descriptor of which a node has a copy.
    pub(super) fn forget(&self, source: impl AsFd) {
        _ = epoll::delete(&self.bells, &source);
        _ = epoll::delete(&self.epoll, source);
    }

    /// Sleeps for `time`, or until a bell rings.
    pub(super) fn nap(&mut self, time: Duration) {
        // `epoll_wait` counts in milliseconds, and some containers forbid its finer successor.
        let time = Timespec::try_from(time).unwrap_or_default();
        if rustix::event::poll(&mut [PollFd::new(&self.bells, PollFlags::IN)], Some(&time)) == Ok(1) {
            let mut events = [MaybeUninit::uninit(); MAX_EVENTS];
            _ = epoll::wait(&self.bells, &mut events, Some(&Timespec::default()))
                .map(|(events, _)| self.note_rung(events));
        }
    }

    /// Waits for any event, lists the readable sockets afresh, and returns whether there was one. An alarm is reported
    /// only once, so after `true` the caller must look for work everywhere before it sleeps.
    pub(super) fn wait(&mut self, timeout: Option<Duration>) -> bool {
        self.readable.clear();
        let mut events = [MaybeUninit::uninit(); MAX_EVENTS];
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // Only a signal, or io_uring having work for this thread, can make this fail, and the next turn waits again.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else { return false };
        let marks = events.iter().map(|event| { event.data }.u64()).filter(|&mark| mark < COMMANDS);
        self.readable.extend(marks.map(|mark| SocketId { port: (mark >> 16) as u16, index: mark as u16 }));
        self.note_rung(events);
        !events.is_empty()
    }
}

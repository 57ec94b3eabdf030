//! All that the program's threads and the keeper share, under one lock.
//!
//! No thread holds the lock while it waits for a datagram, or for the router's answer.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use net64_node::preload::{Link, News};
use rustix::event::epoll;
use rustix::io::Errno;

use crate::epolls::{Epolls, Sockets};
use crate::ffi::inside::Inside;
use crate::ffi::sys;
use crate::ffi::table::{self, Kind};
use crate::flows::{Flow, Flows};
use crate::ports::{Port, Stage};
use crate::sleepers::Sleepers;
use crate::socket::{Datagram, FileId, Socket};

/// The most batches that one call takes from the router, so that no flood can keep it from returning.
const MOST_BATCHES: usize = 16;

/// How soon the library looks for another router once one has gone.
pub(crate) const ROUTER_RETRY: Duration = Duration::from_millis(250);

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

#[derive(Default)]
pub(crate) struct State {
    /// The file behind each descriptor of a UDP socket or an epoll set.
    files: HashMap<RawFd, FileId>,
    last_id: FileId,
    /// The UDP sockets that have ports of the program's choice.
    pub(crate) sockets: Sockets,
    pub(crate) ports: BTreeMap<u16, Port>,
    pub(crate) epolls: Epolls,
    pub(crate) sleepers: Sleepers,
    /// The node, while there is one.
    pub(crate) node: Option<Node>,
    /// What the keeper waits on, once it has been started.
    pub(crate) watch: Option<Watch>,
    /// Whether the program has ever received through the library.
    pub(crate) has_read: bool,
    /// Whether a thread is talking to the router.
    pub(crate) is_negotiating: bool,
    /// Whether the main thread has ended, so that the process must end with the program's last thread.
    pub(crate) has_main_thread_ended: bool,
    /// Whether any socket's queue may be [forked](crate::socket::Queue::is_forked).
    has_forked_queue: bool,
}

pub(crate) struct Node {
    pub(crate) link: Link,
    pub(crate) flows: Flows,
    /// Whether the program has sent through the router since it last slept.
    pub(crate) has_sent: bool,
}

/// The keeper's epoll set. It has the quiet kernel sockets under their names, and two more entries.
pub(crate) struct Watch {
    epoll: OwnedFd,
    bell: OwnedFd,
}

impl Watch {
    pub(crate) const BELL: u64 = 0;
    pub(crate) const CONNECTION: u64 = u64::MAX;

    pub(crate) fn new() -> Result<Self, Errno> {
        let watch = Self { epoll: sys::keep(epoll::create(epoll::CreateFlags::CLOEXEC)?), bell: sys::eventfd(0)? };
        watch.control(libc::EPOLL_CTL_ADD, watch.bell.as_raw_fd(), libc::EPOLLIN | libc::EPOLLET, Self::BELL);
        Ok(watch)
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Has the keeper look whether the router should be told of anything.
    pub(crate) fn ring(&self) {
        _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    /// Has the keeper hear once of a kernel socket's next datagram or error.
    pub(crate) fn arm(&self, id: FileId, socket: &Socket) {
        self.control(libc::EPOLL_CTL_MOD, socket.fd, libc::EPOLLIN | libc::EPOLLONESHOT, id);
    }

    fn control(&self, operation: libc::c_int, fd: RawFd, events: libc::c_int, data: u64) {
        sys::epoll_control(self.fd(), operation, fd, events, data);
    }
}

/// The state, locked by a thread that is marked as inside the library.
pub(crate) struct Locked {
    // The lock goes first.
    state: MutexGuard<'static, State>,
    inside: Inside,
}

/// Locks the state, or returns `None` if this thread is inside the library already.
#[inline]
pub(crate) fn enter() -> Option<Locked> {
    Inside::enter().map(Locked::new)
}

impl Locked {
    #[inline]
    pub(crate) fn new(mut inside: Inside) -> Self {
        let state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
        inside.put_off_cancellation_if_used();
        Self { state, inside }
    }

    /// Lets go of the lock during `work`. The thread stays inside the library, and cannot be cancelled.
    pub(crate) fn unlocked<T>(self, work: impl FnOnce() -> T) -> (Self, T) {
        let Self { state, mut inside } = self;
        inside.put_off_cancellation();
        drop(state);
        let outcome = work();
        (Self::new(inside), outcome)
    }
}

impl Deref for Locked {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// Returns any descriptor of a file.
fn descriptor_of(files: &HashMap<RawFd, FileId>, id: FileId) -> Option<RawFd> {
    files.iter().find(|&(_, &file)| file == id).map(|(&fd, _)| fd)
}

/// Descriptors.
impl State {
    #[inline]
    pub(crate) fn file_at(&self, fd: RawFd) -> Option<FileId> {
        self.files.get(&fd).copied()
    }

    pub(crate) fn socket_at(&mut self, fd: RawFd) -> Option<&mut Socket> {
        self.sockets.get_mut(self.files.get(&fd)?)
    }

    /// Notes a new UDP socket or epoll set, and returns its name.
    pub(crate) fn add_file(&mut self, fd: RawFd, kind: Kind) -> FileId {
        self.forget_descriptor(fd);
        self.last_id += 1;
        self.files.insert(fd, self.last_id);
        if kind == Kind::Epoll {
            self.epolls.create(self.last_id);
        }
        table::set_kind(fd, kind);
        self.last_id
    }

    /// Notes that `new` is another descriptor of the file at `fd`.
    pub(crate) fn add_duplicate(&mut self, fd: RawFd, new: RawFd) {
        self.forget_descriptor(new);
        if let Some(id) = self.file_at(fd) {
            self.files.insert(new, id);
            table::set_kind(new, table::kind(fd));
        }
    }

    /// Notes that the UDP socket at `fd` has a port.
    pub(crate) fn add_socket(&mut self, fd: RawFd, socket: Socket) {
        let Some(id) = self.file_at(fd) else { return };
        self.ports.entry(socket.port()).or_insert_with(|| Port::new(socket.port())).add(id);
        self.sockets.insert(id, socket);
        self.watch_socket(id);
        self.publish();
    }

    /// Forgets a descriptor that is about to be closed. Returns whether it was the last of a socket that has a port.
    pub(crate) fn forget_descriptor(&mut self, fd: RawFd) -> bool {
        let Some(id) = self.files.remove(&fd) else { return false };
        table::set_kind(fd, Kind::Other);
        let other = descriptor_of(&self.files, id);
        if let Some(socket) = self.sockets.get_mut(&id).filter(|socket| socket.fd == fd) {
            // Another process may go on with the socket.
            socket.unpark();
            self.watch.as_ref().inspect(|watch| watch.control(libc::EPOLL_CTL_DEL, fd, 0, 0));
            if let Some(other) = other {
                socket.fd = other;
                self.watch_socket(id);
            }
        }
        if other.is_some() {
            return false;
        }

        self.epolls.remove_file(id);
        let Some(socket) = self.sockets.remove(&id) else { return false };
        self.ports.entry(socket.port()).and_modify(|port| port.remove(id));
        // A child may go on with a connected socket, and the session's lease would keep its packets from there.
        if let Some((Node { link, flows, .. }, connection)) = self.node.as_mut().zip(socket.connection)
            && let Some(&mut Flow { session, .. }) = flows.find(connection.peer(), |local| local == connection.local())
        {
            flows.remove(session, connection.peer());
            link.outbox().close(session);
            link.outbox().flush();
        }
        self.publish();
        true
    }

    /// Puts a socket in the keeper's set. It is not quiet until a call has found it empty.
    pub(crate) fn watch_socket(&mut self, id: FileId) {
        if let (Some(watch), Some(socket)) = (&self.watch, self.sockets.get_mut(&id)) {
            socket.kernel.suspect();
            watch.control(libc::EPOLL_CTL_ADD, socket.fd, libc::EPOLLONESHOT, id);
            self.wake_sleepers();
        }
    }

    /// Brings each socket, each epoll set and the hooks' table up to date with the ports, and has the sleepers look again.
    pub(crate) fn publish(&mut self) {
        for socket in self.sockets.values_mut() {
            let stage = self.ports.get(&socket.port()).map_or(Stage::Unknown, Port::stage);
            socket.is_attached = stage != Stage::Unknown;
            if stage != Stage::Active {
                socket.unpark();
            }
        }

        self.epolls.review(&self.sockets, |id| descriptor_of(&self.files, id));
        for (&fd, &id) in &self.files {
            if self.sockets.contains_key(&id) {
                table::set_kind(fd, Kind::Port);
            } else if self.epolls.contains(id) && !self.epolls.is_watched(id) {
                table::set_kind(fd, Kind::Epoll);
            } else if self.epolls.contains(id) && table::kind(fd) != Kind::WatchedEpoll {
                table::set_kind(fd, Kind::WatchedEpoll);
                if table::has_kernel_waiters(fd) {
                    self.epolls.kick(id, fd);
                }
            }
        }
        self.wake_sleepers();
    }

    /// Leaves the sockets so that a child can use them.
    pub(crate) fn prepare_fork(&mut self) {
        self.take_news();
        self.has_forked_queue = true;
        for socket in self.sockets.values_mut() {
            socket.unpark();
            socket.queue.prepare_fork();
        }
    }

    /// Forgets all that only the parent has: its node, its threads and the library's descriptors. It is for a child of `fork`.
    pub(crate) fn start_in_child(&mut self) {
        std::mem::forget((self.node.take(), self.watch.take(), std::mem::take(&mut self.sleepers)));
        self.epolls.start_in_child();
        sys::close_own_descriptors();
        self.is_negotiating = false;
        self.has_main_thread_ended = false;
        self.sockets.values_mut().for_each(Socket::start_in_child);
        self.ports.values_mut().for_each(Port::start_in_child);
        self.files.keys().copied().for_each(table::forget_kernel_waiters);
        self.publish();
    }
}

/// The node.
impl State {
    pub(crate) fn set_node(&mut self, link: Link) {
        if let Some(watch) = &self.watch {
            watch.control(libc::EPOLL_CTL_ADD, link.connection().as_raw_fd(), libc::EPOLLIN, Watch::CONNECTION);
        }
        self.node = Some(Node { link, flows: Flows::default(), has_sent: false });
    }

    /// Takes all that the rings hold, and leaves the router. The kernel then serves every port.
    pub(crate) fn leave_router(&mut self) {
        while self.node.as_ref().is_some_and(|node| node.link.has_news()) && self.take_batch().is_ok() {}
        self.ports.values_mut().for_each(|port| port.set_claimed(Vec::new(), &[]));
        self.publish();
        if let (Some(node), Some(watch)) = (self.node.take(), &self.watch) {
            watch.control(libc::EPOLL_CTL_DEL, node.link.connection().as_raw_fd(), 0, 0);
        }
    }

    /// Leaves a router that has gone, or has detached the node.
    #[cold]
    pub(crate) fn lose_router(&mut self) {
        self.ports.values_mut().for_each(|port| port.retry_after(ROUTER_RETRY));
        self.sockets.values_mut().for_each(|socket| socket.habits.forget_use());
        self.leave_router();
    }

    /// Moves datagrams from the rings to their sockets' queues. Returns false if some had to stay, behind a long queue.
    #[inline]
    pub(crate) fn take_news(&mut self) -> bool {
        if self.has_forked_queue {
            self.sockets.values_mut().for_each(|socket| socket.queue.drop_taken());
            self.has_forked_queue = self.sockets.values().any(|socket| socket.queue.is_forked());
        }
        for _ in 0..MOST_BATCHES {
            if !self.node.as_ref().is_some_and(|node| node.link.has_news()) {
                break;
            }
            if self.sockets.values_mut().any(|socket| socket.queue.should_hold_back()) {
                return false;
            }
            if self.take_batch().is_err() {
                self.lose_router();
            }
            self.wake_sleepers();
        }
        true
    }

    fn take_batch(&mut self) -> Result<(), net64_node::Error> {
        let Self { node: Some(Node { link, flows, .. }), ports, sockets, .. } = self else { return Ok(()) };
        let mut skipped = 0;
        let outcome = link.read(|news| {
            match news {
                News::Datagram { session, peer, local, tos, arrived, payload } => {
                    let chosen = ports.get(&local.port()).and_then(|port| port.choose(peer, local.ip(), sockets));
                    let Some(socket) = chosen.and_then(|id| sockets.get_mut(&id)) else {
                        // The kernel would have had no socket for it either.
                        flows.remove(session, peer);
                        return false;
                    };
                    flows.note_datagram(session, peer);
                    let datagram = Datagram { peer, local_ip: local.ip(), tos, arrived, len: payload.len() };
                    skipped += usize::from(!socket.queue.push(datagram, payload, socket.options.receive_buffer_bytes));
                }
                News::Opened { session, peer, local } => flows.open(session, peer, local),
                News::Closed { session, peer } => flows.remove(session, peer),
            }
            true
        });
        (0..skipped).for_each(|_| link.count_skipped());
        outcome
    }

    /// Has the router send the program's datagrams now, because the program has no more for the moment.
    #[inline]
    pub(crate) fn finish_sending(&mut self) {
        if let Some(node) = &mut self.node
            && std::mem::take(&mut node.has_sent)
        {
            node.link.hurry_router();
        }
    }

    #[inline]
    pub(crate) fn wake_sleepers(&mut self) {
        self.sleepers.wake_all(self.node.as_ref().map(|node| node.link.signal()));
    }

    /// Notes that a kernel socket has been found readable, by the keeper or by a wait.
    pub(crate) fn suspect_kernel(&mut self, id: FileId) {
        if let Some(socket) = self.sockets.get_mut(&id).filter(|socket| socket.kernel.is_quiet()) {
            socket.kernel.suspect();
            self.wake_sleepers();
        }
    }

    /// Notes that a kernel socket has been found empty, and leaves it to the keeper if it is [quiet](crate::socket).
    pub(crate) fn note_kernel_empty(&mut self, id: FileId, at_once: bool) {
        if let (Some(watch), Some(socket)) = (&self.watch, self.sockets.get_mut(&id))
            && socket.is_attached
            && socket.kernel.note_empty(at_once)
        {
            watch.arm(id, socket);
        }
    }

    /// Changes what is known of how the program reads a socket or a set, and rings the keeper if the router may now take a
    /// port.
    #[inline]
    pub(crate) fn note_habit(&mut self, id: FileId, note: impl Fn(&mut Socket)) {
        let mut is_news = false;
        self.epolls.visit_sockets(id, &mut self.sockets, &mut |socket| {
            let was_allowed = socket.habits.allow_router();
            note(socket);
            is_news |= socket.habits.allow_router() != was_allowed;
        });
        if is_news {
            self.ring_keeper();
        }
    }

    pub(crate) fn ring_keeper(&self) {
        self.watch.as_ref().inspect(|watch| watch.ring());
    }
}

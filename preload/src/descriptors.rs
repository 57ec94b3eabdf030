//! The calls that make, change and close sockets and epoll sets. Each is given the real call, and follows what that did.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use libc::epoll_event;
use rustix::io::Errno;
use rustix::net::sockopt;

use crate::ffi::table::{self, Kind};
use crate::ffi::{inside, sys};
use crate::socket::{Connection, Options, Socket};
use crate::state::{self, Locked};
use crate::{keeper, negotiate};

/// The process whose descriptors the state describes. A child of `vfork` shares the memory, but not the descriptors.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: RefCell<Option<Locked>> = const { RefCell::new(None) };
}

/// Locks the state for a call that changes descriptors, unless they are not the ones that it describes.
fn enter() -> Option<Locked> {
    // Another library's constructor may run before this one's.
    let process = PROCESS.load(Relaxed);
    (process == 0 || process == std::process::id()).then(state::enter)?
}

/// Finds the UDP sockets that the program has inherited.
pub(crate) fn start_process() {
    let Some(mut state) = state::enter() else { return };
    PROCESS.store(std::process::id(), Relaxed);
    sys::note_standard_error();
    negotiate::read_environment();

    for fd in sys::open_descriptors() {
        if state.file_at(fd).is_some()
            || sys::option(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) != Some(libc::IPPROTO_UDP)
        {
            continue;
        }
        let identity = sys::identity(fd);
        match state.sockets.values().find(|socket| Some(socket.identity) == identity).map(|socket| socket.fd) {
            Some(first) => state.add_duplicate(first, fd),
            None => {
                state.add_file(fd, Kind::Udp);
                // A connected socket's port is most likely one that the kernel chose.
                if let Some(mut socket) = Socket::of(fd).filter(|socket| socket.connection.is_none()) {
                    socket.is_inherited = true;
                    state.add_socket(fd, socket);
                }
            }
        }
    }
    keeper::start_when_used(&state);
}

pub(crate) fn before_fork() {
    let mut state = state::enter();
    state.iter_mut().for_each(|state| state.prepare_fork());
    _ = FORKING.try_with(|forking| forking.replace(state));
}

/// Leaves the kernel sockets as the program made them, for the next one.
pub(crate) fn before_exec() {
    if let Some(mut state) = enter() {
        state.sockets.values_mut().for_each(Socket::unpark);
    }
}

/// Leaves a socket that is about to be passed to another process to the kernel, where that process will read it.
pub(crate) fn before_passing(fd: RawFd) {
    if table::kind(fd) == Kind::Port {
        _ = change(fd, Change::Obstacle("a socket that it passes to another process"), || Ok(0));
    }
}

pub(crate) fn after_fork(is_child: bool) {
    if let Ok(Some(mut state)) = FORKING.try_with(RefCell::take)
        && is_child
    {
        PROCESS.store(std::process::id(), Relaxed);
        state.start_in_child();
        keeper::start_when_used(&state);
    }
}

/// Cancels a thread, and wakes it if it is asleep in the library. It cannot be holding the lock meanwhile.
pub(crate) fn cancel_thread(cancel: impl FnOnce() -> c_int) -> c_int {
    if let Some(state) = state::enter() {
        inside::note_cancellation();
        drop(state);
    }
    let outcome = cancel();
    if let Some(mut state) = state::enter() {
        state.wake_sleepers();
    }
    outcome
}

/// Notes a descriptor that a call has just returned, if that succeeded.
pub(crate) fn created(fd: RawFd, kind: Kind) -> RawFd {
    if fd >= 0
        && (kind != Kind::Other || table::kind(fd) != Kind::Other)
        && let Some(mut state) = enter()
    {
        match kind {
            Kind::Other => _ = state.forget_descriptor(fd),
            _ => _ = state.add_file(fd, kind),
        }
    }
    fd
}

/// Binds a UDP socket to the port that the program has chosen.
pub(crate) fn bind(fd: RawFd, port: u16, bind: impl Fn() -> Result<usize, Errno>) -> Result<usize, Errno> {
    let Some(mut state) = enter() else { return bind() };
    let mut outcome = bind();
    if outcome == Err(Errno::ADDRINUSE) {
        let is_routers;
        (state, is_routers) = negotiate::is_bound_by_router(state, port);
        // The router's sockets let in whoever has `SO_REUSEADDR`. The port's other sockets still have their say.
        let options = Options::read(fd);
        let borrows_reuse = is_routers && options.reuses_port && !options.reuses_address;
        let set_reuse = |is_set| borrows_reuse.then(|| sockopt::set_socket_reuseaddr(sys::borrow(fd), is_set));
        set_reuse(true);
        outcome = bind();
        set_reuse(false);
    }

    if let Some(socket) = outcome.ok().and_then(|_| Socket::of(fd)) {
        state.add_socket(fd, socket);
        keeper::start_and_reconcile(state).ring_keeper();
    }
    outcome
}

/// Makes a call that asks about a socket's peer or its path.
pub(crate) fn inspect(fd: RawFd, call: impl FnOnce() -> Result<usize, Errno>) -> Result<usize, Errno> {
    let mut state = enter();
    if let Some(socket) = state.as_mut().and_then(|state| state.socket_at(fd)) {
        socket.unpark();
    }
    call()
}

/// Makes a call that reads an option which the library sets for a moment while it talks to the router.
pub(crate) fn while_settled(call: impl FnOnce() -> Result<usize, Errno>) -> Result<usize, Errno> {
    let _state = enter().map(negotiate::wait_until_settled);
    call()
}

/// What a call changes of a socket.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Options,
    /// `SO_REUSEADDR`, which the library itself sets for a moment while it talks to the router.
    ReusesAddress,
    Peer,
    /// Something that leaves the socket to the kernel. The user is told of it, unless its name is empty.
    Obstacle(&'static str),
}

/// Makes a call that changes a socket with a port.
pub(crate) fn change(fd: RawFd, change: Change, call: impl FnOnce() -> Result<usize, Errno>) -> Result<usize, Errno> {
    let Some(mut state) = enter() else { return call() };
    if matches!(change, Change::ReusesAddress) {
        state = negotiate::wait_until_settled(state);
    }
    // What has come by now is the socket's, whatever it is changed to.
    state.take_news();
    let Some(socket) = state.socket_at(fd) else { return call() };
    if matches!(change, Change::Peer | Change::Obstacle(_)) {
        socket.unpark();
    }
    let outcome = call();
    match change {
        Change::Options => {
            socket.options = Options { reuses_address: socket.options.reuses_address, ..Options::read(fd) }
        }
        Change::ReusesAddress => socket.options = Options::read(fd),
        Change::Peer => {
            socket.connection = Connection::of(fd);
            socket.kernel.put_first();
        }
        Change::Obstacle(name) => socket.obstacle = Some(name),
    }
    if socket.obstacle.or(socket.options.obstacle).is_some() && state.watch.is_some() {
        negotiate::reconcile(state);
    } else {
        state.wake_sleepers();
    }
    outcome
}

/// Makes a call that returns another descriptor of the file at `fd`. `replaced` is the one that it closes, if any.
pub(crate) fn duplicate(
    fd: RawFd,
    replaced: Option<RawFd>,
    call: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    let is_known = |fd| table::kind(fd) != Kind::Other;
    let concerns_library = (is_known(fd) || replaced.is_some_and(is_known)) && replaced != Some(fd);
    let Some(mut state) = concerns_library.then(enter).flatten() else { return call() };
    if table::kind(fd) == Kind::Own || sys::identity(fd).is_none() {
        return Err(Errno::BADF);
    }
    if replaced.is_some_and(|replaced| table::kind(replaced) == Kind::Own) {
        return Err(Errno::BUSY);
    }

    let closes_port = replaced.is_some_and(|replaced| state.forget_descriptor(replaced));
    let outcome = call();
    if let Ok(new) = outcome {
        state.add_duplicate(fd, new as RawFd);
    }
    if closes_port && state.watch.is_some() {
        negotiate::reconcile(state);
    }
    outcome
}

/// Gets ready for the program to close a descriptor, and returns whether it may. If it is a port's last, the router has
/// let go of the port when this returns.
#[inline]
pub(crate) fn may_close(fd: RawFd) -> bool {
    let kind = table::kind(fd);
    if kind == Kind::Other {
        return true;
    }
    if inside::is_inside() {
        // This is the library itself, or else a signal handler, after which the keeper tidies up.
        table::set_kind(fd, Kind::Other);
        return true;
    }
    let Some(mut state) = enter() else { return true };
    if state.forget_descriptor(fd) && state.watch.is_some() {
        negotiate::reconcile(state);
    }
    kind != Kind::Own
}

/// Closes a range of descriptors with `close`, but for the library's own.
pub(crate) fn close_range(
    range: RangeInclusive<u32>,
    close: impl Fn(u32, u32) -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    let (mut first, last) = range.into_inner();
    let known = || first.min(table::end() as u32) as RawFd..last.saturating_add(1).min(table::end() as u32) as RawFd;
    // Closing the program's may end the library's, so those are looked at afterwards.
    known().filter(|&fd| table::kind(fd) != Kind::Own).for_each(|fd| _ = may_close(fd));
    let Some(_state) = enter() else { return close(first, last) };
    for own in known().filter(|&fd| table::kind(fd) == Kind::Own).map(RawFd::cast_unsigned) {
        if first < own {
            close(first, own - 1)?;
        }
        first = own + 1;
    }
    if first <= last { close(first, last) } else { Ok(0) }
}

/// Makes a call that adds a UDP socket or a set to an epoll set, changes its entry, or with no `event` removes it.
pub(crate) fn change_epoll(
    epoll: RawFd,
    fd: RawFd,
    event: Option<epoll_event>,
    call: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    let Some(mut state) = enter() else { return call() };
    let outcome = call();
    if let (Ok(_), Some(set), Some(file)) = (outcome, state.file_at(epoll), state.file_at(fd)) {
        state.epolls.set_interest(set, (file, fd), event);
        if table::kind(fd) == Kind::Udp {
            return outcome;
        }
        if event.is_some() && state.epolls.watches(set, (file, fd)) {
            state.wake_sleepers();
        } else {
            state.publish();
        }
    }
    outcome
}

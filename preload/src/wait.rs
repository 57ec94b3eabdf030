//! `poll` and `epoll_wait`, for descriptors of which the library knows more than the kernel, and the two ways to sleep.

use std::ffi::c_short;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use libc::{epoll_event, pollfd, sigset_t};
use rustix::io::Errno;
use shm_ring::{Interruption, WaitStrategy, Waiter};
use smallvec::SmallVec;

use crate::epolls::remove_kick;
use crate::ffi::signals::{self, Tally, Waker};
use crate::ffi::table::{self, Kind};
use crate::ffi::{inside, sys};
use crate::socket::FileId;
use crate::state::{self, Locked, State};
use crate::{keeper, sleepers};

const READABLE: c_short = libc::POLLIN | libc::POLLRDNORM;

/// How soon a thread looks again while the rings' datagrams wait behind another socket's long queue.
const HELD_BACK_INTERVAL: Duration = Duration::from_millis(1);

/// Stands in for a deadline that never comes.
const LONG_TIME: Duration = Duration::from_secs(86_400);

/// The entries of a `poll`. Most programs have few, and the heap would be one more page to touch after each sleep.
pub(crate) type PollEntries = SmallVec<[pollfd; 16]>;

/// How long a call may wait, and with which signals blocked.
#[derive(Clone, Copy)]
pub(crate) struct Limits<'a> {
    /// `None` if the call may not wait at all, and `Some(None)` if it may wait for ever.
    deadline: Option<Option<Instant>>,
    mask: Option<&'a sigset_t>,
}

impl<'a> Limits<'a> {
    #[inline]
    pub(crate) fn new(timeout: Option<Duration>, mask: Option<&'a sigset_t>) -> Self {
        let deadline = || timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { deadline: (timeout != Some(Duration::ZERO)).then(deadline), mask }
    }

    /// Returns how much longer the call may wait, or `None` if there is no limit.
    #[inline]
    pub(crate) fn time_left(&self) -> Option<Duration> {
        match self.deadline {
            None => Some(Duration::ZERO),
            Some(deadline) => deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        }
    }

    /// Notes what a call with these limits shows of the program, if it has found a socket or a set readable or not.
    #[inline]
    fn note_habit(&self, state: &mut State, id: FileId, is_readable: bool) {
        if self.deadline.is_some() {
            state.note_habit(id, |socket| socket.habits.note_wait());
        } else if !is_readable {
            state.note_habit(id, |socket| socket.habits.note_empty_look());
        }
    }
}

/// Waits as `ppoll` does.
pub(crate) fn poll(fds: &mut [pollfd], limits: Limits<'_>) -> Result<usize, Errno> {
    inside::end_if_cancelled();
    let Some(mut state) = keeper::enter() else { return sys::poll(fds, limits.time_left(), limits.mask) };
    let handlers = Tally::now();
    loop {
        state.take_news();
        fds.iter_mut().for_each(|entry| entry.revents = 0);
        let ready = add_readable(&state, fds);
        let time_left = if ready > 0 { Some(Duration::ZERO) } else { limits.time_left() };
        let needs_kernel = limits.mask.is_some() || fds.iter().any(|entry| !is_all_known(&state, entry));
        if limits.deadline.is_some() {
            note_habits(&mut state, fds, limits);
        }

        if needs_kernel {
            // A signal that the mask would let in is not taken if a descriptor is ready.
            state = sleep_in_poll(state, fds, time_left, limits.mask.filter(|_| ready == 0), handlers)?;
            note_kernels_answer(&mut state, fds);
            state.take_news();
        } else if time_left != Some(Duration::ZERO) {
            state = sleep_on_futex(state, limits.deadline.flatten(), Interruption::Always, handlers)?;
            continue;
        }

        let ready = add_readable(&state, fds);
        if ready > 0 || limits.time_left() == Some(Duration::ZERO) {
            if limits.deadline.is_none() {
                note_habits(&mut state, fds, limits);
            }
            return Ok(ready);
        }
    }
}

/// Returns the socket or the set whose input an entry waits for.
#[inline]
fn input_of(state: &State, entry: &pollfd) -> Option<FileId> {
    (entry.events & READABLE != 0 && table::may_have_input(entry.fd)).then(|| state.file_at(entry.fd))?
}

/// Whether the library can answer for an entry without asking the kernel.
#[inline]
fn is_all_known(state: &State, entry: &pollfd) -> bool {
    let socket = || state.sockets.get(&input_of(state, entry)?);
    entry.fd < 0
        || (entry.events & !(READABLE | libc::POLLPRI | libc::POLLRDBAND | libc::POLLRDHUP) == 0
            && socket().is_some_and(|socket| socket.is_attached && socket.kernel.is_quiet()))
}

/// Marks the entries for which the library has input, and returns how many entries have any event.
#[inline]
fn add_readable(state: &State, fds: &mut [pollfd]) -> usize {
    for entry in fds.iter_mut() {
        if input_of(state, entry).is_some_and(|id| state.epolls.is_readable(id, &state.sockets)) {
            entry.revents |= entry.events & READABLE;
        }
    }
    fds.iter().filter(|entry| entry.revents != 0).count()
}

#[inline]
fn note_habits(state: &mut State, fds: &[pollfd], limits: Limits<'_>) {
    for entry in fds {
        if let Some(id) = input_of(state, entry) {
            limits.note_habit(state, id, entry.revents & READABLE != 0);
        }
    }
}

fn note_kernels_answer(state: &mut State, fds: &[pollfd]) {
    for entry in fds {
        match input_of(state, entry) {
            Some(id) if entry.revents & (READABLE | libc::POLLERR) != 0 => state.suspect_kernel(id),
            Some(id) => state.note_kernel_empty(id, false),
            None => {}
        }
    }
}

/// Waits as `epoll_pwait2` does, on the set at `fd`. `kernel` makes the program's own call, with the time that is left.
pub(crate) fn epoll_wait(
    fd: RawFd,
    events: &mut [epoll_event],
    limits: Limits<'_>,
    kernel: impl Fn(&mut [epoll_event], Option<Duration>) -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    if keeper::is_needed() {
        drop(keeper::enter());
    }
    loop {
        table::add_kernel_waiter(fd);
        let from_kernel = (table::kind(fd) != Kind::WatchedEpoll).then(|| kernel(events, limits.time_left()));
        table::remove_kernel_waiter(fd);

        let count = from_kernel.transpose()?;
        let own_count = count.map(|count| remove_kick(&mut events[..count]));
        if own_count != count
            && let Some(mut state) = state::enter()
        {
            state.epolls.stop_kicking(|fd| !table::has_kernel_waiters(fd));
        }
        match (own_count, count) {
            // The thread was woken only so that it would come and look here.
            (Some(0), Some(1..)) => {}
            (Some(count), _) => return Ok(count),
            (None, _) => match wait_on_watched_set(fd, events, limits)? {
                Some(count) => return Ok(count),
                None if inside::is_inside() => return kernel(events, limits.time_left()),
                None => {}
            },
        }
    }
}

/// Returns `None` if the set turns out to be one that the kernel alone can answer for.
fn wait_on_watched_set(fd: RawFd, events: &mut [epoll_event], limits: Limits<'_>) -> Result<Option<usize>, Errno> {
    inside::end_if_cancelled();
    let Some(mut state) = state::enter() else { return Ok(None) };
    let id = state.file_at(fd).ok_or(Errno::BADF)?;
    // Whether the kernel has events, if it has just been asked.
    let mut kernel_has_events = None;
    let handlers = Tally::now();
    while table::kind(fd) == Kind::WatchedEpoll {
        state.take_news();
        let is_readable = state.epolls.is_readable(id, &state.sockets);
        if limits.deadline.is_some() {
            limits.note_habit(&mut state, id, is_readable);
        }

        let time_left = limits.time_left();
        let is_last = time_left == Some(Duration::ZERO);
        if is_readable || is_last || kernel_has_events == Some(true) {
            let count = take_events(&mut state, (id, fd), events, kernel_has_events != Some(false))?;
            if count > 0 || is_last {
                limits.note_habit(&mut state, id, count > 0);
                return Ok(Some(count));
            }
        }

        let mut set = [pollfd { fd, events: libc::POLLIN, revents: 0 }];
        let is_readable = state.epolls.is_readable(id, &state.sockets);
        let timeout = if is_readable { Some(Duration::ZERO) } else { time_left };
        state = sleep_in_poll(state, &mut set, timeout, limits.mask, handlers)?;
        kernel_has_events = Some(set[0].revents != 0);
    }
    Ok(None)
}

/// Fills `events` with the kernel's and the library's, without waiting.
fn take_events(
    state: &mut State,
    (id, fd): (FileId, RawFd),
    events: &mut [epoll_event],
    asks_kernel: bool,
) -> Result<usize, Errno> {
    let room = if asks_kernel { state.epolls.room_for_kernel(id, events.len(), &state.sockets) } else { 0 };
    let count = if room == 0 { 0 } else { sys::epoll_wait(fd, &mut events[..room], 0)? };
    let count = remove_kick(&mut events[..count]);

    let mut readable = Vec::new();
    let count = state.epolls.add_events((id, fd), events, count, &state.sockets, |file| readable.push(file));
    for file in readable {
        state.suspect_kernel(file);
    }
    Ok(count)
}

/// Sleeps until the router has news, another thread wakes the sleepers, or it is `deadline`. It may return sooner. It
/// fails if a signal handler interrupts it, or has run since `handlers` and would have.
#[inline]
pub(crate) fn sleep_on_futex(
    mut state: Locked,
    deadline: Option<Instant>,
    interruption: Interruption,
    handlers: Tally,
) -> Result<Locked, Errno> {
    if is_interrupted(handlers, interruption) {
        return Err(Errno::INTR);
    }
    state.finish_sending();
    let Some(node) = &state.node else { return Ok(state) };
    let signal = node.link.signal().clone();
    let is_held_back = is_held_back(&mut state);
    let latest = || Instant::now() + if is_held_back { HELD_BACK_INTERVAL } else { LONG_TIME };
    let deadline = deadline.filter(|_| !is_held_back).unwrap_or_else(latest);
    let wakings = sleepers::wakings();
    state.sleepers.add_on_futex();
    drop(state);

    // A signal handler may run during the sleep, and may call the library or never return.
    let has_news = || state::enter().is_some_and(|state| state.node.as_ref().is_none_or(|node| node.link.has_news()));
    let should_look =
        || sleepers::wakings() != wakings || is_interrupted(handlers, interruption) || (!is_held_back && has_news());
    inside::end_if_cancelled();
    let sleep = || Waiter::new(WaitStrategy::Sleep).wait_interruptibly(&signal, deadline, interruption, should_look);
    let outcome = signals::waking_by(Waker::Futex(signal.clone()), sleep);
    drop(signal);

    let mut state = state::enter().ok_or(Errno::INTR)?;
    state.sleepers.remove_on_futex();
    if inside::has_cancelled() {
        drop(state);
        inside::end_if_cancelled();
        state = state::enter().ok_or(Errno::INTR)?;
    }
    outcome.map(|_| state).map_err(|_| Errno::INTR)
}

#[inline]
fn is_interrupted(handlers: Tally, interruption: Interruption) -> bool {
    if interruption == Interruption::Always { handlers.has_handled() } else { handlers.has_unrestarted() }
}

/// Does what [`sleep_on_futex`] does, for a socket of which the router knows nothing.
pub(crate) fn sleep_on_socket(
    state: Locked,
    id: FileId,
    deadline: Option<Instant>,
    interruption: Interruption,
    handlers: Tally,
) -> Result<Locked, Errno> {
    if is_interrupted(handlers, interruption) {
        return Err(Errno::INTR);
    }
    let fd = state.sockets.get(&id).ok_or(Errno::BADF)?.fd;
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let before = Tally::now();
    match sleep_in_poll(state, &mut [pollfd { fd, events: libc::POLLIN, revents: 0 }], timeout, None, before) {
        // The kernel never restarts a `poll`, so the next look decides. A handler that the library has not seen interrupts.
        Err(Errno::INTR) if before.has_handled() => state::enter().ok_or(Errno::INTR),
        outcome => outcome,
    }
}

/// Whether the rings have datagrams that must wait until another socket's queue has been read.
#[inline]
fn is_held_back(state: &mut State) -> bool {
    state.node.as_ref().is_some_and(|node| node.link.has_news())
        && state.sockets.values_mut().any(|socket| socket.queue.should_hold_back())
}

/// Has the kernel poll `fds`, until one is ready, the router has news, or another thread wakes the sleepers. It does not
/// sleep, but fails, if a signal handler has run since `handlers`.
fn sleep_in_poll(
    mut state: Locked,
    fds: &mut [pollfd],
    mut timeout: Option<Duration>,
    mask: Option<&sigset_t>,
    handlers: Tally,
) -> Result<Locked, Errno> {
    let readable = |fd| pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut bells = [readable(-1); 2];
    if timeout != Some(Duration::ZERO) {
        state.finish_sending();
        let own_bell = state.sleepers.add_in_poll();
        bells[0].fd = own_bell.unwrap_or(-1);
        if own_bell.is_err() || is_held_back(&mut state) {
            timeout = Some(timeout.map_or(HELD_BACK_INTERVAL, |timeout| timeout.min(HELD_BACK_INTERVAL)));
        } else if let Some(node) = &state.node {
            bells[1].fd = node.link.arm_bell().as_raw_fd();
            if node.link.has_news() {
                timeout = Some(Duration::ZERO);
            }
        }
    }
    drop(state);

    let mut all = PollEntries::from_slice(fds);
    all.extend(bells);
    let own_bell = bells[0].fd;
    let outcome = match timeout {
        Some(Duration::ZERO) => sys::poll(&mut all, timeout, mask),
        _ => signals::waking_by(Waker::Bell(own_bell), || {
            if handlers.has_handled() { Err(Errno::INTR) } else { sys::poll(&mut all, timeout, mask) }
        }),
    };
    let (answers, bells) = all.split_at(fds.len());
    fds.copy_from_slice(answers);

    let mut state = state::enter().ok_or(Errno::INTR)?;
    state.sleepers.remove_in_poll(bells[0].revents != 0);
    if bells[1].revents != 0 {
        state.node.as_ref().inspect(|node| node.link.silence_bell());
        // The router rings only once, so the other sleepers must ask again.
        state.wake_sleepers();
    }
    outcome.map(|_| state)
}

//! The library's thread. It is started when the program first binds or uses a port.
//!
//! It notices the router's coming and going, and datagrams in the quiet kernel sockets. No call of the program's need make
//! a system call for either, and a program that hangs still follows a takeover. It is not on the path of any packet that
//! the router carries.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::epoll_event;
use net64_abi::preload::THREAD_NAME;

use crate::ffi::sys;
use crate::negotiate;
use crate::ports::Port;
use crate::state::{self, Locked, State, Watch};

/// How often the keeper looks at the sockets.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// Whether the process has inherited ports, and has yet to start its keeper.
static IS_NEEDED: AtomicBool = AtomicBool::new(false);

/// Has the next call that reads or waits start the keeper. A child that never does so costs the router nothing.
pub(crate) fn start_when_used(state: &State) {
    IS_NEEDED.store(!state.sockets.is_empty(), Relaxed);
}

#[inline]
pub(crate) fn is_needed() -> bool {
    IS_NEEDED.load(Relaxed)
}

/// Starts the keeper, unless this process has one, and brings the router up to date.
pub(crate) fn start_and_reconcile(mut state: Locked) -> Locked {
    IS_NEEDED.store(false, Relaxed);
    if state.watch.is_none() {
        let started = Watch::new().map_err(Into::into).and_then(|watch| {
            let epoll = watch.fd();
            sys::spawn_deaf(THREAD_NAME, move || run(epoll)).map(|()| watch)
        });
        match started {
            Ok(watch) => state.watch = Some(watch),
            Err(error) => {
                state.ports.values_mut().for_each(|port| port.complain(format!("cannot start a thread: {error}")));
                return state;
            }
        }
        for id in Vec::from_iter(state.sockets.keys().copied()) {
            state.watch_socket(id);
        }
    }
    negotiate::reconcile(state)
}

/// Locks the state for a call that reads a port or waits for one. After `fork` or `exec`, the first starts the keeper.
#[inline]
pub(crate) fn enter() -> Option<Locked> {
    let state = state::enter()?;
    Some(if is_needed() { start_and_reconcile(state) } else { state })
}

pub(crate) fn note_end_of_main_thread() {
    if let Some(mut state) = state::enter() {
        state.has_main_thread_ended = true;
        state.ring_keeper();
    }
}

/// Whether this is the only thread but for a main one that has ended, which the kernel still lists.
fn is_last_thread() -> bool {
    std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() <= 2)
}

fn run(epoll: RawFd) {
    let Some(mut state) = state::enter() else { return };
    let mut next_review = Instant::now() + REVIEW_INTERVAL;
    loop {
        let now = Instant::now();
        let retries = state.ports.values().filter_map(Port::retry_at).filter(|&at| at > now);
        let timeout = retries.fold(next_review, Instant::min).saturating_duration_since(now);
        let timeout_ms = if state.ports.is_empty() && !state.has_main_thread_ended {
            -1
        } else {
            timeout.as_millis() as libc::c_int + 1
        };

        let mut events = [epoll_event { events: 0, u64: 0 }; 16];
        let count;
        (state, count) = state.unlocked(|| sys::epoll_wait(epoll, &mut events, timeout_ms));
        if count.is_err_and(|errno| errno != rustix::io::Errno::INTR) {
            // The program has closed the set without the C library. Nothing would notice the router's end.
            state
                .sockets
                .values_mut()
                .for_each(|socket| socket.obstacle = Some("a system call to close all descriptors"));
            std::mem::forget(state.node.take());
            return state.leave_router();
        }
        for event in &events[..count.unwrap_or(0)] {
            match event.u64 {
                Watch::BELL => {}
                Watch::CONNECTION => check_router(&mut state),
                id => state.suspect_kernel(id),
            }
        }

        if Instant::now() >= next_review {
            next_review = Instant::now() + REVIEW_INTERVAL;
            review(&mut state);
            negotiate::follow_addresses(&mut state);
            if state.has_main_thread_ended && is_last_thread() {
                drop(state);
                std::process::exit(0);
            }
        }
        // A thread of the program's that is negotiating will finish the job, and must not keep this one from the sockets.
        if !state.is_negotiating {
            state = negotiate::reconcile(state);
        }
    }
}

fn check_router(state: &mut State) {
    // The sleepers are on the futex of the router that is about to be left.
    state.wake_sleepers();
    if state.node.as_mut().is_some_and(|node| node.link.check_router().is_err()) {
        state.lose_router();
    }
    // What a program that hangs has left unread with the last router must still show that it does.
    state.take_news();
}

fn review(state: &mut State) {
    let now = Instant::now();
    let is_stale = |socket: &&crate::socket::Socket| sys::identity(socket.fd) != Some(socket.identity);
    for fd in Vec::from_iter(state.sockets.values().filter(is_stale).map(|socket| socket.fd)) {
        // The program has closed it without the C library, or in a signal handler.
        state.forget_descriptor(fd);
    }

    let mut has_hung = false;
    for socket in state.sockets.values_mut().filter(|socket| socket.is_attached) {
        if let Some(connection) = &mut socket.connection {
            connection.review(socket.fd);
        }
        let has_unread = !socket.queue.is_empty() || (!socket.kernel.is_quiet() && sys::is_readable(socket.fd));
        has_hung |= socket.habits.has_hung(has_unread, now);
    }
    if let Some(node) = &mut state.node {
        node.link.outbox().set_ready(!has_hung);
        node.link.show_life();
    }

    for port in state.ports.values_mut() {
        port.complain_if_unused(&state.sockets, now);
    }
    // By now each waiter has woken, but for any that was cancelled and so is still counted.
    state.epolls.stop_kicking(|_| true);
}

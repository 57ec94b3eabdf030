//! One descriptor that is readable when the inbox should be read, whichever router the node has.
//!
//! It is an epoll set of two things: the eventfd that the router writes to, and a timer for the next
//! [check on the router](super::Connection::check).
//!
//! Between receive calls, either the eventfd is readable, or the router has been asked to write to it and the inbox was
//! empty after that. So the descriptor suits level-triggered callers, who receive once, and edge-triggered ones, who
//! receive until there is nothing.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use net64_abi::lane;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use shm_ring::Signal;

use crate::attachment::Attachment;
use crate::{Error, OwnedDescriptor};

pub(super) struct Descriptor {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// The time that the timer is set to.
    timer_due: Option<Instant>,
    /// The wake word by which the node asks the router to write to the eventfd.
    bell: Signal,
}

fn system_error(errno: rustix::io::Errno) -> Error {
    Error::system("make a descriptor to poll")(errno)
}

impl Descriptor {
    /// Makes a descriptor that starts out readable.
    pub(super) fn new(attachment: &Attachment) -> Result<Self, Error> {
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let descriptor = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).map_err(system_error)?,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, timer_flags).map_err(system_error)?,
            timer_due: None,
            bell: attachment.signal(lane::NODE_BELL)?,
        };
        descriptor.watch(descriptor.timer.as_fd())?;
        descriptor.watch(attachment.node_bell().source().as_fd())?;
        Self::make_readable(attachment);
        Ok(descriptor)
    }

    fn watch(&self, source: BorrowedFd<'_>) -> Result<(), Error> {
        epoll::add(&self.epoll, source, EventData::new_u64(0), EventFlags::IN).map_err(system_error)
    }

    pub(super) fn change_router(&mut self, last: &Attachment, next: &Attachment) -> Result<(), Error> {
        _ = epoll::delete(&self.epoll, last.node_bell().source());
        self.bell = next.signal(lane::NODE_BELL)?;
        Self::make_readable(next);
        self.watch(next.node_bell().source().as_fd())
    }

    /// Makes the descriptor unreadable until the router has news, or until `due`.
    ///
    /// The caller must look at the inbox afterwards, and call [`make_readable`](Self::make_readable) if it has anything.
    pub(super) fn arm(&mut self, attachment: &Attachment, due: Instant) {
        if self.timer_due != Some(due) {
            self.timer_due = Some(due);
            // A time of zero would stop the timer.
            let left = due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            let time = Itimerspec { it_interval: Timespec::default(), it_value: left.try_into().unwrap_or_default() };
            _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
        }
        attachment.node_bell().silence();
        self.bell.arm();
    }

    pub(super) fn make_readable(attachment: &Attachment) {
        attachment.node_bell().ring();
    }

    /// Returns a copy for the node's user.
    pub(super) fn share(&self, _: &Attachment) -> std::io::Result<OwnedDescriptor> {
        self.epoll.try_clone()
    }
}

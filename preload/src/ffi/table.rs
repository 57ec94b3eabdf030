//! What each descriptor is. A hook looks here first, without a lock, and passes most calls straight on.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU16};

/// The kernel's default limit on a process's descriptors. The tables take memory only where they are written.
const LEN: usize = 1 << 20;

static KINDS: [AtomicU8; LEN] = [const { AtomicU8::new(0) }; LEN];

/// For each epoll set, how many threads are waiting on it in the kernel, where they cannot see the rings.
static KERNEL_WAITERS: [AtomicU16; LEN] = [const { AtomicU16::new(0) }; LEN];

/// Every descriptor that has ever had a kind is below this.
static END: AtomicI32 = AtomicI32::new(0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Anything that is of no concern to the library.
    Other,
    /// One of the library's own, which the program must not close.
    Own,
    /// A UDP socket that has not been bound to a port of the program's choice.
    Udp,
    /// A UDP socket that has been.
    Port,
    /// An epoll set that the kernel alone can answer for.
    Epoll,
    /// An epoll set with a socket in it whose datagrams the library may have.
    WatchedEpoll,
}

#[inline]
pub(crate) fn kind(fd: RawFd) -> Kind {
    match KINDS.get(fd as usize).map_or(0, |kind| kind.load(SeqCst)) {
        1 => Kind::Own,
        2 => Kind::Udp,
        3 => Kind::Port,
        4 => Kind::Epoll,
        5 => Kind::WatchedEpoll,
        _ => Kind::Other,
    }
}

#[inline]
pub(crate) fn is_epoll(fd: RawFd) -> bool {
    matches!(kind(fd), Kind::Epoll | Kind::WatchedEpoll)
}

/// Whether the library knows more than the kernel of when this descriptor is readable, or may come to.
#[inline]
pub(crate) fn may_have_input(fd: RawFd) -> bool {
    matches!(kind(fd), Kind::Port | Kind::Epoll | Kind::WatchedEpoll)
}

pub(crate) fn set_kind(fd: RawFd, kind: Kind) {
    if let Some(entry) = KINDS.get(fd as usize) {
        END.fetch_max(fd + 1, Relaxed);
        entry.store(kind as u8, SeqCst);
    }
}

pub(crate) fn end() -> RawFd {
    END.load(Relaxed)
}

/// Counts a thread that is about to wait on an epoll set in the kernel. It must look at the set's kind afterwards, and
/// whoever changes that kind must look at [`has_kernel_waiters`] afterwards, so that one of them sees the other.
pub(crate) fn add_kernel_waiter(fd: RawFd) {
    if let Some(count) = KERNEL_WAITERS.get(fd as usize) {
        count.fetch_add(1, SeqCst);
    }
}

pub(crate) fn remove_kernel_waiter(fd: RawFd) {
    if let Some(count) = KERNEL_WAITERS.get(fd as usize) {
        _ = count.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

pub(crate) fn has_kernel_waiters(fd: RawFd) -> bool {
    KERNEL_WAITERS.get(fd as usize).is_some_and(|count| count.load(SeqCst) > 0)
}

/// Forgets the waiters of an epoll set, which a child of `fork` does not have.
pub(crate) fn forget_kernel_waiters(fd: RawFd) {
    if let Some(count) = KERNEL_WAITERS.get(fd as usize) {
        count.store(0, SeqCst);
    }
}

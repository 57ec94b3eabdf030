//! The system calls that the library makes on the program's descriptors, and the keeping of its own.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::time::Duration;
use std::{fmt, io, ptr};

use libc::{epoll_event, pollfd, sigset_t};
use rustix::event::EventfdFlags;
use rustix::io::Errno;
use rustix::process::Resource;

use super::real;
use super::table::{self, Kind};

/// The library's descriptors start here, away from the low numbers that programs choose. They stay under 1,024 if they
/// can, because `select` may read as many bits as the kernel's table has descriptors.
const FIRST_OWN: u64 = 704;

/// The device and the inode of standard error, as the program started.
static STANDARD_ERROR: OnceLock<Option<(u64, u64)>> = OnceLock::new();

#[inline]
pub(crate) fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

#[inline]
pub(crate) fn set_errno(errno: c_int) {
    // SAFETY: the function has no precondition.
    let place = unsafe { libc::__errno_location() };
    // SAFETY: the place is this thread's, and lasts as long.
    unsafe { place.write(errno) };
}

/// Turns what a function of the C library returned into a result.
#[inline]
pub(crate) fn checked<T: TryInto<usize>>(returned: T) -> Result<usize, Errno> {
    returned.try_into().map_err(|_| Errno::from_raw_os_error(errno()))
}

/// Borrows one of the program's descriptors, for a call that changes no memory but its own arguments.
#[inline]
pub(crate) fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the number is not negative. The hooks take the lock before a descriptor that the library knows is closed, and
    // a call on one that was closed unseen can only fail or ask about another file.
    unsafe { BorrowedFd::borrow_raw(fd.max(0)) }
}

/// Returns the device and the inode of an open file, which all its descriptors share.
pub(crate) fn identity(fd: RawFd) -> Option<(u64, u64)> {
    rustix::fs::fstat(borrow(fd)).ok().map(|stat| (stat.st_dev, stat.st_ino))
}

/// Returns this process's open descriptors, or none if `/proc` is missing.
pub(crate) fn open_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Reads a socket's option, and returns `None` if the socket or the kernel has no such option.
pub(crate) fn option(fd: RawFd, level: c_int, name: c_int) -> Option<c_int> {
    let mut value: c_int = 0;
    let mut len = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: both pointers are to locals, and the length is the value's.
    let outcome = unsafe { real::getsockopt(fd, level, name, (&raw mut value).cast(), &raw mut len) };
    (outcome == 0).then_some(value)
}

/// Whether a socket has a filter. With no room for it, the kernel gives its length, or an error if it is eBPF.
pub(crate) fn has_filter(fd: RawFd) -> bool {
    let mut len = 0;
    // SAFETY: with a length of zero, only that length is written.
    let outcome = unsafe { real::getsockopt(fd, libc::SOL_SOCKET, libc::SO_GET_FILTER, ptr::null_mut(), &raw mut len) };
    outcome != 0 || len != 0
}

/// Waits as `ppoll` does. The thread may be cancelled there.
pub(crate) fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Option<&sigset_t>) -> Result<usize, Errno> {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: timeout.subsec_nanos().into(),
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    let mask = mask.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: each pointer is null or comes from a reference, and the count is the slice's.
    checked(unsafe { real::ppoll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, timeout, mask) })
}

/// Whether a kernel socket has a datagram or an error.
pub(crate) fn is_readable(fd: RawFd) -> bool {
    poll(&mut [pollfd { fd, events: libc::POLLIN, revents: 0 }], Some(Duration::ZERO), None) == Ok(1)
}

/// Takes the events of an epoll set that fit in `events`, waiting for at most `timeout_ms`.
pub(crate) fn epoll_wait(epoll: RawFd, events: &mut [epoll_event], timeout_ms: c_int) -> Result<usize, Errno> {
    let room = events.len().try_into().unwrap_or(c_int::MAX);
    // SAFETY: the kernel writes at most `room` events.
    checked(unsafe { real::epoll_pwait(epoll, events.as_mut_ptr(), room, timeout_ms, ptr::null()) })
}

/// Changes an epoll set. It can fail only if the program has closed one of the descriptors unseen.
pub(crate) fn epoll_control(epoll: RawFd, operation: c_int, fd: RawFd, events: c_int, data: u64) {
    let mut event = epoll_event { events: events.cast_unsigned(), u64: data };
    // SAFETY: the pointer is to a local.
    unsafe { real::epoll_ctl(epoll, operation, fd, &raw mut event) };
}

/// Makes a descriptor the library's own, and moves it out of the program's way if there is room.
pub(crate) fn keep(fd: OwnedFd) -> OwnedFd {
    let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let first = FIRST_OWN.min(limit / 2) as RawFd;
    let kept = rustix::io::fcntl_dupfd_cloexec(&fd, first).unwrap_or(fd);
    table::set_kind(kept.as_raw_fd(), Kind::Own);
    kept
}

/// Makes an eventfd that is the library's own.
pub(crate) fn eventfd(count: u32) -> Result<OwnedFd, Errno> {
    rustix::event::eventfd(count, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(keep)
}

/// Makes an eventfd of the library's readable, if that is what the descriptor is.
pub(crate) fn ring(eventfd: RawFd) {
    if table::kind(eventfd) == Kind::Own {
        _ = rustix::io::write(borrow(eventfd), &1_u64.to_ne_bytes());
    }
}

/// Closes all of the library's descriptors. It is for a child of `fork`, which has forgotten their owners.
pub(crate) fn close_own_descriptors() {
    for fd in (0..table::end()).filter(|&fd| table::kind(fd) == Kind::Own) {
        table::set_kind(fd, Kind::Other);
        // SAFETY: nothing owns the descriptor any more.
        unsafe { real::close(fd) };
    }
}

/// Starts a thread that gets none of the program's signals.
pub(crate) fn spawn_deaf(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    // SAFETY: the pointer is to a local, which this fills.
    unsafe { libc::sigfillset(all.as_mut_ptr()) };
    // SAFETY: `all` has been filled, and this fills `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr()) };
    let outcome = std::thread::Builder::new().name(name.to_owned()).spawn(run);
    // SAFETY: `before` has been filled.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    outcome.map(drop)
}

/// Returns a number that no other living thread has.
pub(crate) fn thread_id() -> libc::pthread_t {
    // SAFETY: the function has no precondition.
    unsafe { libc::pthread_self() }
}

/// Notes which file standard error is.
pub(crate) fn note_standard_error() {
    STANDARD_ERROR.get_or_init(|| identity(libc::STDERR_FILENO));
}

/// Writes a line to standard error, unless the program has since put a file of its own there.
pub(crate) fn say(line: fmt::Arguments<'_>) {
    if STANDARD_ERROR.get() == Some(&identity(libc::STDERR_FILENO)) {
        let mut bytes = Vec::new();
        _ = writeln!(bytes, "net64: {line}");
        _ = rustix::io::write(borrow(libc::STDERR_FILENO), &bytes);
    }
}

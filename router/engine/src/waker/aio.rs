//! Signals an eventfd in a way that its other holder cannot make block.
//!
//! A node shares its eventfd's open file with the router. It can therefore clear `O_NONBLOCK` and fill the counter, and
//! a `write` would then wait until the node chose to read. The kernel never waits when it signals an eventfd itself, as
//! it does on completing a request of Linux AIO. So the router submits a request that is complete at once.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use bytemuck::Zeroable;
use rustix::event::EventfdFlags;

const IOCB_CMD_POLL: u16 = 5;
const IOCB_FLAG_RESFD: u32 = 1;

/// How many completions the kernel keeps. They are discarded all at once, when it has no room for another.
const COMPLETIONS: usize = 128;

/// How often a request is submitted, if other threads keep taking the room that was made for it.
const MAX_ATTEMPTS: usize = 8;

/// The kernel's `struct iocb`.
#[derive(Zeroable)]
#[repr(C)]
struct Request {
    data: u64,
    key_and_rw_flags: u64,
    opcode: u16,
    priority: i16,
    descriptor: i32,
    poll_events: u64,
    unused: [u64; 3],
    flags: u32,
    eventfd: i32,
}

/// The size and alignment of the kernel's `struct io_event`.
type Completion = [u64; 4];

/// A context of Linux AIO, which any thread may use.
pub(super) struct Signaller {
    context: libc::c_ulong,
    /// What each request polls. It is an eventfd that nobody writes to, so it is always writable.
    always_ready: OwnedFd,
}

impl Signaller {
    /// Returns this process's signaller. It is made on first use and never closed, because closing one takes tens of
    /// milliseconds.
    pub(super) fn get() -> io::Result<&'static Self> {
        static SIGNALLER: OnceLock<Signaller> = OnceLock::new();
        if let Some(signaller) = SIGNALLER.get() {
            return Ok(signaller);
        }
        let signaller = Self::new()?;
        Ok(SIGNALLER.get_or_init(|| signaller))
    }

    fn new() -> io::Result<Self> {
        let always_ready = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes one `aio_context_t`, which is an unsigned long.
        if unsafe { libc::syscall(libc::SYS_io_setup, COMPLETIONS, &raw mut context) } != 0 {
            let cause = io::Error::last_os_error();
            let advice = "allow `io_setup`, or raise fs.aio-max-nr";
            return Err(io::Error::other(format!("an isolated node is woken through Linux AIO: {cause}: {advice}")));
        }
        Ok(Self { context, always_ready })
    }

    /// Adds one to an eventfd's counter, unless that is full, and wakes whoever waits for it.
    pub(super) fn signal(&self, eventfd: BorrowedFd<'_>) {
        let mut request = Request {
            opcode: IOCB_CMD_POLL,
            descriptor: self.always_ready.as_raw_fd(),
            poll_events: libc::POLLOUT as u64,
            flags: IOCB_FLAG_RESFD,
            eventfd: eventfd.as_raw_fd(),
            ..Request::zeroed()
        };
        let requests = [&raw mut request];
        for _ in 0..MAX_ATTEMPTS {
            // SAFETY: the list has one pointer to a whole request. A poll names no buffer, and the kernel does not touch
            // the request after this call.
            if unsafe { libc::syscall(libc::SYS_io_submit, self.context, requests.len(), requests.as_ptr()) } == 1 {
                return;
            }
            self.discard_completions();
        }
    }

    #[cold]
    fn discard_completions(&self) {
        let mut completions = [Completion::zeroed(); COMPLETIONS];
        let at_least = 0_usize;
        let timeout = std::ptr::null::<libc::timespec>();
        // SAFETY: there is room for as many completions as are asked for, and the time-out may be null.
        unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                self.context,
                at_least,
                COMPLETIONS,
                completions.as_mut_ptr(),
                timeout,
            )
        };
    }
}

const _: () = assert!(size_of::<Request>() == 64);

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn take_count(eventfd: &OwnedFd) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(eventfd, &mut count).unwrap();
        u64::from_ne_bytes(count)
    }

    #[test]
    fn every_signal_arrives_and_none_waits_for_a_full_counter() {
        let signaller = Signaller::get().unwrap();
        let blocking = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        for _ in 0..10_000 {
            signaller.signal(blocking.as_fd());
        }
        assert_eq!(take_count(&blocking), 10_000);

        rustix::io::write(&blocking, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        signaller.signal(blocking.as_fd());
        signaller.signal(blocking.as_fd());
        assert_eq!(take_count(&blocking), u64::MAX);
    }
}

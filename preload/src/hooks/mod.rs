//! The C library's functions, as the program calls them.
//!
//! Each has the contract of the function that it replaces, and that is what vouches for the pointers that it is given. It
//! passes the call on at once unless the [table](crate::ffi::table) says that the descriptor concerns the library.

#![allow(unsafe_code)]

mod descriptors;
mod process;
mod receive;
mod send;
mod signals;
mod wait;

use std::time::Duration;

use rustix::io::Errno;

use crate::ffi::sys;

unsafe extern "C" {
    /// Ends the program, because a call that `_FORTIFY_SOURCE` has checked would overflow its buffer.
    safe fn __chk_fail() -> !;
}

/// Turns a result into what a function of the C library returns.
#[inline]
fn returned(outcome: Result<usize, Errno>) -> isize {
    outcome.map_or_else(
        |errno| {
            sys::set_errno(errno.raw_os_error());
            -1
        },
        usize::cast_signed,
    )
}

/// Reads a time-out, or returns `None` if the kernel would refuse it.
fn duration_of(time: &libc::timespec) -> Option<Duration> {
    let nanos = u32::try_from(time.tv_nsec).ok().filter(|&nanos| nanos < 1_000_000_000)?;
    Some(Duration::new(time.tv_sec.try_into().ok()?, nanos))
}

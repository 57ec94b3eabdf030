//! Every way to send.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};

use super::returned;
use crate::descriptors::before_passing;
use crate::ffi::message::{Outgoing, array_mut, header};
use crate::ffi::real;
use crate::ffi::sys::checked;
use crate::ffi::table::{self, Kind};

/// Sends as `sendmsg` does. `kernel` makes the program's own call.
///
/// # Safety
///
/// The header must be one that may be passed to `sendmsg`.
#[inline]
unsafe fn send_message(fd: c_int, header: &msghdr, flags: c_int, kernel: impl FnOnce() -> isize) -> isize {
    // SAFETY: the caller vouches for the header.
    match unsafe { Outgoing::new(header) } {
        Some(message) => returned(crate::send::send(fd, &message, flags, || checked(kernel()))),
        None => kernel(),
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::write(fd, buffer, len) };
    if table::kind(fd) != Kind::Port {
        return kernel();
    }
    let part = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the header has only the program's buffer.
    unsafe { send_message(fd, &header(&part, 1, null(), 0), 0, kernel) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::writev(fd, parts, count) };
    if table::kind(fd) != Kind::Port {
        return kernel();
    }
    let header = header(parts, count as usize, null(), 0);
    // SAFETY: the header has only the program's buffers. A negative count is too large as a `usize`, and is refused.
    match unsafe { Outgoing::new(&header) } {
        // Unlike a send, a `writev` of nothing makes no datagram.
        Some(message) if message.len() > 0 => returned(crate::send::send(fd, &message, 0, || checked(kernel()))),
        _ => kernel(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: this is how `send` is defined.
    unsafe { sendto(fd, buffer, len, flags, null(), 0) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn sendto(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    flags: c_int,
    to: *const sockaddr,
    to_len: socklen_t,
) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::sendto(fd, buffer, len, flags, to, to_len) };
    if table::kind(fd) != Kind::Port {
        return kernel();
    }
    let part = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the header has only the program's buffer and address.
    unsafe { send_message(fd, &header(&part, 1, to, to_len), flags, kernel) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn sendmsg(fd: c_int, header: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::sendmsg(fd, header, flags) };
    // SAFETY: the header is null or readable.
    let Some(header) = (unsafe { header.as_ref() }) else { return kernel() };
    if table::kind(fd) != Kind::Port {
        if header.msg_controllen != 0 {
            // SAFETY: the header is the program's.
            unsafe { Outgoing::new(header) }.iter().flat_map(Outgoing::passed_descriptors).for_each(before_passing);
        }
        return kernel();
    }
    // SAFETY: the header is the program's.
    unsafe { send_message(fd, header, flags, kernel) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
    if table::kind(fd) != Kind::Port || messages.is_null() || !crate::send::is_attached(fd) {
        // SAFETY: the arguments are the program's.
        return unsafe { real::sendmmsg(fd, messages, count, flags) };
    }
    // SAFETY: the program has `count` entries there. The kernel too sends at most so many in one call.
    let messages = unsafe { array_mut(messages, count.min(libc::UIO_MAXIOV.cast_unsigned()) as usize) };
    for (sent, message) in (0..).zip(messages.iter_mut()) {
        // SAFETY: the header is one of the program's.
        match unsafe { sendmsg(fd, &raw const message.msg_hdr, flags) } {
            ..0 if sent == 0 => return -1,
            ..0 => return sent,
            len => message.msg_len = len as c_uint,
        }
    }
    messages.len() as c_int
}

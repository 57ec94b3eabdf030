//! Every way to receive.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};

use super::{__chk_fail, duration_of, returned};
use crate::ffi::message::{Incoming, header};
use crate::ffi::real;
use crate::ffi::sys::checked;
use crate::ffi::table::{self, Kind};
use crate::receive::receive;

/// Reads into buffers, as `readv` does. `kernel` makes the program's own call.
///
/// # Safety
///
/// The buffers must be ones that may be passed to `readv`.
unsafe fn read_into(fd: c_int, parts: *const iovec, count: usize, kernel: impl FnOnce() -> isize) -> isize {
    let mut header = header(parts, count, null_mut(), 0);
    // SAFETY: the header has only the buffers.
    match unsafe { Incoming::new(&mut header) } {
        // Unlike a receive, a read of nothing takes no datagram.
        Some(mut message) if !message.is_empty() => returned(receive(fd, &mut message, 0, || checked(kernel()))),
        _ => kernel(),
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::read(fd, buffer, len) };
    if table::kind(fd) != Kind::Port {
        return kernel();
    }
    // SAFETY: the buffer has room for `len` bytes.
    unsafe { read_into(fd, &iovec { iov_base: buffer, iov_len: len }, 1, kernel) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::readv(fd, parts, count) };
    if table::kind(fd) != Kind::Port {
        return kernel();
    }
    // SAFETY: the buffers are the program's. A negative count is too large as a `usize`, and so is left to the kernel.
    unsafe { read_into(fd, parts, count as usize, kernel) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: this is how `recv` is defined.
    unsafe { recvfrom(fd, buffer, len, flags, null_mut(), null_mut()) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn recvfrom(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::recvfrom(fd, buffer, len, flags, from, from_len) };
    if table::kind(fd) != Kind::Port || (!from.is_null() && from_len.is_null()) {
        return kernel();
    }

    // SAFETY: with an address, the length points at the room for it.
    let room = if from.is_null() { 0 } else { unsafe { from_len.read_unaligned() } };
    let part = iovec { iov_base: buffer, iov_len: len.min(i32::MAX as usize) };
    let mut header = header(&part, 1, from, room);
    // SAFETY: the header has only the program's buffer and address.
    let Some(mut message) = (unsafe { Incoming::new(&mut header) }) else { return kernel() };
    let was_kernels = Cell::new(false);
    let outcome = receive(fd, &mut message, flags, || {
        was_kernels.set(true);
        checked(kernel())
    });
    if outcome.is_ok() && !was_kernels.get() && !from.is_null() {
        // SAFETY: with an address, the length is writable.
        unsafe { from_len.write_unaligned(header.msg_namelen) };
    }
    returned(outcome)
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::recvmsg(fd, header, flags) };
    if table::kind(fd) != Kind::Port || header.is_null() {
        return kernel();
    }
    // SAFETY: the header is the program's, and is not null.
    returned(unsafe { receive_message(fd, header, flags, kernel) })
}

/// Receives as `recvmsg` does. `kernel` makes the program's own call.
///
/// # Safety
///
/// `header` must not be null, and must be one that may be passed to `recvmsg`.
unsafe fn receive_message(
    fd: c_int,
    header: *mut msghdr,
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> Result<usize, rustix::io::Errno> {
    // The library fills a copy, because `kernel` writes to the original.
    // SAFETY: the header is readable.
    let mut copy = unsafe { header.read() };
    // SAFETY: the copy points at what the original does.
    let Some(mut message) = (unsafe { Incoming::new(&mut copy) }) else { return checked(kernel()) };
    let was_kernels = Cell::new(false);
    let len = receive(fd, &mut message, flags, || {
        was_kernels.set(true);
        checked(kernel())
    })?;
    if !was_kernels.get() {
        copy.msg_flags |= flags & libc::MSG_CMSG_CLOEXEC;
        // SAFETY: the header is writable.
        unsafe { header.write(copy) };
    }
    Ok(len)
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> c_int {
    // SAFETY: the arguments are the program's.
    let kernel = || unsafe { real::recvmmsg(fd, messages, count, flags, timeout) };
    if table::kind(fd) != Kind::Port || messages.is_null() || count == 0 {
        return kernel();
    }
    // SAFETY: the time-out is null or readable.
    let deadline = match unsafe { timeout.as_ref() }.map(duration_of) {
        Some(None) => return kernel(),
        time => time.flatten().and_then(|time| Instant::now().checked_add(time)),
    };

    let mut each_flags = flags & !libc::MSG_WAITFORONE;
    let mut received = 0;
    while received < count as usize {
        let entry = messages.wrapping_add(received);
        // The header is the first field of an entry.
        let header = entry.cast::<msghdr>();
        let has_taken_all = Cell::new(false);
        let from_kernel = || {
            has_taken_all.set(received == 0);
            // SAFETY: the header is one of the program's.
            if received == 0 { kernel() as isize } else { unsafe { real::recvmsg(fd, header, each_flags) } }
        };
        // SAFETY: the header is one of the program's.
        match unsafe { receive_message(fd, header, each_flags, from_kernel) } {
            outcome if has_taken_all.get() => return returned(outcome) as c_int,
            Err(errno) if received == 0 => return returned(Err(errno)) as c_int,
            Err(_) => break,
            // SAFETY: the entry is one of the program's.
            Ok(len) => unsafe { (*entry).msg_len = len as c_uint },
        }
        received += 1;

        if flags & libc::MSG_WAITFORONE != 0 {
            each_flags |= libc::MSG_DONTWAIT;
        }
        // The kernel too looks at the time only after each datagram.
        if let Some(left) = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            // SAFETY: there is a deadline only if the time-out is not null.
            unsafe { timeout.write(timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() }) };
            if left.is_zero() {
                break;
            }
        }
    }
    received as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
    // SAFETY: the arguments are the program's.
    if len > room { __chk_fail() } else { unsafe { read(fd, buffer, len) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
    // SAFETY: the arguments are the program's.
    if len > room { __chk_fail() } else { unsafe { recv(fd, buffer, len, flags) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __recvfrom_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> isize {
    // SAFETY: the arguments are the program's.
    if len > room { __chk_fail() } else { unsafe { recvfrom(fd, buffer, len, flags, from, from_len) } }
}

//! Making, changing and closing descriptors.

use std::ffi::{c_int, c_long, c_uint, c_ulong, c_void};

use libc::{FILE, SOL_SOCKET, epoll_event, sockaddr, socklen_t};
use rustix::io::Errno;

use super::returned;
use crate::descriptors::{self, Change};
use crate::ffi::message::{array, parse_address};
use crate::ffi::real;
use crate::ffi::sys::checked;
use crate::ffi::table::{self, Kind};
use crate::receive;

/// The requests for the time at which the last datagram came.
const SIOCGSTAMP: c_ulong = 0x8906;
const SIOCGSTAMPNS: c_ulong = 0x8907;

/// Makes a call that changes a socket, and has the library follow it if the socket has a port.
#[inline]
fn change(fd: c_int, change: Change, call: impl FnOnce() -> c_int) -> c_int {
    if table::kind(fd) != Kind::Port {
        return call();
    }
    returned(descriptors::change(fd, change, || checked(call()))) as c_int
}

/// Makes a call that asks about a socket's peer or its path.
#[inline]
fn inspect(fd: c_int, call: impl FnOnce() -> c_int) -> c_int {
    if table::kind(fd) != Kind::Port {
        return call();
    }
    returned(descriptors::inspect(fd, || checked(call()))) as c_int
}

fn duplicate(fd: c_int, replaced: Option<c_int>, call: impl FnOnce() -> c_int) -> c_int {
    returned(descriptors::duplicate(fd, replaced, || checked(call()))) as c_int
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let is_udp = matches!(family, libc::AF_INET | libc::AF_INET6)
        && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_DGRAM
        && matches!(protocol, 0 | libc::IPPROTO_UDP);
    // SAFETY: the call takes no pointer.
    descriptors::created(unsafe { real::socket(family, kind, protocol) }, if is_udp { Kind::Udp } else { Kind::Other })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
    // SAFETY: the arguments are the program's.
    let call = || unsafe { real::bind(fd, address, len) };
    if table::kind(fd) != Kind::Udp {
        return call();
    }
    // SAFETY: the address has `len` bytes.
    let bytes = unsafe { array(address.cast::<u8>(), len.min(size_of::<libc::sockaddr_in6>() as u32) as usize) };
    match parse_address(bytes).map(|address| address.port()) {
        None | Some(0) => call(),
        Some(port) => returned(descriptors::bind(fd, port, || checked(call()))) as c_int,
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
    // SAFETY: the arguments are the program's.
    change(fd, Change::Peer, || unsafe { real::connect(fd, address, len) })
}

#[unsafe(no_mangle)]
extern "C" fn shutdown(fd: c_int, how: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    change(fd, Change::Obstacle(""), || unsafe { real::shutdown(fd, how) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: the arguments are the program's.
    inspect(fd, || unsafe { real::getpeername(fd, address, len) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: the arguments are the program's.
    let call = || unsafe { real::getsockopt(fd, level, name, value, len) };
    match (level, name) {
        (libc::IPPROTO_IP, libc::IP_MTU) | (libc::IPPROTO_IPV6, libc::IPV6_MTU) | (SOL_SOCKET, libc::SO_PEERNAME) => {
            inspect(fd, call)
        }
        (SOL_SOCKET, libc::SO_REUSEADDR) if table::kind(fd) == Kind::Port => {
            returned(descriptors::while_settled(|| checked(call()))) as c_int
        }
        _ => call(),
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> c_int {
    let what = match (level, name) {
        (SOL_SOCKET, libc::SO_REUSEADDR) => Change::ReusesAddress,
        (SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF | libc::SO_ATTACH_REUSEPORT_EBPF) => {
            Change::Obstacle("a program that picks among its sockets")
        }
        _ => Change::Options,
    };
    // SAFETY: the arguments are the program's.
    change(fd, what, || unsafe { real::setsockopt(fd, level, name, value, len) })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the arguments are the program's.
    let call = || unsafe { real::ioctl(fd, request, argument) };
    if table::kind(fd) != Kind::Port {
        return call();
    }
    // The kernel reads only the low half of a request.
    match c_ulong::from(request as u32) {
        libc::FIONBIO | libc::FIOASYNC => change(fd, Change::Options, call),
        SIOCGSTAMP | SIOCGSTAMPNS => change(fd, Change::Obstacle("SIOCGSTAMP"), call),
        libc::FIONREAD if !argument.is_null() => receive::next_len(fd).map_or_else(call, |len| {
            // SAFETY: this request's argument points at an `int`.
            unsafe { argument.cast::<c_int>().write_unaligned(len as c_int) };
            0
        }),
        _ => call(),
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn fcntl(fd: c_int, command: c_int, argument: c_long) -> c_int {
    // SAFETY: the arguments are the program's.
    let call = || unsafe { real::fcntl(fd, command, argument) };
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, None, call),
        libc::F_SETFL => change(fd, Change::Options, call),
        _ => call(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl64(fd: c_int, command: c_int, argument: c_long) -> c_int {
    // SAFETY: with 64-bit offsets, the two functions are one.
    unsafe { fcntl(fd, command, argument) }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn dup(fd: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    duplicate(fd, None, || unsafe { real::dup(fd) })
}

#[unsafe(no_mangle)]
extern "C" fn dup2(fd: c_int, new: c_int) -> c_int {
    // SAFETY: the call takes no pointer, and `new` is the program's to close.
    duplicate(fd, Some(new), || unsafe { real::dup2(fd, new) })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int {
    // SAFETY: the call takes no pointer, and `new` is the program's to close.
    duplicate(fd, Some(new), || unsafe { real::dup3(fd, new, flags) })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn close(fd: c_int) -> c_int {
    if !descriptors::may_close(fd) {
        return returned(Err(Errno::BADF)) as c_int;
    }
    // SAFETY: the descriptor is the caller's to close.
    unsafe { real::close(fd) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fclose(file: *mut FILE) -> c_int {
    if table::end() > 0 && !file.is_null() {
        let errno = crate::ffi::sys::errno();
        // SAFETY: the stream is open.
        descriptors::may_close(unsafe { libc::fileno(file) });
        crate::ffi::sys::set_errno(errno);
    }
    // SAFETY: the argument is the program's.
    unsafe { real::fclose(file) }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let call = |first: c_uint, last: c_uint| {
        // SAFETY: the call takes no pointer, and the descriptors are the program's to close.
        checked(unsafe { real::syscall(libc::SYS_close_range, first.into(), last.into(), flags.into(), 0, 0, 0) })
    };
    // With a flag, the call closes nothing that the other threads have.
    returned(if flags == 0 && first <= last { descriptors::close_range(first..=last, call) } else { call(first, last) })
        as c_int
}

#[unsafe(no_mangle)]
extern "C" fn closefrom(first: c_int) {
    if close_range(first.max(0).cast_unsigned(), c_uint::MAX, 0) != 0 {
        // A sandbox forbids that call.
        crate::ffi::sys::open_descriptors().into_iter().filter(|&fd| fd >= first).for_each(|fd| _ = close(fd));
    }
}

#[unsafe(no_mangle)]
extern "C" fn epoll_create(size: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    descriptors::created(unsafe { real::epoll_create(size) }, Kind::Epoll)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn epoll_create1(flags: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    descriptors::created(unsafe { real::epoll_create1(flags) }, Kind::Epoll)
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
    // SAFETY: the arguments are the program's.
    let call = || unsafe { real::epoll_ctl(epoll, operation, fd, event) };
    if matches!(table::kind(fd), Kind::Other | Kind::Own) || !table::is_epoll(epoll) {
        return call();
    }
    // SAFETY: unless the entry is being removed, the event is readable or null.
    let entry = (operation != libc::EPOLL_CTL_DEL && !event.is_null()).then(|| unsafe { event.read_unaligned() });
    returned(descriptors::change_epoll(epoll, fd, entry, || checked(call()))) as c_int
}

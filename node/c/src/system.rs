//! What differs between the C libraries of Linux, macOS and Windows.

use std::ffi::c_int;
use std::io;

pub(crate) use libc::{sockaddr, ssize_t};
pub(crate) use socket2::{SockAddrStorage as sockaddr_storage, socklen_t};

unsafe extern "C" {
    #[cfg_attr(target_os = "linux", link_name = "__errno_location")]
    #[cfg_attr(target_os = "macos", link_name = "__error")]
    #[cfg_attr(windows, link_name = "_errno")]
    safe fn errno_location() -> *mut c_int;
}

pub(crate) fn set_errno(errno: c_int) {
    // SAFETY: the pointer is to this thread's `errno`, which lasts as long as the thread.
    unsafe { errno_location().write(errno) };
}

/// The `errno` that an error came from. The errors of Windows have numbers of another kind.
pub(crate) fn errno_in(error: &io::Error) -> Option<c_int> {
    error.raw_os_error().filter(|_| cfg!(unix))
}

/// Hands a descriptor to C, which is then to close it.
#[cfg(unix)]
pub(crate) fn give_away(descriptor: impl std::os::fd::IntoRawFd) -> c_int {
    descriptor.into_raw_fd()
}

/// Hands a socket to C, which is then to close it. Windows uses only the lower half of a handle.
#[cfg(windows)]
pub(crate) fn give_away(socket: impl std::os::windows::io::IntoRawSocket) -> c_int {
    socket.into_raw_socket() as c_int
}

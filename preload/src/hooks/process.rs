//! The process's start and end, `fork`, `exec`, the cancelling of threads, and system calls that are made by their numbers.

use std::ffi::{c_char, c_int, c_long, c_void};

use super::{descriptors as fds, receive, send, wait};
use crate::ffi::real::{self, Strings};
use crate::ffi::signals;
use crate::ffi::table::{self, Kind};
use crate::{descriptors, keeper};

/// The dynamic linker calls this before the program's `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    extern "C" fn before_fork() {
        descriptors::before_fork();
    }
    extern "C" fn in_parent() {
        descriptors::after_fork(false);
    }
    extern "C" fn in_child() {
        descriptors::after_fork(true);
    }

    real::find_all();
    signals::start();
    watch_main_thread();
    descriptors::start_process();
    // SAFETY: a preloaded library is never unloaded, so the handlers stay valid.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

/// Has the keeper told if this thread ends and leaves the process running.
fn watch_main_thread() {
    extern "C" fn ends(_: *mut c_void) {
        keeper::note_end_of_main_thread();
    }

    let mut key = 0;
    // SAFETY: the pointer is to a local, and the destructor stays valid.
    if unsafe { libc::pthread_key_create(&raw mut key, Some(ends)) } == 0 {
        // SAFETY: the key is valid, and its value is never read. It only must not be null.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    }
}

/// Declares the ways to replace the program. Those that take a list of arguments are variadic, and cannot be declared.
macro_rules! exec_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            descriptors::before_exec();
            // SAFETY: the arguments are the program's.
            unsafe { real::$name($($argument),*) }
        }
    )*};
}

exec_functions! {
    fn execve(path: *const c_char, arguments: Strings, environment: Strings);
    fn execvpe(name: *const c_char, arguments: Strings, environment: Strings);
    fn execv(path: *const c_char, arguments: Strings);
    fn execvp(name: *const c_char, arguments: Strings);
    fn fexecve(fd: c_int, arguments: Strings, environment: Strings);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cancel(thread: libc::pthread_t) -> c_int {
    // SAFETY: the argument is the program's.
    descriptors::cancel_thread(|| unsafe { real::pthread_cancel(thread) })
}

/// Netty and libuv reach the newer calls this way.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    /// Calls a hook whose arguments are those of the system call.
    macro_rules! call {
        ($hook:path: $($argument:ident),*) => {{
            #[allow(unused_unsafe, reason = "a hook that takes no pointer is safe")]
            // SAFETY: the hook has the contract of the system call, which the program keeps.
            let outcome = unsafe { $hook($($argument as _),*) };
            outcome as c_long
        }};
    }

    match number {
        libc::SYS_socket => call!(fds::socket: a, b, c),
        libc::SYS_bind => call!(fds::bind: a, b, c),
        libc::SYS_connect => call!(fds::connect: a, b, c),
        libc::SYS_setsockopt => call!(fds::setsockopt: a, b, c, d, e),
        libc::SYS_ioctl if is_port(a) => call!(fds::ioctl: a, b, c),
        libc::SYS_fcntl if is_port(a) => call!(fds::fcntl: a, b, c),
        libc::SYS_dup => call!(fds::dup: a),
        libc::SYS_dup3 => call!(fds::dup3: a, b, c),
        libc::SYS_close if !descriptors::may_close(a as c_int) => call!(fds::close: a),
        libc::SYS_close_range => call!(fds::close_range: a, b, c),
        libc::SYS_read if is_port(a) => call!(receive::read: a, b, c),
        libc::SYS_readv if is_port(a) => call!(receive::readv: a, b, c),
        libc::SYS_recvfrom if is_port(a) => call!(receive::recvfrom: a, b, c, d, e, f),
        libc::SYS_recvmsg if is_port(a) => call!(receive::recvmsg: a, b, c),
        libc::SYS_recvmmsg if is_port(a) => call!(receive::recvmmsg: a, b, c, d, e),
        libc::SYS_write if is_port(a) => call!(send::write: a, b, c),
        libc::SYS_writev if is_port(a) => call!(send::writev: a, b, c),
        libc::SYS_sendto if is_port(a) => call!(send::sendto: a, b, c, d, e, f),
        libc::SYS_sendmsg => call!(send::sendmsg: a, b, c),
        libc::SYS_sendmmsg if is_port(a) => call!(send::sendmmsg: a, b, c, d),
        libc::SYS_epoll_create1 => call!(fds::epoll_create1: a),
        libc::SYS_epoll_ctl => call!(fds::epoll_ctl: a, b, c, d),
        libc::SYS_epoll_pwait => call!(wait::epoll_pwait: a, b, c, d, e),
        libc::SYS_epoll_pwait2 if table::is_epoll(a as c_int) => call!(wait::epoll_pwait2: a, b, c, d, e),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => call!(wait::epoll_wait: a, b, c, d),
        // SAFETY: the arguments are the program's. Any that it did not pass are not read.
        _ => unsafe { real::syscall(number, a, b, c, d, e, f) },
    }
}

fn is_port(fd: c_long) -> bool {
    table::kind(fd as c_int) == Kind::Port
}

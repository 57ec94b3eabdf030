//! The ways to set a signal's handler.

use std::ffi::c_int;

use libc::sighandler_t;

use crate::ffi::real;
use crate::ffi::signals::change_action;

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    // SAFETY: the new action is null or readable.
    let new = unsafe { new.as_ref() }.copied();
    // SAFETY: the action is the program's.
    let Some(before) = (unsafe { change_action(number, new) }) else { return -1 };
    if !old.is_null() {
        // SAFETY: the old action is writable.
        unsafe { old.write(before) };
    }
    0
}

/// Has the C library `set` a handler with the flags that it chooses, and then puts that behind the library's.
fn set_handler(number: c_int, set: impl FnOnce() -> isize) -> sighandler_t {
    // SAFETY: no handler is given.
    let action = || unsafe { change_action(number, None) };
    let before = action();
    if set() == -1 {
        return libc::SIG_ERR;
    }
    // SAFETY: the handler is the one that the program has just set.
    unsafe { change_action(number, action()) };
    before.map_or(libc::SIG_DFL, |before| before.sa_sigaction)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments are the program's.
    set_handler(number, || unsafe { real::signal(number, handler) })
}

/// This is `signal` in a program that was compiled as strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments are the program's.
    set_handler(number, || unsafe { real::sysv_signal(number, handler) })
}

#[unsafe(no_mangle)]
extern "C" fn siginterrupt(number: c_int, interrupts: c_int) -> c_int {
    // SAFETY: the call takes no pointer.
    let set = || unsafe { real::siginterrupt(number, interrupts) } as isize;
    if set_handler(number, set) == libc::SIG_ERR { -1 } else { 0 }
}

//! Starting a thread inside a program that does not know of it.

#![allow(unsafe_code)]

use std::io;
use std::thread::{Builder, JoinHandle};

/// Starts a thread that takes no signal, so that each still goes to a thread of the program's own.
#[cfg(unix)]
pub(super) fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    use std::mem::MaybeUninit;

    let [mut all, mut before] = [MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    // SAFETY: the pointer is to a set, which the call fills.
    unsafe { libc::sigfillset(all.as_mut_ptr()) };
    // SAFETY: both pointers are to sets, and the first has been filled.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr()) };
    let thread = Builder::new().name(name.to_owned()).spawn(run);
    // SAFETY: the call above has written this set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread
}

/// Starts a thread. This system has no signals that it could take.
#[cfg(not(unix))]
pub(super) fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Builder::new().name(name.to_owned()).spawn(run)
}

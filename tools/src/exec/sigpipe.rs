//! Passes on whether `SIGPIPE` is ignored, as it is under systemd.
//!
//! Rust's runtime ignores the signal before `main`, and makes it fatal again for any program that it starts.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// The dynamic linker calls this before Rust's runtime starts.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE: extern "C" fn() = note;

extern "C" fn note() {
    // SAFETY: this sets no handler, and only does early what the runtime is about to.
    INHERITED.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Relaxed);
}

pub(super) fn pass_on(command: &mut Command) {
    let restore = || {
        // SAFETY: no handler survives an `exec`, so this sets none.
        unsafe { libc::signal(libc::SIGPIPE, INHERITED.load(Relaxed)) };
        Ok(())
    };
    // SAFETY: `signal` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(restore) };
}

//! Threads for the work that another process can make slow.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::pthread::pthread_kill;
use nix::sys::signal::Signal;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

/// The signal that ends a thread's wait in `close`. It means nothing else to the router, and is harmless by default.
const INTERRUPT: Signal = Signal::SIGURG;

/// How often the threads that have yet to finish dropping are interrupted.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(10);

/// Starts a thread that has no capabilities.
pub(crate) fn spawn_unprivileged(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(|| {
        let none = CapabilitySet::empty();
        // A thread can always drop its capabilities.
        _ = set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none });
        work();
    })
}

/// Drops a value on a thread of its own, or on this one if no other can be started.
///
/// Closing a Unix socket also closes the descriptors that lie unread in it, and a TCP socket among them can linger for as
/// long as its sender chose. A signal ends that wait, so such threads do not pile up.
pub(crate) fn drop_in_background(value: impl Send + 'static) {
    static INTERRUPTER: LazyLock<io::Result<Sender<JoinHandle<()>>>> = LazyLock::new(|| {
        // A signal that has no handler interrupts nothing.
        signal_hook::flag::register(INTERRUPT as i32, Arc::default())?;
        let (sender, threads) = mpsc::channel();
        spawn_unprivileged("net64-interrupt", move || interrupt_until_finished(&threads))?;
        Ok(sender)
    });

    if let (Ok(interrupter), Ok(thread)) = (&*INTERRUPTER, spawn_unprivileged("net64-close", || drop(value))) {
        _ = interrupter.send(thread);
    }
}

fn interrupt_until_finished(new_threads: &Receiver<JoinHandle<()>>) {
    while let Ok(first) = new_threads.recv() {
        let mut threads = vec![first];
        while !threads.is_empty() {
            std::thread::sleep(INTERRUPT_INTERVAL);
            threads.extend(new_threads.try_iter());
            threads.retain(|thread| !thread.is_finished());
            for thread in &threads {
                _ = pthread_kill(thread.as_pthread_t(), INTERRUPT);
            }
        }
    }
}

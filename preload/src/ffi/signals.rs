//! The program's signal handlers, which run behind one of the library's.
//!
//! To the kernel a receive is one call, and no handler runs in the middle of it. So the library puts a handler off while its
//! thread is inside, and the handler is free to jump out or to use a socket. The library also counts the handlers that each
//! thread has run, because a call may sleep several times, and must fail with `EINTR` if one has run in between.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_long, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::RawFd;
use std::ptr::{self, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use libc::{sighandler_t, siginfo_t, sigset_t};
use shm_ring::Signal;

use super::{real, sys};

/// The signals that a thread raises by what it does itself. They cannot be put off.
const FAULTS: [c_int; 7] =
    [libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

/// The program's handler and flags for each signal, from 1 to 64.
static ACTIONS: [(AtomicUsize, AtomicI32); 64] = [const { (AtomicUsize::new(0), AtomicI32::new(0)) }; 64];

/// Leads a handler to its thread's [`Thread`]. The first use of a thread-local may allocate, which a handler must not.
static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// What a thread shares with the handlers that interrupt it.
struct Thread {
    has_key: Cell<bool>,
    is_holding: AtomicBool,
    /// A bit for each signal that is blocked and pending until the thread lets go.
    held: AtomicU64,
    /// How many handlers have run, and how many of those had no `SA_RESTART`.
    handled: AtomicU32,
    unrestarted: AtomicU32,
    /// What ends the sleep that the thread is about to begin. A handler may use it only while `has_waker` is set.
    waker: Cell<Option<ManuallyDrop<Waker>>>,
    has_waker: AtomicBool,
}

/// What a thread sleeps on. It stays valid even if the thread never comes back from its sleep.
pub(crate) enum Waker {
    Futex(Signal),
    /// An eventfd of the library's.
    Bell(RawFd),
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            has_key: Cell::new(false),
            is_holding: AtomicBool::new(false),
            held: AtomicU64::new(0),
            handled: AtomicU32::new(0),
            unrestarted: AtomicU32::new(0),
            waker: Cell::new(None),
            has_waker: AtomicBool::new(false),
        }
    };
}

pub(crate) fn start() {
    let mut key = 0;
    // SAFETY: the pointer is to a local.
    if unsafe { libc::pthread_key_create(&raw mut key, None) } == 0 {
        _ = KEY.set(key);
    }
}

/// Puts this thread's handlers off until [`release`]. Returns false if they are put off already.
#[inline]
pub(super) fn hold() -> bool {
    THREAD.with(|thread| {
        if !thread.has_key.get()
            && let Some(&key) = KEY.get()
        {
            // SAFETY: the key is valid, and the thread-local lasts as long as its thread.
            thread.has_key.set(unsafe { libc::pthread_setspecific(key, ptr::from_ref(thread).cast()) } == 0);
        }
        let was_holding = thread.is_holding.load(Relaxed);
        thread.is_holding.store(true, Relaxed);
        compiler_fence(SeqCst);
        !was_holding
    })
}

#[inline]
pub(super) fn is_holding() -> bool {
    THREAD.with(|thread| thread.is_holding.load(Relaxed))
}

/// Runs the handlers that have been put off. One of them may never return.
#[inline]
pub(super) fn release() {
    THREAD.with(|thread| {
        compiler_fence(SeqCst);
        thread.is_holding.store(false, Relaxed);
        compiler_fence(SeqCst);
        if thread.held.load(Relaxed) != 0 {
            change_mask(libc::SIG_UNBLOCK, thread.held.swap(0, Relaxed));
        }
    });
}

#[cold]
fn change_mask(how: c_int, signals: u64) {
    let mut set = MaybeUninit::<sigset_t>::uninit();
    // SAFETY: the pointer is to a local, which this fills.
    unsafe { libc::sigemptyset(set.as_mut_ptr()) };
    for number in (1..=64).filter(|number| signals >> (number - 1) & 1 != 0) {
        // SAFETY: the set has been filled.
        unsafe { libc::sigaddset(set.as_mut_ptr(), number) };
    }
    // SAFETY: the set has been filled.
    unsafe { libc::pthread_sigmask(how, set.as_ptr(), null_mut()) };
}

/// How many handlers this thread had run at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    handled: u32,
    unrestarted: u32,
}

impl Tally {
    #[inline]
    pub(crate) fn now() -> Self {
        THREAD.with(|thread| Self {
            handled: thread.handled.load(Relaxed),
            unrestarted: thread.unrestarted.load(Relaxed),
        })
    }

    /// Whether any handler has run since.
    #[inline]
    pub(crate) fn has_handled(self) -> bool {
        Self::now().handled != self.handled
    }

    /// Whether a handler without `SA_RESTART` has run since.
    #[inline]
    pub(crate) fn has_unrestarted(self) -> bool {
        Self::now().unrestarted != self.unrestarted
    }
}

/// Calls `sleep`, and has `waker` used before any handler that runs meanwhile. That ends a sleep which has yet to begin.
#[inline]
pub(crate) fn waking_by<T>(waker: Waker, sleep: impl FnOnce() -> T) -> T {
    THREAD.with(|thread| {
        // This may be a handler, which has interrupted another sleep.
        let outer = thread.replace_waker(Some(ManuallyDrop::new(waker)));
        let outcome = sleep();
        drop(thread.replace_waker(outer).map(ManuallyDrop::into_inner));
        outcome
    })
}

impl Thread {
    #[inline]
    fn replace_waker(&self, waker: Option<ManuallyDrop<Waker>>) -> Option<ManuallyDrop<Waker>> {
        let has_waker = waker.is_some();
        self.has_waker.store(false, Relaxed);
        compiler_fence(SeqCst);
        let before = self.waker.replace(waker);
        compiler_fence(SeqCst);
        self.has_waker.store(has_waker, Relaxed);
        before
    }

    fn wake(&self) {
        if self.has_waker.load(Relaxed) {
            let waker = self.replace_waker(None);
            match waker.as_deref() {
                Some(Waker::Futex(signal)) => signal.notify(),
                Some(&Waker::Bell(eventfd)) => sys::ring(eventfd),
                None => {}
            }
            self.replace_waker(waker);
        }
    }
}

/// Whether a handler can wait until its thread has left the library.
///
/// Garbage collectors stop all threads by these signals, and one that they have stopped may hold a lock of `malloc`'s that the
/// library is waiting for. A handler that is used only once would be gone when its signal came again.
fn can_be_put_off(number: c_int, flags: c_int) -> bool {
    const FIRST_REAL_TIME: c_int = 32;
    !matches!(number, libc::SIGPWR | libc::SIGXCPU | FIRST_REAL_TIME..) && flags & libc::SA_RESETHAND == 0
}

fn action_of(number: c_int) -> Option<&'static (AtomicUsize, AtomicI32)> {
    ACTIONS.get((number as usize).wrapping_sub(1)).filter(|_| !FAULTS.contains(&number))
}

/// The handler that the kernel has, in place of each of the program's.
unsafe extern "C" fn relay(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some((handler, flags)) = action_of(number) else { return };
    // SAFETY: the key is valid.
    let thread = KEY.get().map_or(null_mut(), |&key| unsafe { libc::pthread_getspecific(key) });
    // SAFETY: the key's value is null, or is this thread's.
    let thread = unsafe { thread.cast::<Thread>().as_ref() };

    let flags = flags.load(Relaxed);
    if let Some(thread) = thread {
        // Another library's handler may call this one with only the number.
        if thread.is_holding.load(Relaxed) && can_be_put_off(number, flags) && !info.is_null() && !context.is_null() {
            thread.held.fetch_or(1 << (number - 1), Relaxed);
            // SAFETY: the arguments are the kernel's.
            return unsafe { raise_again_later(number, info, context.cast()) };
        }
        thread.handled.fetch_add(1, Relaxed);
        thread.unrestarted.fetch_add((flags & libc::SA_RESTART == 0).into(), Relaxed);
        thread.wake();
    }

    // SAFETY: the program gave this as a handler. The kernel too passes all three arguments to one that takes one.
    if let Some(handler) = unsafe { std::mem::transmute::<usize, Option<Handler>>(handler.load(SeqCst)) } {
        // SAFETY: the arguments are the kernel's.
        unsafe { handler(number, info, context) };
    }
}

/// Leaves a signal that is being handled pending and blocked.
///
/// # Safety
///
/// The arguments must be those that the kernel has given to the running handler.
unsafe fn raise_again_later(number: c_int, info: *mut siginfo_t, context: *mut libc::ucontext_t) {
    let errno = sys::errno();
    change_mask(libc::SIG_BLOCK, 1 << (number - 1));
    // SAFETY: the context is the kernel's, and has the mask that it will restore.
    let mask = unsafe { &raw mut (*context).uc_sigmask };
    // SAFETY: as above.
    unsafe { libc::sigaddset(mask, number) };
    let process = c_long::from(std::process::id());
    let thread = rustix::thread::gettid().as_raw_pid().into();
    // SAFETY: the call reads the kernel's own description of the signal.
    unsafe { real::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, number.into(), info as c_long, 0, 0) };
    sys::set_errno(errno);
}

/// Does what `sigaction` does, and returns the action that the program had.
///
/// # Safety
///
/// Any handler in `new` must be one that may be passed to `sigaction`.
pub(crate) unsafe fn change_action(number: c_int, mut new: Option<libc::sigaction>) -> Option<libc::sigaction> {
    let ours = relay as Handler as sighandler_t;
    let action = action_of(number);
    let before = action.map(|(handler, flags)| (handler.load(SeqCst), flags.load(SeqCst)));
    if let Some(((handler, flags), new)) = action.zip(new.as_mut())
        && ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&new.sa_sigaction)
    {
        handler.store(std::mem::replace(&mut new.sa_sigaction, ours), SeqCst);
        flags.store(new.sa_flags, SeqCst);
        new.sa_flags |= libc::SA_SIGINFO;
    }

    // SAFETY: the struct has only integers and optional pointers, for which zero is valid.
    let mut old: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are null or to locals, and the caller vouches for the handler.
    let outcome = unsafe { real::sigaction(number, new.as_ref().map_or(ptr::null(), ptr::from_ref), &raw mut old) };
    if let Some((handler, flags)) = before.filter(|_| old.sa_sigaction == ours) {
        old.sa_sigaction = handler;
        old.sa_flags &= flags | !libc::SA_SIGINFO;
    }
    (outcome == 0).then_some(old)
}

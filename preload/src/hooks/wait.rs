//! Every way to wait for descriptors.

use std::ffi::{c_int, c_short, c_ulong};
use std::ptr::null;
use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use rustix::io::Errno;

use super::{__chk_fail, duration_of, returned};
use crate::ffi::message::{array, array_mut};
use crate::ffi::sys::checked;
use crate::ffi::{real, table};
use crate::wait::{self, Limits, PollEntries};

const WORD_BITS: usize = c_ulong::BITS as usize;

/// For each of `select`'s three sets: what `poll` is asked for, and which of its answers count.
const SELECT_EVENTS: [(c_short, c_short); 3] = [
    (libc::POLLIN, libc::POLLIN | libc::POLLHUP | libc::POLLERR),
    (libc::POLLOUT, libc::POLLOUT | libc::POLLERR),
    (libc::POLLPRI, libc::POLLPRI),
];

fn from_millis(timeout_ms: c_int) -> Option<Duration> {
    timeout_ms.try_into().ok().map(Duration::from_millis)
}

/// Reads a time-out, in which null means for ever. Returns `None` if the kernel would refuse it.
///
/// # Safety
///
/// The pointer must be null or readable.
unsafe fn from_timespec(timeout: *const timespec) -> Option<Option<Duration>> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { timeout.as_ref() }.map_or(Some(None), |time| duration_of(time).map(Some))
}

/// Returns the entries of a `poll`, if the library has a say in any.
///
/// # Safety
///
/// The entries must be ones that may be passed to `poll`.
#[inline]
unsafe fn entries_of<'a>(fds: *mut pollfd, count: nfds_t) -> Option<&'a mut [pollfd]> {
    if table::end() == 0 || count > c_int::MAX as nfds_t {
        return None;
    }
    // SAFETY: the caller vouches for the entries.
    let entries = unsafe { array_mut(fds, count as usize) };
    entries.iter().any(|entry| table::may_have_input(entry.fd)).then_some(entries)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn poll(fds: *mut pollfd, count: nfds_t, timeout_ms: c_int) -> c_int {
    // SAFETY: the entries are the program's.
    match unsafe { entries_of(fds, count) } {
        Some(entries) => returned(wait::poll(entries, Limits::new(from_millis(timeout_ms), None))) as c_int,
        // SAFETY: the arguments are the program's.
        None => unsafe { real::poll(fds, count, timeout_ms) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int {
    // SAFETY: the time-out is null or readable.
    let time = unsafe { from_timespec(timeout) };
    // SAFETY: the entries are the program's.
    let Some((entries, time)) = unsafe { entries_of(fds, count) }.zip(time) else {
        // SAFETY: the arguments are the program's.
        return unsafe { real::ppoll(fds, count, timeout, mask) };
    };
    // SAFETY: the mask is null or readable.
    returned(wait::poll(entries, Limits::new(time, unsafe { mask.as_ref() }))) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout_ms: c_int, room: usize) -> c_int {
    // SAFETY: the arguments are the program's.
    if count as usize > room / size_of::<pollfd>() { __chk_fail() } else { unsafe { poll(fds, count, timeout_ms) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __ppoll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    // SAFETY: the arguments are the program's.
    if count as usize > room / size_of::<pollfd>() { __chk_fail() } else { unsafe { ppoll(fds, count, timeout, mask) } }
}

/// The three sets of a `select`, of which any may be null.
struct Sets {
    sets: [*mut c_ulong; 3],
    /// How many descriptors they cover.
    count: usize,
}

impl Sets {
    /// Returns `None` unless the library has a say in whether one of the descriptors is readable.
    ///
    /// # Safety
    ///
    /// The sets must be ones that may be passed to `select` with this count, for as long as the result lives.
    #[inline]
    unsafe fn new(count: c_int, sets: [*mut fd_set; 3]) -> Option<Self> {
        let sets = sets.map(<*mut fd_set>::cast);
        let count = usize::try_from(count).ok()?;
        let known = Self { sets, count: count.min(table::end() as usize) };
        let has_input = (0..known.count.div_ceil(WORD_BITS))
            .any(|word| bits_of(known.word(0, word), word).any(table::may_have_input));
        // Some programs pass their limit on descriptors with sets that are smaller. The kernel stops at the end of its table.
        has_input.then(|| Self {
            sets,
            count: if count > libc::FD_SETSIZE { count.min(descriptor_table_len()) } else { count },
        })
    }

    /// Returns one word of one set, without the bits that are past the count.
    #[inline]
    fn word(&self, set: usize, word: usize) -> c_ulong {
        // SAFETY: the set is null, or has the words that the count needs.
        let words = unsafe { array(self.sets[set], self.count.div_ceil(WORD_BITS)) };
        let used = (self.count - word * WORD_BITS).min(WORD_BITS);
        words.get(word).map_or(0, |bits| bits & c_ulong::MAX >> (WORD_BITS - used))
    }

    /// Waits as `pselect` does.
    fn wait(self, limits: Limits<'_>) -> Result<usize, Errno> {
        let words = self.count.div_ceil(WORD_BITS);
        let mut entries = PollEntries::new();
        for word in 0..words {
            let bits = [0, 1, 2].map(|set| self.word(set, word));
            for fd in bits_of(bits[0] | bits[1] | bits[2], word) {
                let asked =
                    bits.iter().zip(SELECT_EVENTS).filter(|(bits, _)| *bits >> (fd as usize % WORD_BITS) & 1 != 0);
                entries.push(pollfd { fd, events: asked.fold(0, |all, (_, (event, _))| all | event), revents: 0 });
            }
        }

        let answers = |entry: &pollfd| {
            SELECT_EVENTS.map(|(asked, counted)| entry.events & asked != 0 && entry.revents & counted != 0)
        };
        while wait::poll(&mut entries, limits)? > 0 {
            if entries.iter().any(|entry| entry.revents & libc::POLLNVAL != 0) {
                return Err(Errno::BADF);
            }
            if entries.iter().any(|entry| answers(entry).contains(&true)) {
                break;
            }
            // `poll` reports a hang-up or an error unasked, and would go on doing so.
            entries.retain(|entry| entry.revents == 0);
        }

        let mut ready = 0;
        for (number, &set) in self.sets.iter().enumerate() {
            // SAFETY: the set is null or has these words, and nothing else refers to them during this round.
            let set = unsafe { array_mut(set, words) };
            set.fill(0);
            for fd in entries.iter().filter(|entry| answers(entry)[number]).map(|entry| entry.fd as usize) {
                set[fd / WORD_BITS] |= 1 << (fd % WORD_BITS);
                ready += 1;
            }
        }
        Ok(ready)
    }
}

/// Returns the descriptors in one word of a set.
#[inline]
fn bits_of(mut bits: c_ulong, word: usize) -> impl Iterator<Item = c_int> {
    std::iter::from_fn(move || {
        let bit = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some((word * WORD_BITS + bit) as c_int)
    })
}

/// Returns how many descriptors the kernel's table has room for in this process.
fn descriptor_table_len() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let len = status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok());
    len.unwrap_or(usize::MAX)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: the time-out is null or readable.
    let time = unsafe { timeout.as_ref() }.map_or(Some(None), |time| {
        let seconds = Duration::from_secs(time.tv_sec.try_into().ok()?);
        Some(Some(seconds.saturating_add(Duration::from_micros(time.tv_usec.try_into().ok()?))))
    });
    // SAFETY: the sets are the program's.
    let Some((sets, time)) = unsafe { Sets::new(count, [read, write, except]) }.zip(time) else {
        // SAFETY: the arguments are the program's.
        return unsafe { real::select(count, read, write, except, timeout) };
    };

    let limits = Limits::new(time, None);
    let outcome = sets.wait(limits);
    if let Some(left) = limits.time_left() {
        // SAFETY: the time is limited only if the time-out is not null.
        unsafe { timeout.write(timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() }) };
    }
    returned(outcome) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the time-out is null or readable.
    let time = unsafe { from_timespec(timeout) };
    // SAFETY: the sets are the program's.
    let Some((sets, time)) = unsafe { Sets::new(count, [read, write, except]) }.zip(time) else {
        // SAFETY: the arguments are the program's.
        return unsafe { real::pselect(count, read, write, except, timeout, mask) };
    };
    // SAFETY: the mask is null or readable.
    returned(sets.wait(Limits::new(time, unsafe { mask.as_ref() }))) as c_int
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn epoll_wait(
    epoll: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout_ms: c_int,
) -> c_int {
    // SAFETY: this is how `epoll_wait` is defined.
    unsafe { epoll_pwait(epoll, events, room, timeout_ms, null()) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn epoll_pwait(
    epoll: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout_ms: c_int,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the arguments are the program's, but for the events, which are the same memory.
    let kernel = |events, timeout_ms| unsafe { real::epoll_pwait(epoll, events, room, timeout_ms, mask) };
    if !table::is_epoll(epoll) || events.is_null() || room <= 0 {
        return kernel(events, timeout_ms);
    }
    // SAFETY: the mask is null or readable.
    let limits = Limits::new(from_millis(timeout_ms), unsafe { mask.as_ref() });
    // SAFETY: the program has room for so many events.
    let events = unsafe { array_mut(events, room as usize) };
    returned(wait::epoll_wait(epoll, events, limits, |events, left| {
        checked(kernel(events.as_mut_ptr(), left.map_or(-1, |left| left.as_nanos().div_ceil(1_000_000) as c_int)))
    })) as c_int
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn epoll_pwait2(
    epoll: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: the arguments are the program's, but for the events, which are the same memory, and a time-out that is readable.
    let kernel = |events, timeout| unsafe { real::epoll_pwait2(epoll, events, room, timeout, mask) };
    // SAFETY: the time-out is null or readable.
    let Some(time) =
        unsafe { from_timespec(timeout) }.filter(|_| table::is_epoll(epoll) && !events.is_null() && room > 0)
    else {
        return kernel(events, timeout);
    };
    // SAFETY: the mask is null or readable.
    let limits = Limits::new(time, unsafe { mask.as_ref() });
    // SAFETY: the program has room for so many events.
    let events = unsafe { array_mut(events, room as usize) };
    returned(wait::epoll_wait(epoll, events, limits, |events, left| {
        let left = left.map(|left| timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() });
        checked(kernel(events.as_mut_ptr(), left.as_ref().map_or(null(), std::ptr::from_ref)))
    })) as c_int
}

//! What the library has seen of how a program reads a socket.
//!
//! The kernel does not know of a datagram in the rings. So a program that sleeps where the library cannot wake it, as in
//! io_uring, would starve. Its port is therefore left alone until it has waited in the library, or has shown that it reads
//! without being woken.

use std::time::{Duration, Instant};

/// A program reads without being woken if it finds the socket empty so many times in a row, over at least this long.
const EMPTY_LOOKS: u32 = 3;
const EMPTY_TIME: Duration = Duration::from_millis(1);

/// A program has hung if it leaves a datagram unread for this long.
const HUNG_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Habits {
    /// Whether the program will notice a datagram that only the library has.
    is_reachable: bool,
    /// Whether the program has used the socket since it was last [forgotten](Self::forget_use).
    is_in_use: bool,
    /// How many looks in a row have found nothing, and when the first was.
    empty_looks: Option<(u32, Instant)>,
    /// Since when something has been waiting, with no read.
    unread_since: Option<Instant>,
}

impl Habits {
    /// Whether the router may take the socket's packets.
    #[inline]
    pub(crate) fn allow_router(&self) -> bool {
        self.is_reachable && self.is_in_use
    }

    /// Notes a call that would wait for the socket in the library.
    #[inline]
    pub(crate) fn note_wait(&mut self) {
        self.is_reachable = true;
        self.is_in_use = true;
    }

    /// Notes a call that does not wait, and has found nothing.
    #[inline]
    pub(crate) fn note_empty_look(&mut self) {
        self.is_in_use = true;
        self.unread_since = None;
        if !self.is_reachable {
            let (looks, first) = self.empty_looks.get_or_insert_with(|| (0, Instant::now()));
            *looks = looks.saturating_add(1);
            self.is_reachable = *looks >= EMPTY_LOOKS && first.elapsed() >= EMPTY_TIME;
        }
    }

    #[inline]
    pub(crate) fn note_datagram(&mut self) {
        self.is_in_use = true;
        self.empty_looks = None;
        self.unread_since = None;
    }

    /// Waits for the program to use the socket again. It may have left it to another process.
    pub(crate) fn forget_use(&mut self) {
        self.is_in_use = false;
    }

    /// Notes whether anything is waiting to be read now, and returns whether the program has hung.
    pub(crate) fn has_hung(&mut self, has_unread: bool, now: Instant) -> bool {
        self.unread_since = (has_unread && self.is_reachable).then(|| self.unread_since.unwrap_or(now));
        self.unread_since.is_some_and(|since| now - since >= HUNG_AFTER)
    }
}

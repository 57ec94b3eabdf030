//! Whether a program's kernel socket may have a datagram or an error, which only a system call can tell.
//!
//! While it is *quiet*, the keeper's epoll set watches it, and no call looks. Once that has found something, each call
//! looks for itself until the socket has been empty for a while.

use std::time::{Duration, Instant};

/// How long a socket must have been empty to be quiet again. Under steady traffic the keeper is thus never woken.
const QUIET_AFTER: Duration = Duration::from_millis(50);

/// How many datagrams in a row may come from the kernel while the router has some too, so that neither starves.
const TURN: u32 = 16;

/// The length of that turn just after the router has taken the port. All that the kernel then has is older.
const FIRST_TURN: u32 = 16_384;

pub(crate) struct KernelQueue {
    is_quiet: bool,
    /// Whether the keeper is too busy to watch the socket, which therefore cannot become quiet.
    is_unwatched: bool,
    last_datagram: Option<Instant>,
    left_of_turn: u32,
}

impl KernelQueue {
    pub(crate) fn new() -> Self {
        Self { is_quiet: false, is_unwatched: false, last_datagram: None, left_of_turn: FIRST_TURN }
    }

    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// Notes that the socket has been found readable, or may be.
    pub(crate) fn suspect(&mut self) {
        self.is_quiet = false;
    }

    /// Notes that the router is taking the port, so that its datagrams must wait for those that the kernel has.
    pub(crate) fn put_first(&mut self) {
        *self = Self { last_datagram: Some(Instant::now()), ..Self::new() };
    }

    pub(crate) fn set_unwatched(&mut self, is_unwatched: bool) {
        self.is_unwatched = is_unwatched;
    }

    /// Whether the next datagram should come from the kernel, if both it and the router have one.
    #[inline]
    pub(crate) fn has_turn(&self) -> bool {
        self.left_of_turn > 0
    }

    pub(crate) fn note_own_datagram(&mut self) {
        self.last_datagram = Some(Instant::now());
        self.left_of_turn = self.left_of_turn.saturating_sub(1);
    }

    #[inline]
    pub(crate) fn note_routers_datagram(&mut self) {
        self.left_of_turn = TURN;
    }

    /// Notes that the socket was empty, and returns whether that has made it quiet. The keeper must then watch it. With
    /// `at_once`, it does not matter when the last datagram came.
    pub(crate) fn note_empty(&mut self, at_once: bool) -> bool {
        let has_been_empty = || at_once || self.last_datagram.is_none_or(|last| last.elapsed() >= QUIET_AFTER);
        let becomes_quiet = !self.is_quiet && !self.is_unwatched && has_been_empty();
        self.is_quiet |= becomes_quiet;
        becomes_quiet
    }
}

//! The datagrams that have been taken from the router for one socket, and that the program has yet to read.
//!
//! All of a node's sockets share its rings. So a datagram is copied here, where it holds up none for another socket.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use net64_node::Arrival;

use crate::ffi::shared_counter::SharedCounter;

/// With this many datagrams in a queue, the rest wait in the rings. The router then sees that the program is behind, and
/// favours its players.
const SHORT_LEN: usize = 256;

/// A long queue that has not been read for this long holds up the other sockets no longer, and grows up to its limit.
const NEGLECTED_AFTER: Duration = Duration::from_millis(100);

/// The least that a queue may hold. Each datagram counts for its payload and its [`Datagram`].
const LEAST_BYTES: usize = 4 << 20;

/// All that is known of a datagram, besides its payload.
#[derive(Clone, Copy)]
pub(crate) struct Datagram {
    pub(crate) peer: SocketAddr,
    pub(crate) local_ip: IpAddr,
    pub(crate) tos: u8,
    pub(crate) arrived: Arrival,
    pub(crate) len: usize,
}

#[derive(Default)]
pub(crate) struct Queue {
    datagrams: VecDeque<Datagram>,
    payloads: VecDeque<u8>,
    /// How many datagrams have ever been added.
    added: u64,
    /// When the queue was first found long since it was last read.
    long_since: Option<Instant>,
    forked: Option<Forked>,
}

/// The datagrams at the front of a queue that `fork` has copied to another process. Only one process may take each.
struct Forked {
    /// How many they were, how many of those this process has dropped or taken, and how many any process has taken.
    len: u64,
    passed: u64,
    taken: SharedCounter,
}

impl Queue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    pub(crate) fn added(&self) -> u64 {
        self.added
    }

    /// Adds a datagram, and returns whether there was room. `buffer_bytes` is the size of the socket's receive buffer.
    #[inline]
    pub(crate) fn push(&mut self, datagram: Datagram, payload: &[u8], buffer_bytes: usize) -> bool {
        if self.payloads.len() + self.datagrams.len() * size_of::<Datagram>() >= buffer_bytes.max(LEAST_BYTES) {
            return false;
        }
        self.datagrams.push_back(datagram);
        self.payloads.extend(payload);
        self.added += 1;
        true
    }

    /// Returns the oldest datagram, with its payload in two pieces.
    #[inline]
    pub(crate) fn front(&self) -> Option<(Datagram, [&[u8]; 2])> {
        let datagram = *self.datagrams.front()?;
        let (first, second) = self.payloads.as_slices();
        let first = &first[..first.len().min(datagram.len)];
        Some((datagram, [first, &second[..datagram.len - first.len()]]))
    }

    #[inline]
    pub(crate) fn pop(&mut self) {
        if let Some(datagram) = self.datagrams.pop_front() {
            self.payloads.drain(..datagram.len);
            self.long_since = None;
            self.forked.take_if(|forked| {
                forked.passed += 1;
                forked.passed == forked.len
            });
        }
    }

    /// Whether another process has the front of the queue too.
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        self.forked.is_some()
    }

    /// Drops the datagrams that another process has taken.
    #[inline]
    pub(crate) fn drop_taken(&mut self) {
        while self.forked.as_ref().is_some_and(|forked| forked.passed < forked.taken.load(Relaxed)) {
            self.pop();
        }
    }

    /// Keeps every other process from taking the datagram that is then at the front. The caller must [pop](Self::pop) it.
    #[inline]
    pub(crate) fn claim_front(&mut self) {
        while let Some(Forked { passed, taken, .. }) = &self.forked
            && taken.compare_exchange(*passed, passed + 1, Relaxed, Relaxed).is_err()
        {
            self.pop();
        }
    }

    /// Lets a child that is about to be forked take the datagrams that are here.
    pub(crate) fn prepare_fork(&mut self) {
        self.drop_taken();
        if !self.is_forked() && !self.is_empty() {
            self.forked =
                SharedCounter::new().map(|taken| Forked { len: self.datagrams.len() as u64, passed: 0, taken });
        }
    }

    /// Forgets the datagrams that are the parent's alone. It is for a child of `fork`.
    pub(crate) fn start_in_child(&mut self) {
        self.datagrams.truncate(self.forked.as_ref().map_or(0, |forked| (forked.len - forked.passed) as usize));
        self.payloads.truncate(self.datagrams.iter().map(|datagram| datagram.len).sum());
    }

    /// Whether more datagrams should stay in the rings until this queue has been read.
    #[inline]
    pub(crate) fn should_hold_back(&mut self) -> bool {
        self.datagrams.len() >= SHORT_LEN
            && self.long_since.get_or_insert_with(Instant::now).elapsed() < NEGLECTED_AFTER
    }
}

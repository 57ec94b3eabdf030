//! The datagrams that have been taken from the router for one socket, and that the program has yet to read.
//!
//! All of a node's sockets share its rings. So a datagram is copied here, where it holds up none for another socket.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use net64_node::Arrival;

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
        }
    }

    /// Whether more datagrams should stay in the rings until this queue has been read.
    #[inline]
    pub(crate) fn should_hold_back(&mut self) -> bool {
        self.datagrams.len() >= SHORT_LEN
            && self.long_since.get_or_insert_with(Instant::now).elapsed() < NEGLECTED_AFTER
    }
}

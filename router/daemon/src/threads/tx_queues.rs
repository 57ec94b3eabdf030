//! The AF_XDP queues that one TX worker sends on: one of each wire.

use std::time::{Duration, Instant};

use net64_abi::packet::Span;
use net64_userspace::xdp;

/// How long a worker spins for a zero-copy NIC to take the frames that a datagram must follow. It takes a few microseconds,
/// and a sleep would hold up the node's replies for a millisecond.
const MAX_FLUSH_SPIN: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct TxQueues {
    queues: Vec<TxQueue>,
    /// How many frames the devices have dropped since the last [`reap`](Self::reap).
    dropped: u64,
}

struct TxQueue {
    wire: u8,
    transmitter: xdp::Transmitter,
    /// How many frames the kernel had taken at the last [audit](TxQueues::audit), if more were waiting.
    taken_at_audit: Option<u32>,
}

impl TxQueues {
    pub(super) fn add(&mut self, wire: u8, transmitter: xdp::Transmitter) {
        self.queues.push(TxQueue { wire, transmitter, taken_at_audit: None });
    }

    pub(super) fn remove(&mut self, wire: u8) -> Option<xdp::Transmitter> {
        self.queues.extract_if(.., |queue| queue.wire == wire).next().map(|queue| queue.transmitter)
    }

    pub(super) fn of(&self, wire: u8) -> Option<&xdp::Transmitter> {
        self.queues.iter().find(|queue| queue.wire == wire).map(|queue| &queue.transmitter)
    }

    /// How many more frames any of the queues can take.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.queues.iter().map(|queue| queue.transmitter.room() as usize).min().unwrap_or(usize::MAX)
    }

    /// How many frames the kernel has not finished with.
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.queues.iter().map(|queue| queue.transmitter.in_flight()).sum()
    }

    /// How many frames the kernel has not yet taken.
    #[inline]
    pub(super) fn backlog(&self) -> u32 {
        self.queues.iter().map(|queue| queue.transmitter.backlog()).sum()
    }

    #[inline]
    pub(super) fn submit(&mut self, wire: u8, frames: &[Span]) {
        if let Some(queue) = self.queues.iter_mut().find(|queue| queue.wire == wire) {
            queue.transmitter.submit(frames);
        }
    }

    /// Has the kernel send what it can, and passes each frame that it has finished with to `done`. Returns how many frames
    /// the devices have dropped.
    #[inline]
    pub(super) fn reap(&mut self, mut done: impl FnMut(u32)) -> u64 {
        for TxQueue { transmitter, .. } in self.queues.iter_mut().filter(|queue| queue.transmitter.in_flight() > 0) {
            self.dropped += u64::from(transmitter.kick());
            transmitter.reap(&mut done);
        }
        std::mem::take(&mut self.dropped)
    }

    /// Has the devices take the frames that were submitted, and returns whether they have taken all but the last `except`.
    pub(super) fn flush(&mut self, except: u64) -> bool {
        let is_flushed = |queues: &Self| u64::from(queues.backlog()) <= except;
        if is_flushed(self) {
            return true;
        }

        for queue in &mut self.queues {
            self.dropped += u64::from(queue.transmitter.kick());
        }
        let deadline = Instant::now() + MAX_FLUSH_SPIN;
        while !is_flushed(self) && Instant::now() < deadline {
            std::hint::spin_loop();
        }
        is_flushed(self)
    }

    /// Returns whether any queue has had frames waiting since the last call, and the kernel has taken none.
    pub(super) fn audit(&mut self) -> bool {
        let mut is_stuck = false;
        for TxQueue { transmitter, taken_at_audit, .. } in &mut self.queues {
            let taken = (transmitter.backlog() > 0).then(|| transmitter.taken());
            is_stuck |= std::mem::replace(taken_at_audit, taken).is_some_and(|before| Some(before) == taken);
        }
        is_stuck
    }
}

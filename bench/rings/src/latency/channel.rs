//! What a contender in a latency contest has to do.

use std::hint;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// After this much silence, the other process is taken for dead.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Enough that no healthy wait reads the clock, and few enough that a system call in each look does not outlast the
/// patience.
const LOOKS_PER_CLOCK_READING: u32 = 1 << 16;

/// One end of a two-way connection between processes. The ends send in strict turns, the creator first.
///
/// What can wait until a message has left, such as giving back one buffer and borrowing the next, belongs at the end of
/// `send`.
pub trait Link: Sized {
    /// How many messages each counts as.
    const MESSAGES: u32 = 1;

    /// The harness's end, and the descriptor from which the partner makes the other.
    fn create() -> Result<(Self, OwnedFd)>;

    /// The partner's end.
    fn join(fd: OwnedFd) -> Result<Self>;

    /// Sends `number`, which is neither zero nor the previous one.
    fn send(&mut self, number: u32) -> Result<()>;

    /// Sends it several times.
    fn send_many(&mut self, number: u32, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.send(number))
    }

    /// The number of the next message, if that has come. Fails if it is damaged.
    fn poll(&mut self) -> Result<Option<u32>>;

    /// Polls until there is a message, with `pause` spin-loop hints between looks.
    #[inline]
    fn receive(&mut self, pause: u32) -> Result<u32> {
        let mut since = None;
        loop {
            for _ in 0..LOOKS_PER_CLOCK_READING {
                if let Some(number) = self.poll()? {
                    return Ok(number);
                }
                (0..pause).for_each(|_| hint::spin_loop());
            }
            ensure!(since.get_or_insert_with(Instant::now).elapsed() < PATIENCE, "no message came in {PATIENCE:?}");
        }
    }
}

/// Which end of a link. It is also the index of the direction in which that end sends.
#[derive(Clone, Copy)]
pub enum End {
    Harness,
    Partner,
}

impl End {
    pub fn outward(self) -> usize {
        self as usize
    }

    pub fn inward(self) -> usize {
        1 - self.outward()
    }
}

//! What a contender in a latency contest has to do.

use std::hint;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// After this much silence, the other process is taken for dead.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(20);

/// How often a wait reads the clock: after enough polls that no healthy wait reads it at all, and after few enough that
/// polls with a system call in each do not outlast [`PEER_TIMEOUT`].
const POLLS_PER_CLOCK_READING: u32 = 1 << 16;

/// One end of a two-way connection between processes. The ends send in strict turns, the creator first.
///
/// What can wait until a message has left, such as giving back one buffer and borrowing the next, belongs at the end of
/// `send`.
pub trait Channel: Sized {
    /// How many messages one `send` counts as in the figures.
    const MESSAGES: u32 = 1;

    /// Makes the harness's end, and the descriptor from which the partner makes the other.
    fn create() -> Result<(Self, OwnedFd)>;

    /// Makes the partner's end from the descriptor that `create` returned.
    fn join(fd: OwnedFd) -> Result<Self>;

    /// Sends `number`, which is neither zero nor the previous one.
    fn send(&mut self, number: u32) -> Result<()>;

    /// Sends `number` in each of `count` messages.
    fn send_many(&mut self, number: u32, count: usize) -> Result<()> {
        for _ in 0..count {
            self.send(number)?;
        }
        Ok(())
    }

    /// The number of the next message, if that has come. Fails if it is damaged.
    fn poll(&mut self) -> Result<Option<u32>>;

    /// Polls until there is a message, with `pause` spin-loop hints between two polls.
    #[inline]
    fn receive(&mut self, pause: u32) -> Result<u32> {
        let mut waiting_since = None;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READING {
                if let Some(number) = self.poll()? {
                    return Ok(number);
                }
                for _ in 0..pause {
                    hint::spin_loop();
                }
            }
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            ensure!(waited < PEER_TIMEOUT, "no message came in {PEER_TIMEOUT:?}");
        }
    }
}

/// One of the two ends of a channel.
#[derive(Clone, Copy)]
pub enum End {
    Harness,
    Partner,
}

impl End {
    /// The index, 0 or 1, of the direction in which this end sends.
    pub fn outgoing(self) -> usize {
        self as usize
    }

    /// The index of the direction in which this end receives.
    pub fn incoming(self) -> usize {
        1 - self.outgoing()
    }
}

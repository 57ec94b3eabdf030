//! Many messages in each direction of a round trip, which measures what one more message costs.

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};

use super::channel::Channel;

/// How many messages make a burst.
pub const BURST: usize = 64;

/// A channel that sends each message [`BURST`] times over another channel.
pub struct Burst<C> {
    channel: C,
    /// How many messages of the current burst have come.
    received: usize,
    /// The number that those messages carried.
    number: u32,
}

impl<C> Burst<C> {
    fn new(channel: C) -> Self {
        Self { channel, received: 0, number: 0 }
    }
}

impl<C: Channel> Channel for Burst<C> {
    const MESSAGES: u32 = BURST as u32;

    fn create() -> Result<(Self, OwnedFd)> {
        let (channel, fd) = C::create()?;
        Ok((Self::new(channel), fd))
    }

    fn join(fd: OwnedFd) -> Result<Self> {
        C::join(fd).map(Self::new)
    }

    fn send(&mut self, number: u32) -> Result<()> {
        self.channel.send_many(number, BURST)
    }

    fn poll(&mut self) -> Result<Option<u32>> {
        while let Some(number) = self.channel.poll()? {
            ensure!(
                self.received == 0 || self.number == number,
                "message {number} came in the burst of {}",
                self.number
            );
            self.number = number;
            self.received = (self.received + 1) % BURST;
            if self.received == 0 {
                return Ok(Some(number));
            }
        }
        Ok(None)
    }
}

//! The client's end of a capture.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};

use super::head::{Head, MESSAGE_BYTES};
use crate::protocol::admin::Request;
use crate::protocol::channel::Channel;
use crate::protocol::connect::{ANSWER_TIMEOUT, connect};

/// What the router reports when a capture ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ending {
    /// How many packets matched while the reader was too far behind to take them.
    pub lost: u64,
}

/// A running capture. Its descriptor is readable when [`read`](Self::read) would not wait.
pub struct Reader {
    channel: Channel,
    socket: OwnedFd,
    message: Vec<u8>,
}

impl Reader {
    /// Starts a capture of at most `snap` bytes of each packet. Every packet that matches after this has returned is
    /// either read or counted as lost.
    pub fn start(control: Option<&Path>, filter: &str, snap: u32) -> Result<Self> {
        let (path, mut channel) = connect(control)?;
        _ = channel.send(&Request::Capture { filter: filter.to_owned(), snap }, &[], ANSWER_TIMEOUT);
        channel.receive::<()>(ANSWER_TIMEOUT).with_context(|| format!("the router at {}", path.display()))?;
        Ok(Self { socket: channel.descriptor()?, channel, message: vec![0; MESSAGE_BYTES] })
    }

    /// Waits for some packets. Returns `None` once the router has ended the capture, and all have been read.
    pub fn read(&mut self) -> std::io::Result<Option<impl Iterator<Item = (Head, &[u8])>>> {
        let receive = || rustix::net::recv(&self.socket, &mut self.message[..], RecvFlags::empty());
        let (len, _) = rustix::io::retry_on_intr(receive)?;
        if len == 0 {
            return Ok(None);
        }

        let mut rest = &self.message[..len];
        let next = move || {
            let head: Head = bytemuck::pod_read_unaligned(rest.split_off(..size_of::<Head>())?);
            Some((head, rest.split_off(..head.captured_len())?))
        };
        Ok(Some(std::iter::from_fn(next)))
    }

    /// Ends the capture. What came before can still be read. Returns `None` if the router has gone.
    pub fn stop(&mut self) -> Option<Ending> {
        _ = self.channel.send(&(), &[], ANSWER_TIMEOUT);
        let ending = self.channel.receive(ANSWER_TIMEOUT).ok();
        _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read);
        ending
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! Starting and ending [captures](crate::capture).

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::event::PollFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tracing::info;

use crate::protocol::capture::Ending;
use crate::protocol::channel::Channel;
use crate::sys::PollSet;
use crate::threads::{CaptureSink, Threads};

const MAX_CAPTURES: usize = 4;

/// How far a reader may fall behind. Without CAP_NET_ADMIN, `net.core.wmem_max` is the limit.
const BUFFER_BYTES: usize = 16 << 20;

/// The captures that are running.
pub(super) struct Captures<'a> {
    running: Vec<Capture>,
    threads: &'a Threads,
}

struct Capture {
    /// The reader's connection to the admin socket.
    channel: Channel,
    sink: Arc<CaptureSink>,
}

impl Capture {
    /// Returns whether the reader has said anything, or has gone.
    fn is_finished(&mut self) -> bool {
        !matches!(self.channel.next_line(), Ok(None))
    }

    fn end(self, threads: &Threads) {
        threads.stop_capture(&self.sink);
        self.channel.answer(Ok(Ending { lost: self.sink.lost() }));
    }
}

impl<'a> Captures<'a> {
    pub(super) fn new(threads: &'a Threads) -> Self {
        Self { running: Vec::new(), threads }
    }

    /// Starts a capture and sends the reader its socket, or refuses.
    pub(super) fn begin(&mut self, channel: Channel, filter: &str, snap: u32, user: u32) {
        let (sink, readers_end) = match self.open_sink(filter, snap) {
            Ok(ends) => ends,
            Err(error) => {
                channel.refuse(&error);
                return;
            }
        };
        self.threads.start_capture(&sink);
        info!(event = "capture", user, "user {user} is capturing packets");

        // If the reader has gone, the next look at its channel says so.
        _ = channel.send(&(), &[readers_end.as_fd()], Duration::ZERO);
        self.running.push(Capture { channel, sink });
    }

    /// Makes a capture's sink, and the other end of its socket.
    fn open_sink(&self, filter: &str, snap: u32) -> Result<(Arc<CaptureSink>, OwnedFd)> {
        ensure!(self.running.len() < MAX_CAPTURES, "{MAX_CAPTURES} captures are running already: end one");
        let (socket, readers_end) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        if sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_BYTES).is_err() {
            sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        }
        Ok((Arc::new(CaptureSink::new(socket, filter.parse()?, snap)), readers_end))
    }

    pub(super) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        for capture in &self.running {
            set.wake_on(capture.channel.as_fd(), PollFlags::IN);
        }
    }

    pub(super) fn end_finished(&mut self) {
        for capture in self.running.extract_if(.., Capture::is_finished) {
            capture.end(self.threads);
        }
    }

    pub(super) fn end_all(&mut self) {
        for capture in self.running.drain(..) {
            capture.end(self.threads);
        }
    }
}

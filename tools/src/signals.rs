//! Signals, as a descriptor to wait on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

pub struct Signals(SignalDelivery<UnixStream, SignalOnly>);

impl Signals {
    pub fn catch(signals: &[i32]) -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        SignalDelivery::with_pipe(read, write, SignalOnly, signals).map(Self)
    }

    /// Returns the signals that have come since the last call.
    pub fn take(&mut self) -> Vec<i32> {
        self.0.pending().collect()
    }

    /// Waits for a signal, for one of the `others` to be readable, or for `timeout` to pass. Returns whether the first of the
    /// others is readable.
    pub fn wait(&self, others: &[BorrowedFd<'_>], timeout: Option<Duration>) -> bool {
        let mut watched = vec![PollFd::new(self, PollFlags::IN)];
        watched.extend(others.iter().map(|other| PollFd::new(other, PollFlags::IN)));

        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // Only a signal can make the call fail.
        _ = rustix::event::poll(&mut watched, timeout.as_ref());
        watched.get(1).is_some_and(|other| !other.revents().is_empty())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_read().as_fd()
    }
}

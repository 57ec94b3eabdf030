//! One call of `poll`, whose results are named by tokens.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// The descriptors and the deadline of one wait. `T` is the token by which the caller knows a descriptor.
pub(crate) struct PollSet<'fd, T> {
    descriptors: Vec<PollFd<'fd>>,
    /// The token of each descriptor, or `None` for one that only ends the wait.
    tokens: Vec<Option<T>>,
    deadline: Option<Instant>,
}

impl<'fd, T> PollSet<'fd, T> {
    pub(crate) fn new() -> Self {
        Self { descriptors: Vec::new(), tokens: Vec::new(), deadline: None }
    }

    /// Ends the wait when `descriptor` is ready for `events`, and reports `token`.
    pub(crate) fn watch(&mut self, descriptor: BorrowedFd<'fd>, events: PollFlags, token: T) {
        self.descriptors.push(PollFd::from_borrowed_fd(descriptor, events));
        self.tokens.push(Some(token));
    }

    /// Ends the wait when `descriptor` is ready for `events`, and reports nothing. This suits a source that is checked
    /// after every wait.
    pub(crate) fn wake_on(&mut self, descriptor: BorrowedFd<'fd>, events: PollFlags) {
        self.descriptors.push(PollFd::from_borrowed_fd(descriptor, events));
        self.tokens.push(None);
    }

    /// Ends the wait no later than `deadline`.
    pub(crate) fn wake_by(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// Waits, and returns the tokens of the descriptors that are ready, in the order in which they were added. A signal
    /// also ends the wait.
    pub(crate) fn wait(mut self) -> Result<Vec<T>> {
        let timeout = match self.deadline {
            Some(deadline) => Some(Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?),
            None => None,
        };
        match rustix::event::poll(&mut self.descriptors, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }

        let ready = self.descriptors.iter().zip(self.tokens).filter(|(descriptor, _)| !descriptor.revents().is_empty());
        Ok(ready.filter_map(|(_, token)| token).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_ready_descriptors_that_have_a_token_are_reported() {
        let (idle, _peer) = UnixStream::pair().unwrap();

        let mut set = PollSet::new();
        set.wake_on(idle.as_fd(), PollFlags::OUT);
        set.watch(idle.as_fd(), PollFlags::IN, "readable");
        set.watch(idle.as_fd(), PollFlags::OUT, "writable");
        assert_eq!(set.wait().unwrap(), ["writable"]);
    }

    #[test]
    fn the_earliest_deadline_ends_the_wait() {
        let now = Instant::now();
        let much_later = now + Duration::from_secs(60);

        let mut set = PollSet::<()>::new();
        set.wake_by(now);
        set.wake_by(much_later);
        assert!(set.wait().unwrap().is_empty());
        assert!(Instant::now() < much_later);
    }
}

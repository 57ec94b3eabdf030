//! Noticing that the router has gone or been replaced, and finding the next. Nothing here blocks.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;

use crate::Error;
use crate::attachment::{Attachment, ROUTER_CHECK_INTERVAL};
use crate::handshake::{self, AttachReply, AttachRequest, RETRY_INTERVAL};

/// How often a node looks for the reply of a router that it has asked to attach it.
const REPLY_CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// The node's connection to whichever router is running.
pub(crate) struct Connection {
    request: AttachRequest,
    rejoin_timeout: Duration,
    state: State,
    next_check: Instant,
}

enum State {
    Attached,
    /// The router has gone.
    Detached {
        since: Instant,
        /// The socket to a new router that has been asked and has not replied.
        asked: Option<Arc<OwnedFd>>,
    },
    /// A router has refused or detached the node, for this reason. This state is final.
    Refused(String),
}

impl Connection {
    pub(crate) fn new(request: AttachRequest, rejoin_timeout: Duration) -> Self {
        Self { request, rejoin_timeout, state: State::Attached, next_check: Instant::now() }
    }

    pub(super) fn is_attached(&self) -> bool {
        matches!(self.state, State::Attached)
    }

    /// When [`check`](Self::check) should next be called.
    #[inline]
    pub(super) fn next_check(&self) -> Instant {
        self.next_check
    }

    /// Checks on the router, and returns the next router's reply if that has come. After an error, the next check is due
    /// at once.
    pub(super) fn check(&mut self, attachment: &Attachment, now: Instant) -> Result<Option<AttachReply>, Error> {
        self.next_check = now;
        let outcome = self.poll(attachment, now);
        match &outcome {
            Ok(Some(_)) => self.state = State::Attached,
            Err(Error::Refused(reason)) => self.state = State::Refused(reason.clone()),
            _ => {}
        }

        let reply = outcome?;
        self.next_check += match self.state {
            State::Detached { asked: Some(_), .. } => REPLY_CHECK_INTERVAL,
            State::Detached { asked: None, .. } => RETRY_INTERVAL,
            _ => ROUTER_CHECK_INTERVAL,
        };
        Ok(reply)
    }

    fn poll(&mut self, attachment: &Attachment, now: Instant) -> Result<Option<AttachReply>, Error> {
        loop {
            match &mut self.state {
                State::Refused(reason) => return Err(Error::Refused(reason.clone())),
                State::Attached => match attachment.check_router(RecvFlags::empty()) {
                    Err(Error::RouterGone) => self.state = State::Detached { since: now, asked: None },
                    outcome => return outcome,
                },
                State::Detached { since, asked } => {
                    if let Some(socket) = asked {
                        match handshake::receive(socket, RecvFlags::DONTWAIT) {
                            Ok(None) => {}
                            Err(Error::RouterGone) => *asked = None,
                            outcome => return outcome,
                        }
                    }
                    if now.saturating_duration_since(*since) >= self.rejoin_timeout {
                        *asked = None;
                        return Err(Error::RouterGone);
                    }
                    if asked.is_none() {
                        *asked = self.request.send_again(attachment.welcome());
                    }
                    return Ok(None);
                }
            }
        }
    }
}

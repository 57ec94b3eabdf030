//! Noticing that the router has gone or been replaced, and finding the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Error;
use crate::attachment::{Attachment, ROUTER_CHECK_INTERVAL};
use crate::link::{Call, Door, Grant, say};

/// How often a node looks for a router that has not started.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// How often a node looks for the reply of a router that it has asked to attach it.
const REPLY_CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// How long a node that is not receiving waits for that reply. Its next chance to look may be a long time away.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// The node's connection to whichever router is running.
pub(crate) struct Connection {
    /// A node that has none ends with its router.
    door: Option<Box<dyn Door>>,
    rejoin_timeout: Duration,
    state: State,
    next_check: Instant,
}

enum State {
    Attached,
    /// The router has gone.
    Detached {
        since: Instant,
        /// The call to a new router that has not replied.
        asked: Option<Arc<dyn Call>>,
    },
    /// A router has refused or detached the node, for this reason. This state is final.
    Refused(String),
}

impl Connection {
    pub(crate) fn new(door: Option<Box<dyn Door>>, rejoin_timeout: Duration) -> Self {
        Self { door, rejoin_timeout, state: State::Attached, next_check: Instant::now() }
    }

    pub(super) fn is_attached(&self) -> bool {
        matches!(self.state, State::Attached)
    }

    /// When [`check`](Self::check) should next be called.
    #[inline]
    pub(super) fn next_check(&self) -> Instant {
        self.next_check
    }

    /// Checks on the router without waiting, and returns the next router's reply if that has come. After an error, the
    /// next check is due at once.
    pub(super) fn check(&mut self, attachment: &Attachment, now: Instant) -> Result<Option<Grant>, Error> {
        self.next_check = now;
        let outcome = self.poll(attachment, now);
        match &outcome {
            Ok(Some(_)) => {
                if !self.is_attached() {
                    say(format_args!("attached to a router again"));
                }
                self.state = State::Attached;
            }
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

    /// Checks as [`check`](Self::check) does. If that asks a new router to attach the node, this waits for the reply.
    pub(super) fn check_and_await_reply(&mut self, attachment: &Attachment) -> Result<Option<Grant>, Error> {
        let asked_before = self.asked().cloned();
        let reply = self.check(attachment, Instant::now())?;
        match self.asked() {
            Some(call) if !asked_before.is_some_and(|before| Arc::ptr_eq(&before, call)) => {
                call.wait(REPLY_TIMEOUT);
                self.check(attachment, Instant::now())
            }
            _ => Ok(reply),
        }
    }

    fn asked(&self) -> Option<&Arc<dyn Call>> {
        match &self.state {
            State::Detached { asked, .. } => asked.as_ref(),
            _ => None,
        }
    }

    fn poll(&mut self, attachment: &Attachment, now: Instant) -> Result<Option<Grant>, Error> {
        loop {
            match &mut self.state {
                State::Refused(reason) => return Err(Error::Refused(reason.clone())),
                State::Attached => match attachment.check_router() {
                    Err(Error::RouterGone) => {
                        if let Some(door) = self.door.as_ref().filter(|_| !self.rejoin_timeout.is_zero()) {
                            door.announce_wait();
                        }
                        self.state = State::Detached { since: now, asked: None };
                    }
                    outcome => return outcome,
                },
                State::Detached { since, asked } => {
                    if let Some(call) = asked.take() {
                        match call.clone().answer() {
                            Ok(None) => *asked = Some(call),
                            Err(Error::RouterGone) => {}
                            outcome => return outcome,
                        }
                    }
                    let is_in_time = now.saturating_duration_since(*since) < self.rejoin_timeout;
                    let Some(door) = self.door.as_ref().filter(|_| is_in_time) else {
                        *asked = None;
                        return Err(Error::RouterGone);
                    };
                    if asked.is_none() {
                        *asked = door.call_again(attachment.welcome(), attachment.standing());
                    }
                    return Ok(None);
                }
            }
        }
    }
}

//! Noticing that the router has gone or been replaced, and finding the next. Nothing here blocks.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;

use crate::Error;
use crate::attachment::{Attachment, ROUTER_CHECK};
use crate::handshake::{self, Admission, Application, RETRY};

/// How often a node looks for the answer of a router that it has called.
const ANSWER_CHECK: Duration = Duration::from_millis(2);

pub(crate) struct Tie {
    application: Application,
    patience: Duration,
    state: State,
    /// When [`check`](Self::check) should next be called.
    pub(crate) due: Instant,
}

enum State {
    Attached,
    Away {
        since: Instant,
        /// To a router that has yet to answer.
        call: Option<Arc<OwnedFd>>,
    },
    Refused(String),
}

impl Tie {
    pub(crate) fn new(application: Application, patience: Duration) -> Self {
        Self { application, patience, state: State::Attached, due: Instant::now() }
    }

    pub(crate) fn is_attached(&self) -> bool {
        matches!(self.state, State::Attached)
    }

    /// Returns the next router's welcome, if it has come. After an error the next call is due at once.
    pub(crate) fn check(&mut self, attachment: &Attachment, now: Instant) -> Result<Option<Admission>, Error> {
        self.due = now;
        let admission = self.advance(attachment, now).inspect_err(|error| {
            if let Error::Refused(reason) = error {
                self.state = State::Refused(reason.clone());
            }
        })?;
        if admission.is_some() {
            self.state = State::Attached;
        }
        self.due += match self.state {
            State::Away { call: Some(_), .. } => ANSWER_CHECK,
            State::Away { call: None, .. } => RETRY,
            _ => ROUTER_CHECK,
        };
        Ok(admission)
    }

    fn advance(&mut self, attachment: &Attachment, now: Instant) -> Result<Option<Admission>, Error> {
        loop {
            match &mut self.state {
                State::Refused(reason) => return Err(Error::Refused(reason.clone())),
                State::Attached => match attachment.check_router(RecvFlags::empty()) {
                    Err(Error::RouterGone) => self.state = State::Away { since: now, call: None },
                    outcome => return outcome,
                },
                State::Away { since, call } => {
                    if let Some(connection) = call {
                        match handshake::receive(connection, RecvFlags::DONTWAIT) {
                            Ok(None) => {}
                            Err(Error::RouterGone) => *call = None,
                            outcome => return outcome,
                        }
                    }
                    if now.saturating_duration_since(*since) >= self.patience {
                        *call = None;
                        return Err(Error::RouterGone);
                    }
                    if call.is_none() {
                        *call = self.application.call_again(&attachment.welcome);
                    }
                    return Ok(None);
                }
            }
        }
    }
}

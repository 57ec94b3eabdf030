//! Callers that have connected, and have yet to say what they want.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::PollFlags;

use super::sockets::Role;
use crate::protocol::admin::Request;
use crate::protocol::channel::Channel;
use crate::sys::{Caller, PollSet};

/// How long a caller may take to say what it wants.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How many callers may wait at each socket. The rest stay in its backlog. Each socket has its own count, so that silent
/// callers at the nodes' socket cannot keep an operator out.
const MAX_WAITING: usize = 128;

/// Names a waiting caller. Later callers have higher ones.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallerId(u64);

/// A caller that is ready to be answered.
pub(crate) enum Call {
    /// A node, whose hello can be read.
    Node(Caller),
    Admin(AdminCall),
}

/// An operator's request.
pub(crate) struct AdminCall {
    pub(crate) channel: Channel,
    pub(crate) user: u32,
    /// The request, or why it could not be read.
    pub(crate) request: Result<Request>,
}

#[derive(Default)]
pub(crate) struct WaitingCallers {
    callers: BTreeMap<CallerId, Waiting>,
    next_id: CallerId,
}

struct Waiting {
    connection: Connection,
    deadline: Instant,
}

enum Connection {
    Node(Caller),
    Admin { channel: Channel, user: u32 },
}

impl Connection {
    fn role(&self) -> Role {
        match self {
            Self::Node(_) => Role::Node,
            Self::Admin { .. } => Role::Admin,
        }
    }

    fn socket(&self) -> BorrowedFd<'_> {
        match self {
            Self::Node(caller) => caller.socket.as_fd(),
            Self::Admin { channel, .. } => channel.as_fd(),
        }
    }
}

impl WaitingCallers {
    /// Returns whether another caller may wait at this socket.
    pub(crate) fn has_room(&self, role: Role) -> bool {
        self.callers.values().filter(|waiting| waiting.connection.role() == role).count() < MAX_WAITING
    }

    pub(crate) fn add(&mut self, caller: Caller, role: Role) {
        let connection = match role {
            Role::Node => Connection::Node(caller),
            Role::Admin => Connection::Admin { channel: Channel::new(caller.socket), user: caller.user },
        };
        self.callers.insert(self.next_id, Waiting { connection, deadline: Instant::now() + REQUEST_TIMEOUT });
        self.next_id.0 += 1;
    }

    /// Has `set` report each caller that has sent something, under the token that `token_of` makes for it.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>, token_of: impl Fn(CallerId) -> T) {
        for (&id, waiting) in &self.callers {
            set.watch(waiting.connection.socket(), PollFlags::IN, token_of(id));
            set.wake_by(waiting.deadline);
        }
    }

    /// Takes a caller that has sent something. An operator whose request has not all come goes on waiting.
    pub(crate) fn take(&mut self, id: CallerId) -> Option<Call> {
        let Waiting { connection, deadline } = self.callers.remove(&id)?;
        let (mut channel, user) = match connection {
            Connection::Node(caller) => return Some(Call::Node(caller)),
            Connection::Admin { channel, user } => (channel, user),
        };

        let request = match channel.next_line() {
            Ok(Some(line)) => Request::parse(&line),
            Err(error) => Err(error),
            Ok(None) => {
                self.callers.insert(id, Waiting { connection: Connection::Admin { channel, user }, deadline });
                return None;
            }
        };
        Some(Call::Admin(AdminCall { channel, user, request }))
    }

    /// Hangs up on the callers whose time is over.
    pub(crate) fn drop_overdue(&mut self) {
        let now = Instant::now();
        self.callers.retain(|_, waiting| now < waiting.deadline);
    }
}

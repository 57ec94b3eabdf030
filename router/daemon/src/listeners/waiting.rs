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

/// How many callers may wait at each socket. Each socket has its own count, so that silent callers at the nodes' socket
/// cannot keep an operator out.
const MAX_WAITING: usize = 128;

/// How often an isolated user's callers are answered, once it has used its burst. Each node that comes and goes costs every
/// receive loop a scan of its sessions.
const CALL_INTERVAL: Duration = Duration::from_millis(20);

/// How many of an isolated user's callers are answered without a pause: as many as can have been attached before a crash.
const CALL_BURST: u32 = net64_engine::MAX_NODES as u32;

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
    /// For each isolated user, when its calls so far would all have been answered if there were no burst.
    paced_until: BTreeMap<u32, Instant>,
}

struct Waiting {
    connection: Connection,
    /// When the caller may be answered. Its time-out runs from then.
    turn: Instant,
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

    fn node_user(&self) -> Option<u32> {
        match self {
            Self::Node(caller) => Some(caller.user),
            Self::Admin { .. } => None,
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
    /// Returns whether another caller may wait at this socket. At the nodes' socket, room is made for each.
    pub(crate) fn has_room(&self, role: Role) -> bool {
        role == Role::Node || self.count(role) < MAX_WAITING
    }

    /// Adds a caller. One whose user is not trusted may have to wait for its turn.
    pub(crate) fn add(&mut self, caller: Caller, role: Role, is_trusted: bool) {
        let now = Instant::now();
        let Some(turn) = (if is_trusted { Some(now) } else { self.take_turn(caller.user, now) }) else { return };
        if role == Role::Node && self.count(role) >= MAX_WAITING {
            self.drop_one_of_busiest_user();
        }
        let connection = match role {
            Role::Node => Connection::Node(caller),
            Role::Admin => Connection::Admin { channel: Channel::new(caller.socket.into_trusted()), user: caller.user },
        };
        self.callers.insert(self.next_id, Waiting { connection, turn });
        self.next_id.0 += 1;
    }

    fn count(&self, role: Role) -> usize {
        self.callers.values().filter(|waiting| waiting.connection.role() == role).count()
    }

    /// Returns when a user's next caller may be answered, or `None` if too many are ahead of it.
    fn take_turn(&mut self, user: u32, now: Instant) -> Option<Instant> {
        let paced_until = self.paced_until.entry(user).or_insert(now);
        let wait = paced_until.saturating_duration_since(now).saturating_sub(CALL_INTERVAL * CALL_BURST);
        if wait > CALL_INTERVAL * MAX_WAITING as u32 {
            return None;
        }
        *paced_until = now.max(*paced_until) + CALL_INTERVAL;
        Some(now + wait)
    }

    /// Hangs up on the oldest node of the user who has the most waiting. A node that is hung up on calls again.
    fn drop_one_of_busiest_user(&mut self) {
        let mut by_user = BTreeMap::<u32, Vec<CallerId>>::new();
        for (&id, waiting) in &self.callers {
            if let Some(user) = waiting.connection.node_user() {
                by_user.entry(user).or_default().push(id);
            }
        }
        if let Some(oldest) = by_user.values().max_by_key(|ids| ids.len()).and_then(|ids| ids.first()) {
            self.callers.remove(oldest);
        }
    }

    /// Has `set` report each caller that has sent something, under the token that `token_of` makes for it.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>, token_of: impl Fn(CallerId) -> T) {
        let now = Instant::now();
        for (&id, waiting) in &self.callers {
            if now < waiting.turn {
                set.wake_by(waiting.turn);
                continue;
            }
            set.watch(waiting.connection.socket(), PollFlags::IN, token_of(id));
            set.wake_by(waiting.turn + REQUEST_TIMEOUT);
        }
    }

    /// Takes a caller that has sent something. An operator whose request has not all come goes on waiting.
    pub(crate) fn take(&mut self, id: CallerId) -> Option<Call> {
        let Waiting { connection, turn } = self.callers.remove(&id)?;
        let (mut channel, user) = match connection {
            Connection::Node(caller) => return Some(Call::Node(caller)),
            Connection::Admin { channel, user } => (channel, user),
        };

        let request = match channel.next_line() {
            Ok(Some(line)) => Request::parse(&line),
            Err(error) => Err(error),
            Ok(None) => {
                self.callers.insert(id, Waiting { connection: Connection::Admin { channel, user }, turn });
                return None;
            }
        };
        Some(Call::Admin(AdminCall { channel, user, request }))
    }

    /// Hangs up on the callers whose time is over.
    pub(crate) fn drop_overdue(&mut self) {
        let now = Instant::now();
        self.callers.retain(|_, waiting| now < waiting.turn + REQUEST_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn node_of(user: u32) -> Caller {
        Caller { socket: OwnedFd::from(UnixStream::pair().unwrap().0).into(), pid: 0, user }
    }

    #[test]
    fn a_crowd_of_one_users_callers_displaces_only_its_own() {
        let mut waiting = WaitingCallers::default();
        for user in [1].into_iter().chain([2; 2 * MAX_WAITING]).chain([3]) {
            assert!(waiting.has_room(Role::Node));
            waiting.add(node_of(user), Role::Node, true);
        }
        let users: Vec<_> = waiting.callers.values().filter_map(|caller| caller.connection.node_user()).collect();
        assert_eq!(users, [&[1][..], &[2; MAX_WAITING - 2], &[3]].concat());
    }

    #[test]
    fn after_a_burst_a_user_waits_for_its_turns_and_the_others_do_not() {
        let mut waiting = WaitingCallers::default();
        let now = Instant::now();
        for _ in 0..=CALL_BURST {
            assert_eq!(waiting.take_turn(1, now), Some(now));
        }
        assert_eq!(waiting.take_turn(1, now), Some(now + CALL_INTERVAL));
        assert_eq!((0..1000).filter_map(|_| waiting.take_turn(1, now)).count(), MAX_WAITING - 1);
        assert_eq!(waiting.take_turn(2, now), Some(now));

        let later = now + Duration::from_secs(10);
        assert_eq!(waiting.take_turn(1, later), Some(later));
    }
}

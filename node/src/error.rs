//! What can go wrong.

use std::io;
use std::path::PathBuf;

/// Why a node could not attach, or is attached no longer.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No router answered within [`Builder::timeout`](crate::Builder::timeout).
    #[error(
        "no router answers at {searched}: start one with `net64 router`, set NET64_CONTROL to its path, or set \
         NET64_STANDALONE=1 to do without"
    )]
    #[non_exhaustive]
    NoRouter {
        /// The paths that were tried.
        searched: String,
    },
    /// This user may not connect to the router's socket at the path that was named.
    #[error("this user may not use the router at {}: start it with `--allow-user`", path.display())]
    #[non_exhaustive]
    NotAllowed {
        /// The path of the socket.
        path: PathBuf,
    },
    /// The router would not attach this node, or has detached it, for the reason given.
    #[error("the router refused this node: {0}")]
    Refused(String),
    /// The router is of an earlier release than this SDK, and lacks something that the SDK relies on.
    #[error(
        "the router is older than this node's SDK: upgrade the router (it speaks revision {router} of the node protocol, \
         and the node needs revision {node})"
    )]
    #[non_exhaustive]
    RouterTooOld {
        /// The router's revision of the node protocol.
        router: u32,
        /// The SDK's revision of the node protocol.
        node: u32,
    },
    /// The router has exited, and no other came within [`Builder::rejoin_timeout`](crate::Builder::rejoin_timeout).
    #[error("the router has exited")]
    RouterGone,
    /// A setting of the [`Builder`](crate::Builder) cannot be honoured.
    #[error("{0}")]
    Setting(String),
    /// The router, or something that wrote over this process's memory, broke the protocol.
    #[error("the router's {0} makes no sense: check that this process does not write to memory that is not its own")]
    Protocol(&'static str),
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The outbox refused a call. No call of the SDK returns this variant. It exists so that one function of yours can
    /// use `?` on both an [`Error`](enum@Error) and a [`SendError`].
    #[error(transparent)]
    Send(#[from] SendError),
}

impl Error {
    /// For `map_err`: wraps the error of a system call that was meant to do `action`.
    pub(crate) fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into() }
    }

    pub(crate) fn ring(cause: shm_ring::Error) -> Self {
        Self::system("open the router's rings")(io::Error::other(cause))
    }
}

/// What a node says when it begins to wait for its first router.
#[doc(hidden)]
pub fn waiting_for_router(searched: &str) -> String {
    format!(
        "waiting for `net64 router` at {searched}\n\
         Start one, or run this node under `net64 run`. To serve on ordinary sockets instead, set NET64_STANDALONE=1"
    )
}

/// `Debug` prints the message that `Display` does, because `main` prints an error that it returns with `Debug`.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::NoRouter { .. } => io::ErrorKind::NotFound,
            Error::NotAllowed { .. } => io::ErrorKind::PermissionDenied,
            Error::Refused(_) => io::ErrorKind::ConnectionRefused,
            Error::RouterTooOld { .. } => io::ErrorKind::Unsupported,
            Error::RouterGone => io::ErrorKind::BrokenPipe,
            Error::Setting(_) => io::ErrorKind::InvalidInput,
            Error::Protocol(_) => io::ErrorKind::InvalidData,
            Error::System { cause, .. } => cause.kind(),
            Error::Send(SendError::Full | SendError::Stalled) => io::ErrorKind::WouldBlock,
            Error::Send(SendError::NoRoute) => io::ErrorKind::NetworkUnreachable,
            Error::Send(SendError::NotAccepted) => io::ErrorKind::PermissionDenied,
            Error::Send(SendError::TooLarge { .. } | SendError::BadAddress) => io::ErrorKind::InvalidInput,
            Error::Send(_) => io::ErrorKind::NotConnected,
        };
        Self::new(kind, error)
    }
}

/// Why the [`Outbox`](crate::Outbox) refused a call. Nothing was sent, and nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// There is no room at the moment: the router has stopped taking datagrams, the recipient has too many unread
    /// messages, too many hand-offs are under way, or the node claims too many keys. Flush, and try again later.
    #[error("the outbox is full, because the router or the recipient is behind: flush it and try later")]
    Full,
    /// The session is pending, so it can be sent only three times as much as it has sent, and cannot be handed off.
    /// [Accept](crate::Outbox::accept) it once its client has proved to be real.
    #[error("a pending session can be sent only three times what it has sent: call `accept` once its client is proven")]
    NotAccepted,
    /// The session is not one of this node's open sessions.
    #[error("the session has closed")]
    Closed,
    /// The payload is longer than [`Outbox::max_payload`](crate::Outbox::max_payload), or than the length that was
    /// given to [`Outbox::send_with`](crate::Outbox::send_with). On a [`Socket`](crate::Socket) that may not fragment, the
    /// limit is what the path carries.
    #[error("a payload of {len} bytes is over the limit of {max}")]
    #[non_exhaustive]
    TooLarge {
        /// The payload's length.
        len: usize,
        /// The limit.
        max: usize,
    },
    /// The session is in a hand-off. It has been offered to this node and not yet accepted, or this node has already
    /// given its state, or a hand-off of it has already begun.
    #[error("the session is being handed off")]
    InHandOff,
    /// [`Outbox::hand_off`](crate::Outbox::hand_off) was called before the session's
    /// [`Event::Fenced`](crate::Event::Fenced), or was called twice.
    #[error("the session is not fenced: call `begin_hand_off`, and give its state once after `Event::Fenced`")]
    NotFenced,
    /// The node has left, or never existed. For a hand-off, this also means that it is not another node of this one's
    /// pool. A [standalone](crate::Builder::standalone) node knows of no other.
    #[error(
        "there is no such node; for a hand-off it must be another one on this port, and a standalone node has none"
    )]
    NoSuchNode,
    /// The node that was to take a session has left its events unread for the router's `--stall-timeout`. The session is
    /// still yours. Try again later, or try another node.
    #[error("that node has stopped reading its events: keep the session, and try again later")]
    Stalled,
    /// None of the router's addresses has a route to the peer. Only a [`Socket`](crate::Socket) finds this out at the call.
    #[error(
        "there is no route to that address from those that the router serves: see `ip route get`, and its `--listen`"
    )]
    NoRoute,
    /// The address is an unspecified one, or its port is zero. Or the source is a group, is of the other family, or has
    /// a port that is not this node's.
    #[error(
        "nothing can be sent to an unspecified address or port 0, or from a group, the other IP family or another's port"
    )]
    BadAddress,
    /// There is no router at the moment. The node attaches to the next one by itself. If it cannot, a receive call of the
    /// [`Inbox`](crate::Inbox) says why.
    #[error("this node is not attached to a router")]
    Detached,
    /// The call is about a key, and this node is [unlisted](crate::Builder::unlisted).
    #[error("an unlisted node can neither claim nor watch keys")]
    NoCluster,
}

impl SendError {
    /// Fails if `len` is over `max`.
    #[inline]
    pub(crate) fn check_length(len: usize, max: usize) -> Result<(), Self> {
        if len > max { Err(Self::TooLarge { len, max }) } else { Ok(()) }
    }
}

//! Write a game server that runs behind the Net64 router.
//!
//! A *node* is an ordinary process that needs no privileges. It attaches to the router, which owns the network, and
//! gets an [`Inbox`] of events and an [`Outbox`] for its replies. It reads each payload where the NIC put it, and writes
//! each reply where the NIC will read it.
//!
//! This server lets players join, and sends each of them the number of the tick 60 times a second:
//!
//! ```no_run
//! use net64_node::{Event, Node, PerSession, Ticks};
//!
//! let (mut inbox, mut out) = Node::builder().port(7777).cookies().attach()?;
//! let mut players = PerSession::new();
//! let mut ticks = Ticks::per_second(60);
//! loop {
//!     for event in &inbox.recv_until(ticks.due())? {
//!         players.remove_ended(&event);
//!         if let Event::Packet { session, payload: [b'!', name @ ..], .. } = event {
//!             out.accept(session)?;
//!             players.insert(session, name.to_vec());
//!         }
//!     }
//!     if let Some(tick) = ticks.take() {
//!         // If the router has stopped this update is lost, and the next one replaces it.
//!         _ = out.broadcast(players.sessions(), &tick.to_le_bytes());
//!     }
//!     out.flush();
//! }
//! # Ok::<(), net64_node::Error>(())
//! ```
//!
//! # Sessions
//!
//! Each client address is a [`Session`]. A new session is *pending*. Its address may be forged, so it can be sent only
//! three times as much as it has sent, and it expires within seconds. Call [`Outbox::accept`] once your handshake has
//! shown that the client is real. With [`Builder::cookies`], the router has done that already.
//!
//! # Where to go next
//!
//! - To port a loop that is written for a `UdpSocket`, start with [`Socket`].
//! - The nodes of a sharded world can [send messages](Outbox::send_message) to each other, and
//!   [hand sessions off](Outbox::begin_hand_off).
//! - [`Rooms`] keeps each match on one node of a pool, and moves it to another with its players.
//! - With `net64-cluster`, the same calls reach nodes on other hosts.
//! - A [standalone](Builder::standalone) node needs no router, and runs on Windows and macOS too.
//!
//! # When the router restarts
//!
//! A node outlives its router, and you need do nothing about it. It attaches to the next router at its next receive or
//! send. After a crash or an upgrade, the node's sessions go on as they were.

#![warn(missing_docs)]

// What the inbox and the outbox both stand on.
mod addresses;
mod areas;
mod attachment;
mod clock;
mod commands;
mod error;
mod event;
mod link;
mod losses;
mod packet_info;
mod peer_counters;
mod phase;
mod roster;
#[cfg_attr(not(target_os = "linux"), path = "plain_routes.rs")]
mod routes;
mod sessions;

// Sending through this host's router, and by way of that to other hosts.
mod relay;
mod send;

// The public types.
mod builder;
mod inbox;
mod outbox;
mod pinning;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod preload;
mod socket;

// What most games need.
mod per_session;
mod rooms;
mod ticks;

pub use builder::{Builder, Node};
pub use clock::Arrival;
#[doc(hidden)]
pub use error::waiting_for_router;
pub use error::{Error, SendError};
pub use event::{CloseReason, Event, NodeId, Session, StayReason, UnreachableReason};
use inbox::OwnedDescriptor;
pub use inbox::{Batch, Events, Inbox};
pub use losses::{Drops, Losses};
#[doc(hidden)]
pub use outbox::gateway;
pub use outbox::{Outbox, WithTos};
pub use packet_info::PacketInfo;
pub use per_session::PerSession;
pub use rooms::{Room, Rooms};
pub use roster::{NodeInfo, NodeState};
pub use shm_ring::WaitStrategy;
pub use socket::{Received, Socket};
pub use ticks::Ticks;

/// The client's side of [`Builder::cookies`]. If `datagram` is a server's challenge, this returns the answer to send back.
///
/// A challenge has 16 bytes and starts with `NET64CK?`. Its answer is the same, with `!` for `?`. That is all that a client in
/// another language needs.
///
/// ```no_run
/// # let socket = std::net::UdpSocket::bind("[::]:0")?;
/// # let mut buffer = [0; 1500];
/// let len = socket.recv(&mut buffer)?;
/// match net64_node::answer_challenge(&buffer[..len]) {
///     Some(answer) => _ = socket.send(&answer)?,
///     None => { /* The datagram is the game's. */ }
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn answer_challenge(datagram: &[u8]) -> Option<[u8; 16]> {
    net64_abi::cookie::answer(datagram)
}

// A game engine may keep any of these as a resource that its threads share.
const _: fn() = || {
    fn can_be_shared<T: Send + Sync>() {}
    can_be_shared::<(Inbox, Outbox, Socket, Rooms<()>)>();
};

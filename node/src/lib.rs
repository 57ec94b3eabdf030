//! Write a game server that runs behind the Net64 router.
//!
//! A *node* is an ordinary process that needs no privileges. It attaches to the router, which owns the network, and
//! gets an [`Inbox`] of events and an [`Outbox`] for its replies. It reads each payload where the NIC put it, and writes
//! each reply where the NIC will read it.
//!
//! This server lets players join, and sends each of them the number of the tick 60 times a second:
//!
//! ```no_run
//! use std::time::{Duration, Instant};
//!
//! use net64_node::{Event, Node};
//!
//! let (mut inbox, mut out) = Node::builder().port(7777).attach()?;
//! let mut players = Vec::new();
//! let mut next_tick = Instant::now();
//! for tick in 0_u64.. {
//!     // Receive at least once a tick, so that a server that is running late still hears its players.
//!     loop {
//!         for event in &inbox.recv_until(next_tick)? {
//!             match event {
//!                 Event::Packet { session, payload: b"join", .. } if !players.contains(&session) => {
//!                     out.accept(session)?;
//!                     players.push(session);
//!                 }
//!                 Event::Closed { session, .. } => players.retain(|&player| player != session),
//!                 _ => {}
//!             }
//!         }
//!         if Instant::now() >= next_tick {
//!             break;
//!         }
//!     }
//!     for &player in &players {
//!         // If the router has stopped this update is lost, and the next one replaces it.
//!         _ = out.send(player, &tick.to_le_bytes());
//!     }
//!     out.flush();
//!     next_tick += Duration::from_secs(1) / 60;
//! }
//! # Ok::<(), net64_node::Error>(())
//! ```
//!
//! # Sessions
//!
//! Each client address is a [`Session`]. A new session is *pending*. Its address may be forged, so it can be sent only
//! three times as much as it has sent, and it expires within seconds. Call [`Outbox::accept`] once your handshake has
//! shown that the client is real.
//!
//! # Where to go next
//!
//! - To port a loop that is written for a `UdpSocket`, start with [`Socket`].
//! - The nodes of a sharded world can [send messages](Outbox::send_message) to each other, and
//!   [hand sessions off](Outbox::begin_hand_off).
//! - With `net64-cluster`, the same calls reach nodes on other hosts, and nodes can [claim keys](Outbox::claim_key).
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
mod handshake;
mod losses;
mod packet_info;
mod peer_counters;
mod phase;
mod roster;
mod routes;
mod sessions;

// Sending through this host's router, and by way of that to other hosts.
mod relay;
mod send;

// The public types.
mod builder;
mod inbox;
mod outbox;
#[doc(hidden)]
pub mod preload;
mod socket;

pub use builder::{Builder, Node};
pub use clock::Arrival;
pub use error::{Error, SendError};
pub use event::{CloseReason, Event, NodeId, Session, StayReason, UnreachableReason};
pub use inbox::{Batch, Events, Inbox};
pub use losses::{Drops, Losses};
#[doc(hidden)]
pub use outbox::gateway;
pub use outbox::{Outbox, WithTos};
pub use packet_info::PacketInfo;
pub use roster::NodeInfo;
pub use shm_ring::WaitStrategy;
pub use socket::{Received, Socket};

// A game engine may keep any of these as a resource that its threads share.
const _: fn() = || {
    fn can_be_shared<T: Send + Sync>() {}
    can_be_shared::<(Inbox, Outbox, Socket)>();
};

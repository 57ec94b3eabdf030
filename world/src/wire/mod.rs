//! The packets between a client and its shard.
//!
//! ```text
//! client                                   shard
//!   Hello: its token ---------------------->       these three have fixed sizes,
//!   <------------------------- Challenge: a salt   and the shard keeps nothing until the third
//!   Proof: the token and the salt --------->
//!   <-------------------------------------- Wait   for each repeat of the proof, while the store is deciding
//!   <---------------------------------- Snapshot   20 a second, or fewer on a slow link
//!   Controls ------------------------------>       20 a second
//!   <-------------------------------- Disconnect   if it is turned away
//! ```

pub(crate) mod bits;
mod channel;
pub mod delta;
mod login;
mod packets;
pub mod seal;

pub use channel::{Channel, Segment};
pub use login::{Handshake, Name, Secret, Ticket, Token};
pub use packets::{
    Ack, Command, Controls, DisconnectReason, Echo, INVENTORY_SIZE, InputRun, Inventory, Notice, REACH,
    REPEATED_INPUTS, Refusal, ShardLoad, SnapshotHeader, Welcome,
};

/// The longest datagram, which is short enough never to be fragmented.
pub const MAX_DATAGRAM: usize = 1200;

/// The bytes that IPv4 and UDP add to each datagram.
pub const IP_AND_UDP_BYTES: usize = 28;

/// Each side sends a packet once in this many ticks.
pub const TICKS_PER_PACKET: i32 = 3;

/// Each side gives the other up after this many ticks of silence. For a shard, that goes only for a login.
pub const SILENCE_TIMEOUT: u32 = 4 * crate::sim::Tick::RATE;

/// A client knows of at most this many entities, each in a *slot* of its view.
pub const SLOTS: usize = 64;

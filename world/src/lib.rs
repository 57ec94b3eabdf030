//! A planet that several Net64 nodes simulate together, on the public SDK alone.
//!
//! | module | job |
//! |---|---|
//! | [`space`] | Where things are, which shard owns that place, and what is near |
//! | [`sim`] | How things move. The server and the client both run it |
//! | [`wire`] | The packets between a client and its shard |
//! | [`messages`] | The messages between nodes |
//! | [`shard`] | The game server's node. Start reading at [`shard::Shard`] |
//! | [`store`] | The node that saves the world in a database |
//! | [`client`] | The game client, for people and for bots |
//! | [`view`] | Drawing the world in a terminal |
//!
//! The caller passes the time in and moves the packets, so tests can play whole worlds in simulated time.
//!
//! **Internal.** This crate is here to be read and copied. Anything in it may change in any release.

mod bit_set;
pub mod client;
pub mod messages;
pub mod shard;
pub mod sim;
pub mod space;
pub mod store;
pub mod view;
pub mod wire;

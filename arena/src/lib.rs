//! A small game on Net64, in which the players of each room race for a coin. `docs/arena.md` walks through it.

pub mod client;
pub mod game;
pub mod server;

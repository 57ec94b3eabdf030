//! The kit of the end-to-end tests: the shipped programs, and the networks, clients and nodes around them.
//!
//! **Internal.** It is for tests, and panics when something goes wrong.
//!
//! A test picks a [`Setup`], starts a [`TestRouter`] in a [`Sandbox`], and talks to it through a [`Client`]. The node
//! is `net64 echo`, a [`TestNode`] in the test's own process, or a [`ScriptedNode`] that can be killed.

#![warn(missing_docs)]

mod client;
mod events;
pub mod guest;
mod players;
mod processes;
pub mod programs;
mod router;
mod sandbox;
mod scripted_node;
mod setup;
mod test_node;
mod tos;
mod waiting;

pub use client::{Client, random_bytes, recv_from};
pub use events::{SessionEvent, events, open_session};
pub use players::Players;
pub use processes::{assert_fails_saying, freeze, kill, run_on, succeed};
pub use router::{TestRouter, drops};
pub use sandbox::Sandbox;
pub use scripted_node::{Answer, Fault, ScriptedNode};
pub use setup::Setup;
pub use test_node::{NodeEvent, TestNode};
pub use tos::{recv_with_tos, set_tos};
pub use waiting::{SetOnDrop, TEST_TIMEOUT, until};

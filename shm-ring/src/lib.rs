//! A bounded, lock-free ring of `u32` values in shared memory, for any number of producers and consumers in any number
//! of Linux processes.
//!
//! - A participant that is killed or stopped at any instruction blocks nobody else, and nothing is delivered twice.
//! - Pushes and pops allocate nothing, and make no system call while nobody sleeps.
//! - A peer that overwrites the memory can spoil the values, but cannot make a call panic, hang or touch memory outside
//!   the ring.
//!
//! A value is usually the index of a buffer in the same [`Segment`], so that the payload is never copied. Whatever a
//! producer wrote before a push is visible to the consumer that pops the value.
//!
//! ```
//! use shm_ring::{Options, Ring, Segment};
//! use std::time::Duration;
//!
//! # let name = &format!("shm-ring-doc-{}", std::process::id());
//! // In one process:
//! let mut producer = Ring::create(name, Options::new(1024))?.producer()?;
//! producer.push(7)?;
//!
//! // In another, which knows only the name:
//! let mut consumer = Ring::open(name)?.consumer()?;
//! Segment::unlink(name)?;
//! assert_eq!(consumer.pop_timeout(Duration::from_secs(1))?, Some(7));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! To put several rings and buffers in one segment, use [`Ring::create_in`]. To sleep on several rings at once, or in
//! `epoll`, use a [`Signal`].

#![warn(missing_docs)]

mod adaptive;
mod claim;
mod consumer;
mod error;
mod layout;
mod options;
mod producer;
mod ring;
mod signal;
mod slots;
mod waiter;

// The models replace the operating system and the atomics, and run every other module as it ships.
#[cfg(not(all(test, loom)))]
mod os;
#[cfg(all(test, loom))]
use models::os;
#[cfg(all(test, loom))]
mod models;

pub use consumer::Consumer;
pub use error::{Corrupt, Error, PushError};
pub use options::Options;
pub use os::Segment;
pub use producer::Producer;
pub use ring::Ring;
pub use signal::Signal;
pub use waiter::{Interruption, WaitStrategy, Waiter};

/// How many times one call tries again after it loses a race. With fewer, ordinary contention reads as "busy". With
/// more, a peer that overwrites the memory holds its victim for longer.
const RETRIES: u32 = 64;

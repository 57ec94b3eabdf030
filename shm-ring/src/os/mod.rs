//! All that the crate needs from the kernel and the processor.

pub(crate) mod futex;
mod mapping;
mod named;
mod segment;

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub(crate) use mapping::View;
pub use segment::Segment;

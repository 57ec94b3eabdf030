//! All that the crate needs from the kernel and the processor.

#[cfg(target_arch = "x86_64")]
pub(crate) mod cpu;
#[cfg(not(target_arch = "x86_64"))]
#[path = "plain_cpu.rs"]
pub(crate) mod cpu;
#[cfg(target_os = "linux")]
mod files;
#[cfg(target_os = "linux")]
pub(crate) mod futex;
#[cfg(not(target_os = "linux"))]
#[path = "parking.rs"]
pub(crate) mod futex;
mod mapping;
#[cfg(target_os = "linux")]
mod named;
mod segment;

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub(crate) use mapping::View;
pub use segment::Segment;

/// The 64-bit words in a cache line. Only speed depends on it.
pub(crate) const WORDS_PER_LINE: usize = 8;

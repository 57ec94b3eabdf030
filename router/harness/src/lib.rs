//! A router with no kernel: the engine, its loops, and stand-ins for all around them.
//!
//! **Internal.** It is for tests, and panics on anything that a test should not meet.

mod backend;
mod node;
mod packets;
mod receive_loop;
mod route;
mod router;
mod xdp_program;

pub use backend::RecordingBackend;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;
pub use node::{Event, Node};
pub use packets::{Client, Headers, INTERFACE, PORT, ROUTER_MAC, Reply, fix_checksums};
pub use receive_loop::Loop;
pub use route::{Route, ShownFrame};
pub use router::{IDLE_TIMEOUT, NOTICE_QUOTA, PENDING_QUOTA, PENDING_TIMEOUT, QUOTA, Router, SWEEP, Settings, TICK};
pub use xdp_program::{Standing, XdpProgram};

/// A copy of some bytes of the frame memory.
pub fn bytes_at(memory: Memory<'_>, span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.len as usize];
    memory.read_bytes(span.offset, &mut bytes).expect("the span lies in the memory");
    bytes
}

pub fn random_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// Runs a property once for each seed. The last seed that a failed test prints is the one that failed.
pub fn for_seeds(seeds: u64, mut property: impl FnMut(&mut fastrand::Rng)) {
    for seed in 0..seeds {
        println!("seed {seed}");
        property(&mut fastrand::Rng::with_seed(seed));
    }
}

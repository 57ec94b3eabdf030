//! The engine, its frames, and the one loop that borrows both, as a value that can move between threads.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use net64_abi::memory::Memory;
use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES};
use net64_engine::{Egress, Engine, ExternalMemory, Ingress, Layout, Policy, session_file_words};
use shm_ring::Segment;

use crate::io::{Io, MakeIo};

/// What the loop borrows.
struct Resources {
    engine: Engine,
    /// The engine's frames, and behind them a join area for each slot.
    frames: Segment,
    session_file: Arc<Box<[AtomicU64]>>,
}

/// The router's one receive loop, its TX worker, and their network.
pub(crate) struct Loop<'a> {
    pub(crate) ingress: Ingress<'a>,
    pub(crate) egress: Egress<'a>,
    pub(crate) io: Box<dyn Io + 'a>,
}

self_cell::self_cell! {
    struct LoopCell {
        owner: Resources,
        #[not_covariant]
        dependent: Loop,
    }
}

pub(crate) struct Core(LoopCell);

// SAFETY: only the views of the frame memory are not `Send`. All of them are inside, so they move together.
unsafe impl Send for Core {}

struct SharedWords(Arc<Box<[AtomicU64]>>);

impl AsRef<[AtomicU64]> for SharedWords {
    fn as_ref(&self) -> &[AtomicU64] {
        &self.0
    }
}

impl Core {
    pub(crate) fn new(layout: Layout, policy: Policy, make_io: &MakeIo) -> io::Result<Self> {
        let session_file = Arc::new(bytemuck::zeroed_slice_box(session_file_words(&layout, &policy)));
        let external = ExternalMemory { guard: None, session_file: Some(Box::new(SharedWords(session_file.clone()))) };
        let engine = Engine::new(layout, policy, external).map_err(io::Error::other)?;
        let frames = Segment::private(join_area(&layout, layout.max_nodes).start).map_err(io::Error::other)?;

        let cell =
            LoopCell::try_new(Resources { engine, frames, session_file }, |Resources { engine, frames, .. }| {
                let base = NonNull::new(frames.as_ptr()).expect("a mapping is never at address zero");
                // SAFETY: the segment is longer than this, and outlives the loop. The nodes keep to the rings' protocol, as they
                // do in other processes: each touches only frames that the loop has lent to it, or has finished with.
                let memory = unsafe { Memory::from_raw(base, layout.frame_memory_bytes()) };
                Ok(Loop { ingress: engine.ingress(0, memory)?, egress: engine.egress(0, memory), io: make_io(memory) })
            });
        cell.map(Self).map_err(io::Error::other::<shm_ring::Error>)
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.borrow_owner().engine
    }

    pub(crate) fn frames(&self) -> &Segment {
        &self.0.borrow_owner().frames
    }

    /// What a router leaves behind when it crashes.
    pub(crate) fn session_file(&self) -> Vec<u8> {
        self.0.borrow_owner().session_file.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
    }

    pub(crate) fn with_loop<T>(&mut self, work: impl FnOnce(&mut Loop<'_>) -> T) -> T {
        self.0.with_dependent_mut(|_, the_loop| work(the_loop))
    }
}

/// Where in the frames a slot's node joins the parts of large packets. There is room for all that it can be lent.
pub(crate) fn join_area(layout: &Layout, slot: u16) -> std::ops::Range<usize> {
    let len = (layout.node_packets() * FRAME_BYTES + 2 * LARGE_BYTES) as usize;
    let start = layout.frame_memory_bytes() as usize + usize::from(slot) * len;
    start..start + len
}

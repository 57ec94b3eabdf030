//! The engine, its frames, and the one loop that borrows both, as a value that can move between threads.

#![allow(unsafe_code)]

use net64_attach::umem::Umem;
use net64_engine::{Egress, Engine, Ingress};

/// What the loop borrows.
struct Resources {
    engine: Engine,
    umem: Umem,
}

/// The router's one receive loop, and its TX worker.
pub(crate) struct Loop<'a> {
    pub(crate) ingress: Ingress<'a>,
    pub(crate) egress: Egress<'a>,
}

self_cell::self_cell! {
    struct LoopCell {
        owner: Resources,
        #[not_covariant]
        dependent: Loop,
    }
}

pub(crate) struct Core(LoopCell);

// SAFETY: only the views of the frame memory are not `Send`. All of them are inside, with the memory itself, or borrow
// this value, so they move together.
unsafe impl Send for Core {}
// SAFETY: a shared reference reaches only the engine, which is `Sync`.
unsafe impl Sync for Core {}

impl Core {
    pub(crate) fn new(engine: Engine, umem: Umem) -> Result<Self, shm_ring::Error> {
        let cell = LoopCell::try_new(Resources { engine, umem }, |Resources { engine, umem }| {
            Ok(Loop { ingress: engine.ingress(0, umem.memory())?, egress: engine.egress(0, umem.memory()) })
        });
        cell.map(Self)
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.borrow_owner().engine
    }

    /// The engine and the frames. This takes `&mut self` because only one thread at a time may reach the frames.
    pub(crate) fn parts(&mut self) -> (&Engine, &Umem) {
        let Resources { engine, umem } = self.0.borrow_owner();
        (engine, umem)
    }

    pub(crate) fn with_loop<T>(&mut self, work: impl FnOnce(&Umem, &mut Loop<'_>) -> T) -> T {
        self.0.with_dependent_mut(|resources, the_loop| work(&resources.umem, the_loop))
    }
}

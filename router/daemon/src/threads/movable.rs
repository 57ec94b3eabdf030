//! The one place where views of the frame memory cross to another thread.

#![allow(unsafe_code)]

use super::worker::Worker;

/// A worker on its way from the control thread, which builds it, to the thread that will run it.
pub(super) struct MovableWorker<'a>(Worker<'a>);

// SAFETY: a worker is not `Send` only because it holds views of the frame memory, and pointers that move with it. In the
// receive area no two threads touch the same bytes at once: the control thread touches none, a receive loop only the
// buffers of its own pool, which pass between loops through rings, and a TX worker only its own copy frames. A node can
// make two threads meet in its send area, which is the exception that `Memory::from_raw` allows.
// An io_uring receiver's share of the `Umem` is one more view: the loop only makes a `Memory` from it, which changes
// nothing in the `Umem`, and the shares are counted atomically.
unsafe impl Send for MovableWorker<'_> {}

impl<'a> MovableWorker<'a> {
    pub(super) fn new(worker: Worker<'a>) -> Self {
        Self(worker)
    }

    pub(super) fn into_worker(self) -> Worker<'a> {
        self.0
    }
}

//! The one place where views of the frame memory cross to another thread.

#![allow(unsafe_code)]

use super::worker::Worker;

/// A worker on its way from the control thread, which builds it, to the thread that will run it.
pub(super) struct SendWorker<'a>(Worker<'a>);

// SAFETY: a worker is not `Send` only because it holds views of the frame memory, and pointers that move with it. The
// threads never touch the same bytes at once. The control thread touches none. A receive loop touches only the buffers
// of its own pool, which pass between loops through rings, and reads its lanes' commands. A TX worker touches only its
// own copy frames, and the entries that it has taken from its own outboxes. If a node names the same bytes of its send
// area on two lanes, only those bytes are garbled, which it could do itself: nothing in them is trusted or read twice.
unsafe impl Send for SendWorker<'_> {}

impl<'a> SendWorker<'a> {
    pub(super) fn new(worker: Worker<'a>) -> Self {
        Self(worker)
    }

    pub(super) fn into_worker(self) -> Worker<'a> {
        self.0
    }
}

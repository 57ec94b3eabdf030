//! The events from one receive call.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::events::{Cursor, EventReader};
use super::receiver::Receiver;
use super::sharing::Taken;
use crate::{Error, Event};

/// The events from one receive call. Iterate over a reference to it: `for event in &batch`.
///
/// You may stop part of the way through. The next receive call then returns the events that no iterator has reached.
/// Only a batch over which you never began to iterate is discarded.
///
/// The events' payloads are borrowed from the router's frames, and dropping the batch gives those frames back. So copy
/// any payload that you need for longer. The compiler enforces this:
///
/// ```compile_fail,E0505
/// # use net64_node::{Event, Node};
/// # let (mut inbox, _) = Node::builder().attach().unwrap();
/// let batch = inbox.recv().unwrap();
/// let Some(Event::Packet { payload, .. }) = batch.iter().next() else { return };
/// drop(batch);
/// println!("{payload:?}");
/// ```
#[must_use = "dropping a batch that was never iterated over discards its events"]
pub struct Batch<'a> {
    receiver: Taken<'a>,
    progress: Progress,
}

impl<'a> Batch<'a> {
    /// Wraps whatever batch `take_batch` has the receiver take.
    #[inline]
    pub(super) fn receive(
        mut receiver: Taken<'a>,
        take_batch: impl FnOnce(&mut Receiver) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        take_batch(&mut receiver)?;
        Ok(Self { receiver, progress: Progress::default() })
    }
}

impl Batch<'_> {
    /// Iterates over the events, in order. Only two kinds of event are ever left out:
    ///
    /// - those of a session that the node has [closed](crate::Outbox::close), even if it did so earlier in this batch;
    /// - a packet that has waited for longer than the router's `--stale-after` by the time that the iterator reaches it.
    ///   Unless the operator has set that, this happens only while packets keep coming faster than the node handles them.
    #[inline]
    pub fn iter(&self) -> Events<'_> {
        let reader = self.receiver.events();
        self.progress.reach(reader.cursor());
        Events { reader, progress: &self.progress }
    }

    /// Whether the receive call returned without having received anything.
    pub fn is_empty(&self) -> bool {
        !self.receiver.has_batch()
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        match self.progress.furthest() {
            Some(cursor) => self.receiver.read_to(cursor),
            None => self.receiver.release(),
        }
    }
}

impl<'a> fmt::Debug for Batch<'a> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("is_empty", &self.is_empty()).finish_non_exhaustive()
    }
}

impl<'b> IntoIterator for &'b Batch<'_> {
    type Item = Event<'b>;
    type IntoIter = Events<'b>;

    #[inline]
    fn into_iter(self) -> Events<'b> {
        self.iter()
    }
}

/// How far the iterators over a batch have got. It is zero before there is one, and then one more than the
/// [rank](Cursor::to_rank) of the furthest.
#[derive(Default)]
struct Progress(AtomicUsize);

impl Progress {
    /// Records where an iterator is. This is no atomic maximum, which would slow every event. So if iterators on two
    /// threads race here, an event may come again in the next batch.
    #[inline(always)]
    fn reach(&self, cursor: Cursor) {
        if cursor.to_rank() >= self.0.load(Relaxed) {
            self.0.store(cursor.to_rank() + 1, Relaxed);
        }
    }

    #[inline]
    fn furthest(&self) -> Option<Cursor> {
        self.0.load(Relaxed).checked_sub(1).map(Cursor::from_rank)
    }
}

/// The iterator over the events of a [`Batch`].
#[derive(Clone)]
pub struct Events<'b> {
    reader: EventReader<'b>,
    progress: &'b Progress,
}

impl<'b> Iterator for Events<'b> {
    type Item = Event<'b>;

    #[inline(always)]
    fn next(&mut self) -> Option<Event<'b>> {
        let event = self.reader.next();
        self.progress.reach(self.reader.cursor());
        event
    }
}

impl fmt::Debug for Events<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.reader.clone()).finish()
    }
}

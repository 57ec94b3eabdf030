//! How the outbox stands in for an inbox that nobody reads.
//!
//! Only the [`Receiver`] can move a node to another router, so a node that only sends would be left behind. The inbox
//! therefore has the receiver only from a receive call until its batch is dropped. In between the receiver lies in a
//! slot. The outbox takes it from there for a moment, if no batch has been read lately.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use super::receiver::Receiver;
use crate::clock::coarse_now;

/// The outbox stands in once the inbox has not been read for this long. With a shorter time it would make system calls
/// for nodes that read on every tick. With a longer one it could miss a whole restart of the router.
const UNREAD_AFTER_NS: u64 = 50_000_000;

/// The least time between two of the outbox's checks on the router.
const CHECK_INTERVAL_NS: u64 = 10_000_000;

/// How often the inbox looks whether the outbox has put the receiver back.
const RETURN_POLL_INTERVAL: Duration = Duration::from_micros(20);

struct Slot {
    receiver: AtomicCell<Option<Box<Receiver>>>,
    /// When the inbox last put the receiver back, on the coarse clock.
    read_at: AtomicU64,
    is_inbox_dropped: AtomicBool,
}

impl Slot {
    #[inline]
    fn take_when_there(&self) -> Box<Receiver> {
        loop {
            match self.receiver.take() {
                Some(receiver) => return receiver,
                None => std::thread::sleep(RETURN_POLL_INTERVAL),
            }
        }
    }
}

pub(super) fn share(receiver: Receiver) -> (InboxShare, OutboxShare) {
    let slot = Arc::new(Slot {
        receiver: AtomicCell::new(Some(Box::new(receiver))),
        read_at: AtomicU64::new(0),
        is_inbox_dropped: AtomicBool::new(false),
    });
    (InboxShare { slot: slot.clone(), taken: None }, OutboxShare { slot, next_check: 0, has_sent_first: false })
}

/// The inbox's way to the receiver.
pub(super) struct InboxShare {
    slot: Arc<Slot>,
    /// The receiver, while there is a [`Taken`]. It is kept here so that leaking a batch does not lose it.
    taken: Option<Box<Receiver>>,
}

impl InboxShare {
    #[inline]
    pub(super) fn take(&mut self) -> Taken<'_> {
        if self.taken.is_none() {
            self.taken = Some(self.slot.take_when_there());
        }
        Taken(self)
    }

    /// Asks the receiver something. This does not count as reading the inbox.
    pub(super) fn inspect<T>(&self, ask: impl FnOnce(&Receiver) -> T) -> T {
        if let Some(receiver) = &self.taken {
            return ask(receiver);
        }
        let receiver = self.slot.take_when_there();
        let answer = ask(&receiver);
        self.slot.receiver.store(Some(receiver));
        answer
    }
}

impl Drop for InboxShare {
    fn drop(&mut self) {
        if let Some(receiver) = self.taken.take() {
            self.slot.receiver.store(Some(receiver));
        }
        self.slot.is_inbox_dropped.store(true, Relaxed);
    }
}

/// The receiver, while the inbox has it. Dropping this puts it back in the slot.
pub(super) struct Taken<'a>(&'a mut InboxShare);

impl Deref for Taken<'_> {
    type Target = Receiver;

    #[inline]
    fn deref(&self) -> &Receiver {
        self.0.taken.as_ref().expect("only dropping a `Taken` puts the receiver back")
    }
}

impl DerefMut for Taken<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Receiver {
        self.0.taken.as_mut().expect("only dropping a `Taken` puts the receiver back")
    }
}

impl Drop for Taken<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.slot.read_at.store(coarse_now(), Relaxed);
        self.0.slot.receiver.store(self.0.taken.take());
    }
}

/// The inbox has had the receiver for a long time. It may be waiting for events, or holding a batch.
pub(crate) struct InboxBusy;

/// The outbox's way to the receiver.
pub(crate) struct OutboxShare {
    slot: Arc<Slot>,
    /// On the coarse clock.
    next_check: u64,
    has_sent_first: bool,
}

impl OutboxShare {
    /// Records a first send. The router reports its outcome in the inbox, and so needs room there.
    pub(crate) fn note_first_send(&mut self) {
        self.has_sent_first = true;
    }

    /// Does what a receive call would do for the outbox, unless there has lately been one. It moves the node to the next
    /// router, and makes room for the outcomes of first sends. The events that are in the way are saved for the inbox.
    pub(crate) fn stand_in(&mut self) -> Result<(), InboxBusy> {
        let now = coarse_now();
        if now < self.next_check {
            return Ok(());
        }
        self.next_check = now + CHECK_INTERVAL_NS;
        if now.saturating_sub(self.slot.read_at.load(Relaxed)) < UNREAD_AFTER_NS {
            return Ok(());
        }
        let mut receiver = self.slot.receiver.take().ok_or(InboxBusy)?;

        let has_inbox = !self.slot.is_inbox_dropped.load(Relaxed);
        let mut outcome = receiver.follow_router_now(&mut |_| has_inbox);
        if std::mem::take(&mut self.has_sent_first) && outcome.is_ok() && receiver.should_make_room() {
            outcome = receiver.save_events(&mut |_| has_inbox);
        }
        if let Err(error) = outcome {
            receiver.fail_later(error);
        }
        self.slot.receiver.store(Some(receiver));
        Ok(())
    }
}

//! What a datagram does when there is no room for it.
//!
//! A send on a kernel socket takes as long as the kernel needs for the datagram, so no loop of sends can outrun the
//! kernel. A node can outrun its router. It then waits for the router to catch up, which takes about as long as those
//! sends would have taken.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use net64_abi::command::Command;
use net64_abi::lane;

use super::ring::SendRing;
use super::{Payload, SendLanes};
use crate::SendError;
use crate::attachment::ROUTER_CHECK_INTERVAL;

/// The router does not say when it has made room. Sleeping, and not spinning, leaves it the core if the two share one.
const RETRY_INTERVAL: Duration = Duration::from_micros(50);

/// A longer sleep means that this thread was not let run, and the router may not have been either.
const LONGEST_COUNTED_SLEEP: Duration = Duration::from_millis(5);

/// How long sends go on succeeding once a takeover has been noticed. The old router sends replies for one more second, and
/// noticing can take part of that second.
const REPLACED_ROUTER_LIFETIME: Duration = Duration::from_millis(750);

impl SendLanes {
    /// Queues a command that sends a datagram, and waits for room if it must.
    pub(crate) fn queue_datagram_command(
        &mut self,
        lane: usize,
        command: Command,
        payload: Payload<'_>,
    ) -> Result<(), SendError> {
        self.with_room(self.command_ring(lane), |lanes| lanes.try_queue_command(lane, command, payload).then_some(()))
    }

    /// Repeats an attempt to find a datagram room in `ring`, for as long as waiting may help. An attempt must flush
    /// before it fails.
    #[inline]
    pub(super) fn with_room<T>(
        &mut self,
        ring: usize,
        mut attempt: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, SendError> {
        let mut waited = Duration::ZERO;
        loop {
            if let Some(found) = attempt(self) {
                return Ok(found);
            }
            if !self.wait_for_router(ring, &mut waited) {
                return Err(self.refuse_datagram());
            }
        }
    }

    /// Sleeps for a moment and returns true, unless the router is not going to make room in `ring` in time. `waited` is
    /// how long the datagram has waited so far.
    #[cold]
    fn wait_for_router(&mut self, ring: usize, waited: &mut Duration) -> bool {
        // A ring that has held up one datagram in vain must not hold up each of the next.
        let is_stuck = self.rings_that_make_room(ring).any(|ring| ring.is_stuck());
        let has_work = self.rings_that_make_room(ring).any(|ring| !ring.is_idle());
        if is_stuck || !has_work || self.has_router_ended() {
            return false;
        }

        let timeout_ns = self.attachment.word(lane::SEND_TIMEOUT).map_or(0, |word| word.load(Relaxed));
        if *waited >= Duration::from_nanos(timeout_ns) {
            self.rings_that_make_room(ring).for_each(SendRing::mark_stuck);
            return false;
        }
        let start = Instant::now();
        std::thread::sleep(RETRY_INTERVAL);
        *waited += start.elapsed().min(LONGEST_COUNTED_SLEEP);
        true
    }

    /// The ring itself, and every outbox, because all rings share the frames. Other rings of commands are left out: those
    /// may be waiting for another node, and not for the router.
    fn rings_that_make_room(&mut self, ring: usize) -> impl Iterator<Item = &mut SendRing> {
        let outboxes = self.lane_count();
        let rings = self.rings.iter_mut().enumerate();
        rings.filter(move |&(number, _)| number < outboxes || number == ring).map(|(_, ring)| ring)
    }

    /// The error for a datagram that has found no room. Unless the router has gone, the datagram is counted.
    #[cold]
    pub(crate) fn refuse_datagram(&mut self) -> SendError {
        if self.has_router_ended() {
            return SendError::Detached;
        }
        if let Some(refused) = self.attachment.word(lane::REFUSED_SENDS) {
            refused.fetch_add(1, Relaxed);
        }
        SendError::Full
    }

    /// Whether the router has gone, which also makes the lanes fill.
    fn has_router_ended(&mut self) -> bool {
        self.watch_router();
        self.attachment.has_ended()
    }

    /// Marks the attachment as ended if its router has gone, without the inbox's help. It looks only now and then.
    pub(crate) fn watch_router(&mut self) {
        let now = Instant::now();
        if now < self.next_router_check {
            return;
        }
        self.next_router_check = now + ROUTER_CHECK_INTERVAL;
        if self.attachment.link().has_ended() {
            self.attachment.end();
        }

        // After a takeover the connection is the next router's, and says nothing of this one.
        self.replaced_at = self.attachment.is_check_requested().then(|| self.replaced_at.unwrap_or(now));
        if self.replaced_at.is_some_and(|replaced_at| now >= replaced_at + REPLACED_ROUTER_LIFETIME) {
            self.attachment.end();
        }
    }
}

//! A queue of reserved buffers that is linked through the buffers themselves, so that it has no capacity to size.
//!
//! Each buffer starts with the link to the next. Nodes cannot write the receive area, and every record starts later in
//! its buffer than the link ends.

use bytemuck::{Pod, Zeroable};

use super::quota::Reservation;
use crate::ingress::frame_pool::FramePool;
use crate::layout::NodeSlot;

#[derive(Default)]
pub(crate) struct ReservationQueue {
    ends: Option<QueueEnds>,
}

#[derive(Clone, Copy)]
struct QueueEnds {
    first: QueueLink,
    /// The start of the last buffer.
    last_start: u32,
}

/// A [`Reservation`] in a form that can be stored in a buffer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QueueLink {
    record: u32,
    payer: NodeSlot,
    padding: u16,
}

impl QueueLink {
    fn to(reservation: Reservation) -> Self {
        Self { record: reservation.buffer().record(), payer: reservation.payer(), padding: 0 }
    }
}

impl ReservationQueue {
    pub(crate) fn is_empty(&self) -> bool {
        self.ends.is_none()
    }

    pub(crate) fn push_back(&mut self, frame_pool: &FramePool<'_>, reservation: Reservation) {
        let start = reservation.buffer().start();
        let link = QueueLink::to(reservation);
        match &mut self.ends {
            Some(ends) => {
                frame_pool.write(ends.last_start, link);
                ends.last_start = start;
            }
            None => self.ends = Some(QueueEnds { first: link, last_start: start }),
        }
    }

    /// Puts back a reservation that was just popped.
    pub(crate) fn push_front(&mut self, frame_pool: &FramePool<'_>, reservation: Reservation) {
        let Some(ends) = &mut self.ends else { return self.push_back(frame_pool, reservation) };
        frame_pool.write(reservation.buffer().start(), ends.first);
        ends.first = QueueLink::to(reservation);
    }

    pub(crate) fn pop_front(&mut self, frame_pool: &FramePool<'_>) -> Option<Reservation> {
        let QueueEnds { first, last_start } = self.ends.take()?;
        let buffer = frame_pool.buffer_at(first.record);
        if buffer.start() != last_start {
            self.ends = Some(QueueEnds { first: frame_pool.read(buffer.start()), last_start });
        }
        Some(Reservation::from_parts(buffer, first.payer))
    }
}

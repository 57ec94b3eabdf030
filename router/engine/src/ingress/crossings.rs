//! Keeps a flow on one loop, whichever queue or socket its packets arrive on.
//!
//! A session lives on the loop that got its first packet. The NIC sends the rest there too, so crossing to another
//! loop is rare: fragments that come by the companion socket, say, or a change of the NIC's hash.

use std::sync::atomic::{AtomicU16, Ordering};

use shm_ring::Ring;

use crate::Layout;
use crate::engine::private_ring;
use crate::layout::{FORWARDED_FRAMES, FORWARDED_LARGE_BUFFERS};

/// More buckets mean fewer flows that cross only because they share one with a flow of another loop.
const BUCKETS_PER_SESSION: usize = 8;

const COUNT_BITS: u32 = 10;
const COUNT_MASK: u16 = (1 << COUNT_BITS) - 1;
const _: () = assert!(net64_abi::control::MAX_LANES <= 1 << (u16::BITS - COUNT_BITS));

/// What loops share in order to pass packets between them.
pub(crate) struct Crossings {
    /// By flow hash: the loop that has sessions in this bucket, and how many. Zero means none. A loop claims an empty
    /// bucket by compare-and-swap, and until it is empty again only that loop writes it. With one loop there are none.
    homes: Box<[AtomicU16]>,
    /// For each loop, the packets that others have passed to it.
    pub(super) forwarded: Vec<Ring>,
    /// A loop keeps the frame of a packet that it is passed, and puts an empty one here for the loop that is short.
    pub(super) spare_frames: Ring,
    /// The same for large buffers.
    pub(super) spare_large_buffers: Ring,
}

/// Where a flow belongs that has no session on the asking loop.
pub(super) enum Home {
    /// On the asking loop, which must [`leave`](Crossings::leave) when the session is gone or was not opened.
    Here,
    Elsewhere(u8),
    /// Its bucket can count no more.
    Full,
}

impl Crossings {
    pub(crate) fn new(layout: &Layout) -> Result<Self, shm_ring::Error> {
        let others = layout.loops - 1;
        let buckets = (layout.max_sessions as usize * BUCKETS_PER_SESSION).next_power_of_two();
        let in_transit = |each: u32| private_ring(if others == 0 { 0 } else { layout.loops * each });
        Ok(Self {
            homes: bytemuck::zeroed_slice_box(if others == 0 { 0 } else { buckets }),
            forwarded: (0..layout.loops)
                .map(|_| in_transit(FORWARDED_FRAMES + FORWARDED_LARGE_BUFFERS))
                .collect::<Result<_, _>>()?,
            spare_frames: in_transit(FORWARDED_FRAMES)?,
            spare_large_buffers: in_transit(FORWARDED_LARGE_BUFFERS)?,
        })
    }

    /// Claims a place for the flow on loop `asking`, unless another loop has its bucket.
    pub(super) fn enter(&self, hash: u32, asking: u8) -> Home {
        let Some(bucket) = self.bucket(hash) else { return Home::Here };
        let ours = u16::from(asking) << COUNT_BITS;
        let entered = bucket.fetch_update(Ordering::AcqRel, Ordering::Acquire, |seen| match seen {
            0 => Some(ours | 1),
            _ if seen & !COUNT_MASK == ours && seen & COUNT_MASK < COUNT_MASK => Some(seen + 1),
            _ => None,
        });
        match entered {
            Ok(_) => Home::Here,
            Err(seen) if seen & !COUNT_MASK == ours => Home::Full,
            Err(seen) => Home::Elsewhere((seen >> COUNT_BITS) as u8),
        }
    }

    pub(super) fn leave(&self, hash: u32) {
        if let Some(bucket) = self.bucket(hash) {
            let seen = bucket.load(Ordering::Relaxed);
            bucket.store(if seen & COUNT_MASK == 1 { 0 } else { seen - 1 }, Ordering::Release);
        }
    }

    fn bucket(&self, hash: u32) -> Option<&AtomicU16> {
        self.homes.get(hash as usize & self.homes.len().wrapping_sub(1))
    }
}

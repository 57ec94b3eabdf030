//! Keeps a flow on one loop, whichever queue or socket its packets arrive on.
//!
//! A session lives on the loop that got its first packet, which is called its *home*. The NIC sends the later packets
//! there too, so a packet seldom has to be forwarded: when fragments come by the companion socket, say, or when the
//! NIC's hash changes.

use std::sync::atomic::{AtomicU16, Ordering};

use shm_ring::Ring;

use crate::layout::{FORWARDED_FRAMES, FORWARDED_LARGE_BUFFERS, Layout};
use crate::private_ring::private_ring;

/// More buckets mean fewer flows that are forwarded only because they share a bucket with a flow of another loop.
const BUCKETS_PER_SESSION: usize = 8;

/// A bucket has its count of sessions in this many low bits, and its loop above them.
const COUNT_BITS: u32 = 10;
const COUNT_MASK: u16 = (1 << COUNT_BITS) - 1;
const _: () = assert!(net64_abi::control::MAX_LANES <= 1 << (u16::BITS - COUNT_BITS));

/// What loops share in order to pass packets between them. With one loop it is all empty.
pub(crate) struct LoopLinks {
    /// By flow hash: the loop that has sessions in this bucket, and how many. Zero means none. A loop claims an empty
    /// bucket by compare-and-swap, and until the bucket is empty again only that loop writes it.
    homes: Box<[AtomicU16]>,
    forwarded: Vec<Ring>,
    spare_frames: Ring,
    spare_large_buffers: Ring,
}

/// Where a flow belongs that has no session on the asking loop.
pub(crate) enum Home {
    /// On the asking loop, which must call [`LoopLinks::leave`] when the session is gone or could not be opened.
    Here,
    /// On this other loop.
    Elsewhere(u8),
    /// Nowhere, because the flow's bucket can count no more sessions.
    Full,
}

impl LoopLinks {
    pub(crate) fn new(layout: &Layout) -> Result<Self, shm_ring::Error> {
        let has_several_loops = layout.loops > 1;
        let buckets = (layout.max_sessions as usize * BUCKETS_PER_SESSION).next_power_of_two();
        let ring = |for_each_loop: u32| private_ring(if has_several_loops { layout.loops * for_each_loop } else { 0 });
        let forwarded = (0..layout.loops).map(|_| ring(FORWARDED_FRAMES + FORWARDED_LARGE_BUFFERS));
        Ok(Self {
            homes: bytemuck::zeroed_slice_box(if has_several_loops { buckets } else { 0 }),
            forwarded: forwarded.collect::<Result<_, _>>()?,
            spare_frames: ring(FORWARDED_FRAMES)?,
            spare_large_buffers: ring(FORWARDED_LARGE_BUFFERS)?,
        })
    }

    /// For each loop, the ring of packets that others have forwarded to it.
    pub(crate) fn forwarded(&self) -> &[Ring] {
        &self.forwarded
    }

    /// A loop keeps the frame of a forwarded packet, and puts an empty one in this ring for the loop that is short.
    pub(crate) fn spare_frames(&self) -> &Ring {
        &self.spare_frames
    }

    /// The ring by which loops pay each other back for large buffers.
    pub(crate) fn spare_large_buffers(&self) -> &Ring {
        &self.spare_large_buffers
    }

    /// Counts a new session of loop `asking` in the flow's bucket, unless another loop has that bucket.
    pub(crate) fn enter(&self, hash: u32, asking: u8) -> Home {
        let Some(bucket) = self.bucket(hash) else { return Home::Here };
        let own_loop = u16::from(asking) << COUNT_BITS;
        let is_own = |value: u16| value & !COUNT_MASK == own_loop;
        let entered = bucket.fetch_update(Ordering::AcqRel, Ordering::Acquire, |value| match value {
            0 => Some(own_loop | 1),
            _ if is_own(value) && value & COUNT_MASK < COUNT_MASK => Some(value + 1),
            _ => None,
        });
        match entered {
            Ok(_) => Home::Here,
            Err(value) if is_own(value) => Home::Full,
            Err(value) => Home::Elsewhere((value >> COUNT_BITS) as u8),
        }
    }

    /// Undoes one [`enter`](Self::enter) that returned [`Home::Here`].
    pub(crate) fn leave(&self, hash: u32) {
        if let Some(bucket) = self.bucket(hash) {
            let value = bucket.load(Ordering::Relaxed);
            let was_last = value & COUNT_MASK == 1;
            bucket.store(if was_last { 0 } else { value - 1 }, Ordering::Release);
        }
    }

    fn bucket(&self, hash: u32) -> Option<&AtomicU16> {
        self.homes.get(hash as usize & self.homes.len().wrapping_sub(1))
    }
}

//! The rings that an AF_XDP socket shares with the kernel. Each has one producer and one consumer, whose indices run
//! freely and wrap at 2^32.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};
use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};

/// An entry of the RX and TX rings: the kernel's `xdp_desc`. The other two rings hold bare offsets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    pub offset: u64,
    pub len: u32,
    pub options: u32,
}

impl Descriptor {
    /// Returns where a received packet starts. The kernel gives the frame in the low 48 bits, and the offset within the
    /// frame above them.
    #[inline]
    pub fn packet_address(self) -> u32 {
        (self.offset as u32).wrapping_add((self.offset >> 48) as u32)
    }
}

/// One mapped ring of `T`.
pub struct Ring<T> {
    mapping: MmapRaw,
    producer_at: usize,
    consumer_at: usize,
    flags_at: usize,
    entries_at: usize,
    mask: u32,
    entry: PhantomData<T>,
}

impl<T: Pod> Ring<T> {
    /// Maps the ring that the kernel keeps at `page_offset`. It must have been given `len` entries, a power of two.
    pub fn map(socket: BorrowedFd<'_>, page_offset: u64, at: XdpRingOffset, len: u32) -> io::Result<Self> {
        let flags = at.flags.ok_or(io::ErrorKind::Unsupported)?;
        let words_fit = [at.producer, at.consumer, flags].iter().all(|word| word % 4 == 0 && word + 4 <= at.desc);
        if !words_fit || !at.desc.is_multiple_of(align_of::<T>() as u64) || !len.is_power_of_two() {
            return Err(io::ErrorKind::InvalidData.into());
        }

        let bytes = at.desc as usize + len as usize * size_of::<T>();
        Ok(Self {
            mapping: MmapOptions::new().offset(page_offset).len(bytes).populate().map_raw(&socket)?,
            producer_at: at.producer as usize,
            consumer_at: at.consumer as usize,
            flags_at: flags as usize,
            entries_at: at.desc as usize,
            mask: len - 1,
            entry: PhantomData,
        })
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU32 {
        // SAFETY: `map` checked that each word is aligned and inside the mapping, which outlives the borrow.
        unsafe { AtomicU32::from_ptr(self.mapping.as_mut_ptr().wrapping_add(at).cast()) }
    }

    #[inline]
    fn entries(&self) -> *mut T {
        self.mapping.as_mut_ptr().wrapping_add(self.entries_at).cast()
    }
}

/// Our end of a ring that the kernel consumes.
pub struct Producer<T> {
    ring: Ring<T>,
    next: u32,
}

impl<T: Pod> Producer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        Self { ring, next: 0 }
    }

    /// Returns how many entries the kernel has taken in all, modulo 2^32.
    #[inline]
    pub fn taken(&self) -> u32 {
        self.ring.word(self.ring.consumer_at).load(Ordering::Acquire)
    }

    /// Returns how many entries the kernel has not yet taken.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.next.wrapping_sub(self.taken())
    }

    /// Publishes as many of `entries` as fit, and returns how many that was.
    #[inline]
    pub fn push(&mut self, entries: impl Iterator<Item = T>) -> u32 {
        let base = self.ring.entries();
        let mask = self.ring.mask;
        let first = self.next;
        let mut next = first;
        for entry in entries.take((mask + 1).saturating_sub(self.waiting()) as usize) {
            // SAFETY: a masked index is inside the mapping, and the kernel has finished with this slot.
            unsafe { base.wrapping_add((next & mask) as usize).write(entry) };
            next = next.wrapping_add(1);
        }

        self.next = next;
        self.ring.word(self.ring.producer_at).store(next, Ordering::Release);
        next.wrapping_sub(first)
    }

    /// Whether the kernel will ignore this ring until a system call tells it to look.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.ring.word(self.ring.flags_at).load(Ordering::Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }
}

impl Producer<u64> {
    /// Changes an entry that has been published, counting back from the newest as 1, and returns what it was. The
    /// kernel may have read it already.
    #[inline]
    pub fn replace(&mut self, age: u32, new: u64) -> u64 {
        let entry = self.ring.entries().wrapping_add((self.next.wrapping_sub(age) & self.ring.mask) as usize);
        // SAFETY: a masked index is inside the mapping, and `map` checked the alignment. The kernel only reads this
        // ring, with one load for an entry.
        let entry = unsafe { AtomicU64::from_ptr(entry) };
        let old = entry.load(Ordering::Relaxed);
        entry.store(new, Ordering::Release);
        old
    }
}

/// Our end of a ring that the kernel produces.
pub struct Consumer<T> {
    ring: Ring<T>,
    next: u32,
}

impl<T: Pod> Consumer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        Self { ring, next: 0 }
    }

    /// Returns how many entries the kernel has published and we have not taken.
    #[inline]
    pub fn waiting(&self) -> u32 {
        self.ring.word(self.ring.producer_at).load(Ordering::Acquire).wrapping_sub(self.next)
    }

    /// Passes up to `limit` entries to `take`, and returns how many there were.
    #[inline]
    pub fn pop(&mut self, limit: u32, mut take: impl FnMut(T)) -> u32 {
        self.pop_runs(limit, |run| run.iter().for_each(|&entry| take(entry)))
    }

    /// Passes up to `limit` entries to `take`, in two runs if they wrap, and returns how many there were.
    #[inline]
    pub fn pop_runs(&mut self, limit: u32, mut take: impl FnMut(&[T])) -> u32 {
        let count = self.waiting().min(limit).min(self.ring.mask + 1);
        let mut left = count;
        while left > 0 {
            let start = self.next & self.ring.mask;
            let len = left.min(self.ring.mask + 1 - start);
            let first = self.ring.entries().wrapping_add(start as usize);
            // SAFETY: these slots are inside the mapping. The kernel has published them, and leaves them alone until the
            // store below.
            let run = unsafe { std::slice::from_raw_parts(first, len as usize) };
            // Another core may have written these, and fetching the lines together costs little more than one.
            for entry in run.iter().step_by(64 / size_of::<T>()) {
                net64_abi::memory::prefetch(entry);
            }
            take(run);
            left -= len;
            self.next = self.next.wrapping_add(len);
            self.ring.word(self.ring.consumer_at).store(self.next, Ordering::Release);
        }
        count
    }
}

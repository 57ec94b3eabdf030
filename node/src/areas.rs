//! The frame areas, as a node maps them.

#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

#[cfg(target_os = "linux")]
pub(crate) use files::{keep_from_children, map};
use net64_abi::memory::prefetch;
use shm_ring::Segment;

/// Some bytes of a mapping.
struct Area {
    start: *mut u8,
    len: usize,
}

// SAFETY: an area is only an address. Each use of its bytes says why no other thread touches them.
unsafe impl Send for Area {}
// SAFETY: as above.
unsafe impl Sync for Area {}

impl Area {
    /// A pointer to the `len` bytes at `offset`, if they are all within the area.
    #[inline]
    fn start_of(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.len).then(|| self.start.wrapping_add(offset))
    }
}

/// Both areas, and what keeps them mapped.
struct Mappings {
    receive: Area,
    /// Where the *join area* starts in `receive`, which ends with it. It is private memory behind the router's frames, in
    /// which the inbox joins the parts of large packets. An entry can thus point at a joined packet as it does at any other.
    join_start: usize,
    send: Area,
    _owner: Box<dyn Send + Sync + UnwindSafe + RefUnwindSafe>,
}

impl Mappings {
    fn into_areas(self) -> (ReceiveArea, SendArea) {
        let mappings = Arc::new(self);
        (ReceiveArea(mappings.clone()), SendArea(mappings))
    }
}

/// Finds a node's areas in the `frames` of a router in the same process, which start with the receive area.
pub(crate) fn within(frames: Segment, send: Range<usize>, join: Range<usize>) -> (ReceiveArea, SendArea) {
    assert!(send.end <= join.start && join.end <= frames.len());
    let receive = Area { start: frames.as_ptr(), len: join.end };
    let send = Area { start: frames.as_ptr().wrapping_add(send.start), len: send.len() };
    Mappings { receive, join_start: join.start, send, _owner: Box::new(frames) }.into_areas()
}

/// The areas of a router process. Their files are sealed, so they cannot shrink while they are mapped.
#[cfg(target_os = "linux")]
mod files {
    use std::io;
    use std::os::fd::OwnedFd;

    use memmap2::{MmapOptions, MmapRaw};
    use net64_abi::HUGE_PAGE_BYTES;
    use net64_abi::control::Welcome;
    use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES};
    use rustix::mm::{Advice, MapFlags, ProtFlags};
    use shm_ring::Segment;

    use super::{Area, Mappings, ReceiveArea, SendArea};

    /// Maps the receive area read-only, with a join area, and the send area writable.
    pub(crate) fn map(receive: &OwnedFd, send: &OwnedFd, welcome: &Welcome) -> io::Result<(ReceiveArea, SendArea)> {
        // Only the send area is populated. A node sees a small part of the receive area, and page tables for all of it
        // would slow both its start and the return of its frames when it dies.
        let (receive, join_start) = map_receive_area(receive, join_bytes(welcome))?;
        let send = MmapOptions::new().populate().map_raw(send)?;
        let area = |mapping: &MmapRaw| Area { start: mapping.as_mut_ptr(), len: mapping.len() };
        // Unmapping the send area tells the router that every frame may be used again, so it is dropped last.
        Ok(Mappings { receive: area(&receive), join_start, send: area(&send), _owner: Box::new((receive, send)) }
            .into_areas())
    }

    /// The most bytes that the joined packets of one batch can take: a frame for each entry that the inboxes have room for,
    /// and on each lane a packet whose first parts came in the batch before.
    fn join_bytes(welcome: &Welcome) -> usize {
        // An inbox ring ends where its lane's outbox starts.
        let most_entries = welcome.outbox_offset as usize / size_of::<u32>();
        welcome.lanes as usize * (most_entries * FRAME_BYTES as usize + LARGE_BYTES as usize)
    }

    /// Maps a file read-only, at the start of a whole number of huge pages. At least `spare_bytes` of writable zeros follow
    /// it, which cost nothing until they are written. Returns the mapping, and where those start.
    fn map_receive_area(file: &OwnedFd, spare_bytes: usize) -> io::Result<(MmapRaw, usize)> {
        let len = rustix::fs::fstat(file)?.st_size as usize;
        let spare_start = len.next_multiple_of(HUGE_PAGE_BYTES);
        let whole_len = spare_start + spare_bytes.next_multiple_of(HUGE_PAGE_BYTES);
        let range = MmapRaw::from(MmapOptions::new().len(whole_len).no_reserve_swap().map_anon()?);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only pages of `range`, which nothing uses yet and which unmaps them when dropped.
        unsafe { rustix::mm::mmap(range.as_mut_ptr().cast(), len, ProtFlags::READ, flags, file, 0) }?;
        Ok((range, spare_start))
    }

    /// Leaves a node's memory out of any child of `fork`, which would otherwise keep the router from taking it back.
    pub(crate) fn keep_from_children(areas: &ReceiveArea, segment: &Segment) -> io::Result<()> {
        let Mappings { receive, send, .. } = &*areas.0;
        for &Area { start, len } in [receive, send, &Area { start: segment.as_ptr(), len: segment.len() }] {
            // SAFETY: this changes nothing in this process. Only a preloaded node calls it, and a child forgets such a node
            // without touching its memory.
            unsafe { rustix::mm::madvise(start.cast(), len, Advice::LinuxDontFork) }?;
        }
        Ok(())
    }
}

/// The frames in which the router receives, for all nodes.
pub(crate) struct ReceiveArea(Arc<Mappings>);

impl ReceiveArea {
    /// Borrows bytes of a frame that the router has lent to the inbox, or of a packet that the inbox has joined.
    ///
    /// The borrow must end before the inbox releases that frame. Callers ensure this by borrowing the inbox, because a
    /// release needs it mutably.
    #[inline]
    pub(crate) fn lent(&self, offset: usize, len: usize) -> Option<&[u8]> {
        let start = self.0.receive.start_of(offset, len)?;
        // SAFETY: the bytes are mapped for as long as `self` lives. No node can write them, and neither the router nor
        // the kernel touches a frame while it is lent. A joined packet is not written again before its release.
        Some(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// Copies `bytes` to this position in the join area, and returns their offset in the receive area.
    ///
    /// Only the inbox may call this, as it takes a batch, and only for a place that no entry of that batch points at.
    pub(crate) fn write_joined(&self, position: usize, bytes: &[u8]) -> Option<usize> {
        let offset = self.0.join_start.checked_add(position)?;
        let start = self.0.receive.start_of(offset, bytes.len())?;
        // SAFETY: the place is mapped, and lies past the frames, so it is writable and this process's own. Nothing borrows
        // it: the inbox is borrowed mutably while it takes a batch, and nothing else reads the area.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(offset)
    }

    /// Asks the cache for the record at `offset`, and for the start of the payload behind it.
    #[inline]
    pub(crate) fn prefetch(&self, offset: u32) {
        let record = self.0.receive.start.cast_const().wrapping_add(offset as usize);
        prefetch(record);
        prefetch(record.wrapping_add(64));
    }
}

/// This node's send frames. There is one such handle for each mapping.
pub(crate) struct SendArea(Arc<Mappings>);

impl SendArea {
    pub(crate) fn len(&self) -> usize {
        self.0.send.len
    }

    /// Borrows bytes that the outbox has reserved.
    #[inline]
    pub(crate) fn reserved(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        let start = self.0.send.start_of(offset, len)?;
        // SAFETY: the bytes are mapped writable for as long as `self` lives, and this handle is the only way to them
        // in this process. The router touches bytes only between their push to the outbox and their completion.
        Some(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    /// Copies from one reservation to another.
    pub(crate) fn copy(&mut self, from: usize, to: usize, len: usize) -> Option<()> {
        let from = self.0.send.start_of(from, len)?;
        let to = self.0.send.start_of(to, len)?;
        // SAFETY: both ranges are mapped writable, and `&mut self` rules out any reference to them. Both are reserved
        // and not yet pushed, so the router does not touch them.
        unsafe { to.copy_from(from, len) };
        Some(())
    }
}

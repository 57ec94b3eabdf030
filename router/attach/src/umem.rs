//! The memory that holds every frame: one virtual range made of several shared-memory objects.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use memmap2::{MmapMut, MmapRaw};
use net64_abi::HUGE_PAGE_BYTES;
use net64_abi::memory::Memory;
use net64_abi::packet::Span;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags};

/// The receive area, followed by one send area for each node.
///
/// Each area is a memfd of its own, so that a node can be given exactly the access that it needs. Seals enforce that
/// whatever the node's privileges: no area can change size, which would kill the router with SIGBUS, and the receive
/// area can never be mapped writable again.
///
/// These are the *shared* areas. An isolated node's send area is a file of its own, which the router maps in the place of
/// a shared one.
pub struct Umem {
    mapping: Mapping,
    len: u32,
    receive_bytes: u32,
    send_bytes: u32,
    receive_area: OwnedFd,
    send_areas: Vec<SendArea>,
    /// Keeps this from being shared between threads, each of which could then get a [`Memory`] of the same bytes.
    not_sync: PhantomData<Cell<u8>>,
}

struct SendArea {
    file: OwnedFd,
    offset: u32,
    /// Whether an isolated node's file is mapped at `offset`, in place of `file`.
    is_replaced: Cell<bool>,
}

/// A range of addresses that starts a huge page, which `mmap` alone does not promise.
pub struct Mapping {
    reserved: MmapRaw,
    /// Where the range starts in `reserved`.
    start: usize,
    len: u32,
}

impl Mapping {
    fn reserve(len: u32) -> io::Result<Self> {
        let reserved = MmapRaw::from(MmapMut::map_anon(len as usize + HUGE_PAGE_BYTES)?);
        let start = reserved.as_ptr().align_offset(HUGE_PAGE_BYTES);
        Ok(Self { reserved, start, len })
    }

    /// Returns the address of `len` bytes from `offset` on, which must be within the range.
    pub fn address(&self, offset: u32, len: u32) -> *mut u8 {
        assert!(u64::from(offset) + u64::from(len) <= self.len.into());
        self.reserved.as_mut_ptr().wrapping_add(self.start + offset as usize)
    }
}

impl Umem {
    /// Allocates every page now, so that nothing can run out later. Both sizes must be whole pages.
    pub fn new(receive_bytes: u32, send_bytes: u32, send_areas: u32) -> io::Result<Self> {
        let len = send_bytes
            .checked_mul(send_areas)
            .and_then(|all| all.checked_add(receive_bytes))
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "the frame areas exceed 4 GiB"))?;
        let mapping = Mapping::reserve(len)?;
        let receive_area = place_area(&mapping, "net64-receive", 0, receive_bytes, SealFlags::FUTURE_WRITE)?;

        let place_send_area = |number| {
            let offset = receive_bytes + number * send_bytes;
            let file = place_area(&mapping, "net64-send", offset, send_bytes, SealFlags::empty())?;
            Ok(SendArea { file, offset, is_replaced: Cell::new(false) })
        };
        let send_areas = (0..send_areas).map(place_send_area).collect::<io::Result<_>>()?;
        Ok(Self { mapping, len, receive_bytes, send_bytes, receive_area, send_areas, not_sync: PhantomData })
    }

    /// Returns all areas, as the router sees them.
    pub fn memory(&self) -> Memory<'_> {
        let base = NonNull::new(self.mapping.address(0, self.len)).expect("a mapping is never at address zero");
        // SAFETY: the mapping is readable and writable, lives as long as `self`, and is never borrowed as a slice.
        // `Umem` is not `Sync`, so all views that are alive at once were made on one thread.
        unsafe { Memory::from_raw(base, self.len) }
    }

    /// Maps some of the shared areas a second time, for AF_XDP to pin: first `frames` of the receive area, and directly
    /// after those all that lies from `sends_from` to the end of the last send area. All must be whole pages.
    ///
    /// No isolated node's file is among them, so neither the kernel nor the NIC can ever read a frame from pages that such a
    /// node can write.
    pub fn map_shared(&self, frames: Span, sends_from: Option<u32>) -> io::Result<Mapping> {
        let range = Mapping::reserve(frames.len + sends_from.map_or(0, |start| self.len - start))?;
        self.map_received(&range, 0, frames)?;
        if let Some(start) = sends_from {
            self.map_received(&range, frames.len, Span { offset: start, len: self.receive_bytes - start })?;
            for area in &self.send_areas {
                map_over(&range, &area.file, frames.len + (area.offset - start), self.send_bytes)?;
            }
        }
        Ok(range)
    }

    /// Maps a part of the receive area over a part of a range that nothing uses yet.
    fn map_received(&self, range: &Mapping, offset: u32, part: Span) -> io::Result<()> {
        if part.len == 0 {
            return Ok(());
        }
        // A seal forbids a new writable mapping of the receive area. Given an old size of zero, this copies ours.
        let (from, to) = (self.mapping.address(part.offset, part.len).cast(), range.address(offset, part.len).cast());
        // SAFETY: the old mapping stays as it is, and this replaces only pages of `range`, which nothing uses yet.
        unsafe { rustix::mm::mremap_fixed(from, 0, part.len as usize, MremapFlags::MAYMOVE, to) }?;
        Ok(())
    }

    /// Returns the descriptor of the receive area, whose holder can only read it.
    pub fn receive_area(&self) -> BorrowedFd<'_> {
        self.receive_area.as_fd()
    }

    /// Opens a shared send area for a trusted node, or fails with `WouldBlock` while it [is leased](Self::is_leased).
    ///
    /// The descriptor is a new open file that holds a `flock`. Every mapping made from it keeps that file open, so the
    /// lock ends exactly when the last descriptor and the last mapping are gone, in whichever process and namespace
    /// they are, however they got there.
    pub fn lease_send_area(&self, area: usize) -> io::Result<OwnedFd> {
        lease(&self.send_areas.get(area).ok_or(io::ErrorKind::NotFound)?.file)
    }

    /// Puts an isolated node's send area in the place of a shared one, until that is [restored](Self::restore_send_area).
    pub fn replace_send_area(&self, area: usize, own: &OwnedFd) -> io::Result<()> {
        let area = self.send_areas.get(area).ok_or(io::ErrorKind::NotFound)?;
        if rustix::fs::fstat(own)?.st_size != i64::from(self.send_bytes) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        area.is_replaced.set(true);
        self.map_send_area(own, area.offset)
    }

    /// Puts a shared send area back in its place, if it was replaced.
    pub fn restore_send_area(&self, area: usize) -> io::Result<()> {
        let area = self.send_areas.get(area).ok_or(io::ErrorKind::NotFound)?;
        if area.is_replaced.get() {
            self.map_send_area(&area.file, area.offset)?;
            area.is_replaced.set(false);
        }
        Ok(())
    }

    fn map_send_area(&self, file: &OwnedFd, offset: u32) -> io::Result<()> {
        map_over(&self.mapping, file, offset, self.send_bytes)?;
        populate(&self.mapping, offset, self.send_bytes);
        Ok(())
    }

    /// Returns the size of each send area.
    pub fn send_bytes(&self) -> u32 {
        self.send_bytes
    }

    /// Returns whether some process may still have this shared send area mapped.
    pub fn is_leased(&self, area: usize) -> bool {
        self.send_areas.get(area).is_none_or(|area| is_leased(&area.file))
    }
}

/// Returns the path by which this process can open a file again.
pub(crate) fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Opens a send area again, with a `flock`.
pub(crate) fn lease(area: &OwnedFd) -> io::Result<OwnedFd> {
    let lease = File::options().read(true).write(true).open(path_of(area))?;
    lease.try_lock()?;
    Ok(lease.into())
}

pub(crate) fn is_leased(area: &OwnedFd) -> bool {
    lease(area).is_err()
}

/// Makes one area and maps it over its part of the reserved range.
fn place_area(range: &Mapping, label: &str, offset: u32, len: u32, seals: SealFlags) -> io::Result<OwnedFd> {
    let area = make_file(label, len)?;
    map_over(range, &area, offset, len)?;
    make_huge(range, &area, offset, len);
    allocate_and_seal(&area, len, seals | SealFlags::SEAL)?;
    populate(range, offset, len);
    Ok(area)
}

pub(crate) fn make_file(label: &str, len: u32) -> io::Result<OwnedFd> {
    let area = rustix::fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&area, len.into())?;
    Ok(area)
}

/// Allocates every page of an area, and seals its size and whatever `seals` names.
pub(crate) fn allocate_and_seal(area: &OwnedFd, len: u32, seals: SealFlags) -> io::Result<()> {
    rustix::fs::fallocate(area, FallocateFlags::empty(), 0, len.into())?;
    Ok(rustix::fs::fcntl_add_seals(area, seals | SealFlags::SHRINK | SealFlags::GROW)?)
}

/// Maps an area over a part of a reserved range.
fn map_over(range: &Mapping, area: &OwnedFd, offset: u32, len: u32) -> io::Result<()> {
    let address = range.address(offset, len).cast();
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: this replaces only pages of `range`, which unmaps them when dropped. They stay writable, and no reference
    // into them is ever made, so to a view of them it is as if a node had written every byte.
    unsafe { rustix::mm::mmap(address, len as usize, ProtFlags::READ | ProtFlags::WRITE, flags, area, 0) }?;
    Ok(())
}

/// Maps an area's pages now. A kernel that is too old for this maps each page when it is first used.
fn populate(range: &Mapping, offset: u32, len: u32) {
    _ = range.reserved.advise_range(memmap2::Advice::PopulateWrite, range.start + offset as usize, len as usize);
}

/// Backs an empty area with huge pages, as far as the kernel will. Without them, the router and the node each miss the
/// TLB on every packet.
///
/// Hosts seldom allow shared memory huge pages unasked, or reserve any for hugetlbfs. `MADV_COLLAPSE` needs neither,
/// only one small page to start each from.
fn make_huge(range: &Mapping, area: &OwnedFd, offset: u32, len: u32) {
    const MADV_COLLAPSE: i32 = 25;
    let start = range.address(offset, len);
    if !start.addr().is_multiple_of(HUGE_PAGE_BYTES) {
        return;
    }

    for page in 0..len as usize / HUGE_PAGE_BYTES {
        let at = page * HUGE_PAGE_BYTES;
        _ = rustix::fs::fallocate(area, FallocateFlags::empty(), at as u64, 1);
        // SAFETY: the pages lie within `range`, and collapsing them changes no byte.
        if unsafe { libc::madvise(start.wrapping_add(at).cast(), HUGE_PAGE_BYTES, MADV_COLLAPSE) } != 0 {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use memmap2::MmapOptions;

    use super::*;

    const AREA: u32 = 64 << 10;

    #[test]
    fn the_receive_area_cannot_be_written_and_no_area_resized() {
        let umem = Umem::new(AREA, AREA, 1).unwrap();
        assert!(MmapOptions::new().map_raw_read_only(&umem.receive_area()).is_ok());
        assert!(MmapOptions::new().map_raw(&umem.receive_area()).is_err());
        assert!(rustix::io::write(umem.receive_area(), b"x").is_err());
        assert!(rustix::fs::ftruncate(umem.receive_area(), 0).is_err());
        assert!(rustix::fs::ftruncate(umem.lease_send_area(0).unwrap(), 0).is_err());
    }

    #[test]
    fn the_kernel_is_never_shown_an_isolated_nodes_send_area() {
        let umem = Umem::new(AREA, AREA, 1).unwrap();
        umem.memory().write(8, *b"frame").unwrap();
        umem.memory().write(AREA, *b"shared").unwrap();
        let own = make_file("own", AREA).unwrap();
        umem.replace_send_area(0, &own).unwrap();
        assert_eq!(umem.memory().read(AREA), Some([0_u8; 6]));
        rustix::io::pwrite(&own, b"hidden", 0).unwrap();
        assert_eq!(umem.memory().read(AREA), Some(*b"hidden"));

        let shared = umem.map_shared(Span { offset: 0, len: AREA }, Some(AREA)).unwrap();
        // SAFETY: the mapping is writable and as long as the first, and no other thread has either.
        let shared = unsafe { Memory::from_raw(NonNull::new(shared.address(0, 2 * AREA)).unwrap(), 2 * AREA) };
        assert_eq!((shared.read(8), shared.read(AREA)), (Some(*b"frame"), Some(*b"shared")));

        umem.restore_send_area(0).unwrap();
        assert_eq!(umem.memory().read(AREA), Some(*b"shared"));
    }

    #[test]
    fn the_areas_start_a_huge_page_whatever_their_size() {
        for len in [AREA, 33 * AREA, 65 * AREA] {
            assert!(Umem::new(len, AREA, 1).unwrap().mapping.address(0, 0).addr().is_multiple_of(HUGE_PAGE_BYTES));
        }
    }

    #[test]
    fn a_lease_lasts_as_long_as_its_mapping() {
        let umem = Umem::new(AREA, AREA, 2).unwrap();
        let lease = umem.lease_send_area(1).unwrap();
        rustix::io::pwrite(&lease, b"node", 8).unwrap();
        assert_eq!(umem.memory().read(2 * AREA + 8), Some(*b"node"));

        let mapping = MmapOptions::new().map_raw(&lease).unwrap();
        drop(lease);
        assert!(umem.is_leased(1) && !umem.is_leased(0));
        drop(mapping);
        assert!(!umem.is_leased(1));
    }
}

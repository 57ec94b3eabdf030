//! An AF_XDP socket from libxdp.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::{io, mem, ptr};

use anyhow::{Context, Result};
use libc::xdp_desc;
use memmap2::{Advice, MmapMut};
use net64_bench_kit::sys;
use rustix::net::xdp::XdpOptionsFlags;
use rustix::net::{SendFlags, sockopt};

use super::ZERO_COPY;
use crate::clients::programs::Programs;

/// The size of a frame. libxdp's default is 4,096 bytes, but smaller frames are kinder to the caches.
pub const FRAME_BYTES: u32 = 2048;
pub const BATCH: u32 = 256;
const INHIBIT_PROGRAM_LOAD: u32 = 1;
const XDP_MAX_TX_SKB_BUDGET: c_int = 9;

/// libxdp's `xsk_ring_prod` and `xsk_ring_cons`, which have one layout.
#[repr(C)]
struct Ring {
    _cached_cursors: [u32; 2],
    mask: u32,
    _size: u32,
    _cursors: [*mut u32; 2],
    entries: *mut c_void,
    _flags: *mut u32,
}

#[repr(C)]
struct UmemConfig {
    ring_sizes: [u32; 2],
    frame_size: u32,
    headroom_and_flags: [u32; 2],
}

#[repr(C)]
struct SocketConfig {
    ring_sizes: [u32; 2],
    libxdp_flags: u32,
    xdp_flags: u32,
    bind_flags: u16,
}

#[link(name = "xdp")]
unsafe extern "C" {
    fn xsk_umem__create(
        umem: &mut *mut c_void,
        area: *mut u8,
        size: u64,
        fill: *mut Ring,
        completion: *mut Ring,
        config: &UmemConfig,
    ) -> c_int;
    fn xsk_socket__create(
        socket: &mut *mut c_void,
        iface: *const c_char,
        queue: u32,
        umem: *mut c_void,
        rx: *mut Ring,
        tx: *mut Ring,
        config: &SocketConfig,
    ) -> c_int;
    fn xsk_socket__fd(socket: *mut c_void) -> c_int;
    // Only libxdp fills a `Ring` in, and these are not called before it has.
    safe fn xsk_ring_prod__reserve(ring: &mut Ring, count: u32, first: &mut u32) -> u32;
    safe fn xsk_ring_prod__submit(ring: &mut Ring, count: u32);
    safe fn xsk_ring_prod__needs_wakeup(ring: &Ring) -> c_int;
    safe fn xsk_ring_cons__peek(ring: &mut Ring, count: u32, first: &mut u32) -> u32;
    safe fn xsk_ring_cons__release(ring: &mut Ring, count: u32);
}

/// A ring of `T`s. libxdp keeps its address, so it is never freed.
pub struct Queue<T>(&'static mut Ring, PhantomData<T>);

impl<T> Queue<T> {
    fn new() -> Self {
        // SAFETY: a `Ring` holds only integers and raw pointers, which are valid as all zeros.
        Self(Box::leak(Box::new(unsafe { mem::zeroed() })), PhantomData)
    }

    /// Consumes up to a batch of entries into `batch`, in place of what it held, and returns how many.
    pub fn pop(&mut self, batch: &mut Vec<T>) -> u32 {
        let mut first = 0;
        let count = xsk_ring_cons__peek(self.0, BATCH, &mut first);
        batch.clear();
        if count > 0 {
            // SAFETY: the peek returned these entries, so the kernel has written them and leaves them until the release.
            batch.extend((0..count).map(|n| unsafe { self.entry(first.wrapping_add(n)).read() }));
            xsk_ring_cons__release(self.0, count);
        }
        count
    }

    /// Produces entries, for which there must be room.
    pub fn push(&mut self, entries: impl ExactSizeIterator<Item = T>) {
        let count = entries.len() as u32;
        let mut first = 0;
        assert_eq!(xsk_ring_prod__reserve(self.0, count, &mut first), count);
        for (index, entry) in (0..count).zip(entries) {
            // SAFETY: this entry has been reserved, so the kernel does not read it until the submission.
            unsafe { self.entry(first.wrapping_add(index)).write(entry) };
        }
        xsk_ring_prod__submit(self.0, count);
    }

    fn entry(&self, index: u32) -> *mut T {
        self.0.entries.cast::<T>().wrapping_add((index & self.0.mask) as usize)
    }
}

pub struct Socket {
    pub fd: BorrowedFd<'static>,
    area: *mut [u8],
    pub fill: Queue<u64>,
    pub rx: Queue<xdp_desc>,
    pub tx: Queue<xdp_desc>,
    pub completion: Queue<u64>,
    _programs: Programs,
}

impl Socket {
    /// Opens a socket with rings of `entries`, and twice that many frames. The first half of those start in the fill ring.
    pub fn open(iface: &str, entries: u32) -> Result<Self> {
        let mut programs = Programs::attach("steer", iface)?;
        let area = Box::leak(Box::new(MmapMut::map_anon((2 * entries * FRAME_BYTES) as usize)?));
        _ = area.advise(Advice::HugePage);
        let start = area.as_mut_ptr();
        let size = area.len() as u64;
        let ring_sizes = [entries; 2];

        let mut fill = Queue::new();
        let completion = Queue::new();
        let mut umem = ptr::null_mut();
        let config = UmemConfig {
            ring_sizes,
            frame_size: FRAME_BYTES,
            headroom_and_flags: [0, libc::XDP_UMEM_UNALIGNED_CHUNK_FLAG],
        };
        // SAFETY: libxdp keeps the addresses of the area and of both rings, and none of those is ever freed.
        let result = unsafe { xsk_umem__create(&mut umem, start, size, fill.0, completion.0, &config) };
        check(result).context("cannot register the frames")?;

        let rx = Queue::new();
        let tx = Queue::new();
        let mut xsk = ptr::null_mut();
        let name = CString::new(iface)?;
        let bind_flags = libc::XDP_USE_NEED_WAKEUP;
        let config = SocketConfig { ring_sizes, libxdp_flags: INHIBIT_PROGRAM_LOAD, xdp_flags: 0, bind_flags };
        // SAFETY: `umem` was just made, neither it nor the rings are ever freed, and the name ends in a zero.
        let result = unsafe { xsk_socket__create(&mut xsk, name.as_ptr(), 0, umem, rx.0, tx.0, &config) };
        check(result).context("cannot bind an AF_XDP socket")?;

        // SAFETY: `xsk` is the socket that libxdp has just made.
        let fd = unsafe { xsk_socket__fd(xsk) };
        // SAFETY: the socket is never deleted, so its descriptor is never closed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        if sockopt::xdp_options(fd)?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY) {
            println!("{ZERO_COPY}");
        }
        sockopt::set_socket_send_buffer_size_force(fd, 32 << 20)?;
        _ = sys::set_option(fd, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, BATCH as c_int);

        fill.push((0..entries).map(|frame| (frame * FRAME_BYTES).into()));
        programs.steer_to(fd)?;
        let area = ptr::slice_from_raw_parts_mut(start, size as usize);
        Ok(Self { fd, area, fill, rx, tx, completion, _programs: programs })
    }

    /// Some bytes of a frame that has come out of a ring, or has never been in one.
    #[inline]
    pub fn bytes(&mut self, addr: u64, len: usize) -> &mut [u8] {
        // With unaligned chunks, which are faster, the upper bits are an offset.
        let addr = (addr & libc::XSK_UNALIGNED_BUF_ADDR_MASK) + (addr >> libc::XSK_UNALIGNED_BUF_OFFSET_SHIFT);
        assert!(addr as usize + len <= self.area.len());
        // SAFETY: the bytes are within the area, which is never freed, and the kernel leaves such a frame alone.
        unsafe { std::slice::from_raw_parts_mut(self.area.cast::<u8>().wrapping_add(addr as usize), len) }
    }

    /// Has the kernel send all that is queued.
    pub fn kick(&self) {
        if xsk_ring_prod__needs_wakeup(self.tx.0) != 0 {
            while rustix::net::send(self.fd, &[], SendFlags::DONTWAIT) == Err(rustix::io::Errno::AGAIN) {}
        }
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) }
}

//! A single-process AF_XDP echo loop on libxdp: the least work that any server on AF_XDP can do.
//!
//! It swaps the addresses and sends the frame that it received. It verifies no checksum, keeps no session, applies no
//! limit, and never touches the payload.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::{io, mem, ptr};

use anyhow::{Context, Result};
use libc::xdp_desc;
use memmap2::{Advice, MmapMut};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{SendFlags, sockopt};

use super::READY;
use crate::clients::programs::Programs;
use crate::sys;

/// libxdp's defaults are 2,048 entries and frames of 4,096 bytes. Smaller frames are kinder to the caches.
const FRAMES: u32 = 2048;
const FRAME_BYTES: u32 = 2048;
const BATCH: u32 = 256;
const INHIBIT_PROGRAM_LOAD: u32 = 1;
const XDP_MAX_TX_SKB_BUDGET: c_int = 9;

/// `xsk_ring_prod` and `xsk_ring_cons`.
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

impl Ring {
    /// Moves up to a batch of entries to `to`, which has room for every frame, and returns how many.
    fn pass_on<T>(&mut self, to: &mut Self, mut each: impl FnMut(&T)) -> u32 {
        let (mut from_first, mut to_first) = (0, 0);
        let count = xsk_ring_cons__peek(self, BATCH, &mut from_first);
        if count > 0 {
            assert_eq!(xsk_ring_prod__reserve(to, count, &mut to_first), count);
            for n in 0..count {
                // SAFETY: the entry was peeked at, and the caller names this ring's type.
                let entry = unsafe { self.entry::<T>(from_first.wrapping_add(n)).read() };
                each(&entry);
                // SAFETY: the entry was reserved, in a ring of the same type.
                unsafe { to.entry::<T>(to_first.wrapping_add(n)).write(entry) };
            }
            xsk_ring_prod__submit(to, count);
            xsk_ring_cons__release(self, count);
        }
        count
    }

    fn entry<T>(&self, index: u32) -> *mut T {
        self.entries.cast::<T>().wrapping_add((index & self.mask) as usize)
    }
}

pub fn echo(iface: &str) -> Result<Infallible> {
    let mut programs = Programs::attach("steer", iface)?;
    let mut area = MmapMut::map_anon((FRAMES * FRAME_BYTES) as usize)?;
    _ = area.advise(Advice::HugePage);
    // SAFETY: integers and null pointers are valid as all zeros.
    let [mut fill, mut completion, mut rx, mut tx]: [Ring; 4] = unsafe { mem::zeroed() };
    let (mut umem, mut xsk, name) = (ptr::null_mut(), ptr::null_mut(), CString::new(iface)?);
    let (ring_sizes, bind_flags) = ([FRAMES; 2], libc::XDP_USE_NEED_WAKEUP);
    let (start, size) = (area.as_mut_ptr(), area.len() as u64);

    let config = UmemConfig { ring_sizes, frame_size: FRAME_BYTES, headroom_and_flags: [0; 2] };
    // SAFETY: the area and the rings stay where they are for as long as the socket is used.
    let result = unsafe { xsk_umem__create(&mut umem, start, size, &raw mut fill, &raw mut completion, &config) };
    check(result).context("cannot register the frames")?;
    let config = SocketConfig { ring_sizes, libxdp_flags: INHIBIT_PROGRAM_LOAD, xdp_flags: 0, bind_flags };
    // SAFETY: the same, and the name ends in a zero.
    let result = unsafe { xsk_socket__create(&mut xsk, name.as_ptr(), 0, umem, &raw mut rx, &raw mut tx, &config) };
    check(result).context("cannot bind an AF_XDP socket")?;
    // SAFETY: the socket was just made.
    let socket = unsafe { xsk_socket__fd(xsk) };
    // SAFETY: it is never closed.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) };
    sockopt::set_socket_send_buffer_size_force(socket, 32 << 20)?;
    _ = sys::set_option(socket, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, BATCH as c_int);

    assert_eq!(xsk_ring_prod__reserve(&mut fill, FRAMES, &mut 0), FRAMES);
    // SAFETY: every entry was reserved.
    (0..FRAMES).for_each(|frame| unsafe { fill.entry::<u64>(frame).write((frame * FRAME_BYTES).into()) });
    xsk_ring_prod__submit(&mut fill, FRAMES);
    programs.steer_to(socket)?;
    println!("{READY}");

    let mut in_flight = 0;
    loop {
        let received = rx.pass_on(&mut tx, |packet: &xdp_desc| turn_round(&mut area[packet.addr as usize..]));
        in_flight += received;
        if received == 0 {
            // This sends too, if anything is left to send.
            _ = rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::IN)], None);
        } else if xsk_ring_prod__needs_wakeup(&tx) != 0 {
            while rustix::net::send(socket, &[], SendFlags::DONTWAIT) == Err(rustix::io::Errno::AGAIN) {}
        }
        if in_flight > 0 {
            in_flight -= completion.pass_on(&mut fill, |_: &u64| {});
        }
    }
}

/// Swaps the MAC addresses, the IPv4 addresses and the ports, which leaves both checksums right.
fn turn_round(frame: &mut [u8]) {
    for (at, len) in [(0, 6), (26, 4), (34, 2)] {
        let (source, destination) = frame[at..at + 2 * len].split_at_mut(len);
        source.swap_with_slice(destination);
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) }
}
